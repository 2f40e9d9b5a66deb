//! int4 quantization of frozen matrices.
//!
//! The GEMM dequantizes the weights in registers, and multiplies in float32. The activations are not rounded.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use half::bf16;
use pulp::Simd;

use super::dispatch::here;
use super::element::{Element, Precision};
use super::elementwise::cast;
use super::gemm::multiply_quantized;
use super::gemm::output::Destination;
use super::gemm::weights::{MAX_DEPTH, Weights, even_depth, pack_row};
use super::memory::{Scratch, SharedPtr, for_rows, from_rows, read, with_bytes};
use super::simd::prefetch;
use super::tile::{FloatMath, Matrix};
use super::transpose::{MAX_LANES, TransposedSquare};
use crate::require;
use crate::weight::{INT4_GROUP as GROUP, QuantizedMatrix};

const GROUP_BYTES: usize = GROUP / 2;
const LEVELS_PER_WORD: usize = 8;
const WORDS_PER_GROUP: usize = GROUP / LEVELS_PER_WORD;
const MAX_LEVEL: f32 = 15.0;
/// How often a group's scale and minimum are refitted to its levels by least squares.
const REFITS: usize = 2;

/// The bits of the float 16. With a level in the top four bits of its mantissa, it is 16 plus that level.
const SIXTEEN: u32 = 0x4180_0000;
const LEVEL_SHIFT: u32 = 19;

/// The map from a group's levels to its values.
#[derive(Clone, Copy)]
struct Grid {
    scale: f32,
    minimum: f32,
}

impl Grid {
    /// Returns the grid that spans the values, refitted to reduce their squared error. Both parts are rounded to
    /// bfloat16.
    #[inline(always)]
    fn fit(values: &[f32; GROUP]) -> Self {
        let minimum = reduce(*values, f32::min);
        let mut grid = Self { scale: (reduce(*values, f32::max) - minimum) / MAX_LEVEL, minimum };
        let mean = |terms: [f32; GROUP]| reduce(terms, |a, b| a + b) / GROUP as f32;
        let mean_value = mean(*values);
        for _ in 0..REFITS {
            let levels = grid.levels(values);
            let mean_level = mean(levels);
            let mut squares = [0.0; GROUP];
            let mut products = [0.0; GROUP];
            for index in 0..GROUP {
                let centred = levels[index] - mean_level;
                squares[index] = centred * centred;
                products[index] = centred * values[index];
            }
            let variance = mean(squares);
            let scale = if variance > 0.0 { bf16::round(mean(products) / variance).widen() } else { 0.0 };
            // A value that is not finite makes the minimum so too, and is therefore not hidden.
            grid = Self { scale, minimum: bf16::round(mean_value - scale * mean_level).widen() };
        }
        grid
    }

    /// Returns the nearest level to each value.
    #[inline(always)]
    fn levels(self, values: &[f32; GROUP]) -> [f32; GROUP] {
        let inverse = if self.scale > f32::MIN_POSITIVE { self.scale.recip() } else { 0.0 };
        let mut levels = *values;
        for level in &mut levels {
            *level = ((*level - self.minimum) * inverse).clamp(0.0, MAX_LEVEL).round_ties_even();
        }
        levels
    }

    /// Returns the value of the level in the low four bits of `bits`. Every kernel uses this formula.
    #[inline(always)]
    fn value(self, bits: u32) -> f32 {
        let sixteen_plus_level = f32::from_bits(SIXTEEN | (bits & 15) << LEVEL_SHIFT);
        sixteen_plus_level.mul_add(self.scale, self.scale.mul_add(-16.0, self.minimum))
    }
}

/// Combines the values pairwise, in an order that vectorises and is the same on any CPU.
#[inline(always)]
fn reduce(mut values: [f32; GROUP], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [16, 8, 4, 2, 1] {
        for index in 0..width {
            values[index] = combine(values[index], values[index + width]);
        }
    }
    values[0]
}

