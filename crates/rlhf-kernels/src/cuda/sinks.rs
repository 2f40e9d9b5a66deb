//! Attention's sinks in a pass.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, launch, pointer};
use crate::{Attended, require};

pub fn forward(cuda: &Cuda, attended: Attended, sinks: &Tensor) -> Result<Attended> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let without = attended.log_sum_exp.t()?.contiguous()?;
    let sums = cuda.empty((heads, tokens), DType::F32)?;
    let [with, without, sinks] = [&sums, &without, sinks].map(|x| pointer(x, DType::F32));
    let grid = Grid::chunks(tokens * heads, size);
    // SAFETY: the shapes are checked above.
    unsafe { launch!(cuda, "sink", grid, &attended.output, with?, without?, sinks?, tokens, heads, size) }?;
    Ok(Attended { log_sum_exp: sums.t()?, ..attended })
}

/// Each token's term of the gradient, `[tokens, query heads]`.
pub fn backward(cuda: &Cuda, d: &Tensor, attended: &Attended, sinks: &Tensor) -> Result<Tensor> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let sums = attended.log_sum_exp.t()?.contiguous()?;
    require!(d.dims() == attended.output.dims());
    let terms = cuda.empty((tokens, heads), DType::F32)?;
    let grid = Grid::chunks(tokens * heads, 1);
    let [to, sums, sinks] = [&terms, &sums, sinks].map(|x| pointer(x, DType::F32));
    // SAFETY: the shapes are checked above.
    unsafe { launch!(cuda, "sink_backward", grid, to?, d, &attended.output, sums?, sinks?, tokens, heads, size) }?;
    Ok(terms)
}
