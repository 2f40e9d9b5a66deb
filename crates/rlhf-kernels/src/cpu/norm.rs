//! RMS and layer normalisation. The backward pass measures each row again, which is cheaper than keeping the result.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Element, Precision, convert, with_precision};
use super::elementwise::add_to;
use super::memory::{GRAIN, Scratch, from_rows, read, write};
use super::simd::{sum, sum_pairs};
use crate::require;
use crate::{Gradient, NormKind, NormWeights};

/// The mean to subtract, which is 0 under RMS, and the factor that then gives a mean square of 1.
#[inline(always)]
fn measure(x: &[impl Element], kind: NormKind, epsilon: f32) -> (f32, f32) {
    let mean = mean(x, kind);
    (mean, (sum(x, |x| (x - mean) * (x - mean)) / x.len() as f32 + epsilon).sqrt().recip())
}

#[inline(always)]
fn mean(x: &[impl Element], kind: NormKind) -> f32 {
    if kind == NormKind::Layer { sum(x, |x| x) / x.len() as f32 } else { 0.0 }
}

fn gains(norm: &NormWeights) -> Result<Vec<f32>> {
    Ok(read::<f32>(&norm.weight)?.iter().map(|weight| weight + norm.offset).collect())
}

pub fn forward(input: &Tensor, norm: &NormWeights) -> Result<Tensor> {
    with_precision!(input.dtype(), |T| forward_in::<T>(input, norm))
}

fn forward_in<T: Precision>(input: &Tensor, norm: &NormWeights) -> Result<Tensor> {
    let x = read::<T>(input)?;
    let weight = gains(norm)?;
    let bias = norm.bias.as_ref().map(read::<f32>).transpose()?;
    let (x, weight, bias, width) = (&x[..], &weight[..], bias.as_deref(), weight.len());
    require!(x.len().is_multiple_of(width));
    from_rows(
        here!(),
        input.shape(),
        width,
        #[inline(always)]
        |row, out| {
            let x = &x[row * width..][..width];
            let (mean, factor) = measure(x, norm.kind, norm.epsilon);
            let terms = out.iter_mut().zip(x).zip(weight);
            if let Some(bias) = bias {
                for (((out, x), weight), bias) in terms.zip(bias) {
                    *out = T::round((x.widen() - mean) * factor * weight + bias);
                }
            } else {
                for ((out, x), weight) in terms {
                    *out = T::round((x.widen() - mean) * factor * weight);
                }
            }
        },
    )
}

pub fn backward(
    d: &Tensor,
    d_residual: Option<&Tensor>,
    x: &Tensor,
    norm: &NormWeights,
    gradients: [Gradient; 2],
) -> Result<()> {
    with_precision!(x.dtype(), |T| backward_in::<T>(d, d_residual, x, norm, gradients))
}

fn backward_in<T: Precision>(
    d: &Tensor,
    d_residual: Option<&Tensor>,
    x: &Tensor,
    norm: &NormWeights,
    gradients: [Gradient; 2],
) -> Result<()> {
    require!(d.dims() == x.dims() && d_residual.is_none_or(|d_residual| d_residual.dims() == x.dims()));
    let x = read::<T>(x)?;
    let weight = gains(norm)?;
    let d_residual = d_residual.map(read::<T>).transpose()?;
    let (x, weight, d_residual, width) = (&x[..], &weight[..], d_residual.as_deref(), weight.len());
    let chunk = (4 * GRAIN).next_multiple_of(width);

    // Each chunk gives its own sums for the weight and the bias, and these are added in order.
    let task = |(index, d): (usize, &mut [T])| {
        let mut d_weight = vec![0.0; width];
        let mut d_bias = vec![0.0; width];
        let mut scratch = Scratch::take();
        let d_unit = scratch.floats(width);
        vectorized(
            here!(),
            #[inline(always)]
            || {
                for (d, start) in d.chunks_exact_mut(width).zip((index * chunk..).step_by(width)) {
                    let x = &x[start..][..width];
                    let (centre, factor) = measure(x, norm.kind, norm.epsilon);
                    add_to(&mut d_bias, d);
                    for (((d, x), weight), (d_weight, d_unit)) in
                        d.iter().zip(x).zip(weight).zip(d_weight.iter_mut().zip(d_unit.iter_mut()))
                    {
                        *d_weight += d.widen() * (x.widen() - centre) * factor;
                        *d_unit = d.widen() * weight;
                    }
                    let shift = mean(d_unit, norm.kind);
                    let along_x = sum_pairs(d_unit, x, |d, x| d * (x - centre)) * factor * factor / width as f32;
                    for (d_unit, x) in d_unit.iter_mut().zip(x) {
                        *d_unit = (*d_unit - shift - (x.widen() - centre) * along_x) * factor;
                    }
                    if let Some(d_residual) = d_residual {
                        add_to(d_unit, &d_residual[start..]);
                    }
                    convert(d_unit, d);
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
                sums.iter().for_each(|sums| add_to(gradient, &sums[index]));
                Ok(())
            })?;
        }
        Ok(())
    })
}
