//! The arguments and results of the kernels.

use std::ops::Range;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

/// Where to add a parameter's gradient; `None` if it is frozen.
pub type Gradient<'a> = Option<&'a Tensor>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

pub struct Norm<'a> {
    pub kind: NormKind,
    pub epsilon: f32,
    /// `[width]`
    pub weight: &'a Tensor,
    /// `[width]`
    pub bias: Option<&'a Tensor>,
}

/// The angles of a rotary embedding, each `[tokens, head size / 2]`. Element `i` of a head pairs with `i + size / 2`.
pub struct Rotation {
    pub cos: Tensor,
    pub sin: Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU by its tanh approximation.
    GeluTanh,
}

impl Activation {
    /// Both are `x × sigmoid(a x + b x³)`; this gives `(a, b)`.
    pub(crate) fn coefficients(self) -> (f32, f32) {
        let twice_root = (8.0 / std::f32::consts::PI).sqrt();
        match self {
            Self::Silu => (1.0, 0.0),
            Self::GeluTanh => (twice_root, twice_root * 0.044715),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`. Consecutive query heads share a key head.
    pub key: usize,
    pub size: usize,
}

impl Heads {
    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn key_width(self) -> usize {
        self.key * self.size
    }

    pub(crate) fn group(self) -> usize {
        self.query / self.key
    }

    pub(crate) fn scale(self) -> f32 {
        (self.size as f32).powf(-0.5)
    }
}

#[derive(Clone)]
pub struct Qkv {
    /// `[tokens, query heads × size]`
    pub query: Tensor,
    /// `[tokens, key heads × size]`
    pub key: Tensor,
    /// `[tokens, key heads × size]`
    pub value: Tensor,
}

pub struct Attended {
    /// `[tokens, query heads × size]`
    pub output: Tensor,
    /// `[tokens, query heads]`: the log of each softmax's denominator.
    pub log_sum_exp: Tensor,
}

/// Consecutive tokens of one sequence. Each attends to all of `context`, and to `rows` up to itself.
///
/// Segments form a tree of shared prefixes and are laid out depth first, so the rows that attend to any one row are
/// consecutive.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub rows: Range<usize>,
    /// The rows of earlier segments that hold this sequence's start.
    pub context: Vec<Range<usize>>,
}

/// Where each decoding sequence's keys and values lie in the cache.
pub struct Pages<'a> {
    /// Slots in a page.
    pub size: usize,
    /// For each sequence, its pages in order and its count of tokens.
    pub sequences: Vec<(&'a [u32], usize)>,
}

impl Pages<'_> {
    pub(crate) fn slots(&self, sequence: usize) -> impl Iterator<Item = Range<usize>> {
        let (pages, tokens) = self.sequences[sequence];
        pages.iter().zip((0..tokens).step_by(self.size)).map(move |(&page, before)| {
            let start = page as usize * self.size;
            start..start + self.size.min(tokens - before)
        })
    }
}

/// A token, and the distribution over the whole vocabulary that predicted it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenStats {
    pub log_prob: f32,
    pub entropy: f32,
    pub sum_pi_squared: f32,
    /// Of the logits over the temperature.
    pub log_sum_exp: f32,
}

/// One row of the backward pass of [`Kernels::token_stats`](crate::Kernels::token_stats).
#[derive(Clone, Copy, Debug)]
pub struct TokenGradient {
    pub target: u32,
    pub stats: TokenStats,
    pub d_log_prob: f32,
    pub d_entropy: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    pub top_k: Option<usize>,
    /// Applied after `top_k`; 1 keeps all.
    pub top_p: f32,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: None, top_p: 1.0 };

    /// The temperature at which tokens are described: 1 when greedy.
    pub(crate) fn stats_temperature(self) -> f32 {
        if self.temperature > 0.0 { self.temperature } else { 1.0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Draw {
    pub row: usize,
    /// From 0, included, to 1.
    pub uniform: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    pub token: u32,
    /// Before top-k and top-p, as the trainer sees the token.
    pub stats: TokenStats,
    /// After them: the log of the chance that it had.
    pub drawn_log_prob: f32,
}

/// `weight = decay × weight - rate × m / (√(v / v_correction) + epsilon)`, after `m` and `v` take in the gradient.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    /// Multiplies the gradient, to clip it.
    pub gradient_scale: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub decay: f64,
    /// The learning rate over the first moment's bias correction.
    pub rate: f64,
    pub v_correction: f64,
}
