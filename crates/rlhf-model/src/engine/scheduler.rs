//! Which responses are read, which are decoded, and which give way.
//!
//! A response is *running* once a prompt pass has read it. It shares its prompt's full pages with all that start
//! alike, and takes each further page when it gets there. The oldest running responses are decoded. When the pages run
//! out, the newest is *preempted*: it keeps its tokens and its random stream, and waits to be read again. The oldest
//! always fits.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rand::Rng;
use rlhf_kernels::{DecodeRow, Draw, PAGE, SampledToken, Token};

use crate::engine::cache::KvCache;
use crate::engine::generation::{Generation, Prefill};
use crate::engine::request::{
    Alternatives, Decoding, EngineConfig, Event, Occupancy, PASS_SHARE, Request, RequestId, ResponseId,
};
use crate::engine::size::pages_in_window;
use crate::pass::routes::Prefix;
use crate::random::stream;

/// Until responses have ended, they are expected to reach the limit divided by this.
const FIRST_GUESS: usize = 8;
/// A pass holds only the attention's inputs for a cached token, so this many count as one token against its limit.
pub const CACHED_PER_TOKEN: usize = 8;

pub struct Scheduler {
    pub config: EngineConfig,
    pub cache: KvCache,
    pub running: BTreeMap<ResponseId, Generation>,
    pub waiting: BTreeMap<ResponseId, Generation>,
    can_end: bool,
    /// So far: requests, tokens and responses.
    submitted: usize,
    drawn: usize,
    ended: usize,
    pub occupancy: Occupancy,
}

impl Scheduler {
    pub fn new(config: EngineConfig, cache: KvCache, may_cancel: bool) -> Self {
        let (running, waiting, [submitted, drawn, ended], occupancy) = Default::default();
        let can_end = may_cancel || !config.end_tokens.is_empty();
        Self { config, cache, running, waiting, can_end, submitted, drawn, ended, occupancy }
    }

    pub fn submit(&mut self, request: &Request, decoding: Decoding) -> RequestId {
        let prompt: Arc<[u32]> = request.prompt.into();
        let prefix = prompt.iter().copied().fold(Prefix::default(), Prefix::then);
        for (index, &key) in request.streams.iter().enumerate() {
            let prompt = prompt.clone();
            let (tokens, held, cached_tokens) = Default::default();
            let new =
                Generation { prompt, tokens, prefix, decoding, penalties: None, rng: stream(key), cached_tokens, held };
            self.waiting.insert((self.submitted, index), new);
        }
        self.submitted += 1;
        self.submitted - 1
    }

    /// The pages to count on for a response: enough for the mean length so far, and for a page more than it has.
    /// Counting on fewer would preempt many, and on the limit would leave most of the cache empty.
    fn claim(&self, Generation { prompt, tokens, decoding, .. }: &Generation) -> usize {
        let limit = decoding.max_new_tokens;
        let mean = if self.can_end { (self.drawn + limit / FIRST_GUESS) / (self.ended + 1) } else { limit };
        decoding.cached_pages(prompt.len(), mean.max(tokens.len() + PAGE).min(limit))
    }

    /// How many of the oldest waiting responses the next prompt pass takes; none, if it is not time for one.
    fn admissible(&self) -> usize {
        let limits = self.config.limits;
        let cache = &self.cache;
        let Some(free_rows @ 1..) = limits.sequences.checked_sub(self.running.len()) else { return 0 };
        let growth =
            self.running.values().map(|response| self.claim(response).saturating_sub(response.held.pages.len()));
        let mut claimed = cache.size() - cache.available() + growth.sum::<usize>();
        // A window with as many pages as the cache never runs out first. Of a smaller one, no page counts as shared.
        let window = cache.window.as_ref().filter(|window| window.size < cache.size());
        let in_window =
            |response: &Generation| window.map_or(0, |it| self.claim(response).min(pages_in_window(it.window)));
        let mut window_claimed: usize = self.running.values().map(in_window).sum();
        let states = cache.states.as_ref().map_or(usize::MAX, |states| states.available());

        let wanted = free_rows.saturating_add(limits.sequences / PASS_SHARE);
        let mut tokens = 0;
        let mut last_request = None;
        for (count, (&(request, _), response)) in self.waiting.iter().enumerate() {
            let prompt = response.prompt.len();
            let own_tokens = response.tokens.len();
            let is_first = last_request.replace(request) != Some(request);
            let found = cache.find(if is_first { &response.prompt } else { &[] });
            let cached = cache.readable(&response.prompt, &found, |_| [true; 2]).slots.len() / PAGE * PAGE;
            let reads_prompt = is_first || (own_tokens > 0 && !limits.share_prefixes);
            tokens += own_tokens + if reads_prompt { prompt - cached + cached / CACHED_PER_TOKEN } else { 0 };
            let may_split = is_first || own_tokens > 0;
            if may_split && count > 0 && (count >= wanted || tokens > limits.tokens) {
                return count;
            }
            let shared =
                if is_first { found.full.iter().filter(|&&page| cache.is_used(page)).count() } else { prompt / PAGE };
            claimed += self.claim(response) - shared;
            window_claimed += in_window(response);
            if claimed > cache.size() || window_claimed > window.map_or(0, |window| window.size) || count >= states {
                return if count >= self.running.len() / PASS_SHARE { count } else { 0 };
            }
        }
        self.waiting.len()
    }

