//! The policy at the start of a step, which the ratio is taken against.

use std::collections::BTreeSet;

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_data::{Episode, PolicyStats};
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;

use super::Ppo;
use crate::learner::Learner;
use crate::passes::{Column, Sequences};

impl Ppo<'_> {
    /// Computes only what no other pass gives. The sampler has described its own tokens, if exactly; and unless
    /// something needs them sooner, the actor's first update will describe its mini-batch, before any weight has
    /// changed.
    pub(super) fn old_policy(
        &self,
        episodes: &[Episode],
        first_update: Option<&Vec<usize>>,
        metrics: &mut Metrics,
    ) -> Result<Column<PolicyStats>> {
        let Settings { rollout, algorithm, .. } = self.settings;
        let drawn = |episode: &Episode| episode.drawn.as_ref().map(|drawn| drawn.stats.clone()).unwrap_or_default();
        let mut old: Column<PolicyStats> = episodes.iter().map(drawn).collect();
        let recompute = old.iter().any(|stats| !stats.is_empty())
            && (rollout.recompute_log_probs || (self.correction.is_some() && !algorithm.bypass));
        let of_drawn = |old: &Column<PolicyStats>| -> Vec<f32> {
            let tokens = old.iter().zip(episodes).flat_map(|(stats, episode)| stats.iter().zip(&episode.mask));
            tokens.filter(|(_, is_drawn)| **is_drawn).map(|(stats, _)| stats.log_prob).collect()
        };
        let sampled = if recompute { of_drawn(&old) } else { Vec::new() };
        // Decoding may round differently, which the ratio would take for a change of the policy.
        if recompute || (!self.actor.model.kernels().decoding_is_exact() && !algorithm.bypass) {
            old.fill(Vec::new());
        }

        let needed_sooner = recompute
            || self.correction.is_some()
            || self.algorithm.kl_in_reward.is_some()
            || self.algorithm.advantage_needs(Needs::OLD_LOG_PROBS)
            || self.algorithm.advantage_needs(Needs::SUM_PI_SQUARED);
        let deferred: BTreeSet<usize> =
            first_update.filter(|_| !needed_sooner).into_iter().flatten().copied().collect();
        let wanted: Vec<usize> = (0..old.len()).filter(|at| old[*at].is_empty() && !deferred.contains(at)).collect();
        let Learner { model, splitter, .. } = &self.actor;
        for (at, stats) in
            splitter.describe(model, (&Sequences::of(episodes), &wanted), rollout.temperature, "old log-probs")?
        {
            old[at] = stats;
        }
        if recompute {
            compare_with_sampler(&sampled, &of_drawn(&old), metrics);
        }
        Ok(old)
    }
}

/// How far the sampler's log-probabilities were from the trainer's.
fn compare_with_sampler(sampled: &[f32], recomputed: &[f32], metrics: &mut Metrics) {
    for (name, convert) in
        [("rollout_log_probs", f64::from as fn(f32) -> f64), ("rollout_probs", |x| f64::from(x).exp())]
    {
        let gaps: Vec<f64> = sampled.iter().zip(recomputed).map(|(&a, &b)| (convert(a) - convert(b)).abs()).collect();

        metrics.set(format!("training/{name}_diff_mean"), mean(&gaps));
        metrics.set(format!("training/{name}_diff_max"), gaps.into_iter().fold(0.0, f64::max));
    }
}
