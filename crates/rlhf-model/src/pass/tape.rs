//! A forward pass that saves its activations, and the backward pass that consumes them.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_dist::ProcessGroup;

use crate::layers::{BackwardContext, BlockSaved, DecoderSaved, Forward, ResponseRows, SharedGradients};
use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::{PackedBatch, Sequence};
use crate::pass::packed::PackedForward;

/// The result of a forward pass up to the head, with everything that the backward pass needs.
pub(super) struct Tape<'a> {
    pub model: &'a Model,
    pub pass: PackedForward<'a>,
    blocks: Vec<SavedBlock>,
    outer: DecoderSaved,
    /// The input of the head, `[outputs, hidden]`.
    pub features: Tensor,
}

enum SavedBlock {
    Activations(Box<BlockSaved>),
    /// Under activation checkpointing, only the block's input is saved.
    Checkpoint(Tensor),
}

impl<'a> Tape<'a> {
    /// Runs the forward pass over a packed batch.
    pub fn record(model: &'a Model, pack: &PackedBatch) -> Result<Self> {
        Self::record_pass(model, PackedForward::new(model, pack, model.params.ranks.sequence)?)
    }

    fn record_pass(model: &'a Model, mut pass: PackedForward<'a>) -> Result<Self> {
        let mut blocks = Vec::new();
        let (features, outer) = model.decoder.forward(&model.params, &mut pass, |saved| {
            if model.recompute {
                blocks.push(SavedBlock::Checkpoint(saved.input));
            } else {
                blocks.push(SavedBlock::Activations(saved.into()));
            }
        })?;
        Ok(Self { model, pass, blocks, outer, features })
    }

    /// Backpropagates `d`, the gradient of the features, and adds the parameters' gradients to `sums`.
    pub fn backward(self, d: Tensor, grads: &Gradients) -> Result<()> {
        let Self { model, mut pass, mut blocks, outer, .. } = self;
        let rt = model.runtime();
        let decoder = &model.decoder;
        let shared = &SharedGradients::default();
        let mut d = decoder.output_backward(rt, grads, &outer, &d)?;
        model.params.for_each_block(Some(grads), |layer| {
            let block = &decoder.blocks[layer];
            pass.enter_block(layer);
            let saved = match blocks.pop().context("a block's activations are missing")? {
                SavedBlock::Activations(saved) => *saved,
                SavedBlock::Checkpoint(input) => {
                    model.flops.recomputing(|| block.recompute(&mut pass, input, outer.per_layer_embeddings()))?
                }
            };
            d = block.backward(BackwardContext { rt, grads, layout: pass.layout(), shared }, saved, d.clone())?;
            Ok(())
        })?;
        let back = BackwardContext { rt, grads, layout: pass.layout(), shared };
        decoder.input_backward(back, outer, &pass.slice.tokens, &pass.slice.positions, d)
    }
}

impl Model {
    /// Lets a rank without work take part in the collectives of other ranks' forward pass, and also of their backward
    /// pass if `sums` is given. It adds nothing to the gradients.
    pub(crate) fn idle_pass(&self, grads: Option<&Gradients>) -> Result<()> {
        if !self.params.has_expert_parallelism() {
            self.params.for_each_block(None, |_| Ok(()))?;
            if grads.is_some() {
                self.params.for_each_block(grads, |_| Ok(()))?;
            }
            return Ok(());
        }
        // This rank's experts must process the other ranks' tokens, so it runs a real pass over one dummy token.
        let pack = PackedBatch::new(&[Sequence::last_position(&[0])], false)?;
        let mut pass = PackedForward::new(self, &pack, ProcessGroup::default())?;
        pass.slice.balanced_outputs = ResponseRows::default();
        let Some(grads) = grads else {
            self.decoder.forward(&self.params, &mut pass, drop)?;
            return Ok(());
        };
        let tape = Tape::record_pass(self, pass)?;
        let d_features = tape.features.zeros_like()?;
        tape.backward(d_features, grads)
    }
}
