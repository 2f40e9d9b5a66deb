//! The gradients of attention in bfloat16. As in float32, one pass over the queries and one over the keys each compute
//! the weights again, so that no two tasks add to the same place.
//!
//! With weights `P = exp(S - log_sum_exp)`, the gradient of the scores is `dS = P × (dO · V - dO · O)`.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use candle_core::{Result, Tensor};
use half::bf16;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::attention::{ByHead, Queries, SPAN, STRIDE, columns_of, columns_of_any, store_head, tokens_and_places};
use super::block::SIDE;
use super::unit::Unit;
use super::weights::{exp2, hide_outside, round_into, vectors, vectors_mut};
use crate::cpu::attention::blocks;
use crate::cpu::attention_backward::along_output;
use crate::cpu::dispatch::{dispatch, here};
use crate::cpu::memory::{Output, Scratch, Shared, read};
use crate::{Attended, Heads, Qkv, Segments, require};

/// The most keys in a task, which share the cost of laying out the queries.
const KEYS: usize = 8 * SIDE;

pub fn backward(
    unit: Unit,
    d: &Tensor,
    input: &Qkv,
    attended: &Attended,
    heads: Heads,
    segments: &Segments,
) -> Result<Qkv> {
    let tokens = input.tokens(heads, segments)?;
    require!(input.key.dim(0)? == tokens && d.dims() == input.query.dims() && d.dims() == attended.output.dims());
    let along_output = along_output::<bf16>(d, &attended.output, heads)?;
    let query = read(&input.query)?;
    let key = read(&input.key)?;
    let value = read(&input.value)?;
    let d = read(d)?;
    let log_sum_exp = read(&attended.log_sum_exp)?;
    let along_output = read(&along_output)?;
    let inputs = [&query[..], &key, &value, &d].map(|data| ByHead { data, size: heads.size });
    let saved = Saved { unit, heads, inputs, log_sum_exp: &log_sum_exp, along_output: &along_output };

    let mut gradients = [&input.query, &input.key, &input.value].map(|like| Output::new(like.shape()));
    let [d_query, d_key, d_value] = gradients.each_mut().map(Output::shared);
    let reach = segments.reach();
    let earliest = &segments.earliest(heads)[..];
    let runs: Vec<Range<usize>> = segments.iter().flat_map(|segment| blocks(segment.rows.clone(), KEYS)).collect();
    let of_keys = |task: usize| {
        let keys = runs[task / heads.key].clone();
        let key_head = task % heads.key;
        dispatch(here!(), OfKeys { saved, reach: &reach[keys.clone()], earliest, keys, key_head, d_key, d_value });
    };
    rayon::join(
        || (0..runs.len() * heads.key).into_par_iter().with_max_len(1).for_each(of_keys),
        || Queries::for_each(segments, heads, true, |queries| dispatch(here!(), OfQueries { saved, queries, d_query })),
    );

    let [query, key, value] = gradients;
    // SAFETY: the segments cover the tokens, and both kinds of task cover every head of each segment.
    unsafe { Ok(Qkv { query: query.finish()?, key: key.finish()?, value: value.finish()? }) }
}

#[derive(Clone, Copy)]
struct Saved<'a> {
    unit: Unit,
    heads: Heads,
    /// The queries, keys and values, and the gradient of the output.
    inputs: [ByHead<'a>; 4],
    /// `[tokens, query heads]`
    log_sum_exp: &'a [f32],
    /// `[tokens, query heads]`: `dO · O`.
    along_output: &'a [f32],
}

/// From `S` and `dO · V` to `P` and `dS`. `scale` and `shift` give `P`'s logarithm in base 2.
#[inline(always)]
fn through_softmax<S: Simd>(simd: S, score: &mut S::f32s, d: &mut S::f32s, [scale, shift, along]: [S::f32s; 3]) {
    *score = exp2(simd, simd.mul_add_e_f32s(*score, scale, shift));
    *d = simd.mul_f32s(*score, simd.sub_f32s(*d, along));
}

/// A hidden column may hold anything, and a weight of zero would not cancel a NaN.
#[inline(always)]
fn hide(scores: &mut [f32], d_scores: &mut [f32], visible: Range<usize>, columns: usize) -> Range<usize> {
    let present = hide_outside(scores, visible);
    if present.end > columns {
        d_scores[columns..present.end].fill(0.0);
    }
    present
}

