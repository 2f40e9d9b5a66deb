//! Rollout correction, for responses that were sampled from a distribution other than the old policy. It computes
//! importance weights, rejects tokens, and measures the mismatch. The metrics follow verl's names and conventions.

mod rejection;
mod weights;

use std::borrow::Borrow;

use anyhow::{Context, Result};
use rlhf_data::Episode;
use rlhf_settings::{Algorithm, Importance};
use rlhf_track::statistics::{largest, mean, smallest, std_dev};
use rlhf_track::{Events, Metrics};

use self::rejection::RejectionRule;
pub use self::weights::ImportanceWeights;
use self::weights::Weighting;
pub(crate) use self::weights::importance_weights;

/// verl's bound on a log-ratio, which keeps its exponential finite.
const MAX_LOG_RATIO: f64 = 20.0;

#[derive(Clone)]
pub struct RolloutCorrection {
    weighting: Option<Weighting>,
    rules: Vec<RejectionRule>,
}

/// One response's log-probabilities under the old policy and under the sampler. Every field is `[tokens]`.
pub struct LogProbs<'a> {
    pub old: &'a [f32],
    pub rollout: &'a [f32],
    pub mask: &'a [bool],
}

pub struct Corrected {
    /// The importance weights, if the correction has any.
    pub weights: Option<ImportanceWeights>,
    /// The loss masks after rejection, `[sequences][tokens]`.
    pub masks: Vec<Vec<bool>>,
    pub metrics: Metrics,
}

impl<'a> LogProbs<'a> {
    /// Returns `None` if the episode's sampler log-probabilities are not known.
    pub fn of(episode: &'a Episode, old: &'a [f32]) -> Option<Self> {
        Some(Self { old, rollout: episode.sampling.as_ref()?.log_probs(), mask: &episode.mask })
    }

    fn unmasked(&self, values: &[f32]) -> Vec<f64> {
        values.iter().zip(self.mask).filter(|(_, trained)| **trained).map(|(&value, _)| value.into()).collect()
    }

    fn log_ratios(&self) -> Vec<f64> {
        self.unmasked(self.old).into_iter().zip(self.unmasked(self.rollout)).map(|(a, b)| a - b).collect()
    }

    /// Expands a value for each unmasked token to a value for every token. Masked tokens get the default.
    fn scatter<T: Default>(&self, values: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut values = values.into_iter();
        self.mask
            .iter()
            .map(|&trained| if trained { values.next().unwrap_or_default() } else { T::default() })
            .collect()
    }
}

/// An iterator over sequences that yields a number for each unmasked token. The numbers are recomputed on each
/// iteration, because storing them for a whole batch would take too much memory.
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

impl RolloutCorrection {
    /// Bypass mode is not handled here. It only changes which log-probabilities the caller passes in.
    pub fn new(algorithm: &Algorithm) -> Result<Self> {
        let weighting = matches!(algorithm.importance, Importance::Token | Importance::Sequence).then(|| Weighting {
            by_sequence: algorithm.importance == Importance::Sequence,
            band: algorithm.importance_threshold,
            normalize: algorithm.importance_normalize,
        });
        let rules = RejectionRule::parse_all(&algorithm.rejection, &algorithm.rejection_threshold);
        let failure = || format!("algorithm.rejection (rollout_rs)={} is not valid", algorithm.rejection.join(","));
        Ok(Self { weighting, rules: rules.with_context(failure)? })
    }

    /// Whether the correction changes the loss, rather than only reporting metrics.
    pub fn changes_loss(&self) -> bool {
        self.weighting.is_some() || !self.rules.is_empty()
    }

    /// Whether a response's weights depend on the other responses.
    pub fn normalizes(&self) -> bool {
        self.weighting.as_ref().is_some_and(|weighting| weighting.normalize)
    }

    /// The importance weights, if there is no rejection and no response's weights depend on another response. A
    /// response's old policy is then only needed when the update reaches it.
    pub fn independent_weights(&self) -> Option<ImportanceWeights> {
        self.weighting.filter(|weighting| !weighting.normalize && self.rules.is_empty()).map(Weighting::unnormalized)
    }

