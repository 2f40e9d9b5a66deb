//! The feed-forward's activation, gated or not, and its gradient.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Precision, with_precision};
use super::memory::{GRAIN, for_rows, from_rows, read, write};
use super::simd::exp;
use crate::{Activation, require};

/// The activation and its slope, from [`Activation::coefficients`].
#[inline(always)]
fn activation_at(x: f32, (a, b): (f32, f32)) -> (f32, f32) {
    let sigmoid = 1.0 / (1.0 + exp(-x * (a + b * x * x)));
    (x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid) * (a + 3.0 * b * x * x)))
}

pub fn forward(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    with_precision!(input.dtype(), |T| forward_in::<T>(activation, input, up))
}

fn forward_in<T: Precision>(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    require!(up.is_none_or(|up| up.dims() == input.dims()));
    let (x, up, width) = (read::<T>(input)?, up.map(read::<T>).transpose()?, input.dim(1)?);
    let (x, up, coefficients) = (&x[..], up.as_deref(), activation.coefficients());
    from_rows(
        here!(),
        input.shape(),
        width,
        #[inline(always)]
        |row, out| match up {
            None => {
                for (out, x) in out.iter_mut().zip(&x[row * width..]) {
                    *out = T::round(activation_at(x.widen(), coefficients).0);
                }
            }
            Some(up) => {
                for ((out, x), up) in out.iter_mut().zip(&x[row * width..]).zip(&up[row * width..]) {
                    *out = T::round(activation_at(x.widen(), coefficients).0 * up.widen());
                }
            }
        },
    )
}

pub fn backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    with_precision!(x.dtype(), |T| backward_in::<T>(activation, d, x, up))
}

fn backward_in<T: Precision>(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    require!(d.dims() == x.dims() && up.is_none_or(|up| up.dims() == x.dims()));
    let (x, coefficients) = (read::<T>(x)?, activation.coefficients());
    let x = &x[..];
    write::<T>(d, |d| match up {
        None => {
            for_rows(
                here!(),
                d,
                GRAIN,
                #[inline(always)]
                |chunk, d| {
                    for (d, &x) in d.iter_mut().zip(&x[chunk * GRAIN..]) {
                        *d = T::round(d.widen() * activation_at(x.widen(), coefficients).1);
                    }
                },
            );
            Ok(())
        }
        Some(up) => write::<T>(up, |up| {
            (d.par_chunks_mut(GRAIN), up.par_chunks_mut(GRAIN), x.par_chunks(GRAIN)).into_par_iter().for_each(
                |(d, up, x)| {
                    vectorized(
                        here!(),
                        #[inline(always)]
                        || {
                            for ((d, up), &x) in d.iter_mut().zip(up).zip(x) {
                                let (value, slope) = activation_at(x.widen(), coefficients);
                                (*d, *up) = (T::round(d.widen() * up.widen() * slope), T::round(d.widen() * value));
                            }
                        },
                    );
                },
            );
            Ok(())
        }),
    })
}
