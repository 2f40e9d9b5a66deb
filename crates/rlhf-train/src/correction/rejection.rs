//! Rejection: masks out the tokens or sequences whose old probability is too far from their sampling probability.

use anyhow::{Context, Result, bail, ensure};
use rlhf_settings::Band;
use rlhf_track::Metrics;
use rlhf_track::statistics::{deviation, largest, mean, smallest};

use super::{PerToken, bounded, describe_sequences, share};

#[derive(Clone)]
pub struct Rule {
    name: String,
    /// A token's divergence, from its log-ratio.
    divergence: fn(f64) -> f64,
    /// A sequence's, from its tokens'; `None` judges each token.
    reduce: Option<fn(&[f64]) -> f64>,
    /// Only k1 has a sign, and so a lower bound.
    low: Option<f64>,
    high: f64,
}

impl Rule {
    /// verl writes each list as one text with commas.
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
        let known = "a rule is token, seq_sum, seq_mean or seq_max, and then _k1, _k2 or _k3; there is no seq_max_k1";
        let (level, estimator) = name.rsplit_once('_').context(known)?;
        let reduce: Option<fn(&[f64]) -> f64> = match level {
            "token" => None,
            "seq_sum" => Some(|tokens| tokens.iter().sum()),
            "seq_mean" => Some(|tokens| mean(tokens)),
            "seq_max" if estimator != "k1" => Some(|tokens| largest(tokens)),
            _ => bail!(known),
        };
        let Band { low, high } = threshold.parse().with_context(|| format!("its threshold is {threshold}"))?;
        let (divergence, low, high): (fn(f64) -> f64, _, _) = match (estimator, low) {
            // As in verl, this bounds the inverse of the ratio that the weights are made of.
            ("k1", _) => (|ratio| -ratio, Some(low.unwrap_or(high.recip()).ln()), high.ln()),
            ("k2", None) => (|ratio| 0.5 * ratio * ratio, None, high),
            ("k3", None) => (|ratio| ratio.exp() - 1.0 - ratio, None, high),
            ("k2" | "k3", Some(_)) => bail!("{name} takes one upper bound, not {threshold}"),
            _ => bail!(known),
        };
        ensure!(low.is_none_or(|low| low <= high), "a lone threshold for {name} must be at least 1");
        Ok(Self { name: name.into(), divergence, reduce, low, high })
    }

    fn accepts(&self, value: f64) -> bool {
        value <= self.high && self.low.is_none_or(|low| value >= low)
    }

    /// What each token is judged by: its own divergence, or its sequence's.
    fn measure(&self, log_ratios: Vec<f64>) -> Vec<f64> {
        let tokens: Vec<f64> = log_ratios.into_iter().map(|ratio| (self.divergence)(bounded(ratio))).collect();
        self.reduce.map(|reduce| vec![reduce(&tokens); tokens.len()]).unwrap_or(tokens)
    }

    /// Here verl leaves wholly masked sequences out.
    fn describe(&self, measured: impl PerToken, metrics: &mut Metrics) {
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
            ("std", deviation(measured.tokens().map(|value| value.clamp(low, self.high)))),
            ("fraction_high", share(judged.tokens(), |value| value > self.high)),
            ("fraction_low", share(judged.tokens(), |value| self.low.is_some() && value < low)),
            ("seq_fraction_high", share(&sequences, |value| value > self.high)),
            ("masked_fraction", share(measured.tokens(), |value| !self.accepts(value))),
            ("seq_masked_fraction", mean(any_rejected)),
        ] {
            metrics.set(format!("{prefix}_{name}"), value);
        }
        if self.low.is_some() {
            metrics.set(format!("{prefix}_seq_fraction_low"), share(&sequences, |value| value < low));
        }
        describe_sequences(&prefix, &sequences, 0.0, metrics);
    }
}

/// Whether every rule accepts each unmasked token.
pub(super) fn keep(rules: &[Rule], log_ratios: &impl PerToken, metrics: &mut Metrics) -> Vec<Vec<bool>> {
    let mut kept: Vec<Vec<bool>> = log_ratios.clone().map(|tokens| vec![true; tokens.len()]).collect();
    for rule in rules {
        let measured = log_ratios.clone().map(|it| rule.measure(it));
        kept.iter_mut().flatten().zip(measured.tokens()).for_each(|(is_kept, value)| *is_kept &= rule.accepts(value));
        rule.describe(measured, metrics);
    }
    if !rules.is_empty() {
        metrics.set("rollout_rs_masked_fraction", mean(kept.iter().flatten().map(|is_kept| f64::from(!is_kept))));
        metrics
            .set("rollout_rs_seq_masked_fraction", mean(kept.iter().map(|tokens| f64::from(tokens.contains(&false)))));
    }
    kept
}
