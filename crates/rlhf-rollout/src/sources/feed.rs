//! What every source does: take the next rows of the data, and make a batch of their episodes.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rlhf_data::{Batch, Episode, Example, Tokenizer};
use rlhf_settings::Settings;
use rlhf_track::Step;

use crate::dataset::Dataset;
use crate::order::Order;
use crate::rewards::{Rewards, Round};

pub struct Feed<'a> {
    pub data: Dataset,
    pub order: Order,
    pub settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
    /// What the objective asks of a batch.
    pub needs_scores: bool,
    pub needs_groups: bool,
    pub needs_baselines: bool,
}

impl Feed<'_> {
    /// With their epoch.
    pub(super) fn take(&mut self, step: &mut Step) -> Result<(usize, Vec<Arc<Example>>)> {
        step.enter("gen")?;
        let (epoch, rows) = self.order.draw().context("the data has run out")?;
        Ok((epoch, self.data.examples(&rows)?))
    }

    /// Scores and shapes a batch. If there are `greedy` responses, their scores become its baselines.
    pub(super) fn score(
        &self,
        mut batch: Batch,
        mut greedy: Vec<Episode>,
        rewards: &mut Rewards,
        step: &mut Step,
    ) -> Result<Batch> {
        if !self.needs_scores {
            batch.episodes.iter_mut().for_each(Episode::forget_text);
            return Ok(batch);
        }
        step.enter("reward")?;
        let mut score = |episodes: &mut Vec<Episode>| {
            let unscored = episodes.iter().filter(|episode| episode.example.row.reward.is_none()).count();
            let mut round = Round::training(&self.settings.reward, step.number - 1, unscored);
            let mut metrics = rewards.score(episodes, self.tokenizer, &mut round)?;
            // An episode that failed before its first turn has nothing that a score could teach.
            episodes.retain(|episode| !episode.tokens.is_empty());
            rewards.shape(episodes, self.tokenizer, self.settings.data.max_response_length, &mut metrics)?;
            anyhow::Ok((metrics, round.failed))
        };
        let sizes = group_sizes(&batch.episodes);
        let episodes = &mut batch.episodes;
        (batch.metrics, batch.failures) = score(episodes)?;
        if !greedy.is_empty() {
            // Shaped like the rewards that they are compared with.
            batch.failures += score(&mut greedy)?.1;
            let baselines: HashMap<_, _> =
                greedy.iter().map(|each| (each.example.index, each.score.shaped() as f32)).collect();
            episodes.iter_mut().for_each(|each| each.score.baseline = baselines.get(&each.example.index).copied());
            episodes.retain(|episode| episode.score.baseline.is_some());
        }
        if self.needs_groups {
            // Left alone by failed rewards, a response would get its raw reward as its advantage.
            let left = group_sizes(episodes);
            episodes.retain(|episode| left[&episode.group] > 1 || sizes[&episode.group] == 1);
        }
        ensure!(!episodes.is_empty(), "failed rewards left no group to train on; mend the reward");
        episodes.iter_mut().for_each(Episode::forget_text);
        Ok(Batch { is_scored: true, ..batch })
    }
}

fn group_sizes(episodes: &[Episode]) -> HashMap<(usize, u64), usize> {
    let mut sizes = HashMap::new();
    episodes.iter().for_each(|episode| *sizes.entry(episode.group).or_default() += 1);
    sizes
}
