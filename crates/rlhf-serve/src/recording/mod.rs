//! Records an episode's requests and replies as the exact tokens that were sampled.
//!
//! A request that repeats an earlier request and its reply, and adds to them, *continues* that turn. Its prompt is the
//! turn's tokens followed by the tokens of what was added, so sampled tokens are never tokenized again. Any other
//! request starts a new sequence. The turns therefore form trees, and each leaf is the end of one training sequence.

mod sequences;
#[cfg(test)]
mod tests;
mod turn;
mod untrained;

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use rlhf_data::{Example, Tokenizer, stable_hash};
use rlhf_model::StreamKey;

pub use self::sequences::RecordedSequence;
use self::turn::Turn;
use self::untrained::UntrainedRequest;
use crate::error::ApiError;
use crate::generator::FinishReason;
use crate::reply::Reply;
use crate::request::{CompletionRequest, PromptInput};

/// An episode may make this many requests beyond `rollout.max_turns`, or this many in total if that is not set.
/// Abandoned requests do not count as turns, so this is what stops an agent that retries forever.
const MAX_EXTRA_REQUESTS: usize = 1024;
/// Requests that arrive within this time of each other count as concurrent.
const CONCURRENCY_WINDOW: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct EpisodeLimits {
    /// The maximum length of the episode's first prompt, in tokens.
    pub max_prompt_length: usize,
    /// The maximum number of tokens in all replies together. It also limits the tokens after each sequence's first
    /// prompt, which include tool results.
    pub max_response_length: usize,
    /// The maximum length of any sequence, with its prompt.
    pub max_sequence_length: usize,
    pub max_turns: usize,
    pub allows_concurrent_requests: bool,
}

pub struct Recording {
    pub example: Arc<Example>,
    /// The key of the episode's random stream, from which each turn's key is derived.
    pub key: StreamKey,
    limits: EpisodeLimits,
    state: Mutex<RecordingState>,
    /// Each of the episode's requests holds a clone while the engine works on it, so a reference count of 1 means that
    /// the engine has none of them.
    jobs_in_engine: Arc<()>,
}

#[derive(Default)]
struct RecordingState {
    turns: Vec<Turn>,
    untrained_requests: Vec<UntrainedRequest>,
    /// Describes the first limit for which a request was rejected.
    limit_reached: Option<String>,
    last_request: Option<Instant>,
    /// The tokens of all finished replies, whether or not they were delivered.
    sampled_tokens: usize,
}

/// A turn that is waiting for its reply. Dropping it without a reply abandons the turn.
pub struct PendingTurn {
    recording: Arc<Recording>,
    index: usize,
    pub prompt: Vec<u32>,
    pub key: StreamKey,
    /// The maximum length of the reply.
    pub token_budget: usize,
}

impl Recording {
    pub fn new(example: Arc<Example>, key: StreamKey, limits: EpisodeLimits) -> Arc<Self> {
        Arc::new(Self { example, key, limits, state: Mutex::default(), jobs_in_engine: Arc::default() })
    }

    /// Returns an empty recording of the same episode.
    pub fn restarted(&self) -> Arc<Self> {
        Self::new(self.example.clone(), self.key, self.limits)
    }

    fn state(&self) -> MutexGuard<'_, RecordingState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a guard that marks the episode as waiting for the model until it is dropped.
    pub(crate) fn job_guard(&self) -> Arc<()> {
        self.jobs_in_engine.clone()
    }

    /// Returns the number of requests accepted so far, or `None` while the engine is working on one.
    pub fn request_count_if_idle(&self) -> Option<usize> {
        let is_idle = Arc::strong_count(&self.jobs_in_engine) == 1;
        let state = self.state();
        is_idle.then(|| state.turns.len() + state.untrained_requests.len())
    }

    /// Describes the first limit for which a request was rejected, if any was.
    pub fn limit_reached(&self) -> Option<String> {
        self.state().limit_reached.clone()
    }

