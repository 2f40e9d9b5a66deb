//! The float32 GEMM micro-kernel, which matrix multiplication and attention both use.
//!
//! It keeps a *tile* of results in registers: six rows of `V` vectors. The left operand is read in place, one element
//! at a time, so it may have any strides. The right operand is a packed *panel*, whose contiguous rows are `V` vectors
//! wide.

use pulp::Simd;

use super::element::{Element, convert};
use super::memory::Scratch;
use super::simd::prefetch;

/// The rows of results in a register tile.
pub const TILE_ROWS: usize = 6;

/// One row of a panel or of a tile.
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

    /// Returns up to `count` rows, starting at `start`.
    #[inline(always)]
    pub fn rows(self, start: usize, count: usize) -> Self {
        Self { data: &self.data[start * self.row_stride..], rows: count.min(self.rows - start), ..self }
    }

    /// Returns up to `count` columns, starting at `start`.
    #[inline(always)]
    pub fn columns(self, start: usize, count: usize) -> Self {
        self.transposed().rows(start, count).transposed()
    }
}

impl<'a, T: Element> Matrix<'a, T> {
    /// Returns this row-major matrix in float32: itself if it is already float32, and otherwise a copy in `scratch`.
    #[inline(always)]
    pub fn widened(self, scratch: &'a mut Scratch) -> Matrix<'a> {
        let Self { rows, columns, row_stride, .. } = self;
        if let Some(data) = T::as_floats(self.data) {
            return Matrix::row_major(data, rows, columns, row_stride);
        }
        let floats = scratch.floats(rows * columns);
        for (row, floats) in floats.chunks_exact_mut(columns).enumerate() {
            convert(&self.data[row * row_stride..], floats);
        }
        Matrix::row_major(floats, rows, columns, columns)
    }
}

/// Memory that one tile prefetches for the next: `step` bytes for each row of the panel, starting at `start`.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub start: *const u8,
    pub step: usize,
}

impl Prefetch {
    /// Prefetches only memory that is already in use, so that the inner loop needs no branch to turn prefetching off.
    #[inline(always)]
    pub fn none<T>(in_use: &[T]) -> Self {
        Self { start: in_use.as_ptr().cast(), step: 0 }
    }
}

/// The arithmetic of a tile. Its operands and sums are 32-bit words, which are held in float vectors whatever they mean.
pub trait TileMath {
    /// Returns `a × b + sum`.
    fn multiply_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s;

    /// Converts sums to float32.
    fn finish<S: Simd, const V: usize, const R: usize>(simd: S, sums: [Lanes<S, V>; R]) -> [Lanes<S, V>; R];
}

/// The arithmetic in which each word is a float32.
pub struct FloatMath;

impl TileMath for FloatMath {
    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(a, b, sum)
    }

    #[inline(always)]
    fn finish<S: Simd, const V: usize, const R: usize>(_: S, sums: [Lanes<S, V>; R]) -> [Lanes<S, V>; R] {
        sums
    }
}

/// Computes `a × panel`, where `a` has at most [`TILE_ROWS`] rows. If it has fewer, the remaining rows of the result
/// repeat its last row.
#[inline(always)]
pub fn tile<S: Simd, const V: usize, M: TileMath>(
    simd: S,
    a: Matrix,
    panel: &[Lanes<S, V>],
    prefetch_next: Prefetch,
) -> [Lanes<S, V>; TILE_ROWS] {
    let zeros = [[simd.splat_f32s(0.0); V]; TILE_ROWS];
    M::finish(simd, accumulate_tile::<S, V, M>(simd, zeros, a, panel, prefetch_next))
}

/// Adds `a × panel` to `sums`, one term at a time. A product that is split along its inner dimension therefore has the
/// same bits as one that is computed whole.
#[inline(always)]
pub fn accumulate_tile<S: Simd, const V: usize, M: TileMath>(
    simd: S,
    mut sums: [Lanes<S, V>; TILE_ROWS],
    a: Matrix,
    panel: &[Lanes<S, V>],
    prefetch_next: Prefetch,
) -> [Lanes<S, V>; TILE_ROWS] {
    assert!(a.rows > 0 && a.columns > 0 && a.columns == panel.len());
    assert!((a.rows - 1) * a.row_stride + (a.columns - 1) * a.column_stride < a.data.len());
    let mut starts = [a.data.as_ptr(); TILE_ROWS];
    for (row, start) in starts.iter_mut().enumerate() {
        *start = start.wrapping_add(row.min(a.rows - 1) * a.row_stride);
    }

    let mut offset = 0;
    let mut next = prefetch_next.start;
    macro_rules! accumulate {
        ($lanes:expr) => {
            for row in 0..TILE_ROWS {
                // SAFETY: the assertions above cover the last column of the last row.
                let factor = simd.splat_f32s(unsafe { *starts[row].add(offset) });
                for vector in 0..V {
                    sums[row][vector] = M::multiply_add(simd, factor, $lanes[vector], sums[row][vector]);
                }
            }
            offset += a.column_stride;
        };
    }
    let (pairs, rest) = panel.as_chunks::<2>();
    for [first, second] in pairs {
        prefetch(next);
        next = next.wrapping_add(2 * prefetch_next.step);
        accumulate!(first);
        accumulate!(second);
    }
    for last in rest {
        accumulate!(last);
    }
    sums
}

/// Computes `out = a × panel`, or `out += a × panel` if `ADD` is set. `a` may have any number of rows.
#[inline(always)]
pub fn product<S: Simd, const V: usize, const ADD: bool>(
    simd: S,
    a: Matrix,
    panel: &[Lanes<S, V>],
    out: &mut [Lanes<S, V>],
) {
    for (index, out) in out[..a.rows].chunks_mut(TILE_ROWS).enumerate() {
        let mut sums = [[simd.splat_f32s(0.0); V]; TILE_ROWS];
        if ADD {
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = out[row.min(out.len() - 1)];
            }
        }
        let sliver = a.rows(index * TILE_ROWS, TILE_ROWS);
        let sums = accumulate_tile::<S, V, FloatMath>(simd, sums, sliver, panel, Prefetch::none(panel));
        store_rows::<S, V>(sums, out);
    }
}

/// Stores as many rows of a tile as `out` has. The loop has a fixed length, so that the tile stays in registers.
#[inline(always)]
pub fn store_rows<S: Simd, const V: usize>(sums: [Lanes<S, V>; TILE_ROWS], out: &mut [Lanes<S, V>]) {
    for (row, sums) in sums.into_iter().enumerate() {
        if let Some(out) = out.get_mut(row) {
            *out = sums;
        }
    }
}

#[inline(always)]
pub fn subtract<S: Simd, const V: usize>(simd: S, row: &mut Lanes<S, V>, amounts: Lanes<S, V>) {
    for vector in 0..V {
        row[vector] = simd.sub_f32s(row[vector], amounts[vector]);
    }
}

#[inline(always)]
pub fn multiply<S: Simd, const V: usize>(simd: S, row: &mut Lanes<S, V>, factors: Lanes<S, V>) {
    for vector in 0..V {
        row[vector] = simd.mul_f32s(row[vector], factors[vector]);
    }
}

/// Reinterprets aligned floats as the rows of a panel.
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
