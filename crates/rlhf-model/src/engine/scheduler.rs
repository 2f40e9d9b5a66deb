//! Which responses are read, which are decoded, and which give way.
//!
//! A response is *cached* once a prompt pass has read it. It shares its prompt's full pages with its group, and takes
//! each further page when it gets there. The oldest cached responses are decoded. When the pages run out, the newest
//! is *preempted*: it keeps its tokens and its random stream, and a later pass reads it again. The oldest always fits.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rand::Rng;
use rand_chacha::ChaCha8Rng;
use rlhf_dist::Group;
use rlhf_kernels::{DecodeRow, Draw, Drawing, Indices, PAGE, Sampled, Token, slot};

use crate::engine::cache::Cache;
use crate::engine::decoding::Decoding;
use crate::engine::{Completion, Occupancy, Request, SamplerConfig, Stop};
use crate::model::Model;
use crate::pass::pack::{Pack, Sequence};
use crate::pass::packed::Packed;
use crate::random::stream;

/// A pass adds at least one response for so many that are cached, unless no more could join it.
pub const PASS_SHARE: usize = 8;
/// Until responses have ended, they are expected to reach the limit divided by this.
const FIRST_GUESS: usize = 8;

/// Responses are numbered in the order of the requests and their streams.
type Id = usize;

pub struct Scheduler<'a> {
    model: &'a Model,
    requests: &'a [Request<'a>],
    config: &'a SamplerConfig,
    stop: Option<Stop<'a>>,
    cache: Cache,
    /// Each request's first response, and last the count of all.
    firsts: Vec<Id>,
    /// One for each response that has been read.
    completions: Vec<Completion>,
    cached: BTreeMap<Id, Response>,
    preempted: BTreeMap<Id, Response>,
    /// By request.
    prompts: HashMap<usize, Prompt>,
    drawn: usize,
    ended: usize,
    settled: usize,
    occupancy: Occupancy,
}

struct Prompt {
    full_pages: Vec<u32>,
    /// Its cached responses.
    users: usize,
}

struct Response {
    request: usize,
    rng: ChaCha8Rng,
    /// The prompt's full pages, then its own.
    pages: Vec<u32>,
}

/// A decoding step whose tokens have not been read.
struct Launched {
    /// For each row, in ascending order.
    members: Vec<Id>,
    drawing: Drawing,
}

impl<'a> Scheduler<'a> {
    pub fn new(
        model: &'a Model,
        requests: &'a [Request],
        config: &'a SamplerConfig,
        stop: Option<Stop<'a>>,
        cache: Cache,
    ) -> Self {
        let mut firsts = vec![0];
        requests.iter().for_each(|request| firsts.push(firsts[firsts.len() - 1] + request.streams.len()));
        let (completions, cached, preempted, prompts, [drawn, ended, settled], occupancy) = Default::default();
        Self {
            model,
            requests,
            config,
            stop,
            cache,
            firsts,
            completions,
            cached,
            preempted,
            prompts,
            drawn,
            ended,
            settled,
            occupancy,
        }
    }

    pub fn run(
        mut self,
        decoding: &mut Decoding,
        progress: &dyn Fn(usize) -> Result<()>,
    ) -> Result<(Vec<Completion>, Occupancy)> {
        // A GPU gets the next step before the host has seen the last one's tokens, so it never waits for the host. A
        // response that has ended then draws one token more, which is dropped.
        let (reads_late, mut unread) = (self.config.graphs || self.model.kernels().gpu().is_some(), None);
        while self.ended < self.firsts[self.requests.len()] {
            while let members @ [_, ..] = &self.admissible()[..] {
                self.read(members)?;
                progress(self.settled)?;
            }
            let started = Instant::now();
            let launched = self.launch(decoding, unread.as_ref())?;
            let due = if reads_late { std::mem::replace(&mut unread, launched) } else { launched };
            due.map_or(Ok(()), |due| self.collect(due))?;
            progress(self.settled)?;
            self.occupancy.decoding += started.elapsed();
        }
        Ok((self.completions, self.occupancy))
    }

    fn request_of(&self, id: Id) -> usize {
        self.firsts.partition_point(|&first| first <= id) - 1
    }

    fn tokens_of(&self, id: Id) -> &[Sampled] {
        self.completions.get(id).map_or(&[], |completion| &completion.tokens)
    }

