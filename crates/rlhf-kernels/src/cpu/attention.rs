//! Attention, a tile of queries at a time with a running softmax, so no whole score matrix ever exists.
//!
//! Queries lie across the vector lanes, and keys are read where they lie. So the softmax needs no sums across lanes,
//! and a shared prefix or a page of the cache is only another range of rows. The softmax advances by position,
//! wherever the rows lie, so a token's result has the same bits in any pack and in the sampler.

use std::ops::Range;

use candle_core::Result;
use pulp::Simd;
use rayon::prelude::*;

use super::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use super::element::{Element, Precision, with_precision};
use super::memory::{Output, Scratch, Shared, read};
use super::simd::{exp, prefetch};
use super::tile::{Lanes, Matrix, as_floats_mut, as_panel_mut, product};
use crate::require;
use crate::{Attended, Heads, Pages, Qkv, Segment};

/// Rows that are scored at a time.
pub const BLOCK: usize = 96;

pub fn packed(input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<Attended> {
    require!(input.key.dim(0)? == input.query.dim(0)?);
    forward::<f32>(input, heads, segments, true)
}

/// The queries are float32, and the cache is in either precision.
pub fn paged(input: &Qkv, heads: Heads, pages: &Pages) -> Result<Attended> {
    with_precision!(input.key.dtype(), |T| forward::<T>(input, heads, &segments_of(pages), false))
}

/// A segment of one query for each sequence, whose context is its slots in the cache.
pub fn segments_of(pages: &Pages) -> Vec<Segment> {
    let segment = |row: usize| Segment { rows: row..row + 1, context: pages.slots(row).collect() };
    (0..pages.sequences()).map(segment).collect()
}

/// The queries, keys and values as slices.
#[derive(Clone, Copy)]
pub struct QkvRows<'a, T = f32> {
    pub query: &'a [f32],
    pub key: &'a [T],
    pub value: &'a [T],
    pub heads: Heads,
}

/// One head's columns in some rows of a `[_, width]` buffer.
#[inline(always)]
pub fn head_rows<'a, T>(data: &'a [T], width: usize, head: usize, size: usize, rows: &Range<usize>) -> Matrix<'a, T> {
    Matrix::row_major(&data[rows.start * width + head * size..], rows.len(), size, width)
}

pub fn blocks(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size))
}

/// As many queries as there are lanes, all of one segment and one key head.
#[derive(Clone)]
pub struct QueryTile<'a> {
    segment: &'a Segment,
    pub key_head: usize,
    group: usize,
    heads: Heads,
    /// Of the segment's first token.
    position: usize,
    /// Each is `token × group + head within the group`.
    members: Range<usize>,
}

impl<'a> QueryTile<'a> {
    pub fn all(segments: &'a [Segment], heads: Heads, lanes: usize) -> Vec<Self> {
        let group = heads.group();
        let mut tiles = Vec::new();
        for segment in segments {
            let position = segment.position();
            for key_head in 0..heads.key {
                let members = blocks(segment.rows.start * group..segment.rows.end * group, lanes);
                tiles.extend(members.map(|members| Self { segment, key_head, group, heads, position, members }));
            }
        }
        tiles
    }

    /// Each lane's index into a `[tokens, query heads]` buffer.
    pub fn places(&self) -> impl Iterator<Item = usize> + Clone {
        let first_head = self.key_head * self.group;
        self.members
            .clone()
            .map(move |member| member / self.group * self.heads.query + first_head + member % self.group)
    }

    /// The keys that any lane sees, as ranges of rows within a block of [`BLOCK`] positions, each with its position.
    /// With `causal`, the segment's own rows are among them.
    pub fn keys(&self, causal: bool) -> Vec<(usize, Range<usize>)> {
        let start = self.segment.rows.start;
        let own = causal.then(|| start..self.members.end.div_ceil(self.group));
        let first =
            self.heads.first_seen(self.position + self.members.start / self.group - start + usize::from(causal));
        let mut pieces = Vec::new();
        let mut position = 0;
        for mut rows in self.segment.context.iter().cloned().chain(own) {
            let skipped = first.saturating_sub(position).min(rows.len());
            (rows.start, position) = (rows.start + skipped, position + skipped);
            while !rows.is_empty() {
                let count = rows.len().min(BLOCK - position % BLOCK);
                pieces.push((position, rows.start..rows.start + count));
                (rows.start, position) = (rows.start + count, position + count);
            }
        }
        pieces
    }

