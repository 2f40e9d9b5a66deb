//! The arguments and results of the kernels.

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::{Segment, require};

/// The float32 tensor that a parameter's gradient is added to, or `None` if the parameter is frozen.
pub type Gradient<'a> = Option<&'a Tensor>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Rms,
    /// LayerNorm, which subtracts the mean first.
    Layer,
}

#[derive(Clone)]
pub struct NormWeights {
    pub kind: NormKind,
    pub epsilon: f32,
    /// `[groups × width]`, as is the bias.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// Added to the weight to give the gain. Gemma uses 1.
    pub offset: f32,
    /// The number of equal parts of the weight. The input that each part covers is normalised separately.
    pub groups: usize,
}

impl NormWeights {
    /// Returns the number of elements that are normalised together, after checking the sizes against the input `x`.
    pub(crate) fn width(&self, x: &Tensor) -> Result<usize> {
        let length = self.weight.dims1()?;
        require!(length.is_multiple_of(self.groups) && x.elem_count().is_multiple_of(length));
        require!(self.bias.as_ref().is_none_or(|bias| bias.dims() == [length]));
        Ok(length / self.groups)
    }
}

/// Where a norm's backward pass adds the gradients of its parameters.
#[derive(Clone, Copy)]
pub struct NormGradients<'a> {
    pub weight: Gradient<'a>,
    pub bias: Gradient<'a>,
}

/// A rotary position embedding (RoPE). It rotates the first `2 × half` elements of each head, pairing element `i` with
/// `i + half`.
#[derive(Clone)]
pub struct Rope {
    /// `[half]`, in radians per position.
    pub frequencies: Tensor,
    /// Scales the rotated elements, as YaRN's attention factor does.
    pub factor: f32,
    pub head_size: usize,
    /// Each token is rotated as if it came this many positions earlier, or at position 0.
    pub delay: usize,
    pub temperature: PositionTemperature,
}

impl Rope {
    pub fn new(frequencies: Tensor, head_size: usize) -> Self {
        Self { frequencies, factor: 1.0, head_size, delay: 0, temperature: PositionTemperature::NONE }
    }
}

/// Llama 4's attention temperature, which scales the rotated elements by `1 + beta × ln(1 + ⌊position / period⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PositionTemperature {
    pub beta: f32,
    pub period: usize,
}

impl PositionTemperature {
    pub const NONE: Self = Self { beta: 0.0, period: 1 };

    pub(crate) fn at(self, position: u32) -> f32 {
        1.0 + self.beta * ((position as usize / self.period) as f32).ln_1p()
    }
}

/// The cosines and sines of a [`Rope`] at the positions of some tokens.
#[derive(Clone)]
pub struct Rotation {
    /// float32 `[tokens, half]`, multiplied by the factor, as is `sin`.
    pub cos: Tensor,
    pub sin: Tensor,
    pub head_size: usize,
}

/// The shape of an attention layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    /// The number of query heads.
    pub query: usize,
    /// The number of KV heads, which divides `query`. In GQA, consecutive query heads share a KV head.
    pub key: usize,
    /// The dimension of one head.
    pub size: usize,
    /// Multiplies the attention scores.
    pub scale: f32,
    /// The sliding window: the largest number of keys that a query attends to, including its own.
    pub window: Option<usize>,
    /// Soft-capping, which replaces each scaled score `s` by `cap × tanh(s / cap)`.
    pub soft_cap: Option<f32>,
}

impl Heads {
    pub fn new(query: usize, key: usize, size: usize) -> Self {
        Self { query, key, size, scale: (size as f32).powf(-0.5), window: None, soft_cap: None }
    }

    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn key_width(self) -> usize {
        self.key * self.size
    }

    /// Returns the widths of the queries, the keys and the values.
    pub fn widths(self) -> [usize; 3] {
        [self.query_width(), self.key_width(), self.key_width()]
    }

    pub(crate) fn queries_per_kv_head(self) -> usize {
        self.query / self.key
    }

    /// Returns the soft cap for kernels that scale a product of a query and a key only after they have capped it.
    pub(crate) fn unscaled_soft_cap(self) -> Option<f32> {
        self.soft_cap.map(|cap| cap / self.scale)
    }

    /// Returns the position of the first key in the window of a query whose own key is the last of `keys`.
    pub(crate) fn window_start(self, keys: usize) -> usize {
        self.window.map_or(0, |window| keys.saturating_sub(window))
    }
}

/// Queries, keys and values, or their gradients.
#[derive(Clone)]
pub struct Qkv {
    /// `[tokens, query heads × size]`
    pub query: Tensor,
    /// `[tokens, KV heads × size]`
    pub key: Tensor,
    /// `[tokens, KV heads × size]`
    pub value: Tensor,
}

impl Qkv {
    /// Checks that the shapes agree, and returns the number of queries.
    pub(crate) fn queries(&self, heads: Heads) -> Result<usize> {
        let (queries, width) = self.query.dims2()?;
        require!(width == heads.query_width() && heads.query.is_multiple_of(heads.key));
        require!(self.key.dim(1)? == heads.key_width() && self.key.dims() == self.value.dims());
        Ok(queries)
    }

    /// Checks that the shapes agree and that `segments` cover the rows in order. Returns the number of tokens.
    pub(crate) fn tokens(&self, heads: Heads, segments: &[Segment]) -> Result<usize> {
        let tokens = self.queries(heads)?;
        let mut end = 0;
        for segment in segments {
            require!(segment.rows.start == end && segment.rows.end > end);
            end = segment.rows.end;
        }
        require!(end == tokens);
        Ok(tokens)
    }
}

