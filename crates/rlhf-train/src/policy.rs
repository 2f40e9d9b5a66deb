//! What the trainer asks of a model without changing it: responses, and a number for each of their tokens.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::Tokenizer;
use rlhf_model::{Limits, Model, Pack, Request, SamplerConfig, Sampling, StreamKey, micro_batches};
use rlhf_track::console::Bar;

use crate::example::{Example, Response};
use crate::interrupt;
use crate::memory::{GB, default_token_budget};
use crate::settings::{Learning, Settings};
use crate::trajectory::{Flat, Trajectory};

pub fn limits(learning: &Learning, settings: &Settings) -> Limits {
    Limits {
        tokens: learning.max_tokens.unwrap_or_else(default_token_budget),
        sequences: learning.micro_batch_size.unwrap_or(usize::MAX),
        share_prefixes: settings.model.share_prefixes,
    }
}

/// How to answer prompts.
#[derive(Clone)]
pub struct Responder {
    pub config: SamplerConfig,
    /// Responses to each prompt.
    pub n: usize,
    tokenizer: Arc<Tokenizer>,
}

impl Responder {
    pub fn for_training(settings: &Settings, tokenizer: &Arc<Tokenizer>) -> Self {
        let rollout = &settings.rollout;
        let config = SamplerConfig {
            sampling: Sampling {
                temperature: rollout.temperature as f32,
                top_k: rollout.top_k,
                top_p: rollout.top_p as f32,
            },
            max_new_tokens: settings.data.max_response_length,
            end_tokens: if rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() },
            limits: Limits { sequences: rollout.max_sequences, ..limits(&settings.actor.learning, settings) },
            cache_bytes: (rollout.cache_gb * GB) as usize,
        };
        Self { config, n: rollout.n, tokenizer: tokenizer.clone() }
    }

    pub fn for_validation(settings: &Settings, tokenizer: &Arc<Tokenizer>) -> Self {
        let val = &settings.val;
        let sampling = Sampling { temperature: val.temperature as f32, top_k: val.top_k, top_p: val.top_p as f32 };
        Self::for_training(settings, tokenizer).with(sampling, val.n)
    }

    pub fn with(&self, sampling: Sampling, n: usize) -> Self {
        Self { config: SamplerConfig { sampling, ..self.config.clone() }, n, tokenizer: self.tokenizer.clone() }
    }

    /// The responses to each example in turn, with `old` filled in. `key` names the stream of a row's sample.
    pub fn respond(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
    ) -> Result<Vec<Trajectory>> {
        let streams = |row: usize| (0..self.n).map(|sample| key(row, sample)).collect();
        let requests: Vec<Request> = examples
            .iter()
            .map(|example| Request { prompt: &example.prompt, streams: streams(example.index) })
            .collect();
        let bar = Bar::new(label, examples.len() * self.n * self.config.max_new_tokens);
        let completions = model.sample(&requests, &self.config, &|done| {
            bar.set(done);
            interrupt::check()
        })?;

        let mut trajectories = Vec::new();
        for (index, completion) in completions.into_iter().enumerate() {
            let drawn = &completion.tokens;
            let response = Response {
                tokens: drawn.iter().map(|drawn| drawn.token).collect(),
                mask: vec![true; drawn.len()],
                rollout_log_probs: Some(drawn.iter().map(|drawn| drawn.drawn_log_prob).collect()),
                truncated: completion.truncated,
            };
            let old = drawn.iter().map(|drawn| drawn.stats).collect();
            trajectories
                .push(Trajectory { old, ..Trajectory::new(&examples[index / self.n], response, &self.tokenizer)? });
        }
        Ok(trajectories)
    }
}

/// Splits the trajectories at `indices` into passes.
pub fn passes(batch: &[Trajectory], indices: &[usize], limits: Limits) -> Vec<Vec<usize>> {
    let positions = micro_batches(&Flat::of(batch, indices).sequences(), limits);
    positions.into_iter().map(|pass| pass.into_iter().map(|position| indices[position]).collect()).collect()
}

/// Runs `pass` over the trajectories at `indices`, and gives each index with its tokens' results.
pub fn evaluate<T: Clone>(
    batch: &[Trajectory],
    indices: &[usize],
    limits: Limits,
    label: &str,
    pass: impl Fn(&Pack) -> Result<Vec<T>>,
) -> Result<Vec<(usize, Vec<T>)>> {
    let (bar, mut results) = (Bar::new(label, indices.len()), Vec::new());
    for members in passes(batch, indices, limits) {
        interrupt::check()?;
        let flat = Flat::of(batch, &members);
        let outputs = pass(&Pack::new(&flat.sequences(), limits.share_prefixes)?)?;
        bar.advance(members.len());
        results.extend(members.into_iter().zip(flat.split(&outputs)));
    }
    Ok(results)
}
