//! How a block's tokens are arranged, with what depends on that alone: the rotary embedding, and the choice of rows.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Indices, Qkv, Rotation};

use crate::layers::past::Past;
use crate::layers::runtime::Runtime;
use crate::layers::ulysses::Ulysses;

#[derive(Clone, Copy)]
pub(crate) struct Layout<'a> {
    pub ulysses: &'a Ulysses,
    /// For each token's position, unless positions are learned.
    pub rotation: Option<&'a Rotation>,
    /// In the last block, the rows whose outputs are wanted. The others are needed only as keys and values.
    pub wanted: Option<&'a Indices>,
    /// With the block's index. A pass that has one cannot go backwards.
    pub past: Option<(&'a Past<'a>, usize)>,
}

impl Layout<'_> {
    /// Rotates the queries and keys in place. The inverse is the backward pass.
    pub fn rotate(self, rt: Runtime, Qkv { query, key, .. }: &Qkv, inverse: bool) -> Result<()> {
        let Some(rotation) = self.rotation else { return Ok(()) };
        Ok([query, key].into_iter().try_for_each(|x| rt.kernels.rotate(x, rotation, inverse))?)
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