    /// Whether the last reply that the client received was cut off by the episode's own limit on tokens.
    pub fn ends_at_token_limit(&self) -> bool {
        let state = self.state();
        let last = state.turns.iter().rev().find_map(|turn| Some((turn, turn.delivered_reply()?)));
        last.is_some_and(|(turn, reply)| {
            reply.finish == FinishReason::Length && reply.tokens.len() == turn.token_budget
        })
    }

    /// Adds a turn for a request, or rejects the request if the episode has reached a limit.
    pub(crate) fn begin_turn(
        self: &Arc<Self>,
        request: &CompletionRequest,
        tokenizer: &Tokenizer,
    ) -> Result<PendingTurn, ApiError> {
        let RecordingState { turns, limit_reached, last_request, .. } = &mut *self.state();
        *last_request = Some(Instant::now());
        let mut turn =
            self.new_turn(turns, request, tokenizer).map_err(|error| ApiError::invalid("messages", error))?;
        // The client never received the reply to the attempt that it is retrying, so that is not trained on.
        if request.is_retry
            && let Some(attempt) = turns.iter_mut().rfind(|earlier| earlier.prompt == turn.prompt)
        {
            attempt.is_abandoned = true;
        }
        let token_budget = match self.token_budget(turns, &turn) {
            Ok(budget) => budget,
            Err(limit) => return Err(ApiError::too_long(limit_reached.get_or_insert(limit))),
        };
        turn.token_budget = token_budget;
        // Repeated requests with one prompt get different random streams, and so independent replies.
        while turns.iter().any(|earlier| uses_same_stream(earlier, &turn)) {
            turn.sample_index += 1;
        }
        let key = self.stream_key(&turn);
        let prompt = turn.prompt.clone();
        turns.push(turn);
        Ok(PendingTurn { recording: self.clone(), index: turns.len() - 1, prompt, key, token_budget })
    }

    /// Builds the turn for `request`, which either continues one of `turns` or starts a new sequence.
    fn new_turn(&self, turns: &[Turn], request: &CompletionRequest, tokenizer: &Tokenizer) -> Result<Turn> {
        let input = &request.input;
        let turn = |parent, prompt, root_prompt_length| Turn {
            input: input.clone(),
            parent,
            prompt,
            root_prompt_length,
            sample_index: 0,
            token_budget: 0,
            reply: None,
            role: request.role.clone(),
            grammar: None,
            score: None,
            is_abandoned: false,
        };
        if let Some(parent) = longest_prefix(turns, input)
            && let Some(prompt) = turns[parent].continued_prompt(input, tokenizer, self.limits.max_sequence_length)
        {
            return Ok(turn(Some(parent), prompt, turns[parent].root_prompt_length));
        }
        let prompt = self.root_prompt(input, tokenizer)?;
        let length = prompt.len();
        Ok(turn(None, prompt, length))
    }

    /// Tokenizes the first prompt of a sequence. For the row's own messages it reuses the example's prompt, which may
    /// have been truncated or given as token ids.
    fn root_prompt(&self, input: &PromptInput, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let row = &self.example.row;
        if let PromptInput::Chat { messages, .. } = input
            && *messages == row.messages()
            && input.template_inputs() == row.template_inputs()
        {
            return Ok(self.example.prompt.clone());
        }
        input.encode(tokenizer, self.limits.max_sequence_length)
    }

    /// Derives a turn's random stream from its prompt and not from its position, so that the order in which concurrent
    /// requests arrive does not matter. The first reply to the dataset row's prompt uses the episode's own key, so it
    /// equals the response of a single-turn rollout.
    fn stream_key(&self, turn: &Turn) -> StreamKey {
        let mut key = self.key;
        if turn.sample_index > 0 || turn.prompt != self.example.prompt {
            key[3] ^= stable_hash(turn.prompt.iter().copied().chain([turn.sample_index as u32]));
        }
        key
    }

