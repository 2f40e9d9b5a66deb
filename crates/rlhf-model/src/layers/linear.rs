//! A linear layer with an optional LoRA adapter, from `x [tokens, inputs]` to `y [tokens, outputs]`.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::Weight;

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, ParamId};

#[derive(Clone)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`, or `[inputs, outputs]` if `inputs_first` is set, as in GPT-2's `Conv1D`.
    pub weight: ParamId,
    pub bias: Option<ParamId>,
    pub inputs_first: bool,
    pub adapter: Option<Adapter>,
    /// Whether this rank's inputs only duplicate another rank's, as when there are more tensor-parallel ranks than
    /// heads. The output is then multiplied by 0, so that the all-reduce counts it once.
    pub is_redundant: bool,
}

/// A LoRA adapter, which adds `scale × b × a` to the weight.
#[derive(Clone, Copy)]
pub(crate) struct Adapter {
    /// `[rank, inputs]`
    pub a: ParamId,
    /// `[outputs, rank]`
    pub b: ParamId,
    pub scale: f32,
}

impl Linear {
    /// Returns a view of the weight as `[outputs, inputs]`.
    pub fn matrix(&self, rt: Runtime) -> Result<Weight> {
        let weight = rt.weight(self.weight);
        Ok(if self.inputs_first { weight.t()? } else { weight })
    }

    /// Returns the factor of the output: 0 on a redundant rank, and 1 otherwise.
    pub fn factor(&self) -> f32 {
        if self.is_redundant { 0.0 } else { 1.0 }
    }

    pub fn forward(&self, rt: Runtime, x: &Tensor) -> Result<Tensor> {
        self.forward_in(rt, x, rt.kernels.precision())
    }

    /// Runs the forward pass with a result in `dtype`.
    pub fn forward_in(&self, rt: Runtime, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let y = rt.matmul_in(x, &self.matrix(rt)?.t()?, dtype)?;
        if let Some(bias) = self.bias {
            rt.kernels.add(&y, &rt.tensor(bias))?;
        }
        if let Some(Adapter { a, b, scale }) = self.adapter {
            let low_rank = rt.matmul(x, &rt.weight(a).t()?)?;
            rt.matmul_add(&y, scale, &low_rank, &rt.weight(b).t()?)?;
        }
        rt.scale(&y, self.factor())
    }

    /// Adds to the parameters' gradients, and returns the gradient of `x`. If `x` also feeds other layers, pass their
    /// gradient as `d_x`, and this layer's is added to it.
    pub fn backward(
        &self,
        rt: Runtime,
        grads: &Gradients,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Option<Tensor>,
    ) -> Result<Tensor> {
        let d_y = &rt.scale(d_y, self.factor())?;
        if let Some(d_weight) = grads.get(self.weight) {
            let (left, right) = if self.inputs_first { (x, d_y) } else { (d_y, x) };
            rt.matmul_add(&d_weight, 1.0, &left.t()?, &right.clone().into())?;
        }
        if let Some(d_bias) = self.bias.and_then(|bias| grads.get(bias)) {
            rt.kernels.add_rows(&d_bias, d_y)?;
        }
        let d_x = match d_x {
            Some(d_x) => {
                rt.matmul_add(&d_x, 1.0, d_y, &self.matrix(rt)?)?;
                d_x
            }
            None => rt.matmul(d_y, &self.matrix(rt)?)?,
        };
        if let Some(Adapter { a, b, scale }) = self.adapter {
            let d_low_rank = rt.matmul(d_y, &rt.weight(b))?; // [tokens, rank]
            rt.matmul_add(&d_x, scale, &d_low_rank, &rt.weight(a))?;
            if let (Some(d_a), Some(d_b)) = (grads.get(a), grads.get(b)) {
                rt.matmul_add(&d_a, scale, &d_low_rank.t()?, &x.clone().into())?;
                let low_rank = rt.matmul(x, &rt.weight(a).t()?)?;
                rt.matmul_add(&d_b, scale, &d_y.t()?, &low_rank.into())?;
            }
        }
        Ok(d_x)
    }
}