    /// Corrects episodes, each of which comes with the log-probabilities to compare with its sampler's. An episode
    /// whose sampler log-probabilities are not known keeps its mask.
    pub fn apply_to_episodes(&self, batch: &[(&Episode, &[f32])]) -> Corrected {
        let comparable = Vec::from_iter(batch.iter().filter_map(|(episode, old)| LogProbs::of(episode, old)));
        let corrected = self.apply(&comparable);
        let mut corrected_masks = corrected.masks.into_iter();
        let mut masks = Vec::with_capacity(batch.len());
        for (episode, _) in batch {
            let mask = if episode.sampling.is_some() { corrected_masks.next() } else { None };
            masks.push(mask.unwrap_or_else(|| episode.mask.clone()));
        }
        Corrected { masks, ..corrected }
    }

    pub fn apply(&self, batch: &[LogProbs]) -> Corrected {
        let mut metrics = Metrics::default();
        let log_ratios = batch.iter().map(LogProbs::log_ratios);
        report_mismatch(batch, &log_ratios, &mut metrics);
        let weights = self.weighting.map(|weighting| weighting.weigh(&log_ratios, &mut metrics));
        let kept = rejection::kept_tokens(&self.rules, &log_ratios, &mut metrics);

        let mut prefixed = Metrics::default();
        if log_ratios.tokens().next().is_some() {
            for (name, value) in metrics.iter() {
                prefixed.set(format!("rollout_corr/{name}"), value);
            }
        }
        let masks = batch.iter().zip(kept).map(|(sequence, kept)| sequence.scatter(kept)).collect();
        Corrected { weights, masks, metrics: prefixed }
    }
}

/// Reports how far the old policy is from the sampler. In means over sequences, a fully masked sequence counts as 0.
fn report_mismatch(batch: &[LogProbs], log_ratios: &impl PerToken, metrics: &mut Metrics) {
    let old = batch.iter().map(|sequence| sequence.unmasked(sequence.old));
    let rollout = batch.iter().map(|sequence| sequence.unmasked(sequence.rollout));
    for (name, log_probs) in [("training", old.means()), ("rollout", rollout.means())] {
        metrics.set(format!("{name}_ppl"), mean(log_probs.iter().map(|log_prob| (-log_prob).exp())));
        metrics.set(format!("{name}_log_ppl"), -mean(log_probs));
    }
    let gaps = Vec::from_iter(log_ratios.means().iter().map(|ratio| -ratio));
    let squared = |log_ratio: f64| (2.0 * clamp_log_ratio(log_ratio)).exp();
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

fn clamp_log_ratio(log_ratio: f64) -> f64 {
    log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
}

fn fraction(values: impl IntoIterator<Item: Borrow<f64>>, predicate: impl Fn(f64) -> bool) -> f64 {
    mean(values.into_iter().map(|value| f64::from(predicate(*value.borrow()))))
}

/// Sets the metrics `{prefix}_seq_*` from one value for each sequence. Deviations are measured from `ideal`.
fn report_sequence_stats(prefix: &str, values: &[f64], ideal: f64, metrics: &mut Metrics) {
    let count = values.len() as f64;
    metrics.set(format!("{prefix}_seq_mean"), mean(values));
    metrics.set(format!("{prefix}_seq_std"), std_dev(values) * (count / (count - 1.0).max(1.0)).sqrt());
    metrics.set(format!("{prefix}_seq_max"), largest(values));
    metrics.set(format!("{prefix}_seq_min"), smallest(values));
    metrics.set(format!("{prefix}_seq_max_deviation"), (largest(values) - ideal).max(ideal - smallest(values)));
}

/// Warns that rejection has removed everything. `left` completes the sentence "rejection left ...".
pub fn warn_of_rejection(left: &str, events: &mut Events) {
    events.raise("all_rejected", format!("rejection left {left}; loosen algorithm.rejection_threshold"));
}
