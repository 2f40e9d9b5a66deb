//! The forward pass of attention in float32. Like FlashAttention, it processes one tile of queries at a time with an
//! online softmax, so the score matrix is never materialised.
//!
//! Each SIMD lane holds one query, and keys are read in place. The softmax therefore needs no reduction across lanes,
//! and a shared prefix is just another range of rows. The softmax advances in blocks of positions, wherever their rows
//! are stored, so a token's result has the same bits in any packed batch and in the sampler.

use std::ops::Range;

use candle_core::Result;
use pulp::Simd;
use rayon::prelude::*;

use super::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use super::memory::{Scratch, SharedPtr, UninitTensor, read};
use super::simd::exp;
use super::tile::{Lanes, Matrix, as_floats_mut, as_panel_mut, product};
use crate::require;
use crate::{AttentionOutput, Heads, Qkv, Segment};

/// The number of key positions that are scored at a time.
pub const KEY_BLOCK: usize = 96;

/// The queries, keys and values as slices.
#[derive(Clone, Copy)]
pub struct QkvRows<'a, T = f32> {
    pub query: &'a [f32],
    pub key: &'a [T],
    pub value: &'a [T],
    pub heads: Heads,
}

/// Returns one head's columns in some rows of a `[_, width]` buffer.
#[inline(always)]
pub fn head_rows<'a, T>(data: &'a [T], width: usize, head: usize, size: usize, rows: &Range<usize>) -> Matrix<'a, T> {
    Matrix::row_major(&data[rows.start * width + head * size..], rows.len(), size, width)
}

/// Splits `rows` into ranges of `size`. The last one may be shorter.
pub fn chunk_ranges(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size))
}

/// Up to one query for each SIMD lane. All belong to the same segment and the same KV head.
#[derive(Clone)]
pub struct QueryTile<'a> {
    segment: &'a Segment,
    pub key_head: usize,
    /// The number of query heads that share one KV head (GQA).
    group_size: usize,
    heads: Heads,
    /// The position of the segment's first token in its sequence.
    position: usize,
    /// The tile's queries, each numbered `token × group_size + head within the group`.
    queries: Range<usize>,
}

impl<'a> QueryTile<'a> {
    /// Returns the tiles that cover every head of every segment.
    pub fn all(segments: &'a [Segment], heads: Heads, lanes: usize) -> Vec<Self> {
        let group_size = heads.queries_per_kv_head();
        let mut tiles = Vec::new();
        for segment in segments {
            let position = segment.position();
            for key_head in 0..heads.key {
                for queries in chunk_ranges(segment.rows.start * group_size..segment.rows.end * group_size, lanes) {
                    tiles.push(Self { segment, key_head, group_size, heads, position, queries });
                }
            }
        }
        tiles
    }

    /// Returns each lane's index into a `[tokens, query heads]` buffer.
    pub fn head_indices(&self) -> impl Iterator<Item = usize> + Clone {
        let first_head = self.key_head * self.group_size;
        self.queries
            .clone()
            .map(move |query| query / self.group_size * self.heads.query + first_head + query % self.group_size)
    }

    /// Returns the keys that any query of the tile attends to, in order of position.
    pub fn keys(&self) -> Vec<KeyRange> {
        let start = self.segment.rows.start;
        let own_rows = start..self.queries.end.div_ceil(self.group_size);
        let first_query_position = self.position + self.queries.start / self.group_size - start;
        let first_visible = self.heads.window_start(first_query_position + 1);
        let mut ranges = Vec::new();
        let mut position = 0;
        for mut rows in self.segment.context.iter().cloned().chain([own_rows]) {
            let skipped = first_visible.saturating_sub(position).min(rows.len());
            rows.start += skipped;
            position += skipped;
            while !rows.is_empty() {
                let count = rows.len().min(KEY_BLOCK - position % KEY_BLOCK);
                ranges.push(KeyRange { position, rows: rows.start..rows.start + count });
                rows.start += count;
                position += count;
            }
        }
        ranges
    }

