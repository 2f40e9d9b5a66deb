//! From rewards to advantages: the KL penalty, rollout correction, and the estimator.

use std::collections::BTreeMap;

use anyhow::Result;
use rlhf_core::{AdvantageBatch, Needs};
use rlhf_data::{Episode, group_numbers};
use rlhf_track::Step;

use super::Ppo;
use super::experience::Experience;
use crate::correction::{Corrected, Weights, warn_of_rejection};
use crate::learner::UpdateLimits;
use crate::loss::{count, penalise};

impl Ppo<'_> {
    /// Gives the coefficient.
    pub(super) fn penalise_kl(
        &mut self,
        experience: &mut Experience,
        limits: UpdateLimits,
        step: &mut Step,
    ) -> Result<f64> {
        let Some(term) = &mut self.algorithm.kl_in_reward else { return Ok(0.0) };
        let planned = term.control.coefficient(step.number, self.total_steps)?;
        let count = experience.episodes.len();
        let coefficient = limits.kl_floors.map_or(planned, |floors| planned.max(floors.in_reward));
        // The mean over sequences of each one's mean.
        let mut kl = 0.0;
        let mut all = experience.masks.with(std::mem::take(&mut experience.rewards.all));
        for at in 0..count {
            let log_probs = [experience.old_log_probs(at), &experience.ref_log_probs[at]];
            let rewards = &mut all[at];
            let mask = &experience.masks[at];
            kl += penalise(rewards, mask, log_probs, &mut term.estimator, coefficient)? / count as f64;
        }
        experience.rewards = all;
        step.metrics.set("actor/reward_kl_penalty", kl);
        step.metrics.set("actor/reward_kl_penalty_coeff", coefficient);
        term.observe(kl, count).map(|()| coefficient)
    }

    /// Those that let the old policy wait for the update. They are described after it.
    pub(super) fn late_weights(&self) -> Option<Weights> {
        self.correction.as_ref().filter(|_| !self.settings.algorithm.bypass)?.plain_weights()
    }

    /// Weighs and masks the responses whose sampling log-probabilities are known. Says whether any is left to learn
    /// from.
    pub(super) fn correct(&self, experience: &mut Experience, step: &mut Step) -> bool {
        experience.weights = self.late_weights();
        let Some(correction) = self.correction.as_ref().filter(|_| experience.weights.is_none()) else { return true };
        let Corrected { weights, masks, metrics } = experience.under(correction);
        step.metrics.extend(metrics);
        if self.settings.algorithm.bypass {
            // Each update decides for itself, by the policy as it then is.
            return true;
        }

        experience.weights = weights;
        // Whitening needs two tokens.
        let is_empty =
            !self.settings.algorithm.rejection.is_empty() && masks.iter().map(|mask| count(mask)).sum::<usize>() < 2;
        experience.reject(masks);
        if is_empty {
            warn_of_rejection("nothing to train on, so there was no update", step.events);
        }
        !is_empty
    }

    pub(super) fn estimate_advantages(&mut self, experience: &mut Experience) -> Result<()> {
        let Experience { batch, masks, rewards, values, old, .. } = &*experience;
        // An estimator sees an episode's sequences as one, so that it counts once in its group.
        let offsets = Vec::from_iter([0].into_iter().chain(batch.spans().iter().map(|span| masks.offsets()[span.end])));
        let episodes = &batch.episodes;
        let wanted = |needs| 0..if self.algorithm.advantage_needs(needs) { old.len() } else { 0 };
        let old_log_probs =
            Vec::from_iter(wanted(Needs::OLD_LOG_PROBS).map(|at| experience.old_log_probs(at))).concat();
        let sum_pi_squared =
            Vec::from_iter(wanted(Needs::SUM_PI_SQUARED).map(|at| &old[at].sum_pi_squared[..])).concat();
        let baselines: Vec<f32> = episodes.iter().filter_map(|episode| episode.score.baseline).collect();
        let group_ids = group_numbers(episodes);
        let components = reward_components(episodes);
        let components: Vec<(&str, &[f32])> = components.iter().map(|(name, values)| (*name, &values[..])).collect();

        let mut input = AdvantageBatch::default();
        (input.offsets, input.mask, input.group_ids) = (&offsets, &masks.all, &group_ids);
        (input.rewards, input.values, input.baselines) = (&rewards.all, &values.all, &baselines);
        (input.old_log_probs, input.sum_pi_squared, input.components) = (&old_log_probs, &sum_pi_squared, &components);
        let estimate = self.algorithm.advantage.estimate(&input)?;
        (experience.advantages.all, experience.returns.all) = (estimate.advantages, estimate.returns);
        experience.rewards.all = Vec::new();
        Ok(())
    }
}

/// The score and each named detail, for every episode. One that lacks a detail has 0 for it, or its score if its reward
/// failed.
fn reward_components(episodes: &[Episode]) -> BTreeMap<&str, Vec<f32>> {
    let mut components = BTreeMap::new();
    let scores = episodes.iter().map(|episode| &episode.score);
    let lacking =
        || scores.clone().map(|score| if score.has_failed { score.value as f32 } else { 0.0 }).collect::<Vec<_>>();
    for (at, score) in scores.clone().enumerate() {
        for (name, value) in [("score", score.value)].into_iter().chain(score.details.iter()) {
            components.entry(name).or_insert_with(lacking)[at] = value as f32;
        }
    }
    components
}
