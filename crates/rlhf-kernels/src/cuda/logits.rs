//! From rows of logits to log-probabilities, entropy, their gradient, and sampled tokens.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{CHUNK, Grid, WARP, launch, pointer};
use crate::{Draw, Kernels, Sampled, Sampling, TokenGradient, TokenStats, require};

/// `DIGITS` and `TOKEN_BITS` in `sample.cuh`.
const MOST_THREADS: usize = 1024;
const TOKEN_BITS: usize = 22;

fn stats_from(fields: &[f32]) -> TokenStats {
    TokenStats { log_prob: fields[0], entropy: fields[1], sum_pi_squared: fields[2], log_sum_exp: fields[3] }
}

pub fn stats(cuda: &Cuda, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(targets.len() == rows && targets.iter().all(|&target| (target as usize) < vocabulary));
    let (out, targets) = (cuda.empty(rows * 4, DType::F32)?, Tensor::new(targets, cuda.device())?);
    let grid = Grid::of(rows, vocabulary.div_ceil(CHUNK).next_multiple_of(WARP).min(MOST_THREADS));
    let [to, from, chosen] = [pointer(&out, DType::F32)?, pointer(logits, DType::F32)?, pointer(&targets, DType::U32)?];
    // SAFETY: each row has a target within it, and room for four floats.
    unsafe { launch!(cuda, "token_stats", grid, to, from, chosen, temperature.recip(), vocabulary) }?;
    Ok(out.to_vec1()?.chunks(4).map(stats_from).collect())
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
    let (grid, sharpness) = (Grid::chunks(rows, vocabulary), temperature.recip());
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

pub fn sample(cuda: &Cuda, logits: &Tensor, draws: &[Draw], sampling: Sampling) -> Result<Vec<Sampled>> {
    let ((rows, vocabulary), grid) = (logits.dims2()?, Grid::of(draws.len(), MOST_THREADS));
    require!(draws.iter().all(|draw| draw.row < rows) && sampling.top_k != Some(0) && vocabulary < 1 << TOKEN_BITS);
    let top_k = if sampling.temperature > 0.0 { sampling.top_k.unwrap_or(vocabulary).min(vocabulary) } else { 1 };
    let out = cuda.empty(draws.len() * 6, DType::F32)?;
    let draws = Tensor::from_iter(draws.iter().flat_map(|draw| [draw.row as f64, draw.uniform]), cuda.device())?;
    let [to, from, wanted] = [pointer(&out, DType::F32)?, pointer(logits, DType::F32)?, pointer(&draws, DType::F64)?];
    let sharpness = sampling.stats_temperature().recip();
    // SAFETY: each draw names a row that exists, and has room for six floats.
    unsafe { launch!(cuda, "sample", grid, to, from, wanted, sharpness, top_k, sampling.top_p, vocabulary) }?;
    let sampled = |fields: &[f32]| Sampled {
        token: fields[0] as u32,
        drawn_log_prob: fields[1],
        stats: stats_from(&fields[2..]),
    };
    Ok(out.to_vec1()?.chunks(6).map(sampled).collect())
}
