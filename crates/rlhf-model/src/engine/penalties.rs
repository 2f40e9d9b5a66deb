//! A request's own changes to the logits, as vLLM applies them. They are made on the host, a row at a time.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use rlhf_kernels::{Cpu, Draw, Kernels, SampledToken, to_host};

#[derive(Clone, Debug, PartialEq)]
pub struct Penalties {
    /// Taken from the logit of each token that the response has: once, and for each time that it has it.
    pub presence: f32,
    pub frequency: f32,
    /// Divides the positive logits of the tokens that the prompt or the response has, and multiplies the negative ones.
    pub repetition: f32,
    /// Leaves out the tokens that are less likely than this share of the likeliest.
    pub min_p: f32,
    pub logit_bias: BTreeMap<u32, f32>,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { presence: 0.0, frequency: 0.0, repetition: 1.0, min_p: 0.0, logit_bias: BTreeMap::new() }
    }
}

impl Penalties {
    /// Samples the next token of a response from its row of `logits`. As in vLLM, the log-probability that is reported
    /// is the one before any penalty.
    pub(super) fn sample(&self, logits: &Tensor, draw: Draw, prompt: &[u32], response: &[u32]) -> Result<SampledToken> {
        let raw = row_on_host(logits, draw.row)?;
        let temperature = draw.sampling.stats_temperature();
        let mut changed = raw.clone();
        self.apply(&mut changed, temperature, prompt, response);
        let changed = Tensor::from_vec(changed, (1, raw.len()), &Device::Cpu)?;
        let mut sampled = Cpu.sample(&changed, &[Draw { row: 0, ..draw }])?.pop().context("no token was sampled")?;
        sampled.stats.log_prob = log_prob(&raw, sampled.token, temperature);
        Ok(sampled)
    }

    fn apply(&self, logits: &mut [f32], temperature: f32, prompt: &[u32], response: &[u32]) {
        for (&token, bias) in &self.logit_bias {
            logits[token as usize] += bias;
        }
        for &token in BTreeSet::from_iter(prompt.iter().chain(response).filter(|_| self.repetition != 1.0)) {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / self.repetition } else { *logit * self.repetition };
        }
        let mut seen = BTreeSet::new();
        for &token in response {
            logits[token as usize] -= self.frequency + if seen.insert(token) { self.presence } else { 0.0 };
        }
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let lowest_kept = highest + temperature * self.min_p.ln();
        for logit in logits.iter_mut().filter(|logit| **logit < lowest_kept) {
            // Finite, since the sampler also sums each probability times its logit.
            *logit = highest - 1e4;
        }
    }
}

fn row_on_host(logits: &Tensor, row: usize) -> Result<Vec<f32>> {
    Ok(to_host(&logits.get(row)?)?.to_dtype(DType::F32)?.to_vec1()?)
}

pub(super) fn log_prob(logits: &[f32], token: u32, temperature: f32) -> f32 {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let scaled = |logit: f32| f64::from((logit - highest) / temperature);
    let total: f64 = logits.iter().map(|&logit| scaled(logit).exp()).sum();
    (scaled(logits[token as usize]) - total.ln()) as f32
}
