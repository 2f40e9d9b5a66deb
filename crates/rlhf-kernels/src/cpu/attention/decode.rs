//! Paged attention for one decode step, in float32.
//!
//! A decode step has too few queries for each KV head to fill a vector. So the lanes hold keys while scoring, and the
//! head's dimensions while the values are summed. Sequences that share pages, as the responses to one prompt do, are
//! attended together, so those pages are read from memory once.
//!
//! Every sum has the same terms in the same order as in the [forward pass](super::forward), so the sampler gives the same
//! bits as the trainer.

use std::ops::Range;

use candle_core::Result;
use pulp::Simd;

use super::{KEY_BLOCK, QkvRows, exponentiate, soft_cap};
use crate::cpu::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use crate::cpu::element::{Element, Precision, convert, with_precision};
use crate::cpu::gemm::gemv::Gemv;
use crate::cpu::gemm::output::GemmOutput;
use crate::cpu::memory::{Scratch, SharedPtr, UninitTensor, read};
use crate::cpu::simd::{exp, prefetch};
use crate::cpu::tasks::{run_tasks, split_range};
use crate::cpu::tile::{Lanes, Matrix, TILE_ROWS};
use crate::{AttentionOutput, Heads, PageTables, Qkv, require};

const TASKS_PER_THREAD: usize = 3;
/// The most bytes of each key that one task reads. The blocks that it has prefetched must fit in the L2 cache.
const MAX_ROW_BYTES: usize = 1024;

/// The queries are float32, and the paged KV cache is float32 or bfloat16.
pub fn attend(input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
    with_precision!(input.key.dtype(), |T| attend_in::<T>(input, heads, pages))
}

fn attend_in<T: Precision>(input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
    let sequences = input.queries(heads)?;
    require!(sequences == pages.sequences());
    let query = read(&input.query)?;
    let key = read::<T>(&input.key)?;
    let value = read(&input.value)?;
    let inputs = QkvRows { query: &query, key: &key, value: &value, heads };
    let mut output = UninitTensor::new(input.query.shape());
    let mut log_sum_exp = UninitTensor::new((sequences, heads.query));
    let output_ptr = output.shared();
    let log_sum_exp_ptr = log_sum_exp.shared();

    // Sorting by page table puts sequences with a common prefix next to each other.
    let mut order: Vec<usize> = (0..sequences).collect();
    order.sort_unstable_by_key(|&sequence| pages.sequences[sequence]);
    let groups = sharing_groups(&order, heads, pages);
    // A task takes adjacent KV heads if there are enough tasks. Memory serves long runs of a row faster than short ones.
    let head_parts = (TASKS_PER_THREAD * rayon::current_num_threads())
        .div_ceil(groups.len())
        .max((heads.key_width() * size_of::<T>()).div_ceil(MAX_ROW_BYTES))
        .min(heads.key);

    let (lanes, max_vectors) = vector_shape();
    let head_vectors = heads.size.div_ceil(lanes);
    let vectors = max_vectors.min(1 << head_vectors.trailing_zeros());
    run_tasks(groups.len() * head_parts, |task| {
        let task = DecodeTask {
            inputs,
            pages,
            sequences: groups[task / head_parts],
            key_heads: split_range(task % head_parts, head_parts, heads.key, 1),
            output: output_ptr,
            log_sum_exp: log_sum_exp_ptr,
        };
        dispatch_tiled(here!(), vectors, task);
    });
    // SAFETY: each sequence is in one group, and the tasks cover every head of each group.
    unsafe { Ok(AttentionOutput { output: output.finish()?, log_sum_exp: log_sum_exp.finish()? }) }
}

/// Splits the sorted sequences into groups that share their first block of keys. A large group is split further, so
/// that each thread has several tasks.
fn sharing_groups<'a>(order: &'a [usize], heads: Heads, pages: &PageTables) -> Vec<&'a [usize]> {
    let max_group = (order.len() * heads.key).div_ceil(TASKS_PER_THREAD * rayon::current_num_threads());
    let first_block = |sequence: usize| pages.sequences[sequence].0.get(..KEY_BLOCK.div_ceil(pages.size));
    let mut groups = Vec::new();
    for sharing in order.chunk_by(|&a, &b| first_block(a).is_some() && first_block(a) == first_block(b)) {
        let parts = sharing.len().div_ceil(max_group);
        groups.extend((0..parts).map(|part| &sharing[split_range(part, parts, sharing.len(), 1)]));
    }
    groups
}

/// The keys that a sequence attends to within one block of [`KEY_BLOCK`] positions.
#[derive(PartialEq)]
struct KeyBlock<'a> {
    positions: Range<usize>,
    /// The pages that hold those positions.
    pages: &'a [u32],
}

