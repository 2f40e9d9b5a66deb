//! What the losses share: a token's inputs, the sum over tokens, and PPO's clip.

use rlhf_core::{LossBatch, Param, Params, Report, Result};

/// Log-ratios are clamped to this before their exponential, so that no gradient overflows.
const MAX_LOG_RATIO: f64 = 20.0;
/// The bound where verl has none: as far out as float32 has room for the result.
pub const WIDE_LOG_RATIO: f64 = 60.0;

pub const CLIP_LOW: Param = Param::new("clip_ratio_low", "0.2", "how far the policy may move down");
pub const CLIP_HIGH: Param = Param::new("clip_ratio_high", "0.2", "how far the policy may move up");

/// An unmasked token.
#[derive(Clone, Copy)]
pub struct Token {
    /// Into the batch's `[tokens]` arrays.
    pub index: usize,
    /// Into its `[sequences]` arrays.
    pub sequence: usize,
    /// The same however the mini-batch is split: its sequence's key, and its position there.
    pub id: (u64, usize),
    pub advantage: f64,
    pub log_prob: f64,
    pub old_log_prob: f64,
}

impl Token {
    pub fn all(batch: &LossBatch) -> impl Iterator<Item = Self> {
        batch.sequences().enumerate().flat_map(move |(sequence, tokens)| {
            tokens.enumerate().filter(|&(_, index)| batch.mask[index]).map(move |(position, index)| Self {
                index,
                sequence,
                id: (batch.keys[sequence], position),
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

    /// The ratio under the wide bound, and its derivative by `log_prob`.
    pub fn wide_ratio(self) -> (f64, f64) {
        let ratio = self.log_ratio().clamp(-WIDE_LOG_RATIO, WIDE_LOG_RATIO).exp();
        (ratio, if self.log_ratio().abs() > WIDE_LOG_RATIO { 0.0 } else { ratio })
    }

    /// The derivative of [`ratio`](Self::ratio) by `log_prob`.
    pub fn ratio_slope(self) -> f64 {
        if self.log_ratio().abs() > MAX_LOG_RATIO { 0.0 } else { self.ratio() }
    }
}

/// One token's loss, its derivative by `log_prob`, and its value of each metric.
pub struct Term<const METRICS: usize> {
    pub loss: f64,
    pub slope: f64,
    pub metrics: [f64; METRICS],
}

/// The metrics of the losses that clip.
pub const CLIP_METRICS: [&str; 3] = ["actor/ppo_kl", "actor/pg_clipfrac", "actor/pg_clipfrac_lower"];

/// Adds up the tokens' terms under the batch's weights. Metrics are means over the mini-batch's unmasked tokens.
pub fn sum<const METRICS: usize>(
    batch: &LossBatch,
    gradient: &mut [f32],
    report: &mut Report,
    names: [&str; METRICS],
    term: impl Fn(Token) -> Term<METRICS>,
) -> f64 {
    let mut total = 0.0;
    let mut sums = [0.0; METRICS];
    for token in Token::all(batch) {
        let Term { loss, slope, metrics } = term(token);
        let weight = f64::from(batch.weights[token.index]) * f64::from(batch.importance[token.index]);
        total += weight * loss;
        gradient[token.index] = (weight * slope) as f32;
        sums.iter_mut().zip(metrics).for_each(|(sum, value)| *sum += value);
    }
    names.into_iter().zip(sums).for_each(|(name, sum)| report.add(name, sum / batch.total_tokens.max(1) as f64));
    total
}

/// For each sequence, the mean of `value` over its unmasked tokens; 0 if it has none.
pub fn sequence_means(batch: &LossBatch, value: impl Fn(Token) -> f64) -> Vec<f64> {
    let mut sums = vec![(0.0, 0.0_f64); batch.keys.len()];
    for token in Token::all(batch) {
        let (sum, count) = &mut sums[token.sequence];
        (*sum, *count) = (*sum + value(token), *count + 1.0);
    }
    sums.into_iter().map(|(sum, count)| sum / count.max(1.0)).collect()
}

/// `[tokens]`: the weights of `seq-mean-token-mean`, for a loss that is aggregated so whatever the run's mode.
pub fn sequence_mean_weights(batch: &LossBatch) -> Vec<f32> {
    let of_sequence = |tokens: std::ops::Range<usize>| {
        let count = batch.mask[tokens.clone()].iter().filter(|&&trained| trained).count();
        tokens.map(move |token| if batch.mask[token] { ((count * batch.total_sequences) as f32).recip() } else { 0.0 })
    };
    batch.sequences().flat_map(of_sequence).collect()
}

/// Each token with the product of its advantage and its log-probability, both centred over the batch.
pub fn covariances(batch: &LossBatch) -> Vec<(Token, f64)> {
    let count = Token::all(batch).count() as f64;
    let advantage = Token::all(batch).map(|token| token.advantage).sum::<f64>() / count;
    let log_prob = Token::all(batch).map(|token| token.log_prob).sum::<f64>() / count;
    Token::all(batch).map(|token| (token, (token.advantage - advantage) * (token.log_prob - log_prob))).collect()
}

#[derive(Clone, Copy)]
pub struct Clip {
    pub low: f64,
    pub high: f64,
}

impl Clip {
    pub fn new(params: &Params) -> Result<Self> {
        let bound = |name| params.number(name, "0 or more", |value| value >= 0.0);
        Ok(Self { low: bound("clip_ratio_low")?, high: bound("clip_ratio_high")? })
    }

    pub fn ratio(self, ratio: f64) -> f64 {
        ratio.clamp(1.0 - self.low, 1.0 + self.high)
    }

    /// `max(-A r, -A clip(r))`, its slope from the ratio's, and whether the clip raised it.
    pub fn pessimistic(self, advantage: f64, ratio: f64, ratio_slope: f64) -> (f64, f64, bool) {
        let plain = -advantage * ratio;
        let bounded = -advantage * self.ratio(ratio);
        if bounded > plain { (bounded, 0.0, true) } else { (plain, -advantage * ratio_slope, false) }
    }
}
