//! The backward pass of attention in float32. One loop over tiles of queries computes `dQ`, and another over tiles of
//! keys computes `dK` and `dV`.
//!
//! Both loops recompute the attention weights. In return no two tasks add to the same element, however many sequences
//! share a prefix, so there are no locks and the result is deterministic.
//!
//! With weights `P = exp(S - log_sum_exp)` and `delta = dO · O`, the gradient of the scores is
//! `dS = P × (dO · V - delta)`.

use std::ops::Range;

use candle_core::{Result, Tensor};
use pulp::Simd;
use rayon::prelude::*;

use super::attention::{KEY_BLOCK, QkvRows, QueryTile, chunk_ranges, exponentiate, head_rows, load_lanes, store_lanes};
use super::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use super::element::Precision;
use super::memory::{Scratch, SharedPtr, UninitTensor, from_rows, read};
use super::simd::sum_pairs;
use super::tile::{Lanes, as_floats_mut, as_panel_mut, product};
use crate::require;
use crate::{AttentionOutput, Heads, Qkv, Segments};

/// The width of a tile, in SIMD vectors.
const VECTORS: usize = 2;

pub fn backward(d: &Tensor, input: &Qkv, attended: &AttentionOutput, heads: Heads, segments: &Segments) -> Result<Qkv> {
    let tokens = input.tokens(heads, segments)?;
    require!(input.key.dim(0)? == tokens && d.dims() == input.query.dims() && d.dims() == attended.output.dims());
    let query = read(&input.query)?;
    let key = read(&input.key)?;
    let value = read(&input.value)?;
    let delta = softmax_delta::<f32>(d, &attended.output, heads)?;
    let d_output = read(d)?;
    let log_sum_exp = read(&attended.log_sum_exp)?;
    let delta = read(&delta)?;
    let inputs = QkvRows { query: &query, key: &key, value: &value, heads };
    let saved = BackwardInputs { inputs, d_output: &d_output, log_sum_exp: &log_sum_exp, delta: &delta };

    let mut query = UninitTensor::new(input.query.shape());
    let mut key = UninitTensor::new(input.key.shape());
    let mut value = UninitTensor::new(input.value.shape());
    let d_query = query.shared();
    let d_key = key.shared();
    let d_value = value.shared();
    let lanes = VECTORS * vector_shape().0;
    QueryTile::all(segments, heads, lanes).into_par_iter().for_each(|tile| {
        dispatch_tiled(here!(), VECTORS, QueryGradientTask { saved, tile, d_query });
    });
    let reach = segments.reach();
    let earliest = &segments.earliest(heads)[..];
    let key_tiles: Vec<Range<usize>> =
        segments.iter().flat_map(|segment| chunk_ranges(segment.rows.clone(), lanes)).collect();
    (0..key_tiles.len() * heads.key).into_par_iter().with_max_len(1).for_each(|task| {
        let keys = key_tiles[task / heads.key].clone();
        let key_head = task % heads.key;
        dispatch_tiled(
            here!(),
            VECTORS,
            KeyValueGradientTask { saved, reach: &reach[keys.clone()], earliest, keys, key_head, d_key, d_value },
        );
    });

    // SAFETY: the segments cover the tokens, and both kinds of tile cover every head of each segment.
    unsafe { Ok(Qkv { query: query.finish()?, key: key.finish()?, value: value.finish()? }) }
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

/// Splits `scratch` into consecutive panels of the given heights, filled with zeros.
#[inline(always)]
fn zeroed_panels<S: Simd, const V: usize, const N: usize>(
    scratch: &mut Scratch,
    heights: [usize; N],
) -> [&mut [Lanes<S, V>]; N] {
    let floats = scratch.floats(heights.iter().sum::<usize>() * V * S::F32_LANES);
    floats.fill(0.0);
    let mut rest = as_panel_mut::<S, V>(floats);
    heights.map(|height| rest.split_off_mut(..height).unwrap_or_default())
}

#[inline(always)]
fn subtract<S: Simd, const V: usize>(simd: S, row: &mut Lanes<S, V>, amounts: Lanes<S, V>) {
    for vector in 0..V {
        row[vector] = simd.sub_f32s(row[vector], amounts[vector]);
    }
}

/// Turns `weights` from `S - log_sum_exp` into `P`, and `d_scores` from `dO · V - delta` into `dS`.
#[inline(always)]
fn softmax_backward(weights: &mut [f32], d_scores: &mut [f32]) {
    exponentiate(weights);
    for (d_score, weight) in d_scores.iter_mut().zip(weights) {
        *d_score *= *weight;
    }
}

/// Computes `dQ` for one tile of queries.
struct QueryGradientTask<'a> {
    saved: BackwardInputs<'a>,
    tile: QueryTile<'a>,
    d_query: SharedPtr,
}

