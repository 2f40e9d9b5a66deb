//! Truncated importance weights: old over sampling probability, of each token or of the whole sequence.

use rlhf_settings::Band;
use rlhf_track::Metrics;
use rlhf_track::statistics::{deviation, mean};

use super::{PerToken, bounded, describe_sequences, largest, mean_of, means, share, smallest, sums};

pub struct Weighting {
    pub by_sequence: bool,
    /// A weight is capped at `high`, or with a `low` is 0 outside the two.
    pub band: Band,
    pub normalize: bool,
}

impl Weighting {
    /// The weights, and what they were divided by.
    pub(super) fn weigh(&self, log_ratios: &PerToken, metrics: &mut Metrics) -> (PerToken, f64) {
        let ratios = |(tokens, sum): (&Vec<f64>, f64)| {
            tokens.iter().map(|&token| bounded(if self.by_sequence { sum } else { token }).exp()).collect()
        };
        let raw: PerToken = log_ratios.iter().zip(sums(log_ratios)).map(ratios).collect();
        let truncate = |&ratio: &f64| match self.band {
            // Not `min`, which would turn a NaN into the cap.
            Band { low: None, high } => ratio.clamp(0.0, high),
            Band { low: Some(low), high } => ratio * f64::from((low..=high).contains(&ratio)),
        };
        let mut weights: PerToken = raw.iter().map(|tokens| tokens.iter().map(truncate).collect()).collect();
        self.describe(log_ratios, &raw, &weights, metrics);

        if !self.normalize {
            return (weights, 1.0);
        }
        let of_sequences = || weights.iter().filter_map(|tokens| tokens.first().copied()).collect();
        let mean = mean(&if self.by_sequence { of_sequences() } else { weights.concat() });
        let divisor = if mean > 1e-8 { mean } else { 1.0 };
        weights.iter_mut().flatten().for_each(|weight| *weight /= divisor);
        metrics.set("rollout_is_batch_norm_factor", divisor);
        (weights, divisor)
    }

    fn describe(&self, log_ratios: &PerToken, raw: &PerToken, weights: &PerToken, metrics: &mut Metrics) {
        let (low, high, tokens) = (self.band.low.unwrap_or(self.band.high.recip()), self.band.high, weights.concat());
        // For sequences the extremes are from before truncation, and for tokens from after it.
        let ratios = if self.by_sequence { sums(log_ratios).into_iter().map(f64::exp).collect() } else { raw.concat() };
        let extremes = if self.by_sequence { &ratios } else { &tokens };
        metrics.set("rollout_is_max", largest(extremes).min(bounded(f64::INFINITY).exp()));
        metrics.set("rollout_is_min", smallest(extremes));
        metrics.set("rollout_is_mean", mean(&tokens));
        metrics.set("rollout_is_std", deviation(&tokens));
        let scale = mean(&tokens) + 1e-8;
        let spread = mean_of(&tokens, |weight| (weight / scale).powi(2));
        // Weights that are all 0, or all but, leave no sample at all.
        metrics.set("rollout_is_eff_sample_size", if spread > 0.0 { spread.recip() } else { 0.0 });
        for (name, values) in [("ratio", ratios), ("seq", means(raw))] {
            metrics.set(format!("rollout_is_{name}_fraction_high"), share(&values, |ratio| ratio > high));
            metrics.set(format!("rollout_is_{name}_fraction_low"), share(&values, |ratio| ratio < low));
        }
        describe_sequences("rollout_is", &means(weights), 1.0, metrics);
        if self.band.low.is_some() {
            metrics.set("rollout_is_oob_ratio", share(&raw.concat(), |ratio| !(low..=high).contains(&ratio)));
        }
    }
}
