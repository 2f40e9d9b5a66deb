//! Rollout correction, for responses that some other distribution than the old policy drew: importance weights,
//! rejection, and how far apart the two are. The metrics are verl's, with its conventions.

mod rejection;
mod weights;

use anyhow::{Context, Result};
use rlhf_data::Episode;
use rlhf_settings::{Algorithm, Importance};
use rlhf_track::statistics::{deviation, mean};
use rlhf_track::{Events, Metrics};

use self::rejection::Rule;
use self::weights::Weighting;

/// verl's bound on a log-ratio, which keeps its exponential finite.
const MAX_LOG_RATIO: f64 = 20.0;

pub struct Correction {
    weighting: Option<Weighting>,
    rules: Vec<Rule>,
}

/// One response; each `[tokens]`.
pub struct LogProbs<'a> {
    pub old: &'a [f32],
    pub rollout: &'a [f32],
    pub mask: &'a [bool],
}

/// Each `[sequences][tokens]`.
pub struct Corrected {
    /// 0 where the token was masked before rejection; `None` without importance weights.
    pub weights: Option<Vec<Vec<f32>>>,
    /// What the weights were divided by, to normalise them.
    pub divisor: f64,
    pub masks: Vec<Vec<bool>>,
    pub metrics: Metrics,
}

/// A number for each unmasked token of each sequence.
type PerToken = Vec<Vec<f64>>;

impl Correction {
    /// Says nothing of bypass mode, which is a matter of which log-probabilities the loss is given.
    pub fn new(algorithm: &Algorithm) -> Result<Self> {
        let weighting = matches!(algorithm.importance, Importance::Token | Importance::Sequence).then(|| Weighting {
            by_sequence: algorithm.importance == Importance::Sequence,
            band: algorithm.importance_threshold,
            normalize: algorithm.importance_normalize,
        });
        let rules = Rule::parse_all(&algorithm.rejection, &algorithm.rejection_threshold);
        let failure = || format!("algorithm.rejection (rollout_rs)={} is not valid", algorithm.rejection.join(","));
        Ok(Self { weighting, rules: rules.with_context(failure)? })
    }

    /// Whether it changes the loss, beyond reporting.
    pub fn acts(&self) -> bool {
        self.weighting.is_some() || !self.rules.is_empty()
    }

    /// Whether a response's weights depend on the other responses.
    pub fn normalizes(&self) -> bool {
        self.weighting.as_ref().is_some_and(|weighting| weighting.normalize)
    }

    /// For episodes, each with the log-probabilities to compare with its sampler's. One whose sampler's are not
    /// known keeps its mask, and has weights of 1.
    pub fn apply_to(&self, batch: &[(&Episode, Vec<f32>)]) -> Corrected {
        let known = batch.iter().filter_map(|(episode, old)| {
            Some(LogProbs { old, rollout: &episode.drawn.as_ref()?.log_probs, mask: &episode.mask })
        });
        let corrected = self.apply(&known.collect::<Vec<_>>());
        Corrected {
            weights: corrected.weights.map(|weights| fill(batch, weights, |each| vec![1.0; each.tokens.len()])),
            masks: fill(batch, corrected.masks, |each| each.mask.clone()),
            ..corrected
        }
    }

    pub fn apply(&self, batch: &[LogProbs]) -> Corrected {
        let unmasked = |field: for<'a> fn(&'a LogProbs) -> &'a [f32]| -> PerToken {
            let of = |sequence: &LogProbs| {
                field(sequence)
                    .iter()
                    .zip(sequence.mask)
                    .filter(|(_, trained)| **trained)
                    .map(|(&x, _)| x.into())
                    .collect()
            };
            batch.iter().map(of).collect()
        };
        let (old, rollout) = (unmasked(|sequence| sequence.old), unmasked(|sequence| sequence.rollout));
        let difference = |(old, rollout): (&Vec<f64>, &Vec<f64>)| old.iter().zip(rollout).map(|(a, b)| a - b).collect();
        let log_ratios: PerToken = old.iter().zip(&rollout).map(difference).collect();

        let mut metrics = Metrics::default();
        describe_gap(&old, &rollout, &log_ratios, &mut metrics);
        let (weights, divisor) = self.weighting.as_ref().map(|each| each.weigh(&log_ratios, &mut metrics)).unzip();
        let kept = rejection::keep(&self.rules, &log_ratios, &mut metrics);

        let mut named = Metrics::default();
        // With no unmasked token there is nothing to describe.
        for (name, value) in metrics.iter().filter(|_| log_ratios.iter().any(|tokens| !tokens.is_empty())) {
            named.set(format!("rollout_corr/{name}"), value);
        }
        let weights = weights.map(|weights| spread(batch, weights, |weight| weight as f32));
        Corrected {
            weights,
            divisor: divisor.unwrap_or(1.0),
            masks: spread(batch, kept, |is_kept| is_kept),
            metrics: named,
        }
    }
}

