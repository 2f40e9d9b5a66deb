//! The forward pass over a packed batch. A task copies each block of keys and values once, and uses it for several
//! tiles of queries.

use candle_core::Result;
use pulp::Simd;

use super::batch::{Batches, QueryBatch};
use super::panels::{HeadOutput, gather_heads, pack, zeroed_panel};
use super::selected::SelectedKeys;
use super::{KEY_BLOCK, QkvRows, exponentiate, mask, soft_cap, tile_vectors, visible_keys};
use crate::cpu::dispatch::{Tiled, dispatch_tiled, here};
use crate::cpu::element::{Element, Precision, with_precision};
use crate::cpu::memory::{Scratch, SharedPtr, read};
use crate::cpu::tasks::run_tasks;
use crate::cpu::tile::{Lanes, as_floats_mut, multiply, product, subtract};
use crate::{AttentionOutput, Heads, Qkv, Segment, require};

/// The most floats in the queries of one task. They and their outputs stay in the L2 cache.
const MAX_QUERY_FLOATS: usize = 24 << 10;

/// Causal attention over a packed batch.
pub fn packed(input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<AttentionOutput> {
    require!(input.key.dim(0)? == input.query.dim(0)?);
    let tokens = input.tokens(heads, segments)?;
    // Each thread should get several tasks.
    let even_share = (tokens * heads.query).div_ceil(4 * rayon::current_num_threads());
    let max_queries = even_share.min(MAX_QUERY_FLOATS.div_ceil(heads.size));
    forward::<f32>(input, heads, &Batches::dense(segments, heads, true, max_queries))
}

/// Attention over selected keys. The queries are float32, and the keys and values are float32 or bfloat16.
pub fn sparse(input: &Qkv, heads: Heads, keys: SelectedKeys) -> Result<AttentionOutput> {
    with_precision!(input.key.dtype(), |T| forward::<T>(input, heads, &Batches::Sparse(keys)))
}

fn forward<T: Precision>(input: &Qkv, heads: Heads, batches: &Batches) -> Result<AttentionOutput> {
    let tokens = input.query.dim(0)?;
    let query = read(&input.query)?;
    let key = read::<T>(&input.key)?;
    let value = read(&input.value)?;
    let inputs = QkvRows { query: &query, key: &key, value: &value, heads };
    let mut output = batches.output(input.query.shape());
    let mut log_sum_exp = batches.output((tokens, heads.query));
    let head_output = HeadOutput { data: output.shared(), size: heads.size };
    let log_sum_exp_ptr = log_sum_exp.shared();

    // The last tokens have the most keys, so they go first.
    let count = batches.count(heads);
    let vectors = tile_vectors(batches, heads);
    run_tasks(count, |task| {
        let batch = batches.get(heads, count - 1 - task);
        let task = ForwardTask { inputs, batch, output: head_output, log_sum_exp: log_sum_exp_ptr };
        dispatch_tiled(here!(), vectors, task);
    });
    // SAFETY: the tasks have written every head that did not start as zeros.
    unsafe { Ok(AttentionOutput { output: output.finish()?, log_sum_exp: log_sum_exp.finish()? }) }
}

/// Computes the output of one batch of queries.
struct ForwardTask<'a, T> {
    inputs: QkvRows<'a, T>,
    batch: QueryBatch,
    output: HeadOutput,
    log_sum_exp: SharedPtr,
}

