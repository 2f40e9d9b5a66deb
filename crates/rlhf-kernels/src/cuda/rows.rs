//! Moving and adding rows.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, Pointer, first_element, launch, pointer};
use crate::layout::{cached, running_totals};
use crate::{Indices, Kernels, require};

/// Rows that one thread adds up.
const STRIP: usize = 32;

impl Cuda {
    pub(super) fn indices(&self, indices: &Indices) -> Result<Pointer> {
        pointer(indices.tensor(self.device())?, DType::U32)
    }
}

/// A matrix and some of its rows, or all.
type Rows<'a> = (&'a Tensor, Option<&'a Indices>);

pub fn copy(cuda: &Cuda, to: Rows, from: Rows) -> Result<()> {
    let checked = |(matrix, rows): Rows| {
        let (height, width) = matrix.dims2()?;
        require!(rows.is_none_or(|rows| rows.are_below(height)));
        Ok(((rows.map_or(height, |rows| rows.len()), width), rows.map(|rows| cuda.indices(rows)).transpose()?))
    };
    let ((rows, width), to_rows) = checked(to)?;
    let (shape, from_rows) = checked(from)?;
    require!(shape == (rows, width));
    // SAFETY: both sides have so many rows of that width, within their matrices.
    unsafe { launch!(cuda, "copy_rows", Grid::chunks(rows, width), to.0, to_rows, from.0, from_rows, rows, width) }
}

/// Joins views of rank 3 along their last axis.
pub fn concatenate(cuda: &Cuda, out: &Tensor, parts: &[Tensor]) -> Result<()> {
    let (outer, middle, all) = out.dims3()?;
    let mut first = 0;
    for part in parts {
        let width = part.dims3()?.2;
        let rows = outer * middle;
        require!(part.dims() == [outer, middle, width] && first + width <= all);
        let [a, b, c] = [0, 1, 2].map(|axis| part.stride()[axis] as u64);
        let view = [first_element(part)?, (part.dtype() == DType::BF16).into(), a, b, c, middle as u64, width as u64];
        // SAFETY: a view's strides keep within its storage, and `out` has these columns.
        unsafe { launch!(cuda, "copy_view", Grid::chunks(rows, width), out, first, all, view, rows) }?;
        first += width;
    }
    Ok(())
}

pub fn add(cuda: &Cuda, x: &Tensor, y: &Tensor) -> Result<()> {
    let (rows, width) = x.dims2()?;
    require!(y.dims() == x.dims() || y.dims() == [width]);
    // SAFETY: `y` has a row for each of `x`, or one for all.
    unsafe { launch!(cuda, "add", Grid::chunks(rows, width), x, y, if y.rank() == 1 { 0 } else { width }, rows, width) }
}

pub fn scatter_add(cuda: &Cuda, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
    let (height, width) = table.dims2()?;
    require!(x.dims() == [rows.len(), width] && rows.are_below(height));
    let [order, starts] = &**cached(&rows.groups, || {
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_by_key(|&at| rows[at]);
        let starts = running_totals(order.chunk_by(|&a, &b| rows[a] == rows[b]).map(<[usize]>::len));
        Ok(Box::new([order.into_iter().collect(), starts]))
    })?;
    let groups = starts.len() - 1;
    let targets = cuda.indices(rows)?;
    let order = cuda.indices(order)?;
    let starts = cuda.indices(starts)?;
    // SAFETY: the groups divide the rows of `x`, and each has a row of `table` to itself.
    unsafe {
        launch!(cuda, "scatter_add", Grid::chunks(groups, width), table, x, targets, order, starts, groups, width)
    }
}

/// A strip at a time, until one is left.
pub fn add_up(cuda: &Cuda, sum: &Tensor, x: &Tensor) -> Result<()> {
    let (rows, width) = x.dims2()?;
    require!(sum.dims() == [width]);
    let strips = rows.div_ceil(STRIP);
    let sums = if strips == 1 { sum.clone() } else { cuda.empty((strips, width), DType::F32)? };
    // SAFETY: `sums` has a row for each strip.
    unsafe {
        launch!(cuda, "sum_strips", Grid::chunks(strips, width), &sums, usize::from(strips == 1), x, STRIP, rows, width)
    }?;
    if strips == 1 { Ok(()) } else { add_up(cuda, sum, &sums) }
}
