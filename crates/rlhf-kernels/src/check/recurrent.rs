//! The cases for the convolution and the delta rule, both over a tree of shared prefixes and as a decode step.

use anyhow::Result;

use super::decoding::{PADDED, batch, unpadded_rows, zeros};
use super::{CheckInputs, Results};
use crate::{CacheKind, DeltaHeads, DeltaInput, DeltaParameterGradients, Filter, Kernels, Op, Predecessor, Scan};

/// Returns a tree with a sequence longer than one chunk, nested forks, and branches of one token. With `from_cache`,
/// two of its sequences start from the first two states of the table.
pub fn scan(inputs: &mut CheckInputs, from_cache: bool) -> Scan {
    let mut before = Vec::new();
    for (branch, lengths) in [66..70, 1..2, 2..9, 1..3, 1..9, 1..9].into_iter().enumerate() {
        let start = before.len();
        before.push(match branch {
            0 | 4 if from_cache => Predecessor::State(branch / 4),
            0 | 4 => Predecessor::Nothing,
            1 => Predecessor::Row(inputs.size(0..3)),
            _ => Predecessor::Row(inputs.size(start.saturating_sub(4)..start)),
        });
        before.extend((start..start + inputs.size(lengths) - 1).map(Predecessor::Row));
    }
    let wanted = [inputs.size(0..3), before.len() - 1];
    Scan::new(before, if from_cache { &wanted } else { &[] })
}

/// Two rounds in four have a dilation, with which the taps reach past the short branches of [`scan`].
fn filter(inputs: &mut CheckInputs, channels: usize, taps: usize) -> Result<Filter> {
    let dilation = [3, 1, 1, 3][inputs.round % 4];
    Ok(Filter { weight: inputs.floats(&[channels, 1, taps], 1.0)?, dilation })
}

pub fn convolve(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let scan = scan(inputs, true);
    let channels = inputs.width(1..300);
    let taps = inputs.size(2..6);
    let filter = filter(inputs, channels, taps)?;
    let width = (taps - 1) * filter.dilation * channels;
    let x = inputs.activations(&[scan.tokens(), channels], 2.0)?;
    let states = inputs.floats(&[scan.states(), width], 2.0)?;
    let packed = kernels.convolve(&x, &filter, &states, &scan)?;

    let batch = batch(kernels, inputs, CacheKind::State([width, 0]), 3)?;
    let out = zeros(kernels, channels)?;
    kernels.decode(&Op::Convolve { out: out.clone(), x: x.narrow(0, 0, PADDED)?, filter, cache: 1 }, &batch)?;
    Ok(vec![packed, states, unpadded_rows(&out)?, batch.tables[1][0].clone()])
}

pub fn convolve_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let scan = scan(inputs, false);
    let channels = inputs.width(1..300);
    let taps = inputs.size(2..6);
    let filter = filter(inputs, channels, taps)?;
    let d_weight = inputs.floats(&[channels, 1, taps], 1.0)?;
    let x = inputs.activations(&[scan.tokens(), channels], 2.0)?;
    let d = inputs.activations(&[scan.tokens(), channels], 2.0)?;
    let is_trainable = inputs.round % 4 != 2;
    let d_x = kernels.convolve_backward(&d, &x, &filter, &scan, is_trainable.then_some(&d_weight))?;
    Ok(vec![d_x, d_weight])
}

/// Among four rounds, one has keys of a realistic size, and one has such values.
fn delta_input(inputs: &mut CheckInputs, tokens: usize) -> Result<DeltaInput> {
    let [key, value, key_size, value_size] =
        [[2, 4, 16, 8], [1, 1, 128, 5], [1, 2, 7, 9], [1, 1, 12, 128]][inputs.round % 4];
    let heads = DeltaHeads { key, value, key_size, value_size };
    // In a real model one token can decay the state by e⁻⁴⁰, and one of the GPU's chunks by far more than float32's
    // range.
    let decays_fast = inputs.round.is_multiple_of(4) && !inputs.reference.device.is_cpu();
    Ok(DeltaInput {
        heads,
        qkv: inputs.activations(&[tokens, heads.width()], 4.0)?,
        interval: inputs.activations(&[tokens, value], 3.0)?,
        strength: inputs.activations(&[tokens, value], 3.0)?,
        log_rate: (inputs.floats(&[value], 1.5)? + if decays_fast { 1.5 } else { -1.5 })?,
        interval_bias: inputs.floats(&[value], 1.0)?,
    })
}

pub fn delta_rule(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let scan = scan(inputs, true);
    let input = delta_input(inputs, scan.tokens())?;
    let step = delta_input(inputs, PADDED)?;
    let heads = input.heads;
    let states = inputs.floats(&[scan.states(), input.heads.state_width()], 1.0)?;
    let packed = kernels.delta_rule(&input, &states, &scan)?;

    let batch = batch(kernels, inputs, CacheKind::State([1, heads.state_width()]), 3)?;
    let out = zeros(kernels, heads.value_width())?;
    kernels.decode(&Op::DeltaRule { out: out.clone(), input: step, cache: 1 }, &batch)?;
    Ok(vec![packed, states, unpadded_rows(&out)?, batch.tables[1][1].clone()])
}

pub fn delta_rule_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let scan = scan(inputs, false);
    let input = delta_input(inputs, scan.tokens())?;
    let d = inputs.activations(&[scan.tokens(), input.heads.value_width()], 1.0)?;
    let d_log_rate = inputs.floats(&[input.heads.value], 9.0)?;
    let d_interval_bias = inputs.floats(&[input.heads.value], 9.0)?;
    let is_trainable = inputs.round % 4 != 2;
    let gradients = DeltaParameterGradients {
        log_rate: is_trainable.then_some(&d_log_rate),
        interval_bias: is_trainable.then_some(&d_interval_bias),
    };
    let d_input = kernels.delta_rule_backward(&d, &input, &scan, gradients)?;
    Ok(vec![d_input.qkv, d_input.interval, d_input.strength, d_log_rate, d_interval_bias])
}
