//! Decides which responses are prefilled, which are decoded, and which are preempted.
//!
//! A response is *waiting* until a prefill admits it, and is then *running*. It shares the full pages of its prompt
//! with every sequence that has the same prefix, and allocates further pages as it grows. Each decode step takes the
//! oldest running responses. When the pages run out, the newest response is *preempted*: it keeps its tokens and its
//! random stream, and waits to be prefilled again. The oldest response always fits.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{DecodeRow, InputToken, MAX_NGRAM, PAGE_SIZE, SampleRequest, SampledToken};

use crate::engine::cache::{KvCache, UnwrittenPages};
use crate::engine::generation::{Allocation, Generation, Prefill};
use crate::engine::request::{
    Alternatives, DecodingParams, EngineConfig, EngineEvent, EngineRequest, EngineStats, MAX_RUNNING_PER_ADMISSION,
    RequestId, ResponseId,
};
use crate::engine::size::pages_in_window;
use crate::engine::speculation::{Drafter, Drafts};
use crate::prefix::{PrefixHash, PrefixKey};
use crate::random::stream;

/// Before any response has ended, the expected length of a response is its limit divided by this.
const INITIAL_LENGTH_DIVISOR: usize = 8;
/// For a cached token, a prefill holds only the inputs of attention. This many cached tokens therefore count as one
/// token against the prefill's limit.
pub const CACHED_TOKENS_PER_PREFILL_TOKEN: usize = 8;

pub struct Scheduler {
    pub config: EngineConfig,
    pub cache: KvCache,
    pub running: BTreeMap<ResponseId, Generation>,
    pub waiting: BTreeMap<ResponseId, Generation>,
    pub stats: EngineStats,
    /// `None` without speculative decoding.
    pub drafter: Option<Drafter>,
    /// Whether a response can end before its limit, by an end token or by being cancelled.
    may_end_early: bool,
    submitted_requests: usize,
    sampled_tokens: usize,
    ended_responses: usize,
}

/// The batch of one decode step, with a row for each response, followed by a row for each of its draft tokens.
#[derive(Default)]
pub struct ScheduledDecode {
    pub ids: Vec<ResponseId>,
    pub rows: Vec<DecodeRow>,
    /// The input token of each row that is a draft.
    pub drafts: Vec<Option<u32>>,
}

impl Scheduler {
    pub fn new(config: EngineConfig, cache: KvCache, may_cancel: bool) -> Self {
        Self {
            may_end_early: may_cancel || !config.end_tokens.is_empty(),
            config,
            cache,
            running: BTreeMap::new(),
            waiting: BTreeMap::new(),
            stats: EngineStats::default(),
            drafter: None,
            submitted_requests: 0,
            sampled_tokens: 0,
            ended_responses: 0,
        }
    }

    pub fn submit(&mut self, request: &EngineRequest, decoding: DecodingParams) -> RequestId {
        let id = self.submitted_requests;
        self.submitted_requests += 1;
        let prompt: Arc<[u32]> = request.prompt.into();
        let prefix_hash = PrefixKey::new(&prompt, &[]).hash();
        for (index, &key) in request.streams.iter().enumerate() {
            let response = Generation {
                prompt: prompt.clone(),
                tokens: Vec::new(),
                prefix_hash,
                prompt_hash: prefix_hash,
                decoding,
                penalties: None,
                mask: None,
                rng: stream(key),
                cached_tokens: 0,
                allocation: Allocation::default(),
            };
            self.waiting.insert((id, index), response);
        }
        id
    }

    /// The number of pages to reserve for a response: enough for the mean response length so far, and at least one page
    /// more than it has. Reserving fewer would cause many preemptions, and reserving for the length limit would leave
    /// most of the cache empty.
    fn reserved_pages(&self, response: &Generation) -> usize {
        let limit = response.decoding.max_new_tokens;
        let mean_len = if self.may_end_early {
            (self.sampled_tokens + limit / INITIAL_LENGTH_DIVISOR) / (self.ended_responses + 1)
        } else {
            limit
        };
        let expected_len = mean_len.max(response.tokens.len() + PAGE_SIZE).min(limit);
        response.decoding.cached_pages(response.prompt.len(), expected_len)
    }

