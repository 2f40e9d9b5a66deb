//! Attention in float32. Like FlashAttention, it works on tiles of queries and blocks of keys with an online softmax, so
//! the score matrix is never materialised.
//!
//! The softmax advances in blocks of positions, wherever their rows are stored, and masked keys add exact zeros. So a
//! token's result has the same bits in any packed batch and in the sampler.

pub mod backward;
pub mod batch;
pub mod decode;
pub mod forward;
mod ordering;
mod panels;

use std::ops::Range;

use super::simd::exp;
use crate::Heads;

/// The number of key positions that are scored at a time.
const KEY_BLOCK: usize = 96;

/// The width of a tile of queries, in SIMD vectors. Each lane holds one query, so the softmax needs no reduction across
/// lanes.
const TILE_VECTORS: usize = 2;

/// The queries, keys and values as slices.
#[derive(Clone, Copy)]
struct QkvRows<'a, T = f32> {
    query: &'a [f32],
    key: &'a [T],
    value: &'a [T],
    heads: Heads,
}

/// Returns the keys of a block that any query of a tile attends to, as indices into the block. `visible` has the
/// positions that each query attends to, and `block` the positions of the keys.
#[inline(always)]
fn visible_keys(visible: &[Range<usize>], block: &Range<usize>) -> Range<usize> {
    let index = |position: usize| position.clamp(block.start, block.end) - block.start;
    index(visible[0].start)..index(visible[visible.len() - 1].end)
}

/// Applies the causal mask and the sliding window to `scores`, which is `[keys, lanes]` and starts at `first_position`.
#[inline(always)]
fn mask(scores: &mut [f32], lanes: usize, first_position: usize, visible: &[Range<usize>]) {
    let visible_to_all = visible[visible.len() - 1].start..visible[0].end;
    for (position, scores) in (first_position..).zip(scores.chunks_exact_mut(lanes)) {
        if visible_to_all.contains(&position) {
            continue;
        }
        let earlier_queries = visible.partition_point(|visible| visible.end <= position);
        let first_past_window = visible.partition_point(|visible| visible.start <= position);
        scores[..earlier_queries].fill(f32::NEG_INFINITY);
        scores[first_past_window..].fill(f32::NEG_INFINITY);
    }
}

#[inline(always)]
fn exponentiate(values: &mut [f32]) {
    for value in values {
        *value = exp(*value);
    }
}
