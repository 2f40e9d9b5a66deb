//! A step's metrics about its rewards, advantages and values, under verl's names.

use std::borrow::Cow;
use std::ops::Range;

use rlhf_core::Needs;
use rlhf_data::{PolicyStats, group_numbers, grouped, has_signal};
use rlhf_track::Metrics;
use rlhf_track::statistics::{mean, variance};

use super::Ppo;
use super::experience::Experience;
use crate::advice::SIGNAL;
use crate::columns::Flat;
use crate::loss::{Aggregator, weigh};

pub(super) fn describe_rewards(Experience { batch, rewards, .. }: &Experience, metrics: &mut Metrics) {
    let total = |span: Range<usize>| span.flat_map(|at| &rewards[at]).copied().map(f64::from).sum::<f64>();
    metrics.summarise("critic/rewards", batch.spans().into_iter().map(total));
}

impl Ppo<'_> {
    pub(super) fn describe(&self, experience: &Experience, metrics: &mut Metrics) {
        let Experience { masks, advantages, returns, values, old, .. } = experience;
        let episodes = &experience.batch.episodes;
        let [advantages, returns, values] = [advantages, returns, values]
            .map(|column| column.each().enumerate().flat_map(|(at, it)| experience.trained(at, it)));
        metrics.summarise("critic/advantages", advantages);
        metrics.summarise("critic/returns", returns.clone());
        metrics.summarise("critic/values", values.clone());
        if values.clone().nth(1).is_some() && returns.clone().next().is_some() {
            let errors = returns.clone().zip(values).map(|(target, value)| target - value);
            metrics.set("critic/vf_explained_var", 1.0 - variance(errors) / (variance(returns) + 1e-5));
        }

        if let Some(correction) = self.correction.as_ref().filter(|_| self.late_weights().is_some()) {
            metrics.extend(experience.under(correction).metrics);
        }

        // An estimator that knows no groups compares the whole batch.
        let numbers = if self.algorithm.advantage_needs(Needs::GROUPS) {
            group_numbers(episodes)
        } else {
            vec![0; episodes.len()]
        };
        let groups = grouped(numbers, episodes.iter().map(|episode| episode.score.shaped()));
        metrics.set(SIGNAL, mean(groups.iter().map(|rewards| f64::from(has_signal(rewards)))));

        // Here verl leaves wholly masked sequences out of the count.
        let sequences = masks.each().filter(|mask| mask.contains(&true)).count();
        let aggregator =
            Aggregator { sequences, ..self.actor.aggregator(&Flat::of(masks, &experience.sequences.indices())) };
        let weighed = |(mask, old): (&[bool], &Cow<PolicyStats>)| {
            Vec::from_iter(weigh(&aggregator.weights(&[0, mask.len()], mask), &old.entropy))
        };
        metrics.set("actor/entropy", masks.each().zip(old).flat_map(weighed).sum());
    }
}
