//! A sampled episode in the compact form that is sent between ranks and threads. Checkpoints of asynchronous rollouts
//! store it too, so its serialized field names must not change.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::{Conversation, Episode, Example, PolicyStats, SamplingRecord, StatsLevel, Tokenizer, TurnSpan};
use rlhf_model::{Completion, SampledToken};
use serde::{Deserialize, Serialize};

use crate::roles::split_by_role;
use crate::task::FinishedEpisode;

#[derive(Clone, Serialize, Deserialize)]
pub struct SampledEpisode {
    /// The index of the episode's example in the batch.
    #[serde(rename = "example")]
    pub example_index: usize,
    /// There is usually one sequence. An agent that rewrites its history has several, and one that fails at once has
    /// none.
    sequences: Vec<SampledSequence>,
    conversation: Option<Box<Conversation>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SampledSequence {
    /// `None` stands for the example's own prompt.
    prompt: Option<Vec<u32>>,
    /// The tokens after the prompt.
    ids: Vec<u32>,
    /// Whether each of those tokens is trained on.
    mask: Vec<bool>,
    #[serde(rename = "drawn")]
    sampling: SamplingRecord,
    truncated: bool,
    /// Versions 1 and 2 of `ahead.cbor` do not have these.
    #[serde(default)]
    turns: Vec<TurnSpan>,
}

impl SampledEpisode {
    pub fn single_turn(example_index: usize, completion: Completion, stats_level: StatsLevel) -> Self {
        let tokens = completion.tokens.iter().map(|sampled| (sampled.token, Some(*sampled)));
        let sequence = SampledSequence::new(tokens, completion.truncated, stats_level);
        Self { example_index, sequences: vec![sequence], conversation: None }
    }

    pub fn multi_turn(
        example_index: usize,
        example: &Example,
        episode: FinishedEpisode,
        stats_level: StatsLevel,
    ) -> Self {
        let mut sequences = Vec::with_capacity(episode.sequences.len());
        for recorded in episode.sequences {
            let mut sequence = SampledSequence::new(recorded.tokens.iter().copied(), recorded.truncated, stats_level);
            sequence.turns = recorded.turns;
            if recorded.prompt != example.prompt {
                sequence.prompt = Some(recorded.prompt);
            }
            sequences.push(sequence);
        }
        Self { example_index, sequences, conversation: Some(episode.conversation.into()) }
    }

    /// Converts an episode back, without its conversation. Its example counts as the first of its batch.
    pub fn of(episode: &Episode) -> Self {
        let to_sampled = |sequence: &Episode| SampledSequence {
            prompt: Some(sequence.example.prompt.clone()),
            ids: sequence.tokens.clone(),
            mask: sequence.mask.clone(),
            sampling: sequence.sampling.clone().unwrap_or(SamplingRecord::new(Vec::new(), PolicyStats::default())),
            truncated: sequence.truncated,
            turns: sequence.turns.clone(),
        };
        Self { example_index: 0, sequences: episode.sequences().map(to_sampled).collect(), conversation: None }
    }

    pub fn has_failed(&self) -> bool {
        self.conversation.as_ref().is_some_and(|conversation| conversation.failure.is_some())
    }

    pub fn into_episode(mut self, examples: &[Arc<Example>], tokenizer: &Tokenizer) -> Result<Episode> {
        let example =
            examples.get(self.example_index).context("a sampled episode refers to a row that is not in the batch")?;
        let last = self
            .sequences
            .pop()
            .unwrap_or_else(|| SampledSequence::new(std::iter::empty(), false, StatsLevel::Nothing));
        let earlier = self.sequences.into_iter().map(|sequence| sequence.into_episode(example, tokenizer));
        Ok(Episode {
            earlier_sequences: earlier.collect::<Result<_>>()?,
            conversation: self.conversation.map(Into::into),
            ..last.into_episode(example, tokenizer)?
        })
    }
}

impl SampledSequence {
    /// Only the tokens that come with a sampling record are trained on.
    fn new(
        tokens: impl Iterator<Item = (u32, Option<SampledToken>)> + Clone,
        truncated: bool,
        stats_level: StatsLevel,
    ) -> Self {
        let records = tokens.clone().map(|(_, record)| record);
        let token_stats = records.clone().map(|record| record.map_or([0.0; 3], |sampled| sampled.stats.of_policy()));
        let log_probs = records.clone().map(|record| record.map_or(0.0, |sampled| sampled.drawn_log_prob));
        Self {
            prompt: None,
            ids: tokens.map(|(id, _)| id).collect(),
            mask: records.map(|record| record.is_some()).collect(),
            sampling: SamplingRecord::new(log_probs.collect(), PolicyStats::new(token_stats, stats_level)),
            truncated,
            turns: Vec::new(),
        }
    }

    fn into_episode(self, example: &Arc<Example>, tokenizer: &Tokenizer) -> Result<Episode> {
        let example = match self.prompt {
            Some(prompt) => {
                Arc::new(Example { index: example.index, row: example.row.clone(), prompt, ..Example::default() })
            }
            None => example.clone(),
        };
        let episode = Episode::new(&example, self.ids, self.truncated, tokenizer)?;
        Ok(Episode { mask: self.mask, sampling: Some(self.sampling), turns: self.turns, ..episode })
    }
}

/// Joins sampled episodes to the examples of their batch, and decodes their text. If the agent scores roles, each role
/// gets an episode of its own.
pub fn into_episodes(
    sampled: Vec<SampledEpisode>,
    examples: &[Arc<Example>],
    tokenizer: &Tokenizer,
) -> Result<Vec<Episode>> {
    let episodes =
        sampled.into_iter().map(|episode| episode.into_episode(examples, tokenizer)).collect::<Result<_>>()?;
    split_by_role(episodes, tokenizer)
}
