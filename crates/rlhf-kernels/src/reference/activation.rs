//! The reference for the activation functions.

use candle_core::{Result, Tensor};

use super::{assign, sigmoid, to_f32};
use crate::Activation;
use crate::activation::{Curve, ROOT_FLOOR};

/// Returns the factor that depends on the float32 `x`.
fn value(activation: Activation, x: &Tensor) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::GeluTanh => x.gelu(),
        Activation::Sigmoid => sigmoid(x),
        Activation::Linear(factor) => x * f64::from(factor),
        Activation::Clamped(limit) => (x.minimum(limit)? * 1.702)?.silu()? / 1.702,
        Activation::Relu => x.relu(),
        Activation::ReluSquared => x.relu()?.sqr(),
        Activation::SoftCap(cap) => (x / f64::from(cap))?.tanh()? * f64::from(cap),
        Activation::SoftCapSlope(cap) => (1.0 - (x / f64::from(cap))?.sqr()?)?.relu(),
        Activation::SignedRoot => x.abs()?.maximum(ROOT_FLOOR)?.sqrt()? * x.sign()?,
    }
}

/// Returns the derivative of [`value`].
fn slope(activation: Activation, x: &Tensor) -> Result<Tensor> {
    match activation {
        Activation::Relu => to_f32(&x.gt(0.0)?),
        Activation::ReluSquared => x.relu()? * 2.0,
        Activation::SoftCap(cap) => 1.0 - (x / f64::from(cap))?.tanh()?.sqr()?,
        Activation::SoftCapSlope(cap) => (x * f64::from(-2.0 / (cap * cap)))? * to_f32(&x.abs()?.lt(cap)?)?,
        Activation::SignedRoot => to_f32(&x.abs()?.ge(ROOT_FLOOR)?)? / (x.abs()?.maximum(ROOT_FLOOR)?.sqrt()? * 2.0)?,
        _ => {
            let Curve { a, b, c, d, limit, .. } = activation.curve();
            let unclamped = to_f32(&x.le(limit)?)?;
            let x = &x.minimum(limit)?;
            let sigmoid = sigmoid(&(x * x.sqr()?.affine(b.into(), a.into())?)?)?;
            let line = x.affine(c.into(), d.into())?;
            let d_inner = x.sqr()?.affine(3.0 * f64::from(b), a.into())?;
            (&sigmoid * (((&line * (1.0 - &sigmoid)?)? * d_inner)? + f64::from(c))?)? * unclamped
        }
    }
}

/// Returns the factor that depends on `up`.
fn up_value(activation: Activation, up: &Tensor) -> Result<Tensor> {
    match activation {
        Activation::Clamped(limit) => to_f32(up)?.clamp(-limit, limit)? + 1.0,
        _ => to_f32(up),
    }
}

pub fn forward(activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    let mut output = value(activation, &to_f32(x)?)?;
    if let Some(up) = up {
        output = (output * up_value(activation, up)?)?;
    }
    output.to_dtype(x.dtype())
}

pub fn backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    let x = to_f32(x)?;
    let mut d_x = (to_f32(d)? * slope(activation, &x)?)?;
    if let Some(up) = up {
        d_x = (d_x * up_value(activation, up)?)?;
        let unclamped = to_f32(&to_f32(up)?.abs()?.le(activation.curve().limit)?)?;
        assign(up, &((to_f32(d)? * value(activation, &x)?)? * unclamped)?)?;
    }
    assign(d, &d_x)
}
