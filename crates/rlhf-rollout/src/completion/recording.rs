//! One episode's requests and replies, as the tokens that were sampled.
//!
//! A request that repeats an earlier exchange and adds to it *continues* that turn: its prompt is the turn's very
//! tokens, and then only what was added. Any other starts afresh. So turns form trees, and each leaf ends a sequence.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use rlhf_data::{Conversation, Example, Tokenizer, stable_hash};
use rlhf_model::{SampledToken, StreamKey};

use super::generator::Finish;
use super::input::{Input, are_alike};
use super::refusal::Refusal;
use super::reply::Reply;

/// Of an episode, beyond any `rollout.max_turns`. It ends an agent that retries for ever.
const SPARE_REQUESTS: usize = 1024;
/// Requests that follow each other within this time count as concurrent.
const CONCURRENT_WITHIN: Duration = Duration::from_millis(250);

/// In tokens, but for the turns.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub prompt: usize,
    pub response: usize,
    pub sequence: usize,
    pub turns: usize,
    /// Whether requests may be made concurrently.
    pub is_concurrent: bool,
}

pub struct Recording {
    pub example: Arc<Example>,
    pub key: StreamKey,
    bounds: Bounds,
    state: Mutex<State>,
    /// Each of its jobs holds a copy, for as long as the engine has that.
    pub(super) busy: Arc<()>,
}

#[derive(Default)]
struct State {
    turns: Vec<Turn>,
    /// The first limit that a request was refused for.
    limit: Option<String>,
    last_request: Option<Instant>,
    /// Of all the replies that have been sampled, delivered or not.
    sampled_tokens: usize,
}

struct Turn {
    input: Input,
    parent: Option<usize>,
    prompt: Vec<u32>,
    /// The length of the prompt that its sequence started with.
    start: usize,
    /// How many turns had this prompt before it.
    repeat: usize,
    reply: Option<Reply>,
    /// Whether the agent has given up on it, and so has not seen its reply.
    is_abandoned: bool,
}

/// A turn that awaits its reply. Dropping it abandons the turn.
pub struct Ticket {
    recording: Arc<Recording>,
    turn: usize,
    pub prompt: Vec<u32>,
    pub key: StreamKey,
    /// The tokens that are left.
    pub room: usize,
}

pub struct Sequence {
    pub prompt: Vec<u32>,
    /// Each with how it was drawn, if it is trained on here.
    pub tokens: Vec<(u32, Option<SampledToken>)>,
    pub truncated: bool,
}

impl Turn {
    fn delivered(&self) -> Option<&Reply> {
        self.reply.as_ref().filter(|_| !self.is_abandoned)
    }

    fn tokens(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().copied().chain(self.reply.iter().flat_map(|reply| &reply.tokens).map(|drawn| drawn.token))
    }

    /// What it would cover of an input that went on from it: messages, bytes or tokens.
    fn extent(&self, input: &Input) -> usize {
        let Some(reply) = &self.reply else { return 0 };
        match (&self.input, input) {
            (Input::Chat { messages, .. }, Input::Chat { .. }) => messages.len() + 1,
            (Input::Text(text), Input::Text(_)) => text.len() + reply.parsed.content.len(),
            _ => self.prompt.len() + reply.tokens.len(),
        }
    }

    /// How much of `input` it accounts for, if that goes on from it.
    fn covered(&self, input: &Input) -> Option<usize> {
        let reply = self.delivered()?;
        match (&self.input, input) {
            (Input::Chat { messages: own, .. }, Input::Chat { messages, .. }) => {
                let start = messages.get(..=own.len())?;
                let is_continued = are_alike(start.iter().rev(), own.iter().chain([&reply.message]).rev());
                (is_continued && self.input.template_inputs() == input.template_inputs()).then_some(start.len())
            }
            (Input::Text(own), Input::Text(text)) => {
                text.strip_prefix(own)?.strip_prefix(&reply.parsed.content).map(|rest| text.len() - rest.len())
            }
            (_, Input::Ids(ids)) => {
                Some(self.tokens().collect::<Vec<_>>()).filter(|own| ids.starts_with(own)).map(|own| own.len())
            }
            _ => None,
        }
    }