    /// The pages of its own to count on for a response: enough for the mean length so far, and for a page more than it
    /// has. Counting on fewer would preempt many, and on the limit would leave most of the cache empty.
    fn claim(&self, id: Id, request: usize) -> usize {
        let (limit, prompt) = (self.config.max_new_tokens, self.requests[request].prompt.len());
        let can_end = !self.config.end_tokens.is_empty() || self.stop.is_some();
        let mean = if can_end { (self.drawn + limit / FIRST_GUESS) / (self.ended + 1) } else { limit };
        self.config.cached_pages(prompt, mean.max(self.tokens_of(id).len() + PAGE).min(limit)) - prompt / PAGE
    }

    /// The responses for the next prompt pass, if it is time for one: those that were preempted, and then new ones.
    fn admissible(&self) -> Vec<Id> {
        let (limits, mut members) = (self.config.limits, Vec::new());
        let Some(free_rows @ 1..) = limits.sequences.checked_sub(self.cached.len()) else { return members };
        let mut claimed: usize = self.cached.iter().map(|(&id, response)| self.claim(id, response.request)).sum();
        claimed += self.prompts.values().map(|prompt| prompt.full_pages.len()).sum::<usize>();

        let (wanted, mut tokens, mut last_request) = (free_rows.saturating_add(limits.sequences / PASS_SHARE), 0, None);
        for id in self.preempted.keys().copied().chain(self.completions.len()..self.firsts[self.requests.len()]) {
            let (request, own_tokens) = (self.request_of(id), self.tokens_of(id).len());
            let (prompt, is_first) =
                (self.requests[request].prompt.len(), last_request.replace(request) != Some(request));
            tokens += own_tokens + if is_first || (own_tokens > 0 && !limits.share_prefixes) { prompt } else { 0 };
            let may_split = is_first || own_tokens > 0;
            if may_split && !members.is_empty() && (members.len() >= wanted || tokens > limits.tokens) {
                break;
            }
            claimed += self.claim(id, request);
            claimed += if is_first && !self.prompts.contains_key(&request) { prompt / PAGE } else { 0 };
            if claimed > self.cache.pages {
                return if members.len() >= self.cached.len() / PASS_SHARE { members } else { Vec::new() };
            }
            members.push(id);
        }
        members
    }

    /// One prompt pass: caches these responses, and draws the first token of each that is new.
    fn read(&mut self, members: &[Id]) -> Result<()> {
        // The tokens to read, for each response but those of a group that are new, which have the same.
        let (mut inputs, mut writes, mut draws) = (Vec::<Vec<u32>>::new(), Vec::new(), Vec::new());
        for &id in members {
            let (request, tokens) = (self.request_of(id), self.tokens_of(id));
            let (prompt, is_new) = (self.requests[request].prompt, tokens.is_empty());
            let earlier = tokens[..tokens.len().saturating_sub(1)].iter().map(|drawn| drawn.token);
            let input: Vec<u32> = prompt.iter().copied().chain(earlier).collect();
            let mut response = self.preempted.remove(&id).unwrap_or_else(|| Response {
                request,
                rng: stream(self.requests[request].streams[id - self.firsts[request]]),
                pages: Vec::new(),
            });
            let pages = self.config.cached_pages(input.len(), 1);
            let (start, end) = (self.give_pages(&mut response, pages)?, input.len().min(pages * PAGE));
            if inputs.last() != Some(&input) {
                inputs.push(input);
            }
            writes.push((
                inputs.len() - 1,
                start,
                (start..end).map(|at| slot(&response.pages, at)).collect::<Vec<_>>(),
            ));
            if is_new {
                self.completions.push(Completion::default());
                draws.push((id, Draw { row: inputs.len() - 1, uniform: response.rng.random() }));
            }
            self.cached.insert(id, response);
        }

        // Only the logits that predict the placeholder are wanted.
        let sequences: Vec<Sequence> = inputs.iter().map(|prompt| Sequence { prompt, response: &[0] }).collect();
        let (model, pack) = (self.model, Pack::new(&sequences, self.config.limits.share_prefixes)?);
        let rows = writes.iter().flat_map(|(input, start, slots)| pack.rows_of(*input).skip(*start).take(slots.len()));
        let (rows, slots): (Indices, Indices) =
            (rows.collect(), writes.iter().flat_map(|write| &write.2).copied().collect());
        let features = Packed::new(model, &pack, Group::default())?.infer(|layer, saved| {
            let tables = self.cache.layers[layer].iter().filter(|_| !rows.is_empty());
            for (table, x) in tables.zip([saved.mixed.qkv.key, saved.mixed.qkv.value]) {
                model.kernels().scatter(table, &slots, &model.kernels().gather(&x, &rows)?)?;
            }
            Ok(())
        })?;
        self.occupancy.prompt_passes += 1;
        if draws.is_empty() {
            return Ok(());
        }
        let (new, draws): (Vec<Id>, Vec<Draw>) = draws.into_iter().unzip();
        let sampled = model.kernels().sample(&model.apply_head(&features)?, &draws, self.config.sampling)?;
        new.into_iter().zip(sampled).try_for_each(|(id, sampled)| self.extend(id, sampled))
    }

