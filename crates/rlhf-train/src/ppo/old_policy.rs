//! The old policy: the policy at the start of a step, which is the denominator of PPO's ratio.
//!
//! An episode's old log-probabilities come from the first of these that applies:
//! 1. the sampler, if it had the current weights and rounds as the trainer does;
//! 2. the forward pass of the actor's first mini-batch, which runs before any weight changes;
//! 3. a separate forward pass.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_data::{Episode, PolicyStats, StatsLevel};
use rlhf_host::Descriptor;
use rlhf_model::Hardware;
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;

use super::Ppo;
use super::experience::Experience;
use crate::correction::RolloutCorrection;
use crate::learner::Learner;

/// The rules for where a run gets its old policy. The trainer and the time estimate both read them.
#[derive(Clone, Copy)]
pub struct OldPolicySpec {
    /// The token stats that the sampler records when it has the current weights.
    pub sampled: StatsLevel,
    /// The token stats of the old policy that a step needs.
    needed: StatsLevel,
    /// Whether the advantages or the rollout correction need the old policy, so that it cannot wait for the updates.
    is_needed_before_updates: bool,
}

impl OldPolicySpec {
    /// `estimator` describes the advantage estimator.
    pub fn new(
        settings: &Settings,
        estimator: &Descriptor,
        correction: Option<&RolloutCorrection>,
        hardware: Hardware,
    ) -> Self {
        let bypass = settings.algorithm.bypass;
        let needed =
            if estimator.needs(Needs::SUM_PI_SQUARED) { StatsLevel::SumPiSquared } else { StatsLevel::Entropy };
        let sampled = if settings.rollout.recompute_log_probs || (correction.is_some() && !bypass) {
            // The trainer computes the old policy itself, and compares it with the sampler's log-probabilities.
            StatsLevel::LogProbs
        } else if hardware.decoding_is_exact() || bypass {
            needed
        } else {
            // Decoding may round differently, which the ratio would mistake for a change of the policy.
            StatsLevel::Nothing
        };
        let corrects_before_updates =
            correction.is_some_and(|correction| bypass || correction.independent_weights().is_none());
        let is_needed_before_updates = corrects_before_updates
            || settings.algorithm.kl_in_reward
            || estimator.needs(Needs::OLD_LOG_PROBS)
            || needed == StatsLevel::SumPiSquared;
        Self { sampled, needed, is_needed_before_updates }
    }

    /// The fraction of a batch that needs a separate forward pass for its old policy. `is_stale` says that the episodes
    /// are stored or come from asynchronous rollouts, so that the sampler records no usable token stats.
    pub fn recomputed_fraction(&self, is_stale: bool, mini_batches: usize) -> f64 {
        let sampled = if is_stale { StatsLevel::Nothing } else { self.sampled };
        if sampled >= self.needed {
            0.0
        } else if self.first_update_can_compute(sampled == StatsLevel::LogProbs) {
            1.0 - 1.0 / mini_batches as f64
        } else {
            1.0
        }
    }

    /// Whether the first mini-batch may take its old policy from its own forward pass.
    fn first_update_can_compute(&self, compares_with_sampler: bool) -> bool {
        !compares_with_sampler && !self.is_needed_before_updates
    }
}

impl Ppo<'_> {
    /// Fills in the old policy's token stats, except for the episodes that get them from the first mini-batch's update.
    pub(super) fn compute_old_log_probs(
        &self,
        experience: &mut Experience,
        first_mini_batch: Option<&Vec<usize>>,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let spec = self.old_policy;
        let episodes = experience.episodes;
        let mut compares_with_sampler = false;
        for (old, episode) in experience.old.iter_mut().zip(episodes) {
            let Some(stats) = sampler_stats(episode) else { continue };
            if !stats.entropy.is_empty() {
                *old = Cow::Borrowed(stats);
            } else if !stats.log_probs.is_empty() {
                compares_with_sampler = true;
            }
        }

        let mut deferred = BTreeSet::new();
        if let Some(mini_batch) = first_mini_batch
            && spec.first_update_can_compute(compares_with_sampler)
        {
            deferred.extend(mini_batch.iter().copied());
        }
        let is_missing = |index: &usize| experience.lacks_old(*index) && !deferred.contains(index);
        let missing = Vec::from_iter((0..episodes.len()).filter(is_missing));
        let Learner { model, batcher, .. } = &self.actor;
        let temperature = self.settings.rollout.temperature;
        let computed =
            batcher.token_stats(model, &experience.sequences, &missing, temperature, spec.needed, "old log-probs")?;
        for (index, stats) in computed {
            experience.old[index] = Cow::Owned(stats);
        }
        if compares_with_sampler {
            report_sampler_mismatch(experience, metrics);
        }
        Ok(())
    }
}

fn sampler_stats(episode: &Episode) -> Option<&PolicyStats> {
    Some(&episode.sampling.as_ref()?.stats)
}

/// Reports how far the sampler's probabilities and log-probabilities are from the trainer's.
fn report_sampler_mismatch(experience: &Experience, metrics: &mut Metrics) {
    let pairs = experience.episodes.iter().enumerate().flat_map(|(index, episode)| {
        let sampler = sampler_stats(episode).map_or(&[][..], |stats| &stats.log_probs);
        let trainer = &experience.old[index].log_probs;
        experience.unmasked(index, sampler).zip(experience.unmasked(index, trainer))
    });
    let mut report = |name: &str, convert: fn(f64) -> f64| {
        let differences = pairs.clone().map(|(sampler, trainer)| (convert(sampler) - convert(trainer)).abs());
        metrics.set(format!("training/{name}_diff_mean"), mean(differences.clone()));
        metrics.set(format!("training/{name}_diff_max"), differences.fold(0.0, f64::max));
    };
    report("rollout_log_probs", |log_prob| log_prob);
    report("rollout_probs", f64::exp);
}
