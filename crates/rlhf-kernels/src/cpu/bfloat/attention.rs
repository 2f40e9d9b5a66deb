//! The forward pass of attention in bfloat16. It scores one strip of queries against one span of keys at a time, with
//! an online softmax.
//!
//! Each query is one row of the GEMMs. Its softmax advances in spans of positions, wherever the keys are stored, and
//! masked keys add exact zeros. So a token's result has the same bits in any packed batch and in the sampler.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use candle_core::Result;
use half::bf16;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::backend::{Bf16Backend, Multiplier};
use super::block::{Accumulators, Block, HALF, Line, SIDE, pack_by_rows, pack_by_terms, write_part};
use super::prefetch::Prefetcher;
use super::softmax::{exp2, mask_outside, round_into, vectors, vectors_mut, whole_chunks};
use crate::cpu::attention::batch::{Batches, QueryBatch};
use crate::cpu::attention::selected::SelectedKeys;
use crate::cpu::attention::soft_cap;
use crate::cpu::dispatch::{dispatch, here};
use crate::cpu::memory::{Scratch, SharedPtr, read};
use crate::cpu::simd::prefetch;
use crate::{AttentionOutput, Heads, PageTables, Qkv, Segment, require};

/// The number of keys that are packed and scored at a time.
pub const KEY_SPAN: usize = 256;
/// The distance between rows of scores. A power of two would map all the rows to a few cache sets.
pub const SCORE_STRIDE: usize = KEY_SPAN + HALF;
/// The most queries in one task. They share the cost of packing the keys.
const MAX_QUERIES_PER_TASK: usize = 32 * SIDE;

/// Causal attention over a packed batch.
pub fn packed(backend: Bf16Backend, input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<AttentionOutput> {
    require!(input.key.dim(0)? == input.query.dim(0)?);
    input.tokens(heads, segments)?;
    forward(backend, input, heads, &dense_batches(segments, heads, true))
}

/// Attention for one decode step, over a paged KV cache.
pub fn paged(backend: Bf16Backend, input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
    let segments = pages.segments();
    input.tokens(heads, &segments)?;
    forward(backend, input, heads, &dense_batches(&segments, heads, false))
}

/// Attention over selected keys.
pub fn sparse(backend: Bf16Backend, input: &Qkv, heads: Heads, keys: SelectedKeys) -> Result<AttentionOutput> {
    forward(backend, input, heads, &Batches::Sparse(keys))
}

/// A `[tokens, heads × size]` buffer, viewed as a list of heads.
#[derive(Clone, Copy)]
pub struct HeadBuffer<'a> {
    pub data: &'a [bf16],
    pub size: usize,
}

impl HeadBuffer<'_> {
    /// Packs these heads as a left operand, with one head in each row.
    #[inline(always)]
    pub fn pack_left<'r>(self, head_indices: &[usize], scratch: &'r mut Scratch) -> &'r mut [Block] {
        let blocks = scratch.blocks(head_indices.len(), self.size);
        pack_by_rows(blocks, head_indices.len(), &mut Prefetcher::default(), |row| {
            &self.data[head_indices[row] * self.size..][..self.size]
        });
        blocks
    }

    /// Packs these heads as a right operand, so that each head gives one column of the result, as `K` does in `Q × Kᵀ`.
    #[inline(always)]
    pub fn pack_right<'r>(self, backend: Bf16Backend, head_indices: &[usize], scratch: &'r mut Scratch) -> &'r [Block] {
        let blocks = self.pack_left(head_indices, scratch);
        backend.transpose_blocks(blocks, head_indices.len());
        blocks
    }

    /// Packs these heads as a right operand whose inner dimension runs over the heads, as that of `V` does in `P × V`.
    #[inline(always)]
    pub fn pack_terms<'r>(self, head_indices: &[usize], scratch: &'r mut Scratch) -> &'r [Block] {
        let blocks = scratch.blocks(self.size, head_indices.len());
        pack_by_terms(blocks, head_indices.len(), &mut Prefetcher::default(), |term| {
            &self.data[head_indices[term] * self.size..][..self.size]
        });
        blocks
    }

    #[inline(always)]
    fn prefetch(self, head_indices: &[usize]) {
        for head_index in head_indices {
            for offset in (0..self.size).step_by(SIDE) {
                prefetch(self.data.as_ptr().wrapping_add(head_index * self.size + offset));
            }
        }
    }
}

impl Multiplier {
    /// Multiplies the first `rows` rows of `strip` by the `columns` of `right`, into `scores` (`[SIDE, SCORE_STRIDE]`).
    /// `columns` must start at a multiple of [`SIDE`].
    #[inline(always)]
    pub fn score(&self, strip: &[Block], rows: usize, right: &[Block], columns: Range<usize>, scores: &mut [f32]) {
        for column in columns.clone().step_by(SIDE) {
            let width = SIDE.min(columns.end - column);
            let sums =
                Accumulators { data: &mut scores[column..], stride: SCORE_STRIDE, rows, columns: width, resume: false };
            let right = &right[column / SIDE * strip.len()..][..strip.len()];
            self.multiply(strip, right, sums, &mut Prefetcher::default());
        }
    }

