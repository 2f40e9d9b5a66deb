//! What the engine is asked, and what it answers.

use std::time::Duration;

use rlhf_kernels::{PAGE, SampledToken, Sampling};
use serde::{Deserialize, Serialize};

use crate::pass::pack::Limits;
use crate::random::StreamKey;

/// A pass adds at least one response for so many that are cached, unless no more could join it.
pub(super) const PASS_SHARE: usize = 8;

#[derive(Clone, Debug)]
pub struct EngineConfig {
    pub sampling: Sampling,
    pub max_new_tokens: usize,
    /// Any of these ends a response, and is its last token.
    pub end_tokens: Vec<u32>,
    /// `sequences` are decoded at once, and about `tokens` of prompts are read in a pass.
    pub limits: Limits,
    /// The most for the KV cache. On a GPU it also keeps to what is free.
    pub cache_bytes: usize,
    /// Record decoding steps and replay them, and read each one's tokens a step late, as a GPU always does.
    pub graphs: bool,
}

impl EngineConfig {
    pub fn decoding(&self) -> Decoding {
        Decoding { sampling: self.sampling, max_new_tokens: self.max_new_tokens, ignores_end: false, alternatives: 0 }
    }

    /// The cached tokens that one response to a prompt of this length needs.
    pub fn tokens_for_one(&self, prompt: usize) -> usize {
        (self.decoding().cached_pages(prompt, self.max_new_tokens) * PAGE).max(PAGE)
    }

    /// The most tokens that the cache could be asked for, by `n` responses to each of so many prompts of this length.
    pub fn most_tokens(&self, prompt: usize, prompts: usize, n: usize) -> usize {
        let shared = prompt / PAGE;
        let own = self.decoding().cached_pages(prompt, self.max_new_tokens) - prompt / PAGE;
        let running = self.limits.sequences.min(prompts * n);
        let held = self.most_cached(n).min(prompts * n);
        // A response outlasts the others of its group, so each running one may hold a prompt.
        (held.min(prompts) * shared + running * own + (held - running) * own.min(1)).max(1) * PAGE
    }

    /// Of so many responses, those that a cache has room for at once in a window or a state. A prefix cache also keeps
    /// a prompt's end and a turn's.
    pub fn most_sequences(&self, responses: usize, keeps_prefixes: bool) -> usize {
        self.most_cached(1).min(responses).max(1).saturating_mul(if keeps_prefixes { 3 } else { 1 })
    }

    /// Prompts are read ahead of need, so that a pass has many, and a group is read whole.
    fn most_cached(&self, n: usize) -> usize {
        self.limits.sequences.saturating_add(self.limits.sequences / PASS_SHARE + n - 1)
    }
}

/// How one request's responses are drawn.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Decoding {
    pub sampling: Sampling,
    pub max_new_tokens: usize,
    /// Whether it goes on past end tokens.
    pub ignores_end: bool,
    /// How many of the likeliest tokens each event names.
    pub alternatives: usize,
}

impl Decoding {
    /// Of a prompt and a response of so many tokens. The last is never read, so a limit of one decodes nothing.
    pub(super) fn cached_pages(&self, prompt: usize, tokens: usize) -> usize {
        if self.max_new_tokens > 1 { (prompt + tokens - 1).div_ceil(PAGE) } else { prompt / PAGE }
    }
}

pub struct Request<'a> {
    pub prompt: &'a [u32],
    /// One response is drawn from each stream.
    pub streams: Vec<StreamKey>,
}

/// Requests are numbered from 0, and served in that order.
pub type RequestId = usize;
/// A request, and the index of one of its streams.
pub type ResponseId = (RequestId, usize);

/// The likeliest tokens in order, with their log-probabilities.
pub type Alternatives = Vec<(u32, f32)>;

/// A response has one more token.
pub struct Event {
    pub id: ResponseId,
    pub sampled: SampledToken,
    pub alternatives: Alternatives,
    /// Of the prompt, the tokens that the prefix cache had.
    pub cached_tokens: usize,
    /// Whether that ends it: as an end token, and by reaching the limit.
    pub is_end_token: bool,
    pub is_at_limit: bool,
}

/// What an engine makes room for.
pub struct Workload {
    /// The cached tokens of the longest prompt and its response.
    pub longest: usize,
    pub responses: usize,
    /// The most that the cache could be asked for.
    pub tokens: usize,
    /// Whether responses may be cancelled, so that less than the limit can be counted on for each.
    pub may_cancel: bool,
    /// Whether later requests may go on from earlier ones, so that what those computed is worth keeping.
    pub keeps_prefixes: bool,
}

/// How well sampling used the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occupancy {
    pub prompt_passes: usize,
    /// The tokens that those computed.
    pub prompt_tokens: usize,
    /// Decoding steps, and the sum of their rows.
    pub steps: usize,
    pub rows: usize,
    /// How often a response gave up its pages.
    pub preemptions: usize,
    /// All the time outside prompt passes, and how much of it a GPU was at work.
    pub decoding: Duration,
    pub busy: Duration,
}
