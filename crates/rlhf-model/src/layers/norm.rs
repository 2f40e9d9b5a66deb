//! RMSNorm or LayerNorm of `x [tokens, _]`. The weight's length decides whether it normalises each row or each head.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{NormGradients, NormKind, NormWeights};

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, ParamId};

pub(crate) struct Norm {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: ParamId,
    pub bias: Option<ParamId>,
    /// Added to the weight to give the gain.
    pub offset: f32,
    /// The number of equal parts of the weight, whose inputs are normalised separately.
    pub groups: usize,
}

impl Norm {
    /// An RMSNorm whose gain is the weight.
    pub fn rms(weight: ParamId, epsilon: f32) -> Self {
        Self { kind: NormKind::Rms, epsilon, weight, bias: None, offset: 0.0, groups: 1 }
    }

    pub fn weights(&self, rt: Runtime) -> NormWeights {
        let weight = rt.tensor(self.weight);
        let bias = self.bias.map(|bias| rt.tensor(bias));
        NormWeights { kind: self.kind, epsilon: self.epsilon, weight, bias, offset: self.offset, groups: self.groups }
    }

    /// Adds `residual` to `x` in place, and returns the normalised sum.
    pub fn forward(&self, rt: Runtime, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        Ok(rt.kernels.norm(x, residual, &self.weights(rt))?)
    }

    /// Overwrites `d`, the gradient of the output, with the gradient of `x` plus `d_residual`.
    pub fn backward(
        &self,
        rt: Runtime,
        grads: &Gradients,
        x: &Tensor,
        d: &Tensor,
        d_residual: Option<&Tensor>,
    ) -> Result<()> {
        let d_weight = grads.get(self.weight);
        let d_bias = self.bias.and_then(|bias| grads.get(bias));
        let weights = self.weights(rt);
        let gradients = NormGradients { weight: d_weight.as_ref(), bias: d_bias.as_ref() };
        Ok(rt.kernels.norm_backward(d, d_residual, x, &weights, gradients)?)
    }
}