    /// Adds `weights × right` to `output_sums` (`[SIDE, width]`), using only the blocks in `terms`. `width` is a
    /// multiple of [`SIDE`].
    #[inline(always)]
    pub fn accumulate_weighted(
        &self,
        weights: &[Block],
        rows: usize,
        right: &[Block],
        terms: Range<usize>,
        output_sums: &mut [f32],
    ) {
        let width = output_sums.len() / SIDE;
        for (index, right) in right.chunks_exact(right.len() / (width / SIDE)).enumerate() {
            let sums = Accumulators {
                data: &mut output_sums[index * SIDE..],
                stride: width,
                rows,
                columns: SIDE,
                resume: true,
            };
            self.multiply(&weights[terms.clone()], &right[terms.clone()], sums, &mut Prefetcher::default());
        }
    }
}

/// Rounds `factor × sums` to bfloat16, and stores it as one head of `out`.
///
/// # Safety
/// That head must lie within `out`, and no other task may access it.
#[inline(always)]
pub unsafe fn store_head(
    backend: Bf16Backend,
    out: SharedPtr<bf16>,
    head_index: usize,
    size: usize,
    sums: &[f32],
    factor: f32,
) {
    for (offset, sums) in (0..size).step_by(SIDE).zip(sums.as_chunks::<SIDE>().0) {
        let mut scaled = [0.0; SIDE];
        for (scaled, sum) in scaled.iter_mut().zip(sums) {
            *scaled = sum * factor;
        }
        let rounded = backend.round(&scaled);
        let to = out.at(head_index * size + offset);
        // SAFETY: the caller guarantees this head.
        unsafe {
            match size - offset {
                SIDE.. => to.cast::<Line>().write_unaligned(rounded),
                rest => write_part(to, bytemuck::cast(rounded), rest),
            }
        }
    }
}

/// Converts the positions `visible` to columns of the span that starts at position `span_start`.
#[inline(always)]
pub fn visible_columns(visible: &Range<usize>, span_start: usize) -> Range<usize> {
    visible.start.saturating_sub(span_start)
        ..visible.end.saturating_sub(span_start).min(KEY_SPAN - span_start % KEY_SPAN)
}

/// Returns the columns of a span that any query of a strip attends to, with the start rounded down to a chunk.
#[inline(always)]
pub fn strip_columns(visible: &[Range<usize>], span_start: usize) -> Range<usize> {
    visible_columns(&(visible[0].start / SIDE * SIDE..visible[visible.len() - 1].end), span_start)
}

/// Splits all the queries into batches. If `causal` is set, a segment's keys include its own rows.
pub fn dense_batches(segments: &[Segment], heads: Heads, causal: bool) -> Batches<'_> {
    let tokens = segments.last().map_or(0, |last| last.rows.end);
    // Each thread should get about four tasks.
    let even_share = tokens * heads.query / (4 * rayon::current_num_threads());
    Batches::dense(segments, heads, causal, even_share.clamp(2 * SIDE, MAX_QUERIES_PER_TASK))
}

/// Runs `task` on each batch, in parallel.
pub fn for_each_batch(batches: &Batches, heads: Heads, task: impl Fn(QueryBatch) + Sync) {
    (0..batches.count(heads)).into_par_iter().for_each(|index| task(batches.get(heads, index)));
}

fn forward(backend: Bf16Backend, input: &Qkv, heads: Heads, batches: &Batches) -> Result<AttentionOutput> {
    let tokens = input.query.dim(0)?;
    let query = read(&input.query)?;
    let key = read(&input.key)?;
    let value = read(&input.value)?;
    let query = HeadBuffer { data: &query, size: heads.size };
    let key = HeadBuffer { data: &key, size: heads.size };
    let value = HeadBuffer { data: &value, size: heads.size };
    let mut output = batches.output(input.query.shape());
    let mut log_sum_exp = batches.output((tokens, heads.query));
    let output_ptr = output.shared();
    let log_sum_exp_ptr = log_sum_exp.shared();
    for_each_batch(batches, heads, |queries| {
        let task = ForwardTask {
            backend,
            query,
            key,
            value,
            heads,
            queries,
            output: output_ptr,
            log_sum_exp: log_sum_exp_ptr,
        };
        dispatch(here!(), task);
    });
    // SAFETY: the tasks have written every head that did not start as zeros.
    unsafe { Ok(AttentionOutput { output: output.finish()?, log_sum_exp: log_sum_exp.finish()? }) }
}

/// Computes the output of one batch of queries.
struct ForwardTask<'a> {
    backend: Bf16Backend,
    query: HeadBuffer<'a>,
    key: HeadBuffer<'a>,
    value: HeadBuffer<'a>,
    heads: Heads,
    queries: QueryBatch,
    output: SharedPtr<bf16>,
    log_sum_exp: SharedPtr,
}

