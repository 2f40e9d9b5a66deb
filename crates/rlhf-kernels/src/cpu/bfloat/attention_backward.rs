//! The backward pass of attention in bfloat16. The tasks for `dQ` and the tasks for `dK` and `dV` each recompute the
//! attention weights, so that no two tasks add to the same element.
//!
//! With weights `P = exp(S - log_sum_exp)` and `delta = dO · O`, the gradient of the scores is
//! `dS = P × (dO · V - delta)`.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use candle_core::{Result, Tensor};
use half::bf16;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::attention::{
    HeadBuffer, KEY_SPAN, SCORE_STRIDE, dense_batches, for_each_batch, store_head, strip_columns, visible_columns,
};
use super::backend::Bf16Backend;
use super::block::SIDE;
use super::softmax::{exp2, mask_outside, round_into, vectors, vectors_mut, whole_chunks};
use crate::cpu::attention::backward::softmax_delta;
use crate::cpu::attention::batch::{QueryBatch, tokens_and_head_indices};
use crate::cpu::attention::{soft_cap, soft_cap_slope};
use crate::cpu::dispatch::{dispatch, here};
use crate::cpu::memory::{Scratch, SharedPtr, UninitTensor, read};
use crate::cpu::tasks::chunk_ranges;
use crate::{AttentionOutput, Heads, Qkv, Segments, require};

/// The most keys in one task. They share the cost of packing the queries.
const MAX_KEYS_PER_TASK: usize = 8 * SIDE;

pub fn backward(
    backend: Bf16Backend,
    d: &Tensor,
    input: &Qkv,
    attended: &AttentionOutput,
    heads: Heads,
    segments: &Segments,
) -> Result<Qkv> {
    let tokens = input.tokens(heads, segments)?;
    require!(input.key.dim(0)? == tokens && d.dims() == input.query.dims() && d.dims() == attended.output.dims());
    let delta = softmax_delta::<bf16>(d, &attended.output, heads)?;
    let query = read(&input.query)?;
    let key = read(&input.key)?;
    let value = read(&input.value)?;
    let d = read(d)?;
    let log_sum_exp = read(&attended.log_sum_exp)?;
    let delta = read(&delta)?;
    let saved = BackwardInputs {
        backend,
        heads,
        query: HeadBuffer { data: &query, size: heads.size },
        key: HeadBuffer { data: &key, size: heads.size },
        value: HeadBuffer { data: &value, size: heads.size },
        d_output: HeadBuffer { data: &d, size: heads.size },
        log_sum_exp: &log_sum_exp,
        delta: &delta,
    };

    let mut query = UninitTensor::new(input.query.shape());
    let mut key = UninitTensor::new(input.key.shape());
    let mut value = UninitTensor::new(input.value.shape());
    let d_query = query.shared();
    let d_key = key.shared();
    let d_value = value.shared();
    let reach = segments.reach();
    let earliest = &segments.earliest(heads)[..];
    let key_ranges: Vec<Range<usize>> =
        segments.iter().flat_map(|segment| chunk_ranges(segment.rows.clone(), MAX_KEYS_PER_TASK)).collect();
    let run_key_task = |task: usize| {
        let keys = key_ranges[task / heads.key].clone();
        let key_head = task % heads.key;
        dispatch(
            here!(),
            KeyValueGradientTask { saved, reach: &reach[keys.clone()], earliest, keys, key_head, d_key, d_value },
        );
    };
    rayon::join(
        || (0..key_ranges.len() * heads.key).into_par_iter().with_max_len(1).for_each(run_key_task),
        || {
            for_each_batch(&dense_batches(segments, heads, true), heads, |queries| {
                dispatch(here!(), QueryGradientTask { saved, queries, d_query })
            })
        },
    );

    // SAFETY: the segments cover the tokens, and both kinds of task cover every head of each segment.
    unsafe { Ok(Qkv { query: query.finish()?, key: key.finish()?, value: value.finish()? }) }
}

#[derive(Clone, Copy)]
struct BackwardInputs<'a> {
    backend: Bf16Backend,
    heads: Heads,
    query: HeadBuffer<'a>,
    key: HeadBuffer<'a>,
    value: HeadBuffer<'a>,
    d_output: HeadBuffer<'a>,
    /// `[tokens, query heads]`
    log_sum_exp: &'a [f32],
    /// `dO · O`, as `[tokens, query heads]`.
    delta: &'a [f32],
}

