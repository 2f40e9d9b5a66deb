//! The activation functions, and the coefficients that the fast kernels compute them from.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// The tanh approximation of GELU.
    GeluTanh,
    Sigmoid,
    /// Multiplication by a constant.
    Linear(f32),
    /// gpt-oss's SwiGLU: a steeper SiLU multiplied by `up + 1`, with both inputs clamped to this limit.
    Clamped(f32),
    Relu,
    ReluSquared,
    /// `cap × tanh(x / cap)`
    SoftCap(f32),
    /// The derivative of `SoftCap` as a function of its result `y`: `1 - (y / cap)²`, and 0 beyond the cap.
    SoftCapSlope(f32),
    /// `sign(x) × √|x|`, with `|x|` raised to at least [`ROOT_FLOOR`].
    SignedRoot,
}

impl Activation {
    /// With the identity as its activation, a gated kernel computes an elementwise product.
    pub const PRODUCT: Self = Self::Linear(1.0);
}

/// Keeps the slope of [`Activation::SignedRoot`] finite.
pub(crate) const ROOT_FLOOR: f32 = 1e-6;

/// The factor of an activation that depends on `x`. The values must match `Form` in `elementwise.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// `(c x + d) × sigmoid(a x + b x³)`, with `x` clamped to `limit`.
    Sigmoid = 0,
    /// `a x + b x²` if `x` is positive, and otherwise 0.
    Rectified = 1,
    /// `c × tanh(a x)`
    Tanh = 2,
    /// `1 - a x²` if that is positive, and otherwise 0.
    Parabola = 3,
    /// `sign(x) × √max(|x|, a)`
    Root = 4,
}

/// The coefficients that express every activation as `form(x) × (up + shift)`, with `|up|` clamped to `limit`. So one
/// kernel serves them all.
#[derive(Clone, Copy)]
pub(crate) struct Curve {
    pub form: Form,
    pub a: f32,
    pub b: f32,
    pub c: f32,
    pub d: f32,
    pub limit: f32,
    pub shift: f32,
}

impl Curve {
    pub const SILU: Self =
        Self { form: Form::Sigmoid, a: 1.0, b: 0.0, c: 1.0, d: 0.0, limit: f32::INFINITY, shift: 0.0 };
}

impl Activation {
    pub(crate) fn curve(self) -> Curve {
        let twice_root = (8.0 / std::f32::consts::PI).sqrt();
        match self {
            Self::Silu => Curve::SILU,
            Self::GeluTanh => Curve { a: twice_root, b: twice_root * 0.044715, ..Curve::SILU },
            Self::Sigmoid => Curve { c: 0.0, d: 1.0, ..Curve::SILU },
            Self::Linear(factor) => Curve { a: 0.0, c: 2.0 * factor, ..Curve::SILU },
            Self::Clamped(limit) => Curve { a: 1.702, limit, shift: 1.0, ..Curve::SILU },
            Self::Relu => Curve { form: Form::Rectified, ..Curve::SILU },
            Self::ReluSquared => Curve { form: Form::Rectified, a: 0.0, b: 1.0, ..Curve::SILU },
            Self::SoftCap(cap) => Curve { form: Form::Tanh, a: cap.recip(), c: cap, ..Curve::SILU },
            Self::SoftCapSlope(cap) => Curve { form: Form::Parabola, a: cap.powi(-2), ..Curve::SILU },
            Self::SignedRoot => Curve { form: Form::Root, a: ROOT_FLOOR, ..Curve::SILU },
        }
    }
}