/// One KV head of a sequence's [`KeyBlock`].
struct HeadBlock<'a> {
    sequence: usize,
    key_head: usize,
    keys: &'a KeyBlock<'a>,
}

/// The part of a [`KeyBlock`] that lies in one page.
struct PageSpan {
    /// The index of its first key within the block.
    offset: usize,
    /// Its rows in the KV cache.
    rows: Range<usize>,
    /// The first row of the page that is one block later, which is read next.
    upcoming_row: usize,
}

/// Computes the output of some sequences, for the query heads of some KV heads.
struct DecodeTask<'a, T> {
    inputs: QkvRows<'a, T>,
    pages: &'a PageTables<'a>,
    sequences: &'a [usize],
    key_heads: Range<usize>,
    output: SharedPtr,
    log_sum_exp: SharedPtr,
}

/// The state of the online softmax, for consecutive queries.
struct QueryStates<'a> {
    /// The scaled queries, `[queries, head size]`.
    queries: Matrix<'a>,
    /// The largest score so far.
    max: &'a mut [f32],
    /// The sum of `exp(score - max)`.
    sum: &'a mut [f32],
    /// The values' weighted sums, `[queries, head size padded to whole vectors]`.
    output_sums: &'a mut [f32],
}

impl QueryStates<'_> {
    #[inline(always)]
    fn part(&mut self, queries: Range<usize>) -> QueryStates<'_> {
        let width = self.output_sums.len() / self.max.len();
        QueryStates {
            queries: self.queries.rows(queries.start, queries.len()),
            output_sums: &mut self.output_sums[queries.start * width..queries.end * width],
            max: &mut self.max[queries.clone()],
            sum: &mut self.sum[queries],
        }
    }
}

impl<T: Element> Tiled for DecodeTask<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let heads = self.inputs.heads;
        let group_size = heads.queries_per_kv_head();
        let queries_per_head = self.sequences.len() * group_size;
        let count = self.key_heads.len() * queries_per_head;
        let width = heads.size.next_multiple_of(S::F32_LANES);
        // The index of a query's head in a `[sequences, query heads]` buffer.
        let head_index = |query: usize| {
            let key_head = self.key_heads.start + query / queries_per_head;
            let sequence = self.sequences[query % queries_per_head / group_size];
            sequence * heads.query + key_head * group_size + query % group_size
        };

        let mut scratch = Scratch::take();
        let mut conversion_scratch = Scratch::take();
        let buffer = scratch.floats(TILE_ROWS * KEY_BLOCK + count * (width + heads.size + 2));
        let (scores, buffer) = buffer.split_at_mut(TILE_ROWS * KEY_BLOCK);
        let (output_sums, buffer) = buffer.split_at_mut(count * width);
        let (queries, buffer) = buffer.split_at_mut(count * heads.size);
        let (max, sum) = buffer.split_at_mut(count);
        for (query, scaled) in queries.chunks_exact_mut(heads.size).enumerate() {
            for (scaled, value) in scaled.iter_mut().zip(&self.inputs.query[head_index(query) * heads.size..]) {
                *scaled = value * heads.scale;
            }
        }
        output_sums.fill(0.0);
        max.fill(f32::MIN);
        sum.fill(0.0);
        let queries = Matrix::row_major(queries, count, heads.size, heads.size);
        let mut states = QueryStates { queries, max, sum, output_sums };

        let longest = self.sequences.iter().map(|&sequence| self.pages.tokens(sequence)).max().unwrap_or(0);
        for block in 0..longest.div_ceil(KEY_BLOCK) {
            let mut first_query = 0;
            for sharing in self.sequences.chunk_by(|&a, &b| self.key_block(a, block) == self.key_block(b, block)) {
                let sharing_queries = sharing.len() * group_size;
                if let Some(keys) = self.key_block(sharing[0], block) {
                    let tiles = sharing_queries.div_ceil(TILE_ROWS);
                    for (index, key_head) in self.key_heads.clone().enumerate() {
                        let first = index * queries_per_head + first_query;
                        for queries in (0..tiles).map(|tile| split_range(tile, tiles, sharing_queries, 1)) {
                            let part = states.part(first + queries.start..first + queries.end);
                            let block = HeadBlock { sequence: sharing[0], key_head, keys: &keys };
                            self.attend_block::<S, V>(simd, block, part, scores, &mut conversion_scratch);
                        }
                    }
                }
                first_query += sharing_queries;
            }
        }

        for (query, output_sums) in states.output_sums.chunks_exact(width).enumerate() {
            let head_index = head_index(query);
            let sum = states.sum[query];
            // SAFETY: `attend_in` checked that the outputs have a row for each sequence, and each head belongs to one
            // task.
            unsafe {
                let output = self.output.at(head_index * heads.size);
                for (index, output_sum) in output_sums[..heads.size].iter().enumerate() {
                    output.add(index).write(output_sum / sum);
                }
                self.log_sum_exp.at(head_index).write(states.max[query] + sum.ln());
            }
        }
    }
}

