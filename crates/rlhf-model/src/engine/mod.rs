//! Sampling with continuous batching, on the very weights that are being trained.

mod cache;
pub mod echo;
mod generation;
mod mirror;
pub mod penalties;
pub mod request;
mod runner;
pub mod sample;
mod scheduler;
pub mod size;
mod states;
mod window;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use rlhf_kernels::{DecodeRow, Draw, PAGE, PendingTokens, SampledToken, Step, TopRequest};

use crate::arch::builder::{Head, Training};
use crate::engine::cache::KvCache;
use crate::engine::generation::Prefill;
use crate::engine::mirror::Command;
use crate::engine::penalties::Penalties;
use crate::engine::request::{
    Alternatives, Decoding, EngineConfig, Event, Occupancy, Request, RequestId, ResponseId, Workload,
};
use crate::engine::runner::DecodeRunner;
use crate::engine::scheduler::{CACHED_PER_TOKEN, Scheduler};
use crate::engine::size::{CacheCost, CacheSize};
use crate::footprint::{Footprint, MicroBatch};
use crate::hardware::Hardware;
use crate::model::{Model, Options};
use crate::params::Activity;
use crate::pass::pack::{Pack, Sequence};
use crate::pass::packed::Packed;
use crate::precedence::Precedence;

type Drawn = Vec<((ResponseId, SampledToken), Alternatives)>;

/// Owns the KV cache, which dropping it frees. It works for one model, within [`Model::with_weights_held`].
pub struct Engine {
    scheduler: Scheduler,
    /// A GPU gets the next step before the host has seen the last one's tokens, so it never waits for the host. A
    /// response that has ended then draws one token more, which is dropped.
    unread: Option<(Vec<ResponseId>, Vec<Alternatives>, PendingTokens)>,
    runner: DecodeRunner,
    /// The caller's time after a decoding step counts as decoding, since a GPU may idle through it.
    decoding_since: Option<Instant>,
    /// If it [leads](Self::lead) other ranks, what they have yet to be told.
    untold: Option<Vec<Command>>,
    /// A replica's on the CPU, for as long as it has work.
    precedence: Option<Precedence>,
}

impl Engine {
    pub fn new(model: &Model, config: EngineConfig, workload: Workload) -> Result<Self> {
        let longest = workload.longest.next_multiple_of(PAGE);
        let room = [config.limits.sequences.min(workload.responses), longest / PAGE];
        let runner = DecodeRunner::of(model, room, config.graphs && model.params.holds_blocks())?;
        let (cost, budget) = budget(model, &config, longest, workload.keeps_prefixes)?;
        ensure!(
            cost.bytes(longest, 1) <= budget,
            "one response needs {longest} tokens of KV cache, and its budget holds {}",
            cost.most_tokens(budget, 1, longest)
        );
        let wanted = [
            workload.tokens.max(longest) / PAGE * PAGE,
            config.most_sequences(workload.responses, workload.keeps_prefixes),
        ];
        // Ranks that split each matrix must schedule alike, whatever each has free.
        let size = cost.fit(budget, longest, wanted);
        let least = |own| model.params.ranks.tensor.min(own);
        let size = CacheSize {
            pages: least(size.pages)?,
            window_pages: least(size.window_pages)?,
            states: least(size.states)?,
        };
        let cache = KvCache::new(model, size, workload.keeps_prefixes)?;
        Ok(Self {
            scheduler: Scheduler::new(config, cache, workload.may_cancel),
            unread: None,
            runner,
            decoding_since: None,
            untold: None,
            precedence: None,
        })
    }

    /// The longest prompt and response that the cache can hold.
    pub fn most_tokens(model: &Model, config: &EngineConfig) -> Result<usize> {
        budget(model, config, PAGE, true).map(|(cost, budget)| cost.most_tokens(budget, 1, model.config.context))
    }

    pub fn submit(&mut self, request: &Request, decoding: Decoding) -> RequestId {
        self.note(|| Command::Submit(request.prompt.into(), request.streams.clone(), decoding));
        self.scheduler.submit(request, decoding)
    }

