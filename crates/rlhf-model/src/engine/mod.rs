//! Sampling with continuous batching, on the very weights that are being trained.

mod cache;
pub mod decoding;
mod scheduler;

use std::time::Duration;

use anyhow::{Result, ensure};
use rlhf_kernels::{PAGE, Sampled, Sampling};
use serde::{Deserialize, Serialize};

use crate::arch::builder::{Head, Training};
use crate::engine::cache::Cache;
use crate::engine::decoding::Decoding;
use crate::engine::scheduler::Scheduler;
use crate::footprint::Footprint;
use crate::hardware::Hardware;
use crate::model::{Model, Options};
use crate::pass::pack::Limits;
use crate::random::StreamKey;

#[derive(Clone, Debug)]
pub struct SamplerConfig {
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

pub struct Request<'a> {
    pub prompt: &'a [u32],
    /// One response is drawn from each stream.
    pub streams: Vec<StreamKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub tokens: Vec<Sampled>,
    /// Whether it reached the limit without ending.
    pub truncated: bool,
}

/// Says whether a response ends with these tokens, besides by an end token.
pub type Stop<'a> = &'a dyn Fn(&[Sampled]) -> Result<bool>;

/// How well sampling used the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occupancy {
    pub prompt_passes: usize,
    /// Decoding steps, and the sum of their rows.
    pub steps: usize,
    pub rows: usize,
    /// How often a response gave up its pages.
    pub preemptions: usize,
    /// All the time outside prompt passes, and how much of it a GPU was at work.
    pub decoding: Duration,
    pub busy: Duration,
}

impl SamplerConfig {
    /// The cached tokens that one response to a prompt of this length needs.
    pub fn tokens_for_one(&self, prompt: usize) -> usize {
        (self.cached_pages(prompt, self.max_new_tokens) * PAGE).max(PAGE)
    }

    /// Of a prompt and a response of so many tokens. The last is never read, so a limit of one decodes nothing.
    fn cached_pages(&self, prompt: usize, tokens: usize) -> usize {
        if self.max_new_tokens > 1 { (prompt + tokens - 1).div_ceil(PAGE) } else { prompt / PAGE }
    }

    /// The most tokens that the cache could be asked for, by `n` responses to each of so many prompts of this length.
    pub fn most_tokens(&self, prompt: usize, prompts: usize, n: usize) -> usize {
        let (shared, own) = (prompt / PAGE, self.cached_pages(prompt, self.max_new_tokens) - prompt / PAGE);
        let (running, held) = (self.limits.sequences.min(prompts * n), self.most_cached(n).min(prompts * n));
        // A response outlasts the others of its group, so each running one may hold a prompt.
        (held.min(prompts) * shared + running * own + (held - running) * own.min(1)).max(1) * PAGE
    }

    /// Prompts are read ahead of need, so that a pass has many, and a group is read whole.
    fn most_cached(&self, n: usize) -> usize {
        self.limits.sequences.saturating_add(self.limits.sequences / scheduler::PASS_SHARE + n - 1)
    }
}

impl Model {
    /// [`sample_until`](Self::sample_until), where only end tokens end a response.
    pub fn sample(
        &self,
        requests: &[Request],
        config: &SamplerConfig,
        progress: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Vec<Completion>> {
        self.sample_until(requests, config, None, progress).map(|(completions, _)| completions)
    }

    /// The responses to each request in turn. `progress` is told how many of the most possible tokens are settled,
    /// and stops the sampling by failing. Every rank calls it at once, with requests of its own or none.
    pub fn sample_until(
        &self,
        requests: &[Request],
        config: &SamplerConfig,
        stop: Option<Stop>,
        progress: &dyn Fn(usize) -> Result<()>,
    ) -> Result<(Vec<Completion>, Occupancy)> {
        ensure!(config.max_new_tokens > 0 && requests.iter().all(|r| !r.streams.is_empty()), "nothing to sample");
        let held = self.params.hold_blocks()?;
        self.together(|| {
            let Some(prompt) = requests.iter().map(|request| request.prompt.len()).max() else {
                return Ok(Default::default());
            };
            let (groups, longest) =
                (requests.iter().map(|request| request.streams.len()), config.tokens_for_one(prompt));
            let rows = config.limits.sequences.min(groups.clone().sum());
            let mut decoding = Decoding::of(self, [rows, longest / PAGE], config.graphs && !held.is_empty())?;

            let affordable = self.affordable_tokens(config, longest)?;
            ensure!(
                longest <= affordable,
                "one response needs {longest} tokens of KV cache, and its budget holds {affordable}"
            );
            let alone =
                requests.iter().map(|request| config.most_tokens(request.prompt.len(), 1, request.streams.len()));
            let useful = config.most_tokens(prompt, requests.len(), groups.max().unwrap_or(1)).min(alone.sum());
            let cache = Cache::new(self, useful.min(affordable) / PAGE)?;
            let results = Scheduler::new(self, requests, config, stop, cache).run(&mut decoding, progress)?;
            decoding.finish(self).map(|()| results)
        })
    }

    /// For the cache. It is tried with `longest` however little seems to be free, since that is an estimate.
    fn affordable_tokens(&self, config: &SamplerConfig, longest: usize) -> Result<usize> {
        let options = Options::new(Head::Language, Training::Frozen);
        let footprint = Footprint::on(Hardware::of(self.kernels()), &self.config, &options)?;
        let free = self.kernels().gpu().map_or(Ok(u64::MAX), |gpu| gpu.memory().map(|memory| memory.free))?;
        // Weights that are rounded or offloaded may have no working copy yet.
        let needed = footprint.prompt_pass(config.limits.tokens.max(longest), config.limits.sequences)
            + self.params.missing_bytes();
        let room = (free / 10 * 9).saturating_sub(needed) / footprint.cached_token;
        Ok((config.cache_bytes / footprint.cached_token as usize).min(longest.max(room as usize)))
    }
}
