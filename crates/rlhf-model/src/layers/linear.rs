//! A linear layer, perhaps with LoRA: from `x [tokens, inputs]` to `y [tokens, outputs]`.

use anyhow::Result;
use candle_core::{DType, Tensor};

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, Id};

#[derive(Clone)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`, or the reverse with `inputs_first`.
    pub weight: Id,
    pub bias: Option<Id>,
    pub inputs_first: bool,
    pub adapter: Option<Adapter>,
    /// Whether its inputs are copies of another rank's, so that its result must count for nothing.
    pub is_spare: bool,
}

/// LoRA: adds `scale × b a` to the weight.
#[derive(Clone, Copy)]
pub(crate) struct Adapter {
    /// `[rank, inputs]`
    pub a: Id,
    /// `[outputs, rank]`
    pub b: Id,
    pub scale: f32,
}

impl Linear {
    /// A view of the weight as `[outputs, inputs]`.
    pub fn matrix(&self, rt: Runtime) -> Result<Tensor> {
        let weight = rt.tensor(self.weight);
        Ok(if self.inputs_first { weight.t()? } else { weight })
    }

    pub fn factor(&self) -> f32 {
        if self.is_spare { 0.0 } else { 1.0 }
    }

    pub fn forward(&self, rt: Runtime, x: &Tensor) -> Result<Tensor> {
        self.forward_in(rt, x, rt.kernels.precision())
    }

    pub fn forward_in(&self, rt: Runtime, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let y = rt.matmul_in(x, &self.matrix(rt)?.t()?, dtype)?;
        if let Some(bias) = self.bias {
            rt.kernels.add(&y, &rt.tensor(bias))?;
        }
        if let Some(Adapter { a, b, scale }) = self.adapter {
            rt.matmul_add(&y, scale, &rt.matmul(x, &rt.tensor(a).t()?)?, &rt.tensor(b).t()?)?;
        }
        rt.scale(&y, self.factor())
    }

    /// Adds to the parameters' gradients, and gives that of `x`, added to `d_x` where `x` has other users.
    pub fn backward(
        &self,
        rt: Runtime,
        sums: &Gradients,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Option<Tensor>,
    ) -> Result<Tensor> {
        let d_y = &rt.scale(d_y, self.factor())?;
        if let Some(d_weight) = sums.get(self.weight) {
            let (left, right) = if self.inputs_first { (x, d_y) } else { (d_y, x) };
            rt.matmul_add(&d_weight, 1.0, &left.t()?, right)?;
        }
        if let Some(d_bias) = self.bias.and_then(|bias| sums.get(bias)) {
            rt.kernels.add_rows(&d_bias, d_y)?;
        }
        let d_x = match d_x {
            Some(d_x) => rt.matmul_add(&d_x, 1.0, d_y, &self.matrix(rt)?).map(|()| d_x)?,
            None => rt.matmul(d_y, &self.matrix(rt)?)?,
        };
        if let Some(Adapter { a, b, scale }) = self.adapter {
            let d_low = rt.matmul(d_y, &rt.tensor(b))?; // [tokens, rank]
            rt.matmul_add(&d_x, scale, &d_low, &rt.tensor(a))?;
            if let (Some(d_a), Some(d_b)) = (sums.get(a), sums.get(b)) {
                rt.matmul_add(&d_a, scale, &d_low.t()?, x)?;
                rt.matmul_add(&d_b, scale, &d_y.t()?, &rt.matmul(x, &rt.tensor(a).t()?)?)?;
            }
        }
        Ok(d_x)
    }
}
