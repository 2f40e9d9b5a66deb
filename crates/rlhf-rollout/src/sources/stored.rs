//! Episodes whose responses are in the data.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Batch, Episode, Example, Shape};
use rlhf_model::Model;
use rlhf_track::Step;

use super::Source;
use super::feed::Feed;
use crate::order::Order;
use crate::rewards::Rewards;

pub struct Stored<'a>(pub Feed<'a>);

impl Source for Stored<'_> {
    fn next(&mut self, _: &Model, rewards: &mut Rewards, step: &mut Step) -> Result<Batch> {
        let Self(feed) = self;
        let (epoch, examples) = feed.take(step)?;
        let episode = |example: Arc<Example>| {
            let group = (feed.order.position, feed.data.group(example.index));
            Ok(Episode { group, ..Episode::stored(example, feed.tokenizer)? })
        };
        let per_row = if feed.settings.objective.shape() == Shape::Pairs { 2 } else { 1 };
        let episodes = examples.into_iter().map(episode).collect::<Result<_>>()?;
        feed.score(Batch { episodes, per_row, epoch, ..Batch::default() }, Vec::new(), rewards, step)
    }

    fn report(&mut self, step: &mut Step) {
        let least = self.0.settings.guard.min_sample_size;
        if let Some(size) = step.metrics.get("rollout_corr/rollout_is_eff_sample_size").filter(|&size| size < least) {
            let message = format!(
                "the stored data has gone stale: its effective sample size is {size:.2}, below \
                 guard.min_sample_size={least}. Stop here, and sample anew from this model with `rlhf rollout`"
            );
            step.events.raise("stale", message);
        }
    }

    fn order(&mut self) -> &mut Order {
        &mut self.0.order
    }
}
