//! The backward pass over a packed batch. A task takes one batch of queries through all of their keys. It recomputes the
//! attention weights once, owns its part of `dQ`, and adds to `dK` and `dV` in a [fixed order](super::ordering).
//!
//! With weights `P = exp(S - log_sum_exp)` and `delta = dO · O`, the gradient of the scores is
//! `dS = P × (dO · V - delta)`.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use pulp::Simd;

use super::batch::{Batches, QueryBatch};
use super::ordering::{AccumulationOrder, TaskProgress};
use super::panels::{HeadOutput, gather_heads, pack, zeroed_panel};
use super::selected::SelectedKeys;
use super::{KEY_BLOCK, QkvRows, mask, soft_cap, soft_cap_slope, tile_vectors, visible_keys};
use crate::cpu::dispatch::{Tiled, dispatch_tiled, here};
use crate::cpu::element::Precision;
use crate::cpu::elementwise::zeros;
use crate::cpu::memory::{Scratch, SharedPtr, from_rows, read, write};
use crate::cpu::simd::{exp, sum_pairs};
use crate::cpu::tasks::run_tasks;
use crate::cpu::tile::{
    FloatMath, Lanes, Matrix, Prefetch, TILE_ROWS, accumulate_tile, as_floats_mut, as_panel_mut, product, store_rows,
    subtract,
};
use crate::{AttentionOutput, Heads, Qkv, Segments, require};

/// The most floats in the queries of one task, whose buffers then fit in the L2 cache. It decides the order of the sums
/// in `dK` and `dV`, so it must not depend on the number of threads.
const MAX_QUERY_FLOATS: usize = 12 << 10;

/// With `selected` keys, it computes only the gradients from their queries.
pub fn backward(
    d: &Tensor,
    input: &Qkv,
    attended: &AttentionOutput,
    heads: Heads,
    selected: Option<SelectedKeys>,
    segments: &Segments,
) -> Result<Qkv> {
    let tokens = input.tokens(heads, segments)?;
    require!(input.key.dim(0)? == tokens && d.dims() == input.query.dims() && d.dims() == attended.output.dims());
    // The ordering of the sums relies on each sequence's rows being in increasing order.
    require!(segments.iter().all(|segment| segment.visible().is_sorted_by(|a, b| a.end <= b.start)));
    let query = read(&input.query)?;
    let key = read(&input.key)?;
    let value = read(&input.value)?;
    let delta = softmax_delta::<f32>(d, &attended.output, heads)?;
    let d_output = read(d)?;
    let log_sum_exp = read(&attended.log_sum_exp)?;
    let delta = read(&delta)?;
    let inputs = QkvRows { query: &query, key: &key, value: &value, heads };
    let saved = BackwardInputs { inputs, d_output: &d_output, log_sum_exp: &log_sum_exp, delta: &delta };

    let batches = match selected {
        Some(keys) => Batches::Sparse(keys),
        None => Batches::dense(segments, heads, true, MAX_QUERY_FLOATS.div_ceil(heads.size)),
    };
    let count = batches.count(heads);
    let vectors = tile_vectors(&batches, heads);
    let order = AccumulationOrder::new(count, heads.key);
    let mut query = batches.output(input.query.shape());
    let key = zeros(input.key.shape(), DType::F32)?;
    let value = zeros(input.value.shape(), DType::F32)?;
    write(&key, |d_key| {
        write(&value, |d_value| {
            let [d_query, d_key, d_value] =
                [query.shared(), SharedPtr(d_key.as_mut_ptr()), SharedPtr(d_value.as_mut_ptr())]
                    .map(|data| HeadOutput { data, size: heads.size });
            // The last tokens go first. They have the most keys, and leave a shared prefix for rows that no later task
            // has.
            run_tasks(count, |task| {
                let progress = order.progress_of(task);
                let batch = batches.get(heads, count - 1 - task);
                dispatch_tiled(here!(), vectors, BackwardTask { saved, batch, progress, d_query, d_key, d_value });
            });
            Ok(())
        })
    })?;
    // SAFETY: the tasks have written every head that did not start as zeros.
    Ok(Qkv { query: unsafe { query.finish()? }, key, value })
}

/// Computes `delta = dO · O` for each head, as float32 `[tokens, query heads]`.
pub fn softmax_delta<T: Precision>(d: &Tensor, output: &Tensor, heads: Heads) -> Result<Tensor> {
    let tokens = d.dim(0)?;
    let d = read::<T>(d)?;
    let output = read::<T>(output)?;
    let d = &d[..];
    let output = &output[..];
    from_rows(
        here!(),
        (tokens, heads.query),
        heads.query,
        #[inline(always)]
        |token, row| {
            for (head, dot) in row.iter_mut().enumerate() {
                let start = (token * heads.query + head) * heads.size;
                *dot = sum_pairs(&d[start..][..heads.size], &output[start..][..heads.size], |d, output| d * output);
            }
        },
    )
}

