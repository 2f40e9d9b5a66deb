//! Attention in float32. Like FlashAttention, it works on tiles of queries and blocks of keys with an online softmax, so
//! the score matrix is never materialised.
//!
//! The softmax advances in blocks of positions, wherever their rows are stored, and masked keys add exact zeros. So a
//! token's result has the same bits in any packed batch and in the sampler.

pub mod backward;
pub mod batch;
pub mod decode;
pub mod forward;
pub mod indexer;
mod ordering;
mod panels;
pub mod selected;

use std::ops::Range;

use batch::Batches;

use super::dispatch::vector_shape;
use super::simd::{exp, tanh};
use crate::Heads;

/// The number of key positions that are scored at a time.
const KEY_BLOCK: usize = 96;

/// The width of a tile of queries, in SIMD vectors. Each lane holds one query, so the softmax needs no reduction across
/// lanes.
const TILE_VECTORS: usize = 2;

/// Returns the width of the tiles for these batches. A sparse batch has only one GQA group, which may fit in one vector.
fn tile_vectors(batches: &Batches, heads: Heads) -> usize {
    let (lanes, _) = vector_shape();
    if matches!(batches, Batches::Sparse(_)) && heads.queries_per_kv_head() <= lanes { 1 } else { TILE_VECTORS }
}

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

/// Soft-caps the scores, if there is a cap. It must come before the mask, whose -∞ it would make finite.
#[inline(always)]
pub fn soft_cap(scores: &mut [f32], cap: Option<f32>) {
    let Some(cap) = cap else { return };
    let inverse = cap.recip();
    for score in scores {
        *score = cap * tanh(*score * inverse);
    }
}

/// Returns the derivative of the soft cap where it gives `capped`, and 0 for a masked score.
#[inline(always)]
pub fn soft_cap_slope(capped: f32, cap: f32) -> f32 {
    let ratio = capped * cap.recip();
    (1.0 - ratio * ratio).max(0.0)
}

#[inline(always)]
fn exponentiate(values: &mut [f32]) {
    for value in values {
        *value = exp(*value);
    }
}
