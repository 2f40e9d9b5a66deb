//! What a model says of a [`Pack`]'s outputs: the head, forward and backward, for scoring and for training.
//!
//! Results and derivatives have one entry for each of the pack's outputs. On several ranks, passes run within
//! [`Model::together`] or [`Model::accumulate`].

use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use rlhf_dist::Group;
use rlhf_kernels::{TokenGradient, TokenStats};

use crate::hardware::Hardware;
use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::Pack;
use crate::pass::packed::Packed;
use crate::pass::slice::Slice;
use crate::pass::tape::Tape;

/// Chunks of logits that are kept for the backward pass. It computes the rest again.
pub(crate) const KEPT_CHUNKS: usize = 4;

impl Model {
    pub fn token_stats(&self, pack: &Pack, temperature: f32) -> Result<Vec<TokenStats>> {
        let mut pass = Packed::new(self, pack, self.params.ranks.sequence)?;
        let (stats, _) = self.describe(&pass.infer()?, &pass.slice, temperature, 0)?;
        pass.slice.join(stats)
    }

    pub fn values(&self, pack: &Pack) -> Result<Vec<f32>> {
        let mut pass = Packed::new(self, pack, self.params.ranks.sequence)?;
        self.values_of(&pass.infer()?, &pass.slice)
    }

    fn values_of(&self, features: &Tensor, slice: &Slice) -> Result<Vec<f32>> {
        slice.join(self.apply_head(features)?.squeeze(1)?.to_vec1()?)
    }

    /// The head's whole result with no division of the tokens, `[outputs, vocabulary or labels]`. For logits, that
    /// suits few outputs.
    pub fn outputs(&self, pack: &Pack) -> Result<Tensor> {
        self.apply_head(&Packed::new(self, pack, Group::default())?.infer()?)
    }

    pub fn policy_pass(&self, pack: &Pack, temperature: f32) -> Result<PolicyPass<'_>> {
        let tape = Tape::record(self, pack)?;
        let (own_stats, logits) = self.describe(&tape.features, &tape.pass.slice, temperature, KEPT_CHUNKS)?;
        Ok(PolicyPass { stats: tape.pass.slice.join(own_stats.clone())?, own_stats, tape, logits, temperature })
    }

    pub fn value_pass(&self, pack: &Pack) -> Result<ValuePass<'_>> {
        let tape = Tape::record(self, pack)?;
        Ok(ValuePass { values: self.values_of(&tape.features, &tape.pass.slice)?, tape })
    }

    /// Equal runs of outputs whose logits fit a chunk.
    pub(super) fn chunks(&self, outputs: usize) -> impl Iterator<Item = Range<usize>> + use<> {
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
        let mut stats = Vec::new();
        let mut kept = Vec::new();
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
        let model = tape.model;
        let targets = &tape.pass.slice.targets;
        let mut kept = logits.into_iter();
        let [d_log_probs, d_entropy] = [d_log_probs, d_entropy].map(|all| tape.pass.slice.select(all));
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
            d_features.push(model.head_backward(sums, &features, d_logits)?);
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
        let model = self.tape.model;
        let features = &self.tape.features;
        ensure!(d_values.len() == self.values.len(), "expected a derivative for each output");
        let d_values = Tensor::new(self.tape.pass.slice.select(d_values), features.device())?.unsqueeze(1)?;
        let d_features = model.head_backward(sums, features, d_values)?;
        self.tape.backward(d_features, sums)
    }
}