    /// How many of the oldest waiting responses the next prefill admits. It is 0 if the next step should decode.
    fn admissible_count(&self) -> usize {
        let limits = self.config.limits;
        let cache = &self.cache;
        let free_batch_slots = limits.sequences.saturating_sub(self.running.len());
        if free_batch_slots == 0 {
            return 0;
        }
        // A sliding-window pool as large as the main pool never runs out first. In a smaller one, the count below
        // treats no page as shared.
        let window = cache.window.as_ref().filter(|window| window.size < cache.size());
        let window_size = window.map_or(0, |window| window.size);
        let max_window_pages = window.map_or(0, |window| pages_in_window(window.window));
        let free_states = cache.states.as_ref().map_or(usize::MAX, |states| states.available());

        let mut total_pages = cache.size() - cache.available();
        let mut total_window_pages = 0;
        for response in self.running.values() {
            let reserved = self.reserved_pages(response);
            total_pages += reserved.saturating_sub(response.allocation.pages.len());
            total_window_pages += reserved.min(max_window_pages);
        }

        let max_count = free_batch_slots.saturating_add(limits.sequences / MAX_RUNNING_PER_ADMISSION);
        let mut prefill_tokens = 0;
        let mut previous_request = None;
        for (count, (&(request, _), response)) in self.waiting.iter().enumerate() {
            let prompt_len = response.prompt.len();
            let was_preempted = !response.tokens.is_empty();
            let starts_request = previous_request != Some(request);
            previous_request = Some(request);

            // The later responses of a request share the full prompt pages of its first response.
            let mut shared_pages = prompt_len / PAGE_SIZE;
            prefill_tokens += response.tokens.len();
            if starts_request {
                let key = PrefixKey::new(&response.prompt, &[]);
                let hit = cache.find(key);
                let cached_len =
                    cache.readable(key, &hit, &UnwrittenPages::default()).slots.len() / PAGE_SIZE * PAGE_SIZE;
                prefill_tokens += prompt_len - cached_len + cached_len / CACHED_TOKENS_PER_PREFILL_TOKEN;
                shared_pages = hit.full_pages.iter().filter(|&&page| cache.is_used(page)).count();
            } else if was_preempted && !limits.share_prefixes {
                prefill_tokens += prompt_len;
            }
            // The new responses of one request cost a single prefill, so the limits never separate them.
            let may_stop_here = count > 0 && (starts_request || was_preempted);
            if may_stop_here && (count >= max_count || prefill_tokens > limits.tokens) {
                return count;
            }

            let reserved = self.reserved_pages(response);
            total_pages += reserved - shared_pages;
            total_window_pages += reserved.min(max_window_pages);
            if total_pages > cache.size() || total_window_pages > window_size || count >= free_states {
                let is_worth_a_prefill = count >= self.running.len() / MAX_RUNNING_PER_ADMISSION;
                return if is_worth_a_prefill { count } else { 0 };
            }
        }
        self.waiting.len()
    }

    /// Allocates the cache for the responses of the next prefill. Returns `None` if the next step should decode.
    pub fn admit(&mut self) -> Result<Option<Prefill>> {
        let count = self.admissible_count();
        if count == 0 {
            ensure!(self.waiting.is_empty() || !self.running.is_empty(), "a response is too long for the KV cache");
            return Ok(None);
        }
        let mut prefill = Prefill::default();
        for _ in 0..count {
            let (id, mut response) = self.waiting.pop_first().context("no response is waiting")?;
            response.allocate(&mut self.cache, &mut prefill)?;
            if response.tokens.is_empty() {
                prefill.new_ids.push(id);
                prefill.draws.push(SampleRequest {
                    row: prefill.inputs.len() - 1,
                    uniform: response.uniform(0),
                    sampling: response.decoding.sampling,
                });
            }
            self.running.insert(id, response);
        }
        self.stats.prefills += 1;
        prefill.take_snapshots(&mut self.cache)?;
        Ok(Some(prefill))
    }

    /// Removes a response from the running set and releases its part of the cache. Returns `None` if it is not running.
    fn evict(&mut self, id: ResponseId) -> Option<Generation> {
        let mut response = self.running.remove(&id)?;
        response.release(&mut self.cache);
        Some(response)
    }

    fn preempt_newest(&mut self) -> Result<()> {
        let (id, mut response) = self.running.pop_last().context("no response holds a page")?;
        response.release(&mut self.cache);
        self.waiting.insert(id, response);
        self.stats.preemptions += 1;
        Ok(())
    }

    /// The drafts that are worth verifying in the next decode step.
    pub fn draft(&mut self) -> Drafts {
        match &mut self.drafter {
            Some(drafter) => drafter.draft(&self.running, &self.config.end_tokens),
            None => Drafts::new(),
        }
    }

