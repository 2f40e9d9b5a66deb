//! The cases for hyper-connections, both over a packed batch and as a decode step.

use super::decoding::any_batch;
use super::{CheckInputs, Results};
use crate::{Kernels, Op};

/// Returns `[rows, streams, width]`.
fn sizes(inputs: &mut CheckInputs) -> [usize; 3] {
    [inputs.size(2..70), [4, 1, 3, 4][inputs.round % 4], inputs.hidden(1..400)]
}

pub fn gated_mean(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let [rows, streams, width] = sizes(inputs);
    let gate = inputs.activations(&[rows, streams * width], if inputs.round_bit(1) { 200.0 } else { 4.0 })?;
    let x = inputs.activations(gate.dims(), 2.0)?;
    let packed = kernels.gated_mean(&gate, &x, streams)?;
    let out = packed.zeros_like()?;
    kernels.decode(&Op::GatedMean { out: out.clone(), gate, x, streams }, &any_batch(kernels, inputs)?)?;
    Ok(vec![packed, out])
}

pub fn broadcast_streams(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let [rows, streams, width] = sizes(inputs);
    let x = inputs.activations(&[rows, width], 2.0)?;
    let weights = inputs.floats(&[if inputs.round_bit(1) { 1 } else { rows }, streams], 2.0)?;
    let residual = Some(inputs.activations(&[rows, streams * width], 2.0)?);
    let packed = kernels.broadcast_streams(&x, &weights, None)?;
    let out = packed.zeros_like()?;
    kernels.decode(&Op::BroadcastStreams { out: out.clone(), x, weights, residual }, &any_batch(kernels, inputs)?)?;
    Ok(vec![packed, out])
}

pub fn dot_streams(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let [rows, streams, width] = sizes(inputs);
    let x = inputs.activations(&[rows, streams * width], 2.0)?;
    let y = inputs.activations(&[rows, width], 2.0)?;
    let packed = kernels.dot_streams(&x, &y)?;
    let out = packed.zeros_like()?;
    kernels.decode(&Op::DotStreams { out: out.clone(), x, y }, &any_batch(kernels, inputs)?)?;
    Ok(vec![packed, out])
}
