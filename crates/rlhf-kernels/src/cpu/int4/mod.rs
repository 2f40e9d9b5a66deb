//! int4 quantization of frozen matrices.
//!
//! The GEMM dequantizes the weights in registers, and multiplies in float32. The activations are not rounded.

mod fit;

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use half::bf16;
use pulp::Simd;

pub use fit::quantize;

use super::dispatch::here;
use super::element::Element;
use super::elementwise::cast;
use super::gemm::multiply_quantized;
use super::gemm::output::Destination;
use super::gemm::weights::{MAX_DEPTH, Weights, even_depth, pack_row};
use super::memory::{Scratch, from_rows, read, with_bytes};
use super::simd::prefetch;
use super::tile::{FloatMath, Matrix};
use super::transpose::{MAX_LANES, TransposedSquare};
use crate::require;
use crate::weight::{INT4_GROUP as GROUP, QuantizedMatrix};

const GROUP_BYTES: usize = GROUP / 2;
const LEVELS_PER_WORD: usize = 8;
const WORDS_PER_GROUP: usize = GROUP / LEVELS_PER_WORD;

/// The bits of the float 16. With a level in the top four bits of its mantissa, it is 16 plus that level.
const SIXTEEN: u32 = 0x4180_0000;
const LEVEL_SHIFT: u32 = 19;

/// Returns the value of the level in the low four bits of `bits`. Every kernel uses this formula.
#[inline(always)]
fn dequantized(bits: u32, scale: f32, minimum: f32) -> f32 {
    let sixteen_plus_level = f32::from_bits(SIXTEEN | (bits & 15) << LEVEL_SHIFT);
    sixteen_plus_level.mul_add(scale, scale.mul_add(-16.0, minimum))
}

/// Returns the matrix in float32, as it is stored.
pub fn dequantize(matrix: &QuantizedMatrix) -> Result<Tensor> {
    with_levels(matrix, |levels| {
        let rows = levels.values.rows;
        let padded_length = matrix.row_length.next_multiple_of(GROUP);
        let padded = from_rows(
            here!(),
            (rows, padded_length),
            padded_length,
            #[inline(always)]
            |row, out| levels.dequantize_groups(row, 0, out),
        )?;
        padded.narrow(1, 0, matrix.row_length)?.contiguous()
    })
}

/// Multiplies `a` by `b` into `c`.
pub fn multiply(c: Destination, a: &Tensor, b: &QuantizedMatrix) -> Result<()> {
    let a = cast(a, DType::F32)?;
    let (rows, terms) = a.dims2()?;
    require!(terms == b.dims2()?.0 && rows > 0);
    let a = read::<f32>(&a)?;
    with_levels(b, |levels| {
        multiply_quantized(c, Matrix::row_major(&a, rows, terms, terms), levels);
        Ok(())
    })
}

fn with_levels<T>(matrix: &QuantizedMatrix, work: impl FnOnce(Levels) -> Result<T>) -> Result<T> {
    let (rows, row_bytes) = matrix.values.dims2()?;
    let groups = row_bytes / GROUP_BYTES;
    let scales = read::<bf16>(&matrix.scales)?;
    with_bytes(&matrix.values, |bytes| {
        work(Levels {
            values: Matrix::row_major(bytes, rows, row_bytes, row_bytes),
            scales: Matrix::row_major(scales.as_chunks().0, rows, groups, groups),
            row_length: matrix.row_length,
            is_transposed: matrix.is_transposed,
        })
    })
}

/// An int4 matrix as the right operand of the GEMM.
#[derive(Clone, Copy)]
struct Levels<'a> {
    values: Matrix<'a, u8>,
    /// Each group's scale and minimum.
    scales: Matrix<'a, [bf16; 2]>,
    row_length: usize,
    is_transposed: bool,
}

