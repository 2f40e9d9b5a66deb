//! From rows of logits to log-probabilities, entropy, their gradient, and sampled tokens.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{CHUNK, Grid, MOST_THREADS, Pointer, WARP, launch, pointer};
use crate::{Draw, Kernels, SampledToken, Sampling, TokenGradient, TokenStats, TopRequest, TopTokens, require};

/// As in `sample.cuh`, whose blocks have the most threads.
const TOKEN_BITS: usize = 22;

pub fn stats(cuda: &Cuda, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(targets.len() == rows && targets.iter().all(|&target| (target as usize) < vocabulary));
    let out = cuda.empty(rows * 4, DType::F32)?;
    let targets = Tensor::new(targets, cuda.device())?;
    let grid = Grid::of(rows, vocabulary.div_ceil(CHUNK).next_multiple_of(WARP).min(MOST_THREADS));
    let [to, from, chosen] = [pointer(&out, DType::F32)?, pointer(logits, DType::F32)?, pointer(&targets, DType::U32)?];
    // SAFETY: each row has a target within it, and room for four floats.
    unsafe { launch!(cuda, "token_stats", grid, to, from, chosen, temperature.recip(), vocabulary) }?;
    Ok(out.to_vec1()?.chunks(4).map(TokenStats::from_fields).collect())
}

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
    let sharpness = temperature.recip();
    // SAFETY: each row has its six fields, and a thread reads its chunk before it writes it.
    unsafe {
        launch!(
            cuda,
            "token_stats_backward",
            grid,
            &out,
            &logits,
            pointer(&tokens, DType::U32)?,
            sharpness,
            rows,
            vocabulary
        )
    }?;
    Ok(out)
}

/// As `Draw` in `sample.cuh`.
pub const DRAW_WORDS: usize = 6;

pub fn draw_words(Draw { row, uniform, sampling }: Draw) -> [u32; DRAW_WORDS] {
    let top_k = if sampling.temperature > 0.0 { sampling.top_k.unwrap_or(usize::MAX).min(1 << TOKEN_BITS) } else { 1 };
    let [low, high] = bytemuck::cast(uniform);
    let sharpness = sampling.stats_temperature().recip();
    [low, high, row as u32, top_k as u32, sharpness.to_bits(), sampling.top_p.to_bits()]
}

pub fn sample(cuda: &Cuda, logits: &Tensor, draws: &[Draw]) -> Result<Vec<SampledToken>> {
    let rows = logits.dim(0)?;
    require!(draws.iter().all(|draw| draw.row < rows && draw.sampling.top_k != Some(0)));
    let out = cuda.empty((draws.len(), SampledToken::FIELDS), DType::F32)?;
    let draws = Tensor::from_iter(draws.iter().flat_map(|&draw| draw_words(draw)), cuda.device())?;
    // SAFETY: each draw names a row that exists.
    unsafe { sample_into(cuda, &out, logits, pointer(&draws, DType::U32)?) }?;
    Ok(out.to_vec2()?.iter().map(|fields| SampledToken::from_fields(fields)).collect())
}

/// # Safety
/// There is a draw for each row of `out`, and each names a row of `logits`.
pub unsafe fn sample_into(cuda: &Cuda, out: &Tensor, logits: &Tensor, draws: Pointer) -> Result<()> {
    let (count, fields) = out.dims2()?;
    let vocabulary = logits.dim(1)?;
    require!(fields == SampledToken::FIELDS && vocabulary < 1 << TOKEN_BITS);
    let [to, from] = [pointer(out, DType::F32)?, pointer(logits, DType::F32)?];
    // SAFETY: the caller's promise.
    unsafe { launch!(cuda, "sample", Grid::of(count, MOST_THREADS), to, from, draws, vocabulary) }
}

pub fn top_tokens(cuda: &Cuda, logits: &Tensor, requests: &[TopRequest]) -> Result<Vec<TopTokens>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(vocabulary < 1 << TOKEN_BITS);
    require!(requests.iter().all(|request| request.row < rows && request.count > 0 && request.temperature > 0.0));
    let count_of = |request: &TopRequest| request.count.min(vocabulary);
    let Some(most) = requests.iter().map(count_of).max() else { return Ok(Vec::new()) };
    let as_draw = |request: &TopRequest| {
        let sampling = Sampling { temperature: request.temperature, top_k: Some(count_of(request)), top_p: 1.0 };
        draw_words(Draw { row: request.row, uniform: 0.0, sampling })
    };
    let draws = Tensor::from_iter(requests.iter().flat_map(as_draw), cuda.device())?;
    let out = cuda.empty((requests.len(), most, 2), DType::F32)?;
    let [to, from, asked] = [pointer(&out, DType::F32)?, pointer(logits, DType::F32)?, pointer(&draws, DType::U32)?];
    // SAFETY: each request names a row that exists, and has room for its tokens.
    unsafe { launch!(cuda, "top_tokens", Grid::of(requests.len(), MOST_THREADS), to, from, asked, most, vocabulary) }?;
    let of_request = |(request, found): (&TopRequest, Vec<Vec<f32>>)| {
        found[..count_of(request)].iter().map(|pair| (pair[0] as u32, pair[1])).collect()
    };
    Ok(requests.iter().zip(out.to_vec3()?).map(of_request).collect())
}
