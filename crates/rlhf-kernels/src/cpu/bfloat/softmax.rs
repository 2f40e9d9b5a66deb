//! Helpers that turn a row of attention scores into weights. They work on whole chunks of [`SIDE`] scores, so that
//! padding changes no bit of the result.

use std::ops::Range;

use pulp::Simd;

use super::backend::Bf16Backend;
use super::block::{Block, HALF, SIDE};

/// Expands `visible` to whole chunks.
#[inline(always)]
pub fn whole_chunks(visible: &Range<usize>) -> Range<usize> {
    if visible.is_empty() { 0..0 } else { visible.start / SIDE * SIDE..visible.end.next_multiple_of(SIDE) }
}

/// Sets the scores outside `visible` to -∞, within the chunks that it touches. Returns the range of those chunks.
#[inline(always)]
pub fn mask_outside(scores: &mut [f32], visible: Range<usize>) -> Range<usize> {
    if visible.is_empty() {
        return 0..0;
    }
    let first = visible.start / SIDE;
    let last = (visible.end - 1) / SIDE;
    let chunks = scores.as_chunks_mut::<SIDE>().0;
    let start = (visible.start % SIDE) as u32;
    let end = (visible.end - last * SIDE) as u32;
    if start > 0 {
        for (lane, score) in (0..SIDE as u32).zip(&mut chunks[first]) {
            *score = if lane < start { f32::NEG_INFINITY } else { *score };
        }
    }
    if end < SIDE as u32 {
        for (lane, score) in (0..SIDE as u32).zip(&mut chunks[last]) {
            *score = if lane < end { *score } else { f32::NEG_INFINITY };
        }
    }
    whole_chunks(&visible)
}

#[inline(always)]
pub fn vectors<S: Simd>(aligned: &[f32]) -> &[S::f32s] {
    bytemuck::cast_slice(aligned)
}

#[inline(always)]
pub fn vectors_mut<S: Simd>(aligned: &mut [f32]) -> &mut [S::f32s] {
    bytemuck::cast_slice_mut(aligned)
}

/// Computes 2ˣ with a relative error of 4 parts in a million. `x` must not be large. Returns 0 for `x` below -90.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding this constant rounds to an integer, and leaves that integer's biased exponent in the low bits.
    let rounder = simd.splat_f32s(12_582_912.0 + 127.0);
    let rounded = simd.add_f32s(x, rounder);
    let fraction = simd.sub_f32s(x, simd.sub_f32s(rounded, rounder));
    let mut series = simd.splat_f32s(9.582_853e-3);
    for term in [5.590_642_5e-2, 2.402_409_9e-1, 6.931_242e-1, 1.0] {
        series = simd.mul_add_e_f32s(series, fraction, simd.splat_f32s(term));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    let is_tiny = simd.less_than_f32s(x, simd.splat_f32s(-90.0));
    simd.select_f32s(is_tiny, simd.splat_f32s(0.0), simd.mul_f32s(series, simd.transmute_f32s_u32s(power)))
}

/// Rounds `values` to bfloat16, and stores them as one row of a strip that is packed by rows. Chunks outside
/// `chunks_range` are stored as zeros.
#[inline(always)]
pub fn round_into(backend: Bf16Backend, strip: &mut [Block], row: usize, values: &[f32], chunks_range: &Range<usize>) {
    for (index, (block, values)) in strip.iter_mut().zip(values.as_chunks().0).enumerate() {
        block[row % SIDE] = if chunks_range.contains(&(index * SIDE)) { backend.round(values) } else { [0; HALF] };
    }
}