struct OfQueries<'a> {
    saved: Saved<'a>,
    queries: Queries,
    d_query: Shared<bf16>,
}

impl WithSimd for OfQueries<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { saved, queries: Queries { ref places, ref seen, .. }, .. } = self;
        let Saved { unit, heads, inputs: [query, key, value, d_output], .. } = saved;
        let multiplier = unit.start();
        let width = heads.size.next_multiple_of(SIDE);
        let [a, b, c, d, e, f, g] = &mut [(); 7].map(|()| Scratch::take());
        let queries = query.left(places, a);
        let d_outputs = d_output.left(places, b);
        let rounded = c.blocks(SIDE, SPAN);
        let room = d.floats(2 * SIDE * STRIDE + places.len().next_multiple_of(SIDE) * width);
        let (scores, rest) = room.split_at_mut(SIDE * STRIDE);
        let (d_scores, d_queries) = rest.split_at_mut(SIDE * STRIDE);
        d_queries.fill(0.0);

        for (before, span) in self.queries.spans() {
            let keys = key.right(unit, span, e);
            let values = value.right(unit, span, f);
            let key_terms = key.terms(span, g);
            for (strip, (seen, d_queries)) in seen.chunks(SIDE).zip(d_queries.chunks_mut(SIDE * width)).enumerate() {
                let rows = seen.len();
                let columns = columns_of_any(seen, before);
                if columns.is_empty() {
                    continue;
                }
                let own = strip * width / SIDE..(strip + 1) * width / SIDE;
                multiplier.score(&queries[own.clone()], rows, keys, columns.clone(), scores);
                multiplier.score(&d_outputs[own], rows, values, columns.clone(), d_scores);
                let rounded = &mut rounded[..columns.end.div_ceil(SIDE)];
                for (row, &place) in places[strip * SIDE..][..rows].iter().enumerate() {
                    let scores = &mut scores[row * STRIDE..][..SPAN];
                    let d_scores = &mut d_scores[row * STRIDE..][..SPAN];
                    let present = hide(scores, d_scores, columns_of(&seen[row], before), columns.end);
                    let terms = [
                        simd.splat_f32s(heads.scale * LOG2_E),
                        simd.splat_f32s(-saved.log_sum_exp[place] * LOG2_E),
                        simd.splat_f32s(saved.along_output[place]),
                    ];
                    let scores = vectors_mut::<S>(&mut scores[present.clone()]);
                    for (score, d) in scores.iter_mut().zip(vectors_mut::<S>(&mut d_scores[present.clone()])) {
                        through_softmax(simd, score, d, terms);
                    }
                    round_into(unit, rounded, row, d_scores, &present);
                }
                multiplier.mix(rounded, rows, key_terms, 0..rounded.len(), d_queries);
            }
        }
        for (&place, sums) in places.iter().zip(d_queries.chunks_exact(width)) {
            // SAFETY: `Qkv::tokens` put every place within the gradient, and each belongs to one task.
            unsafe { store_head(unit, self.d_query, place, heads.size, sums, heads.scale) };
        }
    }
}

struct OfKeys<'a> {
    saved: Saved<'a>,
    keys: Range<usize>,
    /// Of each of `keys`. It never rises, since whoever sees a key sees those before it in its segment.
    reach: &'a [usize],
    /// Of every row.
    earliest: &'a [usize],
    key_head: usize,
    d_key: Shared<bf16>,
    d_value: Shared<bf16>,
}