/// Returns the values and the scales of a matrix in [`Quantization::Int4`](crate::Quantization::Int4).
pub fn quantize(matrix: &Tensor) -> Result<[Tensor; 2]> {
    let (rows, columns) = matrix.dims2()?;
    let matrix = cast(matrix, DType::F32)?;
    let floats = read::<f32>(&matrix)?;
    let floats = &floats[..];
    let groups = columns.div_ceil(GROUP);
    let mut bytes = vec![0_u8; rows * groups * GROUP_BYTES];
    let mut scales = vec![[bf16::ZERO; 2]; rows * groups];
    let scales_ptr = SharedPtr(scales.as_mut_ptr());
    for_rows(
        here!(),
        &mut bytes,
        groups * GROUP_BYTES,
        #[inline(always)]
        |row, bytes| {
            let row_values = floats[row * columns..][..columns].chunks(GROUP);
            for (group, (bytes, values)) in
                bytes.as_chunks_mut::<GROUP_BYTES>().0.iter_mut().zip(row_values).enumerate()
            {
                // A short last group repeats its values.
                let values =
                    values.try_into().unwrap_or_else(|_| std::array::from_fn(|index| values[index % values.len()]));
                let grid = Grid::fit(&values);
                for (byte, [first, second]) in bytes.iter_mut().zip(grid.levels(&values).as_chunks::<2>().0) {
                    *byte = (first + 16.0 * second) as u8;
                }
                // SAFETY: `scales` has an element for each group, and each row belongs to one task.
                unsafe { scales_ptr.at(row * groups + group).write([grid.scale, grid.minimum].map(bf16::round)) };
            }
        },
    );
    Ok([
        Tensor::from_vec(bytes, (rows, groups * GROUP_BYTES), &Device::Cpu)?,
        Tensor::from_vec(scales.into_flattened(), (rows, 2 * groups), &Device::Cpu)?,
    ])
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
            grids: Matrix::row_major(scales.as_chunks().0, rows, groups, groups),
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
    grids: Matrix<'a, [bf16; 2]>,
    row_length: usize,
    is_transposed: bool,
}

impl Levels<'_> {
    /// Fills `out` with whole groups of a stored row, starting at `first_group`.
    #[inline(always)]
    fn dequantize_groups(self, row: usize, first_group: usize, out: &mut [f32]) {
        let bytes = &self.values.data[row * self.values.row_stride + first_group * GROUP_BYTES..];
        let grids = &self.grids.data[row * self.grids.row_stride + first_group..];
        let groups = out.as_chunks_mut::<GROUP>().0.iter_mut().zip(bytes.as_chunks::<GROUP_BYTES>().0).zip(grids);
        for ((out, bytes), &[scale, minimum]) in groups {
            prefetch(bytes.as_ptr().wrapping_add(8 * self.values.row_stride));
            let grid = Grid { scale: scale.widen(), minimum: minimum.widen() };
            for (out, &byte) in out.as_chunks_mut::<2>().0.iter_mut().zip(bytes) {
                *out = [grid.value(byte.into()), grid.value(u32::from(byte) >> 4)];
            }
        }
    }
}

#[derive(Clone, Copy)]
struct LevelSlab<S: Simd> {
    levels: TransposedSquare<S>,
    grids: TransposedSquare<S>,
}

impl Weights for Levels<'_> {
    type Math = FloatMath;
    type Slab<S: Simd> = LevelSlab<S>;

    const TERMS_PER_WORD: usize = LEVELS_PER_WORD;

    fn terms(self) -> usize {
        if self.is_transposed { self.row_length } else { self.values.rows }
    }

    fn columns(self) -> usize {
        if self.is_transposed { self.values.rows } else { self.row_length }
    }

    /// Blocks hold whole slabs at any vector width.
    fn depth(self) -> usize {
        even_depth(self.terms(), MAX_DEPTH).next_multiple_of(MAX_LANES * LEVELS_PER_WORD)
    }

    fn column_stride(self) -> Option<usize> {
        self.is_transposed.then_some(self.values.row_stride)
    }

    #[inline(always)]
    fn load_slab<S: Simd>(self, simd: S, columns: &Range<usize>, first_term: usize, lookahead: isize) -> Self::Slab<S> {
        let grid_lookahead = lookahead / WORDS_PER_GROUP as isize;
        LevelSlab {
            levels: TransposedSquare::load(simd, self.values, columns, first_term / 2, lookahead),
            grids: TransposedSquare::load(simd, self.grids, columns, first_term / GROUP, grid_lookahead),
        }
    }

    /// This is [`Grid::value`] for a vector of columns.
    #[inline(always)]
    fn unpack_word<S: Simd>(simd: S, slab: &Self::Slab<S>, word: usize, mut visit: impl FnMut(usize, S::f32s)) {
        let levels = slab.levels.word(word);
        let grid = slab.grids.word(word / WORDS_PER_GROUP);
        let scale = bf16::widen_lanes(simd, grid, 0);
        let offset = simd.mul_add_f32s(scale, simd.splat_f32s(-16.0), bf16::widen_lanes(simd, grid, 1));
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
