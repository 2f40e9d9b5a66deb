//! The case for GEMMs with quantized weights.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rand::Rng;

use super::decoding::any_batch;
use super::{CheckInputs, Results};
use crate::{Kernels, Op, Quantization, Stack};

const GROUPS: usize = 3;

/// Covers each format in the forward and the backward pass, for one matrix and for a stack of experts, in a packed
/// batch and in a decode step.
pub fn matmul_quantized(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let format = if inputs.round_bit(0) { Quantization::Int4 } else { Quantization::Int8 };
    // The tensor-core kernels need rows of a multiple of 32 elements, which every real model has.
    let row_length = if inputs.round_bit(1) { inputs.size(1..200) } else { 32 * inputs.size(1..7) };
    let group_rows = inputs.size(1..40);
    let matrix = unequal_rows(inputs, GROUPS * group_rows, row_length)?;
    let weight = format.quantize(&matrix)?.to_device(kernels.device())?;
    let stack = Stack::new(weight.clone(), GROUPS);
    let batch = any_batch(kernels, inputs)?;
    let precision = kernels.precision();
    let zeros = |rows: usize, columns: usize| Tensor::zeros((rows, columns), precision, kernels.device());

    let mut results = Vec::new();
    for rows in [GROUPS, 96] {
        let x = signs(kernels, inputs, rows, row_length)?;
        results.push(kernels.matmul(&x, &weight.t()?, precision)?);
        let d_x = x.copy()?;
        kernels.matmul_add(&d_x, 0.5, &signs(kernels, inputs, rows, GROUPS * group_rows)?, &weight)?;
        let starts = [0, 1, 1, rows];
        results.extend([d_x, kernels.matmul_groups(None, &x, &stack.t(), &starts)?]);

        let c = zeros(rows, GROUPS * group_rows)?;
        kernels.decode(&Op::Matmul { c: c.clone(), a: x.clone(), b: weight.t()? }, &batch)?;
        results.push(c);
        for (a, b) in [(x, stack.t()), (signs(kernels, inputs, rows, group_rows)?, stack.clone())] {
            let c = zeros(rows, b.dims()[1])?;
            kernels.decode(&Op::MatmulGroups { c: c.clone(), a, b, bias: None, starts: None }, &batch)?;
            results.push(c);
        }
    }
    Ok(results)
}

/// Returns a random matrix on the host, in which the largest magnitude of a row is 1 or ½.
///
/// The CPU's int8 GEMM rounds activations to int16. With such rows and with [`signs`], that rounding is exact.
fn unequal_rows(inputs: &mut CheckInputs, rows: usize, columns: usize) -> Result<Tensor> {
    let mut values = Vec::with_capacity(rows * columns);
    for _ in 0..rows {
        let largest: f32 = if inputs.rng.random() { 1.0 } else { 0.5 };
        values.push(largest);
        values.extend((1..columns).map(|_| inputs.rng.random_range(-largest..largest)));
    }
    Ok(Tensor::from_vec(values, (rows, columns), &Device::Cpu)?)
}

/// Returns activations that are each -1, 0 or 1.
fn signs(kernels: &dyn Kernels, inputs: &mut CheckInputs, rows: usize, columns: usize) -> Result<Tensor> {
    let values = (0..rows * columns).map(|_| f32::from(inputs.rng.random_range(-1_i8..=1)));
    let signs = Tensor::from_iter(values, &Device::Cpu)?.reshape((rows, columns))?;
    Ok(signs.to_dtype(kernels.precision())?.to_device(kernels.device())?)
}
