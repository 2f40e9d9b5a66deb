//! The backward pass of the gated delta rule. It visits the scan's runs in reverse, and does not store a state for each
//! token.
//!
//! Once each token's update is known, the rows of the state are independent too. So sums over columns are computed on
//! strips of the transposed state, with the same two operations as the forward pass. The gradient of the log-decay is
//! the inner product of the state and its gradient, which grows by `q · dq - v · dv` from each token to the one before
//! it.

use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

use super::delta::{
    DeltaOperands, Emit, STRIP_WIDTH, StripRow, TokenInput, inverse_norm, load_row, read_state, scaled, step,
};
use super::dispatch::{here, vectorized};
use super::element::{convert, with_elements};
use super::elementwise::{add_to, cast, scatter_add};
use super::memory::{Scratch, from_rows, read};
use super::simd::sum_pairs;
use crate::layout::scan::ScanChunk;
use crate::{DeltaHeads, DeltaInput, Gradient, Scan, require};

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

/// The gradients of one value head, with a row for each token.
struct HeadGradients {
    /// `query` and `key` are the gradients of the normalised vectors.
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    gates: Vec<GateGradients>,
}

/// The gradients of one token's gates, in one value head.
#[derive(Clone, Copy, Default)]
struct GateGradients {
    interval: f32,
    strength: f32,
    /// This token's contribution to the gradient of the head's `log_rate`.
    log_rate: f32,
}

struct Backward<'a> {
    operands: &'a DeltaOperands<'a>,
    /// The output's gradient, `[tokens, value heads × value size]`.
    d: &'a [f32],
    /// Each value minus the state's prediction of it, in the same shape.
    errors: &'a [f32],
    states: &'a [f32],
}

/// Fills `strip` with the transpose of a state's rows, starting at row `first`. A missing state is all zeros.
#[inline(always)]
fn load_transposed(state: Option<&[f32]>, first: usize, strip: &mut [StripRow]) {
    strip.fill([0.0; STRIP_WIDTH]);
    for (lane, row) in state.unwrap_or_default().chunks(strip.len()).skip(first).take(STRIP_WIDTH).enumerate() {
        for (strip_row, value) in strip.iter_mut().zip(row) {
            strip_row[lane] = *value;
        }
    }
}

impl Backward<'_> {
    /// Runs the whole backward pass for one value head.
    fn head(&self, scan: &Scan, head: usize) -> HeadGradients {
        let DeltaHeads { key_size, value_size, .. } = self.operands.heads;
        let tokens = scan.tokens();
        let mut gradients = HeadGradients {
            query: vec![0.0; tokens * key_size],
            key: vec![0.0; tokens * key_size],
            value: vec![0.0; tokens * value_size],
            gates: vec![GateGradients::default(); tokens],
        };
        // This holds the gradient of each run's initial state, until the run's parent consumes it.
        let mut d_states = vec![Vec::<f32>::new(); scan.chunks.len()];
        for (index, run) in scan.chunks.iter().enumerate().rev() {
            let mut d_state = vec![0.0; key_size * value_size];
            vectorized(
                here!(),
                #[inline(always)]
                || {
                    for &child in &run.children {
                        add_to(&mut d_state, &std::mem::take(&mut d_states[child]));
                    }
                    self.run(run, head, &mut d_state, &mut gradients);
                },
            );
            if run.from.is_some() {
                d_states[index] = d_state;
            }
        }
        gradients
    }

    /// Runs the backward pass of one run. `d_state` enters as the gradient of the run's final state, and leaves as the
    /// gradient of its initial state.
    #[inline(always)]
    fn run(&self, run: &ScanChunk, head: usize, d_state: &mut [f32], gradients: &mut HeadGradients) {
        let heads @ DeltaHeads { key_size, value_size, .. } = self.operands.heads;
        let mut scratch = Scratch::take();
        let strip_buffer = scratch.floats(key_size.max(value_size) * STRIP_WIDTH).as_chunks_mut().0;
        let state = |index: Option<usize>| {
            Some(&self.states[(index? * heads.value + head) * key_size * value_size..][..key_size * value_size])
        };
        let head_range = |row: usize| {
            row * heads.value_width() + head * value_size..row * heads.value_width() + (head + 1) * value_size
        };
        let d_after = d_state.to_vec();
        let scale = heads.scale();

        // First the gradients of the values and of the state, on strips of columns.
        for first in (0..value_size).step_by(STRIP_WIDTH) {
            let strip = &mut strip_buffer[..key_size];
            for (row, d) in strip.iter_mut().zip(d_state.chunks(value_size)) {
                *row = load_row(&d[first..]);
            }
            for row in run.rows.clone().rev() {
                let TokenInput { query, key, gates, .. } = self.operands.at(row, head);
                let d_output = scaled(scale, load_row(&self.d[head_range(row)][first..]));
                let d_update = step(strip, 1.0, query, d_output, key);
                let d_value = scaled(gates.strength, d_update);
                step(strip, gates.decay, key, scaled(-gates.decay, d_value), key);
                convert(&d_value, &mut gradients.value[row * value_size..][first..value_size]);
            }
            for (row, d) in strip.iter().zip(d_state.chunks_mut(value_size)) {
                convert(row, &mut d[first..]);
            }
        }

        // Then the gradients of the keys and the queries, on strips of the transposed state.
        for first in (0..key_size).step_by(STRIP_WIDTH) {
            let strip = &mut strip_buffer[..value_size];
            let key_range = |row: usize| row * key_size + first..(row + 1) * key_size;
            load_transposed(Some(&d_after), first, strip);
            for row in run.rows.clone().rev() {
                let TokenInput { query, key, gates, .. } = self.operands.at(row, head);
                let d_value = &gradients.value[row * value_size..];
                let d_output = &self.d[head_range(row)];
                let scaled_query = scaled(scale, load_row(&query[first..]));
                let d_key =
                    scaled(gates.strength, step(strip, 1.0, d_output, scaled_query, &self.errors[head_range(row)]));
                step(strip, gates.decay, d_value, scaled(-gates.decay, load_row(&key[first..])), d_value);
                convert(&d_key, &mut gradients.key[key_range(row)]);
            }
            load_transposed(state(run.from), first, strip);
            for row in run.rows.clone() {
                let TokenInput { key, gates, .. } = self.operands.at(row, head);
                let d_key = scaled(-gates.decay, read_state(strip, &gradients.value[row * value_size..]));
                add_to(&mut gradients.key[key_range(row)], &d_key);
                let error = &self.errors[head_range(row)];
                let scaled_key = scaled(gates.strength, load_row(&key[first..]));
                let d_query = scaled(scale, step(strip, gates.decay, error, scaled_key, &self.d[head_range(row)]));
                convert(&d_query, &mut gradients.query[key_range(row)]);
            }
        }

        // Last, the gradients of the gates.
        let mut d_log_decay = state(run.to).map_or(0.0, |after| dot(after, &d_after));
        for row in run.rows.clone().rev() {
            let TokenInput { query, value, gates, .. } = self.operands.at(row, head);
            let d_value = &gradients.value[row * value_size..][..value_size];
            d_log_decay += dot(query, &gradients.query[row * key_size..][..key_size]) - dot(value, d_value);
            let d_strength = dot(d_value, &self.errors[head_range(row)]) * (1.0 - gates.strength);
            gradients.gates[row] = GateGradients {
                interval: d_log_decay * gates.slope,
                strength: d_strength,
                log_rate: d_log_decay * gates.log_decay,
            };
        }
    }
}

