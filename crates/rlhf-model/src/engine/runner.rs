//! Launches decoding steps. On a GPU their rows are padded to one of a few counts, and each count has a recording,
//! which lasts as long as the weights keep their places.
//!
//! Under expert parallelism, the GPUs' steps are collective. NCCL then requires every rank to launch the same
//! recording, so the ranks agree on the count of rows, and one with no rows of its own launches it too.

use std::collections::HashMap;
use std::sync::PoisonError;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_kernels::check::seconds_for;
use rlhf_kernels::{DecodeBatch, DecodeRow, Op, PAGE, PendingTokens, Recording, Sampling, Token};

use crate::engine::cache::KvCache;
use crate::engine::size::CacheSize;
use crate::hardware::Hardware;
use crate::model::Model;
use crate::params::Activity;
use crate::pass::buffers::Buffers;
use crate::pass::decode::DecodeStep;
use crate::pass::routes::Prefix;

/// A page table has room for a context this long, if the model has, so that a longer prompt needs no new recordings.
const ROOMY_CONTEXT: usize = 1 << 17;

pub struct DecodeRunner {
    batch: DecodeBatch,
    buffers: Buffers,
    /// By the count of rows, each with its products' operations for a row.
    recordings: HashMap<usize, (Recording, u64)>,
}

fn padded(model: &Model, rows: usize) -> usize {
    Hardware::of(model.kernels()).decoding_rows(rows)
}

impl DecodeRunner {
    /// For steps of up to so many rows, of so many pages each: the one that the model has kept, if that serves. With
    /// `records`, all the model's blocks must be held.
    pub fn of(model: &Model, [mut rows, mut pages]: [usize; 2], records: bool) -> Result<Self> {
        if model.params.gathers_rows_for_experts() {
            rows = model.ranks().lockstep.max(rows)?;
            pages = model.ranks().lockstep.max(pages)?;
        }
        let rows = padded(model, rows);
        let kept = model.recordings.lock().unwrap_or_else(PoisonError::into_inner).take();
        let kept = kept.and_then(|kept| kept.downcast::<Self>().ok());
        if let Some(kept) = kept.filter(|kept| records && kept.batch.holds([rows, pages])) {
            return Ok(*kept);
        }
        let room = [rows, pages.max(model.config.context.min(ROOMY_CONTEXT).div_ceil(PAGE))];
        let mut buffers = Buffers::new(model, rows)?;
        let mut recordings = HashMap::new();
        let batch =
            DecodeBatch::new(model.kernels(), model.config.heads, &model.config.caches, room, buffers.routes.clone())?;
        // All at once, since which counts a step meets depends on its responses.
        for rows in (1..=rows).filter(|&count| records && count == padded(model, count)) {
            let mut ops = Vec::new();
            let mut keep = |op| {
                ops.push(op);
                Ok(())
            };
            let flops = DecodeStep::run(model, &mut buffers, rows, &mut keep)? / rows as u64;
            recordings.insert(rows, (Recording::new(model.kernels(), &ops, &batch)?, flops));
        }
        Ok(Self { batch, buffers, recordings })
    }

    pub fn launch(&mut self, model: &Model, cache: &KvCache, rows: Vec<DecodeRow>) -> Result<PendingTokens> {
        let count = rows.len();
        let padded = Self::announce(model, padded(model, count))?;
        self.batch.fill(model.kernels(), &cache.layers, rows)?;
        let flops = self.run(model, padded)?;
        model.flops.add_linear(count as u64 * flops);
        Ok(self.batch.start_reading(model.kernels())?)
    }

    /// Tells the ranks that need this one of a step of so many rows, and gives the count that they all pad theirs to.
    fn announce(model: &Model, rows: usize) -> Result<usize> {
        if !model.params.gathers_rows_for_experts() {
            return model.params.announce_pass().map(|()| rows);
        }
        // Any other rank's prompt pass goes first.
        loop {
            let busiest = model.params.keep_step(Activity::Decoding(rows), &|sums| model.idle_pass(sums))?;
            if let Activity::Decoding(agreed) = busiest {
                return Ok(agreed);
            }
        }
    }

