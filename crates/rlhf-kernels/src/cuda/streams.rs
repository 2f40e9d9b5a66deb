//! Launches the kernels for hyper-connections, which are in `streams.cuh`.

use candle_core::{Result, Tensor};

use super::Cuda;
use super::launch::{Grid, THREADS, WARP, f32_pointer, launch};
use crate::require;
use crate::streams::{broadcast_sizes, dot_sizes, gated_mean_shape};

pub fn gated_mean(cuda: &Cuda, out: &Tensor, gate: &Tensor, x: &Tensor, streams: usize) -> Result<()> {
    let (rows, width) = gated_mean_shape(gate, x, streams)?;
    require!(out.dims() == [rows, width]);
    // SAFETY: the shapes are checked above.
    unsafe { launch!(cuda, "gated_mean", Grid::chunks(rows, width), out, gate, x, rows, streams, width) }
}

pub fn broadcast(cuda: &Cuda, out: &Tensor, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<()> {
    let [rows, streams, width] = broadcast_sizes(x, weights, residual)?;
    require!(out.dims() == [rows, streams * width]);
    let weight_count = weights.elem_count();
    let weights = f32_pointer(Some(weights), weight_count)?;
    let grid = Grid::chunks(rows * streams, width);
    // SAFETY: the shapes are checked above.
    unsafe { launch!(cuda, "broadcast_streams", grid, out, x, residual, weights, weight_count, rows, streams, width) }
}

pub fn dot(cuda: &Cuda, out: &Tensor, x: &Tensor, y: &Tensor) -> Result<()> {
    let [rows, streams, width] = dot_sizes(x, y)?;
    let out = f32_pointer(Some(out), rows * streams)?;
    let grid = Grid::new((rows * streams).div_ceil(THREADS / WARP), THREADS);
    // SAFETY: the shapes are checked above.
    unsafe { launch!(cuda, "dot_streams", grid, out, x, y, rows, streams, width) }
}
