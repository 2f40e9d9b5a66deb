//! The arguments of the kernels for layers that carry a state from token to token.

use candle_core::{DType, Result, Tensor};

use crate::{Scan, require};

/// Under the root, where a query or key is made a unit vector.
pub(crate) const UNIT_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaHeads {
    /// Of the queries too. It divides `value`, and consecutive value heads share a key head.
    pub key: usize,
    pub value: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl DeltaHeads {
    /// Of either size: what a GPU holds in registers.
    pub const LARGEST: usize = 128;

    pub fn key_width(self) -> usize {
        self.key * self.key_size
    }

    pub fn value_width(self) -> usize {
        self.value * self.value_size
    }

    /// Of the queries, keys and values side by side.
    pub fn width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// A state is `[value heads, key size, value size]`.
    pub fn state_width(self) -> usize {
        self.key_size * self.value_width()
    }

    pub(crate) fn scale(self) -> f32 {
        (self.key_size as f32).powf(-0.5)
    }
}

/// The input of the gated delta rule. For each value head, with `q` and `k` made unit vectors:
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
    /// Each `[tokens, value heads]`.
    pub interval: Tensor,
    pub strength: Tensor,
    /// Each float32 `[value heads]`.
    pub log_rate: Tensor,
    pub interval_bias: Tensor,
}

impl DeltaInput {
    /// Checks that the shapes agree, and gives the count of tokens.
    pub(crate) fn tokens(&self) -> Result<usize> {
        let heads = self.heads;
        let (tokens, width) = self.qkv.dims2()?;
        require!(width == heads.width() && heads.value.is_multiple_of(heads.key));
        require!([&self.interval, &self.strength].iter().all(|x| x.dims() == [tokens, heads.value]));
        require!([&self.log_rate, &self.interval_bias].iter().all(|x| x.dims() == [heads.value]));
        Ok(tokens)
    }
}

/// Checks that `x [tokens, channels]` suits a convolution's `weight [channels, 1, taps]`, and gives those three.
pub(crate) fn convolved_sizes(x: &Tensor, weight: &Tensor) -> Result<[usize; 3]> {
    let (tokens, channels) = x.dims2()?;
    let taps = weight.dims3()?.2;
    require!(weight.dims() == [channels, 1, taps] && taps > 1 && weight.dtype() == DType::F32);
    Ok([tokens, channels, taps])
}

impl Scan {
    /// That it covers so many tokens, and that `states` is its table, with rows of this width.
    pub(crate) fn check(&self, tokens: usize, states: &Tensor, width: usize) -> Result<()> {
        require!(self.tokens() == tokens && states.dtype() == DType::F32 && states.is_contiguous());
        require!(states.dims2()?.0 >= self.states() && states.dim(1)? == width);
        Ok(())
    }
}
