//! Sampling with continuous batching, on the very weights that are being trained.
//!
//! A prompt is read once for all its responses, in a pack that also shares what it has in common with other prompts.
//! Its responses share its full pages, and each gets a copy of the last, partly filled one. A response starts only
//! when there are pages for its greatest length, so none is ever evicted; when it ends, a waiting one takes its place.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use rand::Rng;
use rand_chacha::ChaCha8Rng;
use rlhf_core::Sharded;
use rlhf_dist::Group;
use rlhf_kernels::{Draw, Indices, Sampled, Sampling};
use serde::{Deserialize, Serialize};

use crate::cache::{Cache, PAGE, slot};
use crate::decode::{Decoding, Last};
use crate::slice::Slice;
use crate::{Footprint, Hardware, Head, Limits, Model, Options, Pack, Sequence, StreamKey, Training, stream};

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
    /// Record decoding steps and replay them, where the kernels can.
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
    /// Whether it reached the limit with no end token.
    pub truncated: bool,
}

impl SamplerConfig {
    /// The pages that a prompt takes, and those that each of its responses adds.
    fn pages(&self, prompt: usize) -> (usize, usize) {
        (prompt.div_ceil(PAGE), (prompt % PAGE + self.max_new_tokens - 1).div_ceil(PAGE))
    }

    /// The cached tokens that one response to a prompt of this length needs.
    pub fn tokens_for_one(&self, prompt: usize) -> usize {
        let (shared, own) = self.pages(prompt);
        (shared + own) * PAGE
    }
}

impl Model {
    /// The responses to each request in turn. `progress` is told how many of the most possible tokens are settled,
    /// and stops the sampling by failing. Every rank calls it at once, with requests of its own or none.
    pub fn sample(
        &self,
        requests: &[Request],
        config: &SamplerConfig,
        progress: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Vec<Completion>> {
        let blocks = (0..self.config.layers).filter(|_| self.ranks.plan.gather_for_sampling);
        let _held = blocks.map(|block| self.hold(block, None)).collect::<Result<Vec<_>>>()?;
        self.together(|| {
            let mut sampler = Sampler::new(self, requests, config)?;
            loop {
                sampler.fill()?;
                progress(sampler.settled)?;
                if sampler.running.is_empty() {
                    return Ok(sampler.completions);
                }
                sampler.decode()?;
            }
        })
    }
}

struct Sampler<'a> {
    model: &'a Model,
    config: &'a SamplerConfig,
    requests: &'a [Request<'a>],
    decoding: Decoding,
    cache: Cache<'a>,
    /// One for each request that has been read.
    prompts: Vec<Prompt>,
    /// They have their first token, but no pages of their own yet.
    waiting: VecDeque<Response>,
    running: Vec<Response>,
    completions: Vec<Completion>,
    settled: usize,
}

struct Prompt {
    pages: Vec<u32>,
    unfinished: usize,
}

struct Response {
    request: usize,
    completion: usize,
    rng: ChaCha8Rng,
    /// The prompt's full pages, then its own.
    pages: Vec<u32>,
}

impl<'a> Sampler<'a> {
    fn new(model: &'a Model, requests: &'a [Request], config: &'a SamplerConfig) -> Result<Self> {
        ensure!(config.max_new_tokens > 0 && requests.iter().all(|r| !r.streams.is_empty()), "nothing to sample");
        let longest = requests.iter().map(|request| config.tokens_for_one(request.prompt.len())).max().unwrap_or(0);
        let affordable = Self::affordable_tokens(model, config, longest)?;
        ensure!(
            longest <= affordable,
            "one response needs {longest} tokens of KV cache, and its budget holds {affordable}"
        );

        let whole = |request: &Request| {
            let (shared, own) = config.pages(request.prompt.len());
            shared + own * request.streams.len()
        };
        let useful =
            requests.iter().map(whole).sum::<usize>().min(config.limits.sequences.saturating_mul(longest / PAGE));
        // A recording holds the weights' addresses, so they must stay whole.
        let records =
            config.graphs && (model.ranks.plan.gather_for_sampling || !model.ranks.divides(Sharded::Parameters));
        let mut cache = Cache::new(model, useful.min(affordable / PAGE).max(1) + usize::from(records))?;
        let decoding = Decoding::new(longest / PAGE, cache.allocate(records.into())?.pop());
        let (prompts, waiting, running, completions) = Default::default();
        Ok(Self { model, config, requests, decoding, cache, prompts, waiting, running, completions, settled: 0 })
    }

    /// For the cache. It is tried with `longest` however little seems to be free, since that is an estimate.
    fn affordable_tokens(model: &Model, config: &SamplerConfig, longest: usize) -> Result<usize> {
        let options = Options { recompute: true, ..Options::new(Head::Language, Training::Frozen) };
        let footprint = Footprint::on(Hardware::of(model.kernels()), &model.config, &options)?;
        let free = model.kernels.gpu().map_or(Ok(u64::MAX), |gpu| gpu.memory().map(|memory| memory.free))?;
        // Weights that are rounded or offloaded have no working copy yet.
        let needed = footprint.pass(config.limits.tokens.max(longest)) + model.missing_bytes();
        let room = (free / 10 * 9).saturating_sub(needed) / footprint.cached_token;
        Ok((config.cache_bytes / footprint.cached_token as usize).min(longest.max(room as usize)))
    }