impl WithSimd for ForwardTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { backend, query, key, value, heads, .. } = self;
        let QueryBatch { head_indices, visible, .. } = &self.queries;
        let multiplier = backend.start();
        let width = heads.size.next_multiple_of(SIDE);
        let scale = heads.scale * LOG2_E;
        let cap = heads.unscaled_soft_cap();
        let mut query_scratch = Scratch::take();
        let mut key_scratch = Scratch::take();
        let mut value_scratch = Scratch::take();
        let mut weight_scratch = Scratch::take();
        let mut scratch = Scratch::take();
        let queries = query.pack_left(head_indices, &mut query_scratch);
        let weights = weight_scratch.blocks(SIDE, KEY_SPAN);
        let scratch = scratch.floats(SIDE * SCORE_STRIDE + head_indices.len().next_multiple_of(SIDE) * width);
        let (scores, output_sums) = scratch.split_at_mut(SIDE * SCORE_STRIDE);
        output_sums[..head_indices.len() * width].fill(0.0);
        let mut softmaxes = vec![OnlineSoftmax { max: f32::NEG_INFINITY, sum: 0.0 }; head_indices.len()];

        for (span_start, span) in self.queries.key_blocks(KEY_SPAN) {
            key.prefetch(span);
            value.prefetch(span);
            let keys = key.pack_right(backend, span, &mut key_scratch);
            let values = value.pack_terms(span, &mut value_scratch);
            let strips = queries.chunks(width / SIDE).zip(output_sums.chunks_mut(SIDE * width));
            for ((strip, output_sums), (visible, softmaxes)) in
                strips.zip(visible.chunks(SIDE).zip(softmaxes.chunks_mut(SIDE)))
            {
                let rows = visible.len();
                let columns = strip_columns(visible, span_start);
                if columns.is_empty() {
                    continue;
                }
                multiplier.score(strip, rows, keys, columns.clone(), scores);
                let weights = &mut weights[..columns.end.div_ceil(SIDE)];
                // All the maxima are found first, so that no row stalls on the latency of its own maximum.
                for (row, (softmax, output_sums)) in
                    softmaxes.iter_mut().zip(output_sums.chunks_exact_mut(width)).enumerate()
                {
                    let scores = &mut scores[row * SCORE_STRIDE..][..KEY_SPAN];
                    let visible = visible_columns(&visible[row], span_start);
                    soft_cap(&mut scores[whole_chunks(&visible)], cap);
                    let chunks = mask_outside(scores, visible);
                    softmax.update_max(simd, &scores[chunks], scale, output_sums);
                }
                for (row, softmax) in softmaxes.iter_mut().enumerate() {
                    let scores = &mut scores[row * SCORE_STRIDE..][..KEY_SPAN];
                    let chunks = whole_chunks(&visible_columns(&visible[row], span_start));
                    softmax.exponentiate(simd, &mut scores[chunks.clone()], scale);
                    round_into(backend, weights, row, scores, &chunks);
                }
                multiplier.accumulate_weighted(weights, rows, values, 0..weights.len(), output_sums);
            }
        }

        for ((&head_index, OnlineSoftmax { max, sum }), output_sums) in
            head_indices.iter().zip(softmaxes).zip(output_sums.chunks_exact(width))
        {
            // SAFETY: the batches were checked to lie within the queries, and each head belongs to one task.
            unsafe {
                store_head(backend, self.output, head_index, heads.size, output_sums, sum.recip());
                self.log_sum_exp.at(head_index).write(max * LN_2 + sum.ln());
            }
        }
    }
}

/// The state of one query's online softmax, in base 2: its largest scaled score so far, and the sum of its weights
/// relative to that.
#[derive(Clone, Copy)]
struct OnlineSoftmax {
    max: f32,
    sum: f32,
}

impl OnlineSoftmax {
    /// Raises the maximum to cover `scores`, and rescales what was accumulated under the old maximum.
    #[inline(always)]
    fn update_max<S: Simd>(&mut self, simd: S, scores: &[f32], scale: f32, output_sums: &mut [f32]) {
        let mut max = simd.splat_f32s(f32::NEG_INFINITY);
        for &scores in vectors::<S>(scores) {
            max = simd.max_f32s(max, scores);
        }
        let max = simd.reduce_max_f32s(max) * scale;
        if self.sum > 0.0 && max > self.max {
            let rescale = exp2(simd, simd.splat_f32s(self.max - max));
            for output_sums in vectors_mut::<S>(output_sums) {
                *output_sums = simd.mul_f32s(*output_sums, rescale);
            }
            self.sum *= bytemuck::cast_slice::<_, f32>(&[rescale])[0];
        }
        self.max = self.max.max(max);
    }

    /// Turns `scores` into weights, and adds them to the sum.
    #[inline(always)]
    fn exponentiate<S: Simd>(&mut self, simd: S, scores: &mut [f32], scale: f32) {
        let scale = simd.splat_f32s(scale);
        let shift = simd.splat_f32s(-self.max);
        let mut sum = simd.splat_f32s(0.0);
        for scores in vectors_mut::<S>(scores) {
            *scores = exp2(simd, simd.mul_add_e_f32s(*scores, scale, shift));
            sum = simd.add_f32s(sum, *scores);
        }
        self.sum += simd.reduce_sum_f32s(sum);
    }
}
