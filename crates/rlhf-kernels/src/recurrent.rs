//! The arguments of the kernels for recurrent layers: the causal convolution and the gated delta rule.

use candle_core::{DType, Result, Tensor};

use crate::{Gradient, Scan, require};

/// Added under the square root when a query or key is L2-normalised.
pub(crate) const UNIT_EPSILON: f32 = 1e-6;

/// The numbers and sizes of a Gated DeltaNet layer's heads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaHeads {
    /// The number of key heads, and of query heads. It divides `value`, and consecutive value heads share a key head.
    pub key: usize,
    pub value: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl DeltaHeads {
    /// The largest key or value size that the GPU kernels can hold in registers.
    pub const MAX_SIZE: usize = 128;

    pub fn key_width(self) -> usize {
        self.key * self.key_size
    }

    pub fn value_width(self) -> usize {
        self.value * self.value_size
    }

    /// Returns the width of the queries, keys and values together.
    pub fn width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Returns the number of floats in one state, which is `[value heads, key size, value size]`.
    pub fn state_width(self) -> usize {
        self.key_size * self.value_width()
    }

    pub(crate) fn scale(self) -> f32 {
        (self.key_size as f32).powf(-0.5)
    }
}

/// The input of the gated delta rule. For each value head, with `q` and `k` L2-normalised:
///
/// ```text
/// S = exp(-exp(log_rate) × softplus(interval + interval_bias)) × S
/// S = S + sigmoid(strength) × k (v - kᵀ S)ᵀ
/// output = qᵀ S / √key size
/// ```
#[derive(Clone)]
pub struct DeltaInput {
    pub heads: DeltaHeads,
    /// `[tokens, heads.width()]`
    pub qkv: Tensor,
    /// `[tokens, value heads]`: the input of the decay gate, which transformers calls `a`.
    pub interval: Tensor,
    /// `[tokens, value heads]`: the logit of the update's strength β, which transformers calls `b`.
    pub strength: Tensor,
    /// float32 `[value heads]`: transformers' `A_log`.
    pub log_rate: Tensor,
    /// float32 `[value heads]`: transformers' `dt_bias`.
    pub interval_bias: Tensor,
}

/// The gradients of the per-token tensors of a [`DeltaInput`], in the same shapes.
pub struct DeltaGradients {
    pub qkv: Tensor,
    pub interval: Tensor,
    pub strength: Tensor,
}

/// Where the delta rule's backward pass adds the gradients of its parameters.
#[derive(Clone, Copy, Default)]
pub struct DeltaParameterGradients<'a> {
    pub log_rate: Gradient<'a>,
    pub interval_bias: Gradient<'a>,
}

impl DeltaInput {
    /// Checks that the shapes agree, and returns the number of tokens.
    pub(crate) fn tokens(&self) -> Result<usize> {
        let heads = self.heads;
        let (tokens, width) = self.qkv.dims2()?;
        require!(width == heads.width() && heads.value.is_multiple_of(heads.key));
        require!([&self.interval, &self.strength].iter().all(|x| x.dims() == [tokens, heads.value]));
        require!([&self.log_rate, &self.interval_bias].iter().all(|x| x.dims() == [heads.value]));
        Ok(tokens)
    }
}

/// The filter of a causal depthwise convolution.
#[derive(Clone)]
pub struct Filter {
    /// float32 `[channels, 1, taps]`
    pub weight: Tensor,
    /// The distance between the tokens that neighbouring taps read.
    pub dilation: usize,
}

/// The sizes of a convolution.
#[derive(Clone, Copy)]
pub(crate) struct ConvolutionSizes {
    pub tokens: usize,
    pub channels: usize,
    pub taps: usize,
    pub dilation: usize,
    /// The number of inputs in a state, which is how far back the first tap reads.
    pub history: usize,
}

impl Filter {
    /// Checks `x [tokens, channels]` against the filter, and returns their sizes.
    pub(crate) fn sizes(&self, x: &Tensor) -> Result<ConvolutionSizes> {
        let (tokens, channels) = x.dims2()?;
        let taps = self.weight.dims3()?.2;
        let dilation = self.dilation;
        require!(self.weight.dims() == [channels, 1, taps] && self.weight.dtype() == DType::F32);
        require!(taps > 1 && dilation > 0);
        Ok(ConvolutionSizes { tokens, channels, taps, dilation, history: (taps - 1) * dilation })
    }
}

impl Scan {
    /// Checks that the scan covers `tokens` tokens, and that `states` has a row of `width` floats for each of its
    /// states.
    pub(crate) fn check(&self, tokens: usize, states: &Tensor, width: usize) -> Result<()> {
        require!(self.tokens() == tokens && states.dtype() == DType::F32 && states.is_contiguous());
        require!(states.dims2()?.0 >= self.states() && states.dim(1)? == width);
        Ok(())
    }
}
