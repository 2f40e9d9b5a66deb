//! The inference engine: continuous batching over a paged KV cache, on the same weights that are being trained.
//!
//! [`Driver`](driver::Driver) is the entry point. It steps an [`Engine`], which asks the scheduler for the next prefill
//! or decode step and runs that step on the model.

mod cache;
pub mod driver;
pub mod echo;
pub mod generate;
mod generation;
mod logits;
mod mirror;
pub mod penalties;
pub mod request;
mod runner;
mod scheduler;
pub mod size;
mod speculation;
mod states;
mod window;

use std::sync::PoisonError;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use rlhf_kernels::{DecodeOutput, PAGE_SIZE, PendingTokens, SampleRequest, SampledToken};

use crate::arch::builder::{Head, Training};
use crate::engine::cache::KvCache;
use crate::engine::generation::{Generation, Prefill};
use crate::engine::mirror::Command;
use crate::engine::request::{
    Alternatives, DecodingParams, EngineConfig, EngineEvent, EngineRequest, EngineStats, RequestId, ResponseId,
    Workload,
};
use crate::engine::runner::DecodeRunner;
use crate::engine::scheduler::{CACHED_TOKENS_PER_PREFILL_TOKEN, ScheduledDecode, Scheduler};
use crate::engine::size::{CacheCost, CacheSize};
use crate::engine::speculation::{Drafter, Drafts, MIN_DECODE_ROWS, StepCost, accepted_rows};
use crate::footprint::{Footprint, MicroBatchSize};
use crate::hardware::Hardware;
use crate::model::{Model, ModelOptions};
use crate::params::Activity;
use crate::pass::pack::{PackedBatch, Sequence};
use crate::pass::packed::PackedForward;
use crate::pass::routes::{RouteRecorder, SampledRoutes};
use crate::precedence::Precedence;
use crate::prefix::PrefixHash;

pub(crate) use speculation::ResponseHistory;

/// The tokens that one step sampled. The three lists have an entry for each token.
#[derive(Default)]
struct StepOutput {
    ids: Vec<ResponseId>,
    tokens: Vec<SampledToken>,
    alternatives: Vec<Alternatives>,
}

/// A decode step that has been launched, and whose tokens the host has not read yet.
struct LaunchedStep {
    ids: Vec<ResponseId>,
    drafts: Vec<Option<u32>>,
    alternatives: Vec<Alternatives>,
    tokens: PendingTokens,
}

/// Generates responses with one model. It owns the KV cache, which is freed when the engine is dropped. It may only be
/// used inside [`Model::with_weights_held`].
pub struct Engine {
    scheduler: Scheduler,
    /// The next decode step is launched before the host reads this one's tokens, so a GPU never waits for the host. As
    /// a result, a response that has ended samples one extra token, which is dropped.
    in_flight: Option<LaunchedStep>,
    runner: DecodeRunner,
    /// When the last decode step began. The caller's time until the next step counts as decode time, because the GPU
    /// may be idle during it.
    decoding_since: Option<Instant>,
    /// The commands that have not been broadcast yet, if this engine [leads](Self::lead) other ranks.
    pending_commands: Option<Vec<Command>>,
    /// Held by a sampling replica on the CPU while it has work, which makes the trainer wait.
    precedence: Option<Precedence>,
    /// The experts chosen so far, if they are being recorded.
    routes: Option<SampledRoutes>,
}

