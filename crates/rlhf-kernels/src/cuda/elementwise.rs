//! Operations that make one pass over their data.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, Pointer, THREADS, columns, launch, pointer};
use crate::layout::running_totals;
use crate::types::Curve;
use crate::{Activation, AdamStep, Rope, Rotation, require};

/// For one tensor's sum of squares: enough to fill a GPU, and few enough for the host to add up.
const MOST_BLOCKS: usize = 512;

/// # Safety
/// There is a position for each row of the angles.
pub unsafe fn rotation(
    cuda: &Cuda,
    Rotation { cos, sin, .. }: &Rotation,
    Rope { frequencies, factor, .. }: &Rope,
    positions: Pointer,
) -> Result<()> {
    let (tokens, half) = cos.dims2()?;
    require!(sin.dims() == cos.dims() && frequencies.dims() == [half]);
    // SAFETY: the caller's promise, and the shapes above.
    unsafe {
        launch!(cuda, "rotation", Grid::chunks(tokens, half), cos, sin, frequencies, *factor, positions, tokens, half)
    }
}

pub fn rotate(
    cuda: &Cuda,
    x: &Tensor,
    &Rotation { ref cos, ref sin, head_size: size }: &Rotation,
    inverse: bool,
) -> Result<()> {
    let (tokens, width) = x.dims2()?;
    let half = cos.dim(1)?;
    require!(
        cos.dims() == [tokens, half] && sin.dims() == cos.dims() && width.is_multiple_of(size) && 2 * half <= size
    );
    let heads = width / size;
    let direction = if inverse { -1.0_f32 } else { 1.0 };
    // SAFETY: `x` is `[tokens × heads, size]`.
    unsafe {
        launch!(
            cuda,
            "rotate",
            Grid::chunks(tokens * heads, half),
            x,
            cos,
            sin,
            direction,
            heads,
            tokens * heads,
            size,
            half
        )
    }
}

fn curve(activation: Activation) -> [u64; 3] {
    let Curve { a, b, c, d, limit, shift } = activation.curve();
    bytemuck::cast([a, b, c, d, limit, shift])
}

/// `x` and `up` may be columns of one matrix.
pub fn activate(cuda: &Cuda, activation: Activation, out: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    require!(out.dims() == x.dims() && up.is_none_or(|up| up.dims() == x.dims() && up.stride() == x.stride()));
    let curve = curve(activation);
    let (rows, width) = x.dims2()?;
    let (x, stride) = columns(x)?;
    let up = up.map(columns).transpose()?.map(|(up, _)| up);
    // SAFETY: all are `[rows, width]`, and the inputs have this stride.
    unsafe { launch!(cuda, "activate", Grid::chunks(rows, width), out, x, up, curve, stride, rows, width) }
}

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
    // SAFETY: all have `count` elements.
    unsafe { launch!(cuda, "activate_backward", Grid::chunks(1, count), d, x, up, curve, count) }
}

pub fn sum_squares(cuda: &Cuda, tensors: &[&Tensor]) -> Result<Vec<f64>> {
    let starts = running_totals(tensors.iter().map(|x| Grid::chunks(1, x.elem_count()).blocks[0].min(MOST_BLOCKS)));
    let parts = starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize);
    let total = starts[tensors.len()];
    let sums = cuda.empty(total.max(1) as usize, DType::F64)?;
    for (&x, part) in tensors.iter().zip(parts.clone()) {
        let own = pointer(&sums.narrow(0, part.start, part.len())?, DType::F64)?;
        // SAFETY: there is a sum for each block.
        unsafe { launch!(cuda, "sum_squares", Grid::of(part.len(), THREADS), own, x, x.elem_count()) }?;
    }
    let sums: Vec<f64> = sums.to_vec1()?;
    Ok(parts.map(|part| sums[part].iter().sum()).collect())
}

pub fn adamw(cuda: &Cuda, weight: &Tensor, gradient: &Tensor, [m, v]: &[Tensor; 2], step: &AdamStep) -> Result<()> {
    require!([weight, gradient, m, v].iter().all(|x| x.dims() == weight.dims() && x.dtype() == DType::F32));
    let [scale, m_share, v_share, v_scale, epsilon, decay, rate] = step.factors();
    let count = weight.elem_count();
    // SAFETY: all have `count` elements.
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
            m_share,
            v_share,
            v_scale,
            epsilon,
            decay,
            rate,
            count
        )
    }
}
