//! The parts that the policy losses share: a token's inputs, aggregation over tokens, and PPO's clipping.

use rlhf_core::{LossBatch, Param, Params, Report, Result};

/// Log-ratios are clamped to this magnitude before they are exponentiated, so that no gradient overflows.
const MAX_LOG_RATIO: f64 = 20.0;
/// The clamp for losses in which verl has none. It is about as large as float32 allows for the result.
pub const WIDE_LOG_RATIO: f64 = 60.0;

pub const CLIP_LOW: Param = Param::new("clip_ratio_low", "0.2", "the clip range for a decrease in probability");
pub const CLIP_HIGH: Param = Param::new("clip_ratio_high", "0.2", "the clip range for an increase in probability");

/// An unmasked token.
#[derive(Clone, Copy)]
pub struct Token {
    /// The token's index into the batch's `[tokens]` arrays.
    pub index: usize,
    /// Its sequence's index into the batch's `[sequences]` arrays.
    pub sequence: usize,
    pub id: TokenId,
    pub advantage: f64,
    pub log_prob: f64,
    pub old_log_prob: f64,
}

/// Identifies a token however the mini-batch is split into micro-batches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TokenId {
    pub sequence_key: u64,
    pub position: usize,
}

impl Token {
    /// Returns the batch's unmasked tokens, in order.
    pub fn all(batch: &LossBatch) -> impl Iterator<Item = Self> {
        batch.sequences().enumerate().flat_map(move |(sequence, tokens)| {
            tokens.enumerate().filter(|&(_, index)| batch.mask[index]).map(move |(position, index)| Self {
                index,
                sequence,
                id: TokenId { sequence_key: batch.keys[sequence], position },
                advantage: batch.advantages[index].into(),
                log_prob: batch.log_probs[index].into(),
                old_log_prob: batch.old_log_probs[index].into(),
            })
        })
    }

    pub fn log_ratio(self) -> f64 {
        self.log_prob - self.old_log_prob
    }

    pub fn clamped_log_ratio(self) -> f64 {
        self.log_ratio().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    }

    pub fn ratio(self) -> f64 {
        self.clamped_log_ratio().exp()
    }

    /// Returns the ratio under the [`WIDE_LOG_RATIO`] clamp, and its derivative with respect to `log_prob`.
    pub fn wide_ratio(self) -> (f64, f64) {
        let ratio = self.log_ratio().clamp(-WIDE_LOG_RATIO, WIDE_LOG_RATIO).exp();
        (ratio, if self.log_ratio().abs() > WIDE_LOG_RATIO { 0.0 } else { ratio })
    }

    /// Returns the derivative of [`ratio`](Self::ratio) with respect to `log_prob`.
    pub fn ratio_derivative(self) -> f64 {
        if self.log_ratio().abs() > MAX_LOG_RATIO { 0.0 } else { self.ratio() }
    }
}

/// One token's loss, its derivative with respect to `log_prob`, and its value of each metric.
pub struct TokenLoss<const METRICS: usize> {
    pub loss: f64,
    pub derivative: f64,
    pub metrics: [f64; METRICS],
}

/// The metrics that the clipping losses report, under verl's names.
pub const CLIP_METRICS: [&str; 3] = ["actor/ppo_kl", "actor/pg_clipfrac", "actor/pg_clipfrac_lower"];

