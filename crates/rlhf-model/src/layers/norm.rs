//! RMS or layer normalisation of `x [tokens, _]`, over each run of the weight's length: a row, or a head.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{NormKind, NormWeights};

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, Id};

pub(crate) struct Norm {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: Id,
    pub bias: Option<Id>,
    /// The gain is the weight plus this.
    pub offset: f32,
}

impl Norm {
    pub fn weights(&self, rt: Runtime) -> NormWeights {
        let weight = rt.tensor(self.weight);
        let bias = self.bias.map(|bias| rt.tensor(bias));
        NormWeights { kind: self.kind, epsilon: self.epsilon, weight, bias, offset: self.offset }
    }

    /// Adds `residual` to `x` first.
    pub fn forward(&self, rt: Runtime, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        Ok(rt.kernels.norm(x, residual, &self.weights(rt))?)
    }

    /// Turns `d`, the gradient of the output, into that of `x` plus `d_residual`.
    pub fn backward(
        &self,
        rt: Runtime,
        sums: &Gradients,
        x: &Tensor,
        d: &Tensor,
        d_residual: Option<&Tensor>,
    ) -> Result<()> {
        let d_weight = sums.get(self.weight);
        let d_bias = self.bias.and_then(|bias| sums.get(bias));
        let weights = self.weights(rt);
        let gradients = [d_weight.as_ref(), d_bias.as_ref()];
        Ok(rt.kernels.norm_backward(d, d_residual, x, &weights, gradients)?)
    }
}