impl Tiled for QueryGradientTask<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { saved, tile, .. } = self;
        let QkvRows { query, key, value, heads } = saved.inputs;
        let lanes = V * S::F32_LANES;
        let size = heads.size;
        let floats = as_floats_mut::<S, V>;
        let kv_rows = |data, rows: &Range<usize>| head_rows(data, heads.key_width(), tile.key_head, size, rows);
        let mut scratch = Scratch::take();
        let [queries, d_outputs, d_queries, log_sum_exp, delta, weights, d_scores] =
            zeroed_panels::<S, V, 7>(&mut scratch, [size, size, size, 1, 1, KEY_BLOCK, KEY_BLOCK]);
        load_lanes(floats(queries), lanes, query, tile.head_indices(), heads.scale);
        load_lanes(floats(d_outputs), lanes, saved.d_output, tile.head_indices(), 1.0);
        load_lanes(floats(log_sum_exp), lanes, saved.log_sum_exp, tile.head_indices(), 1.0);
        load_lanes(floats(delta), lanes, saved.delta, tile.head_indices(), 1.0);

        for range in &tile.keys() {
            let keys = &range.rows;
            let weights = &mut weights[..keys.len()];
            let d_scores = &mut d_scores[..keys.len()];
            product::<S, V, false>(simd, kv_rows(key, keys), queries, weights);
            product::<S, V, false>(simd, kv_rows(value, keys), d_outputs, d_scores);
            for (weights, d_scores) in weights.iter_mut().zip(d_scores.iter_mut()) {
                subtract(simd, weights, log_sum_exp[0]);
                subtract(simd, d_scores, delta[0]);
            }
            tile.mask(range, floats(weights), lanes);
            softmax_backward(floats(weights), floats(d_scores));
            product::<S, V, true>(simd, kv_rows(key, keys).transposed(), d_scores, d_queries);
        }
        // SAFETY: `backward` checked that the segments lie within the gradient, and each head belongs to one tile.
        unsafe { store_lanes(floats(d_queries), lanes, self.d_query, tile.head_indices(), heads.scale) };
    }
}

/// Computes `dK` and `dV` for one tile of keys, with one key in each SIMD lane.
struct KeyValueGradientTask<'a> {
    saved: BackwardInputs<'a>,
    keys: Range<usize>,
    /// For each of `keys`, the end of the rows of the queries that attend to it. It never increases, because a query
    /// that attends to a key also attends to the earlier keys of that segment.
    reach: &'a [usize],
    /// For each row of the batch, the first row that its sliding window lets it attend to.
    earliest: &'a [usize],
    key_head: usize,
    d_key: SharedPtr,
    d_value: SharedPtr,
}

impl Tiled for KeyValueGradientTask<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { saved, keys, reach, earliest, key_head, .. } = self;
        let QkvRows { query, key, value, heads } = saved.inputs;
        let lanes = V * S::F32_LANES;
        let size = heads.size;
        let floats = as_floats_mut::<S, V>;
        let head_indices = keys.clone().map(|row| row * heads.key + key_head);
        let mut scratch = Scratch::take();
        let [own_keys, own_values, d_keys, d_values, weights, d_scores] =
            zeroed_panels::<S, V, 6>(&mut scratch, [size, size, size, size, KEY_BLOCK, KEY_BLOCK]);
        load_lanes(floats(own_keys), lanes, key, head_indices.clone(), heads.scale);
        load_lanes(floats(own_values), lanes, value, head_indices.clone(), 1.0);

        for rows in chunk_ranges(keys.start..reach[0], KEY_BLOCK) {
            if earliest[rows.clone()].iter().all(|&first| first >= keys.end) {
                continue;
            }
            let weights = &mut weights[..rows.len()];
            let d_scores = &mut d_scores[..rows.len()];
            for head in key_head * heads.queries_per_kv_head()..(key_head + 1) * heads.queries_per_kv_head() {
                let queries = head_rows(query, heads.query_width(), head, size, &rows);
                let d_outputs = head_rows(saved.d_output, heads.query_width(), head, size, &rows);
                product::<S, V, false>(simd, queries, own_keys, weights);
                product::<S, V, false>(simd, d_outputs, own_values, d_scores);
                for (index, row) in rows.clone().enumerate() {
                    let head_index = row * heads.query + head;
                    subtract(simd, &mut weights[index], [simd.splat_f32s(saved.log_sum_exp[head_index]); V]);
                    subtract(simd, &mut d_scores[index], [simd.splat_f32s(saved.delta[head_index]); V]);
                    if row < keys.end || row >= reach[keys.len() - 1] {
                        let seen = reach.partition_point(|&end| end > row).min(row + 1 - keys.start);
                        floats(&mut weights[index..=index])[seen..].fill(f32::NEG_INFINITY);
                    }
                    if earliest[row] > keys.start {
                        floats(&mut weights[index..=index])[..lanes.min(earliest[row] - keys.start)]
                            .fill(f32::NEG_INFINITY);
                    }
                }
                softmax_backward(floats(weights), floats(d_scores));
                product::<S, V, true>(simd, d_outputs.transposed(), weights, d_values);
                product::<S, V, true>(simd, queries.transposed(), d_scores, d_keys);
            }
        }
        // SAFETY: `backward` checked that the segments lie within the gradients, and each head belongs to one tile.
        unsafe {
            store_lanes(floats(d_keys), lanes, self.d_key, head_indices.clone(), heads.scale);
            store_lanes(floats(d_values), lanes, self.d_value, head_indices, 1.0);
        }
    }
}
