//! Linear and normalisation layers, forward and backward. Inputs and outputs are `[tokens, features]`.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::{NormKind, NormWeights};

use crate::model::Model;
use crate::params::Id;
use crate::params::gradients::Gradients;

#[derive(Clone)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`, or the reverse with `inputs_first`.
    pub weight: Id,
    pub bias: Option<Id>,
    pub inputs_first: bool,
    pub adapter: Option<Adapter>,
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
    pub fn matrix(&self, model: &Model) -> Result<Tensor> {
        let weight = model.params.tensor(self.weight);
        Ok(if self.inputs_first { weight.t()? } else { weight })
    }

    pub fn forward(&self, model: &Model, x: &Tensor) -> Result<Tensor> {
        self.forward_in(model, x, model.kernels().precision())
    }

    pub fn forward_in(&self, model: &Model, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let y = model.matmul_in(x, &self.matrix(model)?.t()?, dtype)?;
        if let Some(bias) = self.bias {
            model.kernels().add(&y, &model.params.tensor(bias))?;
        }
        if let Some(Adapter { a, b, scale }) = self.adapter {
            model.matmul_add(
                &y,
                scale,
                &model.matmul(x, &model.params.tensor(a).t()?)?,
                &model.params.tensor(b).t()?,
            )?;
        }
        Ok(y)
    }

    /// Adds to the parameters' gradients, and gives that of `x`, added to `d_x` where `x` has other users.
    pub fn backward(
        &self,
        model: &Model,
        sums: &Gradients,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Option<Tensor>,
    ) -> Result<Tensor> {
        if let Some(d_weight) = sums.get(self.weight) {
            let (left, right) = if self.inputs_first { (x, d_y) } else { (d_y, x) };
            model.matmul_add(&d_weight, 1.0, &left.t()?, right)?;
        }
        if let Some(d_bias) = self.bias.and_then(|bias| sums.get(bias)) {
            model.kernels().add_rows(&d_bias, d_y)?;
        }
        let d_x = match d_x {
            Some(d_x) => model.matmul_add(&d_x, 1.0, d_y, &self.matrix(model)?).map(|()| d_x)?,
            None => model.matmul(d_y, &self.matrix(model)?)?,
        };
        if let Some(Adapter { a, b, scale }) = self.adapter {
            let d_low = model.matmul(d_y, &model.params.tensor(b))?; // [tokens, rank]
            model.matmul_add(&d_x, scale, &d_low, &model.params.tensor(a))?;
            if let (Some(d_a), Some(d_b)) = (sums.get(a), sums.get(b)) {
                model.matmul_add(&d_a, scale, &d_low.t()?, x)?;
                model.matmul_add(&d_b, scale, &d_y.t()?, &model.matmul(x, &model.params.tensor(a).t()?)?)?;
            }
        }
        Ok(d_x)
    }
}

#[derive(Clone)]
pub(crate) struct Normalizer {
    pub kind: NormKind,
    pub weight: Id,
    pub bias: Option<Id>,
}

impl Normalizer {
    pub fn weights(&self, model: &Model) -> NormWeights {
        let (weight, bias) = (model.params.tensor(self.weight), self.bias.map(|bias| model.params.tensor(bias)));
        NormWeights { kind: self.kind, epsilon: model.config.epsilon, weight, bias }
    }

    pub fn forward(&self, model: &Model, x: &Tensor) -> Result<Tensor> {
        self.add_and_forward(model, x, None)
    }

    /// Adds `residual` to `x` first.
    pub fn add_and_forward(&self, model: &Model, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        Ok(model.kernels().norm(x, residual, &self.weights(model).as_norm())?)
    }

    /// Turns `d`, the gradient of the output, into that of `x` plus `d_residual`.
    pub fn backward(
        &self,
        model: &Model,
        sums: &Gradients,
        x: &Tensor,
        d: &Tensor,
        d_residual: Option<&Tensor>,
    ) -> Result<()> {
        let (d_weight, d_bias) = (sums.get(self.weight), self.bias.and_then(|bias| sums.get(bias)));
        let (weights, gradients) = (self.weights(model), [d_weight.as_ref(), d_bias.as_ref()]);
        Ok(model.kernels().norm_backward(d, d_residual, x, &weights.as_norm(), gradients)?)
    }
}
