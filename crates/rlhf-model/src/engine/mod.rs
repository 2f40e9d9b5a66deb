//! Sampling with continuous batching, on the very weights that are being trained.

mod cache;
pub mod request;
mod runner;
pub mod sample;
mod scheduler;

use std::time::Instant;

use anyhow::{Result, ensure};
use rlhf_dist::Group;
use rlhf_kernels::{Draw, Indices, PAGE, PendingTokens, SampledToken};

use crate::arch::builder::{Head, Training};
use crate::engine::cache::KvCache;
use crate::engine::request::{EngineConfig, Event, Occupancy, Request, RequestId, ResponseId, Workload};
use crate::engine::runner::DecodeRunner;
use crate::engine::scheduler::{Prefill, Scheduler};
use crate::footprint::Footprint;
use crate::hardware::Hardware;
use crate::model::{Model, Options};
use crate::pass::pack::{Pack, Sequence};
use crate::pass::packed::Packed;

/// Owns the KV cache, which dropping it frees. It works for one model, within [`Model::with_weights_held`].
pub struct Engine {
    scheduler: Scheduler,
    /// A GPU gets the next step before the host has seen the last one's tokens, so it never waits for the host. A
    /// response that has ended then draws one token more, which is dropped.
    unread: Option<(Vec<ResponseId>, PendingTokens)>,
    runner: DecodeRunner,
    /// The caller's time after a decoding step counts as decoding, since a GPU may idle through it.
    decoding_since: Option<Instant>,
}

impl Engine {
    pub fn new(model: &Model, config: EngineConfig, workload: Workload) -> Result<Self> {
        let longest = config.tokens_for_one(workload.longest_prompt);
        let room = [config.limits.sequences.min(workload.responses), longest / PAGE];
        let runner = DecodeRunner::of(model, room, config.graphs && model.params.holds_blocks())?;
        let affordable = affordable_tokens(model, &config, longest)?;
        ensure!(
            longest <= affordable,
            "one response needs {longest} tokens of KV cache, and its budget holds {affordable}"
        );
        let cache = KvCache::new(model, workload.tokens.min(affordable) / PAGE)?;
        Ok(Self {
            scheduler: Scheduler::new(config, cache, workload.may_cancel),
            unread: None,
            runner,
            decoding_since: None,
        })
    }

    pub fn submit(&mut self, request: &Request) -> RequestId {
        self.scheduler.submit(request)
    }

    /// Ends a response, if it has not ended, and frees its pages. It has no further event.
    pub fn cancel(&mut self, id: ResponseId) {
        self.scheduler.end(id);
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
    }

    /// One prompt pass if it is time for one, or else one decoding step.
    pub fn step(&mut self, model: &Model) -> Result<Vec<Event>> {
        self.stop_clock();
        let drawn = match self.scheduler.admit()? {
            Some(prefill) => self.prefill(model, prefill)?,
            None => self.decode(model)?,
        };
        drawn.into_iter().filter_map(|(id, sampled)| self.scheduler.extend(id, sampled).transpose()).collect()
    }

    /// Frees the cache, and leaves the recorded steps with the model for its next engine.
    pub fn finish(mut self, model: &Model) -> Result<Occupancy> {
        self.stop_clock();
        drop(self.unread);
        self.runner.finish(model).map(|()| self.scheduler.occupancy)
    }

    fn stop_clock(&mut self) {
        self.scheduler.occupancy.decoding +=
            self.decoding_since.take().map(|since| since.elapsed()).unwrap_or_default();
    }

    /// Caches some responses, and draws the first token of each that is new.
    fn prefill(
        &self,
        model: &Model,
        Prefill { inputs, writes, draws }: Prefill,
    ) -> Result<Vec<(ResponseId, SampledToken)>> {
        let (Scheduler { config, cache, .. }, kernels) = (&self.scheduler, model.kernels());
        // Only the logits that predict the placeholder are wanted.
        let sequences: Vec<Sequence> = inputs.iter().map(|prompt| Sequence { prompt, response: &[0] }).collect();
        let pack = Pack::new(&sequences, config.limits.share_prefixes)?;
        let rows = writes.iter().flat_map(|(input, start, slots)| pack.rows_of(*input).skip(*start).take(slots.len()));
        let (rows, slots): (Indices, Indices) = (rows.collect(), writes.iter().flat_map(|it| &it.2).copied().collect());
        let features = Packed::new(model, &pack, Group::default())?.infer(|layer, saved| {
            let tables = cache.layers[layer].iter().filter(|_| !rows.is_empty());
            for (table, x) in tables.zip([saved.mixed.qkv.key, saved.mixed.qkv.value]) {
                kernels.scatter(table, &slots, &kernels.gather(&x, &rows)?)?;
            }
            Ok(())
        })?;
        if draws.is_empty() {
            return Ok(Vec::new());
        }
        let (new, draws): (Vec<ResponseId>, Vec<Draw>) = draws.into_iter().unzip();
        Ok(new.into_iter().zip(kernels.sample(&model.apply_head(&features)?, &draws, config.sampling)?).collect())
    }

    /// Launches a step, and gives the tokens of the one that is due.
    fn decode(&mut self, model: &Model) -> Result<Vec<(ResponseId, SampledToken)>> {
        self.decoding_since = Some(Instant::now());
        let (members, rows) = self.scheduler.next_rows(self.unread.as_ref().map_or(&[], |(members, _)| members))?;
        let Scheduler { config, cache, occupancy, .. } = &mut self.scheduler;
        let pending = (!rows.is_empty()).then(|| self.runner.launch(model, cache, rows, config.sampling));
        let mut due = pending.transpose()?.map(|pending| (members, pending));
        if config.graphs || model.kernels().gpu().is_some() {
            std::mem::swap(&mut due, &mut self.unread);
        }
        let Some((members, pending)) = due else { return Ok(Vec::new()) };
        let (sampled, busy) = pending.wait()?;
        occupancy.busy += busy;
        Ok(members.into_iter().zip(sampled).collect())
    }
}

/// For the cache. It is tried with `longest` however little seems to be free, since that is an estimate.
fn affordable_tokens(model: &Model, config: &EngineConfig, longest: usize) -> Result<usize> {
    let options = Options::new(Head::Language, Training::Frozen);
    let footprint = Footprint::on(Hardware::of(model.kernels()), &model.config, &options)?;
    let free = model.kernels().gpu().map_or(Ok(u64::MAX), |gpu| gpu.memory().map(|memory| memory.free))?;
    // Weights that are rounded or offloaded may have no working copy yet.
    let needed = footprint.prompt_pass(config.limits.tokens.max(longest), config.limits.sequences)
        + model.params.missing_bytes();
    let room = (free / 10 * 9).saturating_sub(needed) / footprint.cached_token;
    Ok((config.cache_bytes / footprint.cached_token as usize).min(longest.max(room as usize)))
}
