//! From rows of logits to log-probabilities, entropy, their gradient, and sampled tokens.

use candle_core::{DType, Result, Tensor};
use half::bf16;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::dispatch::{dispatch, here, vectorized};
use super::element::Precision;
use super::memory::{Scratch, for_rows, from_rows, read, write};
use super::simd::{PARTIALS, add_up, exp, max, prefetch, sum};
use crate::require;
use crate::{Draw, SampledToken, Sampling, TokenGradient, TokenStats};

/// Weights are summed this many at a time in float32, and those sums in float64.
const RUN: usize = 1024;

/// `softmax(logits / temperature)` for one row.
struct Distribution<'a> {
    logits: &'a [f32],
    /// Proportional to the probabilities; the largest is 1.
    weights: &'a [f32],
    largest_logit: f32,
    sharpness: f32,
    total: f64,
    entropy: f32,
    sum_pi_squared: f32,
}

impl<'a> Distribution<'a> {
    fn new(logits: &'a [f32], temperature: f32, scratch: &'a mut Scratch) -> Self {
        let weights = scratch.floats(logits.len());
        let sharpness = temperature.recip();
        let (largest_logit, [total, weighted, squares]) = dispatch(here!(), Weigh { logits, weights, sharpness });
        let entropy = (total.ln() - weighted * f64::from(sharpness) / total) as f32;
        let sum_pi_squared = (squares / (total * total)) as f32;
        Self { logits, weights, largest_logit, sharpness, total, entropy, sum_pi_squared }
    }

    fn log_weight(&self, token: usize) -> f64 {
        f64::from((self.logits[token] - self.largest_logit) * self.sharpness)
    }

    fn stats(&self, token: usize) -> TokenStats {
        TokenStats {
            log_prob: (self.log_weight(token) - self.total.ln()) as f32,
            entropy: self.entropy,
            sum_pi_squared: self.sum_pi_squared,
            log_sum_exp: (f64::from(self.largest_logit * self.sharpness) + self.total.ln()) as f32,
        }
    }

    fn mass(&self, tokens: &[usize]) -> f64 {
        tokens.iter().map(|&token| f64::from(self.weights[token])).sum()
    }

    /// The index of the first of `tokens` at which their running weight passes `mass`.
    fn passes(&self, tokens: impl Iterator<Item = usize>, mut mass: f64) -> usize {
        let mut last_possible = 0;
        for (index, token) in tokens.enumerate().filter(|(_, token)| self.weights[*token] > 0.0) {
            mass -= f64::from(self.weights[token]);
            last_possible = index;
            if mass < 0.0 {
                break;
            }
        }
        last_possible
    }

    fn draw(&self, uniform: f64) -> usize {
        let mut mass = uniform * self.total;
        let mut start = 0;
        for (index, weights) in self.weights.chunks(RUN).enumerate() {
            let run = f64::from(vectorized(
                here!(),
                #[inline(always)]
                || sum(weights, |weight| weight),
            ));
            if run > 0.0 {
                start = index * RUN;
                if mass < run {
                    break;
                }
                mass -= run;
            }
        }
        start + self.passes(start..self.weights.len().min(start + RUN), mass)
    }

    /// The tokens that top-k and then top-p keep, in token order.
    fn shortlist(&self, top_k: Option<usize>, top_p: f64) -> Vec<usize> {
        let likelier = |a: &usize, b: &usize| self.logits[*b].total_cmp(&self.logits[*a]).then(a.cmp(b));
        // Tokens lighter than this cannot together reach into the nucleus, so they need no sorting.
        let floor = if top_k.is_some() { 0.0 } else { ((1.0 - top_p) * self.total / self.weights.len() as f64) as f32 };
        let mut kept: Vec<usize> = (0..self.weights.len()).filter(|&token| self.weights[token] >= floor).collect();
        let mut total = self.total;
        if let Some(top_k) = top_k.filter(|&top_k| top_k < kept.len()) {
            kept.select_nth_unstable_by(top_k, likelier);
            kept.truncate(top_k);
            total = self.mass(&kept);
        }
        kept.sort_unstable_by(likelier);
        kept.truncate(self.passes(kept.iter().copied(), top_p * total) + 1);
        kept.sort_unstable();
        kept
    }

    fn sample(&self, uniform: f64, sampling: Sampling) -> SampledToken {
        let (token, mass) = if sampling.temperature == 0.0 || !self.total.is_finite() {
            (self.logits.iter().position(|&logit| logit == self.largest_logit).unwrap_or(0), 1.0)
        } else if sampling.top_k.is_none() && sampling.top_p >= 1.0 {
            (self.draw(uniform), self.total)
        } else {
            let kept = self.shortlist(sampling.top_k, sampling.top_p.into());
            let mass = self.mass(&kept);
            (kept[self.passes(kept.iter().copied(), uniform * mass)], mass)
        };
        let drawn_log_prob = (self.log_weight(token) - mass.ln()).min(0.0) as f32;
        SampledToken { token: token as u32, stats: self.stats(token), drawn_log_prob }
    }
}

/// Fills `weights`. Gives the largest logit, and the sums of the weights, of each times its logit's distance from
/// that, and of their squares.
struct Weigh<'a> {
    logits: &'a [f32],
    weights: &'a mut [f32],
    sharpness: f32,
}