    /// With no work of its own, does its part of any other rank's next pass or step. Gives the busiest rank's activity.
    pub fn serve_others(&mut self, model: &Model, own: Activity) -> Result<Activity> {
        let busiest = model.params.keep_step(own, &|sums| model.idle_pass(sums))?;
        if let Activity::Decoding(rows) = busiest {
            self.batch.clear(model.kernels())?;
            self.run(model, rows)?;
        }
        Ok(busiest)
    }

    /// Launches a step of so many rows, padding included. Gives its products' operations for a row.
    fn run(&mut self, model: &Model, rows: usize) -> Result<u64> {
        let kernels = model.kernels();
        let Some((recording, flops)) = self.recordings.get(&rows) else {
            let mut run = |op: Op| Ok(kernels.decode(&op, &self.batch)?);
            return Ok(DecodeStep::run(model, &mut self.buffers, rows, &mut run)? / rows as u64);
        };
        let ranks = model.ranks();
        let replay = || recording.replay(kernels, &self.batch);
        let replay = || ranks.tensor.watch_graph(kernels.device(), "all_reduce or all_gather", replay);
        ranks.experts.watch_graph(kernels.device(), "all_gather or reduce_scatter", replay)?;
        Ok(*flops)
    }

    /// Those of the step that was launched last, `[rows, vocabulary]`.
    pub fn logits(&self, rows: usize) -> Result<Tensor> {
        Ok(self.buffers.logits.narrow(0, 0, rows)?)
    }

    /// If the model wants them, from a step's `notes` and what each of its rows had seen.
    pub fn keep_routes(&self, model: &Model, notes: &[u32], rows: impl Iterator<Item = Option<Prefix>>) -> Result<()> {
        let mut state = model.routes();
        let Some((buffer, routes)) = self.buffers.routes.as_ref().zip(state.recording.as_mut()) else { return Ok(()) };
        let (_, most_rows, chosen) = buffer.dims3()?;
        for (row, prefix) in rows.enumerate().filter_map(|(row, prefix)| Some((row, prefix?))) {
            for (router, experts) in notes.chunks(chosen).skip(row).step_by(most_rows).enumerate() {
                routes.keep(prefix, router, experts);
            }
        }
        Ok(())
    }

    /// Lets go of the cache, and leaves the recordings with the model if its weights keep their addresses.
    pub fn finish(mut self, model: &Model) -> Result<()> {
        while model.params.gathers_rows_for_experts() && self.serve_others(model, Activity::Done)? != Activity::Done {}
        self.batch.clear(model.kernels())?;
        if !self.recordings.is_empty() && !model.params.offload && !model.params.divides(Sharded::Parameters) {
            *model.recordings.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(self));
        }
        Ok(())
    }
}

impl Model {
    /// The seconds that a decoding step takes, for so many sequences at this `context`. Where `most_tokens` of cache
    /// cannot hold them all, sequences that are far apart share pages.
    pub fn time_decoding(&self, [sequences, context]: [usize; 2], most_tokens: usize) -> Result<f64> {
        let each = context.div_ceil(PAGE);
        self.with_weights_held(|| {
            let mut runner = DecodeRunner::of(self, [sequences, each], self.kernels().gpu().is_some())?;
            let pages = (most_tokens / PAGE / each).clamp(1, sequences) * each;
            let cache = KvCache::new(self, CacheSize { pages, window_pages: pages, states: sequences }, false)?;
            let pages_of = |row: usize| (row * each..(row + 1) * each).map(|page| (page % pages) as u32).collect();
            let row = |row: usize| DecodeRow {
                token: Token::Drawn(row),
                position: context - 1,
                pages: pages_of(row),
                window_pages: self.config.window().map_or(Vec::new(), |_| pages_of(row)),
                state: row as u32,
                uniform: (row as f64 + 0.5) / sequences as f64,
                sampling: Sampling { temperature: 1.0, top_k: None, top_p: 1.0 },
            };
            // As in sampling, each step's tokens are read once the next has started.
            let mut last = None;
            seconds_for(self.kernels(), || {
                let pending = runner.launch(self, &cache, (0..sequences).map(row).collect())?;
                Ok(last.replace(pending).map(PendingTokens::wait).transpose().map(drop)?)
            })
        })
    }
}
