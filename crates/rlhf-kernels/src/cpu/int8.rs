//! int8 quantization of frozen matrices, and the integer arithmetic with which the GEMM multiplies by them.
//!
//! Each row of a matrix has its own scale. The activations are rounded to int16, with a scale for each row, which keeps
//! the outliers that int8 would lose. Integer sums are exact, so a row's result depends neither on the other rows nor
//! on the instruction set.
//!
//! One instruction multiplies a *pair* of int16 by a pair, and adds both products to an int32. So the GEMM treats a pair
//! as one term. Of four consecutive elements, the even ones form a pair and the odd ones the next, because shifts
//! extract those from a word of bytes.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use pulp::Simd;
use rayon::prelude::*;

use super::dispatch::here;
#[cfg(target_arch = "x86_64")]
use super::dispatch::{as_avx2, as_avx512};
use super::elementwise::cast;
use super::gemm::multiply_quantized;
use super::gemm::output::Destination;
use super::gemm::weights::{Weights, even_depth};
use super::memory::{SharedPtr, for_rows, read, with_bytes, write};
use super::products::new_product;
use super::simd::prefetch;
use super::tile::{Lanes, Matrix, TileMath};
use super::transpose::TransposedSquare;
use crate::{QuantizedMatrix, require};

/// The largest number of pairs whose int32 sum cannot overflow.
const MAX_DEPTH: usize = 256;
/// Blocks of the inner dimension are a multiple of this many pairs, so that they hold whole fragments at any vector width.
const DEPTH_STEP: usize = 32;

/// Returns the scale that maps the largest magnitude among `values` to `limit`. It is not finite if any value is not.
#[inline(always)]
fn scale_for(values: impl Iterator<Item = f32>, limit: i16) -> f32 {
    let largest = values.fold(0, |largest, value| largest.max(value.abs().to_bits()));
    f32::from_bits(largest) / f32::from(limit) + f32::MIN_POSITIVE
}

/// Rounds to the nearest integer, which is in the low bits of the result. Adding 1.5 × 2²³ leaves no bits for a
/// fraction; a cast would not vectorise.
#[inline(always)]
fn rounded(value: f32) -> u32 {
    (value + 12_582_912.0).to_bits()
}

/// Returns the values and the scales of a matrix in [`Quantization::Int8`](crate::Quantization::Int8).
pub fn quantize(matrix: &Tensor) -> Result<[Tensor; 2]> {
    let (rows, columns) = matrix.dims2()?;
    let matrix = cast(matrix, DType::F32)?;
    let values = read::<f32>(&matrix)?;
    let mut bytes = vec![0; rows * columns];
    let quantize_row = |(bytes, values): (&mut [u8], &[f32])| {
        let scale = scale_for(values.iter().copied(), i8::MAX.into());
        for (byte, value) in bytes.iter_mut().zip(values) {
            *byte = rounded(value / scale) as u8;
        }
        scale
    };
    let scales: Vec<f32> = bytes.par_chunks_mut(columns).zip(values.par_chunks(columns)).map(quantize_row).collect();
    Ok([Tensor::from_vec(bytes, (rows, columns), &Device::Cpu)?, Tensor::from_vec(scales, (rows, 1), &Device::Cpu)?])
}

/// Returns the matrix in float32, as it is stored.
pub fn dequantize(matrix: &QuantizedMatrix) -> Result<Tensor> {
    let columns = matrix.row_length;
    let scales = read::<f32>(&matrix.scales)?;
    with_bytes(&matrix.values, |bytes| {
        let mut values = vec![0.0; bytes.len()];
        let rows = values.par_chunks_mut(columns).zip(bytes.par_chunks(columns)).zip(&scales[..]);
        rows.for_each(|((values, bytes), scale)| {
            for (value, &byte) in values.iter_mut().zip(bytes) {
                *value = f32::from(byte as i8) * scale;
            }
        });
        Tensor::from_vec(values, matrix.values.shape(), &Device::Cpu)
    })
}

/// Returns `scale × a × b` in float32.
pub fn matmul(scale: f32, a: &Tensor, b: &QuantizedMatrix) -> Result<Tensor> {
    let a = cast(a, DType::F32)?;
    let (rows, terms) = a.dims2()?;
    let (b_rows, columns) = b.dims2()?;
    require!(terms == b_rows && rows > 0);
    let scales = read::<f32>(&b.scales)?;
    // In the backward pass `b` is not transposed, so each term has its own scale. Those are folded into `a`.
    let (term_scales, column_scales) =
        if b.is_transposed { (None, Some(&scales[..])) } else { (Some(&scales[..]), None) };
    let rounded = RoundedRows::new(&read::<f32>(&a)?, terms, term_scales);

    let c = with_bytes(&b.values, |bytes| {
        let (stored_rows, stored_columns) = b.values.dims2()?;
        let stored = Matrix::row_major(bytes, stored_rows, stored_columns, stored_columns);
        new_product((rows, columns), |c| {
            multiply_pairs(Destination::F32(c), rounded.pairs(), stored, b.is_transposed);
            Ok(())
        })
    })?;
    write(&c, |c: &mut [f32]| {
        for_rows(
            here!(),
            c,
            columns,
            #[inline(always)]
            |row, sums| {
                let row_scale = scale * rounded.scales[row];
                match column_scales {
                    Some(scales) => sums.iter_mut().zip(scales).for_each(|(sum, scale)| *sum *= row_scale * scale),
                    None => sums.iter_mut().for_each(|sum| *sum *= row_scale),
                }
            },
        );
        Ok(())
    })?;
    Ok(c)
}

