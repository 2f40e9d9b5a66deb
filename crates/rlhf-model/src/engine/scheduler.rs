//! Which responses are read, which are decoded, and which give way.
//!
//! A response is *running* once a prompt pass has read it. It shares its prompt's full pages with its group, and takes
//! each further page when it gets there. The oldest running responses are decoded. When the pages run out, the newest
//! is *preempted*: it keeps its tokens and its random stream, and waits to be read again. The oldest always fits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rand::Rng;
use rand_chacha::ChaCha8Rng;
use rlhf_kernels::{DecodeRow, Draw, PAGE, SampledToken, Token, slot};

use crate::engine::cache::KvCache;
use crate::engine::request::{EngineConfig, Event, Occupancy, PASS_SHARE, Request, RequestId, ResponseId};
use crate::random::stream;

/// Until responses have ended, they are expected to reach the limit divided by this.
const FIRST_GUESS: usize = 8;

pub struct Scheduler {
    pub config: EngineConfig,
    pub cache: KvCache,
    pub running: BTreeMap<ResponseId, Generation>,
    pub waiting: BTreeMap<ResponseId, Generation>,
    /// Each prompt's full pages, and the count of its running responses.
    shared: HashMap<RequestId, (Vec<u32>, usize)>,
    can_end: bool,
    /// So far: requests, tokens and responses.
    submitted: usize,
    drawn: usize,
    ended: usize,
    pub occupancy: Occupancy,
}

/// A response in the making.
pub struct Generation {
    prompt: Arc<[u32]>,
    tokens: Vec<u32>,
    rng: ChaCha8Rng,
    /// The prompt's full pages, then its own.
    pages: Vec<u32>,
}

/// The work of a prompt pass.
pub struct Prefill {
    /// The tokens to read, for each response but those of a group that are new, which have the same.
    pub inputs: Vec<Vec<u32>>,
    /// For each response: its input, the first position that the cache lacks, and the slots from there on.
    pub writes: Vec<(usize, usize, Vec<u32>)>,
    pub draws: Vec<(ResponseId, Draw)>,
}

impl Scheduler {
    pub fn new(config: EngineConfig, cache: KvCache, may_cancel: bool) -> Self {
        let (running, waiting, shared, [submitted, drawn, ended], occupancy) = Default::default();
        let can_end = may_cancel || !config.end_tokens.is_empty();
        Self { config, cache, running, waiting, shared, can_end, submitted, drawn, ended, occupancy }
    }

    pub fn submit(&mut self, request: &Request) -> RequestId {
        let prompt: Arc<[u32]> = request.prompt.into();
        for (index, &key) in request.streams.iter().enumerate() {
            let new = Generation { prompt: prompt.clone(), tokens: Vec::new(), rng: stream(key), pages: Vec::new() };
            self.waiting.insert((self.submitted, index), new);
        }
        self.submitted += 1;
        self.submitted - 1
    }

    /// The pages of its own to count on for a response: enough for the mean length so far, and for a page more than it
    /// has. Counting on fewer would preempt many, and on the limit would leave most of the cache empty.
    fn claim(&self, response: &Generation) -> usize {
        let (limit, prompt) = (self.config.max_new_tokens, response.prompt.len());
        let mean = if self.can_end { (self.drawn + limit / FIRST_GUESS) / (self.ended + 1) } else { limit };
        self.config.cached_pages(prompt, mean.max(response.tokens.len() + PAGE).min(limit)) - prompt / PAGE
    }

    /// How many of the oldest waiting responses the next prompt pass takes; none, if it is not time for one.
    fn admissible(&self) -> usize {
        let limits = self.config.limits;
        let Some(free_rows @ 1..) = limits.sequences.checked_sub(self.running.len()) else { return 0 };
        let mut claimed: usize = self.running.values().map(|response| self.claim(response)).sum();
        claimed += self.shared.values().map(|(pages, _)| pages.len()).sum::<usize>();

        let (wanted, mut tokens, mut last_request) = (free_rows.saturating_add(limits.sequences / PASS_SHARE), 0, None);
        for (count, (&(request, _), response)) in self.waiting.iter().enumerate() {
            let (prompt, own_tokens) = (response.prompt.len(), response.tokens.len());
            let is_first = last_request.replace(request) != Some(request);
            tokens += own_tokens + if is_first || (own_tokens > 0 && !limits.share_prefixes) { prompt } else { 0 };
            let may_split = is_first || own_tokens > 0;
            if may_split && count > 0 && (count >= wanted || tokens > limits.tokens) {
                return count;
            }
            claimed += self.claim(response);
            claimed += if is_first && !self.shared.contains_key(&request) { prompt / PAGE } else { 0 };
            if claimed > self.cache.pages {
                return if count >= self.running.len() / PASS_SHARE { count } else { 0 };
            }
        }
        self.waiting.len()
    }

