//! The CUDA kernels for the operations of a decode step. None allocates, and each reads the batch only from its
//! uploaded copy, so they can all be captured in a CUDA graph.

use candle_core::{DType, Error, Result, Tensor};

use super::attention_forward::{scaling, window};
use super::attention_sparse::{forward_kernel, selection_argument};
use super::batch::DeviceBatch;
use super::grouped::{Grouping, matmul_streaming};
use super::launch::{Grid, THREADS, WARP, address, f32_pointer, launch, pointer, strided_buffer};
use super::{
    Cuda, blas, convolution, delta, elementwise, experts, indexer, logits, mamba, norm, quantized, rows, streams,
};
use crate::workspace::max_splits;
use crate::{
    BlockSelection, CacheKind, CacheQkv, DecodeBatch, Heads, Kernels, MAX_NGRAM, NgramHash, NormKind, Op, Qkv, require,
};

/// The query heads of one KV head that a thread block handles. This and the largest head size must match
/// `attention_paged.cuh`.
const GROUP_ROWS: usize = 16;
pub const LARGEST_HEAD: usize = 1024;

pub fn run(cuda: &Cuda, op: &Op, batch: &DecodeBatch) -> Result<()> {
    let uploaded = DeviceBatch::of(cuda, batch)?;
    match op {
        Op::Embed { x, table, first, positions } => {
            let rows = checked_rows(x, batch)?;
            let width = x.dim(1)?;
            let vocabulary = table.dim(0)?;
            require!([table].into_iter().chain(positions).all(|table| table.dims().last() == Some(&width)));
            let learned = positions.as_ref();
            let context = match positions {
                Some(table) => table.dim(0)?,
                None => 0,
            };
            let grid = Grid::chunks(rows, width);
            let parts = uploaded.pointers(batch, 0)?.batch;
            let sampled = pointer(&batch.sampled, DType::F32)?;
            // SAFETY: the batch has room for `rows` rows, and the kernel stays within both tables.
            unsafe {
                launch!(
                    cuda, "embed", grid, x, table, *first, vocabulary, learned, context, parts, sampled, rows, width
                )
            }
        }
        Op::EmbedNgrams { out, table, first, hash } => embed_ngrams(cuda, out, table, *first, hash, batch, uploaded),
        Op::Rotate { x, rotation } => elementwise::rotate(cuda, x, rotation, false),
        Op::Rotation { rotation, rope } => {
            checked_rows(&rotation.cos, batch)?;
            // SAFETY: the batch has a position for each of these rows.
            unsafe { elementwise::rotation(cuda, rotation, rope, uploaded.pointers(batch, 0)?.positions) }
        }
        Op::Norm { out, x, residual, norm } => norm::forward(cuda, out, x, residual.as_ref(), norm),
        Op::Matmul { c, a, b } => quantized::matmul_in_decode(cuda, c, a, b),
        Op::MatmulAdd { c, scale, a, b } => blas::gemm(cuda, *scale, a, b.dense()?, 1.0, c),
        Op::Add { x, bias } => rows::add(cuda, x, bias),
        Op::CacheQkv(op) => cache_qkv(cuda, op, batch, uploaded),
        Op::AttendPaged { out, query, cache, sinks } => attend(cuda, out, query, *cache, sinks.as_ref(), None, batch),
        Op::SelectBlocks { selection, input, cache } => {
            checked_rows(&input.key, batch)?;
            indexer::step(cuda, selection, input, *cache, batch)
        }
        Op::AttendSparse { out, query, selection, cache } => {
            attend(cuda, out, query, *cache, None, Some(selection), batch)
        }
        Op::Convolve { out, x, filter, cache } => {
            let rows = checked_rows(x, batch)?;
            let channels = x.dim(1)?;
            let arguments = convolution::kernel_argument(x, filter)?;
            require!(out.dims() == x.dims());
            require_states(batch, *cache, 0, (filter.weight.dim(2)? - 1) * filter.dilation * channels)?;
            let parts = uploaded.pointers(batch, *cache)?.batch;
            // SAFETY: the shapes are checked above, and the batch has checked its states against its cache.
            unsafe { launch!(cuda, "convolve_step", Grid::chunks(rows, channels), out, arguments, parts, rows) }
        }
        Op::DeltaRule { out, input, cache } => {
            let rows = checked_rows(&input.qkv, batch)?;
            let (arguments, heads) = delta::kernel_arguments(input)?;
            require!(out.dims() == [rows, input.heads.value_width()]);
            require_states(batch, *cache, 1, input.heads.state_width())?;
            let grid = delta::line_grid(rows * input.heads.value, input.heads.value_size);
            // SAFETY: as for the convolution.
            unsafe {
                launch!(cuda, "delta_rule_step", grid, out, arguments, heads, uploaded.pointers(batch, *cache)?.batch)
            }
        }
        Op::SelectiveScan { out, input, cache } => {
            checked_rows(&input.xbc, batch)?;
            require_states(batch, *cache, 1, input.heads.state_width())?;
            mamba::step(cuda, out, input, uploaded.pointers(batch, *cache)?.batch)
        }
        Op::GatedMean { out, gate, x, streams } => streams::gated_mean(cuda, out, gate, x, *streams),
        Op::BroadcastStreams { out, x, weights, residual } => {
            streams::broadcast(cuda, out, x, weights, residual.as_ref())
        }
        Op::DotStreams { out, x, y } => streams::dot(cuda, out, x, y),
        Op::Concatenate { out, parts } => rows::concatenate(cuda, out, parts),
        Op::Route { routes, logits, routing } => experts::route_into(cuda, routes, logits, routing, None),
        Op::Dispatch { out, places, starts, x, experts, first_expert } => {
            experts::dispatch(cuda, out, places, starts, x, experts, *first_expert)
        }
        Op::MatmulGroups { c, a, b, bias, starts } => {
            let grouping =
                Grouping { groups: b.groups, starts: starts.as_ref(), bias: bias.as_ref(), accumulates: false };
            // SAFETY: the indices are what `Dispatch` wrote earlier in the step.
            unsafe { matmul_streaming(cuda, c, a, b, grouping) }
        }
        // SAFETY: as above.
        Op::Combine { out, x, places, weights } => unsafe {
            experts::combine_into(cuda, out, x, places.as_ref(), weights)
        },
        Op::Activate { activation, out, x, up } => elementwise::activate(cuda, *activation, out, x, up.as_ref()),
        Op::Sample { logits } => {
            let out = batch.sampled.narrow(0, 0, checked_rows(logits, batch)?)?;
            // SAFETY: the batch has a sample request for each of these rows, which points to that row.
            unsafe { logits::sample_into(cuda, &out, logits, uploaded.pointers(batch, 0)?.draws) }
        }
        Op::Collective(run) => run().map_err(|error| Error::msg(format!("{error:#}"))),
    }
}

