//! The sequences of one decode step, and the tokens that it samples for them.

use std::time::Duration;

use candle_core::{Context, DType, Result, Tensor};

use crate::{Heads, Kernels, MAX_NGRAM, SampledToken, Sampling, require};

/// The number of tokens in a page of the KV cache.
pub const PAGE_SIZE: usize = 32;

/// Returns the row of the KV cache that holds the token at `position`, for a sequence with this page table.
pub fn slot(pages: &[u32], position: usize) -> u32 {
    pages[position / PAGE_SIZE] * PAGE_SIZE as u32 + (position % PAGE_SIZE) as u32
}

/// The token that a row feeds to the model.
#[derive(Clone, Copy)]
pub enum InputToken {
    Known(u32),
    /// The token that the previous step sampled for the row with this index. The host need not have read it yet.
    Sampled(usize),
}

/// What a layer caches for each sequence. Every cache has two tables. A layer may have several caches, or read another
/// layer's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheKind {
    /// Paged keys and values, each `[pages × page size, KV heads × size]`. With a sliding window, they have their own
    /// page table.
    Pages(Heads),
    /// Paged keys alone, so both tables are the same tensor. MLA's keys are also its values, and an indexer has none.
    Keys(Heads),
    /// The widths of the convolution's state and of the recurrence's. Each table is float32 `[sequences, width]`. If
    /// the second width is 0, both tables are the same tensor.
    State([usize; 2]),
}

impl CacheKind {
    /// Returns the heads of a paged cache.
    pub fn heads(self) -> Option<Heads> {
        match self {
            Self::Pages(heads) | Self::Keys(heads) => Some(heads),
            Self::State(_) => None,
        }
    }

    pub fn window(self) -> Option<usize> {
        self.heads()?.window
    }
}

/// One sequence of a decode step. Its last token is not in the KV cache yet.
#[derive(Clone)]
pub struct DecodeRow {
    pub token: InputToken,
    /// The tokens before `token`, the nearest first, for n-gram embeddings. Those before position 0 may be anything.
    pub previous: [u32; MAX_NGRAM - 1],
    pub position: usize,
    /// The page table, up to and including `position`.
    pub pages: Vec<u32>,
    /// The page table for sliding-window layers, if there are any. An entry that the window has left may be any valid
    /// page.
    pub window_pages: Vec<u32>,
    /// The sequence's row in each table of recurrent states. No other sequence may use it.
    pub state: u32,
    /// The random number in `[0, 1)` that samples the next token.
    pub uniform: f64,
    pub sampling: Sampling,
}

impl DecodeRow {
    pub(crate) fn pages_in(&self, cache: CacheKind) -> &[u32] {
        if cache.window().is_some() { &self.window_pages } else { &self.pages }
    }

    /// Whether the row's state or pages are within a table of this kind with `height` rows.
    fn fits(&self, cache: CacheKind, height: usize) -> bool {
        if let CacheKind::State(_) = cache {
            return (self.state as usize) < height;
        }
        let pages = self.pages_in(cache);
        self.position / PAGE_SIZE < pages.len() && pages.iter().all(|&page| (page as usize) < height / PAGE_SIZE)
    }
}

/// Everything that changes from one decode step to the next.
pub struct DecodeBatch {
    pub(crate) kinds: Vec<CacheKind>,
    /// The largest number of rows in a step.
    pub(crate) max_rows: usize,
    /// The largest number of pages in a row.
    pub(crate) max_pages: usize,
    /// Each cache's two tables.
    pub(crate) tables: Vec<[Tensor; 2]>,
    pub(crate) rows: Vec<DecodeRow>,
    /// The sampled tokens, float32 `[max rows, SampledToken::FIELDS]`.
    pub(crate) sampled: Tensor,
    /// The MoE routes that the step writes, in `U32`. The host reads them together with the tokens.
    pub(crate) routes: Option<Tensor>,
    /// The GPU's copy of the batch, whose type is private to the CUDA kernels.
    #[cfg(feature = "cuda")]
    pub(crate) uploaded: std::sync::OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

impl DecodeBatch {
    /// Creates an empty batch with room for `max_rows` rows of `max_pages` pages each.
    pub fn new(
        kernels: &dyn Kernels,
        kinds: &[CacheKind],
        [max_rows, max_pages]: [usize; 2],
        routes: Option<Tensor>,
    ) -> Result<Self> {
        let mut batch = Self {
            kinds: kinds.into(),
            max_rows,
            max_pages,
            tables: Vec::new(),
            rows: Vec::new(),
            sampled: Tensor::zeros((max_rows, SampledToken::FIELDS), DType::F32, kernels.device())?,
            routes,
            #[cfg(feature = "cuda")]
            uploaded: Default::default(),
        };
        batch.clear(kernels)?;
        Ok(batch)
    }

