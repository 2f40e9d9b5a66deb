//! Launches decode steps.
//!
//! On a GPU, a step's batch is padded to one of a few sizes, and a CUDA graph is captured for each size. The graphs
//! stay valid for as long as the weights keep their addresses.
//!
//! Under expert parallelism on GPUs, decode steps are collective. NCCL then requires every rank to launch the same
//! graph, so the ranks agree on a batch size, and a rank without rows of its own launches the graph too.

use std::collections::HashMap;
use std::sync::PoisonError;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_kernels::check::seconds_for;
use rlhf_kernels::{CapturedStep, DecodeBatch, DecodeRow, InputToken, Op, PAGE_SIZE, PendingTokens, Sampling};

use crate::engine::cache::KvCache;
use crate::engine::size::CacheSize;
use crate::hardware::Hardware;
use crate::model::Model;
use crate::params::Activity;
use crate::pass::buffers::DecodeBuffers;
use crate::pass::decode::DecodeStep;
use crate::pass::routes::SampledRoutes;
use crate::prefix::PrefixHash;

/// Page tables are sized for at least this many tokens, or for the model's context if that is shorter, so that a longer
/// prompt does not require capturing the graphs again.
const PAGE_TABLE_TOKENS: usize = 1 << 17;

pub struct DecodeRunner {
    batch: DecodeBatch,
    buffers: DecodeBuffers,
    /// The captured steps, by padded batch size.
    graphs: HashMap<usize, CachedGraph>,
}

struct CachedGraph {
    graph: CapturedStep,
    /// The GEMM FLOPs for each row.
    flops_per_row: u64,
}

fn padded_batch_size(model: &Model, rows: usize) -> usize {
    Hardware::of(model.kernels()).padded_decode_rows(rows)
}

impl DecodeRunner {
    /// A runner for steps of up to `max_rows` rows with up to `max_pages` pages each. It reuses the runner that the
    /// model's last engine left, if that is large enough. `use_graphs` requires the weights of all blocks to be held.
    pub fn new(model: &Model, mut max_rows: usize, mut max_pages: usize, use_graphs: bool) -> Result<Self> {
        if model.params.gathers_rows_for_experts() {
            max_rows = model.ranks().lockstep.all_reduce_max(max_rows)?;
            max_pages = model.ranks().lockstep.all_reduce_max(max_pages)?;
        }
        let max_rows = padded_batch_size(model, max_rows);
        if let Some(cached) = Self::take_cached(model)
            && use_graphs
            && cached.batch.has_room_for([max_rows, max_pages])
        {
            return Ok(*cached);
        }

        let kernels = model.kernels();
        let config = &model.config;
        let max_pages = max_pages.max(config.context.min(PAGE_TABLE_TOKENS).div_ceil(PAGE_SIZE));
        let buffers = DecodeBuffers::new(model, max_rows)?;
        let batch = DecodeBatch::new(kernels, &config.caches, [max_rows, max_pages], buffers.routes.clone())?;
        let mut runner = Self { batch, buffers, graphs: HashMap::new() };
        if use_graphs {
            // Every size is captured now, because the sizes that will occur depend on the responses.
            for rows in (1..=max_rows).filter(|&rows| rows == padded_batch_size(model, rows)) {
                runner.capture(model, rows)?;
            }
        }
        Ok(runner)
    }

    fn take_cached(model: &Model) -> Option<Box<Self>> {
        let cached = model.cached_runner.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        cached.downcast().ok()
    }

    fn capture(&mut self, model: &Model, rows: usize) -> Result<()> {
        let mut ops = Vec::new();
        let mut push_op = |op| {
            ops.push(op);
            Ok(())
        };
        let flops = DecodeStep::run(model, &mut self.buffers, rows, &mut push_op)?;
        let graph = CapturedStep::new(model.kernels(), &ops, &self.batch)?;
        self.graphs.insert(rows, CachedGraph { graph, flops_per_row: flops / rows as u64 });
        Ok(())
    }

    /// Launches a decode step without waiting for its tokens.
    pub fn launch(&mut self, model: &Model, cache: &KvCache, rows: Vec<DecodeRow>) -> Result<PendingTokens> {
        let row_count = rows.len();
        let batch_size = Self::agree_on_batch_size(model, padded_batch_size(model, row_count))?;
        self.batch.fill(model.kernels(), &cache.layers, rows)?;
        let flops_per_row = self.run(model, batch_size)?;
        model.flops.add_linear(row_count as u64 * flops_per_row);
        Ok(self.batch.start_reading(model.kernels())?)
    }

    /// Announces a step of `rows` rows to the ranks that must take part in it, and returns the size that all pad to.
    fn agree_on_batch_size(model: &Model, rows: usize) -> Result<usize> {
        if !model.params.gathers_rows_for_experts() {
            model.params.announce_pass()?;
            return Ok(rows);
        }
        // Other ranks' prefills go first.
        loop {
            let busiest = model.params.sync_activity(Activity::Decoding(rows), &|sums| model.idle_pass(sums))?;
            if let Activity::Decoding(agreed) = busiest {
                return Ok(agreed);
            }
        }
    }

