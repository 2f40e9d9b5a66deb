//! Launches the kernels on rows of logits: log-probabilities and entropy, their gradient, and sampling.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{CHUNK, Grid, MAX_THREADS, Pointer, WARP, launch, pointer};
use crate::{
    Kernels, SampleRequest, SampledToken, Sampling, TokenGradient, TokenStats, TopRequest, TopTokens, require,
};

/// The bits of a token id. This must match `TOKEN_BITS` in `sample.cuh`, whose kernels run [`MAX_THREADS`] threads in a
/// block.
const TOKEN_BITS: usize = 22;

pub fn stats(cuda: &Cuda, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(targets.len() == rows && targets.iter().all(|&target| (target as usize) < vocabulary));
    let out = cuda.empty(rows * 4, DType::F32)?;
    let targets = Tensor::new(targets, cuda.device())?;
    let grid = Grid::new(rows, vocabulary.div_ceil(CHUNK).next_multiple_of(WARP).min(MAX_THREADS));
    let out_pointer = pointer(&out, DType::F32)?;
    let logits = pointer(logits, DType::F32)?;
    let target_pointer = pointer(&targets, DType::U32)?;
    // SAFETY: each row's target is within the vocabulary, and `out` has four floats for each row.
    unsafe {
        launch!(cuda, "token_stats", grid, out_pointer, logits, target_pointer, temperature.recip(), vocabulary)
    }?;
    Ok(out.to_vec1()?.chunks(4).map(TokenStats::from_fields).collect())
}

/// Returns the gradient of `logits` in the working precision. In float32 it overwrites the logits.
pub fn backward(cuda: &Cuda, logits: Tensor, tokens: &[TokenGradient], temperature: f32) -> Result<Tensor> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(tokens.len() == rows);
    let fields = |&TokenGradient { target, stats, d_log_prob, d_entropy }: &TokenGradient| {
        let floats = [stats.log_prob, stats.entropy, stats.log_sum_exp, d_log_prob, d_entropy];
        [target].into_iter().chain(floats.map(f32::to_bits))
    };
    let tokens = Tensor::from_iter(tokens.iter().flat_map(fields), cuda.device())?;
    let out =
        if logits.dtype() == cuda.precision() { logits.clone() } else { cuda.empty(logits.shape(), cuda.precision())? };
    let grid = Grid::chunks(rows, vocabulary);
    let inverse_temperature = temperature.recip();
    let token_pointer = pointer(&tokens, DType::U32)?;
    // SAFETY: each row has its six fields, and a thread reads its chunk before it overwrites it.
    unsafe {
        launch!(cuda, "token_stats_backward", grid, &out, &logits, token_pointer, inverse_temperature, rows, vocabulary)
    }?;
    Ok(out)
}

/// The size in words of `SampleRequest` in `sample.cuh`.
pub const DRAW_WORDS: usize = 6;

/// Encodes one request as the kernels' `SampleRequest` struct. Greedy sampling is a `top_k` of 1.
pub fn draw_words(SampleRequest { row, uniform, sampling }: SampleRequest) -> [u32; DRAW_WORDS] {
    let top_k = if sampling.temperature > 0.0 { sampling.top_k.unwrap_or(usize::MAX).min(1 << TOKEN_BITS) } else { 1 };
    let [low, high] = bytemuck::cast(uniform);
    let inverse_temperature = sampling.stats_temperature().recip();
    [low, high, row as u32, top_k as u32, inverse_temperature.to_bits(), sampling.top_p.to_bits()]
}

pub fn sample(cuda: &Cuda, logits: &Tensor, draws: &[SampleRequest]) -> Result<Vec<SampledToken>> {
    let rows = logits.dim(0)?;
    require!(draws.iter().all(|draw| draw.row < rows && draw.sampling.top_k != Some(0)));
    let out = cuda.empty((draws.len(), SampledToken::FIELDS), DType::F32)?;
    let draws = Tensor::from_iter(draws.iter().flat_map(|&draw| draw_words(draw)), cuda.device())?;
    // SAFETY: each request's row is within `logits`.
    unsafe { sample_into(cuda, &out, logits, pointer(&draws, DType::U32)?) }?;
    Ok(out.to_vec2()?.iter().map(|fields| SampledToken::from_fields(fields)).collect())
}

/// Samples one token into each row of `out`.
///
/// # Safety
/// `draws` must have a request for each row of `out`, and each request's row must be within `logits`.
pub unsafe fn sample_into(cuda: &Cuda, out: &Tensor, logits: &Tensor, draws: Pointer) -> Result<()> {
    let (count, fields) = out.dims2()?;
    let vocabulary = logits.dim(1)?;
    require!(fields == SampledToken::FIELDS && vocabulary < 1 << TOKEN_BITS);
    let out = pointer(out, DType::F32)?;
    let logits = pointer(logits, DType::F32)?;
    // SAFETY: the caller guarantees the requests.
    unsafe { launch!(cuda, "sample", Grid::new(count, MAX_THREADS), out, logits, draws, vocabulary) }
}

/// Returns the likeliest tokens of each requested row, with their log-probabilities.
pub fn top_tokens(cuda: &Cuda, logits: &Tensor, requests: &[TopRequest]) -> Result<Vec<TopTokens>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(vocabulary < 1 << TOKEN_BITS);
    require!(requests.iter().all(|request| request.row < rows && request.count > 0 && request.temperature > 0.0));
    let count_of = |request: &TopRequest| request.count.min(vocabulary);
    let Some(max_count) = requests.iter().map(count_of).max() else { return Ok(Vec::new()) };
    let as_draw = |request: &TopRequest| {
        let sampling = Sampling { temperature: request.temperature, top_k: Some(count_of(request)), top_p: 1.0 };
        draw_words(SampleRequest { row: request.row, uniform: 0.0, sampling })
    };
    let draws = Tensor::from_iter(requests.iter().flat_map(as_draw), cuda.device())?;
    let out = cuda.empty((requests.len(), max_count, 2), DType::F32)?;
    let grid = Grid::new(requests.len(), MAX_THREADS);
    let out_pointer = pointer(&out, DType::F32)?;
    let logits = pointer(logits, DType::F32)?;
    let request_pointer = pointer(&draws, DType::U32)?;
    // SAFETY: each request's row is within `logits`, and `out` has space for its tokens.
    unsafe { launch!(cuda, "top_tokens", grid, out_pointer, logits, request_pointer, max_count, vocabulary) }?;
    let tokens_of = |(request, found): (&TopRequest, Vec<Vec<f32>>)| {
        found[..count_of(request)].iter().map(|pair| (pair[0] as u32, pair[1])).collect()
    };
    Ok(requests.iter().zip(out.to_vec3()?).map(tokens_of).collect())
}
