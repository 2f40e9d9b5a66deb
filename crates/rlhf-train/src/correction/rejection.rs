//! Rejection sampling: masks the tokens or sequences whose old probability is too far from their sampling probability.

use anyhow::{Context, Result, bail, ensure};
use rlhf_settings::Band;
use rlhf_track::Metrics;
use rlhf_track::statistics::{largest, mean, smallest, std_dev};

use super::{PerToken, clamp_log_ratio, fraction, report_sequence_stats};

#[derive(Clone)]
pub struct RejectionRule {
    name: String,
    /// Computes a token's divergence from its log-ratio.
    divergence: fn(f64) -> f64,
    /// Computes a sequence's divergence from those of its tokens. With `None`, each token is judged separately.
    reduce: Option<fn(&[f64]) -> f64>,
    /// Only k1 is signed, so only k1 has a lower bound.
    low: Option<f64>,
    high: f64,
}

impl RejectionRule {
    /// Each entry may also be a comma-separated list, as verl writes them.
    pub fn parse_all(names: &[String], thresholds: &[String]) -> Result<Vec<Self>> {
        let [names, thresholds] = [names, thresholds]
            .map(|list| list.iter().flat_map(|text| text.split(',')).map(str::trim).collect::<Vec<_>>());
        ensure!(
            names.is_empty() || thresholds.len() == 1 || thresholds.len() == names.len(),
            "algorithm.rejection_threshold (rollout_rs_threshold) needs one threshold, or one for each rule"
        );
        names
            .into_iter()
            .zip(thresholds.into_iter().cycle())
            .map(|(name, threshold)| Self::parse(name, threshold))
            .collect()
    }

    fn parse(name: &str, threshold: &str) -> Result<Self> {
        let help = "a rule is token, seq_sum, seq_mean or seq_max, and then _k1, _k2 or _k3; there is no seq_max_k1";
        let (level, estimator) = name.rsplit_once('_').context(help)?;
        let reduce: Option<fn(&[f64]) -> f64> = match level {
            "token" => None,
            "seq_sum" => Some(|tokens| tokens.iter().sum()),
            "seq_mean" => Some(|tokens| mean(tokens)),
            "seq_max" if estimator != "k1" => Some(|tokens| largest(tokens)),
            _ => bail!(help),
        };
        let Band { low, high } = threshold.parse().with_context(|| format!("its threshold is {threshold}"))?;
        let name = name.to_owned();
        let rule = match (estimator, low) {
            // As in verl, k1 bounds the inverse of the importance ratio.
            ("k1", _) => {
                let low = Some(low.unwrap_or(high.recip()).ln());
                Self { name, divergence: |ratio| -ratio, reduce, low, high: high.ln() }
            }
            ("k2", None) => Self { name, divergence: |ratio| 0.5 * ratio * ratio, reduce, low, high },
            ("k3", None) => Self { name, divergence: |ratio| ratio.exp() - 1.0 - ratio, reduce, low, high },
            ("k2" | "k3", Some(_)) => bail!("{name} takes one upper bound, not {threshold}"),
            _ => bail!(help),
        };
        ensure!(rule.low.is_none_or(|low| low <= rule.high), "a lone threshold for {} must be at least 1", rule.name);
        Ok(rule)
    }

    fn accepts(&self, value: f64) -> bool {
        value <= self.high && self.low.is_none_or(|low| value >= low)
    }

    /// The value by which each token is judged: its own divergence, or that of its sequence.
    fn measure(&self, log_ratios: Vec<f64>) -> Vec<f64> {
        let tokens: Vec<f64> = log_ratios.into_iter().map(|ratio| (self.divergence)(clamp_log_ratio(ratio))).collect();
        match self.reduce {
            Some(reduce) => vec![reduce(&tokens); tokens.len()],
            None => tokens,
        }
    }

    /// Reports the rule's metrics. As in verl, they ignore fully masked sequences.
    fn report(&self, measured: impl PerToken, metrics: &mut Metrics) {
        let measured = measured.filter(|tokens| !tokens.is_empty());
        let prefix = format!("rollout_rs_{}", self.name);
        let sequences = measured.means();
        let low = self.low.unwrap_or(0.0);
        let judged = measured
            .clone()
            .zip(&sequences)
            .map(|(tokens, &mean)| if self.reduce.is_some() { vec![mean] } else { tokens });
        let any_rejected = measured.clone().map(|tokens| f64::from(tokens.iter().any(|&value| !self.accepts(value))));
        for (name, value) in [
            ("mean", mean(measured.tokens())),
            ("max", largest(judged.tokens())),
            ("min", smallest(judged.tokens())),
            ("std", std_dev(measured.tokens().map(|value| value.clamp(low, self.high)))),
            ("fraction_high", fraction(judged.tokens(), |value| value > self.high)),
            ("fraction_low", fraction(judged.tokens(), |value| self.low.is_some() && value < low)),
            ("seq_fraction_high", fraction(&sequences, |value| value > self.high)),
            ("masked_fraction", fraction(measured.tokens(), |value| !self.accepts(value))),
            ("seq_masked_fraction", mean(any_rejected)),
        ] {
            metrics.set(format!("{prefix}_{name}"), value);
        }
        if self.low.is_some() {
            metrics.set(format!("{prefix}_seq_fraction_low"), fraction(&sequences, |value| value < low));
        }
        report_sequence_stats(&prefix, &sequences, 0.0, metrics);
    }
}

/// For each unmasked token of each sequence, whether all the rules accept it.
pub(super) fn kept_tokens(
    rules: &[RejectionRule],
    log_ratios: &impl PerToken,
    metrics: &mut Metrics,
) -> Vec<Vec<bool>> {
    let mut kept: Vec<Vec<bool>> = log_ratios.clone().map(|tokens| vec![true; tokens.len()]).collect();
    for rule in rules {
        let measured = log_ratios.clone().map(|tokens| rule.measure(tokens));
        for (is_kept, value) in kept.iter_mut().flatten().zip(measured.tokens()) {
            *is_kept &= rule.accepts(value);
        }
        rule.report(measured, metrics);
    }
    if !rules.is_empty() {
        metrics.set("rollout_rs_masked_fraction", mean(kept.iter().flatten().map(|is_kept| f64::from(!is_kept))));
        metrics
            .set("rollout_rs_seq_masked_fraction", mean(kept.iter().map(|tokens| f64::from(tokens.contains(&false)))));
    }
    kept
}
