//! RMSNorm and LayerNorm. The backward pass recomputes each row's statistics, which is cheaper than saving them.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Element, Precision, convert, with_precision};
use super::elementwise::add_to;
use super::memory::{GRAIN, Scratch, from_rows, read, write};
use super::simd::{sum, sum_pairs};
use crate::require;
use crate::{Gradient, NormKind, NormWeights};

/// Returns the mean to subtract, which is 0 for RMSNorm, and the reciprocal of the standard deviation around it.
#[inline(always)]
fn mean_and_rstd(x: &[impl Element], kind: NormKind, epsilon: f32) -> (f32, f32) {
    let mean = mean(x, kind);
    let variance = sum(x, |x| (x - mean) * (x - mean)) / x.len() as f32;
    (mean, (variance + epsilon).sqrt().recip())
}

#[inline(always)]
fn mean(x: &[impl Element], kind: NormKind) -> f32 {
    if kind == NormKind::Layer { sum(x, |x| x) / x.len() as f32 } else { 0.0 }
}

/// Returns the weight plus its offset, which is what multiplies the normalised input.
fn gains(norm: &NormWeights) -> Result<Vec<f32>> {
    Ok(read::<f32>(&norm.weight)?.iter().map(|weight| weight + norm.offset).collect())
}

pub fn forward(input: &Tensor, norm: &NormWeights) -> Result<Tensor> {
    with_precision!(input.dtype(), |T| forward_typed::<T>(input, norm))
}

fn forward_typed<T: Precision>(input: &Tensor, norm: &NormWeights) -> Result<Tensor> {
    let x = read::<T>(input)?;
    let weight = gains(norm)?;
    let bias = norm.bias.as_ref().map(read::<f32>).transpose()?;
    let x = &x[..];
    let weight = &weight[..];
    let bias = bias.as_deref();
    let width = norm.width(input)?;
    from_rows(
        here!(),
        input.shape(),
        width,
        #[inline(always)]
        |row, out| {
            let x = &x[row * width..][..width];
            let (mean, rstd) = mean_and_rstd(x, norm.kind, norm.epsilon);
            let first = row % norm.groups * width;
            let terms = out.iter_mut().zip(x).zip(&weight[first..]);
            if let Some(bias) = bias {
                for (((out, x), weight), bias) in terms.zip(&bias[first..]) {
                    *out = T::round((x.widen() - mean) * rstd * weight + bias);
                }
            } else {
                for ((out, x), weight) in terms {
                    *out = T::round((x.widen() - mean) * rstd * weight);
                }
            }
        },
    )
}

/// Replaces `d` with the gradient of `x`, plus `d_residual` if there is one. Adds to the `gradients` of the weight and
/// the bias.
pub fn backward(
    d: &Tensor,
    d_residual: Option<&Tensor>,
    x: &Tensor,
    norm: &NormWeights,
    gradients: [Gradient; 2],
) -> Result<()> {
    with_precision!(x.dtype(), |T| backward_typed::<T>(d, d_residual, x, norm, gradients))
}

fn backward_typed<T: Precision>(
    d: &Tensor,
    d_residual: Option<&Tensor>,
    x: &Tensor,
    norm: &NormWeights,
    gradients: [Gradient; 2],
) -> Result<()> {
    require!(d.dims() == x.dims() && d_residual.is_none_or(|d_residual| d_residual.dims() == x.dims()));
    let width = norm.width(x)?;
    let x = read::<T>(x)?;
    let weight = gains(norm)?;
    let d_residual = d_residual.map(read::<T>).transpose()?;
    let x = &x[..];
    let weight = &weight[..];
    let d_residual = d_residual.as_deref();
    let chunk = (4 * GRAIN).next_multiple_of(weight.len());

    // Each chunk of rows returns partial gradients for the weight and the bias. They are added in order, so the result
    // is deterministic.
    let task = |(index, d): (usize, &mut [T])| {
        let mut d_weight = vec![0.0; weight.len()];
        let mut d_bias = vec![0.0; weight.len()];
        let mut scratch = Scratch::take();
        let d_normalized = scratch.floats(width);
        vectorized(
            here!(),
            #[inline(always)]
            || {
                for (d, start) in d.chunks_exact_mut(width).zip((index * chunk..).step_by(width)) {
                    let x = &x[start..][..width];
                    let (centre, rstd) = mean_and_rstd(x, norm.kind, norm.epsilon);
                    let first = start % weight.len();
                    add_to(&mut d_bias[first..first + width], d);
                    for (((d, x), weight), (d_weight, d_normalized)) in d
                        .iter()
                        .zip(x)
                        .zip(&weight[first..])
                        .zip(d_weight[first..].iter_mut().zip(d_normalized.iter_mut()))
                    {
                        *d_weight += d.widen() * (x.widen() - centre) * rstd;
                        *d_normalized = d.widen() * weight;
                    }
                    let d_mean = mean(d_normalized, norm.kind);
                    let projection = sum_pairs(d_normalized, x, |d, x| d * (x - centre)) * rstd * rstd / width as f32;
                    for (d_normalized, x) in d_normalized.iter_mut().zip(x) {
                        *d_normalized = (*d_normalized - d_mean - (x.widen() - centre) * projection) * rstd;
                    }
                    if let Some(d_residual) = d_residual {
                        add_to(d_normalized, &d_residual[start..]);
                    }
                    convert(d_normalized, d);
                }
            },
        );
        [d_weight, d_bias]
    };
    write(d, |d| {
        let sums: Vec<[Vec<f32>; 2]> = d.par_chunks_mut(chunk).enumerate().map(task).collect();
        for (index, gradient) in gradients.iter().enumerate() {
            let Some(gradient) = gradient else { continue };
            write::<f32>(gradient, |gradient| {
                for sums in &sums {
                    add_to(gradient, &sums[index]);
                }
                Ok(())
            })?;
        }
        Ok(())
    })
}
