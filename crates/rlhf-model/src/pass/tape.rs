//! A forward pass that saves its activations, and the backward pass that consumes them.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_dist::Group;

use crate::layers::{Backward, BlockSaved, Forward, Outputs};
use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::{Pack, Sequence};
use crate::pass::packed::PackedForward;

/// The result of a forward pass up to the head, with everything that the backward pass needs.
pub(super) struct Tape<'a> {
    pub model: &'a Model,
    pub pass: PackedForward<'a>,
    blocks: Vec<SavedBlock>,
    /// The input of the final norm, `[outputs, hidden]`.
    hidden: Tensor,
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
    pub fn record(model: &'a Model, pack: &Pack) -> Result<Self> {
        Self::record_pass(model, PackedForward::new(model, pack, model.params.ranks.sequence)?)
    }

    fn record_pass(model: &'a Model, mut pass: PackedForward<'a>) -> Result<Self> {
        let mut blocks = Vec::new();
        let [hidden, features] = model.decoder.forward(&model.params, &mut pass, |saved| {
            if model.recompute {
                blocks.push(SavedBlock::Checkpoint(saved.input));
            } else {
                blocks.push(SavedBlock::Activations(saved.into()));
            }
        })?;
        Ok(Self { model, pass, blocks, hidden, features })
    }

    /// Backpropagates `d`, the gradient of the features, and adds the parameters' gradients to `sums`.
    pub fn backward(self, mut d: Tensor, sums: &Gradients) -> Result<()> {
        let Self { model, mut pass, mut blocks, hidden, .. } = self;
        let rt = model.runtime();
        let decoder = &model.decoder;
        d = rt.scale(&d, decoder.scale)?;
        decoder.norm.backward(rt, sums, &hidden, &d, None)?;
        model.params.walk(Some(sums), |layer| {
            let block = &decoder.blocks[layer];
            pass.enter(layer);
            let saved = match blocks.pop().context("a block's activations are missing")? {
                SavedBlock::Activations(saved) => *saved,
                SavedBlock::Checkpoint(input) => model.flops.repeat(|| block.forward(&mut pass, layer, input))?,
            };
            d = block.backward(Backward { rt, sums, layout: pass.layout() }, saved, &d)?;
            Ok(())
        })?;
        decoder.embedding.backward(rt, sums, &pass.slice.tokens, &pass.slice.positions, &d)
    }
}

impl Model {
    /// Lets a rank without work take part in the collectives of other ranks' forward pass, and also of their backward
    /// pass if `sums` is given. It adds nothing to the gradients.
    pub(crate) fn idle_pass(&self, sums: Option<&Gradients>) -> Result<()> {
        if !self.params.spreads_experts() {
            self.params.walk(None, |_| Ok(()))?;
            if sums.is_some() {
                self.params.walk(sums, |_| Ok(()))?;
            }
            return Ok(());
        }
        // This rank's experts must process the other ranks' tokens, so it runs a real pass over one dummy token.
        let pack = Pack::new(&[Sequence::last_position(&[0])], false)?;
        let mut pass = PackedForward::new(self, &pack, Group::default())?;
        pass.slice.balanced_outputs = Outputs::default();
        let Some(sums) = sums else {
            self.decoder.forward(&self.params, &mut pass, drop)?;
            return Ok(());
        };
        let tape = Tape::record_pass(self, pass)?;
        let d_features = tape.features.zeros_like()?;
        tape.backward(d_features, sums)
    }
}
