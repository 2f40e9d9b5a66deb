//! The MLP's activation function, with or without a gate, and its gradient.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Precision, with_precision};
use super::memory::{GRAIN, for_rows, from_rows, read, write};
use super::simd::exp;
use crate::types::Curve;
use crate::{Activation, require};

impl Curve {
    /// `SILU_LIKE` says that the curve differs from SiLU only in `a` and `b`. The other coefficients then become
    /// constants, which the compiler folds away.
    #[inline(always)]
    fn specialized<const SILU_LIKE: bool>(self) -> Self {
        if SILU_LIKE { Self { a: self.a, b: self.b, ..Self::SILU } } else { self }
    }

    /// Returns the factor that depends on `x`, and its derivative.
    #[inline(always)]
    fn gate_factor<const SILU_LIKE: bool>(self, x: f32) -> (f32, f32) {
        let Self { a, b, c, d, limit, .. } = self.specialized::<SILU_LIKE>();
        let (x, is_clamped) = if x > limit { (limit, true) } else { (x, false) };
        let linear = if SILU_LIKE { x } else { c * x + d };
        let sigmoid = 1.0 / (1.0 + exp(-x * (a + b * x * x)));
        let derivative =
            if is_clamped { 0.0 } else { sigmoid * (c + linear * (1.0 - sigmoid) * (a + 3.0 * b * x * x)) };
        (linear * sigmoid, derivative)
    }

    /// Returns the factor that depends on `up`, and its derivative.
    #[inline(always)]
    fn up_factor<const SILU_LIKE: bool>(self, up: f32) -> (f32, f32) {
        match self {
            _ if SILU_LIKE => (up, 1.0),
            Self { limit, shift, .. } if up.abs() > limit => (limit.copysign(up) + shift, 0.0),
            Self { shift, .. } => (up + shift, 1.0),
        }
    }
}

pub fn forward(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    with_precision!(input.dtype(), |T| match activation {
        Activation::Silu | Activation::GeluTanh => forward_typed::<T, true>(activation.curve(), input, up),
        _ => forward_typed::<T, false>(activation.curve(), input, up),
    })
}

fn forward_typed<T: Precision, const SILU_LIKE: bool>(
    curve: Curve,
    input: &Tensor,
    up: Option<&Tensor>,
) -> Result<Tensor> {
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
                    *out = T::round(curve.gate_factor::<SILU_LIKE>(x.widen()).0);
                }
            }
            Some(up) => {
                for ((out, x), up) in out.iter_mut().zip(&x[row * width..]).zip(&up[row * width..]) {
                    *out = T::round(
                        curve.gate_factor::<SILU_LIKE>(x.widen()).0 * curve.up_factor::<SILU_LIKE>(up.widen()).0,
                    );
                }
            }
        },
    )
}

/// Replaces `d` with the gradient of `x`, and `up` with its own gradient.
pub fn backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    with_precision!(x.dtype(), |T| match activation {
        Activation::Silu | Activation::GeluTanh => backward_typed::<T, true>(activation.curve(), d, x, up),
        _ => backward_typed::<T, false>(activation.curve(), d, x, up),
    })
}

fn backward_typed<T: Precision, const SILU_LIKE: bool>(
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
                        *d = T::round(d.widen() * curve.gate_factor::<SILU_LIKE>(x.widen()).1);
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
                                let (gate_value, gate_slope) = curve.gate_factor::<SILU_LIKE>(x.widen());
                                let (up_value, up_slope) = curve.up_factor::<SILU_LIKE>(up.widen());
                                let d_output = d.widen();
                                *d = T::round(d_output * up_value * gate_slope);
                                *up = T::round(d_output * gate_value * up_slope);
                            }
                        },
                    );
                },
            );
            Ok(())
        }),
    })
}
