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
    let ([_, channels, taps], [data, is_bf16, ..]) = (convolved_sizes(x, weight)?, x.words()?);
    Ok([data, is_bf16, pointer(weight, DType::F32)?.0, bytemuck::cast([channels as u32, taps as u32])])
}

pub fn forward(cuda: &Cuda, x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    let ([tokens, channels, taps], lists) = (convolved_sizes(x, weight)?, ScanLists::of(scan)?);
    scan.check(tokens, states, (taps - 1) * channels)?;
    let (out, of) = (cuda.empty(x.shape(), x.dtype())?, described(x, weight)?);
    let (before, after) = (cuda.indices(&lists.before)?, cuda.indices(&lists.after)?);
    // SAFETY: the scan covers these rows, and its table has its states.
    unsafe { launch!(cuda, "convolve", Grid::chunks(tokens, channels), &out, of, states, before, after, tokens) }?;
    Ok(out)
}

pub fn backward(cuda: &Cuda, d: &Tensor, x: &Tensor, weight: &Tensor, scan: &Scan, sum: Gradient) -> Result<Tensor> {
    let ([tokens, channels, taps], lists, of) =
        (convolved_sizes(x, weight)?, ScanLists::of(scan)?, described(x, weight)?);
    require!(d.dims() == x.dims() && scan.tokens() == tokens && scan.is_whole());
    if let Some(sum) = sum {
        let strips = tokens.div_ceil(STRIP);
        let (terms, grid) = (cuda.empty((strips, channels * taps), DType::F32)?, Grid::chunks(strips * taps, channels));
        let (to, before) = (pointer(&terms, DType::F32)?, cuda.indices(&lists.before)?);
        // SAFETY: the scan covers these rows and names no state, and there is a row of terms for each strip.
        unsafe { launch!(cuda, "convolve_weight_backward", grid, to, d, of, before, STRIP, tokens) }?;
        cuda.add_rows(&sum.flatten_all()?, &terms)?;
    }
    let (d_x, [starts, readers]) = (cuda.empty(x.shape(), x.dtype())?, lists.readers(scan, taps)?);
    let (starts, readers, grid) = (cuda.indices(starts)?, cuda.indices(readers)?, Grid::chunks(tokens, channels));
    // SAFETY: the readers are rows of the scan, and taps of this weight.
    unsafe { launch!(cuda, "convolve_backward", grid, &d_x, d, of, starts, readers, tokens) }.map(|()| d_x)
}
