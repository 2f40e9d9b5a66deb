//! The policy at the start of a step, which the ratio is taken against.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_data::{Detail, Episode, PolicyStats};
use rlhf_model::Kernels;
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;

use super::experience::Experience;
use super::{Algorithm, Ppo};
use crate::learner::Learner;

impl Algorithm {
    /// What a step needs of the old policy.
    fn old_detail(&self) -> Detail {
        if self.advantage_needs(Needs::SUM_PI_SQUARED) { Detail::SumPiSquared } else { Detail::Entropy }
    }

    /// What it can use of the sampler's view, if that has the current weights. `corrects` says if it has a correction.
    pub fn sampled_detail(
        &self,
        Settings { rollout, algorithm, .. }: &Settings,
        corrects: bool,
        kernels: &dyn Kernels,
    ) -> Detail {
        if rollout.recompute_log_probs || (corrects && !algorithm.bypass) {
            // To compare with.
            Detail::LogProbs
        } else if kernels.decoding_is_exact() || algorithm.bypass {
            self.old_detail()
        } else {
            // Decoding may round differently, which the ratio would take for a change of the policy.
            Detail::Nothing
        }
    }
}

impl Ppo<'_> {
    /// Computes only what no other pass gives. The sampler has described its own tokens, if exactly; and unless
    /// something needs them sooner, the actor's first update will describe its mini-batch, before any weight has
    /// changed.
    pub(super) fn find_old_policy(
        &self,
        experience: &mut Experience,
        first_update: Option<&Vec<usize>>,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let episodes = experience.episodes;
        let detail = self.algorithm.old_detail();
        for (old, stats) in experience.old.iter_mut().zip(episodes.iter().map(sampled)) {
            stats.filter(|stats| !stats.entropy.is_empty()).into_iter().for_each(|stats| *old = Cow::Borrowed(stats));
        }
        let compares = episodes.iter().filter_map(sampled).any(|it| !it.log_probs.is_empty() && it.entropy.is_empty());
        let needed_sooner = compares
            || (self.correction.is_some() && self.late_weights().is_none())
            || self.algorithm.kl_in_reward.is_some()
            || self.algorithm.advantage_needs(Needs::OLD_LOG_PROBS)
            || detail == Detail::SumPiSquared;
        let deferred: BTreeSet<usize> =
            first_update.filter(|_| !needed_sooner).into_iter().flatten().copied().collect();
        let wanted =
            Vec::from_iter((0..episodes.len()).filter(|at| experience.lacks_old(*at) && !deferred.contains(at)));
        let Learner { model, splitter, .. } = &self.actor;
        let view = (self.settings.rollout.temperature, detail);
        for (at, stats) in splitter.describe(model, (&experience.sequences, &wanted), view, "old log-probs")? {
            experience.old[at] = Cow::Owned(stats);
        }
        if compares {
            compare_with_sampler(experience, metrics);
        }
        Ok(())
    }
}

fn sampled(episode: &Episode) -> Option<&PolicyStats> {
    Some(&episode.drawn.as_ref()?.stats)
}

/// How far the sampler's log-probabilities were from the trainer's.
fn compare_with_sampler(experience: &Experience, metrics: &mut Metrics) {
    let of_episode = |(at, episode): (usize, _)| {
        let theirs = sampled(episode).map_or(&[][..], |stats| &stats.log_probs);
        experience.trained(at, theirs).zip(experience.trained(at, &experience.old[at].log_probs))
    };
    for (name, convert) in [("rollout_log_probs", (|x| x) as fn(f64) -> f64), ("rollout_probs", f64::exp)] {
        let gaps =
            experience.episodes.iter().enumerate().flat_map(of_episode).map(|(a, b)| (convert(a) - convert(b)).abs());
        metrics.set(format!("training/{name}_diff_mean"), mean(gaps.clone()));
        metrics.set(format!("training/{name}_diff_max"), gaps.fold(0.0, f64::max));
    }
}