#[derive(Clone, Copy)]
struct BackwardInputs<'a> {
    inputs: QkvRows<'a>,
    /// `[tokens, query heads × size]`
    d_output: &'a [f32],
    /// `[tokens, query heads]`
    log_sum_exp: &'a [f32],
    /// `dO · O`, as `[tokens, query heads]`.
    delta: &'a [f32],
}

/// Computes `dQ` for one batch of queries, and their part of `dK` and `dV`.
struct BackwardTask<'a> {
    saved: BackwardInputs<'a>,
    batch: QueryBatch,
    progress: TaskProgress<'a>,
    d_query: HeadOutput,
    d_key: HeadOutput,
    d_value: HeadOutput,
}

impl Tiled for BackwardTask<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { saved, batch, mut progress, .. } = self;
        let QkvRows { query, key, value, heads } = saved.inputs;
        let lanes = V * S::F32_LANES;
        let size = heads.size;
        let tiles = batch.head_indices.len().div_ceil(lanes);
        let [query_scratch, d_output_scratch] = &mut [Scratch::take_several(), Scratch::take_several()];
        let queries = PackedHeads::<S, V>::new(simd, query, size, &batch.head_indices, heads.scale, query_scratch);
        let d_outputs =
            PackedHeads::<S, V>::new(simd, saved.d_output, size, &batch.head_indices, 1.0, d_output_scratch);
        let [gathered_keys, gathered_values, weight_panels, d_score_panels, d_query_panels, key_sums, value_sums] =
            &mut Scratch::take_several();
        // These two are `[tiles, KEY_BLOCK, lanes]`.
        let weights = zeroed_panel::<S, V>(tiles * KEY_BLOCK, weight_panels);
        let d_scores = zeroed_panel::<S, V>(tiles * KEY_BLOCK, d_score_panels);
        let d_queries = zeroed_panel::<S, V>(tiles * size, d_query_panels);
        let log_sum_exp = in_lanes::<S, V>(simd, saved.log_sum_exp, &batch.head_indices);
        let delta = in_lanes::<S, V>(simd, saved.delta, &batch.head_indices);
        let mut tile_keys = vec![0..0; tiles];

        for (first_position, key_indices) in batch.key_blocks(KEY_BLOCK) {
            progress.advance_to(key_indices[0]);
            let keys = gather_heads(key, size, key_indices, 1.0, gathered_keys);
            let values = gather_heads(value, size, key_indices, 1.0, gathered_values);
            for (tile, visible) in batch.visible.chunks(lanes).enumerate() {
                let rows =
                    whole_slivers(visible_keys(visible, &(first_position..first_position + keys.rows)), keys.rows);
                tile_keys[tile] = rows.clone();
                if rows.is_empty() {
                    continue;
                }
                let keys = keys.rows(rows.start, rows.len());
                let values = values.rows(rows.start, rows.len());
                let weights = &mut weights[tile * KEY_BLOCK..][rows.clone()];
                let d_scores = &mut d_scores[tile * KEY_BLOCK..][rows.clone()];
                let panel = tile * size..(tile + 1) * size;
                product::<S, V, false>(simd, keys, &queries.by_head[panel.clone()], weights);
                product::<S, V, false>(simd, values, &d_outputs.by_head[panel.clone()], d_scores);
                soft_cap(as_floats_mut::<S, V>(weights), heads.soft_cap);
                mask(as_floats_mut::<S, V>(weights), lanes, first_position + rows.start, visible);
                softmax_backward(simd, weights, d_scores, log_sum_exp[tile], delta[tile], heads.soft_cap);
                product::<S, V, true>(simd, keys.transposed(), d_scores, &mut d_queries[panel]);
            }
            let d_keys = queries.sum_for_each_key(simd, d_scores, &tile_keys, key_indices, self.d_key, key_sums);
            let d_values = d_outputs.sum_for_each_key(simd, weights, &tile_keys, key_indices, self.d_value, value_sums);

            progress.wait_for(key_indices[key_indices.len() - 1]);
            // SAFETY: the keys were read from tensors of the same shape. Earlier tasks have passed them, and later tasks
            // wait for this one.
            unsafe {
                self.d_key.add_rows::<S, V>(d_keys, key_indices);
                self.d_value.add_rows::<S, V>(d_values, key_indices);
            }
        }
        drop(progress);

        for (head_indices, d_queries) in batch.head_indices.chunks(lanes).zip(d_queries.chunks_exact(size)) {
            // SAFETY: `backward` checked that the segments lie within the gradient, and each head belongs to one task.
            unsafe { self.d_query.store_lanes::<S, V>(simd, d_queries, head_indices, heads.scale) };
        }
    }
}

