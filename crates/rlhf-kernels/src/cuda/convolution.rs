//! Launches the short causal convolution, whose kernels are in `convolution.cuh`.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Argument, Grid, launch, pointer};
use super::scan::ScanLists;
use crate::recurrent::ConvolutionSizes;
use crate::{Filter, Gradient, Kernels, Scan, require};

/// The number of rows that one thread sums for the weight's gradient.
const ROWS_PER_THREAD: usize = 32;

/// Encodes the kernels' `Convolution` struct.
pub fn kernel_argument(x: &Tensor, filter: &Filter) -> Result<[u64; 5]> {
    let ConvolutionSizes { channels, taps, dilation, history, .. } = filter.sizes(x)?;
    let [data, is_bf16, ..] = x.encode()?;
    let sizes: [u64; 2] = bytemuck::cast([channels, taps, dilation, history].map(|size| size as u32));
    Ok([data, is_bf16, pointer(&filter.weight, DType::F32)?.0, sizes[0], sizes[1]])
}

pub fn forward(cuda: &Cuda, x: &Tensor, filter: &Filter, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    let ConvolutionSizes { tokens, channels, history, .. } = filter.sizes(x)?;
    let lists = ScanLists::of(scan)?;
    scan.check(tokens, states, history * channels)?;
    let out = cuda.empty(x.shape(), x.dtype())?;
    let convolution = kernel_argument(x, filter)?;
    let before = cuda.indices(&lists.before)?;
    let after = cuda.indices(&lists.after)?;
    // SAFETY: the scan covers these rows, and the table has a row for each of its states.
    unsafe {
        launch!(cuda, "convolve", Grid::chunks(tokens, channels), &out, convolution, states, before, after, tokens)
    }?;
    Ok(out)
}

pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    x: &Tensor,
    filter: &Filter,
    scan: &Scan,
    d_weight: Gradient,
) -> Result<Tensor> {
    let ConvolutionSizes { tokens, channels, taps, dilation, .. } = filter.sizes(x)?;
    let lists = ScanLists::of(scan)?;
    let convolution = kernel_argument(x, filter)?;
    require!(d.dims() == x.dims() && scan.tokens() == tokens && scan.has_no_cached_state());
    if let Some(d_weight) = d_weight {
        let strips = tokens.div_ceil(ROWS_PER_THREAD);
        let partials = cuda.empty((strips, channels * taps), DType::F32)?;
        let grid = Grid::chunks(strips * taps, channels);
        let partials_pointer = pointer(&partials, DType::F32)?;
        let before = cuda.indices(&lists.before)?;
        // SAFETY: the scan covers these rows and starts from no stored state, and each strip has a row of partial sums.
        unsafe {
            launch!(
                cuda,
                "convolve_weight_backward",
                grid,
                partials_pointer,
                d,
                convolution,
                before,
                ROWS_PER_THREAD,
                tokens
            )
        }?;
        cuda.add_rows(&d_weight.flatten_all()?, &partials)?;
    }
    let d_x = cuda.empty(x.shape(), x.dtype())?;
    let readers = lists.readers(scan, taps, dilation);
    let starts = cuda.indices(&readers.starts)?;
    let rows_and_taps = cuda.indices(&readers.rows_and_taps)?;
    let grid = Grid::chunks(tokens, channels);
    // SAFETY: each reader is a row of the scan and a tap of this weight.
    unsafe { launch!(cuda, "convolve_backward", grid, &d_x, d, convolution, starts, rows_and_taps, tokens) }?;
    Ok(d_x)
}
