//! A request's own changes to the logits, as vLLM applies them. They are made on the host, a row at a time.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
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
        let raw = to_host(&logits.narrow(0, draw.row, 1)?)?;
        let temperature = draw.sampling.stats_temperature();
        let mut changed: Vec<f32> = raw.flatten_all()?.to_vec1()?;
        self.apply(&mut changed, temperature, prompt, response);
        let changed = Tensor::from_vec(changed, raw.shape(), &Device::Cpu)?;
        let mut sampled = Cpu.sample(&changed, &[Draw { row: 0, ..draw }])?.pop().context("no token was sampled")?;
        sampled.stats.log_prob = Cpu.token_stats(&raw, &[sampled.token], temperature)?[0].log_prob;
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
