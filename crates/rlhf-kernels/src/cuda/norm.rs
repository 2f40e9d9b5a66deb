//! RMS and layer normalisation.

use candle_core::{DType, Result, Tensor};

use super::launch::{CHUNK, Grid, MOST_THREADS, THREADS, WARP, is_aligned, launch};
use super::{Cuda, rows};
use crate::{Gradient, NormKind, NormWeights, require};

/// Rows whose gradients of the weight one thread adds up.
const STRIP: usize = 16;
/// As in `norm.cuh`.
const MOST_BLOCK_ROWS: usize = 256;

/// Checks the shapes, and gives `x`'s runs and their width.
fn runs(x: &Tensor, alike: &[Option<&Tensor>], norm: &NormWeights) -> Result<(usize, usize)> {
    let width = norm.weight.dims1()?;
    require!(x.elem_count().is_multiple_of(width) && norm.bias.as_ref().is_none_or(|bias| bias.dims() == [width]));
    require!(alike.iter().flatten().all(|other| other.dims() == x.dims()));
    Ok((x.elem_count() / width, width))
}

pub fn forward(cuda: &Cuda, out: &Tensor, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<()> {
    let (rows, width) = runs(x, &[Some(out), residual], norm)?;
    let weight = &norm.weight;
    let bias = norm.bias.as_ref();
    let is_fast = width.is_multiple_of(CHUNK)
        && width <= MOST_THREADS * CHUNK
        && [out, x].into_iter().chain(residual).all(|it| is_aligned(it, DType::BF16))
        && [weight].into_iter().chain(bias).all(|it| is_aligned(it, DType::F32));
    let kernel = if is_fast { "norm_forward_fast" } else { "norm_forward_any" };
    let grid = if is_fast && width > WARP * CHUNK {
        Grid::of(rows, (width / CHUNK).next_multiple_of(WARP))
    } else {
        Grid::of(rows.div_ceil(THREADS / WARP), THREADS)
    };
    let centres = usize::from(norm.kind == NormKind::Layer);
    // SAFETY: `runs` has checked the shapes, and the fast kernel's types and alignment are checked above.
    unsafe {
        launch!(cuda, kernel, grid, out, x, residual, weight, norm.offset, bias, centres, norm.epsilon, rows, width)
    }
}

pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    d_residual: Option<&Tensor>,
    x: &Tensor,
    norm: &NormWeights,
    gradients: [Gradient; 2],
) -> Result<()> {
    let (rows, width) = runs(x, &[Some(d), d_residual], norm)?;
    let by_strip =
        |gradient: Gradient| gradient.map(|_| cuda.empty((rows.div_ceil(STRIP), width), DType::F32)).transpose();
    let shares = [by_strip(gradients[0])?, by_strip(gradients[1])?];
    // As many strips as give each thread a chunk of one.
    let block_rows = (THREADS / width.div_ceil(CHUNK) * STRIP).clamp(STRIP, MOST_BLOCK_ROWS);
    let grid = Grid::of(rows.div_ceil(block_rows), THREADS);
    let centres = usize::from(norm.kind == NormKind::Layer);
    let [d_weights, d_biases] = shares.each_ref().map(Option::as_ref);
    // SAFETY: `runs` has checked the shapes, and the shares have a row for each strip.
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
            centres,
            norm.epsilon,
            STRIP,
            block_rows,
            rows,
            width
        )
    }?;
    gradients
        .iter()
        .flatten()
        .zip(shares.iter().flatten())
        .try_for_each(|(sum, shares)| rows::add_up(cuda, sum, shares))
}
