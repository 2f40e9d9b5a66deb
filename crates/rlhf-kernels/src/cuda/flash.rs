//! Attention's forward pass through candle-flash-attn's kernels.
//!
//! We call its C entry point, because its Rust one discards the log-sum-exp that the backward pass needs, and cannot
//! give a group of query heads to one block. It reports no errors, so the self-check is what finds a build for the
//! wrong GPU.

use std::ffi::{c_int, c_void};

use candle_core::cuda::WrapErr;
use candle_core::{DType, Result, Tensor};
use candle_flash_attn as _;

use super::Cuda;
use super::launch::pointer;
use crate::layout::{cached, running_totals};
use crate::{Attended, Heads, Indices, Kernels, Pages, Qkv, Segments, require};

/// Sequences are the second axis of its grid.
const MOST_SEQUENCES: usize = 65_535;
/// Keys in its paged kernel's tile, which may not straddle pages.
const PAGED_TILE: usize = 32;

unsafe extern "C" {
    /// From `kernels/flash_api.cu`. Addresses are on the device, and strides count elements.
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

/// A pack as flash-attn takes it: each segment is a sequence with keys of its own, its context's and then its rows'.
/// With fewer queries than keys, the causal mask lines up their ends.
pub struct Unshared {
    query_ends: Indices,
    key_ends: Indices,
    /// The pack's row for each key, if any is shared.
    key_rows: Option<Indices>,
}

impl Unshared {
    fn new(segments: &Segments) -> Self {
        let shares = segments.iter().any(|segment| !segment.context.is_empty());
        Self {
            query_ends: running_totals(segments.iter().map(|segment| segment.rows.len())),
            key_ends: running_totals(segments.iter().map(|segment| segment.visible().map(|rows| rows.len()).sum())),
            key_rows: shares
                .then(|| segments.iter().flat_map(|segment| segment.visible().cloned().flatten()).collect()),
        }
    }
}

enum Layout<'a> {
    Packed(&'a Unshared),
    Paged(&'a Pages),
}

pub fn packed(cuda: &Cuda, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended> {
    require!(input.tokens(heads, segments)? == input.key.dim(0)?);
    let unshared = cached(&segments.unshared, || Ok(Unshared::new(segments)))?;
    let copies = |x: &Tensor| unshared.key_rows.as_ref().map_or(Ok(x.clone()), |rows| cuda.gather(x, rows));
    let input = Qkv { query: input.query.clone(), key: copies(&input.key)?, value: copies(&input.value)? };
    attend(cuda, &input, heads, Layout::Packed(unshared))
}

pub fn paged(cuda: &Cuda, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Tensor> {
    require!(input.queries(heads)? == pages.sequences() && pages.size.is_multiple_of(PAGED_TILE));
    require!(pages.table.are_below(input.key.dim(0)? / pages.size));
    require!(longest(&pages.ends) as usize <= pages.width * pages.size);
    Ok(attend(cuda, input, heads, Layout::Paged(pages))?.output)
}

fn longest(ends: &[u32]) -> u32 {
    ends.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
}

fn attend(cuda: &Cuda, input: &Qkv, heads: Heads, layout: Layout) -> Result<Attended> {
    let tokens = input.query.dim(0)?;
    let (output, log_sum_exp) =
        (cuda.empty(input.query.shape(), DType::BF16)?, cuda.empty((heads.query, tokens), DType::F32)?);
    let [q, k, v, o] = [&input.query, &input.key, &input.value, &output].map(|x| pointer(x, DType::BF16));
    let [q, k, v, o] = [q?.0, k?.0, v?.0, o?.0];
    require!([q, k, v, o].iter().all(|address| address % 16 == 0));
    let [size, query_width, key_width, group] =
        [heads.size, heads.query_width(), heads.key_width(), heads.group()].map(|x| x as u32);

    let (is_packed, key_ends) = match layout {
        Layout::Packed(unshared) => (true, &unshared.key_ends),
        Layout::Paged(pages) => (false, &pages.ends),
    };
    // A decoding sequence has one query. Its heads that share a key head go as the rows of one, with no mask, so that
    // the cache is read once. Nothing but tensors may change between replays, so the longest key is that of a full
    // table.
    let (query_heads, [batch_stride, row_stride, head_stride], query_ends, [longest_query, longest_key]) = match layout
    {
        Layout::Packed(Unshared { query_ends, .. }) => {
            (heads.query, [0, query_width, size], cuda.indices(query_ends)?.0, [longest(query_ends), longest(key_ends)])
        }
        Layout::Paged(pages) => {
            (heads.key, [query_width, size, group * size], 0, [group, (pages.width * pages.size) as u32])
        }
    };
    let (table, table_stride, page) = match layout {
        Layout::Packed(_) => (0, 0, 0),
        Layout::Paged(pages) => (cuda.indices(&pages.table)?.0, pages.width as u32, pages.size as u32),
    };
    let sequences = key_ends.len() - 1;
    require!(sequences <= MOST_SEQUENCES);
    let (key_ends, sums) = (cuda.indices(key_ends)?.0, pointer(&log_sum_exp, DType::F32)?.0);
    cuda.stream.context().bind_to_thread().w()?;
    // SAFETY: the callers have checked the shapes and the pages, and either layout writes a sum for each head of each
    // query.
    #[rustfmt::skip]
    unsafe {
        run_mha(
            q, k, v, o, sums, 0,
            query_ends, key_ends,
            batch_stride, page * key_width, page * key_width, batch_stride, 0,
            row_stride, key_width, key_width, row_stride,
            head_stride, size, size, head_stride,
            sequences as u32, query_heads as u32, heads.key as u32, size, size, heads.scale(),
            longest_query, longest_key, longest_query.next_multiple_of(128), longest_key.next_multiple_of(128),
            tokens as u32,
            1, is_packed.into(), is_packed.into(),
            if is_packed { longest_key as c_int } else { -1 }, if is_packed { 0 } else { -1 }, 0.0,
            table, table_stride, page as c_int,
            0, 0, 0,
            cuda.stream.cu_stream().cast(),
        );
    };
    Ok(Attended { output, log_sum_exp: log_sum_exp.t()? })
}
