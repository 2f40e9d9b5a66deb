//! Kernels on rows of logits: log-probabilities and entropy, their gradient, and sampling.

use candle_core::{DType, Result, Tensor};
use half::bf16;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::dispatch::{dispatch, here, vectorized};
use super::element::Precision;
use super::memory::{Scratch, for_rows, from_rows, read, write};
use super::simd::{PARTIALS, exp, max, prefetch, sum, sum_partials};
use crate::require;
use crate::{SampleRequest, SampledToken, Sampling, TokenGradient, TokenMask, TokenStats};

/// Softmax weights are summed in float32 within chunks of this length, and the chunks' sums are added in float64.
const CHUNK: usize = 1024;

/// The distribution `softmax(logits / temperature)` of one row.
struct Distribution<'a> {
    logits: &'a [f32],
    /// The unnormalised probabilities, scaled so that the largest is 1.
    weights: &'a [f32],
    largest_logit: f32,
    inverse_temperature: f32,
    /// The sum of `weights`.
    total: f64,
    entropy: f32,
    sum_pi_squared: f32,
}

impl<'a> Distribution<'a> {
    fn new(logits: &'a [f32], temperature: f32, scratch: &'a mut Scratch) -> Self {
        let weights = scratch.floats(logits.len());
        let inverse_temperature = temperature.recip();
        let (largest_logit, sums) = dispatch(here!(), SoftmaxWeights { logits, weights, inverse_temperature });
        let WeightSums { total, weighted, squares } = sums;
        let entropy = (total.ln() - weighted * f64::from(inverse_temperature) / total) as f32;
        let sum_pi_squared = (squares / (total * total)) as f32;
        Self { logits, weights, largest_logit, inverse_temperature, total, entropy, sum_pi_squared }
    }

    fn log_weight(&self, token: usize) -> f64 {
        f64::from((self.logits[token] - self.largest_logit) * self.inverse_temperature)
    }

    fn stats(&self, token: usize) -> TokenStats {
        TokenStats {
            log_prob: (self.log_weight(token) - self.total.ln()) as f32,
            entropy: self.entropy,
            sum_pi_squared: self.sum_pi_squared,
            log_sum_exp: (f64::from(self.largest_logit * self.inverse_temperature) + self.total.ln()) as f32,
        }
    }

    fn mass(&self, tokens: &[usize]) -> f64 {
        tokens.iter().map(|&token| f64::from(self.weights[token])).sum()
    }

    /// Returns the index in `tokens` at which their cumulative weight exceeds `mass`. If it never does, returns the
    /// index of the last token that has any weight.
    fn inverse_cdf(&self, tokens: impl Iterator<Item = usize>, mut mass: f64) -> usize {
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

    /// Samples from the whole vocabulary, given a `uniform` number in `[0, 1)`. It finds the chunk first, and then the
    /// token within it.
    fn sample_unfiltered(&self, uniform: f64) -> usize {
        let mut mass = uniform * self.total;
        let mut start = 0;
        for (index, weights) in self.weights.chunks(CHUNK).enumerate() {
            let chunk_mass = f64::from(vectorized(
                here!(),
                #[inline(always)]
                || sum(weights, |weight| weight),
            ));
            if chunk_mass > 0.0 {
                start = index * CHUNK;
                if mass < chunk_mass {
                    break;
                }
                mass -= chunk_mass;
            }
        }
        start + self.inverse_cdf(start..self.weights.len().min(start + CHUNK), mass)
    }

    /// Returns the tokens that survive top-k and then top-p, in order of token id.
    fn top_k_top_p(&self, top_k: Option<usize>, top_p: f64) -> Vec<usize> {
        let by_descending_logit = |a: &usize, b: &usize| self.logits[*b].total_cmp(&self.logits[*a]).then(a.cmp(b));
        // All the tokens below this weight together weigh less than `1 - top_p`. They cannot be in the nucleus, so they
        // need not be sorted.
        let floor = if top_k.is_some() { 0.0 } else { ((1.0 - top_p) * self.total / self.weights.len() as f64) as f32 };
        let mut kept: Vec<usize> = (0..self.weights.len()).filter(|&token| self.weights[token] >= floor).collect();
        let mut total = self.total;
        if let Some(top_k) = top_k.filter(|&top_k| top_k < kept.len()) {
            kept.select_nth_unstable_by(top_k, by_descending_logit);
            kept.truncate(top_k);
            total = self.mass(&kept);
        }
        kept.sort_unstable_by(by_descending_logit);
        kept.truncate(self.inverse_cdf(kept.iter().copied(), top_p * total) + 1);
        kept.sort_unstable();
        kept
    }

    fn sample(&self, uniform: f64, sampling: Sampling) -> SampledToken {
        let (token, mass) = if sampling.temperature == 0.0 || !self.total.is_finite() {
            (self.logits.iter().position(|&logit| logit == self.largest_logit).unwrap_or(0), 1.0)
        } else if sampling.top_k.is_none() && sampling.top_p >= 1.0 {
            (self.sample_unfiltered(uniform), self.total)
        } else {
            let kept = self.top_k_top_p(sampling.top_k, sampling.top_p.into());
            let mass = self.mass(&kept);
            (kept[self.inverse_cdf(kept.iter().copied(), uniform * mass)], mass)
        };
        let drawn_log_prob = (self.log_weight(token) - mass.ln()).min(0.0) as f32;
        SampledToken { token: token as u32, stats: self.stats(token), drawn_log_prob }
    }
}

/// Fills `weights` with `exp((logit - largest logit) / temperature)`, and returns the largest logit and the weights'
/// sums.
struct SoftmaxWeights<'a> {
    logits: &'a [f32],
    weights: &'a mut [f32],
    inverse_temperature: f32,
}

