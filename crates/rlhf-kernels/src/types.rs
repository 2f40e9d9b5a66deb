//! The arguments and results of the kernels.

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::{Segment, require};

/// Where to add a parameter's gradient; `None` if it is frozen.
pub type Gradient<'a> = Option<&'a Tensor>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

#[derive(Clone)]
pub struct NormWeights {
    pub kind: NormKind,
    pub epsilon: f32,
    /// Each `[width]`.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// The gain is the weight plus this.
    pub offset: f32,
}

/// A rotary embedding. It turns the first `2 × half` elements of a head, of which `i` pairs with `i + half`.
#[derive(Clone)]
pub struct Rope {
    /// `[half]`, in radians for each position.
    pub frequencies: Tensor,
    /// Lengthens what it turns.
    pub factor: f32,
    pub head_size: usize,
}

/// A [`Rope`] at some tokens' positions.
#[derive(Clone)]
pub struct Rotation {
    /// Each float32 `[tokens, half]`, times the factor.
    pub cos: Tensor,
    pub sin: Tensor,
    pub head_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU by its tanh approximation.
    GeluTanh,
    Sigmoid,
    /// Times this.
    Linear(f32),
    /// gpt-oss's: a steeper SiLU, times `up + 1`, with both inputs held to this limit.
    Clamped(f32),
}

/// Each activation is `(c x + d) × sigmoid(a x + b x³) × (up + shift)`, where `x` and `|up|` are held to `limit`.
#[derive(Clone, Copy)]
pub(crate) struct Curve {
    pub a: f32,
    pub b: f32,
    pub c: f32,
    pub d: f32,
    pub limit: f32,
    pub shift: f32,
}

impl Curve {
    pub const SILU: Self = Self { a: 1.0, b: 0.0, c: 1.0, d: 0.0, limit: f32::INFINITY, shift: 0.0 };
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
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`. Consecutive query heads share a key head.
    pub key: usize,
    pub size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// How many keys a query sees at most, its own included.
    pub window: Option<usize>,
}

impl Heads {
    pub fn new(query: usize, key: usize, size: usize) -> Self {
        Self { query, key, size, scale: (size as f32).powf(-0.5), window: None }
    }

    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn key_width(self) -> usize {
        self.key * self.size
    }

    /// Of the queries, keys and values.
    pub fn widths(self) -> [usize; 3] {
        [self.query_width(), self.key_width(), self.key_width()]
    }

    pub(crate) fn group(self) -> usize {
        self.query / self.key
    }

    /// The position of the first key that a query sees, when so many keys lead up to it.
    pub(crate) fn first_seen(self, keys: usize) -> usize {
        self.window.map_or(0, |window| keys.saturating_sub(window))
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

impl Qkv {
    /// Checks that the shapes agree, and gives the count of queries.
    pub(crate) fn queries(&self, heads: Heads) -> Result<usize> {
        let (queries, width) = self.query.dims2()?;
        require!(width == heads.query_width() && heads.query.is_multiple_of(heads.key));
        require!(self.key.dim(1)? == heads.key_width() && self.key.dims() == self.value.dims());
        Ok(queries)
    }

    /// The same, and that the segments cover the queries.
    pub(crate) fn tokens(&self, heads: Heads, segments: &[Segment]) -> Result<usize> {
        let tokens = self.queries(heads)?;
        let follows =
            |end: usize, Segment { rows, .. }: &Segment| (rows.start == end && rows.end > end).then_some(rows.end);
        require!(segments.iter().try_fold(0, follows) == Some(tokens));
        Ok(tokens)
    }
}

pub struct Attended {
    /// `[tokens, query heads × size]`
    pub output: Tensor,
    /// float32 `[tokens, query heads]`, perhaps a transposed view: the log of each softmax's denominator.
    pub log_sum_exp: Tensor,
}

impl Attended {
    /// Checks that there is a sink for each head, and gives `[tokens, heads, size]`.
    pub(crate) fn sizes(&self, sinks: &Tensor) -> Result<[usize; 3]> {
        let (tokens, heads) = self.log_sum_exp.dims2()?;
        let (rows, width) = self.output.dims2()?;
        require!(sinks.dims() == [heads] && rows == tokens && width.is_multiple_of(heads));
        Ok([tokens, heads, width / heads])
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

impl TokenStats {
    /// The first three fields.
    pub fn of_policy(self) -> [f32; 3] {
        [self.log_prob, self.entropy, self.sum_pi_squared]
    }

    pub(crate) fn from_fields(fields: &[f32]) -> Self {
        Self { log_prob: fields[0], entropy: fields[1], sum_pi_squared: fields[2], log_sum_exp: fields[3] }
    }
}

/// One row of the backward pass of [`Kernels::token_stats`](crate::Kernels::token_stats).
#[derive(Clone, Copy, Debug)]
pub struct TokenGradient {
    pub target: u32,
    pub stats: TokenStats,
    pub d_log_prob: f32,
    pub d_entropy: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
    pub fn stats_temperature(self) -> f32 {
        if self.temperature > 0.0 { self.temperature } else { 1.0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Draw {
    pub row: usize,
    /// From 0, included, to 1.
    pub uniform: f64,
    pub sampling: Sampling,
}

/// Asks for the `count` likeliest tokens of one row of logits.
#[derive(Clone, Copy, Debug)]
pub struct TopRequest {
    pub row: usize,
    pub temperature: f32,
    pub count: usize,
}

/// Tokens with their log-probabilities: the likeliest first, and of equals the lower id.
pub type TopTokens = Vec<(u32, f32)>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledToken {
    pub token: u32,
    /// Before top-k and top-p, as the trainer sees the token.
    pub stats: TokenStats,
    /// After them: the log of the chance that it had.
    pub drawn_log_prob: f32,
}

impl SampledToken {
    /// As `Sampled` in `sample.cuh`.
    pub(crate) const FIELDS: usize = 6;

    pub(crate) fn fields(self) -> [f32; Self::FIELDS] {
        let TokenStats { log_prob, entropy, sum_pi_squared, log_sum_exp } = self.stats;
        [self.token as f32, self.drawn_log_prob, log_prob, entropy, sum_pi_squared, log_sum_exp]
    }

    pub(crate) fn from_fields(fields: &[f32]) -> Self {
        Self { token: fields[0] as u32, drawn_log_prob: fields[1], stats: TokenStats::from_fields(&fields[2..]) }
    }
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

impl AdamStep {
    /// As the fast kernels take it: the gradient's scale, its shares in `m` and `v`, the factor of `√v`, and then
    /// `epsilon`, `decay` and `rate`.
    pub(crate) fn factors(&self) -> [f32; 7] {
        let Self { gradient_scale, betas, epsilon, decay, rate, v_correction } = *self;
        [gradient_scale, 1.0 - betas[0], 1.0 - betas[1], v_correction.powf(-0.5), epsilon, decay, rate]
            .map(|x| x as f32)
    }
}

/// Between a student's distribution `p` and a teacher's `q`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Divergence {
    /// KL(p ‖ q)
    ReverseKl,
    /// KL(q ‖ p)
    ForwardKl,
    /// The mean of each one's KL to their even mixture.
    JensenShannon,
}