fn multiply_pairs(c: Destination, a: Matrix, stored: Matrix<u8>, is_transposed: bool) {
    // With very few rows, the longer latency of VNNI's instruction costs more than its throughput gains.
    #[cfg(target_arch = "x86_64")]
    if a.rows > 3 && is_x86_feature_detected!("avx512vnni") {
        return multiply_quantized(c, a, Pairs::<PairMath<true>> { stored, is_transposed, math: PhantomData });
    }
    multiply_quantized(c, a, Pairs::<PairMath<false>> { stored, is_transposed, math: PhantomData });
}

/// The number of pairs that this many elements fill. The last four elements are padded with zeros.
fn pair_count(elements: usize) -> usize {
    elements.div_ceil(4) * 2
}

/// Activations that have been rounded to int16.
struct RoundedRows {
    /// `[rows, pairs]`. Each word holds the bits of a pair.
    words: Vec<f32>,
    scales: Vec<f32>,
}

impl RoundedRows {
    /// Rounds each row of `values`, after multiplying it by `factors`.
    fn new(values: &[f32], terms: usize, factors: Option<&[f32]>) -> Self {
        let rows = values.len() / terms;
        let mut words = vec![0.0; rows * pair_count(terms)];
        let mut scales = vec![0.0; rows];
        let scales_ptr = SharedPtr(scales.as_mut_ptr());
        let ones;
        let factors = match factors {
            Some(factors) => factors,
            None => {
                ones = vec![1.0; terms];
                &ones
            }
        };
        for_rows(
            here!(),
            &mut words,
            pair_count(terms),
            #[inline(always)]
            |row, words| {
                let values = &values[row * terms..][..terms];
                let scaled = || values.iter().zip(factors).map(|(value, factor)| value * factor);
                let scale = scale_for(scaled(), i16::MAX - 1);
                let integers: &mut [i16] = bytemuck::cast_slice_mut(words);
                for (integer, value) in integers.iter_mut().zip(scaled()) {
                    *integer = rounded(value * scale.recip()) as i16;
                }
                for four in integers.as_chunks_mut::<4>().0 {
                    *four = [four[0], four[2], four[1], four[3]];
                }
                // SAFETY: `scales` has an element for each row, and each row belongs to one task.
                unsafe { scales_ptr.at(row).write(scale) };
            },
        );
        Self { words, scales }
    }

    fn pairs(&self) -> Matrix<'_> {
        let width = self.words.len() / self.scales.len();
        Matrix::row_major(&self.words, self.scales.len(), width, width)
    }
}

/// An int8 matrix as the right operand of the GEMM, without its scales. Its terms are pairs.
#[derive(Clone, Copy)]
struct Pairs<'a, M> {
    /// The row-major bytes.
    stored: Matrix<'a, u8>,
    is_transposed: bool,
    math: PhantomData<M>,
}

impl<M: TileMath + Copy + Send + Sync> Weights for Pairs<'_, M> {
    type Math = M;
    type Fragment<S: Simd> = TransposedSquare<S>;

    const TERMS_PER_WORD: usize = 2;

    fn terms(self) -> usize {
        pair_count(if self.is_transposed { self.stored.columns } else { self.stored.rows })
    }

    fn columns(self) -> usize {
        if self.is_transposed { self.stored.rows } else { self.stored.columns }
    }

    fn depth(self) -> usize {
        even_depth(self.terms(), MAX_DEPTH).next_multiple_of(DEPTH_STEP)
    }

    fn column_stride(self) -> Option<usize> {
        self.is_transposed.then_some(self.stored.row_stride)
    }

    /// The last word of a row may reach into the next row. Those bytes meet the activations' padding of zeros.
    #[inline(always)]
    fn load_fragment<S: Simd>(
        self,
        simd: S,
        columns: &Range<usize>,
        first_term: usize,
        lookahead: isize,
    ) -> Self::Fragment<S> {
        TransposedSquare::load(simd, self.stored, columns, 2 * first_term, lookahead)
    }

    #[inline(always)]
    fn unpack_word<S: Simd>(simd: S, fragment: &Self::Fragment<S>, word: usize, mut visit: impl FnMut(usize, S::f32s)) {
        let word = fragment.word(word);
        visit(0, odd_bytes(simd, simd.wrapping_dyn_shl_u32s(word, simd.splat_u32s(8))));
        visit(1, odd_bytes(simd, word));
    }

    #[inline(always)]
    fn pack_row_major(self, terms: Range<usize>, columns: Range<usize>, panels: &mut [f32], width: usize) {
        let Matrix { data, rows, row_stride, .. } = self.stored;
        // A row past the end repeats the last one, and meets the activations' padding of zeros.
        let stored_row = |index: usize| &data[index.min(rows - 1) * row_stride..][columns.clone()];
        for (row, pair) in terms.clone().enumerate() {
            let first = pair / 2 * 4 + pair % 2;
            let parts = stored_row(first).chunks(width).zip(stored_row(first + 2).chunks(width));
            for (panel, (low, high)) in parts.enumerate() {
                prefetch(low.as_ptr().wrapping_add(16 * row_stride));
                prefetch(high.as_ptr().wrapping_add(16 * row_stride));
                let words = &mut panels[(panel * terms.len() + row) * width..];
                for ((word, &low), &high) in words.iter_mut().zip(low).zip(high) {
                    *word = f32::from_bits(sign_extended(low) | sign_extended(high) << 16);
                }
            }
        }
    }
}