/// Sums over the softmax weights of one row.
struct WeightSums {
    /// `Σ weight`
    total: f64,
    /// `Σ weight × (logit - largest logit)`
    weighted: f64,
    /// `Σ weight²`
    squares: f64,
}

impl WithSimd for SoftmaxWeights<'_> {
    type Output = (f32, WeightSums);

    /// The sums use explicit SIMD vectors, because the compiler does not vectorise them.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let largest = max(self.logits);
        let vocabulary = self.logits.len();
        let mut totals = [0.0; 3];
        for (weights, logits) in self.weights.chunks_mut(CHUNK).zip(self.logits.chunks(CHUNK)) {
            for (weight, logit) in weights.iter_mut().zip(logits) {
                *weight = exp((logit - largest) * self.inverse_temperature);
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
                // These prefetch the same columns of the next row.
                prefetch(logits.as_ptr().wrapping_add(vocabulary));
                prefetch(logits.as_ptr().wrapping_add(vocabulary + PARTIALS / 2));
                for (index, (&weight, &logit)) in
                    S::as_simd_f32s(weights).0.iter().zip(S::as_simd_f32s(logits).0).enumerate()
                {
                    let distance = simd.sub_f32s(logit, simd.splat_f32s(largest));
                    total[index] = simd.add_f32s(total[index], weight);
                    weighted[index] = simd.add_f32s(weighted[index], simd.mul_f32s(weight, distance));
                    squares[index] = simd.add_f32s(squares[index], simd.mul_f32s(weight, weight));
                }
            }
            for (weight, logit) in last_weights.iter().zip(last_logits) {
                rests = [rests[0] + weight, rests[1] + weight * (logit - largest), rests[2] + weight * weight];
            }
            for index in 0..3 {
                totals[index] += f64::from(rests[index] + sum_partials(&partials[index]));
            }
        }
        let [total, weighted, squares] = totals;
        (largest, WeightSums { total, weighted, squares })
    }
}

pub fn mask(logits: &Tensor, masks: &[Option<&TokenMask>]) -> Result<()> {
    /// This is finite, because the entropy multiplies each logit by its probability.
    const MASKED_LOGIT: f32 = -1e9;
    let (rows, vocabulary) = logits.dims2()?;
    require!(masks.len() == rows);
    write(logits, |logits: &mut [f32]| {
        for_rows(
            here!(),
            logits,
            vocabulary,
            #[inline(always)]
            |row, logits| {
                let Some(mask) = masks[row] else { return };
                for (index, logits) in logits.chunks_mut(32).enumerate() {
                    let word = mask.get(index).copied().unwrap_or(0);
                    for (bit, logit) in logits.iter_mut().enumerate() {
                        *logit = if word >> bit & 1 == 1 { *logit } else { MASKED_LOGIT };
                    }
                }
            },
        );
        Ok(())
    })
}