impl<T: Element> Tiled for ForwardTask<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { inputs: QkvRows { query, key, value, heads }, batch, .. } = self;
        let lanes = V * S::F32_LANES;
        let size = heads.size;
        let [gathered_keys, gathered_values, query_panels, output_panels, score_panel] = &mut Scratch::take_several();
        let queries = gather_heads(query, size, &batch.head_indices, heads.scale, gathered_keys);
        // These two are `[tiles, size, lanes]`.
        let queries = pack::<S, V>(simd, queries.transposed(), query_panels);
        let output_sums = zeroed_panel::<S, V>(queries.len(), output_panels);
        let scores = zeroed_panel::<S, V>(KEY_BLOCK, score_panel);
        let mut softmaxes = vec![OnlineSoftmax::<S, V>::new(simd); queries.len() / size];

        for (first_position, key_indices) in batch.key_blocks(KEY_BLOCK) {
            let keys = gather_heads(key, size, key_indices, 1.0, gathered_keys);
            let values = gather_heads(value, size, key_indices, 1.0, gathered_values);
            for (tile, visible) in batch.visible.chunks(lanes).enumerate() {
                let rows = visible_keys(visible, &(first_position..first_position + keys.rows));
                if rows.is_empty() {
                    continue;
                }
                let scores = &mut scores[..rows.len()];
                let output_sums = &mut output_sums[tile * size..][..size];
                product::<S, V, false>(
                    simd,
                    keys.rows(rows.start, rows.len()),
                    &queries[tile * size..][..size],
                    scores,
                );
                soft_cap(as_floats_mut::<S, V>(scores), heads.soft_cap);
                mask(as_floats_mut::<S, V>(scores), lanes, first_position + rows.start, visible);
                softmaxes[tile].update(simd, scores, output_sums);
                product::<S, V, true>(simd, values.rows(rows.start, rows.len()).transposed(), scores, output_sums);
            }
        }

        let tiles = batch.head_indices.chunks(lanes).zip(output_sums.chunks_exact_mut(size));
        for ((head_indices, output_sums), softmax) in tiles.zip(softmaxes) {
            for row in output_sums.iter_mut() {
                for (output_sums, &sum) in row.iter_mut().zip(&softmax.sum) {
                    *output_sums = simd.div_f32s(*output_sums, sum);
                }
            }
            let max: &[f32] = bytemuck::cast_slice(&softmax.max);
            let sum: &[f32] = bytemuck::cast_slice(&softmax.sum);
            // SAFETY: the batches were checked to lie within the queries, and each head belongs to one task.
            unsafe {
                self.output.store_lanes::<S, V>(simd, output_sums, head_indices, 1.0);
                for (lane, &head_index) in head_indices.iter().enumerate() {
                    self.log_sum_exp.at(head_index).write(max[lane] + sum[lane].ln());
                }
            }
        }
    }
}

/// The state of the online softmax. For each lane it holds the largest score so far, and the sum of `exp(score - max)`.
#[derive(Clone, Copy)]
struct OnlineSoftmax<S: Simd, const V: usize> {
    max: Lanes<S, V>,
    sum: Lanes<S, V>,
}

impl<S: Simd, const V: usize> OnlineSoftmax<S, V> {
    /// The maximum starts finite, because a sliding window may hide a whole block from some lanes, and -∞ minus -∞ is
    /// NaN.
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { max: [simd.splat_f32s(f32::MIN); V], sum: [simd.splat_f32s(0.0); V] }
    }

    /// Adds a block of keys. Turns `scores` into weights relative to the new maximum, and rescales `output_sums`, which
    /// was accumulated under the old maximum.
    #[inline(always)]
    fn update(&mut self, simd: S, scores: &mut [Lanes<S, V>], output_sums: &mut [Lanes<S, V>]) {
        let Self { mut max, mut sum } = *self;
        for row in scores.iter() {
            for vector in 0..V {
                max[vector] = simd.max_f32s(max[vector], row[vector]);
            }
        }
        for row in scores.iter_mut() {
            subtract(simd, row, max);
        }
        let mut rescale = self.max;
        subtract(simd, &mut rescale, max);
        exponentiate(bytemuck::cast_slice_mut(&mut rescale));
        exponentiate(as_floats_mut::<S, V>(scores));
        multiply(simd, &mut sum, rescale);
        for row in scores.iter() {
            for vector in 0..V {
                sum[vector] = simd.add_f32s(sum[vector], row[vector]);
            }
        }
        for row in output_sums {
            multiply(simd, row, rescale);
        }
        *self = Self { max, sum };
    }
}