/// Returns the bits of an int8 as an int16.
#[inline(always)]
fn sign_extended(byte: u8) -> u32 {
    u32::from(i16::from(byte as i8) as u16)
}

/// Returns the pair that bytes 1 and 3 of each word form.
#[inline(always)]
fn odd_bytes<S: Simd>(simd: S, mut words: S::u32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx512(simd) {
        return bytemuck::cast(simd.avx512bw._mm512_srai_epi16::<8>(bytemuck::cast(words)));
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx2(simd) {
        return bytemuck::cast(simd.avx2._mm256_srai_epi16::<8>(bytemuck::cast(words)));
    }
    for half in bytemuck::cast_slice_mut::<_, i16>(std::slice::from_mut(&mut words)) {
        *half >>= 8;
    }
    simd.transmute_f32s_u32s(words)
}

/// The arithmetic in which each operand is a pair of int16, and each sum an int32. `VNNI` says that the CPU has
/// AVX512-VNNI, which multiplies and adds in one instruction.
#[derive(Clone, Copy)]
struct PairMath<const VNNI: bool>;

impl<const VNNI: bool> TileMath for PairMath<VNNI> {
    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        #[cfg(target_arch = "x86_64")]
        if VNNI && as_avx512(simd).is_some() {
            // SAFETY: the token proves AVX-512, and `multiply_pairs` sets `VNNI` only if the CPU has that too.
            return bytemuck::cast(unsafe { vpdpwssd(bytemuck::cast(a), bytemuck::cast(b), bytemuck::cast(sum)) });
        }
        simd.transmute_f32s_i32s(simd.add_i32s(simd.transmute_i32s_f32s(sum), multiply_halves(simd, a, b)))
    }

    #[inline(always)]
    fn finish<S: Simd, const V: usize, const R: usize>(simd: S, mut sums: [Lanes<S, V>; R]) -> [Lanes<S, V>; R] {
        for sum in sums.as_flattened_mut() {
            *sum = int32_to_float(simd, *sum);
        }
        sums
    }
}

/// Multiplies the two int16 of each word of `a` by those of `b`, and adds the two products.
#[inline(always)]
fn multiply_halves<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> S::i32s {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx512(simd) {
        return bytemuck::cast(simd.avx512bw._mm512_madd_epi16(bytemuck::cast(a), bytemuck::cast(b)));
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx2(simd) {
        return bytemuck::cast(simd.avx2._mm256_madd_epi16(bytemuck::cast(a), bytemuck::cast(b)));
    }
    let mut products = [simd.splat_i32s(0)];
    let a: &[[i16; 2]] = bytemuck::cast_slice(std::slice::from_ref(&a));
    let b: &[[i16; 2]] = bytemuck::cast_slice(std::slice::from_ref(&b));
    for ((product, a), b) in bytemuck::cast_slice_mut::<_, i32>(&mut products).iter_mut().zip(a).zip(b) {
        *product = i32::from(a[0]) * i32::from(b[0]) + i32::from(a[1]) * i32::from(b[1]);
    }
    products[0]
}

#[inline(always)]
fn int32_to_float<S: Simd>(simd: S, mut words: S::f32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx512(simd) {
        return bytemuck::cast(simd.avx512f._mm512_cvtepi32_ps(bytemuck::cast(words)));
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx2(simd) {
        return bytemuck::cast(simd.avx._mm256_cvtepi32_ps(bytemuck::cast(words)));
    }
    for word in bytemuck::cast_slice_mut::<_, f32>(std::slice::from_mut(&mut words)) {
        *word = word.to_bits().cast_signed() as f32;
    }
    words
}

/// The instruction is written as assembly so that it can be inlined into kernels that are compiled without VNNI.
///
/// # Safety
/// The CPU must have AVX512-VNNI.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vpdpwssd(
    a: std::arch::x86_64::__m512i,
    b: std::arch::x86_64::__m512i,
    mut sum: std::arch::x86_64::__m512i,
) -> std::arch::x86_64::__m512i {
    // SAFETY: the caller guarantees the instruction, which touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {sum}, {a}, {b}",
            sum = inout(zmm_reg) sum,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
