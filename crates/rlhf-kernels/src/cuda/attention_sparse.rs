//! Launches block-sparse attention on tensor cores, for the tokens of a packed batch that are past the budget.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::attention_backward::SavedInputs;
use super::attention_forward::shape_argument;
use super::decode::{group_tiles, splits_argument};
use super::launch::{Grid, THREADS, WARP, address, is_aligned, launch, pointer};
use crate::layout::sparse::SparseLayout;
use crate::sparse::workspace::{KEY_TILE, MAX_CHUNK_ROWS};
use crate::{AttentionOutput, BlockSelection, Heads, Kernels, Qkv, require};

/// This must match `WARP_COLUMNS` in `attention_sparse.cuh`.
const WARP_COLUMNS: usize = 64;

/// Encodes the kernels' `Selection` struct. `tables` are the keys and values of a packed batch.
pub fn selection_argument(selection: &BlockSelection, tables: Option<[&Tensor; 2]>) -> Result<[u64; 4]> {
    let [keys, values] = match tables {
        Some([keys, values]) => [address(keys)?, address(values)?],
        None => [0; 2],
    };
    let sizes = [u32::try_from(selection.sparsity.block_size)?, u32::try_from(selection.sparsity.blocks)?];
    Ok([pointer(&selection.blocks, DType::U32)?.0, keys, values, bytemuck::cast(sizes)])
}

/// Encodes a packed batch as the kernels' `Batch` struct.
pub fn layout_argument(cuda: &Cuda, layout: &SparseLayout) -> Result<[u64; 5]> {
    let pages = if layout.is_all_dense() { 0 } else { cuda.indices(&layout.key_rows)?.0 };
    Ok([0, cuda.indices(&layout.positions)?.0, cuda.indices(&layout.starts)?.0, pages, 0])
}

/// Cuts the rows into chunks, which bound the memory that grows with both the queries and the keys. Even a small batch
/// gets two, so that the self-check covers what large ones do.
pub fn row_chunks(tokens: usize) -> impl Iterator<Item = Range<usize>> {
    let size = tokens.div_ceil(2).clamp(1, MAX_CHUNK_ROWS);
    (0..tokens).step_by(size).map(move |start| start..tokens.min(start + size))
}

/// Returns the forward kernel for heads that suit tensor cores. A decode step uses it too.
pub fn forward_kernel(heads: Heads) -> &'static str {
    match heads.size {
        64 => "attend_selected_64",
        128 => "attend_selected_128",
        _ => "attend_selected_256",
    }
}

/// The rows within the budget are left uninitialised. The caller has checked the shapes against the layout.
pub fn forward(
    cuda: &Cuda,
    input: &Qkv,
    heads: Heads,
    selection: &BlockSelection,
    layout: &SparseLayout,
) -> Result<AttentionOutput> {
    let tokens = input.query.dim(0)?;
    require!([&input.query, &input.key, &input.value].iter().all(|x| is_aligned(x, DType::BF16)));
    require!(layout.key_rows.are_below(tokens));
    let output = cuda.empty(input.query.shape(), DType::BF16)?;
    let log_sum_exp = cuda.empty((tokens, heads.query), DType::F32)?;
    let queries = pointer(&input.query, DType::BF16)?;
    let batch = layout_argument(cuda, layout)?;
    // There are enough tokens to fill the GPU, so each has one split, whose result is the output.
    let splits = splits_argument(address(&output)?, address(&log_sum_exp)?, 1, heads);
    let selection = selection_argument(selection, Some([&input.key, &input.value]))?;
    let grid = Grid::new(tokens * group_tiles(heads), WARP);
    // SAFETY: the shapes and the alignment are checked, and the kernel bounds each selected block.
    unsafe { launch!(cuda, forward_kernel(heads), grid, queries, batch, splits, selection) }?;
    Ok(AttentionOutput { output, log_sum_exp })
}

/// The gradients of the keys and values are float32, and the queries' rows within the budget are left uninitialised.
/// The caller has checked the shapes against the layout.
pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    input: &Qkv,
    attended: &AttentionOutput,
    heads: Heads,
    selection: &BlockSelection,
    layout: &SparseLayout,
) -> Result<Qkv> {
    let tokens = input.query.dim(0)?;
    require!(layout.key_rows.are_below(tokens));
    let (query_kernel, key_kernel) = match heads.size {
        64 => ("sparse_query_gradients_64", "sparse_key_gradients_64"),
        128 => ("sparse_query_gradients_128", "sparse_key_gradients_128"),
        256 => ("sparse_query_gradients_256", "sparse_key_gradients_256"),
        size => candle_core::bail!("there is no kernel for heads of {size}"),
    };
    let saved_inputs = SavedInputs::new(cuda, d, input, attended, None)?;
    let saved = saved_inputs.argument;
    let shape = shape_argument(tokens, heads);
    let batch = layout_argument(cuda, layout)?;
    let selected = selection_argument(selection, Some([&input.key, &input.value]))?;
    let threads = heads.size / WARP_COLUMNS * WARP;

    let query = cuda.empty(d.shape(), DType::BF16)?;
    let grid = Grid::new(tokens * group_tiles(heads), threads);
    // SAFETY: the shapes and the alignment are checked, and the kernel bounds each selected block.
    unsafe { launch!(cuda, query_kernel, grid, pointer(&query, DType::BF16)?, saved, shape, batch, selected) }?;

    // The chunks add to these one after another, so the order of the sums is fixed.
    let key = cuda.zeros(input.key.shape(), DType::F32)?;
    let value = cuda.zeros(input.value.shape(), DType::F32)?;
    let d_key = pointer(&key, DType::F32)?;
    let d_value = pointer(&value, DType::F32)?;
    let tiles = tokens.div_ceil(KEY_TILE);
    for rows in row_chunks(tokens) {
        if layout.positions[rows.clone()].iter().all(|&position| !selection.sparsity.limits(position as usize + 1)) {
            continue;
        }
        let masks = Tensor::zeros((tiles, rows.len()), DType::U32, cuda.device())?;
        let chunk = [address(&masks)?, bytemuck::cast([rows.start as u32, rows.len() as u32])];
        let grid = Grid { blocks: [rows.end.div_ceil(KEY_TILE), heads.key], threads };
        // SAFETY: as above, and there is a mask for each tile of keys and each of these rows.
        unsafe {
            launch!(cuda, "mark_selected_keys", Grid::new(rows.len(), THREADS), chunk, batch, selected)?;
            launch!(cuda, key_kernel, grid, d_key, d_value, saved, shape, chunk)?;
        }
    }
    Ok(Qkv { query, key, value })
}