    /// Gives pages to the responses of the next prompt pass, if it is time for one.
    pub fn admit(&mut self) -> Result<Option<Prefill>> {
        let (count, mut inputs, mut writes, mut draws) = (self.admissible(), Vec::new(), Vec::new(), Vec::new());
        if count == 0 {
            ensure!(self.waiting.is_empty() || !self.running.is_empty(), "a response is too long for the KV cache");
            return Ok(None);
        }
        for _ in 0..count {
            let (id, mut response) = self.waiting.pop_first().context("no response is waiting")?;
            let input = [&response.prompt, &response.tokens[..response.tokens.len().saturating_sub(1)]].concat();
            let pages = self.config.cached_pages(input.len(), 1);
            let (start, end) = (self.give_pages(id, &mut response, pages)?, input.len().min(pages * PAGE));
            if inputs.last() != Some(&input) {
                inputs.push(input);
            }
            writes.push((inputs.len() - 1, start, (start..end).map(|at| slot(&response.pages, at)).collect()));
            if response.tokens.is_empty() {
                draws.push((id, Draw { row: inputs.len() - 1, uniform: response.rng.random() }));
            }
            self.running.insert(id, response);
        }
        self.occupancy.prompt_passes += 1;
        Ok(Some(Prefill { inputs, writes, draws }))
    }

    /// So many in all. Gives the position of the first token that they do not hold yet.
    fn give_pages(&mut self, (request, _): ResponseId, response: &mut Generation, pages: usize) -> Result<usize> {
        let (shared, users) = self.shared.entry(request).or_default();
        let (held, full) = (shared.len(), response.prompt.len() / PAGE);
        shared.extend(self.cache.allocate(full - held)?);
        *users += 1;
        response.pages = [&shared[..], &self.cache.allocate(pages - full)?].concat();
        Ok(held * PAGE)
    }

    /// Frees the pages of a response that is running, and gives it.
    fn evict(&mut self, id @ (request, _): ResponseId) -> Option<Generation> {
        let (mut response, (_, users)) = (self.running.remove(&id)?, self.shared.get_mut(&request)?);
        *users -= 1;
        let is_last = *users == 0 && self.shared.remove(&request).is_some();
        let kept = if is_last { 0 } else { response.prompt.len() / PAGE };
        self.cache.release(&std::mem::take(&mut response.pages)[kept..]);
        Some(response)
    }

    /// A step that gives each of the oldest responses one more token, after the one that is `unread` for some.
    pub fn next_rows(&mut self, unread: &[ResponseId]) -> Result<(Vec<ResponseId>, Vec<DecodeRow>)> {
        let (mut members, mut rows) = (Vec::new(), Vec::new());
        for id in self.running.keys().copied().take(self.config.limits.sequences).collect::<Vec<_>>() {
            let Some(Generation { prompt, tokens, pages, .. }) = self.running.get(&id) else { break };
            let ahead = unread.binary_search(&id).ok();
            let (drawn, last) = (tokens.len() + usize::from(ahead.is_some()), tokens[tokens.len() - 1]);
            if drawn == self.config.max_new_tokens {
                continue;
            }
            let position = prompt.len() + drawn - 1;
            let missing = position / PAGE + 1 - pages.len();
            while self.cache.free_pages() < missing && self.running.contains_key(&id) {
                let newest = self.running.keys().next_back().copied().unwrap_or(id);
                let preempted = self.evict(newest).context("no response holds a page")?;
                self.waiting.insert(newest, preempted);
                self.occupancy.preemptions += 1;
            }
            let Some(response) = self.running.get_mut(&id) else { break };
            response.pages.extend(self.cache.allocate(missing)?);
            let (token, pages) = (ahead.map_or(Token::Known(last), Token::Drawn), response.pages.clone());
            rows.push(DecodeRow { token, position, pages, uniform: response.rng.random() });
            members.push(id);
        }
        self.occupancy.steps += usize::from(!rows.is_empty());
        self.occupancy.rows += rows.len();
        Ok((members, rows))
    }

    /// Gives a response its next token, unless it has ended.
    pub fn extend(&mut self, id: ResponseId, sampled: SampledToken) -> Result<Option<Event>> {
        let Some(response) = self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id)) else { return Ok(None) };
        ensure!(
            sampled.stats.log_prob.is_finite(),
            "the model's logits are not finite; check its weights, or lower the learning rate if it was training"
        );
        response.tokens.push(sampled.token);
        self.drawn += 1;
        let is_end_token = self.config.end_tokens.contains(&sampled.token);
        let is_at_limit = response.tokens.len() == self.config.max_new_tokens;
        if is_end_token || is_at_limit {
            self.end(id);
        }
        Ok(Some(Event { id, sampled, is_end_token, is_at_limit }))
    }

    pub fn end(&mut self, id: ResponseId) {
        self.ended += usize::from(self.evict(id).or_else(|| self.waiting.remove(&id)).is_some());
    }
}
