//! Launches the forward pass of attention on tensor cores. It uses flash-attn if the build has the right kernel, and
//! our own kernel in `attention_forward.cuh` otherwise.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{AttentionPointers, Grid, launch, pointer};
use crate::layout::cached;
use crate::layout::varlen::{KeyCopies, VarlenLaunch};
use crate::{AttentionOutput, Heads, Qkv, Segments, require};

/// This must match `TILE_THREADS` in `attention_tiles.cuh`.
pub const TILE_THREADS: usize = 128;

/// Encodes the kernels' `Shape` struct.
pub fn shape_argument(tokens: usize, heads: Heads) -> [u64; 3] {
    let [scale, cap, inverse_cap] = scaling(heads);
    bytemuck::cast([tokens as u32, heads.query as u32, heads.key as u32, scale, cap, inverse_cap])
}

/// Encodes the kernels' `Scaling` struct.
pub fn scaling(heads: Heads) -> [u32; 3] {
    let cap = heads.unscaled_soft_cap();
    [heads.scale, cap.unwrap_or(0.0), cap.map_or(0.0, f32::recip)].map(f32::to_bits)
}

/// Returns the sliding window. The kernels take "no window" as a window that is longer than any sequence.
pub fn window(heads: Heads) -> usize {
    heads.window.unwrap_or(1 << 31)
}

pub fn attend(cuda: &Cuda, input: &Qkv, heads: Heads, segments: &Segments) -> Result<AttentionOutput> {
    let tokens = input.tokens(heads, segments)?;
    require!(tokens == input.key.dim(0)?);
    let output = cuda.empty(input.query.shape(), DType::BF16)?;
    let log_sum_exp = cuda.empty((heads.query, tokens), DType::F32)?;
    let forward = match (heads.size, heads.window, heads.soft_cap) {
        // These are the only kernels of flash-attn that `scripts/trimmed-nvcc` keeps.
        #[cfg(feature = "flash-attn")]
        (64 | 128, None, None) => super::flash::forward,
        _ => forward,
    };
    for layout in cached(&segments.varlen_launches, || Ok(VarlenLaunch::launches(segments)))? {
        let [key, value] = match &layout.copies {
            Some(copies) => copy_keys_and_values(cuda, input, copies)?,
            None => [input.key.clone(), input.value.clone()],
        };
        let pointers = AttentionPointers {
            query: pointer(&input.query, DType::BF16)?,
            key: pointer(&key, DType::BF16)?,
            value: pointer(&value, DType::BF16)?,
            output: pointer(&output, DType::BF16)?,
            log_sum_exp: pointer(&log_sum_exp, DType::F32)?,
        };
        let vectorized = [pointers.query, pointers.key, pointers.value, pointers.output];
        require!(vectorized.iter().all(|address| address.0 % 16 == 0));
        // SAFETY: the shapes and the alignment are checked above.
        unsafe { forward(cuda, pointers, tokens, heads, layout) }?;
    }
    Ok(AttentionOutput { output, log_sum_exp: log_sum_exp.t()? })
}

/// Gives each segment its own contiguous copy of the keys and values that it attends to, including any shared prefix.
fn copy_keys_and_values(cuda: &Cuda, input: &Qkv, copies: &KeyCopies) -> Result<[Tensor; 2]> {
    let ranges = copies.sources.len();
    let rows = copies.starts[ranges] as usize;
    let width = input.key.dim(1)?;
    let key = cuda.empty((rows, width), DType::BF16)?;
    let value = cuda.empty((rows, width), DType::BF16)?;
    let sources = cuda.indices(&copies.sources)?;
    let starts = cuda.indices(&copies.starts)?;
    let grid = Grid::chunks(rows, width);
    // SAFETY: the ranges come from the segments, which the caller has checked against the input.
    unsafe {
        launch!(cuda, "copy_key_ranges", grid, &key, &value, &input.key, &input.value, sources, starts, ranges, width)
    }?;
    Ok([key, value])
}

/// Launches our own forward kernel.
///
/// # Safety
/// The pointers must be aligned to 16 bytes, and their tensors must have the shapes that `layout` and `heads` imply.
unsafe fn forward(
    cuda: &Cuda,
    pointers: AttentionPointers,
    tokens: usize,
    heads: Heads,
    layout: &VarlenLaunch,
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
    let AttentionPointers { query, key, value, output, log_sum_exp } = pointers;
    let shape = shape_argument(tokens, heads);
    // SAFETY: the caller guarantees the tensors.
    unsafe { launch!(cuda, kernel, grid, output, log_sum_exp, query, key, value, shape, window(heads), layout) }
}
