//! Mamba-2's selective scan. The forward pass is recurrent, so that a token has the same bits in a packed batch and in
//! decoding. The backward pass uses the chunked form, which takes fewer operations.

mod backward;
mod chunk;
mod forward;
mod matrices;
#[cfg(test)]
mod tests;

use candle_core::{DType, Result, Tensor};

pub use backward::backward;
pub use forward::forward;

use super::delta::softplus;
use super::elementwise::cast;
use super::simd::prefetch;
use crate::{MambaHeads, MambaInput};

/// Prefetches `count` elements. The address need not be valid.
#[inline(always)]
fn prefetch_elements<T>(start: *const T, count: usize) {
    const CACHE_LINE_BYTES: usize = 64;
    for offset in (0..count).step_by(CACHE_LINE_BYTES / size_of::<T>()) {
        prefetch(start.wrapping_add(offset));
    }
}

/// The gates of one token and one head.
#[derive(Clone, Copy)]
pub struct Gates {
    /// The interval with its bias added.
    interval: f32,
    /// Δ
    step_size: f32,
    is_clamped: bool,
    decay: f32,
}

/// A [`MambaInput`] as slices.
struct Operands<'a, T> {
    heads: MambaHeads,
    /// `[tokens, heads.width()]`
    xbc: &'a [T],
    /// `[tokens, heads]`
    intervals: Vec<f32>,
    /// These three are `[heads]`.
    rates: Vec<f32>,
    biases: Vec<f32>,
    skips: Vec<f32>,
    limits: [f32; 2],
}

impl<'a, T> Operands<'a, T> {
    fn new(input: &MambaInput, xbc: &'a [T]) -> Result<Self> {
        let to_floats = |x: &Tensor| cast(x, DType::F32)?.flatten_all()?.to_vec1::<f32>();
        Ok(Self {
            heads: input.heads,
            xbc,
            intervals: to_floats(&input.interval)?,
            rates: to_floats(&input.log_rate)?.into_iter().map(f32::exp).collect(),
            biases: to_floats(&input.interval_bias)?,
            skips: to_floats(&input.skip)?,
            limits: input.interval_limits,
        })
    }

    fn gates(&self, row: usize, head: usize) -> Gates {
        let interval = self.intervals[row * self.heads.heads + head] + self.biases[head];
        let unclamped = softplus(interval);
        let step_size = unclamped.clamp(self.limits[0], self.limits[1]);
        Gates { interval, step_size, is_clamped: step_size != unclamped, decay: (-self.rates[head] * step_size).exp() }
    }
}
