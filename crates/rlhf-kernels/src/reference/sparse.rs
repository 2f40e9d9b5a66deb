//! The reference for block-sparse attention's indexer, and for its decode step.

use candle_core::{Result, Tensor};

use super::attention::{self, chunks};
use super::to_f32;
use crate::{AttentionOutput, BlockSelection, Heads, IndexerInput, PageTables, Qkv, Segments, to_host};

pub fn select(input: &IndexerInput, segments: &Segments) -> Result<BlockSelection> {
    let heads = input.heads(segments.tokens())?;
    let mut blocks = Vec::new();
    for chunk in chunks(segments) {
        let queries = input.query.narrow(0, chunk.rows.start, chunk.rows.len())?;
        let key_rows: Vec<usize> = chunk.visible().cloned().flatten().collect();
        blocks.extend(select_for_last(input, heads, &queries, &key_rows)?);
    }
    selection(input, blocks)
}

pub fn select_paged(input: &IndexerInput, pages: &PageTables) -> Result<BlockSelection> {
    let heads = input.heads(pages.sequences())?;
    let mut blocks = Vec::new();
    for sequence in 0..pages.sequences() {
        let key_rows: Vec<usize> = pages.slots(sequence).flatten().collect();
        blocks.extend(select_for_last(input, heads, &input.query.narrow(0, sequence, 1)?, &key_rows)?);
    }
    selection(input, blocks)
}

fn selection(input: &IndexerInput, blocks: Vec<u32>) -> Result<BlockSelection> {
    let blocks = Tensor::new(blocks, input.query.device())?.reshape(((), input.sparsity.blocks))?;
    Ok(BlockSelection { sparsity: input.sparsity, blocks })
}

/// Selects blocks for `queries`, which are the last tokens of a sequence whose keys are in the rows `key_rows`.
fn select_for_last(input: &IndexerInput, heads: Heads, queries: &Tensor, key_rows: &[usize]) -> Result<Vec<u32>> {
    let sparsity = input.sparsity;
    let count = queries.dim(0)?;
    if !sparsity.limits(key_rows.len()) {
        return Ok((0..count).flat_map(|_| 0..sparsity.blocks as u32).collect());
    }
    let last_rows = key_rows.chunks_exact(sparsity.block_size).map(|block| block[block.len() - 1] as u32);
    let keys = to_f32(&input.key.index_select(&Tensor::from_iter(last_rows, queries.device())?, 0)?)?;
    let products = to_f32(queries)?.reshape(((), heads.size))?.matmul(&keys.t()?)?;
    let products: Vec<Vec<Vec<f32>>> = to_host(&products.reshape((count, heads.query, ()))?)?.to_vec3()?;

    let mut selected = Vec::new();
    for (position, products) in (key_rows.len() - count..).zip(products) {
        // `max` takes a NaN for 0.
        let score = |block: usize| products.iter().fold(0.0, |sum, head| sum + head[block].max(0.0));
        let scores: Vec<f32> = (0..sparsity.complete_blocks(position)).map(score).collect();
        let mut blocks: Vec<u32> = (0..scores.len().max(sparsity.blocks) as u32).collect();
        if scores.len() > sparsity.blocks {
            // The sort is stable, so ties go to the lower index.
            blocks.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
            blocks.truncate(sparsity.blocks);
            blocks.sort_unstable();
        }
        selected.extend(blocks);
    }
    Ok(selected)
}

/// Runs dense paged attention on pages of one token, which list the keys that each query attends to.
pub fn attend_paged(
    input: &Qkv,
    heads: Heads,
    selection: &BlockSelection,
    pages: &PageTables,
) -> Result<AttentionOutput> {
    selection.check(pages.sequences(), heads)?;
    let mut tables = Vec::new();
    for (sequence, selected) in selection.to_rows()?.iter().enumerate() {
        let positions = selection.sparsity.attended(selected, pages.tokens(sequence) - 1).flatten();
        tables.push(Vec::from_iter(positions.map(|position| pages.slot(sequence, position) as u32)));
    }
    let sequences = tables.iter().map(|slots| (&slots[..], slots.len())).collect();
    attention::paged(input, heads, &PageTables { size: 1, sequences })
}
