//! The optimizer's kernels, on float32 weights, gradients and moments.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::memory::{GRAIN, read, write};
use super::simd::sum;
use crate::{AdamStep, require};

/// Returns `Σ x²`, for the gradient norm. Fixed chunks make the result independent of the number of threads.
pub fn sum_squares(x: &Tensor) -> Result<f64> {
    let x = read::<f32>(x)?;
    let chunks: Vec<f32> = x
        .par_chunks(GRAIN)
        .map(|x| {
            vectorized(
                here!(),
                #[inline(always)]
                || sum(x, |x| x * x),
            )
        })
        .collect();
    Ok(chunks.into_iter().map(f64::from).sum())
}

/// Applies one AdamW step in place, to `weight` and to its first and second moments.
pub fn adamw(weight: &Tensor, gradient: &Tensor, [m, v]: &[Tensor; 2], step: &AdamStep) -> Result<()> {
    require!([gradient, m, v].iter().all(|other| other.dims() == weight.dims()));
    let gradient = read(gradient)?;
    let [scale, one_minus_beta1, one_minus_beta2, v_scale, epsilon, decay, rate] = step.factors();
    let update = |(weight, m, v, gradient): (&mut [f32], &mut [f32], &mut [f32], &[f32])| {
        vectorized(
            here!(),
            #[inline(always)]
            move || {
                for (((weight, m), v), gradient) in weight.iter_mut().zip(m).zip(v).zip(gradient) {
                    let gradient = gradient * scale;
                    *m += one_minus_beta1 * (gradient - *m);
                    *v += one_minus_beta2 * (gradient * gradient - *v);
                    *weight = *weight * decay - rate * *m / (v.sqrt() * v_scale + epsilon);
                }
            },
        );
    };
    write(weight, |weight| {
        write(m, |m| {
            write(v, |v| {
                let [weight, m, v] = [weight, m, v].map(|values| values.par_chunks_mut(GRAIN));
                (weight, m, v, gradient.par_chunks(GRAIN)).into_par_iter().for_each(update);
                Ok(())
            })
        })
    })
}