impl Engine {
    pub fn new(model: &Model, config: EngineConfig, workload: Workload) -> Result<Self> {
        let longest = workload.longest.next_multiple_of(PAGE_SIZE);
        // A recurrent state cannot be rolled back after a rejected draft.
        let speculates = config.speculate && !model.config.is_recurrent();
        let wanted_rows = if speculates { workload.responses.max(MIN_DECODE_ROWS) } else { workload.responses };
        let max_rows = config.limits.sequences.min(wanted_rows);
        let use_graphs = config.graphs && model.params.holds_blocks();
        let runner = DecodeRunner::new(model, max_rows, longest / PAGE_SIZE, use_graphs)?;

        let (cost, budget) = cache_budget(model, &config, longest, workload.prefix_caching)?;
        ensure!(
            cost.bytes(longest, 1) <= budget,
            "one response needs {longest} tokens of KV cache, and its budget holds {}",
            cost.max_tokens(budget, 1, longest)
        );
        let wanted_tokens = workload.tokens.max(longest) / PAGE_SIZE * PAGE_SIZE;
        let wanted_sequences = config.max_cached_sequences(workload.responses, workload.prefix_caching);
        let local_size = cost.fit(budget, longest, wanted_tokens, wanted_sequences);
        // The ranks of a tensor-parallel group must schedule identically, so they all use the smallest size.
        let tensor_group = model.ranks().tensor;
        let size = CacheSize {
            pages: tensor_group.all_reduce_min(local_size.pages)?,
            window_pages: tensor_group.all_reduce_min(local_size.window_pages)?,
            states: tensor_group.all_reduce_min(local_size.states)?,
        };
        let cache = KvCache::new(model, size, workload.prefix_caching)?;
        let mut scheduler = Scheduler::new(config, cache, workload.may_cancel);
        if speculates {
            let cost = StepCost::new(model.kernels().gpu().is_some(), model.config.routers > 0, max_rows);
            let history = std::mem::take(&mut *model.response_history.lock().unwrap_or_else(PoisonError::into_inner));
            scheduler.drafter = Some(Drafter::new(cost, history));
        }
        Ok(Self {
            scheduler,
            in_flight: None,
            runner,
            decoding_since: None,
            pending_commands: None,
            precedence: None,
            routes: None,
        })
    }

    /// The length of the longest prompt and response that the KV cache could hold.
    pub fn max_sequence_len(model: &Model, config: &EngineConfig) -> Result<usize> {
        let (cost, budget) = cache_budget(model, config, PAGE_SIZE, true)?;
        Ok(cost.max_tokens(budget, 1, model.config.context))
    }

    pub fn submit(&mut self, request: &EngineRequest, decoding: DecodingParams) -> RequestId {
        self.queue_command(|| Command::Submit {
            prompt: request.prompt.into(),
            streams: request.streams.clone(),
            decoding,
        });
        self.scheduler.submit(request, decoding)
    }

    /// Ends a response, unless it has already ended, and frees its pages. It produces no further events.
    pub fn cancel(&mut self, id: ResponseId) {
        self.queue_command(|| Command::Cancel(id));
        self.scheduler.end(id);
    }

