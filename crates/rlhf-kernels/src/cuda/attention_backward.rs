//! Launches the backward pass of attention, whose kernels are in `attention_backward.cuh`.

use candle_core::{DType, Result, Tensor};

use super::attention_forward::{TILE_THREADS, shape_argument};
use super::launch::{Grid, launch, pointer};
use super::{Cuda, rows};
use crate::layout::cached;
use crate::layout::tiles::{TILE, Tiles};
use crate::{AttentionOutput, Heads, Indices, Kernels, Qkv, Segments, require};

/// What the backward kernels read of the forward pass. It must outlive their launches.
pub struct SavedInputs {
    /// The kernels' `BackwardInputs` struct.
    pub argument: [u64; 8],
    _log_sum_exp: Tensor,
    _delta: Tensor,
}

impl SavedInputs {
    /// Checks the tensors' types and alignment.
    pub fn new(
        cuda: &Cuda,
        d: &Tensor,
        input: &Qkv,
        attended: &AttentionOutput,
        reach: Option<&Indices>,
    ) -> Result<Self> {
        // The kernels take `[query heads, tokens]`, which is the layout that flash-attn writes.
        let log_sum_exp = attended.log_sum_exp.t()?.contiguous()?;
        let delta = cuda.empty(log_sum_exp.shape(), DType::F32)?;
        let bf16_address = |x: &Tensor| pointer(x, DType::BF16).map(|pointer| pointer.0);
        let argument = [
            bf16_address(&input.query)?,
            bf16_address(&input.key)?,
            bf16_address(&input.value)?,
            bf16_address(&attended.output)?,
            bf16_address(d)?,
            pointer(&log_sum_exp, DType::F32)?.0,
            pointer(&delta, DType::F32)?.0,
            match reach {
                Some(reach) => cuda.indices(reach)?.0,
                None => 0,
            },
        ];
        require!(argument[..5].iter().all(|address| address % 16 == 0));
        Ok(Self { argument, _log_sum_exp: log_sum_exp, _delta: delta })
    }
}

pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    input: &Qkv,
    attended: &AttentionOutput,
    heads: Heads,
    segments: &Segments,
) -> Result<Qkv> {
    let tokens = input.tokens(heads, segments)?;
    require!(input.key.dim(0)? == tokens && d.dims() == input.query.dims() && d.dims() == attended.output.dims());
    require!(attended.log_sum_exp.dims() == [tokens, heads.query]);
    let work = cached(&segments.tiles[usize::from(heads.window.is_some())], || Ok(Tiles::new(segments, heads)))?;
    require!(work.window == heads.window);
    let tiles = tokens.div_ceil(TILE);
    let jobs = work.job_tiles.len();
    let tile_width = TILE * heads.key_width();

    let saved_inputs = SavedInputs::new(cuda, d, input, attended, Some(&work.reach))?;
    let saved = saved_inputs.argument;
    let shape = shape_argument(tokens, heads);
    let earliest = cuda.indices(&work.earliest)?;
    let (query_kernel, key_kernel) = match heads.size {
        64 => ("query_gradients_64", "key_gradients_64"),
        128 => ("query_gradients_128", "key_gradients_128"),
        256 => ("query_gradients_256", "key_gradients_256"),
        size => candle_core::bail!("there is no kernel for heads of {size}"),
    };
    // The accumulators for a head of 256 do not fit in registers, so its columns are split among four blocks.
    let parts = if heads.size == 256 { 4 } else { 1 };

    let d_query = cuda.empty(d.shape(), DType::BF16)?;
    let grid = Grid { blocks: [tiles, heads.query * parts], threads: TILE_THREADS };
    let starts = cuda.indices(&work.starts)?;
    let firsts = cuda.indices(&work.firsts)?;
    let d_query_pointer = pointer(&d_query, DType::BF16)?;
    // SAFETY: the shapes and the alignment are checked above, and the kernel stays within `tokens` rows.
    unsafe { launch!(cuda, query_kernel, grid, d_query_pointer, saved, shape, earliest, starts, firsts) }?;

    // Each job writes partial gradients for one tile of keys. They are added up afterwards, in a fixed order.
    let key_partials = cuda.empty((jobs, tile_width), DType::F32)?;
    let value_partials = cuda.empty((jobs, tile_width), DType::F32)?;
    let grid = Grid { blocks: [jobs, heads.key * parts], threads: TILE_THREADS };
    let key_pointer = pointer(&key_partials, DType::F32)?;
    let value_pointer = pointer(&value_partials, DType::F32)?;
    let job_list = cuda.indices(&work.jobs)?;
    // SAFETY: the shapes and the alignment are checked above, and each job has a whole tile to write.
    unsafe { launch!(cuda, key_kernel, grid, key_pointer, value_pointer, saved, shape, earliest, job_list) }?;
    let sum_partials = |partials: Tensor| {
        let sums = Tensor::zeros((tiles, tile_width), DType::BF16, cuda.device())?;
        rows::scatter_add(cuda, &sums, &work.job_tiles, &partials)?;
        sums.reshape((tiles * TILE, ()))?.narrow(0, 0, tokens)
    };
    Ok(Qkv { query: d_query, key: sum_partials(key_partials)?, value: sum_partials(value_partials)? })
}
