//! Whole passes over a [`Pack`]: scoring, and the forward and backward passes of training.
//!
//! Results and derivatives have one entry for each of the pack's outputs. On several ranks, passes run within
//! [`Model::together`] or [`Model::accumulate`].

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use rlhf_dist::Group;
use rlhf_kernels::{Rotation, TokenGradient, TokenStats};

use crate::hardware::Hardware;
use crate::layers::block::BlockSaved;
use crate::layers::layout::Layout;
use crate::model::Model;
use crate::params::gradients::Gradients;
use crate::pass::pack::Pack;
use crate::pass::slice::Slice;

/// Chunks of logits that are kept for the backward pass. It computes the rest again.
pub(crate) const KEPT_CHUNKS: usize = 4;

impl Model {
    pub fn token_stats(&self, pack: &Pack, temperature: f32) -> Result<Vec<TokenStats>> {
        let slice = Slice::new(self.config.heads, pack, self.params.ranks.sequence);
        slice.join(self.describe(&self.infer(&slice, |_, _| Ok(()))?, &slice, temperature, 0)?.0)
    }

    pub fn values(&self, pack: &Pack) -> Result<Vec<f32>> {
        let slice = Slice::new(self.config.heads, pack, self.params.ranks.sequence);
        self.values_of(&self.infer(&slice, |_, _| Ok(()))?, &slice)
    }

    fn values_of(&self, features: &Tensor, slice: &Slice) -> Result<Vec<f32>> {
        slice.join(self.apply_head(features)?.squeeze(1)?.to_vec1()?)
    }

    /// The head's whole result on this rank alone, `[outputs, vocabulary or labels]`. For logits, that suits few
    /// outputs.
    pub fn outputs(&self, pack: &Pack) -> Result<Tensor> {
        self.apply_head(&self.infer(&Slice::new(self.config.heads, pack, Group::default()), |_, _| Ok(()))?)
    }

    /// In float32 at any precision: bfloat16 would round a large logit by a few hundredths of a nat.
    pub(crate) fn apply_head(&self, features: &Tensor) -> Result<Tensor> {
        self.decoder.head.forward_in(self.runtime(), features, DType::F32)
    }

    pub fn policy_pass(&self, pack: &Pack, temperature: f32) -> Result<PolicyPass<'_>> {
        let tape = Tape::record(self, pack)?;
        let (own_stats, logits) = self.describe(&tape.features, &tape.slice, temperature, KEPT_CHUNKS)?;
        Ok(PolicyPass { stats: tape.slice.join(own_stats.clone())?, own_stats, tape, logits, temperature })
    }

    pub fn value_pass(&self, pack: &Pack) -> Result<ValuePass<'_>> {
        let tape = Tape::record(self, pack)?;
        Ok(ValuePass { values: self.values_of(&tape.features, &tape.slice)?, tape })
    }

    /// The head's input, `[outputs, hidden]`. `visit` is given each block's index and activations.
    pub(crate) fn infer(&self, slice: &Slice, visit: impl FnMut(usize, BlockSaved) -> Result<()>) -> Result<Tensor> {
        self.decoder.norm.forward(self.runtime(), &self.run_blocks(slice, visit)?.0, None)
    }

    fn run_blocks(
        &self,
        slice: &Slice,
        mut visit: impl FnMut(usize, BlockSaved) -> Result<()>,
    ) -> Result<(Tensor, Option<Rotation>)> {
        let mut x = self.decoder.embedding.forward(self.runtime(), &slice.tokens, &slice.positions)?;
        let rotation =
            self.frequencies.as_ref().map(|frequencies| self.kernels().rotation(frequencies, &slice.positions));
        let rotation = rotation.transpose()?;
        self.params.walk(None, |layer| {
            let block = &self.decoder.blocks[layer];
            let saved = block.forward(self.runtime(), x.clone(), self.layout(slice, rotation.as_ref(), layer))?;
            x = block.contract(self.runtime(), &saved)?;
            visit(layer, saved)
        })?;
        Ok((x, rotation))
    }

    fn layout<'a>(&self, slice: &'a Slice, rotation: Option<&'a Rotation>, layer: usize) -> Layout<'a> {
        Layout {
            ulysses: &slice.ulysses,
            rotation,
            wanted: (layer + 1 == self.config.layers).then_some(&slice.predictors),
        }
    }

    /// Equal runs of outputs whose logits fit a chunk.
    fn chunks(&self, outputs: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let count = outputs.div_ceil((Hardware::of(self.kernels()).logit_chunk() / self.config.vocabulary).max(1));
        (0..count).map(move |index| outputs * index / count..outputs * (index + 1) / count)
    }

    /// The statistics of every output, and the first `keep` chunks of logits.
    fn describe(
        &self,
        features: &Tensor,
        slice: &Slice,
        temperature: f32,
        keep: usize,
    ) -> Result<(Vec<TokenStats>, Vec<Tensor>)> {
        let (mut stats, mut kept) = (Vec::new(), Vec::new());
        for rows in self.chunks(slice.targets.len()) {
            let logits = self.apply_head(&features.narrow(0, rows.start, rows.len())?)?;
            stats.extend(self.kernels().token_stats(&logits, &slice.targets[rows], temperature)?);
            if kept.len() < keep {
                kept.push(logits);
            }
        }
        Ok((stats, kept))
    }
}

