//! The reference for attention, in float32. It takes a chunk of queries at a time, so that the score matrices stay
//! small.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::{assign, log_softmax, to_f32};
use crate::{AttentionOutput, BlockSelection, Heads, PageTables, Qkv, Segment};

/// The largest number of queries in one chunk.
pub const MAX_QUERIES: usize = 512;
/// The largest number of sequences that paged attention takes together.
const MAX_SEQUENCES: usize = 32;

/// Cuts long segments into chunks. Each chunk has the earlier chunks of its segment in its context.
pub fn chunks(segments: &[Segment]) -> Vec<Segment> {
    let mut chunks = Vec::new();
    for Segment { rows, context } in segments {
        for start in rows.clone().step_by(MAX_QUERIES) {
            let mut context = context.clone();
            if start > rows.start {
                context.push(rows.start..start);
            }
            chunks.push(Segment { rows: start..rows.end.min(start + MAX_QUERIES), context });
        }
    }
    chunks
}

/// One chunk's attention weights, and its operands, each `[query heads, rows, size]`.
struct ChunkAttention {
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /// `[query heads, queries, keys]`
    weights: Tensor,
    log_sum_exp: Tensor,
}

impl ChunkAttention {
    fn new(input: &Qkv, heads: Heads, selection: Option<&BlockSelection>, chunk: &Segment) -> Result<Self> {
        let query = by_head(input.query.narrow(0, chunk.rows.start, chunk.rows.len())?, heads)?;
        let visible = |x: &Tensor| {
            let parts = chunk.visible().map(|rows| x.narrow(0, rows.start, rows.len())).collect::<Result<Vec<_>>>()?;
            by_head(Tensor::cat(&parts, 0)?, heads)
        };
        let key = visible(&input.key)?;
        let value = visible(&input.value)?;
        let keys = key.dim(1)? as u32;
        let mask = match selection {
            Some(selection) => {
                selection.check(input.query.dim(0)?, heads)?;
                sparse_mask(selection, chunk)?
            }
            None => mask(&Tensor::arange(keys - chunk.rows.len() as u32 + 1, keys + 1, key.device())?, keys, heads)?,
        };
        let scores = scores(&query, &key, heads)?.broadcast_add(&mask)?;
        let (log_weights, log_sum_exp) = log_softmax(&scores)?;
        Ok(Self { query, key, value, weights: log_weights.exp()?, log_sum_exp })
    }
}

/// Returns the scaled and soft-capped products of queries and keys.
fn scores(query: &Tensor, key: &Tensor, heads: Heads) -> Result<Tensor> {
    let scaled = (query.matmul(&key.t()?)? * f64::from(heads.scale))?;
    match heads.soft_cap {
        Some(cap) => (scaled / f64::from(cap))?.tanh()? * f64::from(cap),
        None => Ok(scaled),
    }
}

pub fn forward(
    input: &Qkv,
    heads: Heads,
    selection: Option<&BlockSelection>,
    segments: &[Segment],
) -> Result<AttentionOutput> {
    let mut outputs = Vec::new();
    let mut sums = Vec::new();
    for chunk in chunks(segments) {
        let ChunkAttention { value, weights, log_sum_exp, .. } = ChunkAttention::new(input, heads, selection, &chunk)?;
        outputs.push(by_token(&weights.matmul(&value)?, heads.query)?);
        sums.push(by_token(&log_sum_exp, heads.query)?);
    }
    Ok(AttentionOutput {
        output: Tensor::cat(&outputs, 0)?.to_dtype(input.query.dtype())?,
        log_sum_exp: Tensor::cat(&sums, 0)?,
    })
}