    /// Applies the causal mask and the sliding window to `scores`, which is `[keys in range, lanes]`.
    #[inline(always)]
    pub fn mask(&self, range: &KeyRange, scores: &mut [f32], lanes: usize) {
        let keys = &range.rows;
        for key in keys.start.max(self.queries.start / self.group_size + 1)..keys.end {
            scores[(key - keys.start) * lanes..][..key * self.group_size - self.queries.start].fill(f32::NEG_INFINITY);
        }
        let Some(window) = self.heads.window else { return };
        for (position, scores) in (range.position..).zip(scores.chunks_exact_mut(lanes)) {
            let first_hidden_token = self.segment.rows.start + position + window - self.position;
            scores[lanes.min(first_hidden_token * self.group_size - self.queries.start)..].fill(f32::NEG_INFINITY);
        }
    }
}

/// Keys that are stored in consecutive rows, and lie within one block of [`KEY_BLOCK`] positions.
pub struct KeyRange {
    /// The position of the first key in its sequence.
    pub position: usize,
    pub rows: Range<usize>,
}

/// Fills a `[head size, lanes]` panel. Lane `i` gets `scale` times head `head_indices[i]` of `data`, which is
/// `[heads, head size]`. Unused lanes get zeros.
#[inline(always)]
pub fn load_lanes(
    panel: &mut [f32],
    lanes: usize,
    data: &[f32],
    head_indices: impl Iterator<Item = usize>,
    scale: f32,
) {
    let size = panel.len() / lanes;
    panel.fill(0.0);
    for (lane, head_index) in head_indices.enumerate() {
        for (row, value) in panel.chunks_exact_mut(lanes).zip(&data[head_index * size..][..size]) {
            row[lane] = value * scale;
        }
    }
}

/// Stores each lane of a panel, times `scale`, as one head of `data`. This is the inverse of [`load_lanes`].
///
/// # Safety
/// The heads at `head_indices` must lie within `data`, and no other task may access them.
#[inline(always)]
pub unsafe fn store_lanes(
    panel: &[f32],
    lanes: usize,
    data: SharedPtr,
    head_indices: impl Iterator<Item = usize>,
    scale: f32,
) {
    let size = panel.len() / lanes;
    for (lane, head_index) in head_indices.enumerate() {
        for (index, row) in panel.chunks_exact(lanes).enumerate() {
            // SAFETY: the caller guarantees this head.
            unsafe { data.at(head_index * size + index).write(row[lane] * scale) };
        }
    }
}

/// Causal attention over a packed batch.
pub fn packed(input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<AttentionOutput> {
    require!(input.key.dim(0)? == input.query.dim(0)?);
    let tokens = input.tokens(heads, segments)?;
    let query = read(&input.query)?;
    let key = read(&input.key)?;
    let value = read(&input.value)?;
    let inputs = QkvRows { query: &query, key: &key, value: &value, heads };
    let mut output = UninitTensor::new(input.query.shape());
    let mut log_sum_exp = UninitTensor::new((tokens, heads.query));
    let output_ptr = output.shared();
    let log_sum_exp_ptr = log_sum_exp.shared();

    let (lanes, _) = vector_shape();
    let vectors = 2;
    QueryTile::all(segments, heads, lanes * vectors).into_par_iter().for_each(|tile| {
        let task = ForwardTask { inputs, tile, output: output_ptr, log_sum_exp: log_sum_exp_ptr };
        dispatch_tiled(here!(), vectors, task);
    });
    // SAFETY: the segments cover the tokens, and the tiles cover every head of each segment.
    unsafe { Ok(AttentionOutput { output: output.finish()?, log_sum_exp: log_sum_exp.finish()? }) }
}

/// Computes the output of one tile of queries.
struct ForwardTask<'a> {
    inputs: QkvRows<'a>,
    tile: QueryTile<'a>,
    output: SharedPtr,
    log_sum_exp: SharedPtr,
}

