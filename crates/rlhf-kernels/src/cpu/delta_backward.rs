//! The delta rule's backward pass, a run at a time, from the last. It keeps no state for each token.
//!
//! With each token's update known, the state's rows do not meet either. So the sums over columns are made on strips of
//! the transposed state, with the same two operations as the forward pass. The decay's gradient is the product of the
//! state and its gradient, and from one token to the one before, that gains `q · dq - v · dv`.

use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

use super::delta::{Lanes, Operands, STRIP, lanes, recall, step, times, to_unit};
use super::dispatch::{here, vectorized};
use super::element::{convert, with_elements};
use super::elementwise::{add_to, in_type, scatter_add};
use super::memory::{Scratch, from_rows, read};
use super::simd::sum_pairs;
use crate::layout::scan::Run;
use crate::{DeltaHeads, DeltaInput, Gradient, Scan, require};

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

/// The gradients of one value head, with a row for each token.
struct OfHead {
    /// Of the unit query and key.
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    /// Of the interval and the strength, and the term of the rate's.
    gates: Vec<[f32; 3]>,
}

struct Backward<'a> {
    operands: &'a Operands<'a>,
    /// Each `[tokens, value heads × value size]`: the output's gradient, and the value less what was recalled.
    d: &'a [f32],
    errors: &'a [f32],
    states: &'a [f32],
}

/// Rows `first..` of a `[_, columns]` state, or of zeros, as the lanes of a strip.
#[inline(always)]
fn transpose(state: Option<&[f32]>, first: usize, strip: &mut [Lanes]) {
    strip.fill([0.0; STRIP]);
    for (lane, row) in state.unwrap_or_default().chunks(strip.len()).skip(first).take(STRIP).enumerate() {
        strip.iter_mut().zip(row).for_each(|(lanes, value)| lanes[lane] = *value);
    }
}

impl Backward<'_> {
    fn head(&self, scan: &Scan, head: usize) -> OfHead {
        let DeltaHeads { key_size, value_size, .. } = self.operands.heads;
        let tokens = scan.tokens();
        let [query, key, value] = [key_size, key_size, value_size].map(|size| vec![0.0; tokens * size]);
        let mut sums = OfHead { query, key, value, gates: vec![[0.0; 3]; tokens] };
        // Of the state before each run, until its parent takes it.
        let mut d_states = vec![Vec::<f32>::new(); scan.runs.len()];
        for (at, run) in scan.runs.iter().enumerate().rev() {
            let mut d_state = vec![0.0; key_size * value_size];
            vectorized(
                here!(),
                #[inline(always)]
                || {
                    run.children.iter().for_each(|&child| add_to(&mut d_state, &std::mem::take(&mut d_states[child])));
                    self.run(run, head, &mut d_state, &mut sums);
                },
            );
            d_states[at] = run.from.map_or(Vec::new(), |_| d_state);
        }
        sums
    }

    /// Turns `d_state` from the gradient of the state after the run into that before it.
    #[inline(always)]
    fn run(&self, run: &Run, head: usize, d_state: &mut [f32], sums: &mut OfHead) {
        let heads @ DeltaHeads { key_size, value_size, .. } = self.operands.heads;
        let mut scratch = Scratch::take();
        let room = scratch.floats(key_size.max(value_size) * STRIP).as_chunks_mut().0;
        let state = |at: Option<usize>| {
            Some(&self.states[(at? * heads.value + head) * key_size * value_size..][..key_size * value_size])
        };
        let own = |row: usize| {
            row * heads.value_width() + head * value_size..row * heads.value_width() + (head + 1) * value_size
        };
        let d_after = d_state.to_vec();
        let scale = heads.scale();

        for first in (0..value_size).step_by(STRIP) {
            let strip = &mut room[..key_size];
            strip.iter_mut().zip(d_state.chunks(value_size)).for_each(|(row, d)| *row = lanes(&d[first..]));
            for row in run.rows.clone().rev() {
                let ([query, key, _], gates) = self.operands.at(row, head);
                let d_update = step(strip, 1.0, (query, times(scale, lanes(&self.d[own(row)][first..]))), key);
                let d_value = times(gates.strength, d_update);
                step(strip, gates.decay, (key, times(-gates.decay, d_value)), key);
                convert(&d_value, &mut sums.value[row * value_size..][first..value_size]);
            }
            strip.iter().zip(d_state.chunks_mut(value_size)).for_each(|(row, d)| convert(row, &mut d[first..]));
        }

        for first in (0..key_size).step_by(STRIP) {
            let strip = &mut room[..value_size];
            let part = |row: usize| row * key_size + first..(row + 1) * key_size;
            transpose(Some(&d_after), first, strip);
            for row in run.rows.clone().rev() {
                let ([query, key, _], gates) = self.operands.at(row, head);
                let d_value = &sums.value[row * value_size..];
                let output = (&self.d[own(row)], times(scale, lanes(&query[first..])));
                let d_key = times(gates.strength, step(strip, 1.0, output, &self.errors[own(row)]));
                step(strip, gates.decay, (d_value, times(-gates.decay, lanes(&key[first..]))), d_value);
                convert(&d_key, &mut sums.key[part(row)]);
            }
            transpose(state(run.from), first, strip);
            for row in run.rows.clone() {
                let ([_, key, _], gates) = self.operands.at(row, head);
                add_to(&mut sums.key[part(row)], &times(-gates.decay, recall(strip, &sums.value[row * value_size..])));
                let update = (&self.errors[own(row)], times(gates.strength, lanes(&key[first..])));
                convert(&times(scale, step(strip, gates.decay, update, &self.d[own(row)])), &mut sums.query[part(row)]);
            }
        }

        let mut d_log_decay = state(run.to).map_or(0.0, |after| dot(after, &d_after));
        for row in run.rows.clone().rev() {
            let ([query, _, value], gates) = self.operands.at(row, head);
            let d_value = &sums.value[row * value_size..][..value_size];
            d_log_decay += dot(query, &sums.query[row * key_size..][..key_size]) - dot(value, d_value);
            let d_strength = dot(d_value, &self.errors[own(row)]) * (1.0 - gates.strength);
            sums.gates[row] = [d_log_decay * gates.slope, d_strength, d_log_decay * gates.log_decay];
        }
    }
}

