//! The short causal depthwise convolution of recurrent layers, over a prefix tree. Its state is the last `taps - 1`
//! inputs of a sequence.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Element, Precision, convert, with_precision};
use super::elementwise::scatter;
use super::memory::{Scratch, from_rows, read, write};
use crate::recurrent::convolved_sizes;
use crate::{Gradient, Predecessor, Scan, require};

/// The number of channels in one task of the weight's gradient.
const CHANNELS_PER_TASK: usize = 256;

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[impl Element], b: &[impl Element]) {
    for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
        *sum = a.widen().mul_add(b.widen(), *sum);
    }
}

/// Transposes the weight from `[channels, 1, taps]` to `[taps, channels]`.
fn weight_by_tap(weight: &Tensor) -> Result<Vec<f32>> {
    let taps = weight.dim(2)?;
    let weight = read::<f32>(weight)?;
    Ok((0..taps).flat_map(|tap| weight[tap..].iter().step_by(taps).copied()).collect())
}

pub fn forward(x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    with_precision!(x.dtype(), |T| forward_typed::<T>(x, weight, states, scan))
}

fn forward_typed<T: Precision>(x: &Tensor, weight: &Tensor, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    scan.check(tokens, table, (taps - 1) * channels)?;
    let (last_rows, targets): (Vec<usize>, Vec<u32>) =
        scan.chunks.iter().filter_map(|run| Some((run.rows.end - 1, run.to? as u32))).unzip();
    let weight = weight_by_tap(weight)?;
    let x = read::<T>(x)?;
    let states_guard = read::<f32>(table)?;
    let x = &x[..];
    let states = &states_guard[..];
    // This returns the input that is `distance` tokens before the last one in a stored state.
    let stored_input = |state: usize, distance: usize| &states[((state + 1) * (taps - 1) - 1 - distance) * channels..];
    let output = from_rows::<T>(
        here!(),
        (tokens, channels),
        channels,
        #[inline(always)]
        |row, out| {
            let mut scratch = Scratch::take();
            let sums = scratch.floats(channels);
            sums.fill(0.0);
            for (tap, weight) in weight.chunks(channels).enumerate() {
                match scan.earlier(row, taps - 1 - tap) {
                    (Predecessor::Row(row), _) => add_products(sums, weight, &x[row * channels..]),
                    (Predecessor::State(state), distance) => add_products(sums, weight, stored_input(state, distance)),
                    (Predecessor::Nothing, _) => {}
                }
            }
            convert(sums, out);
        },
    );
    let new_states = from_rows::<f32>(
        here!(),
        (last_rows.len(), (taps - 1) * channels),
        channels,
        #[inline(always)]
        |index, out| match scan.earlier(last_rows[index / (taps - 1)], taps - 2 - index % (taps - 1)) {
            (Predecessor::Row(row), _) => convert(&x[row * channels..], out),
            (Predecessor::State(state), distance) => convert(stored_input(state, distance), out),
            (Predecessor::Nothing, _) => {}
        },
    )?;
    drop(states_guard);
    scatter(table, &targets, &new_states)?;
    output
}

pub fn backward(d: &Tensor, x: &Tensor, weight: &Tensor, scan: &Scan, d_weight: Gradient) -> Result<Tensor> {
    with_precision!(x.dtype(), |T| backward_typed::<T>(d, x, weight, scan, d_weight))
}

fn backward_typed<T: Precision>(
    d: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    scan: &Scan,
    d_weight: Gradient,
) -> Result<Tensor> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    require!(d.dims() == x.dims() && scan.tokens() == tokens && scan.has_no_cached_state());
    require!(d_weight.is_none_or(|d_weight| d_weight.dims() == weight.dims()));
    let weight = weight_by_tap(weight)?;
    let readers = scan.readers(taps);
    let d = read::<T>(d)?;
    let x = read::<T>(x)?;
    let d = &d[..];
    let x = &x[..];
    let add_to_weight = |(task, d_weight): (usize, &mut [f32])| {
        let first = task * CHANNELS_PER_TASK;
        let count = d_weight.len() / taps;
        let mut sums = vec![0.0; d_weight.len()];
        vectorized(
            here!(),
            #[inline(always)]
            || {
                for (input_row, readers) in readers.iter().enumerate() {
                    for &[row, tap] in readers {
                        let sums = &mut sums[tap * count..][..count];
                        add_products(sums, &d[row * channels + first..], &x[input_row * channels + first..]);
                    }
                }
            },
        );
        for (index, d) in d_weight.iter_mut().enumerate() {
            *d += sums[index % taps * count + index / taps];
        }
    };
    if let Some(d_weight) = d_weight {
        write::<f32>(d_weight, |d_weight| {
            d_weight.par_chunks_mut(CHANNELS_PER_TASK * taps).enumerate().for_each(add_to_weight);
            Ok(())
        })?;
    }
    from_rows::<T>(
        here!(),
        (tokens, channels),
        channels,
        #[inline(always)]
        |input_row, d_x| {
            let mut scratch = Scratch::take();
            let sums = scratch.floats(channels);
            sums.fill(0.0);
            for &[row, tap] in &readers[input_row] {
                add_products(sums, &weight[tap * channels..], &d[row * channels..]);
            }
            convert(sums, d_x);
        },
    )
}
