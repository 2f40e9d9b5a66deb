//! The short causal depthwise convolution of recurrent layers, over a prefix tree. Its state is the last
//! `(taps - 1) × dilation` inputs of a sequence.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Element, Precision, convert, with_precision};
use super::memory::{GRAIN, Scratch, SharedPtr, from_rows, read, write};
use crate::recurrent::ConvolutionSizes;
use crate::{Filter, Gradient, Predecessor, Scan, require};

/// The number of channels in one task of the weight's gradient.
const CHANNELS_PER_TASK: usize = 256;

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[impl Element], b: &[impl Element]) {
    for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
        *sum = a.widen().mul_add(b.widen(), *sum);
    }
}

/// Transposes `[channels, TAPS]` to `[TAPS, channels]`. With a constant stride the compiler uses vector shuffles.
#[inline(always)]
fn transpose_taps<const TAPS: usize>(weight: &[f32], by_tap: &mut [f32]) {
    let weight = weight.as_chunks::<TAPS>().0;
    for (tap, row) in (0..TAPS).zip(by_tap.chunks_exact_mut(weight.len())) {
        for (value, taps) in row.iter_mut().zip(weight) {
            *value = taps[tap];
        }
    }
}

/// Transposes the weight from `[channels, 1, taps]` to `[taps, channels]`.
fn weight_by_tap<'a>(weight: &Tensor, scratch: &'a mut Scratch) -> Result<&'a [f32]> {
    let (channels, _, taps) = weight.dims3()?;
    let weight = &read::<f32>(weight)?[..];
    let by_tap = scratch.floats(weight.len());
    vectorized(
        here!(),
        #[inline(always)]
        || match taps {
            3 => transpose_taps::<3>(weight, by_tap),
            4 => transpose_taps::<4>(weight, by_tap),
            _ => {
                for (tap, row) in by_tap.chunks_exact_mut(channels).enumerate() {
                    row.iter_mut().zip(weight.chunks_exact(taps)).for_each(|(value, taps)| *value = taps[tap]);
                }
            }
        },
    );
    Ok(by_tap)
}

pub fn forward(x: &Tensor, filter: &Filter, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    with_precision!(x.dtype(), |T| forward_typed::<T>(x, filter, states, scan))
}

fn forward_typed<T: Precision>(x: &Tensor, filter: &Filter, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let sizes @ ConvolutionSizes { tokens, channels, dilation, history, .. } = filter.sizes(x)?;
    scan.check(tokens, table, history * channels)?;
    let mut weight_scratch = Scratch::take();
    let weight = weight_by_tap(&filter.weight, &mut weight_scratch)?;
    let x = &read::<T>(x)?[..];
    let states_guard = read::<f32>(table)?;
    let states = &states_guard[..];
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
                match scan.earlier(row, history - tap * dilation) {
                    (Predecessor::Row(row), _) => add_products(sums, weight, &x[row * channels..]),
                    (Predecessor::State(state), distance) => {
                        add_products(sums, weight, &states[stored_input(sizes, state, distance)..]);
                    }
                    (Predecessor::Nothing, _) => {}
                }
            }
            convert(sums, out);
        },
    );
    drop(states_guard);
    write::<f32>(table, |states| {
        store_states(x, sizes, states, scan);
        Ok(())
    })?;
    output
}

/// Returns where the table has the input that is `distance` tokens before the last one of a state.
#[inline(always)]
fn stored_input(sizes: ConvolutionSizes, state: usize, distance: usize) -> usize {
    ((state + 1) * sizes.history - 1 - distance) * sizes.channels
}

/// Writes the state after each chunk that has one. The oldest input goes first, so a decode step shifts its state in
/// place.
fn store_states<T: Precision>(x: &[T], sizes: ConvolutionSizes, states: &mut [f32], scan: &Scan) {
    let channels = sizes.channels;
    let states = SharedPtr(states.as_mut_ptr());
    let chunks = scan.chunks.par_iter().with_min_len(GRAIN.div_ceil(channels));
    chunks.for_each(|chunk| {
        let Some(to) = chunk.to else { return };
        for distance in (0..sizes.history).rev() {
            // SAFETY: the state is within the table, and no other chunk writes it or starts from it as a cached state.
            let out = unsafe { from_raw_parts_mut(states.at(stored_input(sizes, to, distance)), channels) };
            match scan.earlier(chunk.rows.end - 1, distance) {
                (Predecessor::Row(row), _) => vectorized(
                    here!(),
                    #[inline(always)]
                    || convert(&x[row * channels..], out),
                ),
                (Predecessor::State(state), beyond) => {
                    // SAFETY: the state is within the table. If any chunk writes it, it is this one, and then this
                    // input is newer than `out` and not yet overwritten.
                    let input = unsafe { from_raw_parts(states.at(stored_input(sizes, state, beyond)), channels) };
                    out.copy_from_slice(input);
                }
                (Predecessor::Nothing, _) => out.fill(0.0),
            }
        }
    });
}

pub fn backward(d: &Tensor, x: &Tensor, filter: &Filter, scan: &Scan, d_weight: Gradient) -> Result<Tensor> {
    with_precision!(x.dtype(), |T| backward_typed::<T>(d, x, filter, scan, d_weight))
}

fn backward_typed<T: Precision>(
    d: &Tensor,
    x: &Tensor,
    filter: &Filter,
    scan: &Scan,
    d_weight: Gradient,
) -> Result<Tensor> {
    let ConvolutionSizes { tokens, channels, taps, dilation, .. } = filter.sizes(x)?;
    require!(d.dims() == x.dims() && scan.tokens() == tokens && scan.has_no_cached_state());
    require!(d_weight.is_none_or(|d_weight| d_weight.dims() == filter.weight.dims()));
    let mut weight_scratch = Scratch::take();
    let weight = weight_by_tap(&filter.weight, &mut weight_scratch)?;
    let readers = scan.readers(taps, dilation);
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