/// Returns the number of rows of `x`, after checking that it covers the batch and is within the batch's capacity.
fn checked_rows(x: &Tensor, batch: &DecodeBatch) -> Result<usize> {
    let rows = x.dims2()?.0;
    require!((batch.rows.len()..=batch.max_rows).contains(&rows));
    Ok(rows)
}

/// Checks that one of a cache's two tables holds recurrent states of this width.
fn require_states(batch: &DecodeBatch, cache: usize, table: usize, width: usize) -> Result<()> {
    require!(matches!(batch.kinds.get(cache), Some(CacheKind::State(widths)) if widths[table] == width));
    Ok(())
}

fn embed_ngrams(
    cuda: &Cuda,
    out: &Tensor,
    table: &Tensor,
    first: usize,
    hash: &NgramHash,
    batch: &DecodeBatch,
    uploaded: &DeviceBatch,
) -> Result<()> {
    let rows = checked_rows(out, batch)?;
    let heads = hash.heads();
    let (height, width) = table.dims2()?;
    require!(out.dim(1)? == heads * width);
    let longest = hash.multipliers().len();
    let mut ngrams = [0; MAX_NGRAM + 2];
    ngrams[..longest].copy_from_slice(hash.multipliers());
    ngrams[MAX_NGRAM] = cuda.indices(&hash.head_starts)?.0;
    ngrams[MAX_NGRAM + 1] = bytemuck::cast([hash.end_token, longest as u32]);
    let pointers = uploaded.pointers(batch, 0)?;
    let sampled = pointer(&batch.sampled, DType::F32)?;
    let grid = Grid::chunks(rows * heads, width);
    // SAFETY: the batch has room for `rows` rows, and the kernel stays within the table.
    unsafe {
        launch!(
            cuda,
            "embed_ngrams",
            grid,
            out,
            table,
            first,
            height,
            ngrams,
            pointers.batch,
            pointers.previous,
            sampled,
            rows,
            heads,
            width
        )
    }
}

