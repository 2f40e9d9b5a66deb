//! The indexer of block-sparse attention, which scores blocks of keys and selects the best.
//!
//! Each lane holds one block's key, and each product adds its terms in order. So a token's scores, and with them its
//! selection, are the same in any packed batch and in the sampler.

use candle_core::{Device, Result, Tensor};
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::panels::{gather_heads, pack, zeroed_panel};
use crate::cpu::dispatch::{dispatch, here};
use crate::cpu::element::{Element, with_precision};
use crate::cpu::memory::{Scratch, read};
use crate::cpu::tasks::chunk_ranges;
use crate::cpu::tile::{as_floats_mut, product};
use crate::{BlockSelection, BlockSparsity, Heads, IndexerInput, PageTables};

/// The most tokens in one task. They share the cost of packing the keys.
const MAX_TOKENS: usize = 48;

/// Selects blocks for the last token of each of the sequences in `pages`.
pub fn select(input: &IndexerInput, pages: &PageTables) -> Result<BlockSelection> {
    let heads = input.heads(pages.sequences())?;
    let sparsity = input.sparsity;
    let mut blocks = Vec::from_iter(0..sparsity.blocks as u32).repeat(pages.sequences());

    // A task takes consecutive tokens of one segment, which have the same page table.
    let mut tasks = Vec::new();
    let mut remaining = &mut blocks[..];
    let mut first_row = 0;
    let shares_keys = |a: &(&[u32], usize), b: &(&[u32], usize)| a.0.as_ptr() == b.0.as_ptr() && a.1 + 1 == b.1;
    for tokens in pages.sequences.chunk_by(shares_keys).flat_map(|segment| segment.chunks(MAX_TOKENS)) {
        let selected;
        (selected, remaining) = remaining.split_at_mut(tokens.len() * sparsity.blocks);
        if sparsity.limits(tokens[tokens.len() - 1].1) {
            tasks.push((first_row, selected));
        }
        first_row += tokens.len();
    }
    with_precision!(input.key.dtype(), |T| {
        let query = read::<T>(&input.query)?;
        let key = read::<T>(&input.key)?;
        let query = &query[..];
        let key = &key[..];
        tasks.into_par_iter().for_each(|(first_row, selected)| {
            dispatch(here!(), IndexerTask { query, key, heads, sparsity, pages, first_row, selected });
        });
    });
    let blocks = Tensor::from_vec(blocks, (pages.sequences(), sparsity.blocks), &Device::Cpu)?;
    Ok(BlockSelection { sparsity, blocks })
}

/// Selects blocks for consecutive tokens of one sequence.
struct IndexerTask<'a, T> {
    query: &'a [T],
    key: &'a [T],
    heads: Heads,
    sparsity: BlockSparsity,
    pages: &'a PageTables<'a>,
    first_row: usize,
    /// `[tokens, sparsity.blocks]`
    selected: &'a mut [u32],
}

impl<T: Element> WithSimd for IndexerTask<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // AVX2 has too few registers for a tile of four vectors.
        if const { S::F32_LANES == 8 } { self.run::<S, 2>(simd) } else { self.run::<S, 4>(simd) }
    }
}

impl<T: Element> IndexerTask<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { query, key, heads, sparsity, pages, first_row, selected } = self;
        let lanes = V * S::F32_LANES;
        let rows = first_row..first_row + selected.len() / sparsity.blocks;
        let last_row = rows.end - 1;
        let blocks = sparsity.scored_blocks(pages.tokens(last_row));
        let stride = blocks.next_multiple_of(lanes);
        let [gathered_queries, gathered_keys, key_panel, product_panel, score_rows] = &mut Scratch::take_several();
        let head_indices = Vec::from_iter(rows.start * heads.query..rows.end * heads.query);
        let queries = gather_heads(query, heads.size, &head_indices, 1.0, gathered_queries);
        let products = zeroed_panel::<S, V>(head_indices.len(), product_panel);
        let scores = score_rows.floats(rows.len() * stride);
        let mut key_rows = Vec::with_capacity(lanes);

        for chunk in chunk_ranges(0..blocks, lanes) {
            key_rows.clear();
            key_rows.extend(chunk.clone().map(|block| pages.slot(last_row, (block + 1) * sparsity.block_size - 1)));
            let keys = gather_heads(key, heads.size, &key_rows, 1.0, gathered_keys);
            product::<S, V, false>(simd, queries, pack::<S, V>(simd, keys.transposed(), key_panel), products);
            for (products, scores) in products.chunks_exact_mut(heads.query).zip(scores.chunks_exact_mut(stride)) {
                let scores = &mut scores[chunk.start..][..lanes];
                scores.fill(0.0);
                for products in as_floats_mut::<S, V>(products).chunks_exact(lanes) {
                    for (score, &product) in scores.iter_mut().zip(products) {
                        *score += if product > 0.0 { product } else { 0.0 };
                    }
                }
            }
        }

        let mut ranks = Vec::with_capacity(blocks);
        for ((row, scores), selected) in rows.zip(scores.chunks(stride)).zip(selected.chunks_mut(sparsity.blocks)) {
            if sparsity.limits(pages.tokens(row)) {
                keep_best(&scores[..sparsity.scored_blocks(pages.tokens(row))], selected, &mut ranks);
            }
        }
    }
}

/// Fills `selected` with the indices of the largest scores, in ascending order. No score is negative or NaN.
fn keep_best(scores: &[f32], selected: &mut [u32], ranks: &mut Vec<u64>) {
    // A lower rank is better. The bits of such floats have the order of their values.
    let rank = |(block, score): (usize, &f32)| u64::from(!score.to_bits()) << 32 | block as u64;
    ranks.clear();
    ranks.extend(scores.iter().enumerate().map(rank));
    ranks.select_nth_unstable(selected.len());
    for (block, &rank) in selected.iter_mut().zip(ranks.iter()) {
        *block = rank as u32;
    }
    selected.sort_unstable();
}
