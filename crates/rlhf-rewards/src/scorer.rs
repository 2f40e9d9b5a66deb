//! The kinds of reward, and how the work of one reward is divided among the ranks.

use anyhow::{Result, bail};
use rlhf_data::{Episode, Tokenizer, dense_group_ids};
use rlhf_dist::ProcessGroup;

use crate::endpoint::RewardEndpoint;
use crate::function::PythonReward;
use crate::judge::Judge;
use crate::outcomes::{Outcomes, RewardOutput};
use crate::plugin::PluginReward;
use crate::reward_model::ClassifierReward;

pub enum Scorer {
    Plugin(PluginReward),
    Function(PythonReward),
    Model(Box<ClassifierReward>),
    Endpoint(RewardEndpoint),
    Judge(Judge),
    /// The score that the agent or the environment gave while the episode ran.
    Task,
}

pub(crate) struct ScoringContext<'a> {
    pub world: ProcessGroup,
    pub tokenizer: &'a Tokenizer,
    /// The number of training steps that the policy had taken when it sampled the batch.
    pub policy_steps: usize,
    /// Scoring may stop early once more than this many episodes have failed.
    pub max_failures: usize,
}

/// An episode's index in the batch, with its reward or the message of the failure.
type IndexedOutcome = (usize, Result<RewardOutput, String>);

impl Scorer {
    pub(crate) fn applies_to(&self, episode: &Episode) -> bool {
        let conversation = episode.conversation.as_deref();
        match self {
            Self::Task => conversation.is_some_and(|conversation| conversation.score.is_some()),
            // An agent's own score replaces all other rewards.
            _ => conversation.is_none_or(|conversation| !conversation.is_score_whole),
        }
    }

    /// Returns how many ranks may run this scorer.
    fn max_ranks(&mut self) -> Result<usize> {
        match self {
            Self::Plugin(reward) => {
                // Only the first rank's state is checkpointed, so a plugin with state must see every response there.
                let has_state = reward.has_state()?;
                Ok(if has_state { 1 } else { usize::MAX })
            }
            Self::Function(function) if function.takes_batches() => Ok(1),
            Self::Judge(judge) => Ok(judge.concurrency),
            _ => Ok(usize::MAX),
        }
    }

    /// Divides the episodes at `indices` among the ranks, scores them, and all-gathers the outcomes in batch order.
    /// Outcomes are missing only if too many episodes have failed.
    pub(crate) fn score(
        &mut self,
        batch: &[Episode],
        mut indices: Vec<usize>,
        context: &ScoringContext,
    ) -> Result<Vec<IndexedOutcome>> {
        let group = match self {
            Self::Model(model) => model.data_parallel_group().unwrap_or(context.world),
            _ => context.world,
        };
        let rank_count = group.broadcast_from_leader(|| self.max_ranks())?.min(group.size());
        if matches!(self, Self::Judge(judge) if judge.compares_groups) {
            // All responses to a prompt go to the same rank.
            let prompt_numbers = dense_group_ids(batch);
            indices.retain(|&index| prompt_numbers[index] as usize % rank_count == group.rank());
        } else {
            indices.retain(|&index| index % rank_count == group.rank());
        }

        let episodes: Vec<&Episode> = indices.iter().map(|&index| &batch[index]).collect();
        let outcomes = Outcomes::new(episodes.len(), context.max_failures);
        let tokenizer = context.tokenizer;
        match self {
            Self::Plugin(reward) => {
                // If a plugin hangs on one rank, every rank must fail, because saving a checkpoint needs them all.
                let failure = reward.score(&episodes, tokenizer, &outcomes).err().map(|error| format!("{error:#}"));
                if let Some(failure) = group.all_gather_object(failure)?.into_iter().flatten().next() {
                    bail!(failure);
                }
            }
            Self::Function(function) => function.score(&episodes, context.policy_steps, tokenizer, &outcomes)?,
            Self::Model(model) => model.score(&episodes, tokenizer, &outcomes)?,
            Self::Endpoint(endpoint) => endpoint.score(&episodes, &outcomes)?,
            Self::Judge(judge) => judge.score(&episodes, rank_count, tokenizer, &outcomes)?,
            Self::Task => {
                let scores = episodes.iter().filter_map(|episode| episode.conversation.as_ref()?.score.as_ref());
                for (index, score) in scores.enumerate() {
                    outcomes.record(index, RewardOutput::from_json(score));
                }
            }
        }

        let mut local: Vec<IndexedOutcome> = Vec::new();
        for (index, outcome) in indices.into_iter().zip(outcomes.finish()) {
            if let Some(outcome) = outcome {
                local.push((index, outcome.map_err(|error| format!("{error:#}"))));
            }
        }
        let mut gathered: Vec<IndexedOutcome> = group.all_gather_object(local)?.into_iter().flatten().collect();
        gathered.sort_by_key(|(index, _)| *index);
        Ok(gathered)
    }
}
