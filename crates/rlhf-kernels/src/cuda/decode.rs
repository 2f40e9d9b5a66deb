//! The operations of a decoding step. None allocates, and none depends on the batch's rows but through its upload.

use candle_core::{DType, Result, Tensor};

use super::batch::{Uploaded, most_splits};
use super::launch::{Grid, THREADS, WARP, address, columns, launch, pointer};
use super::{Cuda, blas, elementwise, logits, norm, rows};
use crate::{CacheQkv, DecodeBatch, Kernels, NormKind, Op, Qkv, require};

/// As in `attention_paged.cuh`.
const GROUP_ROWS: usize = 16;

pub fn run(cuda: &Cuda, op: &Op, batch: &DecodeBatch) -> Result<()> {
    let uploaded = Uploaded::of(cuda, batch)?;
    match op {
        Op::Embed { x, table, positions } => {
            let ((rows, width), vocabulary) = ((rows_of(x, batch)?, x.dim(1)?), table.dim(0)?);
            require!([table].into_iter().chain(positions).all(|table| table.dims().last() == Some(&width)));
            let (learned, context) = (positions.as_ref(), positions.as_ref().map_or(Ok(0), |table| table.dim(0))?);
            let (grid, parts) = (Grid::chunks(rows, width), uploaded.parts(batch, 0)?.batch);
            let drawn = pointer(&batch.sampled, DType::F32)?;
            // SAFETY: the batch has so many rows, and the kernel keeps within both tables.
            unsafe { launch!(cuda, "embed", grid, x, table, vocabulary, learned, context, parts, drawn, rows, width) }
        }
        Op::Rotation { rotation, rope } => {
            rows_of(&rotation.cos, batch)?;
            // SAFETY: the batch has a position for each of these rows.
            unsafe { elementwise::rotation(cuda, rotation, rope, uploaded.parts(batch, 0)?.positions) }
        }
        Op::Norm { out, x, residual, norm } => norm::forward(cuda, out, x, residual.as_ref(), norm),
        Op::Matmul { c, a, b } => blas::gemm(cuda, [1.0, 0.0], a, b, c),
        Op::MatmulAdd { c, scale, a, b } => blas::gemm(cuda, [*scale, 1.0], a, b, c),
        Op::Add { x, bias } => rows::add(cuda, x, bias),
        Op::CacheQkv(op) => cache_qkv(cuda, op, batch, uploaded),
        Op::AttendPaged { out, query, layer } => attend(cuda, [out, query], *layer, batch, uploaded),
        Op::Activate { activation, out, x, up } => elementwise::activate(cuda, *activation, out, x, up.as_ref()),
        Op::Sample { logits } => {
            let out = batch.sampled.narrow(0, 0, rows_of(logits, batch)?)?;
            // SAFETY: the batch has a draw for each of these rows, which names that row.
            unsafe { logits::sample_into(cuda, &out, logits, uploaded.parts(batch, 0)?.draws) }
        }
    }
}

fn rows_of(x: &Tensor, batch: &DecodeBatch) -> Result<usize> {
    let rows = x.dims2()?.0;
    require!((batch.rows.len()..=batch.most_rows).contains(&rows));
    Ok(rows)
}

/// Of `count` floats, or null.
fn floats(x: Option<&Tensor>, count: usize) -> Result<u64> {
    require!(x.is_none_or(|x| x.elem_count() == count));
    x.map_or(Ok(0), |x| Ok(pointer(x, DType::F32)?.0))
}

fn cache_qkv(cuda: &Cuda, op: &CacheQkv, batch: &DecodeBatch, uploaded: &Uploaded) -> Result<()> {
    let CacheQkv { query: out, layer, projected: Qkv { query, key, value }, biases, head_norms, rotation } = op;
    let (rows, heads, norms) = (rows_of(out, batch)?, batch.heads, head_norms.as_slice().as_flattened());
    require!(out.dims() == query.dims() && out.dtype() == cuda.precision());
    require!(norms.iter().all(|it| it.kind == NormKind::Rms && it.bias.is_none() && it.epsilon == norms[0].epsilon));
    require!(norms.iter().all(|it| it.offset == norms[0].offset));
    let projected = |at: usize, x: &Tensor| {
        let (width, ([data, is_bf16], stride)) = (heads.widths()[at], columns(x)?);
        require!(x.dims() == [rows, width]);
        let bias = floats(biases[at].as_ref(), width)?;
        let weight = floats(norms.get(at).map(|norm| &norm.weight), heads.size)?;
        Ok([data, is_bf16, stride as u64, (width / heads.size) as u64, bias, weight])
    };
    let [queries, keys, values] = [projected(0, query)?, projected(1, key)?, projected(2, value)?];
    let half = rotation.as_ref().map_or(Ok(0), |angles| angles.cos.dim(1))?;
    require!(2 * half <= heads.size);
    let cos = floats(rotation.as_ref().map(|angles| &angles.cos), rows * half)?;
    let angles = [cos, floats(rotation.as_ref().map(|angles| &angles.sin), rows * half)?, half as u64];
    let (epsilon, gain) = norms.first().map_or((0.0, 0.0), |norm| (norm.epsilon, norm.offset));
    let parts = uploaded.parts(batch, *layer)?.batch;
    let grid = Grid::of((rows * (heads.query + 2 * heads.key)).div_ceil(THREADS / WARP), THREADS);
    // SAFETY: the shapes are checked above, and the batch has checked its rows against its cache.
    unsafe {
        launch!(cuda, "cache_qkv", grid, out, queries, keys, values, epsilon, gain, angles, parts, rows, heads.size)
    }
}

fn attend(
    cuda: &Cuda,
    [out, query]: [&Tensor; 2],
    layer: usize,
    batch: &DecodeBatch,
    uploaded: &Uploaded,
) -> Result<()> {
    let (rows, heads, parts) = (rows_of(query, batch)?, batch.heads, uploaded.parts(batch, layer)?.batch);
    let (most, queries) = (most_splits(heads, rows), pointer(query, DType::BF16)?);
    require!(query.dims() == [rows, heads.query_width()] && out.dims() == query.dims() && queries.0 % 16 == 0);
    let outputs = address(&uploaded.splits)?;
    let log_sum_exp = outputs + (4 * rows * most * heads.query_width()) as u64;
    let [counts, rest]: [u64; 2] =
        bytemuck::cast([most as u32, heads.query as u32, heads.key as u32, heads.scale.to_bits()]);
    let splits = [outputs, log_sum_exp, counts, rest];
    let kernel = match heads.size {
        64 => "attend_split_64",
        128 => "attend_split_128",
        size => candle_core::bail!("there is no kernel for heads of {size}"),
    };
    let grid = Grid { blocks: [rows * heads.key * heads.group().div_ceil(GROUP_ROWS), most], threads: WARP };
    // SAFETY: the batch has checked its pages against its cache, and has room for the splits of any count of rows.
    unsafe {
        launch!(cuda, kernel, grid, queries, parts, splits)?;
        launch!(cuda, "join_splits", Grid::chunks(rows * heads.query, heads.size), out, parts, splits, rows, heads.size)
    }
}