impl WithSimd for OfKeys<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { saved, keys, reach, earliest, key_head, .. } = self;
        let Saved { unit, heads, inputs: [query, key, value, d_output], .. } = saved;
        let multiplier = unit.start();
        let width = heads.size.next_multiple_of(SIDE);
        let group = heads.group();
        let places: Vec<usize> = keys.clone().map(|row| row * heads.key + key_head).collect();
        let [a, b, c, d, e, f, g, h] = &mut [(); 8].map(|()| Scratch::take());
        let own_keys = key.left(&places, a);
        let own_values = value.left(&places, b);
        let (weights, d_rounded) = c.blocks(2 * SIDE, SPAN).split_at_mut(SPAN / SIDE);
        let sums = places.len().next_multiple_of(SIDE) * width;
        let mut room = d.floats(2 * (SIDE * STRIDE + SPAN + sums));
        let [scores, d_scores, shifts, along, d_keys, d_values] =
            [SIDE * STRIDE, SIDE * STRIDE, SPAN, SPAN, sums, sums]
                .map(|count| room.split_off_mut(..count).unwrap_or_default());
        [&mut *shifts, along, d_keys, d_values].into_iter().for_each(|floats| floats.fill(0.0));
        let scale = simd.splat_f32s(heads.scale * LOG2_E);
        let mut span = Vec::with_capacity(SPAN);

        for members in blocks(keys.start * group..reach[0] * group, SPAN) {
            if earliest[members.start / group..members.end.div_ceil(group)].iter().all(|&first| first >= keys.end) {
                continue;
            }
            span.clear();
            span.extend(tokens_and_places(members.clone(), heads, key_head).map(|(_, place)| place));
            for (column, &place) in span.iter().enumerate() {
                (shifts[column], along[column]) = (-saved.log_sum_exp[place] * LOG2_E, saved.along_output[place]);
            }
            let queries = query.right(unit, &span, e);
            let d_outputs = d_output.right(unit, &span, f);
            let query_terms = query.terms(&span, g);
            let d_output_terms = d_output.terms(&span, h);
            let column = |token: usize| (token * group).clamp(members.start, members.end) - members.start;

            for (strip, reach) in reach.chunks(SIDE).enumerate() {
                let visible = |row: usize| column(keys.start + strip * SIDE + row)..column(reach[row]);
                let rows = reach.len();
                let widest = visible(0);
                if widest.is_empty() {
                    continue;
                }
                let terms = widest.start / SIDE..widest.end.div_ceil(SIDE);
                let own = strip * width / SIDE..(strip + 1) * width / SIDE;
                let columns = terms.start * SIDE..widest.end;
                multiplier.score(&own_keys[own.clone()], rows, queries, columns.clone(), scores);
                multiplier.score(&own_values[own], rows, d_outputs, columns, d_scores);
                for row in 0..rows {
                    let scores = &mut scores[row * STRIDE..][..SPAN];
                    let d_scores = &mut d_scores[row * STRIDE..][..SPAN];
                    let present = hide(scores, d_scores, visible(row), widest.end);
                    if heads.window.is_some() {
                        let key = keys.start + strip * SIDE + row;
                        let visible = visible(row);
                        let tokens =
                            (members.start + visible.start) / group..(members.start + visible.end).div_ceil(group);
                        for token in tokens.filter(|&token| earliest[token] > key) {
                            scores[column(token)..column(token + 1)].fill(f32::NEG_INFINITY);
                        }
                    }
                    let [of_scores, of_d] =
                        [&mut scores[present.clone()], &mut d_scores[present.clone()]].map(vectors_mut::<S>);
                    let of_queries =
                        vectors::<S>(&shifts[present.clone()]).iter().zip(vectors::<S>(&along[present.clone()]));
                    for ((score, d), (&shift, &along)) in of_scores.iter_mut().zip(of_d).zip(of_queries) {
                        through_softmax(simd, score, d, [scale, shift, along]);
                    }
                    round_into(unit, &mut weights[..terms.end], row, scores, &present);
                    round_into(unit, &mut d_rounded[..terms.end], row, d_scores, &present);
                }
                let sums = strip * SIDE * width..(strip + 1) * SIDE * width;
                multiplier.mix(weights, rows, d_output_terms, terms.clone(), &mut d_values[sums.clone()]);
                multiplier.mix(d_rounded, rows, query_terms, terms, &mut d_keys[sums]);
            }
        }
        for (&place, (d_key, d_value)) in places.iter().zip(d_keys.chunks(width).zip(d_values.chunks(width))) {
            // SAFETY: `Qkv::tokens` put every place within the gradients, and each belongs to one task.
            unsafe {
                store_head(unit, self.d_key, place, heads.size, d_key, heads.scale);
                store_head(unit, self.d_value, place, heads.size, d_value, 1.0);
            }
        }
    }
}