pub fn backward(
    d: &Tensor,
    input: &DeltaInput,
    scan: &Scan,
    [d_log_rate, d_bias]: [Gradient; 2],
) -> Result<[Tensor; 3]> {
    let heads = input.heads;
    let tokens = input.tokens()?;
    let d = in_type(d, DType::F32)?;
    require!(d.dims() == [tokens, heads.value_width()] && scan.tokens() == tokens && scan.is_whole());
    let of_heads: Vec<OfHead> = Operands::with(input, |operands| {
        let mut states = vec![0.0; scan.states() * heads.state_width()];
        let errors = operands.run(scan, &mut states, |[_, error]| error)?;
        let d = read::<f32>(&d)?;
        let errors = read::<f32>(&errors)?;
        let backward = Backward { operands, d: &d, errors: &errors, states: &states };
        Ok((0..heads.value).into_par_iter().map(|head| backward.head(scan, head)).collect())
    })?;
    let gate = |which: usize| {
        let values = (0..tokens).flat_map(|row| of_heads.iter().map(move |head| head.gates[row][which]));
        Tensor::from_iter(values, &Device::Cpu)?.reshape((tokens, heads.value))
    };
    let d_interval = gate(0)?;
    for (sum, terms) in [(d_log_rate, &gate(2)?), (d_bias, &d_interval)] {
        sum.map_or(Ok(()), |sum| scatter_add(&sum.unsqueeze(0)?, &vec![0; tokens], terms))?;
    }
    let narrow = |x: &Tensor| in_type(x, input.qkv.dtype());
    Ok([narrow(&join_heads(input, &of_heads)?)?, narrow(&d_interval)?, narrow(&gate(1)?)?])
}

/// The gradient of `qkv`.
fn join_heads(DeltaInput { heads, qkv, .. }: &DeltaInput, of_heads: &[OfHead]) -> Result<Tensor> {
    let DeltaHeads { key_size, value_size, .. } = *heads;
    with_elements!(qkv, |raw| from_rows::<f32>(
        here!(),
        qkv.shape(),
        heads.width(),
        #[inline(always)]
        |row, d_qkv| {
            let (d_units, d_values) = d_qkv.split_at_mut(2 * heads.key_width());
            let mut scratch = Scratch::take();
            let x = scratch.floats(key_size);
            for (at, d) in d_units.chunks_mut(key_size).enumerate() {
                for head in of_heads.chunks(heads.value / heads.key).nth(at % heads.key).unwrap_or_default() {
                    add_to(d, &(if at < heads.key { &head.query } else { &head.key })[row * key_size..]);
                }
                convert(&raw[row * heads.width() + at * key_size..], x);
                let factor = to_unit(x);
                let along = dot(d, x) * factor * factor;
                d.iter_mut().zip(&*x).for_each(|(d, x)| *d = (*d - x * along) * factor);
            }
            for (d, head) in d_values.chunks_mut(value_size).zip(of_heads) {
                convert(&head.value[row * value_size..], d);
            }
        }
    ))
}