    /// For a request that has just been submitted, to an engine that leads no other rank.
    pub fn penalize(&mut self, request: RequestId, penalties: &Arc<Penalties>) {
        for (_, response) in self.scheduler.waiting.range_mut((request, 0)..(request + 1, 0)) {
            response.penalties = Some(penalties.clone());
        }
    }

    /// Ends a response, if it has not ended, and frees its pages. It has no further event.
    pub fn cancel(&mut self, id: ResponseId) {
        self.note(|| Command::Cancel(id));
        self.scheduler.end(id);
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
    }

    /// One prompt pass if it is time for one, or else one decoding step.
    pub fn step(&mut self, model: &Model) -> Result<Vec<Event>> {
        self.tell(model, Command::Step)?;
        if model.params.is_replica && model.kernels().gpu().is_none() {
            self.precedence.get_or_insert_with(Precedence::take);
        }
        self.stop_clock();
        let drawn = match self.scheduler.admit()? {
            Some(prefill) => self.prefill(model, prefill)?,
            None => self.decode(model)?,
        };
        let extend = |((id, sampled), alternatives)| self.scheduler.extend(id, sampled, alternatives).transpose();
        drawn.into_iter().filter_map(extend).collect()
    }

    /// While it is idle and more requests may come: serves any rank that needs this one's weights, and says if one did.
    pub fn stand_by(&mut self, model: &Model) -> Result<bool> {
        self.precedence = None;
        self.tell(model, Command::StandBy)?;
        Ok(self.runner.serve_others(model, Activity::Waiting)? != Activity::Waiting)
    }

    /// Frees the cache, and leaves the recorded steps with the model for its next engine.
    pub fn finish(mut self, model: &Model) -> Result<Occupancy> {
        self.tell(model, Command::Finish)?;
        self.stop_clock();
        drop(self.unread);
        self.runner.finish(model).map(|()| self.scheduler.occupancy)
    }

    fn stop_clock(&mut self) {
        self.scheduler.occupancy.decoding +=
            self.decoding_since.take().map(|since| since.elapsed()).unwrap_or_default();
    }

    /// Caches some responses, and draws the first token of each that is new.
    fn prefill(&mut self, model: &Model, Prefill { inputs, traffic, draws, .. }: Prefill) -> Result<Drawn> {
        let Scheduler { config, cache, occupancy, .. } = &mut self.scheduler;
        let kernels = model.kernels();
        // Only the logits that predict the placeholder are wanted.
        let sequences: Vec<Sequence> = inputs.iter().map(|prompt| Sequence { prompt, response: &[0] }).collect();
        let pack = Pack::new(&sequences, config.limits.share_prefixes)?;
        let mut pass = Packed::with_cache(model, pack, &cache.layers, &traffic)?;
        occupancy.prompt_tokens += pass.slice.tokens.len();
        let features = pass.infer()?;
        if draws.is_empty() {
            return Ok(Vec::new());
        }
        let ((new, draws), logits): ((Vec<ResponseId>, Vec<Draw>), _) =
            (draws.into_iter().unzip(), model.apply_head(&features)?);
        let alternatives = self.alternatives(model, &logits, new.iter().zip(draws.iter().map(|draw| draw.row)))?;
        let mut tokens = kernels.sample(&logits, &draws)?;
        self.apply_penalties(&logits, &new, &draws, &mut tokens)?;
        Ok(new.into_iter().zip(tokens).zip(alternatives).collect())
    }

