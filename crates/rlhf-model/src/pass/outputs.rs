//! The public passes over a packed batch, for scoring and for training. This file adds the head to the decoder's
//! forward and backward passes.
//!
//! Results and derivatives have one entry for each output of the packed batch. On several ranks, these methods must be
//! called inside [`Model::in_lockstep`] or [`Model::accumulate`].

use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::{TokenGradient, TokenStats};

use crate::hardware::Hardware;
use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::PackedBatch;
use crate::pass::packed::PackedForward;
use crate::pass::slice::PackSlice;
use crate::pass::tape::Tape;

/// The number of chunks of logits that are saved for the backward pass. It recomputes the rest.
pub(crate) const KEPT_CHUNKS: usize = 4;

impl Model {
    /// The log-probability and entropy of each response token at this temperature.
    pub fn token_stats(&self, pack: &PackedBatch, temperature: f32) -> Result<Vec<TokenStats>> {
        let mut pass = PackedForward::new(self, pack, self.params.ranks.sequence)?;
        let (stats, _) = self.chunked_token_stats(&pass.infer()?, &pass.slice, temperature, 0)?;
        pass.slice.gather_outputs(stats)
    }

    /// The value head's prediction for each response token.
    pub fn values(&self, pack: &PackedBatch) -> Result<Vec<f32>> {
        let mut pass = PackedForward::new(self, pack, self.params.ranks.sequence)?;
        self.values_from_features(&pass.infer()?, &pass.slice)
    }

    fn values_from_features(&self, features: &Tensor, slice: &PackSlice) -> Result<Vec<f32>> {
        slice.gather_outputs(self.apply_head(features)?.squeeze(1)?.to_vec1()?)
    }

    /// The head's whole output, `[outputs, vocabulary or labels]`. It uses neither chunks nor sequence parallelism, so
    /// a language model should only be asked for a few outputs.
    pub fn outputs(&self, pack: &PackedBatch) -> Result<Tensor> {
        self.apply_head(&PackedForward::new(self, pack, ProcessGroup::default())?.infer()?)
    }

    /// Like [`token_stats`](Self::token_stats), but saves the activations for a backward pass.
    pub fn policy_pass(&self, pack: &PackedBatch, temperature: f32) -> Result<PolicyPass<'_>> {
        let tape = Tape::record(self, pack)?;
        let (local_stats, logits) =
            self.chunked_token_stats(&tape.features, &tape.pass.slice, temperature, KEPT_CHUNKS)?;
        Ok(PolicyPass {
            stats: tape.pass.slice.gather_outputs(local_stats.clone())?,
            local_stats,
            tape,
            logits,
            temperature,
        })
    }

    /// Like [`values`](Self::values), but saves the activations for a backward pass.
    pub fn value_pass(&self, pack: &PackedBatch) -> Result<ValuePass<'_>> {
        let tape = Tape::record(self, pack)?;
        Ok(ValuePass { values: self.values_from_features(&tape.features, &tape.pass.slice)?, tape })
    }

    /// Splits the outputs into equal ranges whose logits fit in one chunk.
    pub(super) fn logit_chunks(&self, outputs: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows_per_chunk = (Hardware::of(self.kernels()).logit_chunk() / self.config.vocabulary).max(1);
        let count = outputs.div_ceil(rows_per_chunk);
        (0..count).map(move |index| outputs * index / count..outputs * (index + 1) / count)
    }

    /// Returns the logits of these local `outputs`, from their features, with any masks applied.
    fn policy_logits(&self, features: &Tensor, slice: &PackSlice, outputs: &Range<usize>) -> Result<Tensor> {
        let logits = self.apply_head(features)?;
        if let Some(masks) = slice.token_masks.get(outputs.clone()) {
            self.kernels().mask_logits(&logits, &Vec::from_iter(masks.iter().map(Option::as_ref)))?;
        }
        Ok(logits)
    }

    /// Returns the token stats of every local output, and the logits of the first `keep` chunks.
    fn chunked_token_stats(
        &self,
        features: &Tensor,
        slice: &PackSlice,
        temperature: f32,
        keep: usize,
    ) -> Result<(Vec<TokenStats>, Vec<Tensor>)> {
        let mut stats = Vec::new();
        let mut kept = Vec::new();
        for rows in self.logit_chunks(slice.targets.len()) {
            let logits = self.policy_logits(&features.narrow(0, rows.start, rows.len())?, slice, &rows)?;
            stats.extend(self.kernels().token_stats(&logits, &slice.targets[rows], temperature)?);
            if kept.len() < keep {
                kept.push(logits);
            }
        }
        Ok((stats, kept))
    }
}

/// A language model's forward pass, ready for its backward pass.
pub struct PolicyPass<'a> {
    pub stats: Vec<TokenStats>,
    /// The stats of this rank's outputs under sequence parallelism.
    local_stats: Vec<TokenStats>,
    tape: Tape<'a>,
    /// The logits of the first chunks.
    logits: Vec<Tensor>,
    temperature: f32,
}

impl PolicyPass<'_> {
    /// Adds a loss's gradient to `sums`, given its derivatives with respect to each log-probability and each entropy.
    pub fn backward(self, d_log_probs: &[f32], d_entropy: &[f32], sums: &Gradients) -> Result<()> {
        let Self { stats, local_stats, tape, logits, temperature } = self;
        ensure!(
            d_log_probs.len() == stats.len() && d_entropy.len() == stats.len(),
            "expected a derivative for each output"
        );
        let model = tape.model;
        let targets = &tape.pass.slice.targets;
        let mut kept = logits.into_iter();
        let d_log_probs = tape.pass.slice.select_outputs(d_log_probs);
        let d_entropy = tape.pass.slice.select_outputs(d_entropy);
        let token_gradient = |output: usize| TokenGradient {
            target: targets[output],
            stats: local_stats[output],
            d_log_prob: d_log_probs[output],
            d_entropy: d_entropy[output],
        };

        let mut d_features = Vec::new();
        for rows in model.logit_chunks(local_stats.len()) {
            let features = tape.features.narrow(0, rows.start, rows.len())?;
            let logits = match kept.next() {
                Some(logits) => logits,
                None => model.flops.recomputing(|| model.policy_logits(&features, &tape.pass.slice, &rows))?,
            };
            let gradients = Vec::from_iter(rows.map(token_gradient));
            let differentiate = |logits| Ok(model.kernels().token_stats_backward(logits, &gradients, temperature)?);
            let d_logits = model.uncapped_gradient(logits, differentiate)?;
            d_features.push(model.head_backward(sums, &features, d_logits)?);
        }
        tape.backward(Tensor::cat(&d_features, 0)?, sums)
    }
}

/// A value model's forward pass, ready for its backward pass.
pub struct ValuePass<'a> {
    pub values: Vec<f32>,
    tape: Tape<'a>,
}

impl ValuePass<'_> {
    /// Adds a loss's gradient to `sums`, given its derivative with respect to each value.
    pub fn backward(self, d_values: &[f32], sums: &Gradients) -> Result<()> {
        let model = self.tape.model;
        let features = &self.tape.features;
        ensure!(d_values.len() == self.values.len(), "expected a derivative for each output");
        let d_values = Tensor::new(self.tape.pass.slice.select_outputs(d_values), features.device())?.unsqueeze(1)?;
        let d_features = model.head_backward(sums, features, d_values)?;
        self.tape.backward(d_features, sums)
    }
}