impl WithSimd for Weigh<'_> {
    type Output = (f32, [f64; 3]);

    /// In explicit vectors, since the compiler leaves these sums scalar.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let largest = max(self.logits);
        let vocabulary = self.logits.len();
        let mut totals = [0.0; 3];
        for (weights, logits) in self.weights.chunks_mut(RUN).zip(self.logits.chunks(RUN)) {
            for (weight, logit) in weights.iter_mut().zip(logits) {
                *weight = exp((logit - largest) * self.sharpness);
            }
            let (weights, last_weights) = weights.as_chunks::<PARTIALS>();
            let (logits, last_logits) = logits.as_chunks::<PARTIALS>();
            let mut partials = [[0.0; PARTIALS]; 3];
            let mut rests = [0.0; 3];
            let [total, weighted, squares] = &mut partials;
            let total = S::as_mut_simd_f32s(total).0;
            let weighted = S::as_mut_simd_f32s(weighted).0;
            let squares = S::as_mut_simd_f32s(squares).0;
            for (weights, logits) in weights.iter().zip(logits) {
                // The next row's.
                prefetch(logits.as_ptr().wrapping_add(vocabulary));
                prefetch(logits.as_ptr().wrapping_add(vocabulary + PARTIALS / 2));
                for (at, (&weight, &logit)) in
                    S::as_simd_f32s(weights).0.iter().zip(S::as_simd_f32s(logits).0).enumerate()
                {
                    let distance = simd.sub_f32s(logit, simd.splat_f32s(largest));
                    total[at] = simd.add_f32s(total[at], weight);
                    weighted[at] = simd.add_f32s(weighted[at], simd.mul_f32s(weight, distance));
                    squares[at] = simd.add_f32s(squares[at], simd.mul_f32s(weight, weight));
                }
            }
            for (weight, logit) in last_weights.iter().zip(last_logits) {
                rests = [rests[0] + weight, rests[1] + weight * (logit - largest), rests[2] + weight * weight];
            }
            for at in 0..3 {
                totals[at] += f64::from(rests[at] + add_up(&partials[at]));
            }
        }
        (largest, totals)
    }
}

pub fn stats(logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(targets.len() == rows && targets.iter().all(|&target| (target as usize) < vocabulary));
    let describe = |(logits, &target): (&[f32], &u32)| {
        Distribution::new(logits, temperature, &mut Scratch::take()).stats(target as usize)
    };
    Ok(read::<f32>(logits)?.par_chunks(vocabulary).zip(targets).map(describe).collect())
}

pub fn sample(logits: &Tensor, draws: &[Draw]) -> Result<Vec<SampledToken>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(draws.iter().all(|draw| draw.row < rows && draw.sampling.top_k != Some(0)));
    let logits = read::<f32>(logits)?;
    let logits = &logits[..];
    let draw_one = |&draw @ Draw { sampling, .. }: &Draw| {
        let row = &logits[draw.row * vocabulary..][..vocabulary];
        Distribution::new(row, sampling.stats_temperature(), &mut Scratch::take()).sample(draw.uniform, sampling)
    };
    Ok(draws.par_iter().map(draw_one).collect())
}

/// In float32 the gradient takes the logits' memory.
pub fn backward(logits: Tensor, rows: &[TokenGradient], temperature: f32, dtype: DType) -> Result<Tensor> {
    let (count, vocabulary) = logits.dims2()?;
    require!(rows.len() == count && rows.iter().all(|row| (row.target as usize) < vocabulary));
    let slopes = |row: usize| Slopes::new(rows[row], temperature);
    if dtype == DType::BF16 {
        let all = read::<f32>(&logits)?;
        let all = &all[..];
        return from_rows(
            here!(),
            logits.shape(),
            vocabulary,
            #[inline(always)]
            |row, out| {
                let slopes = slopes(row);
                for (out, &logit) in out.iter_mut().zip(&all[row * vocabulary..]) {
                    *out = bf16::round(slopes.at(logit));
                }
                out[rows[row].target as usize] = bf16::round(slopes.at_target());
            },
        );
    }
    write(&logits, |logits| {
        for_rows(
            here!(),
            logits,
            vocabulary,
            #[inline(always)]
            |row, logits| {
                let slopes = slopes(row);
                for logit in logits.iter_mut() {
                    *logit = slopes.at(*logit);
                }
                logits[rows[row].target as usize] = slopes.at_target();
            },
        );
        Ok(())
    })?;
    Ok(logits)
}

/// The gradient of one row of logits.
struct Slopes {
    stats: TokenStats,
    sharpness: f32,
    /// Each times the sharpness.
    d_log_prob: f32,
    d_entropy: f32,
}

impl Slopes {
    fn new(TokenGradient { stats, d_log_prob, d_entropy, .. }: TokenGradient, temperature: f32) -> Self {
        let sharpness = temperature.recip();
        Self { stats, sharpness, d_log_prob: d_log_prob * sharpness, d_entropy: d_entropy * sharpness }
    }

    #[inline(always)]
    fn at(&self, logit: f32) -> f32 {
        let log_prob = logit * self.sharpness - self.stats.log_sum_exp;
        -exp(log_prob) * (self.d_log_prob + self.d_entropy * (log_prob + self.stats.entropy))
    }

    /// Written afresh, because 1 - p loses its digits when the target is nearly certain.
    fn at_target(&self) -> f32 {
        let TokenStats { log_prob, entropy, .. } = self.stats;
        -log_prob.exp_m1() * self.d_log_prob - log_prob.exp() * self.d_entropy * (log_prob + entropy)
    }
}
