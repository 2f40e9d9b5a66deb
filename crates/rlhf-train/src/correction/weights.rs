//! Truncated importance weights: old over sampling probability, of each token or of the whole sequence.

use rlhf_settings::Band;
use rlhf_track::Metrics;
use rlhf_track::statistics::{deviation, largest, mean, smallest};

use super::{LogProbs, PerToken, bounded, describe_sequences, share};

#[derive(Clone, Copy)]
pub struct Weighting {
    pub by_sequence: bool,
    /// A weight is capped at `high`, or with a `low` is 0 outside the two.
    pub band: Band,
    pub normalize: bool,
}

/// Those of a batch, which are worked out for a response when they are needed.
#[derive(Clone, Copy)]
pub struct Weights {
    weighting: Weighting,
    /// What they are divided by, to normalise them.
    pub divisor: f64,
}

impl Weights {
    /// `[tokens]`, and 0 where the token was masked before rejection.
    pub fn of(self, sequence: &LogProbs) -> Vec<f32> {
        let weights = self.weighting.truncated(self.weighting.ratios(sequence.log_ratios()));
        sequence.spread(weights.into_iter().map(|weight| (weight / self.divisor) as f32))
    }
}

impl Weighting {
    pub(super) fn plain(self) -> Weights {
        Weights { weighting: self, divisor: 1.0 }
    }

    fn ratios(self, log_ratios: Vec<f64>) -> Vec<f64> {
        let sum = log_ratios.iter().sum();
        log_ratios.into_iter().map(|token| bounded(if self.by_sequence { sum } else { token }).exp()).collect()
    }

    fn truncated(self, ratios: Vec<f64>) -> Vec<f64> {
        let truncate = |ratio: f64| match self.band {
            // Not `min`, which would turn a NaN into the cap.
            Band { low: None, high } => ratio.clamp(0.0, high),
            Band { low: Some(low), high } => ratio * f64::from((low..=high).contains(&ratio)),
        };
        ratios.into_iter().map(truncate).collect()
    }

    pub(super) fn weigh(self, log_ratios: &impl PerToken, metrics: &mut Metrics) -> Weights {
        let raw = log_ratios.clone().map(|it| self.ratios(it));
        let weights = raw.clone().map(|it| self.truncated(it));
        self.describe(log_ratios, &raw, &weights, metrics);
        if !self.normalize {
            return self.plain();
        }
        let mean = mean(weights.flat_map(|it| it.into_iter().take(if self.by_sequence { 1 } else { usize::MAX })));
        let divisor = if mean > 1e-8 { mean } else { 1.0 };
        metrics.set("rollout_is_batch_norm_factor", divisor);
        Weights { weighting: self, divisor }
    }

    fn describe(self, log_ratios: &impl PerToken, raw: &impl PerToken, weights: &impl PerToken, metrics: &mut Metrics) {
        let low = self.band.low.unwrap_or(self.band.high.recip());
        let high = self.band.high;
        // For sequences the extremes are from before truncation, and for tokens from after it.
        let of_sequences = self.by_sequence.then(|| Vec::from_iter(log_ratios.sums().into_iter().map(f64::exp)));
        let most = of_sequences.as_ref().map_or_else(|| largest(weights.tokens()), largest);
        metrics.set("rollout_is_max", most.min(bounded(f64::INFINITY).exp()));
        metrics.set("rollout_is_min", of_sequences.as_ref().map_or_else(|| smallest(weights.tokens()), smallest));
        let centre = mean(weights.tokens());
        metrics.set("rollout_is_mean", centre);
        metrics.set("rollout_is_std", deviation(weights.tokens()));
        let spread = mean(weights.tokens().map(|weight| (weight / (centre + 1e-8)).powi(2)));
        // Weights that are all 0, or all but, leave no sample at all.
        metrics.set("rollout_is_eff_sample_size", if spread > 0.0 { spread.recip() } else { 0.0 });
        for (name, values) in [("ratio", of_sequences), ("seq", Some(raw.means()))] {
            let share = |holds: &dyn Fn(f64) -> bool| {
                values.as_ref().map_or_else(|| share(raw.tokens(), holds), |it| share(it, holds))
            };
            metrics.set(format!("rollout_is_{name}_fraction_high"), share(&|ratio| ratio > high));
            metrics.set(format!("rollout_is_{name}_fraction_low"), share(&|ratio| ratio < low));
        }
        describe_sequences("rollout_is", &weights.means(), 1.0, metrics);
        if self.band.low.is_some() {
            metrics.set("rollout_is_oob_ratio", share(raw.tokens(), |ratio| !(low..=high).contains(&ratio)));
        }
    }
}