    /// Starts responses, and reads further prompts, for as long as there is room.
    fn fill(&mut self) -> Result<()> {
        while self.running.len() < self.config.limits.sequences {
            if let Some(next) = self.waiting.front() {
                if self.config.pages(self.requests[next.request].prompt.len()).1 > self.cache.free_pages() {
                    break;
                }
                self.start_next()?;
            } else {
                match self.admissible() {
                    0 => break,
                    count => self.read_prompts(count)?,
                }
            }
        }
        Ok(())
    }

    /// How many of the unread prompts to read now. Each can start a response, so sampling never stalls.
    fn admissible(&self) -> usize {
        let (mut pages, mut sequences, mut tokens) = (0, self.running.len(), 0);
        let fits = |request: &&Request| {
            let (shared, own) = self.config.pages(request.prompt.len());
            let fits = pages + shared + own <= self.cache.free_pages()
                && sequences < self.config.limits.sequences
                && (tokens == 0 || tokens + request.prompt.len() <= self.config.limits.tokens);
            pages += shared + own * request.streams.len();
            sequences += request.streams.len();
            tokens += request.prompt.len();
            fits
        };
        self.requests[self.prompts.len()..].iter().take_while(fits).count()
    }

    /// Caches the next `count` prompts, and draws the first token of each of their responses.
    fn read_prompts(&mut self, count: usize) -> Result<()> {
        let (model, requests) = (self.model, &self.requests[self.prompts.len()..][..count]);
        // Only the logits that predict the placeholder are wanted.
        let sequences: Vec<Sequence> = requests.iter().map(|r| Sequence { prompt: r.prompt, response: &[0] }).collect();
        let pack = Pack::new(&sequences, self.config.limits.share_prefixes)?;

        let (mut rows, mut slots, mut responses) = (Vec::new(), Vec::new(), Vec::new());
        for (index, request) in requests.iter().enumerate() {
            let pages = self.cache.allocate(self.config.pages(request.prompt.len()).0)?;
            rows.extend(pack.rows_of(index));
            slots.extend((0..request.prompt.len()).map(|position| slot(&pages, position)));
            for &key in &request.streams {
                let (request, completion) = (self.prompts.len(), self.completions.len());
                responses.push((index, Response { request, completion, rng: stream(key), pages: Vec::new() }));
                self.completions.push(Completion::default());
            }
            self.prompts.push(Prompt { pages, unfinished: request.streams.len() });
        }
        let [rows, slots]: [Indices; 2] = [rows, slots].map(Indices::from_iter);
        let features = model.infer(&Slice::new(model, &pack, Group::default()), |layer, saved| {
            let qkv = saved.projected.qkv;
            self.cache.write(
                layer,
                &slots,
                &model.kernels.gather(&qkv.key, &rows)?,
                &model.kernels.gather(&qkv.value, &rows)?,
            )
        })?;
        let unfinished = self.extend(&features, responses)?;
        self.waiting.extend(unfinished);
        Ok(())
    }

    fn start_next(&mut self) -> Result<()> {
        let Some(mut response) = self.waiting.pop_front() else { return Ok(()) };
        let (prompt, length) = (&self.prompts[response.request].pages, self.requests[response.request].prompt.len());
        let own = self.cache.allocate(self.config.pages(length).1)?;
        if !length.is_multiple_of(PAGE) {
            self.cache.copy(prompt[length / PAGE], own[0], length % PAGE);
        }
        response.pages = [&prompt[..length / PAGE], &own].concat();
        self.running.push(response);
        Ok(())
    }

    /// Gives every running response one more token.
    fn decode(&mut self) -> Result<()> {
        let running = std::mem::take(&mut self.running);
        let mut sequences = Vec::new();
        for Response { request, completion, pages, .. } in &running {
            let drawn = &self.completions[*completion].tokens;
            let position = self.requests[*request].prompt.len() + drawn.len() - 1;
            sequences.push(Last { token: drawn[drawn.len() - 1].token, position, pages });
        }
        self.cache.finish_copies()?;
        let features = self.decoding.step(self.model, &self.cache, &sequences)?;
        self.running = self.extend(&features, running.into_iter().enumerate().collect())?;
        Ok(())
    }

    /// Draws a token for each response from its row of `features`, and gives back the responses that go on.
    fn extend(&mut self, features: &Tensor, mut responses: Vec<(usize, Response)>) -> Result<Vec<Response>> {
        let draws: Vec<Draw> =
            responses.iter_mut().map(|(row, r)| Draw { row: *row, uniform: r.rng.random() }).collect();
        let logits = self.model.apply_head(features)?;
        let sampled = self.model.kernels.sample(&logits, &draws, self.config.sampling)?;

        let mut unfinished = Vec::new();
        for ((_, response), sampled) in responses.into_iter().zip(sampled) {
            ensure!(
                sampled.stats.log_prob.is_finite(),
                "the model's logits are not finite; check its weights, or lower the learning rate if it was training"
            );
            let completion = &mut self.completions[response.completion];
            completion.tokens.push(sampled);
            let (ended, left) =
                (self.config.end_tokens.contains(&sampled.token), self.config.max_new_tokens - completion.tokens.len());
            self.settled += 1;
            if ended || left == 0 {
                completion.truncated = !ended;
                self.settled += left;
                self.finish(response);
            } else {
                unfinished.push(response);
            }
        }
        Ok(unfinished)
    }

    fn finish(&mut self, response: Response) {
        let shared = self.requests[response.request].prompt.len() / PAGE;
        self.cache.release(response.pages.get(shared..).unwrap_or_default());
        let prompt = &mut self.prompts[response.request];
        prompt.unfinished -= 1;
        if prompt.unfinished == 0 {
            self.cache.release(&prompt.pages);
        }
    }
}
