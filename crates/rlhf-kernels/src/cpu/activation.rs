//! The MLP's activation function, with or without a gate, and its gradient.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Precision, with_precision};
use super::memory::{GRAIN, for_rows, from_rows, read, write};
use super::simd::{exp, tanh};
use crate::activation::{Curve, Form};
use crate::{Activation, require};

/// Returns the factor of a [`Form::Sigmoid`] curve that depends on `x`, and its derivative. `SILU_LIKE` says that the
/// curve differs from SiLU only in `a` and `b`. The other coefficients then become constants, which the compiler folds
/// away.
#[inline(always)]
fn sigmoid_factor<const SILU_LIKE: bool>(curve: Curve, x: f32) -> (f32, f32) {
    let Curve { a, b, c, d, limit, .. } =
        if SILU_LIKE { Curve { a: curve.a, b: curve.b, ..Curve::SILU } } else { curve };
    let (x, is_clamped) = if x > limit { (limit, true) } else { (x, false) };
    let linear = if SILU_LIKE { x } else { c * x + d };
    let sigmoid = 1.0 / (1.0 + exp(-x * (a + b * x * x)));
    let derivative = if is_clamped { 0.0 } else { sigmoid * (c + linear * (1.0 - sigmoid) * (a + 3.0 * b * x * x)) };
    (linear * sigmoid, derivative)
}

/// A kernel is compiled for each [`Form`], so that its loop has no branch. This value adds one for SiLU and GELU.
const SILU_LIKE: u8 = u8::MAX;

impl Curve {
    /// Returns the factor that depends on `x`, and its derivative.
    #[inline(always)]
    fn gate_factor<const FORM: u8>(self, x: f32) -> (f32, f32) {
        let Self { a, b, c, .. } = self;
        if FORM == Form::Rectified as u8 {
            if x <= 0.0 { (0.0, 0.0) } else { (x * (a + b * x), a + 2.0 * b * x) }
        } else if FORM == Form::Tanh as u8 {
            let tanh = tanh(a * x);
            (c * tanh, a * c * (1.0 - tanh * tanh))
        } else if FORM == Form::Parabola as u8 {
            let value = 1.0 - a * x * x;
            if value <= 0.0 { (0.0, 0.0) } else { (value, -2.0 * a * x) }
        } else if FORM == Form::Root as u8 {
            let is_floored = x.abs() < a;
            let root = if is_floored { a } else { x.abs() }.sqrt();
            (if x == 0.0 { 0.0 } else { root.copysign(x) }, if is_floored { 0.0 } else { 0.5 / root })
        } else if FORM == SILU_LIKE {
            sigmoid_factor::<true>(self, x)
        } else {
            sigmoid_factor::<false>(self, x)
        }
    }

    /// Returns the factor that depends on `up`, and its derivative.
    #[inline(always)]
    fn up_factor<const FORM: u8>(self, up: f32) -> (f32, f32) {
        match self {
            _ if FORM != Form::Sigmoid as u8 => (up, 1.0),
            Self { limit, shift, .. } if up.abs() > limit => (limit.copysign(up) + shift, 0.0),
            Self { shift, .. } => (up + shift, 1.0),
        }
    }
}

/// Calls the instance of `$kernel` for this element type and activation, with the activation's curve first.
macro_rules! specialized {
    ($kernel:ident, $dtype:expr, $activation:expr, $($argument:expr),*) => {{
        let curve = $activation.curve();
        let is_silu_like = matches!($activation, Activation::Silu | Activation::GeluTanh);
        with_precision!($dtype, |T| match curve.form {
            _ if is_silu_like => $kernel::<T, SILU_LIKE>(curve, $($argument),*),
            Form::Sigmoid => $kernel::<T, { Form::Sigmoid as u8 }>(curve, $($argument),*),
            Form::Rectified => $kernel::<T, { Form::Rectified as u8 }>(curve, $($argument),*),
            Form::Tanh => $kernel::<T, { Form::Tanh as u8 }>(curve, $($argument),*),
            Form::Parabola => $kernel::<T, { Form::Parabola as u8 }>(curve, $($argument),*),
            Form::Root => $kernel::<T, { Form::Root as u8 }>(curve, $($argument),*),
        })
    }};
}

pub fn forward(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    specialized!(forward_typed, input.dtype(), activation, input, up)
}

fn forward_typed<T: Precision, const FORM: u8>(curve: Curve, input: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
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
                    *out = T::round(curve.gate_factor::<FORM>(x.widen()).0);
                }
            }
            Some(up) => {
                for ((out, x), up) in out.iter_mut().zip(&x[row * width..]).zip(&up[row * width..]) {
                    *out = T::round(curve.gate_factor::<FORM>(x.widen()).0 * curve.up_factor::<FORM>(up.widen()).0);
                }
            }
        },
    )
}

/// Replaces `d` with the gradient of `x`, and `up` with its own gradient.
pub fn backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    specialized!(backward_typed, x.dtype(), activation, d, x, up)
}

fn backward_typed<T: Precision, const FORM: u8>(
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
                        *d = T::round(d.widen() * curve.gate_factor::<FORM>(x.widen()).1);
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
                                let (gate_value, gate_slope) = curve.gate_factor::<FORM>(x.widen());
                                let (up_value, up_slope) = curve.up_factor::<FORM>(up.widen());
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