impl Levels<'_> {
    /// Fills `out` with whole groups of a stored row, starting at `first_group`.
    #[inline(always)]
    fn dequantize_groups(self, row: usize, first_group: usize, out: &mut [f32]) {
        let bytes = &self.values.data[row * self.values.row_stride + first_group * GROUP_BYTES..];
        let scales = &self.scales.data[row * self.scales.row_stride + first_group..];
        let groups = out.as_chunks_mut::<GROUP>().0.iter_mut().zip(bytes.as_chunks::<GROUP_BYTES>().0).zip(scales);
        for ((out, bytes), &[scale, minimum]) in groups {
            prefetch(bytes.as_ptr().wrapping_add(8 * self.values.row_stride));
            let value = |bits: u32| dequantized(bits, scale.widen(), minimum.widen());
            for (out, &byte) in out.as_chunks_mut::<2>().0.iter_mut().zip(bytes) {
                *out = [value(byte.into()), value(u32::from(byte) >> 4)];
            }
        }
    }
}

#[derive(Clone, Copy)]
struct LevelFragment<S: Simd> {
    levels: TransposedSquare<S>,
    scales: TransposedSquare<S>,
}

impl Weights for Levels<'_> {
    type Math = FloatMath;
    type Fragment<S: Simd> = LevelFragment<S>;

    const TERMS_PER_WORD: usize = LEVELS_PER_WORD;

    fn terms(self) -> usize {
        if self.is_transposed { self.row_length } else { self.values.rows }
    }

    fn columns(self) -> usize {
        if self.is_transposed { self.values.rows } else { self.row_length }
    }

    /// Blocks hold whole fragments at any vector width.
    fn depth(self) -> usize {
        even_depth(self.terms(), MAX_DEPTH).next_multiple_of(MAX_LANES * LEVELS_PER_WORD)
    }

    fn column_stride(self) -> Option<usize> {
        self.is_transposed.then_some(self.values.row_stride)
    }

    #[inline(always)]
    fn load_fragment<S: Simd>(
        self,
        simd: S,
        columns: &Range<usize>,
        first_term: usize,
        lookahead: isize,
    ) -> Self::Fragment<S> {
        let scale_lookahead = lookahead / WORDS_PER_GROUP as isize;
        LevelFragment {
            levels: TransposedSquare::load(simd, self.values, columns, first_term / 2, lookahead),
            scales: TransposedSquare::load(simd, self.scales, columns, first_term / GROUP, scale_lookahead),
        }
    }

    /// This is [`dequantized`] for a vector of columns.
    #[inline(always)]
    fn unpack_word<S: Simd>(simd: S, fragment: &Self::Fragment<S>, word: usize, mut visit: impl FnMut(usize, S::f32s)) {
        let levels = fragment.levels.word(word);
        let pair = fragment.scales.word(word / WORDS_PER_GROUP);
        let scale = bf16::widen_lanes(simd, pair, 0);
        let offset = simd.mul_add_f32s(scale, simd.splat_f32s(-16.0), bf16::widen_lanes(simd, pair, 1));
        for part in 0..LEVELS_PER_WORD {
            let position = 4 * part as u32;
            let shifted = if position <= LEVEL_SHIFT {
                simd.wrapping_dyn_shl_u32s(levels, simd.splat_u32s(LEVEL_SHIFT - position))
            } else {
                simd.wrapping_dyn_shr_u32s(levels, simd.splat_u32s(position - LEVEL_SHIFT))
            };
            let level = simd.and_u32s(shifted, simd.splat_u32s(15 << LEVEL_SHIFT));
            let sixteen_plus_level = simd.transmute_f32s_u32s(simd.or_u32s(level, simd.splat_u32s(SIXTEEN)));
            visit(part, simd.mul_add_f32s(sixteen_plus_level, scale, offset));
        }
    }

    #[inline(always)]
    fn pack_row_major(self, terms: Range<usize>, columns: Range<usize>, panels: &mut [f32], width: usize) {
        let skipped = columns.start % GROUP;
        let mut scratch = Scratch::take();
        let values = scratch.floats((skipped + columns.len()).next_multiple_of(GROUP));
        for (row, term) in terms.clone().enumerate() {
            self.dequantize_groups(term, columns.start / GROUP, values);
            pack_row(&values[skipped..][..columns.len()], &mut panels[row * width..], terms.len(), width);
        }
    }
}