/// Returns the gradients of `qkv`, `interval` and `strength`, and adds to those of `log_rate` and `interval_bias`.
pub fn backward(
    d: &Tensor,
    input: &DeltaInput,
    scan: &Scan,
    [d_log_rate, d_bias]: [Gradient; 2],
) -> Result<[Tensor; 3]> {
    let heads = input.heads;
    let tokens = input.tokens()?;
    let d = cast(d, DType::F32)?;
    require!(d.dims() == [tokens, heads.value_width()] && scan.tokens() == tokens && scan.has_no_cached_state());
    let head_gradients: Vec<HeadGradients> = DeltaOperands::with(input, |operands| {
        let mut states = vec![0.0; scan.states() * heads.state_width()];
        let errors = operands.run(scan, &mut states, Emit::Error)?;
        let d = read::<f32>(&d)?;
        let errors = read::<f32>(&errors)?;
        let backward = Backward { operands, d: &d, errors: &errors, states: &states };
        Ok((0..heads.value).into_par_iter().map(|head| backward.head(scan, head)).collect())
    })?;
    let gate_gradient = |field: fn(GateGradients) -> f32| {
        let values = (0..tokens).flat_map(|row| head_gradients.iter().map(move |head| field(head.gates[row])));
        Tensor::from_iter(values, &Device::Cpu)?.reshape((tokens, heads.value))
    };
    let d_interval = gate_gradient(|gates| gates.interval)?;
    let d_strength = gate_gradient(|gates| gates.strength)?;
    let add_rows = |sum: &Tensor, rows: &Tensor| scatter_add(&sum.unsqueeze(0)?, &vec![0; tokens], rows);
    if let Some(d_log_rate) = d_log_rate {
        add_rows(d_log_rate, &gate_gradient(|gates| gates.log_rate)?)?;
    }
    if let Some(d_bias) = d_bias {
        add_rows(d_bias, &d_interval)?;
    }
    let d_qkv = join_heads(input, &head_gradients)?;
    let dtype = input.qkv.dtype();
    Ok([cast(&d_qkv, dtype)?, cast(&d_interval, dtype)?, cast(&d_strength, dtype)?])
}

/// Assembles the gradient of `qkv`. It sums over the value heads that share a key head, and backpropagates through the
/// L2 normalisation.
fn join_heads(DeltaInput { heads, qkv, .. }: &DeltaInput, head_gradients: &[HeadGradients]) -> Result<Tensor> {
    let DeltaHeads { key_size, value_size, .. } = *heads;
    with_elements!(qkv, |raw| from_rows::<f32>(
        here!(),
        qkv.shape(),
        heads.width(),
        #[inline(always)]
        |row, d_qkv| {
            let (d_queries_and_keys, d_values) = d_qkv.split_at_mut(2 * heads.key_width());
            let mut scratch = Scratch::take();
            let x = scratch.floats(key_size);
            for (index, d) in d_queries_and_keys.chunks_mut(key_size).enumerate() {
                for head in head_gradients.chunks(heads.value / heads.key).nth(index % heads.key).unwrap_or_default() {
                    add_to(d, &(if index < heads.key { &head.query } else { &head.key })[row * key_size..]);
                }
                convert(&raw[row * heads.width() + index * key_size..], x);
                let factor = inverse_norm(x);
                let projection = dot(d, x) * factor * factor;
                for (d, x) in d.iter_mut().zip(&*x) {
                    *d = (*d - x * projection) * factor;
                }
            }
            for (d, head) in d_values.chunks_mut(value_size).zip(head_gradients) {
                convert(&head.value[row * value_size..], d);
            }
        }
    ))
}
