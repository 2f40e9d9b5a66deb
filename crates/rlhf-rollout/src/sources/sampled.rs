//! Episodes that the policy samples as it is now.

use anyhow::Result;
use rlhf_data::{Batch, Draws};
use rlhf_model::{Model, Sampling};
use rlhf_track::Step;

use super::Source;
use super::feed::Feed;
use crate::order::Order;
use crate::rewards::Rewards;
use crate::sampler::Sampler;

pub struct Sampled<'a> {
    pub feed: Feed<'a>,
    pub sampler: Sampler,
}

impl Source for Sampled<'_> {
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut Step) -> Result<Batch> {
        let Self { feed, sampler } = self;
        let ((epoch, examples), position) = (feed.take(step)?, feed.order.position);
        let key = |row, sample| Draws::Sampling.key(feed.settings.seed, position, row, sample);
        let mut episodes = sampler.respond(policy, &examples, key, "sampling")?;
        episodes.iter_mut().for_each(|episode| episode.group.0 = position);
        let greedy = || sampler.with(Sampling::GREEDY, 1).respond(policy, &examples, |_, _| [0; 4], "greedy baseline");
        let greedy = if feed.needs_baselines { greedy()? } else { Vec::new() };
        feed.score(Batch { episodes, per_row: sampler.n, epoch, ..Batch::default() }, greedy, rewards, step)
    }

    fn report(&mut self, step: &mut Step) {
        self.sampler.report(&mut step.metrics);
    }

    fn order(&mut self) -> &mut Order {
        &mut self.feed.order
    }
}