    /// Whether every submitted response has ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
    }

    /// Runs a prefill if the scheduler admits any responses, and otherwise a decode step.
    pub fn step(&mut self, model: &Model) -> Result<Vec<EngineEvent>> {
        self.broadcast_commands(model, Command::Step)?;
        if model.params.is_replica && model.kernels().gpu().is_none() {
            self.precedence.get_or_insert_with(Precedence::take);
        }
        self.stop_decode_timer();
        let StepOutput { ids, tokens, alternatives } = match self.scheduler.admit()? {
            Some(prefill) => self.prefill(model, prefill)?,
            None => self.decode(model)?,
        };
        let mut events = Vec::with_capacity(ids.len());
        for ((id, token), alternatives) in ids.into_iter().zip(tokens).zip(alternatives) {
            events.extend(self.scheduler.append_token(id, token, alternatives)?);
        }
        Ok(events)
    }

    /// Frees the KV cache, and leaves the captured graphs and the finished responses with the model for its next
    /// engine.
    pub fn finish(mut self, model: &Model) -> Result<EngineStats> {
        self.broadcast_commands(model, Command::Finish)?;
        self.stop_decode_timer();
        drop(self.in_flight);
        self.runner.finish(model)?;
        // On a GPU, drafts change the rounding. No checkpoint holds the history, so it would make resuming inexact.
        if let Some(drafter) = self.scheduler.drafter
            && model.kernels().gpu().is_none()
        {
            *model.response_history.lock().unwrap_or_else(PoisonError::into_inner) = drafter.history;
        }
        Ok(self.scheduler.stats)
    }

    /// Starts to record which experts are chosen, if the model has any.
    fn record_routes(&mut self, model: &Model) {
        if model.config.routers > 0 {
            self.routes = Some(SampledRoutes::default());
        }
    }

    fn take_routes(&mut self) -> SampledRoutes {
        self.routes.take().unwrap_or_default()
    }

    /// See [`Driver::serve_other_ranks`](driver::Driver::serve_other_ranks).
    fn serve_other_ranks(&mut self, model: &Model) -> Result<bool> {
        self.precedence = None;
        self.broadcast_commands(model, Command::ServeOtherRanks)?;
        Ok(self.runner.serve_other_ranks(model, Activity::Waiting)? != Activity::Waiting)
    }

    fn stop_decode_timer(&mut self) {
        if let Some(since) = self.decoding_since.take() {
            self.scheduler.stats.decoding += since.elapsed();
        }
    }

    /// Fills the KV cache for the admitted responses, and samples the first token of those that have none yet.
    fn prefill(&mut self, model: &Model, prefill: Prefill) -> Result<StepOutput> {
        let Prefill { inputs, access, new_ids: ids, mut draws, .. } = prefill;
        let sequences = Vec::from_iter(inputs.iter().map(|input| Sequence::last_position(input.tokens())));
        let pack = PackedBatch::new(&sequences, self.scheduler.config.limits.share_prefixes)?;
        let recorder = self.routes.as_mut().map(|routes| RouteRecorder::new(routes, pack.prefix_hashes(&sequences)));
        let mut pass = PackedForward::prefill(model, pack, &self.scheduler.cache.layers, &access, recorder)?;
        self.scheduler.stats.prefill_tokens += pass.slice.tokens.len();
        let features = pass.infer()?;
        if draws.is_empty() {
            return Ok(StepOutput::default());
        }
        let mut logits = model.apply_head(&features)?;
        if self.has_masks(&ids) {
            // Requests with one prompt share a row of logits, but may have different masks.
            let rows = draws.iter().map(|draw| logits.narrow(0, draw.row, 1)).collect::<Result<Vec<_>, _>>()?;
            logits = Tensor::cat(&rows, 0)?.force_contiguous()?;
            for (row, draw) in draws.iter_mut().enumerate() {
                draw.row = row;
            }
            self.apply_masks(model, &logits, &ids)?;
        }
        let alternatives = self.alternatives(model, &logits, &ids, draws.iter().map(|draw| draw.row))?;
        let mut tokens = model.kernels().sample(&logits, &draws)?;
        self.apply_penalties(&logits, &ids, &draws, &mut tokens)?;
        Ok(StepOutput { ids, tokens, alternatives })
    }

    /// Launches a decode step. Returns its tokens, or the previous step's if tokens are read one step late.
    fn decode(&mut self, model: &Model) -> Result<StepOutput> {
        self.decoding_since = Some(Instant::now());
        // Penalties and masks depend on the last token, so with them no step is launched before the last one is read.
        let changes_logits = self.scheduler.running.values().any(Generation::changes_logits);
        // Drafts continue from the last token, so they too need the host to have read every step.
        let drafts = if changes_logits { Drafts::new() } else { self.scheduler.draft() };
        let is_synchronous = changes_logits || !drafts.is_empty();
        let ScheduledDecode { ids, rows, drafts } = match &self.in_flight {
            Some(_) if is_synchronous => ScheduledDecode::default(),
            Some(in_flight) => self.scheduler.schedule_decode(&in_flight.ids, &drafts)?,
            None => self.scheduler.schedule_decode(&[], &drafts)?,
        };
        let mut host_draws = Vec::new();
        if changes_logits {
            for (index, row) in rows.iter().enumerate() {
                host_draws.push(SampleRequest { row: index, uniform: row.uniform, sampling: row.sampling });
            }
        }

        let mut launched = None;
        if !rows.is_empty() {
            let tokens = self.runner.launch(model, &self.scheduler.cache, rows)?;
            let logits = self.runner.logits(ids.len())?;
            self.apply_masks(model, &logits, &ids)?;
            let alternatives = self.alternatives(model, &logits, &ids, 0..)?;
            launched = Some(LaunchedStep { ids, drafts, alternatives, tokens });
        }
        let reads_late = !is_synchronous && (self.scheduler.config.graphs || model.kernels().gpu().is_some());
        let to_read = if reads_late {
            std::mem::replace(&mut self.in_flight, launched)
        } else {
            self.in_flight.take().or(launched)
        };
        match to_read {
            Some(step) => self.read_tokens(model, step, &host_draws),
            None => Ok(StepOutput::default()),
        }
    }

    /// Waits for a decode step. `host_draws` has an entry for each row if any response's logits are changed, or
    /// else is empty.
    fn read_tokens(&mut self, model: &Model, step: LaunchedStep, host_draws: &[SampleRequest]) -> Result<StepOutput> {
        let LaunchedStep { ids, drafts, alternatives, tokens } = step;
        let DecodeOutput { mut tokens, routes: step_routes, time } = tokens.wait()?;
        if !host_draws.is_empty() {
            let logits = self.runner.logits(ids.len())?;
            self.resample_masked(model, &logits, &ids, host_draws, &mut tokens)?;
            self.apply_penalties(&logits, &ids, host_draws, &mut tokens)?;
        }
        self.scheduler.stats.busy += time;
        let accepted = accepted_rows(&drafts, tokens.iter().map(|sampled| sampled.token));
        if let Some(routes) = &mut self.routes {
            let mut prefix: Option<PrefixHash> = None;
            let prefixes = ids.iter().zip(&drafts).zip(&accepted).map(|((id, draft), &is_accepted)| {
                prefix = match *draft {
                    None => self.scheduler.prefix_hash(id),
                    Some(token) => prefix.filter(|_| is_accepted).map(|prefix| prefix.extended(token)),
                };
                prefix
            });
            self.runner.record_routes(routes, &step_routes, prefixes)?;
        }

        let mut output = StepOutput::default();
        for (row, alternatives) in alternatives.into_iter().enumerate().filter(|&(row, _)| accepted[row]) {
            self.scheduler.stats.accepted_draft_tokens += usize::from(drafts[row].is_some());
            output.ids.push(ids[row]);
            output.tokens.push(tokens[row]);
            output.alternatives.push(alternatives);
        }
        Ok(output)
    }
}