    /// The prompt for an `input` of which it has `covered` so much.
    fn continued(&self, input: &Input, covered: usize, tokenizer: &Tokenizer, limit: usize) -> Option<Vec<u32>> {
        let reply = self.reply.as_ref()?;
        let added = match input {
            Input::Chat { messages, .. } => {
                let has_ended = reply.finish == Finish::EndToken;
                tokenizer.seam(&reply.message, has_ended, &messages[covered..], input.template_inputs(), limit).ok()?
            }
            // The text lacks the end token or stop text that was drawn, so the tokens are not those of its start.
            Input::Text(_) if reply.finish != Finish::Length => return None,
            Input::Text(text) => tokenizer.encode_start(&text[covered..], limit).ok()?,
            Input::Ids(ids) => ids[covered..].into(),
        };
        Some(self.tokens().chain(added).collect())
    }
}

impl Recording {
    pub fn new(example: Arc<Example>, key: StreamKey, bounds: Bounds) -> Arc<Self> {
        Arc::new(Self { example, key, bounds, state: Mutex::default(), busy: Arc::default() })
    }

    /// Of the same episode, with no request made.
    pub fn afresh(&self) -> Arc<Self> {
        Self::new(self.example.clone(), self.key, self.bounds)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The requests that it has taken, unless the model is at work on one.
    pub fn requests_if_idle(&self) -> Option<usize> {
        (Arc::strong_count(&self.busy) == 1).then(|| self.state().turns.len())
    }

    pub fn limit_reached(&self) -> Option<String> {
        self.state().limit.clone()
    }

    pub fn begin(self: &Arc<Self>, input: &Input, is_retry: bool, tokenizer: &Tokenizer) -> Result<Ticket, Refusal> {
        let State { turns, limit, last_request, .. } = &mut *self.state();
        *last_request = Some(Instant::now());
        // The longest first, so that a request is compared whole with one earlier turn, and not with each.
        let mut earlier = Vec::from_iter(turns.iter().enumerate());
        earlier.sort_by_key(|&(at, turn)| Reverse((turn.extent(input), turn.repeat, at)));
        let longest = earlier.into_iter().find_map(|(at, turn)| Some((at, turn.covered(input)?, turn)));
        let continued = longest.and_then(|(at, covered, turn)| {
            Some((Some(at), turn.start, turn.continued(input, covered, tokenizer, self.bounds.sequence)?))
        });
        let afresh = || self.first_prompt(input, tokenizer).map(|prompt| (None, prompt.len(), prompt));
        let (parent, start, prompt) =
            continued.map_or_else(afresh, Ok).map_err(|error| Refusal::invalid("messages", error))?;

        if let Some(tried) = turns.iter_mut().rfind(|turn| is_retry && turn.prompt == prompt) {
            tried.is_abandoned = true;
        }
        let room = self.room(turns, start, prompt.len()).map_err(|why| Refusal::too_long(limit.get_or_insert(why)))?;
        let is_taken = |repeat| turns.iter().any(|it| !it.is_abandoned && it.repeat == repeat && it.prompt == prompt);
        let repeat = (0..).find(|&repeat| !is_taken(repeat)).unwrap_or(0);
        // Keyed by what is asked and not by when, so that requests may come in any order. The row's own prompt draws
        // what it would without a task.
        let mut key = self.key;
        if repeat > 0 || prompt != self.example.prompt {
            key[3] ^= stable_hash(prompt.iter().copied().chain([repeat as u32]));
        }
        let input = input.clone();
        let reply = None;
        let is_abandoned = false;
        turns.push(Turn { input, parent, prompt: prompt.clone(), start, repeat, reply, is_abandoned });
        Ok(Ticket { recording: self.clone(), turn: turns.len() - 1, prompt, key, room })
    }

    /// The row's own may have been cut, or given as ids.
    fn first_prompt(&self, input: &Input, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let Example { row, prompt, .. } = &*self.example;
        match input {
            Input::Chat { messages, .. }
                if *messages == row.messages() && input.template_inputs() == row.template_inputs() =>
            {
                Ok(prompt.clone())
            }
            _ => input.encode(tokenizer, self.bounds.sequence),
        }
    }

    /// For a prompt of this length, in a sequence that began with one of `start`; or the limit that leaves none.
    fn room(&self, turns: &[Turn], start: usize, length: usize) -> Result<usize, String> {
        let Bounds { prompt, response, sequence, turns: most_turns, .. } = self.bounds;
        let most_requests = most_turns.checked_add(SPARE_REQUESTS).unwrap_or(SPARE_REQUESTS);
        let drawn: usize = turns.iter().filter_map(Turn::delivered).map(|reply| reply.tokens.len()).sum();
        if turns.is_empty() && length > prompt {
            Err(format!("the first prompt has at least {length} tokens, more than data.max_prompt_length={prompt}"))
        } else if turns.iter().filter(|turn| !turn.is_abandoned).count() >= most_turns {
            Err(format!("the episode has had its {most_turns} turns (rollout.max_turns)"))
        } else if turns.len() >= most_requests {
            Err(format!("the episode has made {most_requests} requests; rollout.max_turns allows more"))
        } else if drawn.max(length - start) >= response {
            Err(format!("the episode has used its {response} tokens (data.max_response_length)"))
        } else if length >= sequence {
            Err(format!("the prompt fills the {sequence} tokens that a sequence may have"))
        } else {
            Ok((response - (length - start)).min(sequence - length))
        }
    }

    /// Fills in what the model did, and gives the sequences. The last is the one that was answered last. Requests may
    /// have been made at once, so unless its text is to be scored, they are ordered by their tokens alone.
    pub fn finish(&self, conversation: &mut Conversation) -> Vec<Sequence> {
        let State { turns, limit, .. } = &*self.state();
        let delivered = || turns.iter().enumerate().filter(|(_, turn)| turn.delivered().is_some());
        let continued: HashSet<usize> = delivered().filter_map(|(_, turn)| turn.parent).collect();
        let mut leaves: Vec<usize> = delivered().map(|(at, _)| at).filter(|at| !continued.contains(at)).collect();
        let sorted = leaves.len().saturating_sub(usize::from(!conversation.is_score_whole));
        leaves[..sorted].sort_by_key(|&at| (turns[at].prompt.len(), &turns[at].prompt, turns[at].repeat));

        if let Some(Turn { input: Input::Chat { messages, .. }, reply, .. }) = leaves.last().map(|&at| &turns[at]) {
            conversation.messages = messages.iter().chain(reply.iter().map(|reply| &reply.message)).cloned().collect();
        }
        let mut is_trained = vec![false; turns.len()];
        let sequence = |leaf: usize| {
            let last = &turns[leaf];
            let start = turns[leaf].start;
            let mut tokens: Vec<_> = last.tokens().skip(start).map(|token| (token, None)).collect();
            for at in std::iter::successors(Some(leaf), |&at| turns[at].parent) {
                // A turn that two sequences share is trained on once.
                let Some(reply) = turns[at].reply.as_ref().filter(|_| !std::mem::replace(&mut is_trained[at], true))
                else {
                    continue;
                };
                let own = tokens[turns[at].prompt.len() - start..].iter_mut().zip(&reply.tokens);
                own.for_each(|((_, drawn), sampled)| *drawn = Some(*sampled));
                conversation.turns += 1;
                conversation.calls += reply.parsed.calls.len();
                conversation.malformed_calls += reply.parsed.calls.iter().filter(|call| call.is_err()).count();
            }
            let truncated = limit.is_some() || last.reply.as_ref().is_some_and(|reply| reply.finish == Finish::Length);
            Sequence { prompt: last.prompt[..start].into(), tokens, truncated }
        };
        leaves.into_iter().map(sequence).collect()
    }
}

impl Ticket {
    /// Delivered replies count against the episode's tokens. One that may use them up waits until no more requests are
    /// arriving, so that concurrent requests are all answered, however soon the first of them is.
    pub async fn wait_for_concurrent_requests(&self, tokens: usize) {
        let Bounds { response, is_concurrent, .. } = self.recording.bounds;
        let may_use_up = {
            let mut state = self.recording.state();
            state.sampled_tokens += tokens;
            state.sampled_tokens >= response
        };
        let left = || CONCURRENT_WITHIN.checked_sub(self.recording.state().last_request?.elapsed());
        while let Some(left) = left().filter(|_| is_concurrent && may_use_up) {
            tokio::time::sleep(left).await;
        }
    }

    pub fn deliver(self, reply: Reply) {
        self.recording.state().turns[self.turn].reply = Some(reply);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let turn = &mut self.recording.state().turns[self.turn];
        turn.is_abandoned |= turn.reply.is_none();
    }
}
