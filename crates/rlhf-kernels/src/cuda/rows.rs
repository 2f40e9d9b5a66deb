//! Launches the kernels of `rows.cuh`, which copy, gather, scatter and sum rows.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, Pointer, first_element, launch, pointer};
use crate::layout::{cached, running_totals};
use crate::{Indices, Kernels, require};

/// The number of rows in a *strip*, which one thread sums.
const STRIP_ROWS: usize = 32;

impl Cuda {
    /// Returns a pointer to the device's copy of `indices`, and uploads it on first use.
    pub(super) fn indices(&self, indices: &Indices) -> Result<Pointer> {
        pointer(indices.tensor(self.device())?, DType::U32)
    }
}

/// Copies row `from_rows[i]` of `from` to row `to_rows[i]` of `to`, and converts its type. `None` selects all the rows.
pub fn copy_rows(
    cuda: &Cuda,
    to: &Tensor,
    to_rows: Option<&Indices>,
    from: &Tensor,
    from_rows: Option<&Indices>,
) -> Result<()> {
    let (rows, width) = selected_shape(to, to_rows)?;
    require!(selected_shape(from, from_rows)? == (rows, width));
    let to_rows = to_rows.map(|rows| cuda.indices(rows)).transpose()?;
    let from_rows = from_rows.map(|rows| cuda.indices(rows)).transpose()?;
    // SAFETY: both sides select `rows` rows of this width, all within their matrices.
    unsafe { launch!(cuda, "copy_rows", Grid::chunks(rows, width), to, to_rows, from, from_rows, rows, width) }
}

/// Checks that `rows` are within `matrix`, and returns the shape of the selection.
fn selected_shape(matrix: &Tensor, rows: Option<&Indices>) -> Result<(usize, usize)> {
    let (height, width) = matrix.dims2()?;
    let Some(rows) = rows else { return Ok((height, width)) };
    require!(rows.are_below(height));
    Ok((rows.len(), width))
}

/// Concatenates three-dimensional views along their last axis, into `out`.
pub fn concatenate(cuda: &Cuda, out: &Tensor, parts: &[Tensor]) -> Result<()> {
    let (outer, middle, total_width) = out.dims3()?;
    let mut first = 0;
    for part in parts {
        let width = part.dims3()?.2;
        let rows = outer * middle;
        require!(part.dims() == [outer, middle, width] && first + width <= total_width);
        let stride = |axis: usize| part.stride()[axis] as u64;
        let is_bf16 = u64::from(part.dtype() == DType::BF16);
        let view = [first_element(part)?, is_bf16, stride(0), stride(1), stride(2), middle as u64, width as u64];
        // SAFETY: a view's strides stay within its storage, and `out` has these columns.
        unsafe { launch!(cuda, "copy_view", Grid::chunks(rows, width), out, first, total_width, view, rows) }?;
        first += width;
    }
    Ok(())
}

/// Adds `y` to `x` in place. `y` has the same shape, or is one row that is added to every row.
pub fn add(cuda: &Cuda, x: &Tensor, y: &Tensor) -> Result<()> {
    let (rows, width) = x.dims2()?;
    require!(y.dims() == x.dims() || y.dims() == [width]);
    let y_stride = if y.rank() == 1 { 0 } else { width };
    // SAFETY: `y` has a row for each row of `x`, or its stride is 0.
    unsafe { launch!(cuda, "add", Grid::chunks(rows, width), x, y, y_stride, rows, width) }
}

/// Adds row `i` of `x` to row `rows[i]` of `table`. Rows are grouped by destination first, so no atomics are needed.
pub fn scatter_add(cuda: &Cuda, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
    let (height, width) = table.dims2()?;
    require!(x.dims() == [rows.len(), width] && rows.are_below(height));
    let [order, starts] = &**cached(&rows.groups, || {
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_by_key(|&index| rows[index]);
        let starts = running_totals(order.chunk_by(|&a, &b| rows[a] == rows[b]).map(<[usize]>::len));
        Ok(Box::new([order.into_iter().collect(), starts]))
    })?;
    let groups = starts.len() - 1;
    let targets = cuda.indices(rows)?;
    let order = cuda.indices(order)?;
    let starts = cuda.indices(starts)?;
    // SAFETY: the groups partition the rows of `x`, and each group has a different row of `table`.
    unsafe {
        launch!(cuda, "scatter_add", Grid::chunks(groups, width), table, x, targets, order, starts, groups, width)
    }
}

/// Adds all the rows of `x` to `sum`. Each launch reduces every strip to one row, until one strip is left.
pub fn sum_rows(cuda: &Cuda, sum: &Tensor, x: &Tensor) -> Result<()> {
    let (rows, width) = x.dims2()?;
    require!(sum.dims() == [width]);
    let strips = rows.div_ceil(STRIP_ROWS);
    let sums = if strips == 1 { sum.clone() } else { cuda.empty((strips, width), DType::F32)? };
    // SAFETY: `sums` has a row for each strip.
    unsafe {
        launch!(
            cuda,
            "sum_strips",
            Grid::chunks(strips, width),
            &sums,
            usize::from(strips == 1),
            x,
            STRIP_ROWS,
            rows,
            width
        )
    }?;
    if strips == 1 { Ok(()) } else { sum_rows(cuda, sum, &sums) }
}