/// The cost of the KV cache, and the bytes that it may use. The free memory is only an estimate, so it never reduces
/// the budget below one sequence of `longest` tokens.
fn cache_budget(
    model: &Model,
    config: &EngineConfig,
    longest: usize,
    prefix_caching: bool,
) -> Result<(CacheCost, u64)> {
    let options = ModelOptions::new(Head::Language, Training::Frozen);
    let footprint = Footprint::on(Hardware::of(model.kernels()), &model.config, &options)?;
    let free_bytes = match model.kernels().gpu() {
        // A replica runs concurrently with training, so the free memory depends on timing. It follows the plan alone.
        Some(gpu) if !model.params.is_replica => gpu.memory()?.free,
        _ => u64::MAX,
    };
    let tokens = config.limits.tokens.max(longest);
    let cached_rows = if prefix_caching { CACHED_TOKENS_PER_PREFILL_TOKEN * tokens } else { 0 };
    let prefill_bytes = footprint.prefill_bytes(MicroBatchSize { tokens, longest }, config.limits.sequences);
    // Weights that are cast or offloaded may not have their working copies yet.
    let reserved_bytes =
        prefill_bytes + footprint.workspace_per_cached_token * cached_rows as u64 + model.params.missing_bytes();
    let available = (free_bytes / 10 * 9).saturating_sub(reserved_bytes).max(footprint.cache.bytes(longest, 1));
    Ok((footprint.cache, available.min(config.cache_bytes as u64)))
}
