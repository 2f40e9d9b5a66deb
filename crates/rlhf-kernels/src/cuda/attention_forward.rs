//! Attention's forward pass on tensor cores: through flash-attn where its build has the kernel, and else our own.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Grid, Pointer, launch, pointer};
use crate::layout::cached;
use crate::layout::unshared::{KeyCopies, Unshared};
use crate::{Attended, Heads, Qkv, Segments, require};

/// As in `attention_tiles.cuh`.
pub const TILE_THREADS: usize = 128;

/// `Shape`
pub fn shape(tokens: usize, heads: Heads) -> [u64; 2] {
    bytemuck::cast([tokens as u32, heads.query as u32, heads.key as u32, heads.scale.to_bits()])
}

/// To the kernels, no window is one longer than any sequence.
pub fn window(heads: Heads) -> usize {
    heads.window.unwrap_or(1 << 31)
}

pub fn attend(cuda: &Cuda, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended> {
    let tokens = input.tokens(heads, segments)?;
    require!(tokens == input.key.dim(0)?);
    let output = cuda.empty(input.query.shape(), DType::BF16)?;
    let log_sum_exp = cuda.empty((heads.query, tokens), DType::F32)?;
    let forward = match (heads.size, heads.window) {
        // All that `scripts/trimmed-nvcc` keeps of it.
        #[cfg(feature = "flash-attn")]
        (64 | 128, None) => super::flash::forward,
        _ => forward,
    };
    for layout in cached(&segments.unshared, || Ok(Unshared::launches(segments)))? {
        let [key, value] = match &layout.copies {
            Some(copies) => copy_keys_and_values(cuda, input, copies)?,
            None => [input.key.clone(), input.value.clone()],
        };
        let [q, k, v, o] = [&input.query, &key, &value, &output].map(|x| pointer(x, DType::BF16));
        let addresses = [q?, k?, v?, o?, pointer(&log_sum_exp, DType::F32)?];
        require!(addresses[..4].iter().all(|address| address.0 % 16 == 0));
        // SAFETY: the shapes and the alignment are checked above.
        unsafe { forward(cuda, addresses, tokens, heads, layout) }?;
    }
    Ok(Attended { output, log_sum_exp: log_sum_exp.t()? })
}

fn copy_keys_and_values(cuda: &Cuda, input: &Qkv, copies: &KeyCopies) -> Result<[Tensor; 2]> {
    let ranges = copies.sources.len();
    let rows = copies.starts[ranges] as usize;
    let width = input.key.dim(1)?;
    let key = cuda.empty((rows, width), DType::BF16)?;
    let value = cuda.empty((rows, width), DType::BF16)?;
    let sources = cuda.indices(&copies.sources)?;
    let starts = cuda.indices(&copies.starts)?;
    let grid = Grid::chunks(rows, width);
    // SAFETY: the ranges are the segments', which the caller has checked against the input.
    unsafe {
        launch!(cuda, "copy_key_ranges", grid, &key, &value, &input.key, &input.value, sources, starts, ranges, width)
    }?;
    Ok([key, value])
}

/// # Safety
/// The addresses are those of the queries, keys, values, output and sums, as `layout` has them, and are aligned.
unsafe fn forward(
    cuda: &Cuda,
    [q, k, v, o, sums]: [Pointer; 5],
    tokens: usize,
    heads: Heads,
    layout: &Unshared,
) -> Result<()> {
    let kernel = match heads.size {
        64 => "attend_64",
        128 => "attend_128",
        256 => "attend_256",
        size => candle_core::bail!("there is no kernel for heads of {size}"),
    };
    let grid = Grid { blocks: [layout.tiles.len() / 2, heads.query], threads: TILE_THREADS };
    let layout =
        [cuda.indices(&layout.query_ends)?.0, cuda.indices(&layout.key_ends)?.0, cuda.indices(&layout.tiles)?.0];
    // SAFETY: the caller's promise.
    unsafe { launch!(cuda, kernel, grid, o, sums, q, k, v, shape(tokens, heads), window(heads), layout) }
}
