//! A step's metrics about its rewards, advantages and values, under verl's names.

use std::borrow::Cow;
use std::ops::Range;

use rlhf_core::Needs;
use rlhf_data::{PolicyStats, dense_group_ids, has_signal, split_by_id};
use rlhf_track::Metrics;
use rlhf_track::statistics::{mean, variance};

use super::Ppo;
use super::experience::Experience;
use crate::advice::SIGNAL_RATIO;
use crate::columns::FlatBatch;
use crate::loss::{Aggregator, weighted};

pub(super) fn report_rewards(Experience { batch, rewards, .. }: &Experience, metrics: &mut Metrics) {
    let total = |span: Range<usize>| span.flat_map(|index| &rewards[index]).copied().map(f64::from).sum::<f64>();
    metrics.summarise("critic/rewards", batch.sequence_ranges().into_iter().map(total));
}

impl Ppo<'_> {
    pub(super) fn report_statistics(&self, experience: &Experience, metrics: &mut Metrics) {
        let Experience { masks, advantages, returns, values, old, .. } = experience;
        let episodes = &experience.batch.episodes;
        let [advantages, returns, values] = [advantages, returns, values]
            .map(|column| column.episodes().enumerate().flat_map(|(index, tokens)| experience.unmasked(index, tokens)));
        metrics.summarise("critic/advantages", advantages);
        metrics.summarise("critic/returns", returns.clone());
        metrics.summarise("critic/values", values.clone());
        if values.clone().nth(1).is_some() && returns.clone().next().is_some() {
            let errors = returns.clone().zip(values).map(|(target, value)| target - value);
            metrics.set("critic/vf_explained_var", 1.0 - variance(errors) / (variance(returns) + 1e-5));
        }

        // With deferred weights, the correction's metrics could not be computed before the update.
        if let Some(correction) = &self.correction
            && self.deferred_weights().is_some()
        {
            metrics.extend(experience.corrected(correction).metrics);
        }

        // An advantage estimator that ignores groups compares responses across the whole batch.
        let group_ids = if self.algorithm.advantage_needs(Needs::GROUPS) {
            dense_group_ids(episodes)
        } else {
            vec![0; episodes.len()]
        };
        let groups = split_by_id(group_ids, episodes.iter().map(|episode| episode.score.shaped()));
        metrics.set(SIGNAL_RATIO, mean(groups.iter().map(|rewards| f64::from(has_signal(rewards)))));

        // For this metric, verl does not count fully masked sequences.
        let sequences = masks.episodes().filter(|mask| mask.contains(&true)).count();
        let aggregator =
            Aggregator { sequences, ..self.actor.aggregator(&FlatBatch::new(masks, &experience.sequences.indices())) };
        let weighted_entropy = |(mask, old): (&[bool], &Cow<PolicyStats>)| {
            Vec::from_iter(weighted(&aggregator.weights(&[0, mask.len()], mask), &old.entropy))
        };
        metrics.set("actor/entropy", masks.episodes().zip(old).flat_map(weighted_entropy).sum());
    }
}
