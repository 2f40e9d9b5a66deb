//! A source whose responses are stored in the dataset: trajectories, demonstrations or preference pairs.

use anyhow::Result;
use rlhf_data::{Batch, Episode, RowKind};
use rlhf_model::Model;
use rlhf_rewards::Rewards;
use rlhf_track::StepContext;

use super::Source;
use super::feed::DataFeed;
use crate::order::BatchOrder;

pub struct OfflineSource<'a>(pub DataFeed<'a>);

impl Source for OfflineSource<'_> {
    fn next(&mut self, _: &Model, rewards: &mut Rewards, step: &mut StepContext) -> Result<Batch> {
        let feed = &mut self.0;
        let (epoch, examples) = feed.next_examples(step)?;
        let mut episodes = Vec::with_capacity(examples.len());
        for example in examples {
            let group = (feed.order.position, feed.data.group_key(example.index));
            episodes.push(Episode { group, ..Episode::stored(example, feed.tokenizer)? });
        }
        let per_row = if feed.settings.objective.shape() == RowKind::Pairs { 2 } else { 1 };
        feed.score(Batch { episodes, per_row, epoch, ..Batch::default() }, Vec::new(), rewards, step)
    }

    /// Warns when the policy has moved so far from the one that sampled the data that few samples still carry weight.
    fn report(&mut self, step: &mut StepContext) {
        let minimum = self.0.settings.guard.min_sample_size;
        if let Some(size) = step.metrics.get("rollout_corr/rollout_is_eff_sample_size")
            && size < minimum
        {
            let message = format!(
                "the stored data has gone stale: its effective sample size is {size:.2}, below \
                 guard.min_sample_size={minimum}. Stop here, and sample new data from this model with `rlhf rollout`"
            );
            step.events.raise("stale", message);
        }
    }

    fn order(&mut self) -> &mut BatchOrder {
        &mut self.0.order
    }
}
