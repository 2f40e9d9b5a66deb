//! A step's metrics about its rewards, advantages and values, under verl's names.

use rlhf_core::Needs;
use rlhf_data::{group_numbers, grouped, has_signal};
use rlhf_track::Metrics;
use rlhf_track::statistics::{mean, variance};

use super::Ppo;
use super::experience::Experience;
use crate::advice::SIGNAL;
use crate::loss::{Aggregator, weigh};
use crate::passes::{Column, Flat};

impl Ppo<'_> {
    pub(super) fn describe(&self, experience: &Experience, metrics: &mut Metrics) {
        let (Experience { batch, masks, rewards, .. }, episodes) = (experience, &experience.batch.episodes);
        let trained = |column: &Column<f32>| -> Vec<f64> {
            column.iter().enumerate().flat_map(|(at, values)| experience.trained(at, values.iter().copied())).collect()
        };
        let (returns, values) = (trained(&experience.returns), trained(&experience.values));
        let totals = batch.spans().into_iter().map(|span| rewards[span].iter().flatten().copied().map(f64::from).sum());
        metrics.summarise("critic/rewards", &totals.collect::<Vec<_>>());
        metrics.summarise("critic/advantages", &trained(&experience.advantages));
        metrics.summarise("critic/returns", &returns);
        metrics.summarise("critic/values", &values);
        if values.len() > 1 {
            let errors: Vec<f64> = returns.iter().zip(&values).map(|(target, value)| target - value).collect();
            metrics.set("critic/vf_explained_var", 1.0 - variance(&errors) / (variance(&returns) + 1e-5));
        }

        // An estimator that knows no groups compares the whole batch.
        let numbers = if self.algorithm.advantage_needs(Needs::GROUPS) {
            group_numbers(episodes)
        } else {
            vec![0; episodes.len()]
        };
        let groups = grouped(numbers, episodes.iter().map(|episode| episode.score.shaped()));
        metrics.set(SIGNAL, mean(&groups.iter().map(|rewards| has_signal(rewards).into()).collect::<Vec<_>>()));

        // Here verl leaves wholly masked sequences out of the count.
        let (flat, sequences) = (Flat::all(masks), masks.iter().filter(|mask| mask.contains(&true)).count());
        let weights = Aggregator { sequences, ..self.actor.aggregator(&flat) }.weights(&flat.offsets, &flat.mask);
        metrics.set("actor/entropy", weigh(&weights, &flat.gather_by(&experience.old, |stats| stats.entropy)).sum());
    }
}