    /// Launches a step, and gives the tokens of the one that is due.
    fn decode(&mut self, model: &Model) -> Result<Drawn> {
        self.decoding_since = Some(Instant::now());
        // The host samples a penalized response's token, so the next step cannot be launched before it has.
        let has_penalties = self.scheduler.running.values().any(|response| response.penalties.is_some());
        let (members, rows) = match &self.unread {
            Some(_) if has_penalties => Default::default(),
            unread => self.scheduler.next_rows(unread.as_ref().map_or(&[], |(members, ..)| members))?,
        };
        let draw = |(row, it): (usize, &DecodeRow)| Draw { row, uniform: it.uniform, sampling: it.sampling };
        let draws = Vec::from_iter(rows.iter().enumerate().filter(|_| has_penalties).map(draw));
        let mut due = None;
        if !rows.is_empty() {
            let pending = self.runner.launch(model, &self.scheduler.cache, rows)?;
            let alternatives =
                self.alternatives(model, &self.runner.logits(members.len())?, members.iter().zip(0..))?;
            due = Some((members, alternatives, pending));
        }
        if draws.is_empty() && (self.scheduler.config.graphs || model.kernels().gpu().is_some()) {
            std::mem::swap(&mut due, &mut self.unread);
        }
        let Some((members, alternatives, pending)) = due else { return Ok(Vec::new()) };
        let Step { mut tokens, notes, time } = pending.wait()?;
        if !draws.is_empty() {
            self.apply_penalties(&self.runner.logits(members.len())?, &members, &draws, &mut tokens)?;
        }
        self.scheduler.occupancy.busy += time;
        self.runner.keep_routes(model, &notes, members.iter().map(|id| self.scheduler.prefix(id)))?;
        Ok(members.into_iter().zip(tokens).zip(alternatives).collect())
    }

    /// Samples again the tokens of those responses that have penalties.
    fn apply_penalties(
        &self,
        logits: &Tensor,
        ids: &[ResponseId],
        draws: &[Draw],
        tokens: &mut [SampledToken],
    ) -> Result<()> {
        for ((id, &draw), token) in ids.iter().zip(draws).zip(tokens) {
            if let Some(response) = self.scheduler.running.get(id)
                && let Some(penalties) = &response.penalties
            {
                *token = penalties.sample(logits, draw, &response.prompt, &response.tokens)?;
            }
        }
        Ok(())
    }

    /// For each response, from its row of `logits`. Only if some are asked for does the host wait for a GPU.
    fn alternatives<'a>(
        &self,
        model: &Model,
        logits: &Tensor,
        rows: impl Iterator<Item = (&'a ResponseId, usize)>,
    ) -> Result<Vec<Alternatives>> {
        let request = |(id, row): (&ResponseId, usize)| {
            let Decoding { alternatives: count, sampling, .. } = self.scheduler.running.get(id)?.decoding;
            (count > 0).then(|| TopRequest { row, temperature: sampling.stats_temperature(), count })
        };
        let wanted = Vec::from_iter(rows.map(request));
        let requests = Vec::from_iter(wanted.iter().flatten().copied());
        let mut found = model.kernels().top_tokens(logits, &requests)?.into_iter();
        Ok(wanted.iter().map(|request| request.and_then(|_| found.next()).unwrap_or_default()).collect())
    }
}

/// For the cache, in bytes. It is tried with `longest` however little seems to be free, since that is an estimate.
fn budget(model: &Model, config: &EngineConfig, longest: usize, keeps_prefixes: bool) -> Result<(CacheCost, u64)> {
    let options = Options::new(Head::Language, Training::Frozen);
    let footprint = Footprint::on(Hardware::of(model.kernels()), &model.config, &options)?;
    // Beside training, what is free depends on the clock, so a replica goes by the plan alone.
    let gpu = model.kernels().gpu().filter(|_| !model.params.is_replica);
    let free = gpu.map_or(Ok(u64::MAX), |gpu| gpu.memory().map(|memory| memory.free))?;
    let tokens = config.limits.tokens.max(longest);
    let cached_rows = if keeps_prefixes { CACHED_PER_TOKEN * tokens } else { 0 };
    let pass = footprint.prompt_pass(MicroBatch { tokens, longest }, config.limits.sequences);
    // Weights that are rounded or offloaded may have no working copy yet.
    let needed = pass + footprint.cached_row * cached_rows as u64 + model.params.missing_bytes();
    let room = (free / 10 * 9).saturating_sub(needed).max(footprint.cache.bytes(longest, 1));
    Ok((footprint.cache, room.min(config.cache_bytes as u64)))
}