/// The result of attention, with what its backward pass needs.
pub struct AttentionOutput {
    /// `[tokens, query heads × size]`
    pub output: Tensor,
    /// The log-sum-exp of each query's scores: float32 `[tokens, query heads]`, which may be a transposed view.
    pub log_sum_exp: Tensor,
}

impl AttentionOutput {
    /// Checks that there is a sink for each head, and returns `[tokens, heads, size]`.
    pub(crate) fn sizes(&self, sinks: &Tensor) -> Result<[usize; 3]> {
        let (tokens, heads) = self.log_sum_exp.dims2()?;
        let (rows, width) = self.output.dims2()?;
        require!(sinks.dims() == [heads] && rows == tokens && width.is_multiple_of(heads));
        Ok([tokens, heads, width / heads])
    }
}

/// A token's log-probability, and statistics of the distribution over the whole vocabulary at its position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenStats {
    pub log_prob: f32,
    pub entropy: f32,
    /// The sum of the squared probabilities.
    pub sum_pi_squared: f32,
    /// The log-sum-exp of `logits / temperature`.
    pub log_sum_exp: f32,
}

impl TokenStats {
    /// Returns the log-probability, the entropy and the sum of squared probabilities.
    pub fn of_policy(self) -> [f32; 3] {
        [self.log_prob, self.entropy, self.sum_pi_squared]
    }

    pub(crate) fn from_fields(fields: &[f32]) -> Self {
        Self { log_prob: fields[0], entropy: fields[1], sum_pi_squared: fields[2], log_sum_exp: fields[3] }
    }
}

/// The input for one row of [`Kernels::token_stats_backward`](crate::Kernels::token_stats_backward).
#[derive(Clone, Copy, Debug)]
pub struct TokenGradient {
    pub target: u32,
    pub stats: TokenStats,
    pub d_log_prob: f32,
    pub d_entropy: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// 0 means greedy decoding.
    pub temperature: f32,
    pub top_k: Option<usize>,
    /// Applied after `top_k`. 1 keeps every token.
    pub top_p: f32,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: None, top_p: 1.0 };

    /// Returns the temperature at which token stats are computed, which is 1 for greedy decoding.
    pub fn stats_temperature(self) -> f32 {
        if self.temperature > 0.0 { self.temperature } else { 1.0 }
    }
}

/// A request to sample one token from one row of logits.
#[derive(Clone, Copy, Debug)]
pub struct SampleRequest {
    pub row: usize,
    /// A random number in `[0, 1)`.
    pub uniform: f64,
    pub sampling: Sampling,
}

/// A request for the `count` most likely tokens of one row of logits.
#[derive(Clone, Copy, Debug)]
pub struct TopRequest {
    pub row: usize,
    pub temperature: f32,
    pub count: usize,
}

/// Tokens with their log-probabilities, the most likely first. Ties go to the lower id.
pub type TopTokens = Vec<(u32, f32)>;

/// The tokens that constrained decoding allows. Token `i` has bit `i % 32` of word `i / 32`, and any token past the
/// last word is not allowed.
pub type TokenMask = Vec<u32>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledToken {
    pub token: u32,
    /// The stats before top-k and top-p, which are those that the trainer computes.
    pub stats: TokenStats,
    /// The log-probability after top-k and top-p, with which the token was actually sampled.
    pub drawn_log_prob: f32,
}

impl SampledToken {
    /// The number of floats in `Sampled` in `sample.cuh`.
    pub(crate) const FIELDS: usize = 6;

    pub(crate) fn fields(self) -> [f32; Self::FIELDS] {
        let TokenStats { log_prob, entropy, sum_pi_squared, log_sum_exp } = self.stats;
        [self.token as f32, self.drawn_log_prob, log_prob, entropy, sum_pi_squared, log_sum_exp]
    }

    pub(crate) fn from_fields(fields: &[f32]) -> Self {
        Self { token: fields[0] as u32, drawn_log_prob: fields[1], stats: TokenStats::from_fields(&fields[2..]) }
    }
}

/// The coefficients of one AdamW step. The moments `m` and `v` are updated first, and then `weight = decay × weight -
/// rate × m / (√(v / v_correction) + epsilon)`.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    /// The factor that clips the gradient.
    pub gradient_scale: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub decay: f64,
    /// The learning rate divided by the first moment's bias correction.
    pub rate: f64,
    /// The second moment's bias correction.
    pub v_correction: f64,
}

impl AdamStep {
    /// Returns the coefficients in the order that the fast kernels take them: `gradient_scale`, `1 - β₁`, `1 - β₂`, `1
    /// / √v_correction`, `epsilon`, `decay` and `rate`.
    pub(crate) fn factors(&self) -> [f32; 7] {
        let Self { gradient_scale, betas, epsilon, decay, rate, v_correction } = *self;
        [gradient_scale, 1.0 - betas[0], 1.0 - betas[1], v_correction.powf(-0.5), epsilon, decay, rate]
            .map(|x| x as f32)
    }
}

/// A divergence between a student's distribution `p` and a teacher's `q`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Divergence {
    /// KL(p ‖ q)
    ReverseKl,
    /// KL(q ‖ p)
    ForwardKl,
    /// The mean of KL(p ‖ m) and KL(q ‖ m), where `m = (p + q) / 2`.
    JensenShannon,
}
