//! Launches the indexer of block-sparse attention, whose kernels are in `indexer.cuh`.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::attention_sparse::{layout_argument, row_chunks, selection_argument};
use super::batch::DeviceBatch;
use super::launch::{Grid, WARP, address, is_aligned, launch};
use crate::{BlockSelection, CacheKind, DecodeBatch, Heads, IndexerInput, Kernels, PAGE_SIZE, Segments, require};

/// These must match the constants in `indexer.cuh`.
const SCORED_BLOCKS: usize = 256;
const SELECT_THREADS: usize = 256;
/// The most heads that the tensor-core kernel takes, which are the rows of one product.
const MAX_FAST_HEADS: usize = 16;

/// What the indexer's launches for one batch have in common.
struct Indexer<'a> {
    query: &'a Tensor,
    heads: Heads,
    /// The kernels' `Batch` and `Selection` structs.
    batch: [u64; 5],
    selection: [u64; 4],
    /// float32 `[rows of a launch, stride]`, or `None` if no row can be past the budget.
    scores: Option<Tensor>,
    stride: usize,
    keys_are_aligned: bool,
}

impl Indexer<'_> {
    /// # Safety
    /// The batch, the selection and the queries must have these rows. `scores` must have room for as many, and no row
    /// may have more than `stride` blocks to score.
    unsafe fn select(&self, cuda: &Cuda, rows: Range<usize>) -> Result<()> {
        let Self { query, heads, batch, selection, stride, .. } = *self;
        let scores = self.scores.as_ref().map(address).transpose()?;
        let [first, second]: [u64; 2] = bytemuck::cast([stride, rows.start, heads.query, heads.size].map(|n| n as u32));
        let indexer = [address(query)?, u64::from(query.dtype() == DType::BF16), scores.unwrap_or(0), first, second];
        let is_fast = heads.size == 128 && heads.query <= MAX_FAST_HEADS;
        let (kernel, threads) = if is_fast && self.keys_are_aligned && is_aligned(query, DType::BF16) {
            ("score_blocks_128", WARP)
        } else {
            ("score_blocks_any", SCORED_BLOCKS)
        };
        // SAFETY: the caller guarantees the rows.
        unsafe {
            if scores.is_some() {
                let grid = Grid { blocks: [rows.len(), stride.div_ceil(SCORED_BLOCKS)], threads };
                launch!(cuda, kernel, grid, indexer, batch, selection)?;
            }
            launch!(cuda, "keep_best_blocks", Grid::new(rows.len(), SELECT_THREADS), indexer, batch, selection)
        }
    }
}

pub fn select(cuda: &Cuda, input: &IndexerInput, segments: &Segments) -> Result<BlockSelection> {
    let tokens = segments.tokens();
    let heads = input.heads(tokens)?;
    let sparsity = input.sparsity;
    let layout = segments.sparse_layout(sparsity);
    require!(layout.positions.len() == tokens && layout.key_rows.are_below(input.key.dim(0)?));
    require!(input.query.dtype() == cuda.precision());
    let selection = BlockSelection { sparsity, blocks: cuda.empty((tokens, sparsity.blocks), DType::U32)? };
    let batch = layout_argument(cuda, &layout)?;
    let argument = selection_argument(&selection, Some([&input.key; 2]))?;
    let keys_are_aligned = is_aligned(&input.key, DType::BF16);
    for rows in row_chunks(tokens) {
        let last_position = layout.positions[rows.clone()].iter().copied().max().unwrap_or(0);
        let stride = sparsity.scored_blocks(last_position as usize + 1);
        let scores = (stride > 0).then(|| cuda.empty((rows.len(), stride), DType::F32)).transpose()?;
        let query = &input.query;
        let indexer = Indexer { query, heads, batch, selection: argument, scores, stride, keys_are_aligned };
        // SAFETY: the shapes are checked above, and the scores have room for these rows.
        unsafe { indexer.select(cuda, rows) }?;
    }
    Ok(selection)
}

/// Stores the keys of a decode step, and selects its blocks. The caller has checked the number of rows against `batch`.
pub fn step(
    cuda: &Cuda,
    selection: &BlockSelection,
    input: &IndexerInput,
    cache: usize,
    batch: &DecodeBatch,
) -> Result<()> {
    let rows = input.key.dim(0)?;
    let heads = input.heads(rows)?;
    let sparsity = input.sparsity;
    selection.check(rows, heads)?;
    require!(selection.sparsity == sparsity && input.query.dtype() == cuda.precision());
    require!(matches!(batch.kinds.get(cache), Some(CacheKind::Keys(cached)) if cached.key_width() == heads.size));
    let uploaded = DeviceBatch::of(cuda, batch)?;
    let floats = sparsity.decode_floats(batch.max_rows, batch.max_pages);
    let indexer = Indexer {
        query: &input.query,
        heads,
        batch: uploaded.pages(batch, cache)?,
        selection: selection_argument(selection, None)?,
        scores: (floats > 0).then(|| uploaded.block_scores(cuda, floats)).transpose()?,
        stride: sparsity.scored_blocks(batch.max_pages * PAGE_SIZE),
        keys_are_aligned: true,
    };
    // SAFETY: the shapes are checked above, the batch has checked its pages against its cache, and the scores have room
    // for the longest sequences.
    unsafe {
        launch!(
            cuda,
            "cache_indexer_keys",
            Grid::chunks(rows, heads.size),
            &input.key,
            indexer.batch,
            rows,
            heads.size
        )?;
        indexer.select(cuda, 0..rows)
    }
}
