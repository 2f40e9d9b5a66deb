//! Multiplies blocks with AVX512-BF16. The AMX backend also uses the rounding and the transpose here.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::block::{Accumulators, Block, HALF, Line, SIDE};
use super::prefetch::Prefetcher;

pub fn is_present() -> bool {
    pulp::x86::V4::is_available() && is_x86_feature_detected!("avx512bf16")
}

/// Whether the CPU is AMD's. AMD issues `vdpbf16ps` as often as a float32 FMA, which does half the work. Intel issues
/// it a quarter as often, so float32 is faster there.
pub fn beats_float32() -> bool {
    __cpuid(0).ebx == u32::from_le_bytes(*b"Auth")
}

#[target_feature(enable = "avx512f,avx512bf16")]
pub fn multiply(left: &[Block], right: &[Block], mut sums: Accumulators, prefetcher: &mut Prefetcher) {
    // Sixteen independent accumulators hide the instruction's latency on two pipes.
    let rows = sums.rows;
    let is_wide = sums.is_wide();
    let height = if is_wide { HALF / 2 } else { HALF };
    for first in (0..rows).step_by(height) {
        // Each group of rows advances the prefetcher for its share of the blocks.
        let turn = PrefetchTurn { index: first / height, mask: rows.div_ceil(height).next_power_of_two() - 1 };
        match (is_wide, rows - first) {
            (true, ..=4) => multiply_rows::<4, 2>(left, right, &mut sums, first, turn, prefetcher),
            (true, _) => multiply_rows::<8, 2>(left, right, &mut sums, first, turn, prefetcher),
            (false, _) => multiply_rows::<16, 1>(left, right, &mut sums, first, turn, prefetcher),
        }
    }
}

/// Selects the blocks at which a group of rows advances the prefetcher: those for which `block & mask == index`.
#[derive(Clone, Copy)]
struct PrefetchTurn {
    index: usize,
    mask: usize,
}

/// Computes `ROWS` rows of the result, starting at row `first`. Each row is `V` vectors wide.
#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn multiply_rows<const ROWS: usize, const V: usize>(
    left: &[Block],
    right: &[Block],
    sums: &mut Accumulators,
    first: usize,
    turn: PrefetchTurn,
    prefetcher: &mut Prefetcher,
) {
    let offset = |row: usize, vector: usize| (first + row) * sums.stride + vector * HALF;
    let mut totals = [[_mm512_setzero_ps(); V]; ROWS];
    if sums.resume {
        for (row, totals) in totals.iter_mut().enumerate() {
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&sums.data[offset(row, vector)..][..HALF]));
            }
        }
    }
    for (index, (left, right)) in left.iter().zip(right).enumerate() {
        if index & turn.mask == turn.index {
            prefetcher.step();
        }
        let left = &left[first..][..ROWS];
        for pair in 0..HALF {
            for row in 0..ROWS {
                for vector in 0..V {
                    // SAFETY: any 64 bytes are a valid vector.
                    let a = unsafe { transmute::<__m512i, __m512bh>(_mm512_set1_epi32(left[row][pair] as i32)) };
                    // SAFETY: any 64 bytes are a valid vector.
                    let b = unsafe { transmute::<Line, __m512bh>(right[vector * HALF + pair]) };
                    totals[row][vector] = _mm512_dpbf16_ps(totals[row][vector], b, a);
                }
            }
        }
    }
    for (row, totals) in totals.into_iter().enumerate() {
        for (vector, total) in totals.into_iter().enumerate() {
            sums.data[offset(row, vector)..][..HALF].copy_from_slice(&bytemuck::cast::<_, [f32; HALF]>(total));
        }
    }
}

/// Rounds 32 floats to bfloat16. It uses assembly, because the intrinsic cannot be inlined into a kernel that is
/// compiled for every AVX-512 CPU.
///
/// # Safety
/// The CPU must have AVX512-BF16.
#[inline]
#[target_feature(enable = "avx512f")]
pub unsafe fn round(values: &[f32; SIDE]) -> Line {
    let [low, high]: [__m512; 2] = bytemuck::cast(*values);
    let pairs: __m512i;
    // SAFETY: the caller guarantees the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vcvtne2ps2bf16 {}, {}, {}",
            lateout(zmm_reg) pairs, in(zmm_reg) high, in(zmm_reg) low,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    bytemuck::cast(pairs)
}

/// Transposes a 16 by 16 matrix of words in place. Its rows are `step` lines apart.
#[target_feature(enable = "avx512f")]
pub fn transpose(lines: &mut [Line], step: usize) {
    let lines = &mut lines[..=(HALF - 1) * step];
    let mut a = [_mm512_setzero_si512(); HALF];
    let mut b = [_mm512_setzero_si512(); HALF];
    for (row, a) in a.iter_mut().enumerate() {
        *a = bytemuck::cast(lines[row * step]);
    }
    // This first transposes the 4 by 4 squares within each 128-bit lane, and then rearranges the lanes.
    for index in [0, 2, 4, 6, 8, 10, 12, 14] {
        b[index] = _mm512_unpacklo_epi32(a[index], a[index + 1]);
        b[index + 1] = _mm512_unpackhi_epi32(a[index], a[index + 1]);
    }
    for index in [0, 4, 8, 12] {
        a[index] = _mm512_unpacklo_epi64(b[index], b[index + 2]);
        a[index + 1] = _mm512_unpackhi_epi64(b[index], b[index + 2]);
        a[index + 2] = _mm512_unpacklo_epi64(b[index + 1], b[index + 3]);
        a[index + 3] = _mm512_unpackhi_epi64(b[index + 1], b[index + 3]);
    }
    for index in [0, 1, 2, 3, 8, 9, 10, 11] {
        b[index] = _mm512_shuffle_i32x4::<0x88>(a[index], a[index + 4]);
        b[index + 4] = _mm512_shuffle_i32x4::<0xdd>(a[index], a[index + 4]);
    }
    for index in 0..8 {
        lines[index * step] = bytemuck::cast(_mm512_shuffle_i32x4::<0x88>(b[index], b[index + 8]));
        lines[(index + 8) * step] = bytemuck::cast(_mm512_shuffle_i32x4::<0xdd>(b[index], b[index + 8]));
    }
}