pub fn backward(
    d: &Tensor,
    input: &Qkv,
    output: &AttentionOutput,
    heads: Heads,
    selection: Option<&BlockSelection>,
    segments: &[Segment],
) -> Result<Qkv> {
    let zeros = || Tensor::zeros(input.key.shape(), DType::F32, d.device());
    let mut d_queries = Vec::new();
    let d_key = zeros()?;
    let d_value = zeros()?;
    for chunk in chunks(segments) {
        let ChunkAttention { query, key, value, weights, log_sum_exp } =
            ChunkAttention::new(input, heads, selection, &chunk)?;
        // With attention sinks, the saved log-sum-exp is larger, which lowers every weight.
        let with_sinks = output.log_sum_exp.narrow(0, chunk.rows.start, chunk.rows.len())?.t()?.unsqueeze(2)?;
        let weights = weights.broadcast_mul(&(log_sum_exp - with_sinks)?.exp()?)?;
        let d = by_head(d.narrow(0, chunk.rows.start, chunk.rows.len())?, heads)?;
        let d_weights = d.matmul(&value.t()?)?;
        let mean = (&d_weights * &weights)?.sum_keepdim(2)?;
        let mut d_scores = ((d_weights.broadcast_sub(&mean)? * &weights)? * f64::from(heads.scale))?;
        if let Some(cap) = heads.soft_cap {
            // This keeps the peak within the memory estimate.
            drop(d_weights);
            let tanh = (scores(&query, &key, heads)? / f64::from(cap))?;
            let slopes = (1.0 - tanh.sqr()?)?;
            d_scores = (d_scores * slopes)?;
        }
        d_queries.push(by_token(&d_scores.matmul(&key)?, heads.query)?);
        add_at(&d_key, chunk.visible(), &by_token(&d_scores.t()?.matmul(&query)?, heads.key)?)?;
        add_at(&d_value, chunk.visible(), &by_token(&weights.t()?.matmul(&d)?, heads.key)?)?;
    }
    Ok(Qkv {
        query: Tensor::cat(&d_queries, 0)?.to_dtype(d.dtype())?,
        key: d_key.to_dtype(d.dtype())?,
        value: d_value.to_dtype(d.dtype())?,
    })
}

pub fn paged(input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
    let device = input.query.device();
    let attend = |first: usize| {
        let sequences = first..pages.sequences().min(first + MAX_SEQUENCES);
        let lengths: Vec<u32> = sequences.clone().map(|sequence| pages.tokens(sequence) as u32).collect();
        let count = lengths.len();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let padded = |sequence| pages.slots(sequence).flatten().chain(std::iter::repeat(0)).take(longest as usize);
        let slots = Tensor::from_iter(sequences.flat_map(padded).map(|slot| slot as u32), device)?;
        // [sequences, key heads, longest, size]
        let cached = |cache: &Tensor| {
            to_f32(&cache.index_select(&slots, 0)?)?
                .reshape((count, (), heads.key, heads.size))?
                .transpose(1, 2)?
                .contiguous()
        };
        let query = to_f32(&input.query.narrow(0, first, count)?)?.reshape((count, heads.key, (), heads.size))?;
        let mask = mask(&Tensor::new(lengths, device)?, longest, heads)?.reshape((count, 1, 1, ()))?;
        let scores = scores(&query, &cached(&input.key)?, heads)?.broadcast_add(&mask)?;
        let (log_weights, log_sum_exp) = log_softmax(&scores)?;
        let output = log_weights.exp()?.matmul(&cached(&input.value)?)?;
        Ok((output.reshape((count, ()))?, log_sum_exp.reshape((count, ()))?))
    };
    let (outputs, sums): (Vec<_>, Vec<_>) =
        (0..pages.sequences()).step_by(MAX_SEQUENCES).map(attend).collect::<Result<_>>()?;
    Ok(AttentionOutput {
        output: Tensor::cat(&outputs, 0)?.to_dtype(input.query.dtype())?,
        log_sum_exp: Tensor::cat(&sums, 0)?,
    })
}

