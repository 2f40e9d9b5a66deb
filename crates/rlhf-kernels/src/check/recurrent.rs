//! The cases for the convolution and the delta rule: over a tree of prefixes, and as a step of decoding.

use anyhow::Result;

use super::decoding::{PADDED, batch, real_rows, zeros};
use super::{Inputs, Results};
use crate::{Before, Cache, DeltaHeads, DeltaInput, DeltaParameterGradients, Heads, Kernels, Op, Scan};

/// A tree with a sequence longer than a run, forks of forks, and branches of one token. With `given`, the first two
/// states of the table are where two of its sequences start.
fn scan(s: &mut Inputs, given: bool) -> Scan {
    let mut before = Vec::new();
    for (branch, lengths) in [66..70, 1..2, 2..9, 1..3, 1..9, 1..9].into_iter().enumerate() {
        let start = before.len();
        before.push(match branch {
            0 | 4 if given => Before::State(branch / 4),
            0 | 4 => Before::Nothing,
            1 => Before::Row(s.size(0..3)),
            _ => Before::Row(s.size(start.saturating_sub(4)..start)),
        });
        before.extend((start..start + s.size(lengths) - 1).map(Before::Row));
    }
    let wanted = [s.size(0..3), before.len() - 1];
    Scan::new(before, if given { &wanted } else { &[] })
}

pub fn convolve(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let scan = scan(s, true);
    let channels = s.width(1..300);
    let taps = s.size(2..6);
    let weight = s.floats(&[channels, 1, taps], 1.0)?;
    let width = (taps - 1) * channels;
    let x = s.activations(&[scan.tokens(), channels], 2.0)?;
    let states = s.floats(&[scan.states(), width], 2.0)?;
    let packed = kernels.convolve(&x, &weight, &states, &scan)?;

    let batch = batch(kernels, s, Heads::new(1, 1, 8), Cache::State([width, 0]), 3)?;
    let out = zeros(kernels, channels)?;
    kernels.decode(&Op::Convolve { out: out.clone(), x: x.narrow(0, 0, PADDED)?, weight, layer: 1 }, &batch)?;
    Ok(vec![packed, states, real_rows(&out)?, batch.cache[1][0].clone()])
}

pub fn convolve_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let scan = scan(s, false);
    let channels = s.width(1..300);
    let taps = s.size(2..6);
    let weight = s.floats(&[channels, 1, taps], 1.0)?;
    let d_weight = s.floats(&[channels, 1, taps], 1.0)?;
    let x = s.activations(&[scan.tokens(), channels], 2.0)?;
    let d = s.activations(&[scan.tokens(), channels], 2.0)?;
    Ok(vec![kernels.convolve_backward(&d, &x, &weight, &scan, Some(&d_weight).filter(|_| s.round % 4 != 2))?, d_weight])
}

/// Of four rounds, one has keys of a real size, and one such values.
fn delta_input(s: &mut Inputs, tokens: usize) -> Result<DeltaInput> {
    let [key, value, key_size, value_size] =
        [[2, 4, 16, 8], [1, 1, 128, 5], [1, 2, 7, 9], [1, 1, 12, 128]][s.round % 4];
    let heads = DeltaHeads { key, value, key_size, value_size };
    // In a real model one token can decay the state by e⁻⁴⁰, and a GPU's chunk by far more than a float holds.
    let decays_fast = s.round.is_multiple_of(4) && !s.reference.device.is_cpu();
    Ok(DeltaInput {
        heads,
        qkv: s.activations(&[tokens, heads.width()], 4.0)?,
        interval: s.activations(&[tokens, value], 3.0)?,
        strength: s.activations(&[tokens, value], 3.0)?,
        log_rate: (s.floats(&[value], 1.5)? + if decays_fast { 1.5 } else { -1.5 })?,
        interval_bias: s.floats(&[value], 1.0)?,
    })
}

pub fn delta_rule(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let scan = scan(s, true);
    let input = delta_input(s, scan.tokens())?;
    let step = delta_input(s, PADDED)?;
    let heads = input.heads;
    let states = s.floats(&[scan.states(), input.heads.state_width()], 1.0)?;
    let packed = kernels.delta_rule(&input, &states, &scan)?;

    let batch = batch(kernels, s, Heads::new(1, 1, 8), Cache::State([1, heads.state_width()]), 3)?;
    let out = zeros(kernels, heads.value_width())?;
    kernels.decode(&Op::DeltaRule { out: out.clone(), input: step, layer: 1 }, &batch)?;
    Ok(vec![packed, states, real_rows(&out)?, batch.cache[1][1].clone()])
}

pub fn delta_rule_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let scan = scan(s, false);
    let input = delta_input(s, scan.tokens())?;
    let d = s.activations(&[scan.tokens(), input.heads.value_width()], 1.0)?;
    let d_log_rate = s.floats(&[input.heads.value], 9.0)?;
    let d_interval_bias = s.floats(&[input.heads.value], 9.0)?;
    let is_trainable = s.round % 4 != 2;
    let gradients = DeltaParameterGradients {
        log_rate: is_trainable.then_some(&d_log_rate),
        interval_bias: is_trainable.then_some(&d_interval_bias),
    };
    let d_input = kernels.delta_rule_backward(&d, &input, &scan, gradients)?;
    Ok(vec![d_input.qkv, d_input.interval, d_input.strength, d_log_rate, d_interval_bias])
}