    /// Hides each key of a piece from the lanes whose token comes before it, or a whole window after it.
    #[inline(always)]
    pub fn mask(&self, (position, keys): &(usize, Range<usize>), scores: &mut [f32], lanes: usize) {
        for key in keys.start.max(self.members.start / self.group + 1)..keys.end {
            scores[(key - keys.start) * lanes..][..key * self.group - self.members.start].fill(f32::NEG_INFINITY);
        }
        let Some(window) = self.heads.window else { return };
        for (position, scores) in (*position..).zip(scores.chunks_exact_mut(lanes)) {
            let token = self.segment.rows.start + position + window - self.position;
            scores[lanes.min(token * self.group - self.members.start)..].fill(f32::NEG_INFINITY);
        }
    }
}

/// Fills a `[size, lanes]` panel with `scale` times one head of `data` in each lane; `places` count in heads.
#[inline(always)]
pub fn load_lanes(panel: &mut [f32], lanes: usize, data: &[f32], places: impl Iterator<Item = usize>, scale: f32) {
    let size = panel.len() / lanes;
    panel.fill(0.0);
    for (lane, place) in places.enumerate() {
        for (row, value) in panel.chunks_exact_mut(lanes).zip(&data[place * size..][..size]) {
            row[lane] = value * scale;
        }
    }
}

/// The reverse of [`load_lanes`].
///
/// # Safety
/// The heads at `places` lie within `data`, and no other task touches them.
#[inline(always)]
pub unsafe fn store_lanes(panel: &[f32], lanes: usize, data: Shared, places: impl Iterator<Item = usize>, scale: f32) {
    let size = panel.len() / lanes;
    for (lane, place) in places.enumerate() {
        for (index, row) in panel.chunks_exact(lanes).enumerate() {
            // SAFETY: the caller's promise.
            unsafe { data.at(place * size + index).write(row[lane] * scale) };
        }
    }
}

fn forward<T: Precision>(input: &Qkv, heads: Heads, segments: &[Segment], causal: bool) -> Result<Attended> {
    let tokens = input.tokens(heads, segments)?;
    let query = read(&input.query)?;
    let key = read::<T>(&input.key)?;
    let value = read(&input.value)?;
    let inputs = QkvRows { query: &query, key: &key, value: &value, heads };
    let mut output = Output::new(input.query.shape());
    let mut log_sum_exp = Output::new((tokens, heads.query));
    let targets = (output.shared(), log_sum_exp.shared());

    let (lanes, _) = vector_shape();
    let vectors = if !causal && heads.group() <= lanes { 1 } else { 2 };
    QueryTile::all(segments, heads, lanes * vectors).into_par_iter().for_each(|tile| {
        dispatch_tiled(here!(), vectors, Forward { inputs, tile, causal, output: targets.0, log_sum_exp: targets.1 });
    });
    // SAFETY: the segments cover the tokens, and the tiles cover every head of each segment.
    unsafe { Ok(Attended { output: output.finish()?, log_sum_exp: log_sum_exp.finish()? }) }
}

struct Forward<'a, T> {
    inputs: QkvRows<'a, T>,
    tile: QueryTile<'a>,
    causal: bool,
    output: Shared,
    log_sum_exp: Shared,
}

