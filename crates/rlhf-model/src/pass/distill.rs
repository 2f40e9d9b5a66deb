//! The passes of full-vocabulary distillation.
//!
//! A divergence between two distributions depends on all the logits, not only on the sampled token's log-probability.
//! The head's forward and backward passes therefore run together, one chunk of logits at a time.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Divergence;
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::PackedBatch;
use crate::pass::packed::PackedForward;
use crate::pass::slice::PackSlice;
use crate::pass::tape::Tape;

/// The input of a teacher's head for one packed batch. It must be used inside the teacher's [`Model::in_lockstep`],
/// which keeps the head's weights available.
pub struct TeacherFeatures<'a> {
    teacher: &'a Model,
    /// `[local outputs, the teacher's hidden]`
    features: Tensor,
    divergence: Divergence,
    temperature: f32,
}

/// The result of distillation at one response token.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TokenDivergence {
    pub divergence: f32,
    /// The student's entropy.
    pub entropy: f32,
}

impl Model {
    /// Runs a teacher's forward pass up to its head.
    pub fn teacher_features(
        &self,
        pack: &PackedBatch,
        divergence: Divergence,
        temperature: f32,
    ) -> Result<TeacherFeatures<'_>> {
        let features = PackedForward::new(self, pack, self.params.ranks.sequence)?.infer()?;
        Ok(TeacherFeatures { teacher: self, features, divergence, temperature })
    }

    /// The student's divergence from the teacher at each response token.
    pub fn divergences(&self, pack: &PackedBatch, teacher_features: &TeacherFeatures) -> Result<Vec<TokenDivergence>> {
        let mut pass = PackedForward::new(self, pack, self.params.ranks.sequence)?;
        let features = pass.infer()?;
        let weights = vec![0.0; pass.slice.targets.len()];
        self.chunked_divergences(&features, &pass.slice, teacher_features, &weights, |_, _| Ok(()))
    }

    /// Like [`divergences`](Self::divergences), but also adds to `sums` the gradient of their sum, weighted by
    /// `weights`.
    pub fn distill(
        &self,
        pack: &PackedBatch,
        teacher_features: &TeacherFeatures,
        weights: &[f32],
        sums: &Gradients,
    ) -> Result<Vec<TokenDivergence>> {
        let tape = Tape::record(self, pack)?;
        let mut d_features = Vec::new();
        let slice = &tape.pass.slice;
        let weights = slice.select_outputs(weights);
        let results =
            self.chunked_divergences(&tape.features, slice, teacher_features, &weights, |features, d_logits| {
                d_features.push(self.head_backward(sums, features, d_logits)?);
                Ok(())
            })?;
        tape.backward(Tensor::cat(&d_features, 0)?, sums)?;
        Ok(results)
    }

    /// Computes the divergences chunk by chunk. `visit` receives each chunk's features and the gradient of its logits.
    fn chunked_divergences(
        &self,
        features: &Tensor,
        slice: &PackSlice,
        teacher_features: &TeacherFeatures,
        weights: &[f32],
        mut visit: impl FnMut(&Tensor, Tensor) -> Result<()>,
    ) -> Result<Vec<TokenDivergence>> {
        let &TeacherFeatures { teacher, divergence, temperature, .. } = teacher_features;
        let mut results = Vec::new();
        for rows in self.logit_chunks(slice.targets.len()) {
            let features = features.narrow(0, rows.start, rows.len())?;
            let logits = self.apply_head(&features)?;
            // The teacher's vocabulary may be padded to a larger size than the student's.
            let teacher_logits = teacher.apply_head(&teacher_features.features.narrow(0, rows.start, rows.len())?)?;
            let teacher_logits = teacher_logits.narrow(1, 0, self.config.vocabulary)?.contiguous()?;
            let stats = self.kernels().token_stats(&logits, &slice.targets[rows.clone()], temperature)?;
            let d_logits = self.uncapped_gradient(logits, |logits| {
                let (values, d_logits) =
                    self.kernels().divergence(logits, &teacher_logits, &weights[rows], divergence, temperature)?;
                for (divergence, stats) in values.into_iter().zip(stats) {
                    results.push(TokenDivergence { divergence, entropy: stats.entropy });
                }
                Ok(d_logits)
            })?;
            visit(&features, d_logits)?;
        }
        slice.gather_outputs(results)
    }
}
