//! The gradients of attention: the launches over its tiles.

use candle_core::{DType, Result, Tensor};

use super::attention_forward::{TILE_THREADS, shape};
use super::launch::{Grid, launch, pointer};
use super::{Cuda, rows};
use crate::layout::cached;
use crate::layout::tiles::{TILE, Tiles};
use crate::{Attended, Heads, Kernels, Qkv, Segments, require};

pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    input: &Qkv,
    attended: &Attended,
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

    // [query heads, tokens], which is how flash-attn leaves it.
    let log_sum_exp = attended.log_sum_exp.t()?.contiguous()?;
    let along_output = cuda.empty(log_sum_exp.shape(), DType::F32)?;
    let halves = |x: &Tensor| pointer(x, DType::BF16).map(|pointer| pointer.0);
    let saved = [
        halves(&input.query)?,
        halves(&input.key)?,
        halves(&input.value)?,
        halves(&attended.output)?,
        halves(d)?,
        pointer(&log_sum_exp, DType::F32)?.0,
        pointer(&along_output, DType::F32)?.0,
        cuda.indices(&work.reach)?.0,
    ];
    require!(saved[..5].iter().all(|address| address % 16 == 0));
    let shape = shape(tokens, heads);
    let earliest = cuda.indices(&work.earliest)?;
    let (queries, keys, parts) = match heads.size {
        64 => ("query_gradients_64", "key_gradients_64", 1),
        128 => ("query_gradients_128", "key_gradients_128", 1),
        256 => ("query_gradients_256", "key_gradients_256", 4),
        size => candle_core::bail!("there is no kernel for heads of {size}"),
    };

    let d_query = cuda.empty(d.shape(), DType::BF16)?;
    let grid = Grid { blocks: [tiles, heads.query * parts], threads: TILE_THREADS };
    let starts = cuda.indices(&work.starts)?;
    let firsts = cuda.indices(&work.firsts)?;
    // SAFETY: the shapes and the alignment are checked above, and the kernel keeps to `tokens` rows.
    unsafe { launch!(cuda, queries, grid, pointer(&d_query, DType::BF16)?, saved, shape, earliest, starts, firsts) }?;

    let shares = [cuda.empty((jobs, tile_width), DType::F32)?, cuda.empty((jobs, tile_width), DType::F32)?];
    let grid = Grid { blocks: [jobs, heads.key * parts], threads: TILE_THREADS };
    let [of_key, of_value] = [pointer(&shares[0], DType::F32)?, pointer(&shares[1], DType::F32)?];
    // SAFETY: as above, and each job has a whole tile to write.
    unsafe { launch!(cuda, keys, grid, of_key, of_value, saved, shape, earliest, cuda.indices(&work.jobs)?) }?;
    let [key, value] = shares.map(|shares| {
        let sums = Tensor::zeros((tiles, tile_width), DType::BF16, cuda.device())?;
        rows::scatter_add(cuda, &sums, &work.job_tiles, &shares)?;
        sums.reshape((tiles * TILE, ()))?.narrow(0, 0, tokens)
    });
    Ok(Qkv { query: d_query, key: key?, value: value? })
}
