//! Single-threaded operations on the small matrices of one chunk, which fit in the cache.

use pulp::{Simd, WithSimd};

use super::prefetch_elements;
use crate::cpu::dispatch::{Tiled, dispatch, dispatch_tiled, here, vector_shape};
use crate::cpu::element::{Element, convert};
use crate::cpu::elementwise::add_to;
use crate::cpu::memory::Scratch;
use crate::cpu::tasks::chunk_ranges;
use crate::cpu::tile::{FloatMath, Matrix, Prefetch, TILE_ROWS, as_floats_mut, as_panel, tile};
use crate::cpu::transpose::TransposedSquare;

/// Copies `matrix` to `scratch` as float32, and multiplies each row by its factor. Rows of the packed batch are far
/// apart, so a GEMM that read them in place would miss the cache.
#[inline(always)]
pub fn gather<'a>(matrix: Matrix<impl Element>, factors: Option<&[f32]>, scratch: &'a mut Scratch) -> Matrix<'a> {
    let floats = scratch.floats(matrix.rows * matrix.columns);
    for (row, floats) in floats.chunks_exact_mut(matrix.columns).enumerate() {
        let values = &matrix.data[row * matrix.row_stride..];
        convert(values, floats);
        // The next head's columns follow.
        prefetch_elements(values.as_ptr().wrapping_add(matrix.columns), matrix.columns);
        if let Some(factors) = factors {
            let factor = factors[row];
            floats.iter_mut().for_each(|value| *value *= factor);
        }
    }
    Matrix::row_major(floats, matrix.rows, matrix.columns, matrix.columns)
}

struct Transpose<'a> {
    matrix: Matrix<'a>,
    out: &'a mut [f32],
    out_stride: usize,
}

impl WithSimd for Transpose<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { matrix, out, out_stride } = self;
        let lanes = S::U32_LANES;
        for rows in chunk_ranges(0..matrix.rows, lanes) {
            for first in (0..matrix.columns).step_by(lanes) {
                let square = TransposedSquare::load(simd, matrix, &rows, first, 0);
                for index in 0..lanes.min(matrix.columns - first) {
                    let words = [square.word(index)];
                    let column: &[f32] = bytemuck::cast_slice(&words);
                    let out = &mut out[(first + index) * out_stride + rows.start..];
                    if rows.len() == lanes {
                        out[..lanes].copy_from_slice(column);
                    } else {
                        convert(column, &mut out[..rows.len()]);
                    }
                }
            }
        }
    }
}

/// Writes the transpose of a row-major matrix to `out`, whose rows are `out_stride` apart.
pub fn transpose(matrix: Matrix, out: &mut [f32], out_stride: usize) {
    dispatch(here!(), Transpose { matrix, out, out_stride });
}

struct Product<'a> {
    out: &'a mut [f32],
    a: Matrix<'a>,
    b: Matrix<'a>,
}

impl Tiled for Product<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { out, a, b } = self;
        let width = V * S::F32_LANES;
        let mut scratch = Scratch::take();
        let panel = scratch.floats(b.rows * width);
        for first in (0..b.columns).step_by(width) {
            let columns = width.min(b.columns - first);
            for (row, floats) in panel.chunks_exact_mut(width).enumerate() {
                let values = &b.data[row * b.row_stride + first..];
                if columns == width {
                    floats.copy_from_slice(&values[..width]);
                } else {
                    floats.fill(0.0);
                    convert(&values[..columns], floats);
                }
            }
            let panel = as_panel::<S, V>(panel);
            for start in (0..a.rows).step_by(TILE_ROWS) {
                let sliver = a.rows(start, TILE_ROWS);
                let mut sums = tile::<S, V, FloatMath>(simd, sliver, panel, Prefetch::none(panel));
                for (row, sums) in as_floats_mut::<S, V>(&mut sums).chunks_exact(width).enumerate().take(sliver.rows) {
                    let out = &mut out[(start + row) * b.columns + first..];
                    // A length that is known at compile time makes the common case a few instructions.
                    if columns == width { add_to(&mut out[..width], sums) } else { add_to(&mut out[..columns], sums) }
                }
            }
        }
    }
}

/// Adds `a × b` to the contiguous matrix `out`. `a` may have any strides, and `b` must be row-major.
pub fn add_product(out: &mut [f32], a: Matrix, b: Matrix) {
    assert_eq!(b.column_stride, 1);
    dispatch_tiled(here!(), vector_shape().1, Product { out, a, b });
}
