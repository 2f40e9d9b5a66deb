//! Episodes that the policy samples as it is now.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Batch, Draws, Example};
use rlhf_model::{Model, SampledRoutes, Sampling};
use rlhf_track::Step;
use serde::{Deserialize, Serialize};

use super::Source;
use super::feed::Feed;
use crate::order::Order;
use crate::response::{Response, into_episodes};
use crate::rewards::Rewards;
use crate::sampler::Sampler;

pub struct Sampled<'a> {
    pub feed: Feed<'a>,
    pub sampler: Sampler,
}

/// A batch to sample for.
pub(super) struct Prompts {
    pub examples: Vec<Arc<Example>>,
    /// The batches that have been drawn once this one has, by which its random numbers are keyed.
    position: usize,
    seed: u64,
    needs_baselines: bool,
    lags: bool,
}

/// What was sampled for one, with any greedy baselines.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Answers {
    responses: Vec<Response>,
    greedy: Vec<Response>,
    /// Of the responses, for the trainer to replay. Version 1 of `ahead.cbor` has none.
    #[serde(default)]
    routes: SampledRoutes,
}

impl Answers {
    pub fn would_stop_the_run(&self, max_failed: f64) -> bool {
        let failed = self.responses.iter().filter(|response| response.has_failed()).count();
        failed == self.responses.len() || failed as f64 > max_failed * self.responses.len() as f64
    }
}

impl Prompts {
    pub fn new(feed: &Feed, examples: Vec<Arc<Example>>, position: usize) -> Self {
        Self {
            examples,
            position,
            seed: feed.settings.seed,
            needs_baselines: feed.needs_baselines,
            lags: feed.settings.rollout.lag > 0,
        }
    }

    pub fn answer(&self, sampler: &Sampler, policy: &Model) -> Result<Answers> {
        let key = |row, sample| Draws::Sampling.key(self.seed, self.position, row, sample);
        let draw = || sampler.draw(policy, &self.examples, key, "sampling");
        // With the sampler's weights and its very bits, as on the CPU, the trainer chooses the same experts by itself.
        let may_differ = self.lags || policy.kernels().gpu().is_some();
        let (responses, routes) =
            if may_differ { policy.record_routes(draw)? } else { (draw()?, SampledRoutes::default()) };
        let greedy =
            || sampler.with(Sampling::GREEDY, 1).draw(policy, &self.examples, |_, _| [0; 4], "greedy baseline");
        Ok(Answers { responses, greedy: if self.needs_baselines { greedy()? } else { Vec::new() }, routes })
    }
}

impl Sampled<'_> {
    /// Takes the next rows, and scores what `answer` gives for them. The `policy` gets the routes to replay.
    pub(super) fn batch(
        &mut self,
        policy: &Model,
        rewards: &mut Rewards,
        step: &mut Step,
        answer: impl FnOnce(&mut Self, &Prompts) -> Result<Answers>,
    ) -> Result<Batch> {
        let (epoch, examples) = self.feed.take(step)?;
        let prompts = Prompts::new(&self.feed, examples, self.feed.order.position);
        let Answers { responses, greedy, routes } = answer(self, &prompts)?;
        policy.replay_routes(routes);
        let [episodes, greedy] =
            [responses, greedy].map(|it| into_episodes(it, &prompts.examples, self.feed.tokenizer));
        let mut batch = Batch { episodes: episodes?, per_row: self.sampler.n, epoch, ..Batch::default() };
        batch.episodes.iter_mut().for_each(|episode| episode.group.0 = prompts.position);
        self.feed.score(batch, greedy?, rewards, step)
    }
}

impl Source for Sampled<'_> {
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut Step) -> Result<Batch> {
        self.batch(policy, rewards, step, |this, prompts| prompts.answer(&this.sampler, policy))
    }

    fn report(&mut self, step: &mut Step) {
        self.sampler.report(&mut step.metrics);
    }

    fn order(&mut self) -> &mut Order {
        &mut self.feed.order
    }
}
