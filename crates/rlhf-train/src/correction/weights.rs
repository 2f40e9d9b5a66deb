//! Truncated importance sampling. A weight is the old policy's probability over the sampler's, for each token or for
//! the whole sequence.

use rlhf_data::Episode;
use rlhf_settings::Band;
use rlhf_track::Metrics;
use rlhf_track::statistics::{largest, mean, smallest, std_dev};

use super::{LogProbs, PerToken, clamp_log_ratio, fraction, report_sequence_stats};

#[derive(Clone, Copy)]
pub struct Weighting {
    pub by_sequence: bool,
    /// With only `high`, weights are capped at it. With `low` as well, a weight outside the two becomes 0.
    pub band: Band,
    pub normalize: bool,
}

/// The importance weights of a batch. A response's weights are computed when they are needed.
#[derive(Clone, Copy)]
pub struct ImportanceWeights {
    weighting: Weighting,
    /// The number that the weights are divided by, to normalize them.
    pub divisor: f64,
}

impl ImportanceWeights {
    /// The weights of one response, `[tokens]`. A token that was masked before rejection gets 0.
    pub fn of(self, sequence: &LogProbs) -> Vec<f32> {
        let weights = self.weighting.truncated(self.weighting.ratios(sequence.log_ratios()));
        sequence.scatter(weights.into_iter().map(|weight| (weight / self.divisor) as f32))
    }
}

/// An episode's importance weights, `[tokens]`, where `log_probs` is the numerator. They are all 1 if there are no
/// `weights`, or if the episode's sampler log-probabilities are not known.
pub fn importance_weights(weights: Option<ImportanceWeights>, episode: &Episode, log_probs: &[f32]) -> Vec<f32> {
    match (weights, LogProbs::of(episode, log_probs)) {
        (Some(weights), Some(log_probs)) => weights.of(&log_probs),
        _ => vec![1.0; episode.tokens.len()],
    }
}

impl Weighting {
    pub(super) fn unnormalized(self) -> ImportanceWeights {
        ImportanceWeights { weighting: self, divisor: 1.0 }
    }

    fn ratios(self, log_ratios: Vec<f64>) -> Vec<f64> {
        let sum = log_ratios.iter().sum();
        log_ratios.into_iter().map(|token| clamp_log_ratio(if self.by_sequence { sum } else { token }).exp()).collect()
    }

    fn truncated(self, ratios: Vec<f64>) -> Vec<f64> {
        let truncate = |ratio: f64| match self.band {
            // `clamp` keeps a NaN, whereas `min` would turn it into the cap.
            Band { low: None, high } => ratio.clamp(0.0, high),
            Band { low: Some(low), high } => ratio * f64::from((low..=high).contains(&ratio)),
        };
        ratios.into_iter().map(truncate).collect()
    }

    pub(super) fn weigh(self, log_ratios: &impl PerToken, metrics: &mut Metrics) -> ImportanceWeights {
        let raw = log_ratios.clone().map(|tokens| self.ratios(tokens));
        let weights = raw.clone().map(|tokens| self.truncated(tokens));
        self.report(log_ratios, &raw, &weights, metrics);
        if !self.normalize {
            return self.unnormalized();
        }
        // A sequence-level weight counts once, however many tokens repeat it.
        let counted_tokens = if self.by_sequence { 1 } else { usize::MAX };
        let mean = mean(weights.flat_map(|tokens| tokens.into_iter().take(counted_tokens)));
        let divisor = if mean > 1e-8 { mean } else { 1.0 };
        metrics.set("rollout_is_batch_norm_factor", divisor);
        ImportanceWeights { weighting: self, divisor }
    }

    fn report(self, log_ratios: &impl PerToken, raw: &impl PerToken, weights: &impl PerToken, metrics: &mut Metrics) {
        let low = self.band.low.unwrap_or(self.band.high.recip());
        let high = self.band.high;
        // As in verl, the extremes are taken before truncation for sequence-level weights, and after it for
        // token-level.
        let sequence_ratios = self.by_sequence.then(|| Vec::from_iter(log_ratios.sums().into_iter().map(f64::exp)));
        let (min, max) = match &sequence_ratios {
            Some(ratios) => (smallest(ratios), largest(ratios)),
            None => (smallest(weights.tokens()), largest(weights.tokens())),
        };
        metrics.set("rollout_is_max", max.min(clamp_log_ratio(f64::INFINITY).exp()));
        metrics.set("rollout_is_min", min);
        let mean_weight = mean(weights.tokens());
        metrics.set("rollout_is_mean", mean_weight);
        metrics.set("rollout_is_std", std_dev(weights.tokens()));
        let second_moment = mean(weights.tokens().map(|weight| (weight / (mean_weight + 1e-8)).powi(2)));
        // If the weights are all 0, or nearly so, the effective sample size is 0.
        metrics.set("rollout_is_eff_sample_size", if second_moment > 0.0 { second_moment.recip() } else { 0.0 });
        for (name, values) in [("ratio", sequence_ratios), ("seq", Some(raw.means()))] {
            let fraction_where = |predicate: &dyn Fn(f64) -> bool| match &values {
                Some(values) => fraction(values, predicate),
                None => fraction(raw.tokens(), predicate),
            };
            metrics.set(format!("rollout_is_{name}_fraction_high"), fraction_where(&|ratio| ratio > high));
            metrics.set(format!("rollout_is_{name}_fraction_low"), fraction_where(&|ratio| ratio < low));
        }
        report_sequence_stats("rollout_is", &weights.means(), 1.0, metrics);
        if self.band.low.is_some() {
            metrics.set("rollout_is_oob_ratio", fraction(raw.tokens(), |ratio| !(low..=high).contains(&ratio)));
        }
    }
}
