//! The shapes of the kernels for hyper-connections, in which each token has several residual streams.

use candle_core::{DType, Result, Tensor};

use crate::require;

/// Checks the inputs of [`gated_mean`](crate::Kernels::gated_mean), and returns the shape of its result.
pub(crate) fn gated_mean_shape(gate: &Tensor, x: &Tensor, streams: usize) -> Result<(usize, usize)> {
    let (rows, total) = x.dims2()?;
    require!(gate.dims() == x.dims() && total.is_multiple_of(streams));
    Ok((rows, total / streams))
}

/// Checks the inputs of [`broadcast_streams`](crate::Kernels::broadcast_streams), and returns `[rows, streams, width]`.
pub(crate) fn broadcast_sizes(x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<[usize; 3]> {
    let (rows, width) = x.dims2()?;
    let (weight_rows, streams) = weights.dims2()?;
    require!(weights.dtype() == DType::F32 && (weight_rows == rows || weight_rows == 1));
    require!(residual.is_none_or(|residual| residual.dims() == [rows, streams * width]));
    Ok([rows, streams, width])
}

/// Checks the inputs of [`dot_streams`](crate::Kernels::dot_streams), and returns `[rows, streams, width]`.
pub(crate) fn dot_sizes(x: &Tensor, y: &Tensor) -> Result<[usize; 3]> {
    let (rows, width) = y.dims2()?;
    let (x_rows, total) = x.dims2()?;
    require!(x_rows == rows && total.is_multiple_of(width));
    Ok([rows, total / width, width])
}