    /// Schedules a decode step for the oldest running responses, and preempts the newest if pages run out.
    ///
    /// `in_flight` lists the rows of the previous step, in order, if the host has not read its tokens yet. Those
    /// responses are one token further than their `tokens` show, and can have no drafts.
    pub fn schedule_decode(&mut self, in_flight: &[ResponseId], drafts: &Drafts) -> Result<ScheduledDecode> {
        let mut step = ScheduledDecode::default();
        let oldest = Vec::from_iter(self.running.keys().copied().take(self.config.limits.sequences));
        for id in oldest {
            // If this response has been preempted, so have all that follow it.
            let Some(response) = self.running.get_mut(&id) else { break };
            let in_flight_row = in_flight.binary_search(&id).ok();
            let length = response.tokens.len() + usize::from(in_flight_row.is_some());
            if length == response.decoding.max_new_tokens {
                continue;
            }
            let token = match in_flight_row {
                Some(row) => InputToken::Sampled(row),
                None => InputToken::Known(response.tokens[response.tokens.len() - 1]),
            };
            let position = response.prompt.len() + length - 1;
            let missing_pages = position / PAGE_SIZE + 1 - response.allocation.pages.len();
            response.slide_window(&mut self.cache, position);
            while !self.cache.has_room(missing_pages) && self.running.contains_key(&id) {
                self.preempt_newest()?;
            }

            let Some(response) = self.running.get_mut(&id) else { break };
            let window_pages = response.grow(&mut self.cache, position)?;
            // Only recurrent models read the previous tokens, and they have no drafts.
            let known_tokens = response.prompt.iter().chain(&response.tokens[..length - 1]);
            let mut previous = [0; MAX_NGRAM - 1];
            for (slot, &token) in previous.iter_mut().zip(known_tokens.rev()) {
                *slot = token;
            }
            let draft_tokens = drafts.get(&id).into_iter().flatten().copied();
            for (offset, draft) in std::iter::once(None).chain(draft_tokens.map(Some)).enumerate() {
                step.ids.push(id);
                step.drafts.push(draft);
                step.rows.push(DecodeRow {
                    token: draft.map_or(token, InputToken::Known),
                    previous,
                    position: position + offset,
                    pages: response.allocation.pages.clone(),
                    window_pages: window_pages.clone(),
                    state: response.allocation.state_slot,
                    uniform: response.uniform(length + offset),
                    sampling: response.decoding.sampling,
                });
            }
        }
        self.stats.steps += usize::from(!step.rows.is_empty());
        let draft_rows = step.drafts.iter().flatten().count();
        self.stats.rows += step.rows.len() - draft_rows;
        self.stats.draft_tokens += draft_rows;
        Ok(step)
    }

    /// The hash of a response's prompt and its tokens so far, or `None` if it has ended.
    pub fn prefix_hash(&self, id: &ResponseId) -> Option<PrefixHash> {
        let response = self.running.get(id).or_else(|| self.waiting.get(id))?;
        Some(response.prefix_hash)
    }

    /// Appends a sampled token to a response, and ends the response at an end token or at its limit. Returns `None` if
    /// the response had already ended.
    pub fn append_token(
        &mut self,
        id: ResponseId,
        sampled: SampledToken,
        alternatives: Alternatives,
    ) -> Result<Option<EngineEvent>> {
        let Some(response) = self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id)) else { return Ok(None) };
        ensure!(
            sampled.stats.log_prob.is_finite(),
            "the model's logits are not finite; check its weights, or lower the learning rate if it was training"
        );
        response.tokens.push(sampled.token);
        response.prefix_hash = response.prefix_hash.extended(sampled.token);
        self.sampled_tokens += 1;
        let cached_tokens = response.cached_tokens;
        let is_end_token = !response.decoding.ignore_eos && self.config.end_tokens.contains(&sampled.token);
        let is_at_limit = response.tokens.len() == response.decoding.max_new_tokens;
        if is_end_token || is_at_limit {
            self.end(id);
        }
        Ok(Some(EngineEvent { id, sampled, alternatives, cached_tokens, is_end_token, is_at_limit }))
    }

    /// Ends a running or waiting response. It does nothing if the response has already ended.
    pub fn end(&mut self, id: ResponseId) {
        let Some(response) = self.evict(id).or_else(|| self.waiting.remove(&id)) else { return };
        self.ended_responses += 1;
        if let Some(drafter) = &mut self.drafter {
            drafter.finish(id, &response);
        }
    }
}

#[cfg(test)]
mod tests {
    use rlhf_kernels::{Sampling, TokenStats};

    use super::*;
    use crate::pass::micro_batch::BatchLimits;

    const END_TOKEN: u32 = 0;
    const ORDINARY_TOKEN: u32 = 9;

    fn scheduler(pages: usize, max_new_tokens: usize, prefix_caching: bool) -> Scheduler {
        let config = EngineConfig {
            sampling: Sampling::GREEDY,
            max_new_tokens,
            end_tokens: vec![END_TOKEN],
            limits: BatchLimits { tokens: 1024, sequences: 4, share_prefixes: true },
            cache_bytes: usize::MAX,
            graphs: false,
            speculate: false,
        };
        Scheduler::new(config, KvCache::without_layers(pages, prefix_caching), false)
    }