impl<T: Element> Tiled for Forward<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { inputs: QkvRows { query, key, value, heads }, tile, causal, .. } = self;
        let lanes = V * S::F32_LANES;
        let size = heads.size;
        let of_head = |data, rows: &Range<usize>| head_rows(data, heads.key_width(), tile.key_head, size, rows);
        let mut scratch = Scratch::take();
        let mut room = Scratch::take();
        let (queries, rest) = as_panel_mut::<S, V>(scratch.floats((2 * size + BLOCK) * lanes)).split_at_mut(size);
        let (mixed, scores) = rest.split_at_mut(size);
        load_lanes(as_floats_mut::<S, V>(queries), lanes, query, tile.places(), heads.scale);
        as_floats_mut::<S, V>(mixed).fill(0.0);

        // Finite, since a window may hide a whole block from some lanes.
        let mut softmax = Softmax { max: [simd.splat_f32s(f32::MIN); V], sum: [simd.splat_f32s(0.0); V] };
        let pieces = tile.keys(causal);
        let mut upcoming = pieces.iter().skip(1);
        for block in pieces.chunk_by(|_, (position, _)| position % BLOCK > 0) {
            let first = block[0].0;
            let mut filled = 0;
            for piece @ (position, keys) in block {
                let offset = position - first;
                filled = offset + keys.len();
                if !causal {
                    // The cache is far larger than the processor's, and its pages are scattered.
                    fetch(of_head(value, keys));
                    upcoming.next().into_iter().for_each(|(_, next)| fetch(of_head(key, next)));
                }
                product::<S, V, false>(
                    simd,
                    of_head(key, keys).widened(&mut room),
                    queries,
                    &mut scores[offset..filled],
                );
                if causal {
                    tile.mask(piece, as_floats_mut::<S, V>(&mut scores[offset..filled]), lanes);
                }
            }
            softmax.take_in(simd, &mut scores[..filled], mixed);
            for (position, keys) in block {
                let values = of_head(value, keys).widened(&mut room);
                product::<S, V, true>(simd, values.transposed(), &scores[position - first..][..keys.len()], mixed);
            }
        }

        for row in mixed.iter_mut() {
            for (mixed, &sum) in row.iter_mut().zip(&softmax.sum) {
                *mixed = simd.div_f32s(*mixed, sum);
            }
        }
        let (max, sum): (&[f32], &[f32]) = (bytemuck::cast_slice(&softmax.max), bytemuck::cast_slice(&softmax.sum));
        // SAFETY: `check` put every place within the outputs, and each belongs to one tile.
        unsafe {
            store_lanes(as_floats_mut::<S, V>(mixed), lanes, self.output, tile.places(), 1.0);
            for (lane, place) in tile.places().enumerate() {
                self.log_sum_exp.at(place).write(max[lane] + sum[lane].ln());
            }
        }
    }
}

#[inline(always)]
fn fetch<T>(matrix: Matrix<T>) {
    for row in 0..matrix.rows {
        for column in (0..matrix.columns).step_by(64 / size_of::<T>()) {
            prefetch(matrix.data.as_ptr().wrapping_add(row * matrix.row_stride + column));
        }
    }
}

/// For each lane, the largest score so far, and the sum of the exponentials relative to it.
struct Softmax<S: Simd, const V: usize> {
    max: Lanes<S, V>,
    sum: Lanes<S, V>,
}

impl<S: Simd, const V: usize> Softmax<S, V> {
    /// Turns `scores` into weights relative to the new maximum, and rescales what was `mixed` under the old one.
    #[inline(always)]
    fn take_in(&mut self, simd: S, scores: &mut [Lanes<S, V>], mixed: &mut [Lanes<S, V>]) {
        let mut shrink = self.max;
        for (vector, shrink) in shrink.iter_mut().enumerate() {
            for row in scores.iter() {
                self.max[vector] = simd.max_f32s(self.max[vector], row[vector]);
            }
            for row in scores.iter_mut() {
                row[vector] = simd.sub_f32s(row[vector], self.max[vector]);
            }
            *shrink = simd.sub_f32s(*shrink, self.max[vector]);
        }
        exponentiate(bytemuck::cast_slice_mut(&mut shrink));
        exponentiate(as_floats_mut::<S, V>(scores));
        for (vector, &shrink) in shrink.iter().enumerate() {
            self.sum[vector] = simd.mul_f32s(self.sum[vector], shrink);
            for row in scores.iter() {
                self.sum[vector] = simd.add_f32s(self.sum[vector], row[vector]);
            }
            for row in mixed.iter_mut() {
                row[vector] = simd.mul_f32s(row[vector], shrink);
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