    /// Takes part in the other ranks' next prefill or decode step, while this rank has no work and is in the state
    /// `own`. Returns the activity of the busiest rank.
    pub fn serve_other_ranks(&mut self, model: &Model, own: Activity) -> Result<Activity> {
        let busiest = model.params.sync_activity(own, &|sums| model.idle_pass(sums))?;
        if let Activity::Decoding(rows) = busiest {
            self.batch.clear(model.kernels())?;
            self.run(model, rows)?;
        }
        Ok(busiest)
    }

    /// Launches a step of `rows` rows, padding included, and returns its GEMM FLOPs per row.
    fn run(&mut self, model: &Model, rows: usize) -> Result<u64> {
        let kernels = model.kernels();
        let Some(step) = self.graphs.get(&rows) else {
            let mut run_op = |op: Op| Ok(kernels.decode(&op, &self.batch)?);
            return Ok(DecodeStep::run(model, &mut self.buffers, rows, &mut run_op)? / rows as u64);
        };
        let ranks = model.ranks();
        let replay = || step.graph.replay(kernels, &self.batch);
        let watched_replay = || ranks.tensor.watch_graph(kernels.device(), "all_reduce or all_gather", replay);
        ranks.experts.watch_graph(kernels.device(), "all_gather or reduce_scatter", watched_replay)?;
        Ok(step.flops_per_row)
    }

    /// The logits of the step that was launched last, `[rows, vocabulary]`.
    pub fn logits(&self, rows: usize) -> Result<Tensor> {
        Ok(self.buffers.logits.narrow(0, 0, rows)?)
    }

    /// Records the experts that a step chose, which `chosen` lists as `[routers, max_rows, top_k]`. `prefixes` has the
    /// prefix hash of each row, or `None` if its response has ended.
    pub fn record_routes(
        &self,
        routes: &mut SampledRoutes,
        chosen: &[u32],
        prefixes: impl Iterator<Item = Option<PrefixHash>>,
    ) -> Result<()> {
        let Some(buffer) = &self.buffers.routes else { return Ok(()) };
        let (_, max_rows, top_k) = buffer.dims3()?;
        for (row, prefix) in prefixes.enumerate() {
            let Some(prefix) = prefix else { continue };
            for (router, experts) in chosen.chunks(top_k).skip(row).step_by(max_rows).enumerate() {
                routes.record(prefix, router, experts);
            }
        }
        Ok(())
    }

    /// Waits for the other ranks if steps are collective, and drops its references to the KV cache. If the weights will
    /// keep their addresses, it leaves the captured graphs with the model.
    pub fn finish(mut self, model: &Model) -> Result<()> {
        if model.params.gathers_rows_for_experts() {
            while self.serve_other_ranks(model, Activity::Done)? != Activity::Done {}
        }
        self.batch.clear(model.kernels())?;
        let weights_may_move = model.params.offload || model.params.is_sharded(Sharded::Parameters);
        if !self.graphs.is_empty() && !weights_may_move {
            *model.cached_runner.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(self));
        }
        Ok(())
    }
}

impl Model {
    /// Measures the seconds that one decode step takes, for `sequences` sequences of `context` tokens each. If they do
    /// not fit in `max_cache_tokens`, sequences that are far apart in the batch share their pages.
    pub fn time_decode_step(&self, sequences: usize, context: usize, max_cache_tokens: usize) -> Result<f64> {
        let pages_per_row = context.div_ceil(PAGE_SIZE);
        self.with_weights_held(|| {
            let mut runner = DecodeRunner::new(self, sequences, pages_per_row, self.kernels().gpu().is_some())?;
            let pages = (max_cache_tokens / PAGE_SIZE / pages_per_row).clamp(1, sequences) * pages_per_row;
            let cache = KvCache::new(self, CacheSize { pages, window_pages: pages, states: sequences }, false)?;
            let page_table = |row: usize| {
                (row * pages_per_row..(row + 1) * pages_per_row).map(|page| (page % pages) as u32).collect()
            };
            let decode_row = |row: usize| DecodeRow {
                token: InputToken::Sampled(row),
                previous: Default::default(),
                position: context - 1,
                pages: page_table(row),
                window_pages: if self.config.window().is_some() { page_table(row) } else { Vec::new() },
                state: row as u32,
                uniform: (row as f64 + 0.5) / sequences as f64,
                sampling: Sampling { temperature: 1.0, top_k: None, top_p: 1.0 },
            };
            // As in the engine, a step's tokens are read after the next step has been launched.
            let mut in_flight: Option<PendingTokens> = None;
            seconds_for(self.kernels(), || {
                let launched = runner.launch(self, &cache, (0..sequences).map(decode_row).collect())?;
                if let Some(previous) = in_flight.replace(launched) {
                    previous.wait()?;
                }
                Ok(())
            })
        })
    }
}
