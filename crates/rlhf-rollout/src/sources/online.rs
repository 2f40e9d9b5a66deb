//! A source that samples each batch from the current policy.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Batch, Example, RandomStream};
use rlhf_host::Instance;
use rlhf_model::{Model, SampledRoutes, Sampling};
use rlhf_rewards::{Rewards, too_many_failures};
use rlhf_track::StepContext;
use serde::{Deserialize, Serialize};

use super::Source;
use super::feed::DataFeed;
use crate::order::BatchOrder;
use crate::sampled_episode::{SampledEpisode, into_episodes};
use crate::sampler::Sampler;

pub struct OnlineSource<'a> {
    pub feed: DataFeed<'a>,
    pub sampler: Sampler,
}

/// A batch of prompts to sample episodes for.
pub(super) struct RolloutRequest {
    examples: Vec<Arc<Example>>,
    /// The batch's number in the run, counted from 1. It is part of the key of every random stream.
    batch_number: usize,
    seed: u64,
    needs_baselines: bool,
    is_asynchronous: bool,
}

/// The unscored episodes of one batch. Checkpoints store this, so its serialized field names must not change.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Rollout {
    #[serde(rename = "responses")]
    episodes: Vec<SampledEpisode>,
    /// One greedy episode for each prompt, if the advantage estimator needs baselines.
    greedy: Vec<SampledEpisode>,
    /// The experts that the sampler chose, for route replay. Version 1 of `ahead.cbor` does not have them.
    #[serde(default)]
    routes: SampledRoutes,
}

impl Rollout {
    /// Whether so many episodes have failed that scoring them would stop the run.
    pub fn has_too_many_failures(&self, max_failed: f64) -> bool {
        let failed = self.episodes.iter().filter(|episode| episode.has_failed()).count();
        too_many_failures(failed, self.episodes.len(), max_failed)
    }
}

impl RolloutRequest {
    pub fn new(feed: &DataFeed, examples: Vec<Arc<Example>>, batch_number: usize) -> Self {
        Self {
            examples,
            batch_number,
            seed: feed.settings.seed,
            needs_baselines: feed.needs_baselines,
            is_asynchronous: feed.settings.rollout.lag > 0,
        }
    }

    pub fn sample(&self, sampler: &Sampler, policy: &Model) -> Result<Rollout> {
        let sampler = sampler.at_step(self.batch_number);
        let key = |row, sample| RandomStream::Sampling.key(self.seed, self.batch_number, row, sample);
        // On the CPU and with the same weights, the trainer computes the same bits as the sampler, and so picks the
        // same experts without route replay.
        let may_route_differently = self.is_asynchronous || policy.kernels().gpu().is_some();
        let record_routes = may_route_differently && policy.config().routers > 0;
        let (episodes, routes) = sampler.sample(policy, &self.examples, key, "sampling", record_routes)?;
        let mut greedy = Vec::new();
        if self.needs_baselines {
            let greedy_sampler = sampler.with_sampling(Sampling::GREEDY, 1);
            (greedy, _) = greedy_sampler.sample(policy, &self.examples, |_, _| [0; 4], "greedy baseline", false)?;
        }
        Ok(Rollout { episodes, greedy, routes })
    }
}

impl OnlineSource<'_> {
    /// Turns the rollout for `request` into a scored batch.
    pub(super) fn score_rollout(
        &mut self,
        request: &RolloutRequest,
        rollout: Rollout,
        epoch: usize,
        rewards: &mut Rewards,
        step: &mut StepContext,
    ) -> Result<Batch> {
        let mut episodes = into_episodes(rollout.episodes, &request.examples, self.feed.tokenizer)?;
        let greedy = into_episodes(rollout.greedy, &request.examples, self.feed.tokenizer)?;
        // Dynamic sampling merges batches, so a group is identified by its batch as well as its row.
        for episode in &mut episodes {
            episode.group.0 = request.batch_number;
        }
        let routes = rollout.routes.into_table();
        let mut batch = Batch { episodes, epoch, routes, ..Batch::default() };
        batch.per_row = self.sampler.n * batch.groups_per_row();
        let mut batch = self.feed.score(batch, greedy, rewards, step)?;
        let DataFeed { curriculum, data, tokenizer, .. } = &mut self.feed;
        if let Some(curriculum) = curriculum {
            curriculum.record_and_replay(&mut batch, request.batch_number, data, tokenizer)?;
        }
        Ok(batch)
    }
}

impl Source for OnlineSource<'_> {
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut StepContext) -> Result<Batch> {
        let (epoch, examples) = self.feed.next_examples(step)?;
        let request = RolloutRequest::new(&self.feed, examples, self.feed.order.position);
        let rollout = request.sample(&self.sampler, policy)?;
        self.score_rollout(&request, rollout, epoch, rewards, step)
    }

    fn report(&mut self, step: &mut StepContext) {
        self.sampler.report(&mut step.metrics);
    }

    fn order(&mut self) -> &mut BatchOrder {
        &mut self.feed.order
    }

    fn curriculum(&mut self) -> Option<&mut Instance> {
        self.feed.curriculum.as_mut().map(|curriculum| &mut curriculum.plugin)
    }
}
