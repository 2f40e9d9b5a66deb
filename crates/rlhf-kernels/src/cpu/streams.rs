//! The CPU kernels for hyper-connections, which read and write a token's residual streams.

use candle_core::{Result, Tensor};

use super::dispatch::here;
use super::element::{Element, Precision, with_precision};
use super::memory::{Scratch, from_rows, read};
use super::simd::{exp, sum_pairs};
use crate::streams::{broadcast_sizes, dot_sizes, gated_mean_shape};

pub fn gated_mean(gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor> {
    let (rows, width) = gated_mean_shape(gate, x, streams)?;
    let share = (streams as f32).recip();
    with_precision!(x.dtype(), |T| {
        let gate = read::<T>(gate)?;
        let x = read::<T>(x)?;
        let gate = &gate[..];
        let x = &x[..];
        from_rows::<T>(
            here!(),
            (rows, width),
            width,
            #[inline(always)]
            |row, out| {
                let mut scratch = Scratch::take();
                let sums = scratch.floats(width);
                sums.fill(0.0);
                for stream in row * streams..(row + 1) * streams {
                    let start = stream * width;
                    for ((sum, gate), x) in sums.iter_mut().zip(&gate[start..]).zip(&x[start..]) {
                        *sum += x.widen() / (1.0 + exp(-gate.widen()));
                    }
                }
                for (out, sum) in out.iter_mut().zip(sums) {
                    *out = Precision::round(*sum * share);
                }
            },
        )
    })
}

pub fn broadcast(x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
    let [rows, streams, width] = broadcast_sizes(x, weights, residual)?;
    let weights = read::<f32>(weights)?;
    let weights = &weights[..];
    with_precision!(x.dtype(), |T| {
        let x = read::<T>(x)?;
        let residual = residual.map(read::<T>).transpose()?;
        let x = &x[..];
        let residual = residual.as_deref();
        from_rows::<T>(
            here!(),
            (rows, streams * width),
            width,
            #[inline(always)]
            |stream, out| {
                let weight = weights[stream % weights.len()];
                let terms = out.iter_mut().zip(&x[stream / streams * width..]);
                if let Some(residual) = residual {
                    for ((out, x), residual) in terms.zip(&residual[stream * width..]) {
                        *out = Precision::round(weight * x.widen() + residual.widen());
                    }
                } else {
                    for (out, x) in terms {
                        *out = Precision::round(weight * x.widen());
                    }
                }
            },
        )
    })
}

pub fn dot(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let [rows, streams, width] = dot_sizes(x, y)?;
    with_precision!(x.dtype(), |T| {
        let x = read::<T>(x)?;
        let y = read::<T>(y)?;
        let x = &x[..];
        let y = &y[..];
        from_rows::<f32>(
            here!(),
            (rows, streams),
            1,
            #[inline(always)]
            |stream, out| {
                let y = &y[stream / streams * width..][..width];
                out[0] = sum_pairs(&x[stream * width..][..width], y, |x, y| x * y);
            },
        )
    })
}