/// Turns `score` from `S` into `P = 2^(S × scale + shift)`, and `d` from `dO · V` into `dS`.
#[inline(always)]
fn softmax_backward<S: Simd>(
    simd: S,
    score: &mut S::f32s,
    d: &mut S::f32s,
    scale: S::f32s,
    shift: S::f32s,
    delta: S::f32s,
) {
    *score = exp2(simd, simd.mul_add_e_f32s(*score, scale, shift));
    *d = simd.mul_f32s(*score, simd.sub_f32s(*d, delta));
}

/// Applies the soft cap's derivative ahead of [`softmax_backward`], by scaling each `dO · V`'s distance from its `delta`.
#[inline(always)]
fn soft_cap_backward(scores: &[f32], d_scores: &mut [f32], cap: Option<f32>, delta: impl Fn(usize) -> f32) {
    let Some(cap) = cap else { return };
    for (column, (&score, d)) in scores.iter().zip(d_scores).enumerate() {
        *d = (*d - delta(column)).mul_add(soft_cap_slope(score, cap), delta(column));
    }
}

/// Soft-caps the scores, masks those outside `visible`, and returns the range of the chunks that it touches. It also
/// zeroes `d_scores` beyond the `columns` that were computed: those may hold anything, and a weight of zero would not
/// cancel a NaN.
#[inline(always)]
fn mask_scores(
    scores: &mut [f32],
    d_scores: &mut [f32],
    visible: Range<usize>,
    columns: usize,
    cap: Option<f32>,
) -> Range<usize> {
    soft_cap(&mut scores[whole_chunks(&visible)], cap);
    let chunks = mask_outside(scores, visible);
    if chunks.end > columns {
        d_scores[columns..chunks.end].fill(0.0);
    }
    chunks
}

/// Computes `dQ` for one batch of queries.
struct QueryGradientTask<'a> {
    saved: BackwardInputs<'a>,
    queries: QueryBatch,
    d_query: SharedPtr<bf16>,
}

impl WithSimd for QueryGradientTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let saved = self.saved;
        let BackwardInputs { backend, heads, query, key, value, d_output, .. } = saved;
        let QueryBatch { head_indices, visible, .. } = &self.queries;
        let multiplier = backend.start();
        let width = heads.size.next_multiple_of(SIDE);
        let cap = heads.unscaled_soft_cap();
        let mut query_scratch = Scratch::take();
        let mut d_output_scratch = Scratch::take();
        let mut rounded_scratch = Scratch::take();
        let mut scratch = Scratch::take();
        let mut key_scratch = Scratch::take();
        let mut value_scratch = Scratch::take();
        let mut key_terms_scratch = Scratch::take();
        let queries = query.pack_left(head_indices, &mut query_scratch);
        let d_outputs = d_output.pack_left(head_indices, &mut d_output_scratch);
        let rounded = rounded_scratch.blocks(SIDE, KEY_SPAN);
        let floats = scratch.floats(2 * SIDE * SCORE_STRIDE + head_indices.len().next_multiple_of(SIDE) * width);
        let (scores, rest) = floats.split_at_mut(SIDE * SCORE_STRIDE);
        let (d_scores, d_queries) = rest.split_at_mut(SIDE * SCORE_STRIDE);
        d_queries.fill(0.0);

        for (span_start, span) in self.queries.key_blocks(KEY_SPAN) {
            let keys = key.pack_right(backend, span, &mut key_scratch);
            let values = value.pack_right(backend, span, &mut value_scratch);
            let key_terms = key.pack_terms(span, &mut key_terms_scratch);
            for (strip, (visible, d_queries)) in
                visible.chunks(SIDE).zip(d_queries.chunks_mut(SIDE * width)).enumerate()
            {
                let rows = visible.len();
                let columns = strip_columns(visible, span_start);
                if columns.is_empty() {
                    continue;
                }
                let strip_blocks = strip * width / SIDE..(strip + 1) * width / SIDE;
                multiplier.score(&queries[strip_blocks.clone()], rows, keys, columns.clone(), scores);
                multiplier.score(&d_outputs[strip_blocks], rows, values, columns.clone(), d_scores);
                let rounded = &mut rounded[..columns.end.div_ceil(SIDE)];
                for (row, &head_index) in head_indices[strip * SIDE..][..rows].iter().enumerate() {
                    let scores = &mut scores[row * SCORE_STRIDE..][..KEY_SPAN];
                    let d_scores = &mut d_scores[row * SCORE_STRIDE..][..KEY_SPAN];
                    let chunks =
                        mask_scores(scores, d_scores, visible_columns(&visible[row], span_start), columns.end, cap);
                    let delta = saved.delta[head_index];
                    soft_cap_backward(&scores[chunks.clone()], &mut d_scores[chunks.clone()], cap, |_| delta);
                    let scale = simd.splat_f32s(heads.scale * LOG2_E);
                    let shift = simd.splat_f32s(-saved.log_sum_exp[head_index] * LOG2_E);
                    let delta = simd.splat_f32s(delta);
                    let scores = vectors_mut::<S>(&mut scores[chunks.clone()]);
                    for (score, d) in scores.iter_mut().zip(vectors_mut::<S>(&mut d_scores[chunks.clone()])) {
                        softmax_backward(simd, score, d, scale, shift, delta);
                    }
                    round_into(backend, rounded, row, d_scores, &chunks);
                }
                multiplier.accumulate_weighted(rounded, rows, key_terms, 0..rounded.len(), d_queries);
            }
        }
        for (&head_index, sums) in head_indices.iter().zip(d_queries.chunks_exact(width)) {
            // SAFETY: `backward` checked that the segments lie within the gradient, and each head belongs to one task.
            unsafe { store_head(backend, self.d_query, head_index, heads.size, sums, heads.scale) };
        }
    }
}

