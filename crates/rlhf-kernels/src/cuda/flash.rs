//! The forward pass of attention, through the FlashAttention kernels of candle-flash-attn.
//!
//! We call its C entry point, because its Rust function discards the log-sum-exp that the backward pass needs. The
//! entry point reports no errors, so a build for the wrong GPU is found only by the self-check.

use std::ffi::{c_int, c_void};

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_flash_attn as _;

use super::Cuda;
use super::launch::AttentionPointers;
use crate::Heads;
use crate::layout::varlen::VarlenLaunch;

unsafe extern "C" {
    /// This is defined in the crate's `kernels/flash_api.cu`. Addresses are on the device, and strides are in elements.
    #[rustfmt::skip]
    fn run_mha(
        q: u64,
        k: u64,
        v: u64,
        o: u64,
        softmax_lse: u64,
        alibi_slopes: u64,
        cu_seqlens_q: u64,
        cu_seqlens_k: u64,
        q_batch_stride: u32,
        k_batch_stride: u32,
        v_batch_stride: u32,
        o_batch_stride: u32,
        alibi_batch_stride: u32,
        q_row_stride: u32,
        k_row_stride: u32,
        v_row_stride: u32,
        o_row_stride: u32,
        q_head_stride: u32,
        k_head_stride: u32,
        v_head_stride: u32,
        o_head_stride: u32,
        b: u32,
        h: u32,
        h_k: u32,
        d: u32,
        d_rounded: u32,
        softmax_scale: f32,
        seqlen_q: u32,
        seqlen_k: u32,
        seqlen_q_rounded: u32,
        seqlen_k_rounded: u32,
        total_q: u32,
        is_bf16: c_int,
        is_causal: c_int,
        unpadded_lse: c_int,
        window_size_left: c_int,
        window_size_right: c_int,
        softcap: f32,
        block_table: u64,
        block_table_batch_stride: u32,
        page_block_size: c_int,
        mm_prefix_ranges: u64,
        mm_prefix_range_batch_stride: u32,
        max_mm_prefix_ranges: c_int,
        stream: *mut c_void,
    );
}

/// Runs variable-length causal attention.
///
/// # Safety
/// The pointers must be aligned to 16 bytes, and their tensors must have the shapes that `layout` and `heads` imply.
pub unsafe fn forward(
    cuda: &Cuda,
    pointers: AttentionPointers,
    tokens: usize,
    heads: Heads,
    layout: &VarlenLaunch,
) -> Result<()> {
    let VarlenLaunch { query_ends, key_ends, .. } = layout;
    let AttentionPointers { query, key, value, output, log_sum_exp } = pointers;
    let sequences = query_ends.len() - 1;
    let size = heads.size as u32;
    let query_width = heads.query_width() as u32;
    let key_width = heads.key_width() as u32;
    let longest_query = longest(query_ends);
    let longest_key = longest(key_ends);
    let query_ends = cuda.indices(query_ends)?.0;
    let key_ends = cuda.indices(key_ends)?.0;
    cuda.stream.context().bind_to_thread().w()?;
    // SAFETY: the caller guarantees the tensors. The kernel writes one log-sum-exp for each head of each query.
    #[rustfmt::skip]
    unsafe {
        run_mha(
            query.0, key.0, value.0, output.0, log_sum_exp.0, 0,
            query_ends, key_ends,
            0, 0, 0, 0, 0,
            query_width, key_width, key_width, query_width,
            size, size, size, size,
            sequences as u32, heads.query as u32, heads.key as u32, size, size, heads.scale,
            longest_query, longest_key, longest_query.next_multiple_of(128), longest_key.next_multiple_of(128),
            tokens as u32,
            1, 1, 1,
            longest_key as c_int, 0, 0.0,
            0, 0, 0,
            0, 0, 0,
            cuda.stream.cu_stream().cast(),
        );
    };
    Ok(())
}

/// Returns the length of the longest sequence, given the sequences' cumulative lengths.
fn longest(ends: &[u32]) -> u32 {
    ends.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
}
