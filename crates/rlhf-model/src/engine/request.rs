//! The engine's configuration, requests and results.

use std::time::Duration;

use rlhf_kernels::{PAGE_SIZE, SampledToken, Sampling};
use serde::{Deserialize, Serialize};

use crate::pass::micro_batch::BatchLimits;
use crate::random::StreamKey;

/// Prefills are batched: one admits at least one response for every this many that are running, unless no more
/// responses could join it.
pub(super) const MAX_RUNNING_PER_ADMISSION: usize = 8;

#[derive(Clone, Debug)]
pub struct EngineConfig {
    pub sampling: Sampling,
    pub max_new_tokens: usize,
    /// Any of these tokens ends a response, and is kept as its last token.
    pub end_tokens: Vec<u32>,
    /// `limits.sequences` responses are decoded concurrently, and a prefill computes about `limits.tokens` tokens.
    pub limits: BatchLimits,
    /// The limit on the KV cache's size. On a GPU, the cache is also limited by the free memory.
    pub cache_bytes: usize,
    /// Whether to capture decode steps as graphs and replay them. The host then reads each step's tokens one step late,
    /// as it always does on a GPU.
    pub graphs: bool,
    /// Whether to use [speculative decoding](super::speculation) where it pays.
    pub speculate: bool,
}

impl EngineConfig {
    /// The parameters of a request that overrides nothing.
    pub fn default_params(&self) -> DecodingParams {
        DecodingParams {
            sampling: self.sampling,
            max_new_tokens: self.max_new_tokens,
            ignore_eos: false,
            alternatives: 0,
        }
    }

    /// The KV cache tokens that one prompt of this length and one full-length response need.
    pub fn cache_tokens_for_one(&self, prompt_len: usize) -> usize {
        (self.default_params().cached_pages(prompt_len, self.max_new_tokens) * PAGE_SIZE).max(PAGE_SIZE)
    }

    /// An upper bound on the KV cache tokens in use, for `n` responses to each of `prompts` prompts of this length.
    pub fn max_cache_tokens(&self, prompt_len: usize, prompts: usize, n: usize) -> usize {
        let shared_pages = prompt_len / PAGE_SIZE;
        let own_pages = self.default_params().cached_pages(prompt_len, self.max_new_tokens) - shared_pages;
        let decoding = self.limits.sequences.min(prompts * n);
        let admitted = self.max_admitted(n).min(prompts * n);
        // A response can outlast the rest of its group, so each admitted response may hold a different prompt.
        let prompt_pages = admitted.min(prompts) * shared_pages;
        let response_pages = decoding * own_pages + (admitted - decoding) * own_pages.min(1);
        (prompt_pages + response_pages).max(1) * PAGE_SIZE
    }

    /// The number of sequences that need sliding-window pages or a recurrent state at the same time, out of `responses`
    /// in all. With prefix caching, each response also keeps the end of its prompt and the end of its turn.
    pub fn max_cached_sequences(&self, responses: usize, prefix_caching: bool) -> usize {
        let per_response = if prefix_caching { 3 } else { 1 };
        self.max_admitted(1).min(responses).max(1).saturating_mul(per_response)
    }

    /// The largest number of running responses, for groups of `n`. It exceeds the number that are decoded, because
    /// prompts are prefilled early to fill a batch, and a group is admitted whole.
    fn max_admitted(&self, n: usize) -> usize {
        self.limits.sequences.saturating_add(self.limits.sequences / MAX_RUNNING_PER_ADMISSION + n - 1)
    }
}

/// How the responses to one request are sampled, like vLLM's `SamplingParams`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DecodingParams {
    pub sampling: Sampling,
    pub max_new_tokens: usize,
    /// Whether a response continues past end tokens.
    pub ignore_eos: bool,
    /// How many of the most likely tokens to report with each sampled token.
    pub alternatives: usize,
}

impl DecodingParams {
    /// The KV cache pages that a prompt and a response of these lengths need. The last token is never fed to the model.
    /// With a limit of one token there is no decode step, so only the prompt's full pages are cached.
    pub(super) fn cached_pages(&self, prompt_len: usize, response_len: usize) -> usize {
        if self.max_new_tokens > 1 {
            (prompt_len + response_len - 1).div_ceil(PAGE_SIZE)
        } else {
            prompt_len / PAGE_SIZE
        }
    }
}

pub struct EngineRequest<'a> {
    pub prompt: &'a [u32],
    /// One response is sampled with each of these random streams.
    pub streams: Vec<StreamKey>,
}

/// Requests are numbered from 0, and are served in that order.
pub type RequestId = usize;
/// A request, and the index of one of its streams.
pub type ResponseId = (RequestId, usize);

/// The most likely tokens at a position with their log-probabilities, the most likely first.
pub type Alternatives = Vec<(u32, f32)>;

/// A newly sampled token of a response.
pub struct EngineEvent {
    pub id: ResponseId,
    pub sampled: SampledToken,
    pub alternatives: Alternatives,
    /// The number of prompt tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    /// Whether this is an end token, and so ends the response.
    pub is_end_token: bool,
    /// Whether the response has reached `max_new_tokens`, and so ends.
    pub is_at_limit: bool,
}

/// The expected load, from which an engine sizes its KV cache.
pub struct Workload {
    /// The KV cache tokens that the longest prompt and its response need.
    pub longest: usize,
    /// The largest number of responses that may be unfinished at the same time.
    pub responses: usize,
    /// An upper bound on the KV cache tokens in use.
    pub tokens: usize,
    /// Whether responses may be cancelled. If so, the scheduler expects them to end before their limit.
    pub may_cancel: bool,
    /// Whether to keep the pages of finished responses, because later requests may continue from them.
    pub prefix_caching: bool,
}

/// Counters that show how well an engine used its device.
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineStats {
    /// The number of prefill steps.
    pub prefills: usize,
    /// The number of tokens that the prefill steps computed.
    pub prefill_tokens: usize,
    /// The number of decode steps.
    pub steps: usize,
    /// The sum of the decode steps' batch sizes, without draft tokens.
    pub rows: usize,
    pub draft_tokens: usize,
    pub accepted_draft_tokens: usize,
    pub preemptions: usize,
    /// The wall-clock time spent outside prefill steps.
    pub decoding: Duration,
    /// The part of that time in which the GPU was busy.
    pub busy: Duration,
}
