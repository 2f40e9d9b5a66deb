//! Per-request logit penalties, with vLLM's definitions. The host applies them, one row of logits at a time.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use rlhf_kernels::{Cpu, Kernels, SampleRequest, SampledToken, to_host};

#[derive(Clone, Debug, PartialEq)]
pub struct Penalties {
    /// Subtracted once from the logit of each token that occurs in the response.
    pub presence: f32,
    /// Subtracted from a token's logit for each of its occurrences in the response.
    pub frequency: f32,
    /// For the tokens that occur in the prompt or the response, divides positive logits and multiplies negative ones.
    pub repetition: f32,
    /// Excludes the tokens whose probability is below this fraction of the most likely token's.
    pub min_p: f32,
    /// Added to the logits of these tokens.
    pub logit_bias: BTreeMap<u32, f32>,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { presence: 0.0, frequency: 0.0, repetition: 1.0, min_p: 0.0, logit_bias: BTreeMap::new() }
    }
}

impl Penalties {
    /// Samples the next token of a response from its row of `logits`. As in vLLM, the reported log-probability is the
    /// one before any penalty.
    pub(super) fn sample(
        &self,
        logits: &Tensor,
        request: SampleRequest,
        prompt: &[u32],
        response: &[u32],
    ) -> Result<SampledToken> {
        let raw = to_host(&logits.narrow(0, request.row, 1)?)?;
        let temperature = request.sampling.stats_temperature();
        let mut penalized: Vec<f32> = raw.flatten_all()?.to_vec1()?;
        self.apply(&mut penalized, temperature, prompt, response);
        let penalized = Tensor::from_vec(penalized, raw.shape(), &Device::Cpu)?;
        let mut sampled =
            Cpu.sample(&penalized, &[SampleRequest { row: 0, ..request }])?.pop().context("no token was sampled")?;
        sampled.stats.log_prob = Cpu.token_stats(&raw, &[sampled.token], temperature)?[0].log_prob;
        Ok(sampled)
    }

    fn apply(&self, logits: &mut [f32], temperature: f32, prompt: &[u32], response: &[u32]) {
        for (&token, bias) in &self.logit_bias {
            logits[token as usize] += bias;
        }
        if self.repetition != 1.0 {
            for &token in BTreeSet::from_iter(prompt.iter().chain(response)) {
                let logit = &mut logits[token as usize];
                *logit = if *logit > 0.0 { *logit / self.repetition } else { *logit * self.repetition };
            }
        }
        let mut seen = BTreeSet::new();
        for &token in response {
            let presence = if seen.insert(token) { self.presence } else { 0.0 };
            logits[token as usize] -= self.frequency + presence;
        }
        let max_logit = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let threshold = max_logit + temperature * self.min_p.ln();
        for logit in logits.iter_mut().filter(|logit| **logit < threshold) {
            // The value must be finite, because the sampler computes the entropy from probability times logit.
            *logit = max_logit - 1e4;
        }
    }
}