/// Returns the sum of the tokens' losses, weighted by the batch's aggregation and importance weights, and fills
/// `gradient` to match. Each metric is divided by the number of unmasked tokens in the whole mini-batch, so that the
/// micro-batches' reports add up to a mean.
pub fn aggregate<const METRICS: usize>(
    batch: &LossBatch,
    gradient: &mut [f32],
    report: &mut Report,
    names: [&str; METRICS],
    token_loss: impl Fn(Token) -> TokenLoss<METRICS>,
) -> f64 {
    let mut total = 0.0;
    let mut sums = [0.0; METRICS];
    for token in Token::all(batch) {
        let TokenLoss { loss, derivative, metrics } = token_loss(token);
        let weight = f64::from(batch.weights[token.index]) * f64::from(batch.importance[token.index]);
        total += weight * loss;
        gradient[token.index] = (weight * derivative) as f32;
        for (sum, value) in sums.iter_mut().zip(metrics) {
            *sum += value;
        }
    }
    for (name, sum) in names.into_iter().zip(sums) {
        report.add(name, sum / batch.total_tokens.max(1) as f64);
    }
    total
}

/// Returns `[sequences]`: the mean of `value` over each sequence's unmasked tokens, or 0 if it has none.
pub fn sequence_means(batch: &LossBatch, value: impl Fn(Token) -> f64) -> Vec<f64> {
    let mut sums = vec![(0.0, 0.0_f64); batch.keys.len()];
    for token in Token::all(batch) {
        let (sum, count) = &mut sums[token.sequence];
        *sum += value(token);
        *count += 1.0;
    }
    sums.into_iter().map(|(sum, count)| sum / count.max(1.0)).collect()
}

/// Returns `[tokens]`: the aggregation weights of `seq-mean-token-mean`, for a loss that always uses that mode.
pub fn sequence_mean_weights(batch: &LossBatch) -> Vec<f32> {
    let sequence_weights = |tokens: std::ops::Range<usize>| {
        let count = batch.mask[tokens.clone()].iter().filter(|&&trained| trained).count();
        tokens.map(move |token| if batch.mask[token] { ((count * batch.total_sequences) as f32).recip() } else { 0.0 })
    };
    batch.sequences().flat_map(sequence_weights).collect()
}

/// Returns each unmasked token with its covariance term: the product of its advantage and its log-probability, after
/// the batch's mean has been subtracted from each.
pub fn covariances(batch: &LossBatch) -> Vec<(Token, f64)> {
    let count = Token::all(batch).count() as f64;
    let mean_advantage = Token::all(batch).map(|token| token.advantage).sum::<f64>() / count;
    let mean_log_prob = Token::all(batch).map(|token| token.log_prob).sum::<f64>() / count;
    let covariance = |token: Token| (token.advantage - mean_advantage) * (token.log_prob - mean_log_prob);
    Token::all(batch).map(|token| (token, covariance(token))).collect()
}

/// PPO's clip range, `[1 - low, 1 + high]`.
#[derive(Clone, Copy)]
pub struct Clip {
    pub low: f64,
    pub high: f64,
}

/// PPO's clipped loss for one token.
pub struct ClippedLoss {
    pub loss: f64,
    /// The derivative of the loss with respect to `log_prob`.
    pub derivative: f64,
    /// Whether the clipped term was the larger one, which makes the derivative 0.
    pub clipped: bool,
}

impl Clip {
    pub fn new(params: &Params) -> Result<Self> {
        let bound = |name| params.number(name, "0 or more", |value| value >= 0.0);
        Ok(Self { low: bound("clip_ratio_low")?, high: bound("clip_ratio_high")? })
    }

    pub fn ratio(self, ratio: f64) -> f64 {
        ratio.clamp(1.0 - self.low, 1.0 + self.high)
    }

    /// Computes `max(-A r, -A clip(r))`. `ratio_derivative` is the derivative of `ratio` with respect to `log_prob`.
    pub fn ppo_loss(self, advantage: f64, ratio: f64, ratio_derivative: f64) -> ClippedLoss {
        let unclipped_loss = -advantage * ratio;
        let clipped_loss = -advantage * self.ratio(ratio);
        if clipped_loss > unclipped_loss {
            ClippedLoss { loss: clipped_loss, derivative: 0.0, clipped: true }
        } else {
            ClippedLoss { loss: unclipped_loss, derivative: -advantage * ratio_derivative, clipped: false }
        }
    }
}