impl<'a, T: Element> DecodeTask<'a, T> {
    /// Returns `None` if the block is past the sequence's end, or before its sliding window.
    #[inline(always)]
    fn key_block(&self, sequence: usize, block: usize) -> Option<KeyBlock<'a>> {
        let (pages, tokens) = self.pages.sequences[sequence];
        let start = self.inputs.heads.window_start(tokens).max(block * KEY_BLOCK);
        let end = tokens.min((block + 1) * KEY_BLOCK);
        let size = self.pages.size;
        (start < end).then(|| KeyBlock { positions: start..end, pages: &pages[start / size..end.div_ceil(size)] })
    }

    /// Splits one of a sequence's blocks at the ends of its pages.
    #[inline(always)]
    fn spans(&self, sequence: usize, block: &KeyBlock) -> impl Iterator<Item = PageSpan> {
        let size = self.pages.size;
        let (pages, _) = self.pages.sequences[sequence];
        let Range { start, end } = block.positions;
        (start / size..end.div_ceil(size)).map(move |index| {
            let positions = start.max(index * size)..end.min((index + 1) * size);
            let first_row = pages[index] as usize * size + positions.start - index * size;
            let upcoming_page = pages.get(index + block.pages.len()).unwrap_or(&pages[index]);
            PageSpan {
                offset: positions.start - start,
                rows: first_row..first_row + positions.len(),
                upcoming_row: *upcoming_page as usize * size,
            }
        })
    }

    /// Adds one block of a sequence's keys to the states of at most [`TILE_ROWS`] queries.
    ///
    /// The KV cache is far larger than the CPU's caches, and its pages are scattered. So reading the keys prefetches
    /// the values, and reading the values prefetches the next block's keys.
    #[inline(always)]
    fn attend_block<S: Simd, const V: usize>(
        &self,
        simd: S,
        HeadBlock { sequence, key_head, keys: block }: HeadBlock,
        mut states: QueryStates,
        scores: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let QkvRows { key, value, heads, .. } = self.inputs;
        let kv_rows = |data, rows: &Range<usize>| head_rows(data, heads, key_head, rows);
        let count = states.queries.rows;
        assert!(scores.len() >= count * KEY_BLOCK && block.positions.len() <= KEY_BLOCK);
        for PageSpan { offset, rows, .. } in self.spans(sequence, block) {
            let start = SharedPtr(scores[offset..].as_mut_ptr());
            let product = Gemv {
                c: GemmOutput { start, width: KEY_BLOCK, scale: 1.0, add: false },
                a: states.queries,
                b: kv_rows(key, &rows).transposed(),
                columns: 0..rows.len(),
                depth: heads.size,
                lookahead: value.as_ptr().addr().wrapping_sub(key.as_ptr().addr()).cast_signed(),
            };
            // SAFETY: the assertion above covers a row of scores for each query, and the span lies within the block.
            unsafe { product.run() };
        }

        soft_cap(&mut scores[..count * KEY_BLOCK], heads.soft_cap);
        states.update_softmax(simd, scores, block.positions.len());

        for PageSpan { offset, rows, upcoming_row } in self.spans(sequence, block) {
            let sum = WeightedValues {
                weights: &scores[offset..],
                values: whole_vectors(kv_rows(value, &rows), S::F32_LANES, scratch),
                upcoming: key.as_ptr().wrapping_add(upcoming_row * heads.key_width() + key_head * heads.size),
                upcoming_stride: heads.key_width(),
            };
            match count {
                1 => sum.add_to::<S, V, 1>(simd, states.output_sums),
                2 => sum.add_to::<S, V, 2>(simd, states.output_sums),
                3 => sum.add_to::<S, V, 3>(simd, states.output_sums),
                4 => sum.add_to::<S, V, 4>(simd, states.output_sums),
                5 => sum.add_to::<S, V, 5>(simd, states.output_sums),
                _ => sum.add_to::<S, V, TILE_ROWS>(simd, states.output_sums),
            }
        }
    }
}