    /// Returns the heads of a paged cache.
    pub(crate) fn heads_of(&self, cache: usize) -> Result<Heads> {
        self.kinds.get(cache).and_then(|kind| kind.heads()).context("the cache has no pages")
    }

    /// Whether the batch has room for this many rows, with this many pages each.
    pub fn has_room_for(&self, [rows, pages]: [usize; 2]) -> bool {
        rows <= self.max_rows && pages <= self.max_pages
    }

    /// Sets the inputs of the next step. A GPU receives them in one upload, which includes the KV cache's addresses, so
    /// a captured CUDA graph stays valid when the cache is reallocated.
    pub fn fill(&mut self, kernels: &dyn Kernels, cache: &[[Tensor; 2]], rows: Vec<DecodeRow>) -> Result<()> {
        require!(rows.len() <= self.max_rows && (cache.len() == self.kinds.len() || rows.is_empty()));
        for row in &rows {
            require!(row.pages.len().max(row.window_pages.len()) <= self.max_pages);
            require!(!matches!(row.token, InputToken::Sampled(earlier) if earlier >= self.max_rows));
            require!(row.sampling.top_k != Some(0));
        }
        self.check_cache(kernels.precision(), cache, &rows)?;
        self.tables = cache.into();
        self.rows = rows;
        match kernels.gpu() {
            Some(gpu) => gpu.upload_batch(self),
            None => Ok(()),
        }
    }

    /// Checks each table's shape and dtype, and that every row's pages and state are within the tables.
    fn check_cache(&self, precision: DType, cache: &[[Tensor; 2]], rows: &[DecodeRow]) -> Result<()> {
        let mut checked = Vec::new();
        for (&kind, tables) in self.kinds.iter().zip(cache) {
            let height = tables[0].dim(0)?;
            let (widths, dtype) = match kind {
                CacheKind::State([first, 0]) => ([first; 2], DType::F32),
                CacheKind::State(widths) => (widths, DType::F32),
                CacheKind::Pages(heads) | CacheKind::Keys(heads) => ([heads.key_width(); 2], precision),
            };
            for (table, width) in tables.iter().zip(widths) {
                require!(table.dims() == [height, width] && table.dtype() == dtype);
            }
            // Most layers have tables of the same kind and height, so the rows are checked once for each such pair.
            if !checked.contains(&(kind, height)) {
                require!(rows.iter().all(|row| row.fits(kind, height)));
                checked.push((kind, height));
            }
        }
        Ok(())
    }

    /// Removes the rows and releases the KV cache. A step with no rows changes nothing but its own buffers.
    pub fn clear(&mut self, kernels: &dyn Kernels) -> Result<()> {
        self.fill(kernels, &[], Vec::new())
    }

    /// Starts to read the step's results back to the host. The next step may start before that is done.
    pub fn start_reading(&self, kernels: &dyn Kernels) -> Result<PendingTokens> {
        if let Some(gpu) = kernels.gpu() {
            return gpu.download_batch(self).map(PendingTokens);
        }
        let fields = self.sampled.narrow(0, 0, self.rows.len())?.flatten_all()?.to_vec1()?;
        let routes = match &self.routes {
            Some(routes) => routes.flatten_all()?.to_vec1()?,
            None => Vec::new(),
        };
        Ok(PendingTokens(Box::new(DecodeOutput::new(&fields, routes, Duration::ZERO))))
    }
}

/// The results of one decode step.
pub struct DecodeOutput {
    pub tokens: Vec<SampledToken>,
    /// The batch's tensor of MoE routes, flattened.
    pub routes: Vec<u32>,
    /// How long the GPU worked, from the batch's upload until it sent these results. It is zero on the CPU.
    pub time: Duration,
}

impl DecodeOutput {
    pub(crate) fn new(fields: &[f32], routes: Vec<u32>, time: Duration) -> Self {
        Self { tokens: fields.chunks(SampledToken::FIELDS).map(SampledToken::from_fields).collect(), routes, time }
    }
}

/// A decode step's results, while they are being copied to the host.
pub struct PendingTokens(Box<dyn Download>);

impl PendingTokens {
    pub fn wait(self) -> Result<DecodeOutput> {
        self.0.wait()
    }
}

pub trait Download {
    fn wait(self: Box<Self>) -> Result<DecodeOutput>;
}

impl Download for DecodeOutput {
    fn wait(self: Box<Self>) -> Result<DecodeOutput> {
        Ok(*self)
    }
}