impl Tiled for ForwardTask<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { inputs: QkvRows { query, key, value, heads }, tile, .. } = self;
        let lanes = V * S::F32_LANES;
        let size = heads.size;
        let kv_rows = |data, rows: &Range<usize>| head_rows(data, heads.key_width(), tile.key_head, size, rows);
        let mut scratch = Scratch::take();
        let (queries, rest) = as_panel_mut::<S, V>(scratch.floats((2 * size + KEY_BLOCK) * lanes)).split_at_mut(size);
        let (output_sums, scores) = rest.split_at_mut(size);
        load_lanes(as_floats_mut::<S, V>(queries), lanes, query, tile.head_indices(), heads.scale);
        as_floats_mut::<S, V>(output_sums).fill(0.0);

        // The maximum starts finite, because a sliding window may hide a whole block from some lanes, and -∞ minus -∞
        // is NaN.
        let mut softmax = OnlineSoftmax { max: [simd.splat_f32s(f32::MIN); V], sum: [simd.splat_f32s(0.0); V] };
        let key_ranges = tile.keys();
        for block in key_ranges.chunk_by(|_, next| next.position % KEY_BLOCK > 0) {
            let first = block[0].position;
            let mut filled = 0;
            for range in block {
                let KeyRange { position, rows: keys } = range;
                let offset = position - first;
                filled = offset + keys.len();
                product::<S, V, false>(simd, kv_rows(key, keys), queries, &mut scores[offset..filled]);
                tile.mask(range, as_floats_mut::<S, V>(&mut scores[offset..filled]), lanes);
            }
            softmax.update(simd, &mut scores[..filled], output_sums);
            for KeyRange { position, rows: keys } in block {
                let values = kv_rows(value, keys);
                product::<S, V, true>(
                    simd,
                    values.transposed(),
                    &scores[position - first..][..keys.len()],
                    output_sums,
                );
            }
        }

        for row in output_sums.iter_mut() {
            for (output_sums, &sum) in row.iter_mut().zip(&softmax.sum) {
                *output_sums = simd.div_f32s(*output_sums, sum);
            }
        }
        let max: &[f32] = bytemuck::cast_slice(&softmax.max);
        let sum: &[f32] = bytemuck::cast_slice(&softmax.sum);
        // SAFETY: `packed` checked that the segments lie within the outputs, and each head belongs to one tile.
        unsafe {
            store_lanes(as_floats_mut::<S, V>(output_sums), lanes, self.output, tile.head_indices(), 1.0);
            for (lane, head_index) in tile.head_indices().enumerate() {
                self.log_sum_exp.at(head_index).write(max[lane] + sum[lane].ln());
            }
        }
    }
}

/// The state of the online softmax. For each lane it holds the largest score so far, and the sum of `exp(score - max)`.
struct OnlineSoftmax<S: Simd, const V: usize> {
    max: Lanes<S, V>,
    sum: Lanes<S, V>,
}

impl<S: Simd, const V: usize> OnlineSoftmax<S, V> {
    /// Adds a block of keys. Turns `scores` into weights relative to the new maximum, and rescales `output_sums`, which
    /// was accumulated under the old maximum.
    #[inline(always)]
    fn update(&mut self, simd: S, scores: &mut [Lanes<S, V>], output_sums: &mut [Lanes<S, V>]) {
        let mut rescale = self.max;
        for (vector, rescale) in rescale.iter_mut().enumerate() {
            for row in scores.iter() {
                self.max[vector] = simd.max_f32s(self.max[vector], row[vector]);
            }
            for row in scores.iter_mut() {
                row[vector] = simd.sub_f32s(row[vector], self.max[vector]);
            }
            *rescale = simd.sub_f32s(*rescale, self.max[vector]);
        }
        exponentiate(bytemuck::cast_slice_mut(&mut rescale));
        exponentiate(as_floats_mut::<S, V>(scores));
        for (vector, &rescale) in rescale.iter().enumerate() {
            self.sum[vector] = simd.mul_f32s(self.sum[vector], rescale);
            for row in scores.iter() {
                self.sum[vector] = simd.add_f32s(self.sum[vector], row[vector]);
            }
            for row in output_sums.iter_mut() {
                row[vector] = simd.mul_f32s(row[vector], rescale);
            }
        }
    }
}

#[inline(always)]
pub fn exponentiate(values: &mut [f32]) {
    for value in values {
        *value = exp(*value);
    }
}