    /// So many in all. Gives the position of the first token that they do not hold yet.
    fn give_pages(&mut self, response: &mut Response, pages: usize) -> Result<usize> {
        let full = self.requests[response.request].prompt.len() / PAGE;
        let prompt = self.prompts.entry(response.request).or_insert(Prompt { full_pages: Vec::new(), users: 0 });
        let held = prompt.full_pages.len();
        prompt.full_pages.extend(self.cache.allocate(full - held)?);
        prompt.users += 1;
        response.pages = [&prompt.full_pages[..], &self.cache.allocate(pages - full)?].concat();
        Ok(held * PAGE)
    }

    fn take_pages(&mut self, response: &mut Response) {
        let (pages, full) = (std::mem::take(&mut response.pages), self.requests[response.request].prompt.len() / PAGE);
        let is_last = self.prompts.get_mut(&response.request).is_some_and(|prompt| {
            prompt.users -= 1;
            prompt.users == 0
        });
        if is_last {
            self.prompts.remove(&response.request);
        }
        self.cache.release(&pages[if is_last { 0 } else { full }..]);
    }

    /// Starts a step that gives each of the oldest responses one more token, after any that is `unread`.
    fn launch(&mut self, decoding: &mut Decoding, unread: Option<&Launched>) -> Result<Option<Launched>> {
        let (mut members, mut rows) = (Vec::new(), Vec::new());
        for id in self.cached.keys().copied().take(self.config.limits.sequences).collect::<Vec<_>>() {
            let Some(response) = self.cached.get(&id) else { break };
            let (tokens, ahead) = (self.tokens_of(id), unread.and_then(|step| step.members.binary_search(&id).ok()));
            let (drawn, last) = (tokens.len() + usize::from(ahead.is_some()), tokens[tokens.len() - 1].token);
            if drawn == self.config.max_new_tokens {
                continue;
            }
            let position = self.requests[response.request].prompt.len() + drawn - 1;
            let missing = position / PAGE + 1 - response.pages.len();
            while self.cache.free_pages() < missing && self.cached.contains_key(&id) {
                self.preempt_newest()?;
            }
            let Some(response) = self.cached.get_mut(&id) else { break };
            response.pages.extend(self.cache.allocate(missing)?);
            let (token, pages) = (ahead.map_or(Token::Known(last), Token::Drawn), response.pages.clone());
            rows.push(DecodeRow { token, position, pages, uniform: response.rng.random() });
            members.push(id);
        }
        if members.is_empty() {
            return Ok(None);
        }
        self.occupancy.steps += 1;
        self.occupancy.rows += members.len();
        Ok(Some(Launched { members, drawing: decoding.launch(self.model, &self.cache, rows, self.config.sampling)? }))
    }

    fn preempt_newest(&mut self) -> Result<()> {
        let (id, mut response) = self.cached.pop_last().context("no response holds a page")?;
        self.take_pages(&mut response);
        self.preempted.insert(id, response);
        self.occupancy.preemptions += 1;
        Ok(())
    }

    fn collect(&mut self, Launched { members, drawing }: Launched) -> Result<()> {
        let (sampled, busy) = drawing.wait()?;
        self.occupancy.busy += busy;
        for (id, sampled) in members.into_iter().zip(sampled) {
            if self.cached.contains_key(&id) || self.preempted.contains_key(&id) {
                self.extend(id, sampled)?;
            }
        }
        Ok(())
    }

    fn extend(&mut self, id: Id, sampled: Sampled) -> Result<()> {
        ensure!(
            sampled.stats.log_prob.is_finite(),
            "the model's logits are not finite; check its weights, or lower the learning rate if it was training"
        );
        let Completion { tokens, truncated } = &mut self.completions[id];
        tokens.push(sampled);
        let ends =
            self.config.end_tokens.contains(&sampled.token) || self.stop.map_or(Ok(false), |stop| stop(tokens))?;
        let left = self.config.max_new_tokens - tokens.len();
        self.drawn += 1;
        self.settled += 1;
        if ends || left == 0 {
            *truncated = !ends;
            tokens.shrink_to_fit();
            self.ended += 1;
            self.settled += left;
            self.preempted.remove(&id);
            if let Some(mut response) = self.cached.remove(&id) {
                self.take_pages(&mut response);
            }
        }
        Ok(())
    }
}