/// From the episodes whose sampler's log-probabilities are known to all.
fn fill<T>(batch: &[(&Episode, Vec<f32>)], known: Vec<T>, other: fn(&Episode) -> T) -> Vec<T> {
    let mut known = known.into_iter();
    let of = |(episode, _): &(&Episode, _)| {
        let is_known = episode.drawn.is_some();
        is_known.then(|| known.next()).flatten().unwrap_or_else(|| other(episode))
    };
    batch.iter().map(of).collect()
}

/// From the unmasked tokens to all, with the default for the masked ones.
fn spread<T, U: Default>(batch: &[LogProbs], values: Vec<Vec<T>>, convert: fn(T) -> U) -> Vec<Vec<U>> {
    let of = |(sequence, values): (&LogProbs, Vec<T>)| {
        let mut values = values.into_iter().map(convert);
        sequence.mask.iter().map(|&trained| trained.then(|| values.next()).flatten().unwrap_or_default()).collect()
    };
    batch.iter().zip(values).map(of).collect()
}

/// Means over sequences count a wholly masked one too, as 0.
fn describe_gap(old: &PerToken, rollout: &PerToken, log_ratios: &PerToken, metrics: &mut Metrics) {
    for (name, log_probs) in [("training", old), ("rollout", rollout)] {
        metrics.set(format!("{name}_ppl"), mean_of(&means(log_probs), |log_prob| (-log_prob).exp()));
        metrics.set(format!("{name}_log_ppl"), -mean(&means(log_probs)));
    }
    let (tokens, gaps) = (log_ratios.concat(), means(log_ratios).iter().map(|ratio| -ratio).collect::<Vec<_>>());
    metrics.set("kl", -mean(&tokens));
    metrics.set("k3_kl", mean_of(&tokens, |ratio| ratio.exp() - ratio - 1.0));
    metrics.set("log_ppl_diff", mean(&gaps));
    metrics.set("log_ppl_abs_diff", mean_of(&gaps, f64::abs));
    metrics.set("log_ppl_diff_max", largest(&gaps));
    metrics.set("log_ppl_diff_min", smallest(&gaps));
    metrics.set("ppl_ratio", mean_of(&gaps, f64::exp));
    metrics.set("chi2_token", mean_of(&tokens, |ratio| (2.0 * bounded(ratio)).exp()) - 1.0);
    metrics.set("chi2_seq", mean_of(&sums(log_ratios), |ratio| (2.0 * bounded(ratio)).exp()) - 1.0);
}

fn bounded(log_ratio: f64) -> f64 {
    log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
}

fn sums(values: &PerToken) -> Vec<f64> {
    values.iter().map(|tokens| tokens.iter().sum()).collect()
}

fn means(values: &PerToken) -> Vec<f64> {
    values.iter().map(|tokens| tokens.iter().sum::<f64>() / tokens.len().max(1) as f64).collect()
}

fn mean_of(values: &[f64], function: impl Fn(f64) -> f64) -> f64 {
    values.iter().map(|&value| function(value)).sum::<f64>() / values.len() as f64
}

fn share(values: &[f64], holds: impl Fn(f64) -> bool) -> f64 {
    mean_of(values, |value| holds(value).into())
}

fn largest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

fn smallest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}

/// Sets `{prefix}_seq_*` for one number a sequence, whose ideal is `centre`.
fn describe_sequences(prefix: &str, values: &[f64], centre: f64, metrics: &mut Metrics) {
    let count = values.len() as f64;
    metrics.set(format!("{prefix}_seq_mean"), mean(values));
    metrics.set(format!("{prefix}_seq_std"), deviation(values) * (count / (count - 1.0).max(1.0)).sqrt());
    metrics.set(format!("{prefix}_seq_max"), largest(values));
    metrics.set(format!("{prefix}_seq_min"), smallest(values));
    metrics.set(format!("{prefix}_seq_max_deviation"), (largest(values) - centre).max(centre - smallest(values)));
}

pub fn warn_of_rejection(left: &str, events: &mut Events) {
    events.raise("all_rejected", format!("rejection left {left}; loosen algorithm.rejection_threshold"));
}
