//! The path from rewards to advantages: the KL penalty, the rollout correction and the advantage estimator.

use std::collections::BTreeMap;

use anyhow::Result;
use rlhf_core::{AdvantageBatch, Needs};
use rlhf_data::{Episode, dense_group_ids};
use rlhf_track::StepContext;

use super::Ppo;
use super::experience::Experience;
use crate::correction::{Corrected, ImportanceWeights, warn_of_rejection};
use crate::learner::UpdateLimits;
use crate::loss::{apply_kl_penalty, count_unmasked};

impl Ppo<'_> {
    /// Subtracts the KL penalty from the rewards, if there is one, and returns its coefficient.
    pub(super) fn apply_kl_penalty(
        &mut self,
        experience: &mut Experience,
        limits: UpdateLimits,
        step: &mut StepContext,
    ) -> Result<f64> {
        let Some(term) = &mut self.algorithm.kl_in_reward else { return Ok(0.0) };
        let planned = term.control.coefficient(step.number, self.total_steps)?;
        let count = experience.episodes.len();
        let coefficient = limits.kl_floors.map_or(planned, |floors| planned.max(floors.in_reward));
        // The reported KL is the mean over sequences of each sequence's mean.
        let mut kl = 0.0;
        let mut rewards = experience.masks.with_values(std::mem::take(&mut experience.rewards.all));
        for index in 0..count {
            let sequence_kl = apply_kl_penalty(
                &mut rewards[index],
                &experience.masks[index],
                experience.old_log_probs(index),
                &experience.ref_log_probs[index],
                &mut term.estimator,
                coefficient,
            )?;
            kl += sequence_kl / count as f64;
        }
        experience.rewards = rewards;
        step.metrics.set("actor/reward_kl_penalty", kl);
        step.metrics.set("actor/reward_kl_penalty_coeff", coefficient);
        term.observe(kl, count)?;
        Ok(coefficient)
    }

    /// The importance weights, if they can be computed during the update, so that the old policy is not needed before
    /// it. The correction's metrics are then reported after the update.
    pub(super) fn deferred_weights(&self) -> Option<ImportanceWeights> {
        if self.settings.algorithm.bypass {
            return None;
        }
        self.correction.as_ref()?.independent_weights()
    }

    /// Applies importance weights and rejection to the responses whose sampler log-probabilities are known. Returns
    /// whether enough tokens remain to train on.
    pub(super) fn apply_correction(&self, experience: &mut Experience, step: &mut StepContext) -> bool {
        let Some(correction) = &self.correction else { return true };
        experience.weights = self.deferred_weights();
        if experience.weights.is_some() {
            return true;
        }
        let Corrected { weights, masks, metrics } = experience.corrected(correction);
        step.metrics.extend(metrics);
        if self.settings.algorithm.bypass {
            // In bypass mode, each update applies the correction itself, with the policy as it is then.
            return true;
        }

        experience.weights = weights;
        // Whitening the advantages needs at least two tokens.
        let kept_tokens: usize = masks.iter().map(|mask| count_unmasked(mask)).sum();
        let is_empty = !self.settings.algorithm.rejection.is_empty() && kept_tokens < 2;
        experience.reject(masks);
        if is_empty {
            warn_of_rejection("nothing to train on, so there was no update", step.events);
        }
        !is_empty
    }

    pub(super) fn estimate_advantages(&mut self, experience: &mut Experience, step: usize) -> Result<()> {
        let Experience { batch, masks, rewards, values, old, .. } = &*experience;
        // The estimator sees the sequences of an episode as one, so that the episode counts once in its group.
        let offsets =
            Vec::from_iter([0].into_iter().chain(batch.sequence_ranges().iter().map(|span| masks.offsets()[span.end])));
        let episodes = &batch.episodes;
        let mut old_log_probs = Vec::new();
        if self.algorithm.advantage_needs(Needs::OLD_LOG_PROBS) {
            old_log_probs = Vec::from_iter((0..old.len()).map(|index| experience.old_log_probs(index))).concat();
        }
        let mut sum_pi_squared = Vec::new();
        if self.algorithm.advantage_needs(Needs::SUM_PI_SQUARED) {
            sum_pi_squared = Vec::from_iter(old.iter().map(|stats| &stats.sum_pi_squared[..])).concat();
        }
        let mut turn_ids = Vec::new();
        if self.algorithm.advantage_needs(Needs::TURNS) {
            turn_ids = episodes.iter().flat_map(Episode::turn_ids).collect();
        }
        let roles = Vec::from_iter(episodes.iter().map(|episode| episode.role().unwrap_or_default()));
        let baselines: Vec<f32> = episodes.iter().filter_map(|episode| episode.score.baseline).collect();
        let group_ids = dense_group_ids(episodes);
        let components = reward_components(episodes);
        let components: Vec<(&str, &[f32])> = components.iter().map(|(name, values)| (*name, &values[..])).collect();

        let mut input = AdvantageBatch::default();
        input.offsets = &offsets;
        input.mask = &masks.all;
        input.group_ids = &group_ids;
        input.rewards = &rewards.all;
        input.values = &values.all;
        input.baselines = &baselines;
        input.old_log_probs = &old_log_probs;
        input.sum_pi_squared = &sum_pi_squared;
        input.components = &components;
        input.turn_ids = &turn_ids;
        input.roles = &roles;
        self.algorithm.advantage.set_step(step);
        let estimate = self.algorithm.advantage.estimate(&input)?;
        experience.advantages.all = estimate.advantages;
        experience.returns.all = estimate.returns;
        experience.rewards.all = Vec::new();
        Ok(())
    }
}

/// The score and each named reward detail, with a value for every episode. An episode that lacks a detail gets 0 for
/// it, or its score if its reward failed.
fn reward_components(episodes: &[Episode]) -> BTreeMap<&str, Vec<f32>> {
    let mut components = BTreeMap::new();
    let scores = episodes.iter().map(|episode| &episode.score);
    let defaults =
        || scores.clone().map(|score| if score.has_failed { score.value as f32 } else { 0.0 }).collect::<Vec<_>>();
    for (index, score) in scores.clone().enumerate() {
        for (name, value) in [("score", score.value)].into_iter().chain(score.details.iter()) {
            components.entry(name).or_insert_with(defaults)[index] = value as f32;
        }
    }
    components
}
