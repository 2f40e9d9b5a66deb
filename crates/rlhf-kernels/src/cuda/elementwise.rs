//! Launches the memory-bound kernels of `elementwise.cuh`: rotary embeddings, activations and the optimizer.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, Pointer, THREADS, launch, pointer, strided_buffer};
use crate::activation::Curve;
use crate::layout::running_totals;
use crate::{Activation, AdamStep, Rope, Rotation, require};

/// The most blocks for one tensor's sum of squares. This fills a GPU, and leaves few partial sums for the host to add.
const MAX_REDUCTION_BLOCKS: usize = 512;

/// Computes the cosines and sines of a rotary embedding.
///
/// # Safety
/// `positions` must have an entry for each row of the cosines.
pub unsafe fn rotation(
    cuda: &Cuda,
    Rotation { cos, sin, .. }: &Rotation,
    Rope { frequencies, factor, delay, temperature, .. }: &Rope,
    positions: Pointer,
) -> Result<()> {
    let (tokens, half) = cos.dims2()?;
    require!(sin.dims() == cos.dims() && frequencies.dims() == [half]);
    // SAFETY: the caller guarantees the positions, and the other shapes are checked above.
    unsafe {
        launch!(
            cuda,
            "rotation",
            Grid::chunks(tokens, half),
            cos,
            sin,
            frequencies,
            *factor,
            *delay,
            temperature.beta,
            temperature.period,
            positions,
            tokens,
            half
        )
    }
}

/// Applies a rotary embedding in place to each head of `x`. The inverse rotation is the backward pass.
pub fn rotate(cuda: &Cuda, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
    let Rotation { cos, sin, .. } = rotation;
    let size = rotation.head_size;
    let (tokens, width) = x.dims2()?;
    let half = cos.dim(1)?;
    require!(
        cos.dims() == [tokens, half] && sin.dims() == cos.dims() && width.is_multiple_of(size) && 2 * half <= size
    );
    let heads = width / size;
    let direction = if inverse { -1.0_f32 } else { 1.0 };
    let rows = tokens * heads;
    // SAFETY: `x` is `[rows, size]`.
    unsafe { launch!(cuda, "rotate", Grid::chunks(rows, half), x, cos, sin, direction, heads, rows, size, half) }
}

/// Encodes the kernels' `Curve` struct.
fn curve(activation: Activation) -> [u64; 4] {
    let Curve { form, a, b, c, d, limit, shift } = activation.curve();
    let [first, second, third] = bytemuck::cast([a, b, c, d, limit, shift]);
    [form as u64, first, second, third]
}

/// Applies an activation function. `x` and `up` may be ranges of the columns of one matrix.
pub fn activate(cuda: &Cuda, activation: Activation, out: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    require!(out.dims() == x.dims() && up.is_none_or(|up| up.dims() == x.dims() && up.stride() == x.stride()));
    let curve = curve(activation);
    let (rows, width) = x.dims2()?;
    let (x, stride) = strided_buffer(x)?;
    let up = up.map(strided_buffer).transpose()?.map(|(up, _)| up);
    // SAFETY: every tensor is `[rows, width]`, and both inputs have this stride.
    unsafe { launch!(cuda, "activate", Grid::chunks(rows, width), out, x, up, curve, stride, rows, width) }
}

/// Replaces `d` with the gradient of `x`, and `up` with its own gradient.
pub fn activate_backward(
    cuda: &Cuda,
    activation: Activation,
    d: &Tensor,
    x: &Tensor,
    up: Option<&Tensor>,
) -> Result<()> {
    require!(d.dims() == x.dims() && up.is_none_or(|up| up.dims() == x.dims()));
    let curve = curve(activation);
    let count = x.elem_count();
    // SAFETY: every tensor has `count` elements.
    unsafe { launch!(cuda, "activate_backward", Grid::chunks(1, count), d, x, up, curve, count) }
}

/// Returns `Σ x²` for each tensor, with a single download.
pub fn sum_squares(cuda: &Cuda, tensors: &[&Tensor]) -> Result<Vec<f64>> {
    let starts =
        running_totals(tensors.iter().map(|x| Grid::chunks(1, x.elem_count()).blocks[0].min(MAX_REDUCTION_BLOCKS)));
    let parts = starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize);
    let total = starts[tensors.len()];
    let sums = cuda.empty(total.max(1) as usize, DType::F64)?;
    for (&x, part) in tensors.iter().zip(parts.clone()) {
        let block_sums = pointer(&sums.narrow(0, part.start, part.len())?, DType::F64)?;
        // SAFETY: each block has its own element of `block_sums`.
        unsafe { launch!(cuda, "sum_squares", Grid::new(part.len(), THREADS), block_sums, x, x.elem_count()) }?;
    }
    let sums: Vec<f64> = sums.to_vec1()?;
    Ok(parts.map(|part| sums[part].iter().sum()).collect())
}

pub fn adamw(cuda: &Cuda, weight: &Tensor, gradient: &Tensor, [m, v]: &[Tensor; 2], step: &AdamStep) -> Result<()> {
    require!([weight, gradient, m, v].iter().all(|x| x.dims() == weight.dims() && x.dtype() == DType::F32));
    let [scale, one_minus_beta1, one_minus_beta2, v_scale, epsilon, decay, rate] = step.factors();
    let count = weight.elem_count();
    // SAFETY: every tensor has `count` elements.
    unsafe {
        launch!(
            cuda,
            "adamw",
            Grid::chunks(1, count),
            weight,
            gradient,
            m,
            v,
            scale,
            one_minus_beta1,
            one_minus_beta2,
            v_scale,
            epsilon,
            decay,
            rate,
            count
        )
    }
}
