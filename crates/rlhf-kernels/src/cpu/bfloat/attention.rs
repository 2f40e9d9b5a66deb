//! Attention in bfloat16: a strip of queries against a span of keys at a time, with a running softmax.
//!
//! Each query is a row of the products, and its softmax advances by position, wherever the keys lie. Keys that it
//! does not see add exact zeros. So a token's result has the same bits in any pack and in the sampler.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use candle_core::Result;
use half::bf16;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::block::{Block, HALF, Line, SIDE, Sums, by_rows, by_terms, write_part};
use super::unit::{Multiplier, Unit};
use super::upcoming::Upcoming;
use super::weights::{exp2, hide_outside, round_into, vectors, vectors_mut, whole_chunks};
use crate::cpu::attention::{blocks, segments_of};
use crate::cpu::dispatch::{dispatch, here};
use crate::cpu::memory::{Output, Scratch, Shared, read};
use crate::cpu::simd::prefetch;
use crate::{Attended, Heads, Pages, Qkv, Segment, require};

/// Keys that are laid out and scored at a time.
pub const SPAN: usize = 256;
/// Between rows of scores. A power of two would put them all in a few sets of the cache.
pub const STRIDE: usize = SPAN + HALF;
/// The most queries in a task, which share the cost of laying out the keys.
const QUERIES: usize = 32 * SIDE;

pub fn packed(unit: Unit, input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<Attended> {
    require!(input.key.dim(0)? == input.query.dim(0)?);
    forward(unit, input, heads, segments, true)
}

pub fn paged(unit: Unit, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Attended> {
    forward(unit, input, heads, &segments_of(pages), false)
}

/// A `[tokens, heads × size]` buffer, whose *places* count heads.
#[derive(Clone, Copy)]
pub struct ByHead<'a> {
    pub data: &'a [bf16],
    pub size: usize,
}

impl ByHead<'_> {
    /// As a left operand whose terms are a head's elements.
    #[inline(always)]
    pub fn left<'r>(self, places: &[usize], room: &'r mut Scratch) -> &'r mut [Block] {
        let blocks = room.blocks(places.len(), self.size);
        by_rows(blocks, places.len(), &mut Upcoming::default(), |row| {
            &self.data[places[row] * self.size..][..self.size]
        });
        blocks
    }

    /// The same, as a right operand.
    #[inline(always)]
    pub fn right<'r>(self, unit: Unit, places: &[usize], room: &'r mut Scratch) -> &'r [Block] {
        let blocks = self.left(places, room);
        unit.flip(blocks, places.len());
        blocks
    }

    /// As a right operand whose terms are the places.
    #[inline(always)]
    pub fn terms<'r>(self, places: &[usize], room: &'r mut Scratch) -> &'r [Block] {
        let blocks = room.blocks(self.size, places.len());
        by_terms(blocks, places.len(), &mut Upcoming::default(), |term| {
            &self.data[places[term] * self.size..][..self.size]
        });
        blocks
    }

    #[inline(always)]
    fn fetch(self, places: &[usize]) {
        for place in places {
            for at in (0..self.size).step_by(SIDE) {
                prefetch(self.data.as_ptr().wrapping_add(place * self.size + at));
            }
        }
    }
}

impl Multiplier {
    /// `scores [SIDE, STRIDE]` of so many `rows` in one strip against `columns` of `right`, which start a strip.
    #[inline(always)]
    pub fn score(&self, strip: &[Block], rows: usize, right: &[Block], columns: Range<usize>, scores: &mut [f32]) {
        for column in columns.clone().step_by(SIDE) {
            let wanted = [rows, SIDE.min(columns.end - column)];
            let sums = Sums { data: &mut scores[column..], stride: STRIDE, wanted, resume: false };
            let right = &right[column / SIDE * strip.len()..][..strip.len()];
            self.multiply(strip, right, sums, &mut Upcoming::default());
        }
    }

    /// `mixed [SIDE, width] += weights × right`, over these blocks of terms. The width is whole strips.
    #[inline(always)]
    pub fn mix(&self, weights: &[Block], rows: usize, right: &[Block], terms: Range<usize>, mixed: &mut [f32]) {
        let width = mixed.len() / SIDE;
        for (index, right) in right.chunks_exact(right.len() / (width / SIDE)).enumerate() {
            let sums = Sums { data: &mut mixed[index * SIDE..], stride: width, wanted: [rows, SIDE], resume: true };
            self.multiply(&weights[terms.clone()], &right[terms.clone()], sums, &mut Upcoming::default());
        }
    }
}

