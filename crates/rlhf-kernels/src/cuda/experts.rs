//! A mixture of experts: routing, sorting, decoding's grouped products, and the weighted sum.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, THREADS, WARP, address, floats, launch, pointer, words};
use crate::experts::combined_sizes;
use crate::{Indices, Kernels, Routes, Routing, Scoring, Stack, require};

/// `Routing`
fn described(routing: &Routing, experts: usize) -> Result<[u64; 5]> {
    let Routing { chosen, scoring, normalises, scale, sets, open_sets, .. } = *routing;
    let sizes = [experts, chosen, (scoring == Scoring::Softmax).into(), normalises.into(), sets, open_sets];
    let [a, b, c] = bytemuck::cast(sizes.map(|size| size as u32));
    Ok([floats(routing.bias.as_ref(), experts)?.0, a, b, c, scale.to_bits().into()])
}

pub fn route(cuda: &Cuda, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
    let shape = (routing.sizes(logits, given)?.0, routing.chosen);
    let routes = Routes { experts: cuda.empty(shape, DType::U32)?, weights: cuda.empty(shape, DType::F32)? };
    route_into(cuda, &routes, logits, routing, given).map(|()| routes)
}

pub fn route_into(cuda: &Cuda, to: &Routes, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<()> {
    let (tokens, count) = routing.sizes(logits, Some(&to.experts))?;
    let pairs = tokens * routing.chosen;
    let (experts, weights) = (words(Some(&to.experts), pairs)?, floats(Some(&to.weights), pairs)?);
    let (logits, given, routing) = (pointer(logits, DType::F32)?, words(given, pairs)?, described(routing, count)?);
    // SAFETY: the shapes are checked above, and so is that the scores fit in shared memory.
    unsafe { launch!(cuda, "route", Grid::of(tokens, WARP), experts, weights, logits, given, routing) }
}

pub fn route_backward(cuda: &Cuda, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
    let ((tokens, count), d_logits) = (routing.sizes(logits, Some(experts))?, cuda.empty(logits.shape(), DType::F32)?);
    let [to, logits] = [&d_logits, logits].map(|x| pointer(x, DType::F32));
    let (d, experts) = (floats(Some(d), experts.elem_count())?, pointer(experts, DType::U32)?);
    // SAFETY: as in `route_into`.
    unsafe {
        launch!(cuda, "route_backward", Grid::of(tokens, WARP), to?, d, logits?, experts, described(routing, count)?)
    }?;
    Ok(d_logits)
}

/// # Safety
/// Each of the `experts` is below the count of groups in `starts`, when the kernels run.
pub unsafe fn dispatch(cuda: &Cuda, [out, places, starts]: [&Tensor; 3], x: &Tensor, experts: &Tensor) -> Result<()> {
    let (((tokens, width), chosen), groups) = ((x.dims2()?, experts.dim(1)?), starts.elem_count() - 1);
    let pairs = tokens * chosen;
    require!(out.dims() == [pairs, width]);
    let (places, experts, starts) =
        (words(Some(places), pairs)?, words(Some(experts), pairs)?, pointer(starts, DType::U32)?);
    // SAFETY: the shapes are checked above, and by the caller's promise every pair gets a place.
    unsafe {
        launch!(cuda, "sort_pairs", Grid::of(groups, THREADS), places, starts, experts, pairs)?;
        launch!(cuda, "dispatch", Grid::chunks(pairs, width), out, x, places, chosen, pairs, width)
    }
}

/// # Safety
/// The `starts` are in order and within the rows of `a`, when the kernel runs.
pub unsafe fn matmul_groups(
    cuda: &Cuda,
    [c, a]: [&Tensor; 2],
    b: &Stack,
    bias: Option<&Tensor>,
    starts: Option<&Tensor>,
) -> Result<()> {
    let ([terms, columns], rows, (height, width)) = (b.dims(), a.dim(0)?, b.matrix.dims2()?);
    require!(a.dims() == [rows, terms] && c.dims() == [rows, columns] && b.rows.end <= height / b.groups);
    require!([a, &b.matrix].iter().all(|x| x.dtype() == cuda.precision() && x.is_contiguous()));
    let (first, is_bf16) = (address(&b.matrix.narrow(0, b.rows.start, 1)?)?, a.dtype() == DType::BF16);
    let [term_stride, column_stride] = if b.is_transposed { [1, width] } else { [width, 1] };
    let stack = [first as usize, is_bf16.into(), height / b.groups * width, term_stride, column_stride, terms, columns];
    let groups = [words(starts, b.groups + 1)?.0, (rows / b.groups) as u64, floats(bias, b.groups * columns)?.0];
    let (stack, threads) = (stack.map(|word| word as u64), 4 * WARP);
    let is_fast = is_bf16 && b.is_transposed && terms.is_multiple_of(32) && (first | address(a)?).is_multiple_of(16);
    let grid = Grid { blocks: [columns.div_ceil(if is_fast { threads / 2 } else { threads }), b.groups], threads };
    // SAFETY: the shapes and the alignment are checked above, and the caller promises the rest.
    unsafe {
        launch!(cuda, if is_fast { "matmul_groups_fast" } else { "matmul_groups_any" }, grid, c, a, stack, groups)
    }
}

pub fn combine(cuda: &Cuda, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let [tokens, _, width] = combined_sizes(x, places, weights)?;
    let out = cuda.empty((tokens, width), x.dtype())?;
    // SAFETY: the places are checked above.
    unsafe { combine_into(cuda, &out, x, Some(places.tensor(cuda.device())?), weights) }.map(|()| out)
}

/// # Safety
/// The `places` are within the rows of `x`, when the kernel runs.
pub unsafe fn combine_into(
    cuda: &Cuda,
    out: &Tensor,
    x: &Tensor,
    places: Option<&Tensor>,
    weights: &Tensor,
) -> Result<()> {
    let ((tokens, chosen), width) = (weights.dims2()?, x.dim(1)?);
    require!(out.dims() == [tokens, width] && x.dim(0)? == tokens * chosen);
    let (places, weights) = (words(places, tokens * chosen)?, pointer(weights, DType::F32)?);
    // SAFETY: the shapes are checked above, and the caller promises the rest.
    unsafe { launch!(cuda, "combine", Grid::chunks(tokens, width), out, x, places, weights, chosen, tokens, width) }
}

pub fn combine_backward(cuda: &Cuda, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let ([tokens, chosen, width], pairs) = (combined_sizes(x, places, weights)?, places.len());
    require!(d.dims() == [tokens, width]);
    let (d_weights, grid) =
        (cuda.empty(weights.shape(), DType::F32)?, Grid::of(pairs.div_ceil(THREADS / WARP), THREADS));
    let [to, weights] = [&d_weights, weights].map(|x| pointer(x, DType::F32));
    // SAFETY: the shapes and the places are checked above.
    unsafe {
        launch!(cuda, "combine_backward", grid, to?, d, x, cuda.indices(places)?, weights?, chosen, pairs, width)
    }?;
    Ok(d_weights)
}