/// A forward pass of a language model that awaits its derivatives.
pub struct PolicyPass<'a> {
    pub stats: Vec<TokenStats>,
    /// For the outputs of this rank's slice.
    own_stats: Vec<TokenStats>,
    tape: Tape<'a>,
    logits: Vec<Tensor>,
    temperature: f32,
}

impl PolicyPass<'_> {
    /// Adds to `sums` the gradient of a loss with these derivatives by each log-probability and each entropy.
    pub fn backward(self, d_log_probs: &[f32], d_entropy: &[f32], sums: &Gradients) -> Result<()> {
        let Self { stats, own_stats, tape, logits, temperature } = self;
        ensure!(
            d_log_probs.len() == stats.len() && d_entropy.len() == stats.len(),
            "expected a derivative for each output"
        );
        let (model, targets, mut kept) = (tape.model, &tape.slice.targets, logits.into_iter());
        let [d_log_probs, d_entropy] = [d_log_probs, d_entropy].map(|all| tape.slice.select(all));
        let row = |at: usize| TokenGradient {
            target: targets[at],
            stats: own_stats[at],
            d_log_prob: d_log_probs[at],
            d_entropy: d_entropy[at],
        };

        let mut d_features = Vec::new();
        for rows in model.chunks(own_stats.len()) {
            let features = tape.features.narrow(0, rows.start, rows.len())?;
            let logits = kept.next().map_or_else(|| model.flops.repeat(|| model.apply_head(&features)), Ok)?;
            let d_logits =
                model.kernels().token_stats_backward(logits, &rows.map(row).collect::<Vec<_>>(), temperature)?;
            d_features.push(model.decoder.head.backward(model.runtime(), sums, &features, &d_logits, None)?);
        }
        tape.backward(Tensor::cat(&d_features, 0)?, sums)
    }
}

/// A forward pass of a value model that awaits its derivatives.
pub struct ValuePass<'a> {
    pub values: Vec<f32>,
    tape: Tape<'a>,
}

impl ValuePass<'_> {
    /// Adds to `sums` the gradient of a loss with this derivative by each value.
    pub fn backward(self, d_values: &[f32], sums: &Gradients) -> Result<()> {
        let (model, features) = (self.tape.model, &self.tape.features);
        ensure!(d_values.len() == self.values.len(), "expected a derivative for each output");
        let d_values = Tensor::new(self.tape.slice.select(d_values), features.device())?.unsqueeze(1)?;
        let d_features = model.decoder.head.backward(model.runtime(), sums, features, &d_values, None)?;
        self.tape.backward(d_features, sums)
    }
}

/// A forward pass up to the head, with what its backward pass needs.
struct Tape<'a> {
    model: &'a Model,
    slice: Slice,
    rotation: Option<Rotation>,
    blocks: Vec<Kept>,
    /// `[outputs, hidden]`, before the final norm.
    hidden: Tensor,
    /// `[outputs, hidden]`, after it.
    features: Tensor,
}

enum Kept {
    All(Box<BlockSaved>),
    Input(Tensor),
}

impl<'a> Tape<'a> {
    fn record(model: &'a Model, pack: &Pack) -> Result<Self> {
        let (slice, mut blocks) = (Slice::new(model.config.heads, pack, model.params.ranks.sequence), Vec::new());
        let (hidden, rotation) = model.run_blocks(&slice, |_, saved| {
            blocks.push(if model.recompute { Kept::Input(saved.input) } else { Kept::All(saved.into()) });
            Ok(())
        })?;
        Ok(Self {
            model,
            slice,
            rotation,
            blocks,
            features: model.decoder.norm.forward(model.runtime(), &hidden, None)?,
            hidden,
        })
    }

    fn backward(self, mut d: Tensor, sums: &Gradients) -> Result<()> {
        let Self { model, slice, rotation, mut blocks, hidden, .. } = self;
        let (rt, decoder) = (model.runtime(), &model.decoder);
        decoder.norm.backward(rt, sums, &hidden, &d, None)?;
        model.params.walk(Some(sums), |layer| {
            let (block, layout) = (&decoder.blocks[layer], model.layout(&slice, rotation.as_ref(), layer));
            let saved = match blocks.pop().context("a block's activations are missing")? {
                Kept::All(saved) => *saved,
                Kept::Input(input) => model.flops.repeat(|| block.forward(rt, input, layout))?,
            };
            d = block.backward(rt, sums, saved, &d, layout)?;
            Ok(())
        })?;
        decoder.embedding.backward(rt, sums, &slice.tokens, &slice.positions, &d)
    }
}
