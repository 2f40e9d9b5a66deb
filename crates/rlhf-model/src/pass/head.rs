//! The head. Ranks that divide the vocabulary gather each other's logits, so all that follows is as on one rank.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::concatenate;

use crate::model::Model;
use crate::params::{Gradients, Parts};

impl Model {
    /// In float32 at any precision: bfloat16 would round a large logit by a few hundredths of a nat.
    pub(crate) fn apply_head(&self, features: &Tensor) -> Result<Tensor> {
        let own = self.decoder.head.forward_in(self.runtime(), features, DType::F32)?;
        let Some(vocabulary) = &self.decoder.vocabulary else { return Ok(own) };
        let rows = own.dim(0)?;
        let padded = own.flatten_all()?.pad_with_zeros(0, 0, rows * vocabulary.length_on(0) - own.elem_count())?;
        let all = self.params.ranks.tensor.all_gather(&padded)?.wait()?;
        Ok(concatenate(&logits_of_each(vocabulary, &all, rows)?)?.squeeze(1)?)
    }

    /// From the gradient of the head's result to that of the `features`.
    pub(super) fn head_backward(&self, sums: &Gradients, features: &Tensor, d: Tensor) -> Result<Tensor> {
        let rt = self.runtime();
        let head = &self.decoder.head;
        let Some(vocabulary) = &self.decoder.vocabulary else { return head.backward(rt, sums, features, &d, None) };
        let d_features = head.backward(rt, sums, features, &vocabulary.take(d, 1)?, None)?;
        rt.sum_shares(&d_features).map(|()| d_features)
    }
}

/// Views of `[rows, 1, a rank's tokens]`. In `all`, each rank's logits are padded to the length of the first's.
pub(super) fn logits_of_each(vocabulary: &Parts, all: &Tensor, rows: usize) -> Result<Vec<Tensor>> {
    let of_rank = |rank: usize| {
        Ok(all.narrow(0, rank * rows * vocabulary.length_on(0), rows * vocabulary.length_on(rank))?.reshape((
            rows,
            1,
            (),
        ))?)
    };
    (0..vocabulary.ranks()).map(of_rank).collect()
}
