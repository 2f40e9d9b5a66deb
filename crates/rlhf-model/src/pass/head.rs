//! The model's head. Under tensor parallelism, each rank computes the logits of its part of the vocabulary and the
//! ranks all-gather them, so everything after the head works as on one rank.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::{Activation, concatenate};

use crate::model::Model;
use crate::params::{AxisPartition, Gradients};

impl Model {
    /// Maps `[rows, hidden]` to `[rows, vocabulary or labels]`. The result is float32 at any precision, because
    /// bfloat16 would round a large logit by a few hundredths of a nat.
    pub(crate) fn apply_head(&self, features: &Tensor) -> Result<Tensor> {
        let mut local = self.decoder.head.forward_in(self.runtime(), features, DType::F32)?;
        if let Some(cap) = self.decoder.logit_cap {
            local = self.kernels().activate(Activation::SoftCap(cap), &local, None)?;
        }
        let Some(vocabulary) = &self.decoder.vocabulary else { return Ok(local) };
        let rows = local.dim(0)?;
        let padding = rows * vocabulary.length_on(0) - local.elem_count();
        let padded = local.flatten_all()?.pad_with_zeros(0, 0, padding)?;
        let gathered = self.params.ranks.tensor.all_gather(&padded)?.wait()?;
        Ok(concatenate(&logits_by_rank(vocabulary, &gathered, rows)?)?.squeeze(1)?)
    }

    /// Calls `differentiate`, which turns logits into their gradient, and returns the gradient of the logits before any
    /// soft-capping.
    pub(super) fn uncapped_gradient(
        &self,
        logits: Tensor,
        differentiate: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let kernels = self.kernels();
        let Some(cap) = self.decoder.logit_cap else { return differentiate(logits) };
        // The slopes come first, because the gradient may overwrite the logits.
        let slopes = kernels.activate(Activation::SoftCapSlope(cap), &logits, None)?;
        let d_logits = differentiate(logits)?;
        Ok(kernels.activate(Activation::PRODUCT, &d_logits, Some(&slopes.to_dtype(d_logits.dtype())?))?)
    }

    /// Backpropagates `d_output` through the head, and returns the gradient of `features`.
    pub(super) fn head_backward(&self, sums: &Gradients, features: &Tensor, d_output: Tensor) -> Result<Tensor> {
        let rt = self.runtime();
        let head = &self.decoder.head;
        let Some(vocabulary) = &self.decoder.vocabulary else {
            return head.backward(rt, sums, features, &d_output, None);
        };
        let d_features = head.backward(rt, sums, features, &vocabulary.take(d_output, 1)?, None)?;
        rt.all_reduce(&d_features)?;
        Ok(d_features)
    }
}

/// Splits all-gathered logits into a view for each rank, `[rows, 1, the rank's vocabulary]`. In `gathered`, each rank's
/// logits are padded to the length of the first rank's.
pub(super) fn logits_by_rank(vocabulary: &AxisPartition, gathered: &Tensor, rows: usize) -> Result<Vec<Tensor>> {
    let padded_len = rows * vocabulary.length_on(0);
    let mut views = Vec::new();
    for rank in 0..vocabulary.ranks() {
        let logits = gathered.narrow(0, rank * padded_len, rows * vocabulary.length_on(rank))?;
        views.push(logits.reshape((rows, 1, ()))?);
    }
    Ok(views)
}