    /// Gives room to the responses of the next prompt pass, if it is time for one.
    pub fn admit(&mut self) -> Result<Option<Prefill>> {
        let count = self.admissible();
        let mut pass = Prefill::default();
        if count == 0 {
            ensure!(self.waiting.is_empty() || !self.running.is_empty(), "a response is too long for the KV cache");
            return Ok(None);
        }
        for _ in 0..count {
            let (id, mut response) = self.waiting.pop_first().context("no response is waiting")?;
            response.enter(&mut self.cache, &mut pass)?;
            if response.tokens.is_empty() {
                let row = pass.inputs.len() - 1;
                let sampling = response.decoding.sampling;
                pass.draws.push((id, Draw { row, uniform: response.rng.random(), sampling }));
            }
            self.running.insert(id, response);
        }
        self.occupancy.prompt_passes += 1;
        pass.take_snapshots(&mut self.cache).map(|()| Some(pass))
    }

    /// Frees the room of a response that is running, and gives it.
    fn evict(&mut self, id: ResponseId) -> Option<Generation> {
        let mut response = self.running.remove(&id)?;
        response.leave(&mut self.cache);
        Some(response)
    }

    /// A step that gives each of the oldest responses one more token, after the one that is `unread` for some.
    pub fn next_rows(&mut self, unread: &[ResponseId]) -> Result<(Vec<ResponseId>, Vec<DecodeRow>)> {
        let mut members = Vec::new();
        let mut rows = Vec::new();
        for id in self.running.keys().copied().take(self.config.limits.sequences).collect::<Vec<_>>() {
            let Some(response) = self.running.get_mut(&id) else { break };
            let Generation { prompt, tokens, decoding, .. } = &*response;
            let ahead = unread.binary_search(&id).ok();
            let drawn = tokens.len() + usize::from(ahead.is_some());
            let last = tokens[tokens.len() - 1];
            if drawn == decoding.max_new_tokens {
                continue;
            }
            let position = prompt.len() + drawn - 1;
            let missing = position / PAGE + 1 - response.held.pages.len();
            response.slide(&mut self.cache, position);
            while !self.cache.has_room(missing) && self.running.contains_key(&id) {
                let newest = self.running.keys().next_back().copied().unwrap_or(id);
                let preempted = self.evict(newest).context("no response holds a page")?;
                self.waiting.insert(newest, preempted);
                self.occupancy.preemptions += 1;
            }
            let Some(response) = self.running.get_mut(&id) else { break };
            let window_pages = response.grow(&mut self.cache, position)?;
            let state = response.held.state;
            let token = ahead.map_or(Token::Known(last), Token::Drawn);
            let pages = response.held.pages.clone();
            let uniform = response.rng.random();
            let sampling = response.decoding.sampling;
            rows.push(DecodeRow { token, position, pages, window_pages, state, uniform, sampling });
            members.push(id);
        }
        self.occupancy.steps += usize::from(!rows.is_empty());
        self.occupancy.rows += rows.len();
        Ok((members, rows))
    }

    /// Of a response's tokens so far, unless it has ended.
    pub fn prefix(&self, id: &ResponseId) -> Option<Prefix> {
        self.running.get(id).or_else(|| self.waiting.get(id)).map(|response| response.prefix)
    }

    /// Gives a response its next token, unless it has ended.
    pub fn extend(
        &mut self,
        id: ResponseId,
        sampled: SampledToken,
        alternatives: Alternatives,
    ) -> Result<Option<Event>> {
        let Some(response) = self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id)) else { return Ok(None) };
        ensure!(
            sampled.stats.log_prob.is_finite(),
            "the model's logits are not finite; check its weights, or lower the learning rate if it was training"
        );
        response.tokens.push(sampled.token);
        response.prefix = response.prefix.then(sampled.token);
        self.drawn += 1;
        let Generation { decoding, cached_tokens, .. } = *response;
        let is_end_token = !decoding.ignores_end && self.config.end_tokens.contains(&sampled.token);
        let is_at_limit = response.tokens.len() == decoding.max_new_tokens;
        if is_end_token || is_at_limit {
            self.end(id);
        }
        Ok(Some(Event { id, sampled, alternatives, cached_tokens, is_end_token, is_at_limit }))
    }

    pub fn end(&mut self, id: ResponseId) {
        self.ended += usize::from(self.evict(id).or_else(|| self.waiting.remove(&id)).is_some());
    }
}
