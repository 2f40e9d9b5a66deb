//! The cases for block-sparse attention. Each batch has tokens within the budget and past it.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::decoding::{self, PADDED, unpadded_rows};
use super::{CheckInputs, Results};
use crate::{BlockSelection, BlockSparsity, CacheKind, Heads, IndexerInput, Kernels, Op, PAGE_SIZE, Qkv, Segments};

/// Returns a budget of about 40 to 60 tokens. Blocks of 3 and of 20 straddle the KV cache's pages.
fn sparsity(inputs: &CheckInputs) -> BlockSparsity {
    let (block_size, blocks) = [(4, 9), (3, 13), (1, 50), (20, 2)][(inputs.round + inputs.round / 4) % 4];
    BlockSparsity { block_size, blocks }
}

/// Returns the round's segments, or those of the first later draw that has tokens past the budget.
fn segments(inputs: &mut CheckInputs) -> Segments {
    loop {
        let segments = inputs.segments();
        if !segments.sparse_layout(sparsity(inputs)).is_all_dense() {
            return segments;
        }
    }
}

/// Returns small whole numbers. Their scores are exact in any order, so the selections must be equal, and many tie.
fn whole_numbers(inputs: &mut CheckInputs, shape: &[usize]) -> Result<Tensor> {
    Ok(inputs.floats(shape, 1.4)?.round()?.to_dtype(inputs.reference.precision)?)
}

fn indexer_input(inputs: &mut CheckInputs, heads: Heads, rows: usize) -> Result<IndexerInput> {
    let query = whole_numbers(inputs, &[rows, heads.query_width()])?;
    let key = whole_numbers(inputs, &[rows, heads.size])?;
    Ok(IndexerInput { query, key, sparsity: sparsity(inputs) })
}

fn empty_selection(kernels: &dyn Kernels, sparsity: BlockSparsity) -> Result<BlockSelection> {
    Ok(BlockSelection { sparsity, blocks: Tensor::zeros((PADDED, sparsity.blocks), DType::U32, kernels.device())? })
}

/// One round in four has so many blocks in a decode step that a GPU scores a row's in several parts.
pub fn select_blocks(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let size = if inputs.round_bit(0) { inputs.size(1..70) } else { 128 };
    let heads = Heads::new(inputs.size(1..12), 1, size);
    let segments = segments(inputs);
    let input = indexer_input(inputs, heads, segments.tokens())?;
    if inputs.round_bit(1) {
        let nans = (input.key.narrow(0, 0, 5)? * f64::NAN)?;
        input.key.slice_set(&nans, 0, 18)?;
    }
    let packed = kernels.select_blocks(&input, &segments)?;

    let max_pages = [4, 40, 20, 5][inputs.round % 4];
    let batch = decoding::batch(kernels, inputs, CacheKind::Keys(heads), max_pages)?;
    let [cached_keys, _] = &batch.tables[1];
    cached_keys.slice_set(&whole_numbers(inputs, cached_keys.dims())?, 0, 0)?;
    let input = indexer_input(inputs, heads, PADDED)?;
    let selection = empty_selection(kernels, input.sparsity)?;
    kernels.decode(&Op::SelectBlocks { selection: selection.clone(), input, cache: 1 }, &batch)?;
    Ok(vec![packed.blocks, unpadded_rows(&selection.blocks)?, cached_keys.clone()])
}

struct PackedBatch {
    input: Qkv,
    heads: Heads,
    selection: BlockSelection,
    segments: Segments,
}

/// Returns the round's heads, without what sparse attention does not support.
fn all_heads(inputs: &mut CheckInputs) -> Vec<Heads> {
    inputs.all_heads().into_iter().map(|heads| Heads { window: None, soft_cap: None, ..heads }).collect()
}

/// Returns a packed batch, with the reference's selection for it. One round in four has many short continuations, and a
/// GQA group that needs two thread blocks.
fn packed_batch(inputs: &mut CheckInputs, mut heads: Heads) -> Result<PackedBatch> {
    let segments = if inputs.model.is_none() && inputs.round.is_multiple_of(4) {
        heads.query = 17 * heads.key;
        inputs.continuations()
    } else {
        segments(inputs)
    };
    let indexer = indexer_input(inputs, Heads::new(2, 1, 16), segments.tokens())?;
    let selection = inputs.reference.select_blocks(&indexer, &segments)?;
    let input = inputs.qkv(heads, segments.tokens(), segments.tokens())?;
    Ok(PackedBatch { input, heads, selection, segments })
}

pub fn attend_sparse(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut results = Vec::new();
    for heads in all_heads(inputs) {
        let PackedBatch { input, heads, selection, segments } = packed_batch(inputs, heads)?;
        let attended = kernels.attend_sparse(&input, heads, &selection, &segments)?;
        results.extend([attended.output, attended.log_sum_exp]);
        results.push(decode_step(kernels, inputs, heads)?);
    }
    if inputs.tries_all_heads() && inputs.round % 4 == 1 {
        results.push(decode_step(kernels, inputs, Heads::new(2, 2, 42))?);
    }
    Ok(results)
}

/// The budget is large enough that a GPU splits a row's keys among thread blocks.
fn decode_step(kernels: &dyn Kernels, inputs: &mut CheckInputs, heads: Heads) -> Result<Tensor> {
    let block_size = sparsity(inputs).block_size;
    let sparsity = BlockSparsity { block_size, blocks: 5 * PAGE_SIZE / block_size };
    let batch = decoding::batch(kernels, inputs, CacheKind::Pages(heads), 13)?;
    let selection = empty_selection(kernels, sparsity)?;
    for (index, row) in batch.rows.iter().enumerate() {
        let candidates = sparsity.complete_blocks(row.position).max(sparsity.blocks);
        let mut blocks = rand::seq::index::sample(&mut inputs.rng, candidates, sparsity.blocks).into_vec();
        blocks.sort_unstable();
        let blocks = Tensor::from_iter(blocks.into_iter().map(|block| block as u32), kernels.device())?;
        selection.blocks.slice_set(&blocks.unsqueeze(0)?, 0, index)?;
    }
    let out = decoding::zeros(kernels, heads.query_width())?;
    let query = inputs.activations(out.dims(), 2.0)?;
    kernels.decode(&Op::AttendSparse { out: out.clone(), query, selection, cache: 1 }, &batch)?;
    unpadded_rows(&out)
}

pub fn attend_sparse_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let mut results = Vec::new();
    for heads in all_heads(inputs) {
        let PackedBatch { input, heads, selection, segments } = packed_batch(inputs, heads)?;
        let attended = inputs.reference.attend_sparse(&input, heads, &selection, &segments)?;
        let d = inputs.activations(input.query.dims(), 2.0)?;
        let d = kernels.attend_sparse_backward(&d, &input, &attended, heads, &selection, &segments)?;
        results.extend([d.query, d.key, d.value]);
    }
    Ok(results)
}