/// Returns `values[index]` for each index, one in each lane.
#[inline(always)]
fn in_lanes<S: Simd, const V: usize>(simd: S, values: &[f32], indices: &[usize]) -> Vec<Lanes<S, V>> {
    let mut tiles = vec![[simd.splat_f32s(0.0); V]; indices.len().div_ceil(V * S::F32_LANES)];
    for (lane, &index) in as_floats_mut::<S, V>(&mut tiles).iter_mut().zip(indices) {
        *lane = values[index];
    }
    tiles
}

/// Widens a range of a block's keys to multiples of [`TILE_ROWS`], which is how the keys' gradients are computed.
#[inline(always)]
fn whole_slivers(keys: Range<usize>, block_len: usize) -> Range<usize> {
    if keys.is_empty() {
        return keys;
    }
    keys.start / TILE_ROWS * TILE_ROWS..keys.end.next_multiple_of(TILE_ROWS).min(block_len)
}

/// Turns `weights` from `S` into `P`, and `d_scores` from `dO · V` into `dS`.
#[inline(always)]
fn softmax_backward<S: Simd, const V: usize>(
    simd: S,
    weights: &mut [Lanes<S, V>],
    d_scores: &mut [Lanes<S, V>],
    log_sum_exp: Lanes<S, V>,
    delta: Lanes<S, V>,
    cap: Option<f32>,
) {
    for d_scores in d_scores.iter_mut() {
        subtract(simd, d_scores, delta);
    }
    if let Some(cap) = cap {
        for (score, d_score) in as_floats_mut::<S, V>(weights).iter().zip(as_floats_mut::<S, V>(d_scores)) {
            *d_score *= soft_cap_slope(*score, cap);
        }
    }
    for weights in weights.iter_mut() {
        subtract(simd, weights, log_sum_exp);
    }
    for (weight, d_score) in as_floats_mut::<S, V>(weights).iter_mut().zip(as_floats_mut::<S, V>(d_scores)) {
        *weight = exp(*weight);
        *d_score *= *weight;
    }
}

/// A task's queries, or the gradients of their outputs, in the two layouts that it multiplies them in.
struct PackedHeads<'a, S: Simd, const V: usize> {
    /// `[tiles, size, lanes]`, with one head in each lane.
    by_head: &'a [Lanes<S, V>],
    /// `[size / lanes, heads, lanes]`, with one of a head's dimensions in each lane.
    by_dimension: &'a [Lanes<S, V>],
    count: usize,
}

impl<'a, S: Simd, const V: usize> PackedHeads<'a, S, V> {
    #[inline(always)]
    fn new(
        simd: S,
        data: &[f32],
        size: usize,
        head_indices: &[usize],
        scale: f32,
        [by_head, by_dimension]: &'a mut [Scratch; 2],
    ) -> Self {
        let mut scratch = Scratch::take();
        let heads = gather_heads(data, size, head_indices, scale, &mut scratch);
        Self {
            by_head: pack::<S, V>(simd, heads.transposed(), by_head),
            by_dimension: pack::<S, V>(simd, heads, by_dimension),
            count: head_indices.len(),
        }
    }

    /// Returns each key's weighted sum of the heads, packed as `[size / lanes, keys, lanes]`. `factors` is
    /// `[tiles, KEY_BLOCK, lanes]`, and each tile has factors only for its `tile_keys`.
    ///
    /// It prefetches the keys' rows of `gradient`, which the sums are added to next. With few queries, waiting for those
    /// rows would take longer than the products.
    #[inline(always)]
    fn sum_for_each_key<'s>(
        &self,
        simd: S,
        factors: &[Lanes<S, V>],
        tile_keys: &[Range<usize>],
        key_indices: &[usize],
        gradient: HeadOutput,
        scratch: &'s mut Scratch,
    ) -> &'s [Lanes<S, V>] {
        let lanes = V * S::F32_LANES;
        let keys = key_indices.len();
        let factors: &[f32] = bytemuck::cast_slice(factors.as_flattened());
        let all_sums = as_panel_mut::<S, V>(scratch.floats(self.by_dimension.len() / self.count * keys * lanes));
        let panels = self.by_dimension.chunks_exact(self.count).zip(all_sums.chunks_exact_mut(keys));
        for (column, (panel, panel_sums)) in (0..).step_by(lanes).zip(panels) {
            for (first_key, out) in (0..).step_by(TILE_ROWS).zip(panel_sums.chunks_mut(TILE_ROWS)) {
                gradient.prefetch(&key_indices[first_key..][..out.len()], column..column + lanes);
                let mut sums = [[simd.splat_f32s(0.0); V]; TILE_ROWS];
                for (tile, heads) in panel.chunks(lanes).enumerate() {
                    if tile_keys[tile].contains(&first_key) {
                        let factors = &factors[(tile * KEY_BLOCK + first_key) * lanes..];
                        let sliver = Matrix::row_major(factors, TILE_ROWS, heads.len(), lanes);
                        sums = accumulate_tile::<S, V, FloatMath>(simd, sums, sliver, heads, Prefetch::none(heads));
                    }
                }
                store_rows::<S, V>(sums, out);
            }
        }
        all_sums
    }
}
