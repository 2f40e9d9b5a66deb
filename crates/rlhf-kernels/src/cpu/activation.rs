//! The feed-forward's activation, gated or not, and its gradient.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Precision, with_precision};
use super::memory::{GRAIN, for_rows, from_rows, read, write};
use super::simd::exp;
use crate::types::Curve;
use crate::{Activation, require};

impl Curve {
    /// For a `PLAIN` one, the compiler then knows all but `a` and `b`, and leaves the rest out.
    #[inline(always)]
    fn known<const PLAIN: bool>(self) -> Self {
        if PLAIN { Self { a: self.a, b: self.b, ..Self::SILU } } else { self }
    }

    /// The value and the slope of `x`'s factor.
    #[inline(always)]
    fn of_x<const PLAIN: bool>(self, x: f32) -> (f32, f32) {
        let Self { a, b, c, d, limit, .. } = self.known::<PLAIN>();
        let (x, is_held) = if x > limit { (limit, true) } else { (x, false) };
        let line = if PLAIN { x } else { c * x + d };
        let sigmoid = 1.0 / (1.0 + exp(-x * (a + b * x * x)));
        (line * sigmoid, if is_held { 0.0 } else { sigmoid * (c + line * (1.0 - sigmoid) * (a + 3.0 * b * x * x)) })
    }

    /// And of `up`'s.
    #[inline(always)]
    fn of_up<const PLAIN: bool>(self, up: f32) -> (f32, f32) {
        match self {
            _ if PLAIN => (up, 1.0),
            Self { limit, shift, .. } if up.abs() > limit => (limit.copysign(up) + shift, 0.0),
            Self { shift, .. } => (up + shift, 1.0),
        }
    }
}

pub fn forward(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    with_precision!(input.dtype(), |T| match activation {
        Activation::Silu | Activation::GeluTanh => forward_in::<T, true>(activation.curve(), input, up),
        _ => forward_in::<T, false>(activation.curve(), input, up),
    })
}

fn forward_in<T: Precision, const PLAIN: bool>(curve: Curve, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    require!(up.is_none_or(|up| up.dims() == input.dims()));
    let x = read::<T>(input)?;
    let up = up.map(read::<T>).transpose()?;
    let width = input.dim(1)?;
    let x = &x[..];
    let up = up.as_deref();
    from_rows(
        here!(),
        input.shape(),
        width,
        #[inline(always)]
        |row, out| match up {
            None => {
                for (out, x) in out.iter_mut().zip(&x[row * width..]) {
                    *out = T::round(curve.of_x::<PLAIN>(x.widen()).0);
                }
            }
            Some(up) => {
                for ((out, x), up) in out.iter_mut().zip(&x[row * width..]).zip(&up[row * width..]) {
                    *out = T::round(curve.of_x::<PLAIN>(x.widen()).0 * curve.of_up::<PLAIN>(up.widen()).0);
                }
            }
        },
    )
}

pub fn backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    with_precision!(x.dtype(), |T| match activation {
        Activation::Silu | Activation::GeluTanh => backward_in::<T, true>(activation.curve(), d, x, up),
        _ => backward_in::<T, false>(activation.curve(), d, x, up),
    })
}

fn backward_in<T: Precision, const PLAIN: bool>(
    curve: Curve,
    d: &Tensor,
    x: &Tensor,
    up: Option<&Tensor>,
) -> Result<()> {
    require!(d.dims() == x.dims() && up.is_none_or(|up| up.dims() == x.dims()));
    let x = read::<T>(x)?;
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
                        *d = T::round(d.widen() * curve.of_x::<PLAIN>(x.widen()).1);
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
                                let (value, slope) = curve.of_x::<PLAIN>(x.widen());
                                let (gate, up_slope) = curve.of_up::<PLAIN>(up.widen());
                                (*d, *up) =
                                    (T::round(d.widen() * gate * slope), T::round(d.widen() * value * up_slope));
                            }
                        },
                    );
                },
            );
            Ok(())
        }),
    })
}
