//! Rollout correction, for responses that some other distribution than the old policy drew: importance weights,
//! rejection, and how far apart the two are. The metrics are verl's, with its conventions.

mod rejection;
mod weights;

use std::borrow::Borrow;

use anyhow::{Context, Result};
use rlhf_data::Episode;
use rlhf_settings::{Algorithm, Importance};
use rlhf_track::statistics::{deviation, largest, mean, smallest};
use rlhf_track::{Events, Metrics};

use self::rejection::Rule;
use self::weights::Weighting;
pub use self::weights::Weights;

/// verl's bound on a log-ratio, which keeps its exponential finite.
const MAX_LOG_RATIO: f64 = 20.0;

#[derive(Clone)]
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

pub struct Corrected {
    /// `None` without importance weights.
    pub weights: Option<Weights>,
    /// `[sequences][tokens]`
    pub masks: Vec<Vec<bool>>,
    pub metrics: Metrics,
}

impl<'a> LogProbs<'a> {
    /// `None` if its sampler's are not known.
    pub fn of(episode: &'a Episode, old: &'a [f32]) -> Option<Self> {
        Some(Self { old, rollout: episode.drawn.as_ref()?.log_probs(), mask: &episode.mask })
    }

    fn unmasked(&self, values: &[f32]) -> Vec<f64> {
        values.iter().zip(self.mask).filter(|(_, trained)| **trained).map(|(&value, _)| value.into()).collect()
    }

    fn log_ratios(&self) -> Vec<f64> {
        self.unmasked(self.old).into_iter().zip(self.unmasked(self.rollout)).map(|(a, b)| a - b).collect()
    }

    /// From the unmasked tokens to all, with the default for the masked ones.
    fn spread<T: Default>(&self, values: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut values = values.into_iter();
        self.mask.iter().map(|&trained| trained.then(|| values.next()).flatten().unwrap_or_default()).collect()
    }
}

/// A number for each unmasked token of each sequence. They are computed as they are read, since a batch has many.
trait PerToken: Iterator<Item = Vec<f64>> + Clone {
    fn tokens(&self) -> impl Iterator<Item = f64> + Clone {
        self.clone().flatten()
    }

    fn sums(&self) -> Vec<f64> {
        self.clone().map(|tokens| tokens.iter().sum()).collect()
    }

    fn means(&self) -> Vec<f64> {
        self.clone().map(|tokens| tokens.iter().sum::<f64>() / tokens.len().max(1) as f64).collect()
    }
}

impl<T: Iterator<Item = Vec<f64>> + Clone> PerToken for T {}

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

    /// Its weights, if it does nothing else and each response's depend on no other. They then need the old policy only
    /// once the update has come to that response.
    pub fn plain_weights(&self) -> Option<Weights> {
        self.weighting.filter(|weighting| !weighting.normalize && self.rules.is_empty()).map(Weighting::plain)
    }

    /// For episodes, each with the log-probabilities to compare with its sampler's. One whose sampler's are not
    /// known keeps its mask.
    pub fn apply_to(&self, batch: &[(&Episode, &[f32])]) -> Corrected {
        let corrected =
            self.apply(&Vec::from_iter(batch.iter().filter_map(|(episode, old)| LogProbs::of(episode, old))));
        let mut known = corrected.masks.into_iter();
        let mask =
            |(it, _): &(&Episode, _)| it.drawn.as_ref().and_then(|_| known.next()).unwrap_or_else(|| it.mask.clone());
        Corrected { masks: batch.iter().map(mask).collect(), ..corrected }
    }

    pub fn apply(&self, batch: &[LogProbs]) -> Corrected {
        let mut metrics = Metrics::default();
        let log_ratios = batch.iter().map(LogProbs::log_ratios);
        describe_gap(batch, &log_ratios, &mut metrics);
        let weights = self.weighting.map(|weighting| weighting.weigh(&log_ratios, &mut metrics));
        let kept = rejection::keep(&self.rules, &log_ratios, &mut metrics);

        let mut named = Metrics::default();
        let has_tokens = log_ratios.tokens().next().is_some();
        metrics
            .iter()
            .filter(|_| has_tokens)
            .for_each(|(name, value)| named.set(format!("rollout_corr/{name}"), value));
        let masks = batch.iter().zip(kept).map(|(sequence, kept)| sequence.spread(kept)).collect();
        Corrected { weights, masks, metrics: named }
    }
}

/// Means over sequences count a wholly masked one too, as 0.
fn describe_gap(batch: &[LogProbs], log_ratios: &impl PerToken, metrics: &mut Metrics) {
    let old = batch.iter().map(|it| it.unmasked(it.old));
    let rollout = batch.iter().map(|it| it.unmasked(it.rollout));
    for (name, log_probs) in [("training", old.means()), ("rollout", rollout.means())] {
        metrics.set(format!("{name}_ppl"), mean(log_probs.iter().map(|log_prob| (-log_prob).exp())));
        metrics.set(format!("{name}_log_ppl"), -mean(log_probs));
    }
    let gaps = Vec::from_iter(log_ratios.means().iter().map(|ratio| -ratio));
    let squared = |log_ratio: f64| (2.0 * bounded(log_ratio)).exp();
    metrics.set("kl", -mean(log_ratios.tokens()));
    metrics.set("k3_kl", mean(log_ratios.tokens().map(|ratio| ratio.exp() - ratio - 1.0)));
    metrics.set("log_ppl_diff", mean(&gaps));
    metrics.set("log_ppl_abs_diff", mean(gaps.iter().map(|gap| gap.abs())));
    metrics.set("log_ppl_diff_max", largest(&gaps));
    metrics.set("log_ppl_diff_min", smallest(&gaps));
    metrics.set("ppl_ratio", mean(gaps.iter().map(|gap| gap.exp())));
    metrics.set("chi2_token", mean(log_ratios.tokens().map(squared)) - 1.0);
    metrics.set("chi2_seq", mean(log_ratios.sums().into_iter().map(squared)) - 1.0);
}

fn bounded(log_ratio: f64) -> f64 {
    log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
}

fn share(values: impl IntoIterator<Item: Borrow<f64>>, holds: impl Fn(f64) -> bool) -> f64 {
    mean(values.into_iter().map(|value| f64::from(holds(*value.borrow()))))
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
