//! Distillation's pass. A divergence over the vocabulary is no function of one token's log-probability, so the head's
//! forward and backward pass are taken together, a chunk of logits at a time.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Divergence;
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::Pack;
use crate::pass::packed::Packed;
use crate::pass::slice::Slice;
use crate::pass::tape::Tape;

/// A teacher's view of a pack. It is used within the teacher's [`Model::together`], which holds its head.
pub struct Teaching<'a> {
    teacher: &'a Model,
    /// `[own outputs, the teacher's hidden]`
    features: Tensor,
    divergence: Divergence,
    temperature: f32,
}

/// Of one output.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Distilled {
    pub divergence: f32,
    /// The student's.
    pub entropy: f32,
}

impl Model {
    /// All of a teacher's pass but its head.
    pub fn teach(&self, pack: &Pack, divergence: Divergence, temperature: f32) -> Result<Teaching<'_>> {
        let features = Packed::new(self, pack, self.params.ranks.sequence)?.infer()?;
        Ok(Teaching { teacher: self, features, divergence, temperature })
    }

    pub fn divergences(&self, pack: &Pack, teaching: &Teaching) -> Result<Vec<Distilled>> {
        let mut pass = Packed::new(self, pack, self.params.ranks.sequence)?;
        let features = pass.infer()?;
        let weights = vec![0.0; pass.slice.targets.len()];
        self.compare(&features, &pass.slice, teaching, &weights, |_, _| Ok(()))
    }

    /// Also adds to `sums` the gradient of the sum of each output's divergence times its weight.
    pub fn distill(
        &self,
        pack: &Pack,
        teaching: &Teaching,
        weights: &[f32],
        sums: &Gradients,
    ) -> Result<Vec<Distilled>> {
        let tape = Tape::record(self, pack)?;
        let mut d_features = Vec::new();
        let slice = &tape.pass.slice;
        let results = self.compare(&tape.features, slice, teaching, &slice.select(weights), |features, d_logits| {
            self.head_backward(sums, features, d_logits).map(|d| d_features.push(d))
        })?;
        tape.backward(Tensor::cat(&d_features, 0)?, sums).map(|()| results)
    }

    /// `visit` is given each chunk's features, and the gradient of its logits.
    fn compare(
        &self,
        features: &Tensor,
        slice: &Slice,
        teaching: &Teaching,
        weights: &[f32],
        mut visit: impl FnMut(&Tensor, Tensor) -> Result<()>,
    ) -> Result<Vec<Distilled>> {
        let &Teaching { teacher, divergence, temperature, .. } = teaching;
        let mut results = Vec::new();
        for rows in self.chunks(slice.targets.len()) {
            let features = features.narrow(0, rows.start, rows.len())?;
            let logits = self.apply_head(&features)?;
            // A teacher's embedding may have more spare rows.
            let taught = teacher.apply_head(&teaching.features.narrow(0, rows.start, rows.len())?)?;
            let taught = taught.narrow(1, 0, self.config.vocabulary)?.contiguous()?;
            let stats = self.kernels().token_stats(&logits, &slice.targets[rows.clone()], temperature)?;
            let (values, d_logits) =
                self.kernels().divergence(logits, &taught, &weights[rows], divergence, temperature)?;
            results.extend(
                values
                    .into_iter()
                    .zip(stats)
                    .map(|(divergence, stats)| Distilled { divergence, entropy: stats.entropy }),
            );
            visit(&features, d_logits)?;
        }
        slice.join(results)
    }
}
