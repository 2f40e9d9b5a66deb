//! The blocks' arithmetic in AVX512-BF16. AMX uses its conversions too.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::block::{Block, HALF, Line, SIDE, Sums};
use super::upcoming::Upcoming;

pub fn is_present() -> bool {
    pulp::x86::V4::is_available() && is_x86_feature_detected!("avx512bf16")
}

/// AMD issues `vdpbf16ps` as often as a float32 multiply-add, which does half the work. Intel issues a quarter as many.
pub fn beats_float32() -> bool {
    __cpuid(0).ebx == u32::from_le_bytes(*b"Auth")
}

#[target_feature(enable = "avx512f,avx512bf16")]
pub fn multiply(left: &[Block], right: &[Block], mut sums: Sums, upcoming: &mut Upcoming) {
    // Sixteen sums at a time hide the instruction's latency on two pipes.
    let rows = sums.wanted[0];
    let [_, is_wide] = sums.are_wide();
    let height = if is_wide { HALF / 2 } else { HALF };
    for first in (0..rows).step_by(height) {
        // Each pass fetches for its share of the blocks.
        let turn = (first / height, rows.div_ceil(height).next_power_of_two() - 1);
        match (is_wide, rows - first) {
            (true, ..=4) => pass::<4, 2>(left, right, &mut sums, first, turn, upcoming),
            (true, _) => pass::<8, 2>(left, right, &mut sums, first, turn, upcoming),
            (false, _) => pass::<16, 1>(left, right, &mut sums, first, turn, upcoming),
        }
    }
}

/// `ROWS` rows of `V` vectors of sums, from row `first` on.
#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn pass<const ROWS: usize, const V: usize>(
    left: &[Block],
    right: &[Block],
    sums: &mut Sums,
    first: usize,
    (turn, mask): (usize, usize),
    upcoming: &mut Upcoming,
) {
    let place = |row: usize, vector: usize| (first + row) * sums.stride + vector * HALF;
    let mut totals = [[_mm512_setzero_ps(); V]; ROWS];
    if sums.resume {
        for (row, totals) in totals.iter_mut().enumerate() {
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&sums.data[place(row, vector)..][..HALF]));
            }
        }
    }
    for (index, (left, right)) in left.iter().zip(right).enumerate() {
        if index & mask == turn {
            upcoming.step();
        }
        let left = &left[first..][..ROWS];
        for pair in 0..HALF {
            for row in 0..ROWS {
                for vector in 0..V {
                    // SAFETY: any 64 bytes are a vector.
                    let (a, b) = unsafe {
                        let a = transmute::<__m512i, __m512bh>(_mm512_set1_epi32(left[row][pair] as i32));
                        (a, transmute::<Line, __m512bh>(right[vector * HALF + pair]))
                    };
                    totals[row][vector] = _mm512_dpbf16_ps(totals[row][vector], b, a);
                }
            }
        }
    }
    for (row, totals) in totals.into_iter().enumerate() {
        for (vector, total) in totals.into_iter().enumerate() {
            sums.data[place(row, vector)..][..HALF].copy_from_slice(&bytemuck::cast::<_, [f32; HALF]>(total));
        }
    }
}

/// In assembly, since the intrinsic cannot be inlined into a kernel that is compiled for all of AVX-512's processors.
///
/// # Safety
/// The processor has AVX512-BF16.
#[inline]
#[target_feature(enable = "avx512f")]
pub unsafe fn round(values: &[f32; SIDE]) -> Line {
    let ([low, high], pairs): ([__m512; 2], __m512i);
    [low, high] = bytemuck::cast(*values);
    // SAFETY: the caller's promise; it touches only these registers.
    unsafe {
        asm!(
            "vcvtne2ps2bf16 {}, {}, {}",
            lateout(zmm_reg) pairs, in(zmm_reg) high, in(zmm_reg) low,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    bytemuck::cast(pairs)
}

#[target_feature(enable = "avx512f")]
pub fn transpose(lines: &mut [Line], step: usize) {
    let lines = &mut lines[..=(HALF - 1) * step];
    let mut a = [_mm512_setzero_si512(); HALF];
    let mut b = [_mm512_setzero_si512(); HALF];
    for (row, a) in a.iter_mut().enumerate() {
        *a = bytemuck::cast(lines[row * step]);
    }
    // Squares of 4 words within each quarter of a vector, and then the quarters.
    for at in [0, 2, 4, 6, 8, 10, 12, 14] {
        (b[at], b[at + 1]) = (_mm512_unpacklo_epi32(a[at], a[at + 1]), _mm512_unpackhi_epi32(a[at], a[at + 1]));
    }
    for at in [0, 4, 8, 12] {
        (a[at], a[at + 1]) = (_mm512_unpacklo_epi64(b[at], b[at + 2]), _mm512_unpackhi_epi64(b[at], b[at + 2]));
        a[at + 2] = _mm512_unpacklo_epi64(b[at + 1], b[at + 3]);
        a[at + 3] = _mm512_unpackhi_epi64(b[at + 1], b[at + 3]);
    }
    for at in [0, 1, 2, 3, 8, 9, 10, 11] {
        b[at] = _mm512_shuffle_i32x4::<0x88>(a[at], a[at + 4]);
        b[at + 4] = _mm512_shuffle_i32x4::<0xdd>(a[at], a[at + 4]);
    }
    for at in 0..8 {
        lines[at * step] = bytemuck::cast(_mm512_shuffle_i32x4::<0x88>(b[at], b[at + 8]));
        lines[(at + 8) * step] = bytemuck::cast(_mm512_shuffle_i32x4::<0xdd>(b[at], b[at + 8]));
    }
}
