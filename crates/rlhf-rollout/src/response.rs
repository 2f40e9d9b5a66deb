//! What was drawn for a prompt, as it travels between ranks and threads. Checkpoints hold it too, so its fields are a
//! stored format.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::{Conversation, Detail, Drawn, Episode, Example, PolicyStats, Tokenizer};
use rlhf_model::{Completion, SampledToken};
use serde::{Deserialize, Serialize};

use crate::completion::Sequence;
use crate::task::Played;

#[derive(Clone, Serialize, Deserialize)]
pub struct Response {
    /// Its place in the batch.
    pub example: usize,
    /// One, unless an agent rewrote its history or failed at once.
    sequences: Vec<Tokens>,
    conversation: Option<Box<Conversation>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Tokens {
    /// If it is not the example's.
    prompt: Option<Vec<u32>>,
    ids: Vec<u32>,
    mask: Vec<bool>,
    drawn: Drawn,
    truncated: bool,
}

impl Response {
    pub fn sampled(example: usize, Completion { tokens, truncated }: Completion, detail: Detail) -> Self {
        let tokens = tokens.iter().map(|drawn| (drawn.token, Some(*drawn)));
        Self { example, sequences: vec![Tokens::new(tokens, truncated, detail)], conversation: None }
    }

    pub fn has_failed(&self) -> bool {
        self.conversation.as_ref().is_some_and(|conversation| conversation.failure.is_some())
    }

    pub fn played(at: usize, example: &Example, (sequences, conversation): Played, detail: Detail) -> Self {
        let of = |Sequence { prompt, tokens, truncated }| Tokens {
            prompt: Some(prompt).filter(|prompt| *prompt != example.prompt),
            ..Tokens::new(tokens.iter().copied(), truncated, detail)
        };
        Self {
            example: at,
            sequences: sequences.into_iter().map(of).collect(),
            conversation: Some(conversation.into()),
        }
    }
}

impl Tokens {
    /// Only those that come with their draw are trained on.
    fn new(tokens: impl Iterator<Item = (u32, Option<SampledToken>)> + Clone, truncated: bool, detail: Detail) -> Self {
        let draws = tokens.clone().map(|(_, drawn)| drawn);
        let stats = PolicyStats::new(draws.clone().map(|it| it.map_or([0.0; 3], |it| it.stats.of_policy())), detail);
        let drawn = Drawn::new(draws.clone().map(|it| it.map_or(0.0, |it| it.drawn_log_prob)).collect(), stats);
        Self {
            prompt: None,
            ids: tokens.map(|(id, _)| id).collect(),
            mask: draws.map(|it| it.is_some()).collect(),
            drawn,
            truncated,
        }
    }

    fn into_episode(self, example: &Arc<Example>, tokenizer: &Tokenizer) -> Result<Episode> {
        let Self { prompt, ids, mask, drawn, truncated } = self;
        let other =
            |prompt| Arc::new(Example { index: example.index, row: example.row.clone(), prompt, ..Example::default() });
        let example = prompt.map_or_else(|| example.clone(), other);
        Ok(Episode { mask, drawn: Some(drawn), ..Episode::new(&example, ids, truncated, tokenizer)? })
    }
}

pub fn into_episodes(
    responses: Vec<Response>,
    examples: &[Arc<Example>],
    tokenizer: &Tokenizer,
) -> Result<Vec<Episode>> {
    let episode = |Response { example, mut sequences, conversation }| {
        let example = examples.get(example).context("a response is to a row that the batch lacks")?;
        let last = sequences.pop().unwrap_or_else(|| Tokens::new(std::iter::empty(), false, Detail::Nothing));
        let earlier = sequences.into_iter().map(|it| it.into_episode(example, tokenizer)).collect::<Result<_>>()?;
        Ok(Episode { earlier, conversation: conversation.map(Into::into), ..last.into_episode(example, tokenizer)? })
    };
    responses.into_iter().map(episode).collect()
}
