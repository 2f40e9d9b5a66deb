//! Several projections of one input, such as Q, K and V. They come from separate linear layers, or from column ranges
//! of one fused layer.

use anyhow::{Result, anyhow};
use candle_core::Tensor;

use crate::layers::linear::Linear;
use crate::layers::runtime::Runtime;
use crate::params::{Gradients, ParamId};

#[derive(Clone)]
pub(crate) struct Projection {
    /// One layer for each result, or a single fused layer.
    pub linears: Vec<Linear>,
    /// The width of each result.
    pub widths: Vec<usize>,
}

impl Projection {
    pub fn is_fused(&self) -> bool {
        self.linears.len() < self.widths.len()
    }

    /// Splits `fused [tokens, sum of the widths]` into a view for each result.
    pub fn columns(&self, fused: &Tensor) -> Result<Vec<Tensor>> {
        let mut results = Vec::with_capacity(self.widths.len());
        let mut start = 0;
        for &width in &self.widths {
            results.push(fused.narrow(1, start, width)?);
            start += width;
        }
        Ok(results)
    }

    pub fn forward(&self, rt: Runtime, x: &Tensor) -> Result<Vec<Tensor>> {
        if !self.is_fused() {
            return self.linears.iter().map(|linear| linear.forward(rt, x)).collect();
        }
        let fused = self.linears[0].forward(rt, x)?;
        // The results are copied out, so that a kernel can write to one while it reads another.
        self.columns(&fused)?.iter().map(|view| Ok(view.force_contiguous()?)).collect()
    }

    /// Returns the gradient of `x`, from the gradient of each result.
    pub fn backward(&self, rt: Runtime, grads: &Gradients, x: &Tensor, d: &[Tensor]) -> Result<Tensor> {
        if self.is_fused() {
            return self.linears[0].backward(rt, grads, x, &Tensor::cat(d, 1)?, None);
        }
        let mut d_x = self.linears[0].backward(rt, grads, x, &d[0], None)?;
        for (linear, d) in self.linears.iter().zip(d).skip(1) {
            d_x = linear.backward(rt, grads, x, d, Some(d_x))?;
        }
        Ok(d_x)
    }

    /// Returns the weights, if a decode step can multiply by all of them in one fused GEMM. It does so only if
    /// it has no bias to add to the result.
    pub fn fusable_weights(&self) -> Option<Vec<ParamId>> {
        let is_plain = |linear: &Linear| linear.adapter.is_none() && !linear.inputs_first;
        if self.linears.len() < 2 || !self.linears.iter().all(is_plain) {
            return None;
        }
        Some(self.linears.iter().map(|linear| linear.weight).collect())
    }
}

/// Returns a projection's results as an array, so that a pattern can name them.
pub(super) fn into_array<const N: usize>(results: Vec<Tensor>) -> Result<[Tensor; N]> {
    results.try_into().map_err(|results: Vec<Tensor>| anyhow!("a projection has {} results, not {N}", results.len()))
}