/// Computes `dK` and `dV` for a range of keys of one KV head. Here the keys are the rows of the GEMMs.
struct KeyValueGradientTask<'a> {
    saved: BackwardInputs<'a>,
    keys: Range<usize>,
    /// For each of `keys`, the end of the rows of the queries that attend to it. It never increases, because a query
    /// that attends to a key also attends to the earlier keys of that segment.
    reach: &'a [usize],
    /// For each row of the batch, the first row that its sliding window lets it attend to.
    earliest: &'a [usize],
    key_head: usize,
    d_key: SharedPtr<bf16>,
    d_value: SharedPtr<bf16>,
}

impl WithSimd for KeyValueGradientTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { saved, keys, reach, earliest, key_head, .. } = self;
        let BackwardInputs { backend, heads, query, key, value, d_output, .. } = saved;
        let multiplier = backend.start();
        let width = heads.size.next_multiple_of(SIDE);
        let cap = heads.unscaled_soft_cap();
        let group = heads.queries_per_kv_head();
        let head_indices: Vec<usize> = keys.clone().map(|row| row * heads.key + key_head).collect();
        let mut key_scratch = Scratch::take();
        let mut value_scratch = Scratch::take();
        let mut rounded_scratch = Scratch::take();
        let mut scratch = Scratch::take();
        let mut query_scratch = Scratch::take();
        let mut d_output_scratch = Scratch::take();
        let mut query_terms_scratch = Scratch::take();
        let mut d_output_terms_scratch = Scratch::take();
        let own_keys = key.pack_left(&head_indices, &mut key_scratch);
        let own_values = value.pack_left(&head_indices, &mut value_scratch);
        let (weights, d_rounded) = rounded_scratch.blocks(2 * SIDE, KEY_SPAN).split_at_mut(KEY_SPAN / SIDE);
        let gradient_len = head_indices.len().next_multiple_of(SIDE) * width;
        let floats = scratch.floats(2 * (SIDE * SCORE_STRIDE + KEY_SPAN + gradient_len));
        let (scores, floats) = floats.split_at_mut(SIDE * SCORE_STRIDE);
        let (d_scores, floats) = floats.split_at_mut(SIDE * SCORE_STRIDE);
        floats.fill(0.0);
        let (shifts, floats) = floats.split_at_mut(KEY_SPAN);
        let (deltas, floats) = floats.split_at_mut(KEY_SPAN);
        let (d_keys, d_values) = floats.split_at_mut(gradient_len);
        let scale = simd.splat_f32s(heads.scale * LOG2_E);
        let mut span = Vec::with_capacity(KEY_SPAN);

        for query_range in chunk_ranges(keys.start * group..reach[0] * group, KEY_SPAN) {
            if earliest[query_range.start / group..query_range.end.div_ceil(group)]
                .iter()
                .all(|&first| first >= keys.end)
            {
                continue;
            }
            span.clear();
            span.extend(
                tokens_and_head_indices(query_range.clone(), heads, key_head).map(|(_, head_index)| head_index),
            );
            for (column, &head_index) in span.iter().enumerate() {
                shifts[column] = -saved.log_sum_exp[head_index] * LOG2_E;
                deltas[column] = saved.delta[head_index];
            }
            let queries = query.pack_right(backend, &span, &mut query_scratch);
            let d_outputs = d_output.pack_right(backend, &span, &mut d_output_scratch);
            let query_terms = query.pack_terms(&span, &mut query_terms_scratch);
            let d_output_terms = d_output.pack_terms(&span, &mut d_output_terms_scratch);
            let column = |token: usize| (token * group).clamp(query_range.start, query_range.end) - query_range.start;

            for (strip, reach) in reach.chunks(SIDE).enumerate() {
                let visible = |row: usize| column(keys.start + strip * SIDE + row)..column(reach[row]);
                let rows = reach.len();
                let widest = visible(0);
                if widest.is_empty() {
                    continue;
                }
                let terms = widest.start / SIDE..widest.end.div_ceil(SIDE);
                let strip_blocks = strip * width / SIDE..(strip + 1) * width / SIDE;
                let columns = terms.start * SIDE..widest.end;
                multiplier.score(&own_keys[strip_blocks.clone()], rows, queries, columns.clone(), scores);
                multiplier.score(&own_values[strip_blocks], rows, d_outputs, columns, d_scores);
                for row in 0..rows {
                    let scores = &mut scores[row * SCORE_STRIDE..][..KEY_SPAN];
                    let d_scores = &mut d_scores[row * SCORE_STRIDE..][..KEY_SPAN];
                    let chunks = mask_scores(scores, d_scores, visible(row), widest.end, cap);
                    let chunk_deltas = &deltas[chunks.clone()];
                    soft_cap_backward(&scores[chunks.clone()], &mut d_scores[chunks.clone()], cap, |column| {
                        chunk_deltas[column]
                    });
                    if heads.window.is_some() {
                        let key = keys.start + strip * SIDE + row;
                        let visible = visible(row);
                        let tokens = (query_range.start + visible.start) / group
                            ..(query_range.start + visible.end).div_ceil(group);
                        for token in tokens.filter(|&token| earliest[token] > key) {
                            scores[column(token)..column(token + 1)].fill(f32::NEG_INFINITY);
                        }
                    }
                    let score_vectors = vectors_mut::<S>(&mut scores[chunks.clone()]);
                    let d_score_vectors = vectors_mut::<S>(&mut d_scores[chunks.clone()]);
                    let per_query = vectors::<S>(&shifts[chunks.clone()]).iter().zip(vectors::<S>(chunk_deltas));
                    for ((score, d), (&shift, &delta)) in score_vectors.iter_mut().zip(d_score_vectors).zip(per_query) {
                        softmax_backward(simd, score, d, scale, shift, delta);
                    }
                    round_into(backend, &mut weights[..terms.end], row, scores, &chunks);
                    round_into(backend, &mut d_rounded[..terms.end], row, d_scores, &chunks);
                }
                let sums = strip * SIDE * width..(strip + 1) * SIDE * width;
                multiplier.accumulate_weighted(
                    weights,
                    rows,
                    d_output_terms,
                    terms.clone(),
                    &mut d_values[sums.clone()],
                );
                multiplier.accumulate_weighted(d_rounded, rows, query_terms, terms, &mut d_keys[sums]);
            }
        }
        for (&head_index, (d_key, d_value)) in head_indices.iter().zip(d_keys.chunks(width).zip(d_values.chunks(width)))
        {
            // SAFETY: `backward` checked that the segments lie within the gradients, and each head belongs to one task.
            unsafe {
                store_head(backend, self.d_key, head_index, heads.size, d_key, heads.scale);
                store_head(backend, self.d_value, head_index, heads.size, d_value, 1.0);
            }
        }
    }
}
