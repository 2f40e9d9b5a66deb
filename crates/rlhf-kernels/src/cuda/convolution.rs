//! The short causal convolution.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Argument, Grid, launch, pointer};
use super::scan::ScanLists;
use crate::recurrent::convolved_sizes;
use crate::{Gradient, Kernels, Scan, require};

/// Rows that one thread adds up.
const STRIP: usize = 32;

/// `Convolution`
pub fn described(x: &Tensor, weight: &Tensor) -> Result<[u64; 4]> {
    let [_, channels, taps] = convolved_sizes(x, weight)?;
    let [data, is_bf16, ..] = x.words()?;
    Ok([data, is_bf16, pointer(weight, DType::F32)?.0, bytemuck::cast([channels as u32, taps as u32])])
}

pub fn forward(cuda: &Cuda, x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    let lists = ScanLists::of(scan)?;
    scan.check(tokens, states, (taps - 1) * channels)?;
    let out = cuda.empty(x.shape(), x.dtype())?;
    let of = described(x, weight)?;
    let before = cuda.indices(&lists.before)?;
    let after = cuda.indices(&lists.after)?;
    // SAFETY: the scan covers these rows, and its table has its states.
    unsafe { launch!(cuda, "convolve", Grid::chunks(tokens, channels), &out, of, states, before, after, tokens) }?;
    Ok(out)
}

pub fn backward(cuda: &Cuda, d: &Tensor, x: &Tensor, weight: &Tensor, scan: &Scan, sum: Gradient) -> Result<Tensor> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    let lists = ScanLists::of(scan)?;
    let of = described(x, weight)?;
    require!(d.dims() == x.dims() && scan.tokens() == tokens && scan.is_whole());
    if let Some(sum) = sum {
        let strips = tokens.div_ceil(STRIP);
        let terms = cuda.empty((strips, channels * taps), DType::F32)?;
        let grid = Grid::chunks(strips * taps, channels);
        let to = pointer(&terms, DType::F32)?;
        let before = cuda.indices(&lists.before)?;
        // SAFETY: the scan covers these rows and names no state, and there is a row of terms for each strip.
        unsafe { launch!(cuda, "convolve_weight_backward", grid, to, d, of, before, STRIP, tokens) }?;
        cuda.add_rows(&sum.flatten_all()?, &terms)?;
    }
    let d_x = cuda.empty(x.shape(), x.dtype())?;
    let [starts, readers] = lists.readers(scan, taps)?;
    let starts = cuda.indices(starts)?;
    let readers = cuda.indices(readers)?;
    let grid = Grid::chunks(tokens, channels);
    // SAFETY: the readers are rows of the scan, and taps of this weight.
    unsafe { launch!(cuda, "convolve_backward", grid, &d_x, d, of, starts, readers, tokens) }.map(|()| d_x)
}
