//! Launches RMSNorm and LayerNorm, whose kernels are in `norm.cuh`.

use candle_core::{DType, Result, Tensor};

use super::launch::{CHUNK, Grid, MAX_THREADS, THREADS, WARP, is_aligned, launch};
use super::{Cuda, rows};
use crate::{Gradient, NormKind, NormWeights, require};

/// The number of rows in a *strip*, over which one thread sums the weight's gradient.
const STRIP_ROWS: usize = 16;
/// This must match `MAX_BLOCK_ROWS` in `norm.cuh`.
const MAX_BLOCK_ROWS: usize = 256;

/// Checks the shapes, and returns `(rows, width)` for `x` viewed as rows that are each normalised.
fn checked_shape(x: &Tensor, same_shape: &[Option<&Tensor>], norm: &NormWeights) -> Result<(usize, usize)> {
    let width = norm.width(x)?;
    require!(same_shape.iter().flatten().all(|other| other.dims() == x.dims()));
    Ok((x.elem_count() / width, width))
}

/// Adds `residual` to `x` in place, if there is one, and then writes the normalised `x` to `out`.
pub fn forward(cuda: &Cuda, out: &Tensor, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<()> {
    let (rows, width) = checked_shape(x, &[Some(out), residual], norm)?;
    let weight = &norm.weight;
    let bias = norm.bias.as_ref();
    let is_fast = width.is_multiple_of(CHUNK)
        && width <= MAX_THREADS * CHUNK
        && [out, x].into_iter().chain(residual).all(|tensor| is_aligned(tensor, DType::BF16))
        && [weight].into_iter().chain(bias).all(|tensor| is_aligned(tensor, DType::F32));
    let kernel = if is_fast { "norm_forward_fast" } else { "norm_forward_any" };
    let grid = if is_fast && width > WARP * CHUNK {
        Grid::new(rows, (width / CHUNK).next_multiple_of(WARP))
    } else {
        Grid::new(rows.div_ceil(THREADS / WARP), THREADS)
    };
    let subtracts_mean = usize::from(norm.kind == NormKind::Layer);
    // SAFETY: `checked_shape` has checked the shapes, and the fast kernel's types and alignment are checked above.
    unsafe {
        launch!(
            cuda,
            kernel,
            grid,
            out,
            x,
            residual,
            weight,
            norm.offset,
            bias,
            subtracts_mean,
            norm.epsilon,
            norm.groups,
            rows,
            width
        )
    }
}

/// Replaces `d` with the gradient of `x`, plus `d_residual` if there is one. Adds to the `gradients` of the weight and
/// the bias.
pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    d_residual: Option<&Tensor>,
    x: &Tensor,
    norm: &NormWeights,
    gradients: [Gradient; 2],
) -> Result<()> {
    let (rows, width) = checked_shape(x, &[Some(d), d_residual], norm)?;
    let rows = rows / norm.groups;
    let allocate_partials = |gradient: Gradient| {
        gradient.map(|_| cuda.empty((rows.div_ceil(STRIP_ROWS), norm.groups * width), DType::F32)).transpose()
    };
    let partials = [allocate_partials(gradients[0])?, allocate_partials(gradients[1])?];
    // A block takes enough strips to give each of its threads one chunk of columns.
    let block_rows = (THREADS / width.div_ceil(CHUNK) * STRIP_ROWS).clamp(STRIP_ROWS, MAX_BLOCK_ROWS);
    let grid = Grid { blocks: [rows.div_ceil(block_rows), norm.groups], threads: THREADS };
    let subtracts_mean = usize::from(norm.kind == NormKind::Layer);
    let [d_weights, d_biases] = partials.each_ref().map(Option::as_ref);
    // SAFETY: `checked_shape` has checked the shapes, and the partial gradients have a row for each strip.
    unsafe {
        launch!(
            cuda,
            "norm_backward",
            grid,
            d,
            x,
            d_residual,
            &norm.weight,
            norm.offset,
            d_weights,
            d_biases,
            subtracts_mean,
            norm.epsilon,
            STRIP_ROWS,
            block_rows,
            rows,
            width
        )
    }?;
    for (gradient, partials) in gradients.iter().flatten().zip(partials.iter().flatten()) {
        rows::sum_rows(cuda, gradient, partials)?;
    }
    Ok(())
}
