//! The two steps that every source shares: taking the next rows of the dataset, and scoring their episodes.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rlhf_data::{Batch, Episode, Example, Tokenizer};
use rlhf_rewards::{Rewards, ScoringRound};
use rlhf_settings::Settings;
use rlhf_track::{Metrics, StepContext};

use super::curriculum::Curriculum;
use crate::dataset::Dataset;
use crate::order::BatchOrder;

pub struct DataFeed<'a> {
    pub data: Dataset,
    pub order: BatchOrder,
    pub curriculum: Option<Curriculum>,
    pub settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
    /// Whether the objective uses rewards.
    pub needs_scores: bool,
    /// Whether the advantage estimator compares the episodes of a group, as GRPO does.
    pub needs_groups: bool,
    /// Whether the advantage estimator needs the reward of a greedy response to each prompt, as ReMax does.
    pub needs_baselines: bool,
}

impl DataFeed<'_> {
    /// Moves on to the next batch, and returns its epoch and position.
    pub(super) fn advance(&mut self, step: &mut StepContext) -> Result<(usize, usize)> {
        step.enter("gen")?;
        let position = self.order.position;
        let (epoch, _) = self.order.next_batch().context("the data has run out")?;
        Ok((epoch, position))
    }

    /// Chooses the rows of the batch at `position`. Every rank must call this.
    pub(super) fn select_rows(&mut self, position: usize) -> Result<Vec<usize>> {
        let (_, rows) = self.order.peek(position);
        match &mut self.curriculum {
            Some(curriculum) => curriculum.select(position + 1, &rows),
            None => Ok(rows),
        }
    }

    /// Takes the next batch of rows, and returns its epoch and examples.
    pub(super) fn next_examples(&mut self, step: &mut StepContext) -> Result<(usize, Vec<Arc<Example>>)> {
        let (epoch, position) = self.advance(step)?;
        let rows = self.select_rows(position)?;
        Ok((epoch, self.examples(&rows)?))
    }

    pub(super) fn examples(&self, rows: &[usize]) -> Result<Vec<Arc<Example>>> {
        let examples = self.data.examples(rows)?;
        ensure!(
            !examples.is_empty(),
            "every row of a batch from {} is too long; raise data.max_prompt_length",
            self.data.name
        );
        Ok(examples)
    }

    /// Scores and shapes a batch. If there are `greedy` episodes, their rewards become the baselines of their prompts.
    pub(super) fn score(
        &self,
        mut batch: Batch,
        mut greedy: Vec<Episode>,
        rewards: &mut Rewards,
        step: &mut StepContext,
    ) -> Result<Batch> {
        if !self.needs_scores {
            batch.episodes.iter_mut().for_each(Episode::clear_text);
            return Ok(batch);
        }
        step.enter("reward")?;
        let policy_steps = step.number - 1;
        let episodes = &mut batch.episodes;
        let original_sizes = group_sizes(episodes);
        (batch.metrics, batch.failures) = self.score_and_shape(episodes, rewards, policy_steps)?;
        if !greedy.is_empty() {
            // Baselines are shaped too, like the rewards that they are compared with.
            let (_, greedy_failures) = self.score_and_shape(&mut greedy, rewards, policy_steps)?;
            batch.failures += greedy_failures;
            set_baselines(episodes, &greedy);
        }
        if self.needs_groups {
            // If failures have left an episode alone in its group, its advantage would be its raw reward. It is
            // dropped.
            let sizes = group_sizes(episodes);
            episodes.retain(|episode| sizes[&episode.group] > 1 || original_sizes[&episode.group] == 1);
        }
        ensure!(!episodes.is_empty(), "failed rewards left no group to train on; fix the reward");
        episodes.iter_mut().for_each(Episode::clear_text);
        batch.is_scored = true;
        Ok(batch)
    }

    /// Returns the metrics of the rewards and shapers, and the number of episodes whose reward failed.
    fn score_and_shape(
        &self,
        episodes: &mut Vec<Episode>,
        rewards: &mut Rewards,
        policy_steps: usize,
    ) -> Result<(Metrics, usize)> {
        let unscored = episodes.iter().filter(|episode| episode.example.row.reward.is_none()).count();
        let mut round = ScoringRound::training(&self.settings.reward, policy_steps, unscored);
        let mut metrics = rewards.score(episodes, self.tokenizer, &mut round)?;
        // An episode that failed before its first turn has no tokens to train on.
        episodes.retain(|episode| !episode.tokens.is_empty());
        rewards.shape(episodes, self.tokenizer, self.settings.data.max_response_length, &mut metrics)?;
        Ok((metrics, round.failed))
    }
}

/// Gives each episode the reward of its prompt's greedy episode as a baseline, and drops the episodes that have none.
fn set_baselines(episodes: &mut Vec<Episode>, greedy: &[Episode]) {
    let baselines: HashMap<u64, f32> =
        greedy.iter().map(|episode| (episode.group.1, episode.score.shaped() as f32)).collect();
    for episode in episodes.iter_mut() {
        episode.score.baseline = baselines.get(&episode.group.1).copied();
    }
    episodes.retain(|episode| episode.score.baseline.is_some());
}

fn group_sizes(episodes: &[Episode]) -> HashMap<(usize, u64), usize> {
    let mut sizes = HashMap::new();
    for episode in episodes {
        *sizes.entry(episode.group).or_default() += 1;
    }
    sizes
}
