//! The CUDA kernels for MoE routing, dispatch and combine.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, THREADS, WARP, f32_pointer, launch, pointer, u32_pointer};
use crate::experts::combined_sizes;
use crate::{Indices, Kernels, Routes, Routing, Scoring, require};

/// Packs `routing` into the words of the `Routing` struct that the kernels take.
fn routing_argument(routing: &Routing, experts: usize) -> Result<[u64; 6]> {
    let Routing { top_k, scoring, normalises, scale, expert_groups, top_groups, .. } = *routing;
    let sizes = [experts, top_k, (scoring == Scoring::Softmax).into(), normalises.into(), expert_groups, top_groups];
    let [a, b, c] = bytemuck::cast(sizes.map(|size| size as u32));
    let bias = f32_pointer(routing.bias.as_ref(), experts)?;
    let expert_scales = f32_pointer(routing.expert_scales.as_ref(), experts)?;
    Ok([bias.0, expert_scales.0, a, b, c, scale.to_bits().into()])
}

pub fn route(cuda: &Cuda, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
    let shape = (routing.sizes(logits, given)?.0, routing.top_k);
    let routes = Routes { experts: cuda.empty(shape, DType::U32)?, weights: cuda.empty(shape, DType::F32)? };
    route_into(cuda, &routes, logits, routing, given)?;
    Ok(routes)
}

pub fn route_into(cuda: &Cuda, to: &Routes, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<()> {
    let (tokens, count) = routing.sizes(logits, Some(&to.experts))?;
    let pairs = tokens * routing.top_k;
    let experts = u32_pointer(Some(&to.experts), pairs)?;
    let weights = f32_pointer(Some(&to.weights), pairs)?;
    let logits = pointer(logits, DType::F32)?;
    let given = u32_pointer(given, pairs)?;
    let routing = routing_argument(routing, count)?;
    // SAFETY: the shapes are checked above, and so is that the scores fit in shared memory.
    unsafe { launch!(cuda, "route", Grid::new(tokens, WARP), experts, weights, logits, given, routing) }
}

pub fn route_backward(cuda: &Cuda, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
    let (tokens, count) = routing.sizes(logits, Some(experts))?;
    let d_logits = cuda.empty(logits.shape(), DType::F32)?;
    let out = pointer(&d_logits, DType::F32)?;
    let logits = pointer(logits, DType::F32)?;
    let d = f32_pointer(Some(d), experts.elem_count())?;
    let experts = pointer(experts, DType::U32)?;
    // SAFETY: as in `route_into`.
    unsafe {
        launch!(
            cuda,
            "route_backward",
            Grid::new(tokens, WARP),
            out,
            d,
            logits,
            experts,
            routing_argument(routing, count)?
        )
    }?;
    Ok(d_logits)
}

/// Implements [`Op::Dispatch`](crate::Op::Dispatch).
pub fn dispatch(
    cuda: &Cuda,
    out: &Tensor,
    places: &Tensor,
    starts: &Tensor,
    x: &Tensor,
    experts: &Tensor,
    first_expert: usize,
) -> Result<()> {
    let (tokens, width) = x.dims2()?;
    let top_k = experts.dim(1)?;
    let groups = starts.elem_count() - 1;
    let pairs = tokens * top_k;
    require!(out.dims() == [pairs, width]);
    let places = u32_pointer(Some(places), pairs)?;
    let experts = u32_pointer(Some(experts), pairs)?;
    let starts = pointer(starts, DType::U32)?;
    // SAFETY: the shapes are checked above, and every pair gets a place among the pairs, or none.
    unsafe {
        launch!(cuda, "sort_pairs", Grid::new(groups, THREADS), places, starts, experts, first_expert, pairs)?;
        launch!(cuda, "dispatch", Grid::chunks(pairs, width), out, x, places, top_k, pairs, width)
    }
}

pub fn combine(cuda: &Cuda, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let [tokens, _, width] = combined_sizes(x, places, weights)?;
    let out = cuda.empty((tokens, width), x.dtype())?;
    // SAFETY: the places are checked above.
    unsafe { combine_into(cuda, &out, x, Some(places.tensor(cuda.device())?), weights) }?;
    Ok(out)
}

/// Writes the weighted sum of each token's rows of `x` to `out`.
///
/// # Safety
/// When the kernel runs, each of `places` must be a row of `x` or [`NOT_LOCAL`](crate::NOT_LOCAL).
pub unsafe fn combine_into(
    cuda: &Cuda,
    out: &Tensor,
    x: &Tensor,
    places: Option<&Tensor>,
    weights: &Tensor,
) -> Result<()> {
    let (tokens, top_k) = weights.dims2()?;
    let width = x.dim(1)?;
    require!(out.dims() == [tokens, width] && x.dim(0)? == tokens * top_k);
    let places = u32_pointer(places, tokens * top_k)?;
    let weights = pointer(weights, DType::F32)?;
    // SAFETY: the shapes are checked above, and the caller promises the rest.
    unsafe { launch!(cuda, "combine", Grid::chunks(tokens, width), out, x, places, weights, top_k, tokens, width) }
}

pub fn combine_backward(cuda: &Cuda, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let [tokens, top_k, width] = combined_sizes(x, places, weights)?;
    let pairs = places.len();
    require!(d.dims() == [tokens, width]);
    let d_weights = cuda.empty(weights.shape(), DType::F32)?;
    let grid = Grid::new(pairs.div_ceil(THREADS / WARP), THREADS);
    let out = pointer(&d_weights, DType::F32)?;
    let weights = pointer(weights, DType::F32)?;
    // SAFETY: the shapes and the places are checked above.
    unsafe { launch!(cuda, "combine_backward", grid, out, d, x, cuda.indices(places)?, weights, top_k, pairs, width) }?;
    Ok(d_weights)
}
