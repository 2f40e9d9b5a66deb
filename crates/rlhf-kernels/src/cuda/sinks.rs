//! Launches the kernels for attention sinks over a packed batch, which are in `sinks.cuh`.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, launch, pointer};
use crate::{AttentionOutput, require};

/// Adds the sinks to attention that was computed without them. It rescales the output in place, and returns it with the
/// new log-sum-exp.
pub fn forward(cuda: &Cuda, attended: AttentionOutput, sinks: &Tensor) -> Result<AttentionOutput> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let old_log_sum_exp = attended.log_sum_exp.t()?.contiguous()?;
    let new_log_sum_exp = cuda.empty((heads, tokens), DType::F32)?;
    let old = pointer(&old_log_sum_exp, DType::F32)?;
    let new = pointer(&new_log_sum_exp, DType::F32)?;
    let sinks = pointer(sinks, DType::F32)?;
    let grid = Grid::chunks(tokens * heads, size);
    // SAFETY: the shapes are checked above.
    unsafe { launch!(cuda, "sink", grid, &attended.output, new, old, sinks, tokens, heads, size) }?;
    Ok(AttentionOutput { log_sum_exp: new_log_sum_exp.t()?, ..attended })
}

/// Returns each token's contribution to the sinks' gradient, as `[tokens, query heads]`.
pub fn backward(cuda: &Cuda, d: &Tensor, attended: &AttentionOutput, sinks: &Tensor) -> Result<Tensor> {
    let [tokens, heads, size] = attended.sizes(sinks)?;
    let log_sum_exp = attended.log_sum_exp.t()?.contiguous()?;
    require!(d.dims() == attended.output.dims());
    let terms = cuda.empty((tokens, heads), DType::F32)?;
    let grid = Grid::chunks(tokens * heads, 1);
    let out = pointer(&terms, DType::F32)?;
    let sums = pointer(&log_sum_exp, DType::F32)?;
    let sinks = pointer(sinks, DType::F32)?;
    // SAFETY: the shapes are checked above.
    unsafe { launch!(cuda, "sink_backward", grid, out, d, &attended.output, sums, sinks, tokens, heads, size) }?;
    Ok(terms)
}
