//! Transposes 32-bit words in SIMD registers.
//!
//! A weight matrix stores each output's terms in one row, but the GEMM keeps a different output in each lane. So the
//! kernels load one vector from each of several rows, and transpose them. A word may hold several narrow elements,
//! which then share the cost of the shuffles.

use std::ops::Range;

use pulp::Simd;

#[cfg(target_arch = "x86_64")]
use super::dispatch::{as_avx2, as_avx512};
use super::simd::prefetch;
use super::tile::Matrix;

/// The lanes in the widest vector.
pub const MAX_LANES: usize = 16;

/// A square matrix of words, with a vector for each row. Vectors past the number of lanes are not used.
type Square<S> = [<S as Simd>::u32s; MAX_LANES];

/// A transposed square of a matrix, and the memory to prefetch while it is processed.
#[derive(Clone, Copy)]
pub struct TransposedSquare<S: Simd> {
    words: Square<S>,
    prefetch_start: *const u8,
    prefetch_step: usize,
}

impl<S: Simd> TransposedSquare<S> {
    /// Loads a vector from each of the `rows` of a row-major matrix, starting at column `first`.
    ///
    /// As a caller moves along the rows, its squares together prefetch the rows that lie `lookahead` bytes further on.
    /// If the rows are adjacent they do so in address order, which DRAM serves much faster.
    #[inline(always)]
    pub fn load<T: Copy>(simd: S, source: Matrix<T>, rows: &Range<usize>, first: usize, lookahead: isize) -> Self {
        let words = load_transposed(simd, source, rows, first);
        let ahead = source.data.as_ptr().wrapping_add(rows.start * source.row_stride).wrapping_byte_offset(lookahead);
        if source.row_stride == source.columns {
            let prefetch_start = ahead.wrapping_add(first * S::U32_LANES).cast();
            Self { words, prefetch_start, prefetch_step: size_of::<S::u32s>() }
        } else {
            let prefetch_start = ahead.wrapping_add(first).cast();
            Self { words, prefetch_start, prefetch_step: source.row_stride * size_of::<T>() }
        }
    }

    /// Returns word `index` of each row. If there were fewer rows than lanes, the remaining lanes repeat the last row.
    /// Elements past the end of a row have arbitrary values.
    ///
    /// Each call makes one prefetch, which spreads them among the arithmetic. In a burst they would stall the core.
    #[inline(always)]
    pub fn word(&self, index: usize) -> S::u32s {
        prefetch(self.prefetch_start.wrapping_add(index * self.prefetch_step));
        self.words[index]
    }
}

#[inline(always)]
fn load_transposed<S: Simd, T: Copy>(simd: S, source: Matrix<T>, rows: &Range<usize>, first: usize) -> Square<S> {
    let vector_len = size_of::<S::u32s>() / size_of::<T>();
    let last_row = rows.len().min(S::U32_LANES) - 1;
    let data = &source.data[rows.start * source.row_stride + first..];
    let mut start = data.as_ptr().cast::<u8>();
    let mut stride = source.row_stride * size_of::<T>();
    let padded;
    if last_row * source.row_stride + vector_len > data.len() {
        padded = copy_padded(data, last_row + 1, source.row_stride);
        start = padded.as_ptr().cast();
        stride = size_of_val(&padded[0]);
    }
    let mut square = [simd.splat_u32s(0); MAX_LANES];
    let is_full = last_row + 1 == S::U32_LANES;
    let mut load = |row: usize, address: *const u8| {
        // SAFETY: each row up to `last_row` has a whole vector in `data`, or else in the padded copy.
        square[row] = unsafe { address.cast::<S::u32s>().read_unaligned() };
    };
    // The common case has a loop of its own, which needs no clamping.
    if is_full {
        for row in 0..S::U32_LANES {
            load(row, start.wrapping_add(row * stride));
        }
    } else {
        for row in 0..S::U32_LANES {
            load(row, start.wrapping_add(row.min(last_row) * stride));
        }
    }
    transpose(simd, square)
}

/// Copies the start of each row, for the end of a buffer, where a whole vector cannot be loaded.
#[cold]
fn copy_padded<T: Copy>(data: &[T], rows: usize, row_stride: usize) -> [[u32; MAX_LANES]; MAX_LANES] {
    let mut padded = [[0; MAX_LANES]; MAX_LANES];
    for (row, words) in padded[..rows].iter_mut().enumerate() {
        let values = &data[row * row_stride..];
        let bytes = size_of_val(values).min(size_of_val(words));
        // SAFETY: both buffers hold that many bytes, and the element types have no padding.
        unsafe { std::ptr::copy_nonoverlapping(values.as_ptr().cast::<u8>(), words.as_mut_ptr().cast(), bytes) };
    }
    padded
}

