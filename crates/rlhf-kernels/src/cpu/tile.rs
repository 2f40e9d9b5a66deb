//! The innermost loop of every product, in matrix multiplication and in attention.
//!
//! One operand is read where it lies, an element at a time, so it may have any strides. The other is a *panel*: rows
//! of `V` vectors each. Six rows by `V` vectors of results stay in registers.

use pulp::Simd;

use super::element::{Element, convert};
use super::memory::Scratch;
use super::simd::prefetch;

pub const ROWS: usize = 6;

/// A row of a panel.
pub type Lanes<S, const V: usize> = [<S as Simd>::f32s; V];

/// A matrix whose element `(row, column)` is `data[row × row_stride + column × column_stride]`.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T = f32> {
    pub data: &'a [T],
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a, T> Matrix<'a, T> {
    #[inline(always)]
    pub fn row_major(data: &'a [T], rows: usize, columns: usize, row_stride: usize) -> Self {
        Self { data, rows, columns, row_stride, column_stride: 1 }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        let Self { data, rows, columns, row_stride, column_stride } = self;
        Self { data, rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride }
    }

    /// Up to `count` rows from `start`.
    #[inline(always)]
    pub fn rows(self, start: usize, count: usize) -> Self {
        Self { data: &self.data[start * self.row_stride..], rows: count.min(self.rows - start), ..self }
    }

    /// Up to `count` columns from `start`.
    #[inline(always)]
    pub fn columns(self, start: usize, count: usize) -> Self {
        self.transposed().rows(start, count).transposed()
    }
}

impl<'a, T: Element> Matrix<'a, T> {
    /// Of one that is row-major: itself if it is float32, or else a copy in `room`.
    #[inline(always)]
    pub fn widened(self, room: &'a mut Scratch) -> Matrix<'a> {
        let Self { rows, columns, row_stride, .. } = self;
        if let Some(data) = T::as_floats(self.data) {
            return Matrix::row_major(data, rows, columns, row_stride);
        }
        let floats = room.floats(rows * columns);
        for (row, floats) in floats.chunks_exact_mut(columns).enumerate() {
            convert(&self.data[row * row_stride..], floats);
        }
        Matrix::row_major(floats, rows, columns, columns)
    }
}

/// Memory to fetch during a product, for the next one: `step` bytes for each row of the panel.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: *const u8,
    pub step: usize,
}

impl Ahead {
    /// Fetches only what is already in use.
    #[inline(always)]
    pub fn nothing<T>(in_use: &[T]) -> Self {
        Self { start: in_use.as_ptr().cast(), step: 0 }
    }
}

/// `a × panel`, for an `a` of at most [`ROWS`] rows. Rows past `a`'s last repeat it.
#[inline(always)]
pub fn tile<S: Simd, const V: usize>(simd: S, a: Matrix, panel: &[Lanes<S, V>], ahead: Ahead) -> [Lanes<S, V>; ROWS] {
    tile_onto(simd, [[simd.splat_f32s(0.0); V]; ROWS], a, panel, ahead)
}

/// Adds the terms to `sums` one by one, so that a product taken in pieces has the same bits as one taken whole.
#[inline(always)]
fn tile_onto<S: Simd, const V: usize>(
    simd: S,
    mut sums: [Lanes<S, V>; ROWS],
    a: Matrix,
    panel: &[Lanes<S, V>],
    ahead: Ahead,
) -> [Lanes<S, V>; ROWS] {
    assert!(a.rows > 0 && a.columns > 0 && a.columns == panel.len());
    assert!((a.rows - 1) * a.row_stride + (a.columns - 1) * a.column_stride < a.data.len());
    let mut starts = [a.data.as_ptr(); ROWS];
    for (row, start) in starts.iter_mut().enumerate() {
        *start = start.wrapping_add(row.min(a.rows - 1) * a.row_stride);
    }

    let mut offset = 0;
    let mut next = ahead.start;
    macro_rules! accumulate {
        ($lanes:expr) => {
            for row in 0..ROWS {
                // SAFETY: the assertions cover the last column of the last row.
                let factor = simd.splat_f32s(unsafe { *starts[row].add(offset) });
                for vector in 0..V {
                    sums[row][vector] = simd.mul_add_e_f32s(factor, $lanes[vector], sums[row][vector]);
                }
            }
            offset += a.column_stride;
        };
    }
    let (pairs, rest) = panel.as_chunks::<2>();
    for [first, second] in pairs {
        prefetch(next);
        next = next.wrapping_add(2 * ahead.step);
        accumulate!(first);
        accumulate!(second);
    }
    for last in rest {
        accumulate!(last);
    }
    sums
}

/// `out = a × panel`, or with `ADD`, `out += a × panel`, for an `a` of any height.
#[inline(always)]
pub fn product<S: Simd, const V: usize, const ADD: bool>(
    simd: S,
    a: Matrix,
    panel: &[Lanes<S, V>],
    out: &mut [Lanes<S, V>],
) {
    for (index, out) in out[..a.rows].chunks_mut(ROWS).enumerate() {
        let mut sums = [[simd.splat_f32s(0.0); V]; ROWS];
        if ADD {
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = out[row.min(out.len() - 1)];
            }
        }
        let sums = tile_onto(simd, sums, a.rows(index * ROWS, ROWS), panel, Ahead::nothing(panel));
        for (row, sums) in sums.into_iter().enumerate() {
            if let Some(out) = out.get_mut(row) {
                *out = sums;
            }
        }
    }
}

/// Aligned floats as the rows of a panel.
#[inline(always)]
pub fn as_panel<S: Simd, const V: usize>(floats: &[f32]) -> &[Lanes<S, V>] {
    bytemuck::cast_slice::<f32, S::f32s>(floats).as_chunks().0
}

#[inline(always)]
pub fn as_panel_mut<S: Simd, const V: usize>(floats: &mut [f32]) -> &mut [Lanes<S, V>] {
    bytemuck::cast_slice_mut::<f32, S::f32s>(floats).as_chunks_mut().0
}

#[inline(always)]
pub fn as_floats_mut<S: Simd, const V: usize>(panel: &mut [Lanes<S, V>]) -> &mut [f32] {
    bytemuck::cast_slice_mut(panel.as_flattened_mut())
}