pub fn sink(AttentionOutput { output, log_sum_exp }: &AttentionOutput, sinks: &Tensor) -> Result<AttentionOutput> {
    let both = Tensor::stack(&[log_sum_exp.contiguous()?, sinks.broadcast_as(log_sum_exp.shape())?.contiguous()?], 2)?;
    let (shares, sums) = log_softmax(&both)?;
    let (tokens, heads) = log_sum_exp.dims2()?;
    let kept = to_f32(output)?.reshape((tokens, heads, ()))?.broadcast_mul(&shares.narrow(2, 0, 1)?.exp()?)?;
    Ok(AttentionOutput {
        output: kept.reshape(output.shape())?.to_dtype(output.dtype())?,
        log_sum_exp: sums.squeeze(2)?,
    })
}

/// Returns each token's term of the sinks' gradient, `[tokens, query heads]`.
pub fn sink_backward(
    d: &Tensor,
    AttentionOutput { output, log_sum_exp }: &AttentionOutput,
    sinks: &Tensor,
) -> Result<Tensor> {
    let (tokens, heads) = log_sum_exp.dims2()?;
    let along_output = (to_f32(d)? * to_f32(output)?)?.reshape((tokens, heads, ()))?.sum(2)?;
    (along_output * sinks.broadcast_sub(log_sum_exp)?.exp()?)?.neg()
}

/// Returns the additive mask `[queries, keys]`. It is 0 for the keys that are before a query's entry in `ends` and
/// within its window, and -∞ for the others.
fn mask(ends: &Tensor, keys: u32, heads: Heads) -> Result<Tensor> {
    let before = |start: u32| {
        Tensor::arange(start, start + keys, ends.device())?.unsqueeze(0)?.broadcast_lt(&ends.unsqueeze(1)?)
    };
    (to_f32(&before(0)?)? - to_f32(&before(heads.window.map_or(keys, |window| window as u32))?)?)?.log()
}

/// Returns the additive mask `[queries, keys]` of a chunk in block-sparse attention.
fn sparse_mask(selection: &BlockSelection, chunk: &Segment) -> Result<Tensor> {
    let blocks = selection.blocks.narrow(0, chunk.rows.start, chunk.rows.len())?;
    let rows = BlockSelection { blocks, ..*selection }.to_rows()?;
    let keys = chunk.position() + chunk.rows.len();
    let mut mask = vec![f32::NEG_INFINITY; rows.len() * keys];
    for ((position, selected), mask) in (chunk.position()..).zip(&rows).zip(mask.chunks_mut(keys)) {
        for positions in selection.sparsity.attended(selected, position) {
            mask[positions].fill(0.0);
        }
    }
    Tensor::from_vec(mask, (rows.len(), keys), selection.blocks.device())
}

/// Adds consecutive rows of `x` to the given ranges of rows of `sums`.
fn add_at<'a>(sums: &Tensor, ranges: impl Iterator<Item = &'a Range<usize>>, x: &Tensor) -> Result<()> {
    let mut taken = 0;
    for rows in ranges {
        let part = sums.narrow(0, rows.start, rows.len())?;
        assign(&part, &(&part + x.narrow(0, taken, rows.len())?)?)?;
        taken += rows.len();
    }
    Ok(())
}

/// Rearranges `[tokens, n × size]` as `[query heads, tokens, size]`, repeating KV heads for GQA.
fn by_head(x: Tensor, heads: Heads) -> Result<Tensor> {
    let tokens = x.dim(0)?;
    let present = x.dim(1)? / heads.size;
    let each = to_f32(&x)?.reshape((tokens, present, heads.size))?.transpose(0, 1)?.unsqueeze(1)?;
    let repeated = each.broadcast_as((present, heads.query / present, tokens, heads.size))?;
    repeated.contiguous()?.reshape((heads.query, tokens, heads.size))
}

/// Rearranges `[query heads, tokens, size]` as `[tokens, n × size]`, summing the query heads that share each of the `n`
/// heads.
fn by_token(x: &Tensor, n: usize) -> Result<Tensor> {
    let (heads, tokens, size) = x.dims3()?;
    let summed = if heads == n { x.clone() } else { x.reshape((n, (), tokens, size))?.sum(1)? };
    summed.transpose(0, 1)?.contiguous()?.reshape((tokens, n * size))
}