fn cache_qkv(cuda: &Cuda, op: &CacheQkv, batch: &DecodeBatch, uploaded: &DeviceBatch) -> Result<()> {
    let CacheQkv { query: out, cache, projected: Qkv { query, key, value }, biases, head_norms, rotation } = op;
    let rows = checked_rows(out, batch)?;
    let heads = batch.heads_of(*cache)?;
    let norms = head_norms.as_slice().as_flattened();
    require!(out.dims() == query.dims() && out.dtype() == cuda.precision());
    require!(
        norms.iter().all(|norm| norm.kind == NormKind::Rms && norm.bias.is_none() && norm.epsilon == norms[0].epsilon)
    );
    require!(norms.iter().all(|norm| norm.offset == norms[0].offset));
    let parts = uploaded.pages(batch, *cache)?;
    let projected = |index: usize, x: &Tensor| {
        let width = heads.widths()[index];
        let ([data, is_bf16], stride) = strided_buffer(x)?;
        require!(x.dims() == [rows, width]);
        let bias = f32_pointer(biases[index].as_ref(), width)?.0;
        let weight = f32_pointer(norms.get(index).map(|norm| &norm.weight), heads.size)?.0;
        let count =
            if index == 2 && matches!(batch.kinds[*cache], CacheKind::Keys(_)) { 0 } else { width / heads.size };
        Ok([data, is_bf16, stride as u64, count as u64, bias, weight])
    };
    let queries = projected(0, query)?;
    let keys = projected(1, key)?;
    let values = projected(2, value)?;
    let half = match rotation {
        Some(angles) => angles.cos.dim(1)?,
        None => 0,
    };
    require!(2 * half <= heads.size);
    let cos = f32_pointer(rotation.as_ref().map(|angles| &angles.cos), rows * half)?.0;
    let sin = f32_pointer(rotation.as_ref().map(|angles| &angles.sin), rows * half)?.0;
    let angles = [cos, sin, half as u64];
    let (epsilon, gain) = norms.first().map_or((0.0, 0.0), |norm| (norm.epsilon, norm.offset));
    let grid = Grid::new((rows * (heads.query + 2 * heads.key)).div_ceil(THREADS / WARP), THREADS);
    // SAFETY: the shapes are checked above, and the batch has checked its rows against its cache.
    unsafe {
        launch!(cuda, "cache_qkv", grid, out, queries, keys, values, epsilon, gain, angles, parts, rows, heads.size)
    }
}

/// Returns the number of thread blocks that the tensor-core kernels give to the query heads of one row.
pub fn group_tiles(heads: Heads) -> usize {
    heads.key * heads.queries_per_kv_head().div_ceil(GROUP_ROWS)
}

/// Encodes the kernels' `Splits` struct.
pub fn splits_argument(outputs: u64, log_sum_exp: u64, max_splits: usize, heads: Heads) -> [u64; 6] {
    let [first, second]: [u64; 2] =
        bytemuck::cast([max_splits, heads.query, heads.key, window(heads)].map(|n| n as u32));
    let [scale, cap, inverse_cap] = scaling(heads);
    [outputs, log_sum_exp, first, second, bytemuck::cast([scale, cap]), inverse_cap.into()]
}

/// Runs paged attention as split-KV: thread blocks attend to parts of each context, and a second kernel merges the
/// parts.
fn attend(
    cuda: &Cuda,
    out: &Tensor,
    query: &Tensor,
    cache: usize,
    sinks: Option<&Tensor>,
    selection: Option<&BlockSelection>,
    batch: &DecodeBatch,
) -> Result<()> {
    let uploaded = DeviceBatch::of(cuda, batch)?;
    let rows = checked_rows(query, batch)?;
    let parts = uploaded.pages(batch, cache)?;
    let heads = batch.heads_of(cache)?;
    let queries = pointer(query, cuda.precision())?;
    require!(query.dims() == [rows, heads.query_width()] && out.dims() == query.dims() && heads.size <= LARGEST_HEAD);
    let split_count = max_splits(heads, rows);
    let outputs = address(&uploaded.splits)?;
    let sinks = f32_pointer(sinks, heads.query)?;
    let log_sum_exp = outputs + (4 * rows * split_count * heads.query_width()) as u64;
    let splits = splits_argument(outputs, log_sum_exp, split_count, heads);
    let selected = match selection {
        Some(selection) => {
            selection.check(rows, heads)?;
            Some(selection_argument(selection, None)?)
        }
        None => None,
    };
    let grid = |blocks: usize| Grid { blocks: [rows * blocks, split_count], threads: WARP };
    let dense_kernel = match heads.size {
        64 => "attend_split_64",
        128 => "attend_split_128",
        _ => "attend_split_256",
    };
    // SAFETY: the batch has checked its pages against its cache, and has room for the splits of any count of rows.
    unsafe {
        if !cuda.suits_tensor_cores(heads) || !queries.0.is_multiple_of(16) {
            launch!(cuda, "attend_split_any", grid(heads.query), query, parts, splits, selected, heads.size)?;
        } else if selection.is_some() {
            launch!(cuda, forward_kernel(heads), grid(group_tiles(heads)), queries, parts, splits, selected)?;
        } else {
            launch!(cuda, dense_kernel, grid(group_tiles(heads)), queries, parts, splits)?;
        }
        let grid = Grid::chunks(rows * heads.query, heads.size);
        launch!(cuda, "join_splits", grid, out, parts, splits, selected, sinks, rows, heads.size)
    }
}