/// Returns the log-probability of each row's target, and the row's entropy. `logits` is float32 `[rows, vocabulary]`.
pub fn stats(logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(targets.len() == rows && targets.iter().all(|&target| (target as usize) < vocabulary));
    let row_stats = |(logits, &target): (&[f32], &u32)| {
        Distribution::new(logits, temperature, &mut Scratch::take()).stats(target as usize)
    };
    Ok(read::<f32>(logits)?.par_chunks(vocabulary).zip(targets).map(row_stats).collect())
}

pub fn sample(logits: &Tensor, draws: &[SampleRequest]) -> Result<Vec<SampledToken>> {
    let (rows, vocabulary) = logits.dims2()?;
    require!(draws.iter().all(|draw| draw.row < rows && draw.sampling.top_k != Some(0)));
    let logits = read::<f32>(logits)?;
    let logits = &logits[..];
    let sample_row = |draw: &SampleRequest| {
        let sampling = draw.sampling;
        let row = &logits[draw.row * vocabulary..][..vocabulary];
        Distribution::new(row, sampling.stats_temperature(), &mut Scratch::take()).sample(draw.uniform, sampling)
    };
    Ok(draws.par_iter().map(sample_row).collect())
}

/// Returns the gradient of `logits` in `dtype`. In float32 it overwrites the logits.
pub fn backward(logits: Tensor, rows: &[TokenGradient], temperature: f32, dtype: DType) -> Result<Tensor> {
    let (count, vocabulary) = logits.dims2()?;
    require!(rows.len() == count && rows.iter().all(|row| (row.target as usize) < vocabulary));
    let gradient_of_row = |row: usize| LogitGradient::new(rows[row], temperature);
    if dtype == DType::BF16 {
        let all = read::<f32>(&logits)?;
        let all = &all[..];
        return from_rows(
            here!(),
            logits.shape(),
            vocabulary,
            #[inline(always)]
            |row, out| {
                let gradient = gradient_of_row(row);
                for (out, &logit) in out.iter_mut().zip(&all[row * vocabulary..]) {
                    *out = bf16::round(gradient.at(logit));
                }
                out[rows[row].target as usize] = bf16::round(gradient.at_target());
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
                let gradient = gradient_of_row(row);
                for logit in logits.iter_mut() {
                    *logit = gradient.at(*logit);
                }
                logits[rows[row].target as usize] = gradient.at_target();
            },
        );
        Ok(())
    })?;
    Ok(logits)
}

/// The gradient of one row of logits.
struct LogitGradient {
    stats: TokenStats,
    inverse_temperature: f32,
    /// The upstream gradients, both divided by the temperature.
    d_log_prob: f32,
    d_entropy: f32,
}

impl LogitGradient {
    fn new(TokenGradient { stats, d_log_prob, d_entropy, .. }: TokenGradient, temperature: f32) -> Self {
        let inverse_temperature = temperature.recip();
        Self {
            stats,
            inverse_temperature,
            d_log_prob: d_log_prob * inverse_temperature,
            d_entropy: d_entropy * inverse_temperature,
        }
    }

    /// The gradient of a logit that is not the target.
    #[inline(always)]
    fn at(&self, logit: f32) -> f32 {
        let log_prob = logit * self.inverse_temperature - self.stats.log_sum_exp;
        -exp(log_prob) * (self.d_log_prob + self.d_entropy * (log_prob + self.stats.entropy))
    }

    /// The gradient of the target's logit. It has a formula of its own, because `1 - p` loses precision when the target
    /// is nearly certain.
    fn at_target(&self) -> f32 {
        let TokenStats { log_prob, entropy, .. } = self.stats;
        -log_prob.exp_m1() * self.d_log_prob - log_prob.exp() * self.d_entropy * (log_prob + entropy)
    }
}