impl QueryStates<'_> {
    /// Turns the first `keys` scores of each query into weights relative to its new maximum, and rescales what was
    /// summed under the old one. `scores` is `[TILE_ROWS, KEY_BLOCK]`.
    #[inline(always)]
    fn update_softmax<S: Simd>(&mut self, simd: S, scores: &mut [f32], keys: usize) {
        let count = self.max.len();
        let scores = &mut scores.as_chunks_mut::<KEY_BLOCK>().0[..TILE_ROWS];
        let mut sums = [0.0; TILE_ROWS];
        for (query, output_sums) in self.output_sums.chunks_exact_mut(self.output_sums.len() / count).enumerate() {
            let scores = &mut scores[query];
            scores[keys..].fill(f32::NEG_INFINITY);
            let mut largest = simd.splat_f32s(self.max[query]);
            for &scores in S::as_simd_f32s(scores).0 {
                largest = simd.max_f32s(largest, scores);
            }
            let max = simd.reduce_max_f32s(largest);
            for score in scores.iter_mut() {
                *score -= max;
            }
            exponentiate(scores);
            let rescale = exp(self.max[query] - max);
            for output_sum in output_sums {
                *output_sum *= rescale;
            }
            self.max[query] = max;
            sums[query] = self.sum[query] * rescale;
        }
        // Each sum must take its terms in order, so the queries take turns to hide the additions' latency.
        for key in 0..keys {
            for (sum, weights) in sums.iter_mut().zip(&*scores).take(count) {
                *sum += weights[key];
            }
        }
        self.sum.copy_from_slice(&sums[..count]);
    }
}

/// Returns one head's columns in some rows of the KV cache.
#[inline(always)]
fn head_rows<'a, T>(cache: &'a [T], heads: Heads, key_head: usize, rows: &Range<usize>) -> Matrix<'a, T> {
    let start = rows.start * heads.key_width() + key_head * heads.size;
    Matrix::row_major(&cache[start..], rows.len(), heads.size, heads.key_width())
}

/// Returns `rows` in float32, with a whole number of vectors in each row. It copies them to `scratch` only if it must.
#[inline(always)]
fn whole_vectors<'a, T: Element>(rows: Matrix<'a, T>, lanes: usize, scratch: &'a mut Scratch) -> Matrix<'a> {
    if rows.columns.is_multiple_of(lanes) {
        return rows.widened(scratch);
    }
    let width = rows.columns.next_multiple_of(lanes);
    let floats = scratch.floats(rows.rows * width);
    floats.fill(0.0);
    for (row, floats) in floats.chunks_exact_mut(width).enumerate() {
        convert(&rows.data[row * rows.row_stride..][..rows.columns], floats);
    }
    Matrix::row_major(floats, rows.rows, width, width)
}

/// The product of softmax weights and one page's values.
struct WeightedValues<'a, T> {
    /// `[queries, keys]`, in rows that are [`KEY_BLOCK`] apart.
    weights: &'a [f32],
    /// `[keys, head size]`, where the size is a multiple of the tile's width.
    values: Matrix<'a>,
    /// The keys to prefetch, in rows that are `upcoming_stride` elements apart.
    upcoming: *const T,
    upcoming_stride: usize,
}

impl<T> WeightedValues<'_, T> {
    /// Adds the product to `output_sums`, which is `[R, head size]`.
    #[inline(always)]
    fn add_to<S: Simd, const V: usize, const R: usize>(&self, simd: S, output_sums: &mut [f32]) {
        let Self { weights, values, upcoming, upcoming_stride } = *self;
        let width = V * S::F32_LANES;
        let mut weight_rows = [weights; R];
        for (query, row) in weight_rows.iter_mut().enumerate() {
            *row = &weights[query * KEY_BLOCK..][..values.rows];
        }
        for column in (0..values.columns).step_by(width) {
            let mut sums = [[simd.splat_f32s(0.0); V]; R];
            for (query, sums) in sums.iter_mut().enumerate() {
                *sums = load_vectors::<S, V>(simd, &output_sums[query * values.columns + column..]);
            }
            for key in 0..values.rows {
                for line in (0..width).step_by(64 / size_of::<T>()) {
                    prefetch(upcoming.wrapping_add(key * upcoming_stride + column + line));
                }
                let value = load_vectors::<S, V>(simd, &values.data[key * values.row_stride + column..]);
                for (sums, weights) in sums.iter_mut().zip(weight_rows) {
                    let weight = simd.splat_f32s(weights[key]);
                    for (sum, value) in sums.iter_mut().zip(value) {
                        *sum = simd.mul_add_e_f32s(value, weight, *sum);
                    }
                }
            }
            for (query, sums) in sums.iter().enumerate() {
                output_sums[query * values.columns + column..][..width].copy_from_slice(bytemuck::cast_slice(sums));
            }
        }
    }
}

/// Loads `V` vectors from the start of `floats`, which need not be aligned.
#[inline(always)]
fn load_vectors<S: Simd, const V: usize>(simd: S, floats: &[f32]) -> Lanes<S, V> {
    let mut vectors = [simd.splat_f32s(0.0); V];
    bytemuck::cast_slice_mut(&mut vectors).copy_from_slice(&floats[..V * S::F32_LANES]);
    vectors
}