/// Writes `factor × sums` as the head at `place`.
///
/// # Safety
/// That head lies within `out`, and no other task touches it.
#[inline(always)]
pub unsafe fn store_head(unit: Unit, out: Shared<bf16>, place: usize, size: usize, sums: &[f32], factor: f32) {
    for (at, sums) in (0..size).step_by(SIDE).zip(sums.as_chunks::<SIDE>().0) {
        let mut scaled = [0.0; SIDE];
        for (scaled, sum) in scaled.iter_mut().zip(sums) {
            *scaled = sum * factor;
        }
        let rounded = unit.round(&scaled);
        let to = out.at(place * size + at);
        // SAFETY: the caller's promise.
        unsafe {
            match size - at {
                SIDE.. => to.cast::<Line>().write_unaligned(rounded),
                rest => write_part(to, bytemuck::cast(rounded), rest),
            }
        }
    }
}

/// A task's queries, all of one segment and one key head, and the keys that they see.
pub struct Queries {
    pub places: Vec<usize>,
    /// By position, from `first` on, which is a multiple of [`SIDE`].
    key_places: Vec<usize>,
    first: usize,
    /// For each query, the positions that it sees. Neither end ever falls.
    pub seen: Vec<Range<usize>>,
}

/// Of the positions `seen`, the columns in a span that starts at `before`.
#[inline(always)]
pub fn columns_of(seen: &Range<usize>, before: usize) -> Range<usize> {
    seen.start.saturating_sub(before)..seen.end.saturating_sub(before).min(SPAN - before % SPAN)
}

/// Those that any of a strip's queries sees, from the start of a chunk.
#[inline(always)]
pub fn columns_of_any(seen: &[Range<usize>], before: usize) -> Range<usize> {
    columns_of(&(seen[0].start / SIDE * SIDE..seen[seen.len() - 1].end), before)
}

impl Queries {
    /// Runs of keys that end at multiples of [`SPAN`], each with its position.
    pub fn spans(&self) -> impl Iterator<Item = (usize, &[usize])> {
        let (head, rest) = self.key_places.split_at(self.key_places.len().min(SPAN - self.first % SPAN));
        [(self.first, head)].into_iter().chain((self.first + head.len()..).step_by(SPAN).zip(rest.chunks(SPAN)))
    }

    /// Runs `task` for all of them. With `causal`, a segment's own rows are among its keys.
    pub fn for_each(segments: &[Segment], heads: Heads, causal: bool, task: impl Fn(Self) + Sync) {
        let group = heads.group();
        let mut all = Vec::new();
        let share = segments.last().map_or(0, |last| last.rows.end) * heads.query / (4 * rayon::current_num_threads());
        for segment in segments {
            // Each is `token × group + head within the group`.
            let members = segment.rows.start * group..segment.rows.end * group;
            for members in blocks(members, share.next_multiple_of(SIDE).clamp(2 * SIDE, QUERIES)) {
                all.extend((0..heads.key).map(|key_head| (segment, key_head, members.clone())));
            }
        }
        all.into_par_iter().for_each(|(segment, key_head, members)| {
            let own = if causal { segment.rows.start..members.end.div_ceil(group) } else { 0..0 };
            let context = segment.position();
            let seen = |token: usize| {
                let keys = context + if causal { token + 1 - segment.rows.start } else { 0 };
                heads.first_seen(keys)..keys
            };
            let first = seen(members.start / group).start / SIDE * SIDE;
            let mut key_places = Vec::with_capacity(context + own.len() - first);
            let mut position = 0;
            for rows in segment.context.iter().cloned().chain([own]) {
                let skipped = first.saturating_sub(position);
                position += rows.len();
                key_places.extend((rows.start + skipped..rows.end).map(|row| row * heads.key + key_head));
            }
            let (seen, places) =
                tokens_and_places(members, heads, key_head).map(|(token, at)| (seen(token), at)).unzip();
            task(Self { places, key_places, first, seen });
        });
    }
}

/// Of `members` of one key head, each `token × group + head within the group`.
pub fn tokens_and_places(members: Range<usize>, heads: Heads, key_head: usize) -> impl Iterator<Item = (usize, usize)> {
    let group = heads.group();
    let mut token = members.start / group;
    let mut head = members.start % group;
    members.map(move |_| {
        let found = (token, token * heads.query + key_head * group + head);
        (token, head) = if head + 1 == group { (token + 1, 0) } else { (token, head + 1) };
        found
    })
}

fn forward(unit: Unit, input: &Qkv, heads: Heads, segments: &[Segment], causal: bool) -> Result<Attended> {
    let tokens = input.tokens(heads, segments)?;
    let query = read(&input.query)?;
    let key = read(&input.key)?;
    let value = read(&input.value)?;
    let inputs = [&query[..], &key, &value].map(|data| ByHead { data, size: heads.size });
    let mut output = Output::new(input.query.shape());
    let mut log_sum_exp = Output::new((tokens, heads.query));
    let targets = (output.shared(), log_sum_exp.shared());
    Queries::for_each(segments, heads, causal, |queries| {
        dispatch(here!(), Forward { unit, inputs, heads, queries, output: targets.0, log_sum_exp: targets.1 });
    });
    // SAFETY: the segments cover the tokens, and the tasks cover every head of each segment.
    unsafe { Ok(Attended { output: output.finish()?, log_sum_exp: log_sum_exp.finish()? }) }
}

