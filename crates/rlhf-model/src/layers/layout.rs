//! How a block's tokens are arranged in a pack, and what its backward pass works with.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_kernels::{Indices, Rotation, Scan};

use crate::layers::balance::Outputs;
use crate::layers::runtime::Runtime;
use crate::layers::ulysses::Ulysses;
use crate::params::Gradients;

#[derive(Clone, Copy)]
pub(crate) struct Layout<'a> {
    pub ulysses: &'a Ulysses,
    /// Each of the model's rotary embeddings, at the tokens' positions.
    pub rotations: &'a [Rotation],
    /// If the model has recurrent layers.
    pub scan: Option<&'a Scan>,
    pub outputs: &'a Outputs,
    /// In the last block, the rows whose outputs are wanted. The others are needed only for those that follow them.
    pub wanted: Option<&'a Indices>,
}

#[derive(Clone, Copy)]
pub(crate) struct Backward<'a> {
    pub rt: Runtime<'a>,
    pub sums: &'a Gradients,
    pub layout: Layout<'a>,
}

impl<'a> Layout<'a> {
    pub fn scan(self) -> Result<&'a Scan> {
        self.scan.context("a recurrent layer has no order for its tokens")
    }

    /// From `[tokens, _]` to `[wanted, _]`.
    pub fn select(self, rt: Runtime, x: &Tensor) -> Result<Tensor> {
        Ok(self.wanted.map_or_else(|| Ok(x.clone()), |rows| rt.kernels.gather(x, rows))?)
    }

    pub fn select_backward(self, rt: Runtime, d: Tensor, tokens: usize) -> Result<Tensor> {
        let Some(rows) = self.wanted else { return Ok(d) };
        let spread = Tensor::zeros((tokens, d.dim(1)?), d.dtype(), d.device())?;
        rt.kernels.scatter_add(&spread, rows, &d)?;
        Ok(spread)
    }
}
