//! RMS and layer normalisation. The backward pass measures each row again, which is cheaper than keeping the result.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::elementwise::add_to;
use super::memory::{GRAIN, from_rows, read, write};
use super::simd::{sum, sum_pairs};
use crate::require;
use crate::{Gradient, NormKind, NormWeights};

/// The mean to subtract, which is 0 under RMS, and the factor that then gives a mean square of 1.
#[inline(always)]
fn measure(x: &[f32], kind: NormKind, epsilon: f32) -> (f32, f32) {
    let mean = mean(x, kind);
    (mean, (sum(x, |x| (x - mean) * (x - mean)) / x.len() as f32 + epsilon).sqrt().recip())
}

#[inline(always)]
fn mean(x: &[f32], kind: NormKind) -> f32 {
    if kind == NormKind::Layer { sum(x, |x| x) / x.len() as f32 } else { 0.0 }
}

pub fn forward(input: &Tensor, norm: &NormWeights) -> Result<Tensor> {
    let (x, weight, bias) = (read(input)?, read(&norm.weight)?, norm.bias.as_ref().map(read).transpose()?);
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
            for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                *out = (x - mean) * factor * weight;
            }
            if let Some(bias) = bias {
                add_to(out, bias);
            }
        },
    )
}

pub fn backward(d: &Tensor, x: &Tensor, norm: &NormWeights, gradients: [Gradient; 2]) -> Result<()> {
    require!(d.dims() == x.dims());
    let (x, weight) = (read(x)?, read(&norm.weight)?);
    let (x, weight, width) = (&x[..], &weight[..], weight.len());
    let chunk = (4 * GRAIN).next_multiple_of(width);

    // Each chunk gives its own sums for the weight and the bias, and these are added in order.
    let task = |(d, x): (&mut [f32], &[f32])| {
        let (mut d_weight, mut d_bias) = (vec![0.0; width], vec![0.0; width]);
        vectorized(
            here!(),
            #[inline(always)]
            || {
                for (d, x) in d.chunks_exact_mut(width).zip(x.chunks_exact(width)) {
                    let (centre, factor) = measure(x, norm.kind, norm.epsilon);
                    add_to(&mut d_bias, d);
                    for (((d, x), weight), d_weight) in d.iter_mut().zip(x).zip(weight).zip(&mut d_weight) {
                        *d_weight += *d * (x - centre) * factor;
                        *d *= weight;
                    }
                    let shift = mean(d, norm.kind);
                    let along_x = sum_pairs(d, x, |d, x| d * (x - centre)) * factor * factor / width as f32;
                    for (d, x) in d.iter_mut().zip(x) {
                        *d = (*d - shift - (x - centre) * along_x) * factor;
                    }
                }
            },
        );
        [d_weight, d_bias]
    };
    write(d, |d| {
        let sums: Vec<[Vec<f32>; 2]> = d.par_chunks_mut(chunk).zip(x.par_chunks(chunk)).map(task).collect();
        for (index, gradient) in gradients.iter().enumerate() {
            let Some(gradient) = gradient else { continue };
            write(gradient, |gradient| {
                sums.iter().for_each(|sums| add_to(gradient, &sums[index]));
                Ok(())
            })?;
        }
        Ok(())
    })
}