    /// Returns how many tokens the reply to `new_turn` may have, or a description of the limit that allows none.
    fn token_budget(&self, turns: &[Turn], new_turn: &Turn) -> Result<usize, String> {
        let EpisodeLimits { max_prompt_length, max_response_length, max_sequence_length, max_turns, .. } = self.limits;
        let max_requests = max_turns.checked_add(MAX_EXTRA_REQUESTS).unwrap_or(MAX_EXTRA_REQUESTS);
        let length = new_turn.prompt.len();
        let response_length = length - new_turn.root_prompt_length;
        let delivered_tokens: usize =
            turns.iter().filter_map(Turn::delivered_reply).map(|reply| reply.tokens.len()).sum();
        if turns.is_empty() && length > max_prompt_length {
            Err(format!(
                "the first prompt has at least {length} tokens, more than data.max_prompt_length={max_prompt_length}"
            ))
        } else if turns.iter().filter(|turn| !turn.is_abandoned).count() >= max_turns {
            Err(format!("the episode has reached its limit of {max_turns} turns (rollout.max_turns)"))
        } else if turns.len() >= max_requests {
            Err(format!("the episode has made {max_requests} requests; raise rollout.max_turns to allow more"))
        } else if delivered_tokens.max(response_length) >= max_response_length {
            Err(format!("the episode has used its {max_response_length} tokens (data.max_response_length)"))
        } else if length >= max_sequence_length {
            Err(format!("the prompt fills the {max_sequence_length} tokens that a sequence may have"))
        } else {
            Ok((max_response_length - response_length).min(max_sequence_length - length))
        }
    }
}

/// Returns the index of the longest turn that `input` continues.
fn longest_prefix(turns: &[Turn], input: &PromptInput) -> Option<usize> {
    // With the longest turns first, a request is usually compared in full with only one of them.
    let mut candidates = Vec::from_iter(0..turns.len());
    candidates
        .sort_by_key(|&index| Reverse((turns[index].length_in_units_of(input), turns[index].sample_index, index)));
    candidates.into_iter().find(|&index| turns[index].is_prefix_of(input))
}

/// Whether `earlier` already uses the random stream that `turn` would get. An abandoned turn's stream may be reused.
fn uses_same_stream(earlier: &Turn, turn: &Turn) -> bool {
    !earlier.is_abandoned && earlier.sample_index == turn.sample_index && earlier.prompt == turn.prompt
}

impl PendingTurn {
    /// Delays a reply that may use up the episode's token budget until no request has arrived for `CONCURRENCY_WINDOW`.
    /// Only delivered replies count against the budget, so the delay lets all concurrent requests be accepted, however
    /// fast the first one is answered.
    pub async fn wait_for_concurrent_requests(&self, reply_length: usize) {
        let limits = self.recording.limits;
        let sampled_tokens = {
            let mut state = self.recording.state();
            state.sampled_tokens += reply_length;
            state.sampled_tokens
        };
        if !limits.allows_concurrent_requests || sampled_tokens < limits.max_response_length {
            return;
        }
        while let Some(remaining) = self.remaining_concurrency_window() {
            tokio::time::sleep(remaining).await;
        }
    }

    fn remaining_concurrency_window(&self) -> Option<Duration> {
        let last_request = self.recording.state().last_request?;
        CONCURRENCY_WINDOW.checked_sub(last_request.elapsed())
    }

    pub fn set_grammar(&self, grammar: String) {
        self.recording.state().turns[self.index].grammar = Some(grammar);
    }

    pub fn deliver(self, reply: Reply) {
        self.recording.state().turns[self.index].reply = Some(reply);
    }
}

impl Drop for PendingTurn {
    fn drop(&mut self) {
        let turn = &mut self.recording.state().turns[self.index];
        if turn.reply.is_none() {
            turn.is_abandoned = true;
        }
    }
}