#[inline(always)]
fn transpose<S: Simd>(simd: S, square: Square<S>) -> Square<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx512(simd) {
        return bytemuck::cast(transpose_avx512(simd, bytemuck::cast(square)));
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = as_avx2(simd) {
        return bytemuck::cast(transpose_avx2(simd, bytemuck::cast(square)));
    }
    let mut transposed = [simd.splat_u32s(0); MAX_LANES];
    let source: &[u32] = bytemuck::cast_slice(&square);
    let target: &mut [u32] = bytemuck::cast_slice_mut(&mut transposed);
    for row in 0..S::U32_LANES {
        for column in 0..S::U32_LANES {
            target[column * S::U32_LANES + row] = source[row * S::U32_LANES + column];
        }
    }
    transposed
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_avx512(
    simd: pulp::x86::V4,
    mut rows: [std::arch::x86_64::__m512i; MAX_LANES],
) -> [std::arch::x86_64::__m512i; MAX_LANES] {
    let avx = simd.avx512f;
    // First each 4 × 4 block of words is transposed within its 128 bits, and then the blocks change places.
    for four in rows.as_chunks_mut::<4>().0 {
        let low = [avx._mm512_unpacklo_epi32(four[0], four[1]), avx._mm512_unpacklo_epi32(four[2], four[3])];
        let high = [avx._mm512_unpackhi_epi32(four[0], four[1]), avx._mm512_unpackhi_epi32(four[2], four[3])];
        four[0] = avx._mm512_unpacklo_epi64(low[0], low[1]);
        four[1] = avx._mm512_unpackhi_epi64(low[0], low[1]);
        four[2] = avx._mm512_unpacklo_epi64(high[0], high[1]);
        four[3] = avx._mm512_unpackhi_epi64(high[0], high[1]);
    }
    const EVEN: i32 = 0b10_00_10_00;
    const ODD: i32 = 0b11_01_11_01;
    for index in 0..4 {
        let [a, b, c, d] = [rows[index], rows[index + 4], rows[index + 8], rows[index + 12]];
        let even = [avx._mm512_shuffle_i32x4::<EVEN>(a, b), avx._mm512_shuffle_i32x4::<EVEN>(c, d)];
        let odd = [avx._mm512_shuffle_i32x4::<ODD>(a, b), avx._mm512_shuffle_i32x4::<ODD>(c, d)];
        rows[index] = avx._mm512_shuffle_i32x4::<EVEN>(even[0], even[1]);
        rows[index + 4] = avx._mm512_shuffle_i32x4::<EVEN>(odd[0], odd[1]);
        rows[index + 8] = avx._mm512_shuffle_i32x4::<ODD>(even[0], even[1]);
        rows[index + 12] = avx._mm512_shuffle_i32x4::<ODD>(odd[0], odd[1]);
    }
    rows
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_avx2(
    simd: pulp::x86::V3,
    mut rows: [std::arch::x86_64::__m256i; MAX_LANES],
) -> [std::arch::x86_64::__m256i; MAX_LANES] {
    let avx = simd.avx2;
    for four in rows[..8].as_chunks_mut::<4>().0 {
        let low = [avx._mm256_unpacklo_epi32(four[0], four[1]), avx._mm256_unpacklo_epi32(four[2], four[3])];
        let high = [avx._mm256_unpackhi_epi32(four[0], four[1]), avx._mm256_unpackhi_epi32(four[2], four[3])];
        four[0] = avx._mm256_unpacklo_epi64(low[0], low[1]);
        four[1] = avx._mm256_unpackhi_epi64(low[0], low[1]);
        four[2] = avx._mm256_unpacklo_epi64(high[0], high[1]);
        four[3] = avx._mm256_unpackhi_epi64(high[0], high[1]);
    }
    for index in 0..4 {
        let [a, b] = [rows[index], rows[index + 4]];
        rows[index] = avx._mm256_permute2x128_si256::<0x20>(a, b);
        rows[index + 4] = avx._mm256_permute2x128_si256::<0x31>(a, b);
    }
    rows
}
