//! Several results from one input: from a linear layer each, or as the columns of one.

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::linear::Linear;
use crate::layers::runtime::Runtime;
use crate::params::{Gradients, Id};

#[derive(Clone)]
pub(crate) struct Projection {
    /// One, or one for each width.
    pub linears: Vec<Linear>,
    pub widths: Vec<usize>,
}

impl Projection {
    pub fn is_fused(&self) -> bool {
        self.linears.len() < self.widths.len()
    }

    /// The results, as views of `[tokens, all widths]`.
    pub fn columns(&self, whole: &Tensor) -> Result<Vec<Tensor>> {
        let part = |(at, &width): (usize, &usize)| Ok(whole.narrow(1, self.widths[..at].iter().sum(), width)?);
        self.widths.iter().enumerate().map(part).collect()
    }

    pub fn forward(&self, rt: Runtime, x: &Tensor) -> Result<Vec<Tensor>> {
        if !self.is_fused() {
            return self.linears.iter().map(|linear| linear.forward(rt, x)).collect();
        }
        // Copies, so that kernels can change one while they read another.
        self.columns(&self.linears[0].forward(rt, x)?)?.iter().map(|part| Ok(part.force_contiguous()?)).collect()
    }

    /// From the gradient of each result to that of `x`.
    pub fn backward(&self, rt: Runtime, sums: &Gradients, x: &Tensor, d: &[Tensor]) -> Result<Tensor> {
        if self.is_fused() {
            return self.linears[0].backward(rt, sums, x, &Tensor::cat(d, 1)?, None);
        }
        let d_x = self.linears[0].backward(rt, sums, x, &d[0], None)?;
        self.linears.iter().zip(d).skip(1).try_fold(d_x, |d_x, (linear, d)| linear.backward(rt, sums, x, d, Some(d_x)))
    }

    /// Its weights, if decoding can multiply them as one matrix. That adds no biases.
    pub fn joinable(&self) -> Option<Vec<Id>> {
        let is_plain = |linear: &Linear| linear.adapter.is_none() && !linear.inputs_first;
        (self.linears.len() > 1 && self.linears.iter().all(is_plain))
            .then(|| self.linears.iter().map(|it| it.weight).collect())
    }
}
