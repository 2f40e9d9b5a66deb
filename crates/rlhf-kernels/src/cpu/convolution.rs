//! The short causal convolution, over a tree of prefixes.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::element::{Element, Precision, convert, with_precision};
use super::elementwise::scatter;
use super::memory::{Scratch, from_rows, read, write};
use crate::recurrent::convolved_sizes;
use crate::{Before, Gradient, Scan, require};

/// In a task of the weight's gradient.
const CHANNELS: usize = 256;

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[impl Element], b: &[impl Element]) {
    for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
        *sum = a.widen().mul_add(b.widen(), *sum);
    }
}

/// `[taps, channels]`
fn by_tap(weight: &Tensor) -> Result<Vec<f32>> {
    let taps = weight.dim(2)?;
    let weight = read::<f32>(weight)?;
    Ok((0..taps).flat_map(|tap| weight[tap..].iter().step_by(taps).copied()).collect())
}

pub fn forward(x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    with_precision!(x.dtype(), |T| forward_in::<T>(x, weight, states, scan))
}

fn forward_in<T: Precision>(x: &Tensor, weight: &Tensor, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    scan.check(tokens, table, (taps - 1) * channels)?;
    let (ends, targets): (Vec<usize>, Vec<u32>) =
        scan.runs.iter().filter_map(|run| Some((run.rows.end - 1, run.to? as u32))).unzip();
    let weight = by_tap(weight)?;
    let x = read::<T>(x)?;
    let held = read::<f32>(table)?;
    let x = &x[..];
    let states = &held[..];
    let in_state = |state: usize, further: usize| &states[((state + 1) * (taps - 1) - 1 - further) * channels..];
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
                    (Before::Row(row), _) => add_products(sums, weight, &x[row * channels..]),
                    (Before::State(state), further) => add_products(sums, weight, in_state(state, further)),
                    (Before::Nothing, _) => {}
                }
            }
            convert(sums, out);
        },
    );
    let after = from_rows::<f32>(
        here!(),
        (ends.len(), (taps - 1) * channels),
        channels,
        #[inline(always)]
        |at, out| match scan.earlier(ends[at / (taps - 1)], taps - 2 - at % (taps - 1)) {
            (Before::Row(row), _) => convert(&x[row * channels..], out),
            (Before::State(state), further) => convert(in_state(state, further), out),
            (Before::Nothing, _) => {}
        },
    )?;
    drop(held);
    scatter(table, &targets, &after).and(output)
}

pub fn backward(d: &Tensor, x: &Tensor, weight: &Tensor, scan: &Scan, d_weight: Gradient) -> Result<Tensor> {
    with_precision!(x.dtype(), |T| backward_in::<T>(d, x, weight, scan, d_weight))
}

fn backward_in<T: Precision>(d: &Tensor, x: &Tensor, weight: &Tensor, scan: &Scan, sum: Gradient) -> Result<Tensor> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    require!(d.dims() == x.dims() && scan.tokens() == tokens && scan.is_whole());
    require!(sum.is_none_or(|sum| sum.dims() == weight.dims()));
    let weight = by_tap(weight)?;
    let readers = scan.readers(taps);
    let d = read::<T>(d)?;
    let x = read::<T>(x)?;
    let d = &d[..];
    let x = &x[..];
    let add_to_weight = |(task, d_weight): (usize, &mut [f32])| {
        let first = task * CHANNELS;
        let count = d_weight.len() / taps;
        let mut sums = vec![0.0; d_weight.len()];
        vectorized(
            here!(),
            #[inline(always)]
            || {
                for (read, readers) in readers.iter().enumerate() {
                    for &[row, tap] in readers {
                        let sums = &mut sums[tap * count..][..count];
                        add_products(sums, &d[row * channels + first..], &x[read * channels + first..]);
                    }
                }
            },
        );
        d_weight.iter_mut().enumerate().for_each(|(at, d)| *d += sums[at % taps * count + at / taps]);
    };
    if let Some(sum) = sum {
        write::<f32>(sum, |sum| {
            sum.par_chunks_mut(CHANNELS * taps).enumerate().for_each(add_to_weight);
            Ok(())
        })?;
    }
    from_rows::<T>(
        here!(),
        (tokens, channels),
        channels,
        #[inline(always)]
        |read, d_x| {
            let mut scratch = Scratch::take();
            let sums = scratch.floats(channels);
            sums.fill(0.0);
            for &[row, tap] in &readers[read] {
                add_products(sums, &weight[tap * channels..], &d[row * channels..]);
            }
            convert(sums, d_x);
        },
    )
}