struct Forward<'a> {
    unit: Unit,
    inputs: [ByHead<'a>; 3],
    heads: Heads,
    queries: Queries,
    output: Shared<bf16>,
    log_sum_exp: Shared,
}

impl WithSimd for Forward<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { unit, inputs: [query, key, value], heads, queries: Queries { ref places, ref seen, .. }, .. } = self;
        let multiplier = unit.start();
        let width = heads.size.next_multiple_of(SIDE);
        let scale = heads.scale * LOG2_E;
        let [mut query_room, mut key_room, mut value_room, mut weight_room, mut room] =
            [(); 5].map(|()| Scratch::take());
        let queries = query.left(places, &mut query_room);
        let weights = weight_room.blocks(SIDE, SPAN);
        let room = room.floats(SIDE * STRIDE + places.len().next_multiple_of(SIDE) * width);
        let (scores, mixed) = room.split_at_mut(SIDE * STRIDE);
        mixed[..places.len() * width].fill(0.0);
        let mut softmaxes = vec![Softmax { max: f32::NEG_INFINITY, sum: 0.0 }; places.len()];

        for (before, span) in self.queries.spans() {
            key.fetch(span);
            value.fetch(span);
            let keys = key.right(unit, span, &mut key_room);
            let values = value.terms(span, &mut value_room);
            let strips = queries.chunks(width / SIDE).zip(mixed.chunks_mut(SIDE * width));
            for ((strip, mixed), (seen, softmaxes)) in strips.zip(seen.chunks(SIDE).zip(softmaxes.chunks_mut(SIDE))) {
                let rows = seen.len();
                let columns = columns_of_any(seen, before);
                if columns.is_empty() {
                    continue;
                }
                multiplier.score(strip, rows, keys, columns.clone(), scores);
                let weights = &mut weights[..columns.end.div_ceil(SIDE)];
                // In two rounds, so that no row waits for its own largest score.
                for (row, (softmax, mixed)) in softmaxes.iter_mut().zip(mixed.chunks_exact_mut(width)).enumerate() {
                    let scores = &mut scores[row * STRIDE..][..SPAN];
                    let present = hide_outside(scores, columns_of(&seen[row], before));
                    softmax.raise(simd, &scores[present], scale, mixed);
                }
                for (row, softmax) in softmaxes.iter_mut().enumerate() {
                    let scores = &mut scores[row * STRIDE..][..SPAN];
                    let present = whole_chunks(&columns_of(&seen[row], before));
                    softmax.weigh(simd, &mut scores[present.clone()], scale);
                    round_into(unit, weights, row, scores, &present);
                }
                multiplier.mix(weights, rows, values, 0..weights.len(), mixed);
            }
        }

        for ((&place, Softmax { max, sum }), mixed) in places.iter().zip(softmaxes).zip(mixed.chunks_exact(width)) {
            // SAFETY: `Qkv::tokens` put every place within the outputs, and each belongs to one task.
            unsafe {
                store_head(unit, self.output, place, heads.size, mixed, sum.recip());
                self.log_sum_exp.at(place).write(max * LN_2 + sum.ln());
            }
        }
    }
}

/// Of one query, in powers of 2: its largest scaled score so far, and the sum of its weights relative to that.
#[derive(Clone, Copy)]
struct Softmax {
    max: f32,
    sum: f32,
}

impl Softmax {
    /// Takes in the largest of `scores`, and rescales what was `mixed` under a smaller one.
    #[inline(always)]
    fn raise<S: Simd>(&mut self, simd: S, scores: &[f32], scale: f32, mixed: &mut [f32]) {
        let mut max = simd.splat_f32s(f32::NEG_INFINITY);
        for &scores in vectors::<S>(scores) {
            max = simd.max_f32s(max, scores);
        }
        let max = simd.reduce_max_f32s(max) * scale;
        if self.sum > 0.0 && max > self.max {
            let shrink = exp2(simd, simd.splat_f32s(self.max - max));
            for mixed in vectors_mut::<S>(mixed) {
                *mixed = simd.mul_f32s(*mixed, shrink);
            }
            self.sum *= bytemuck::cast_slice::<_, f32>(&[shrink])[0];
        }
        self.max = self.max.max(max);
    }

    /// Turns `scores` into weights.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, scores: &mut [f32], scale: f32) {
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
