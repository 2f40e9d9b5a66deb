//! The cases for Mamba-2's selective scan, both over a tree of shared prefixes and as a decode step.

use anyhow::Result;

use super::decoding::{PADDED, batch, unpadded_rows, zeros};
use super::recurrent::scan;
use super::{CheckInputs, Results};
use crate::{CacheKind, Kernels, MambaHeads, MambaInput, MambaParameterGradients, Op, Scan};

/// Among four rounds, one has a state of a realistic size, and one has wide heads whose state takes several of
/// the GPU's tiles each way. Two clamp Δ at both ends.
fn mamba_input(inputs: &mut CheckInputs, tokens: usize) -> Result<MambaInput> {
    let wide = [80, 64, 131][inputs.round / 4 % 3];
    // The tolerance is relative to a result's largest value. With one head, a parameter's gradient would be a single
    // sum, which can cancel to far less than its terms.
    let [heads, size, groups, state_size] =
        [[4, 12, 2, 16], [3, 5, 1, 128], [2, 19, 1, 7], [2, wide, 1, 66]][inputs.round % 4];
    let sizes = MambaHeads { heads, size, groups, state_size };
    // In a real model some heads forget within a token, and others remember for many chunks.
    let mean_log_rate = [1.5, -4.0, -1.5, -3.0][inputs.round % 4];
    Ok(MambaInput {
        heads: sizes,
        xbc: inputs.activations(&[tokens, sizes.width()], 2.0)?,
        interval: inputs.activations(&[tokens, heads], 3.0)?,
        log_rate: (inputs.floats(&[heads], 1.5)? + mean_log_rate)?,
        interval_bias: inputs.floats(&[heads], 1.0)?,
        skip: inputs.floats(&[heads], 2.0)?,
        interval_limits: if inputs.round_bit(1) { [0.2, 1.5] } else { [0.0, f32::INFINITY] },
    })
}

pub fn selective_scan(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let scan = scan(inputs, true);
    let input = mamba_input(inputs, scan.tokens())?;
    let step = mamba_input(inputs, PADDED)?;
    let heads = input.heads;
    let states = inputs.floats(&[scan.states(), heads.state_width()], 1.0)?;
    let packed = kernels.selective_scan(&input, &states, &scan)?;

    // A decode step that is composed of other kernels passes a scan whose states are updated in place.
    let stepped_states = inputs.floats(&[2, heads.state_width()], 1.0)?;
    let stepped = kernels.selective_scan(&mamba_input(inputs, 1)?, &stepped_states, &Scan::steps(&[1]))?;

    let batch = batch(kernels, inputs, CacheKind::State([1, heads.state_width()]), 3)?;
    let out = zeros(kernels, heads.inner_width())?;
    kernels.decode(&Op::SelectiveScan { out: out.clone(), input: step, cache: 1 }, &batch)?;
    Ok(vec![packed, states, stepped, stepped_states, unpadded_rows(&out)?, batch.tables[1][1].clone()])
}

pub fn selective_scan_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let scan = scan(inputs, false);
    let input = mamba_input(inputs, scan.tokens())?;
    let d = inputs.activations(&[scan.tokens(), input.heads.inner_width()], 1.0)?;
    let d_log_rate = inputs.floats(&[input.heads.heads], 9.0)?;
    let d_interval_bias = inputs.floats(&[input.heads.heads], 9.0)?;
    let d_skip = inputs.floats(&[input.heads.heads], 9.0)?;
    let is_trainable = inputs.round % 4 != 2;
    let gradients = MambaParameterGradients {
        log_rate: is_trainable.then_some(&d_log_rate),
        interval_bias: is_trainable.then_some(&d_interval_bias),
        skip: is_trainable.then_some(&d_skip),
    };
    let d_input = kernels.selective_scan_backward(&d, &input, &scan, gradients)?;
    Ok(vec![d_input.xbc, d_input.interval, d_log_rate, d_interval_bias, d_skip])
}
