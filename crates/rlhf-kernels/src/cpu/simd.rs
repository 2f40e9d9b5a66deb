//! Scalar math and reductions, written so that the compiler vectorises them.

use super::element::Element;

/// The number of independent partial sums in a reduction. It fills the widest vector register twice.
pub const PARTIALS: usize = 32;

/// Computes eˣ to about one unit in the last place. Returns 0 for `x` below -64, which keeps slow subnormal numbers out
/// of later products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const FLOOR: f32 = -64.0;
    // Adding this constant rounds to an integer, and leaves that integer in the low bits of the mantissa.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;

    let bounded = x.clamp(FLOOR, 88.0);
    let rounded = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, bounded));
    let mut series = 1.0f32 / 5040.0;
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, term);
    }
    let two_to_n = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < FLOOR { 0.0 } else { series * two_to_n }
}

/// Computes tanh to a few units in the last place.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // Near 0 the formula with the exponential loses digits to cancellation, so the Taylor series takes over.
    let square = x * x;
    let mut series = 62.0f32 / 2835.0;
    for term in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, term);
    }
    let decay = exp(-2.0 * x.abs());
    if x.abs() < 0.3 { x * series } else { ((1.0 - decay) / (1.0 + decay)).copysign(x) }
}

/// Returns the sum of `term(a[i], b[i])`. The slices must have the same length.
#[inline(always)]
pub fn sum_pairs<A: Element, B: Element>(a: &[A], b: &[B], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a_chunks, a_rest) = a.as_chunks::<PARTIALS>();
    let (b_chunks, b_rest) = b.as_chunks::<PARTIALS>();
    let mut partials = [0.0; PARTIALS];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..PARTIALS {
            partials[lane] += term(a[lane].widen(), b[lane].widen());
        }
    }
    let mut total = 0.0;
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total += term(a.widen(), b.widen());
    }
    // The final reduction is not inlined. Otherwise the compiler arranges the loop above to suit it, and vectorises
    // that loop poorly.
    total + sum_partials(&partials)
}

/// Adds the partial sums in a fixed order.
#[inline(never)]
pub fn sum_partials(partials: &[f32; PARTIALS]) -> f32 {
    let quarter = |lane: usize| (partials[lane] + partials[lane + 8]) + (partials[lane + 16] + partials[lane + 24]);
    (0..8).map(quarter).sum()
}

/// Returns the sum of `term(values[i])`.
#[inline(always)]
pub fn sum<T: Element>(values: &[T], term: impl Fn(f32) -> f32) -> f32 {
    sum_pairs(
        values,
        values,
        #[inline(always)]
        |value, _| term(value),
    )
}

/// Returns the largest value, ignoring NaNs.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<PARTIALS>();
    let mut partials = [f32::NEG_INFINITY; PARTIALS];
    for chunk in chunks {
        for lane in 0..PARTIALS {
            partials[lane] = if chunk[lane] > partials[lane] { chunk[lane] } else { partials[lane] };
        }
    }
    std::hint::black_box(&partials).iter().chain(rest).fold(f32::NEG_INFINITY, |max, &value| max.max(value))
}

/// Prefetches the cache line at `address`. The address need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