    fn submit(scheduler: &mut Scheduler, prompt: &[u32], n: u64) {
        let streams = (0..n).map(|index| [index, 0, 0, 0]).collect();
        scheduler.submit(&EngineRequest { prompt, streams }, scheduler.config.default_params());
    }

    fn sampled(token: u32) -> SampledToken {
        SampledToken { token, drawn_log_prob: 0.0, stats: TokenStats::default() }
    }

    /// Runs one step with a model that always samples `token`.
    fn step(scheduler: &mut Scheduler, token: u32) -> Vec<EngineEvent> {
        let ids = match scheduler.admit().unwrap() {
            Some(prefill) => prefill.new_ids,
            None => scheduler.schedule_decode(&[], &Drafts::new()).unwrap().ids,
        };
        let sampled = sampled(token);
        ids.into_iter().filter_map(|id| scheduler.append_token(id, sampled, Vec::new()).unwrap()).collect()
    }

    #[test]
    fn a_group_is_prefilled_once_and_shares_its_full_prompt_pages() {
        let mut scheduler = scheduler(16, 8, false);
        submit(&mut scheduler, &[1; 2 * PAGE_SIZE + 1], 3);
        let prefill = scheduler.admit().unwrap().unwrap();
        assert_eq!(prefill.inputs.len(), 1);
        assert_eq!(prefill.new_ids, [(0, 0), (0, 1), (0, 2)]);
        // Two pages are shared, and each response has its own page for the prompt's last token.
        assert_eq!(scheduler.cache.available(), 16 - 2 - 3);
    }

    #[test]
    fn an_end_token_ends_a_response_and_frees_its_pages() {
        let mut scheduler = scheduler(4, 8, false);
        submit(&mut scheduler, &[1, 2, 3], 1);
        step(&mut scheduler, ORDINARY_TOKEN);
        assert_eq!(scheduler.cache.available(), 3);
        assert!(step(&mut scheduler, END_TOKEN)[0].is_end_token);
        assert_eq!(scheduler.cache.available(), 4);
    }

    #[test]
    fn a_token_that_arrives_after_cancellation_is_dropped() {
        let mut scheduler = scheduler(4, 8, false);
        submit(&mut scheduler, &[1], 1);
        scheduler.admit().unwrap();
        scheduler.end((0, 0));
        let late = sampled(ORDINARY_TOKEN);
        assert!(scheduler.append_token((0, 0), late, Vec::new()).unwrap().is_none());
    }

    #[test]
    fn the_newest_response_is_preempted_and_still_reaches_its_limit() {
        // Each response grows to three pages, and the cache has four.
        let limit = 3 * PAGE_SIZE;
        let mut scheduler = scheduler(4, limit, false);
        submit(&mut scheduler, &[1], 1);
        submit(&mut scheduler, &[2], 1);
        let mut events = Vec::new();
        while scheduler.stats.preemptions == 0 {
            events.extend(step(&mut scheduler, ORDINARY_TOKEN));
            assert!(!scheduler.running.is_empty());
        }
        assert_eq!(Vec::from_iter(scheduler.waiting.keys().copied()), [(1, 0)]);

        while !scheduler.running.is_empty() || !scheduler.waiting.is_empty() {
            events.extend(step(&mut scheduler, ORDINARY_TOKEN));
        }
        assert_eq!(events.iter().filter(|event| event.id == (1, 0)).count(), limit);
    }

    #[test]
    fn a_step_in_flight_supplies_the_next_input_token() {
        let mut scheduler = scheduler(4, 8, false);
        submit(&mut scheduler, &[1, 2, 3], 1);
        step(&mut scheduler, ORDINARY_TOKEN);
        let first = scheduler.schedule_decode(&[], &Drafts::new()).unwrap();
        let second = scheduler.schedule_decode(&first.ids, &Drafts::new()).unwrap();
        assert!(matches!(second.rows[0].token, InputToken::Sampled(0)));
        assert_eq!(second.rows[0].position, first.rows[0].position + 1);
    }

    #[test]
    fn prefix_caching_reuses_all_but_the_last_token_of_a_repeated_prompt() {
        let mut scheduler = scheduler(8, 8, true);
        let prompt = [1; PAGE_SIZE + 5];
        submit(&mut scheduler, &prompt, 1);
        assert_eq!(step(&mut scheduler, END_TOKEN)[0].cached_tokens, 0);
        submit(&mut scheduler, &prompt, 1);
        assert_eq!(step(&mut scheduler, END_TOKEN)[0].cached_tokens, prompt.len() - 1);
    }

    #[test]
    fn a_prompt_that_can_never_fit_is_an_error() {
        let mut scheduler = scheduler(1, 8, false);
        submit(&mut scheduler, &[1; 2 * PAGE_SIZE], 1);
        assert!(scheduler.admit().is_err());
    }
}
