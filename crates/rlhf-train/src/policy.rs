//! What the trainer asks of a model without changing it: responses, and a number for each of their tokens. The work is
//! shared among the ranks, and every rank gets all the results.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::Tokenizer;
use rlhf_dist::{Group, world};
use rlhf_model::{
    Completion, Hardware, Limits, Model, Pack, Request, SamplerConfig, Sampling, StreamKey, micro_batches,
};
use rlhf_track::console::Bar;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cluster::Cluster;
use crate::device::default_token_budget;
use crate::example::{Example, Response};
use crate::interrupt;
use crate::job::Job;
use crate::memory::GB;
use crate::settings::{Learning, Settings};
use crate::trajectory::{Flat, Trajectory};

pub fn limits(learning: &Learning, settings: &Settings, hardware: Hardware) -> Limits {
    Limits {
        tokens: learning.max_tokens.unwrap_or(default_token_budget(hardware)),
        sequences: learning.micro_batch_size.unwrap_or(usize::MAX),
        share_prefixes: settings.model.share_prefixes,
    }
}

/// For training, and with no end tokens.
pub fn sampler_config(settings @ Settings { rollout, .. }: &Settings, hardware: Hardware) -> SamplerConfig {
    let sequences = rollout.max_sequences.unwrap_or(if hardware.is_gpu() { 1024 } else { 128 });
    let cache_bytes =
        hardware.gpu_bytes.map_or(rollout.cache_gb * GB, |all| rollout.gpu_memory_utilization * all as f64);
    SamplerConfig {
        sampling: Sampling {
            temperature: rollout.temperature as f32,
            top_k: rollout.top_k,
            top_p: rollout.top_p as f32,
        },
        max_new_tokens: settings.data.max_response_length,
        end_tokens: Vec::new(),
        limits: Limits { sequences, ..limits(&settings.actor.learning, settings, hardware) },
        cache_bytes: cache_bytes as usize,
        graphs: hardware.is_gpu() && settings.gpu.graphs,
    }
}

/// How to answer prompts.
#[derive(Clone)]
pub struct Responder {
    config: SamplerConfig,
    /// Responses to each prompt.
    pub n: usize,
    tokenizer: Arc<Tokenizer>,
    cluster: Arc<Cluster>,
}

impl Responder {
    pub fn for_training(Job { config, tokenizer, cluster, .. }: &Job) -> Self {
        let settings = &config.settings;
        let end_tokens = if settings.rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() };
        let config = SamplerConfig { end_tokens, ..sampler_config(settings, cluster.machines.hardware) };
        Self { config, n: settings.rollout.n, tokenizer: tokenizer.clone(), cluster: cluster.clone() }
    }

    pub fn for_validation(job: &Job) -> Self {
        let val = &job.config.settings.val;
        let sampling = Sampling { temperature: val.temperature as f32, top_k: val.top_k, top_p: val.top_p as f32 };
        Self::for_training(job).with(sampling, val.n)
    }

    pub fn with(&self, sampling: Sampling, n: usize) -> Self {
        Self { config: SamplerConfig { sampling, ..self.config.clone() }, n, ..self.clone() }
    }

    /// The responses to each example in turn, with `old` filled in. `key` names the stream of a row's sample.
    pub fn respond(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
    ) -> Result<Vec<Trajectory>> {
        let most_tokens = self.n * self.config.max_new_tokens;
        let work: Vec<_> = examples.iter().map(|example| (&example.prompt[..], most_tokens)).collect();
        let own = self.cluster.own(&work, Group::default(), self.config.limits.tokens)?;
        let streams = |row: usize| (0..self.n).map(|sample| key(row, sample)).collect();
        let requests: Vec<Request> =
            own.iter().map(|&at| Request { prompt: work[at].0, streams: streams(examples[at].index) }).collect();
        let bar = Bar::new(label, own.len() * most_tokens);
        let completions = model.sample(&requests, &self.config, &|done| {
            bar.set(done);
            interrupt::check()
        })?;

        let own = own.into_iter().flat_map(|at| std::iter::repeat_n(at, self.n)).zip(completions).collect();
        let mut all: Vec<(usize, Completion)> = world().exchange::<Vec<_>>(own)?.into_iter().flatten().collect();
        all.sort_by_key(|(at, _)| *at);
        all.into_iter().map(|(at, completion)| self.trajectory(&examples[at], &completion)).collect()
    }

    fn trajectory(
        &self,
        example: &Arc<Example>,
        Completion { tokens: drawn, truncated }: &Completion,
    ) -> Result<Trajectory> {
        let response = Response {
            tokens: drawn.iter().map(|drawn| drawn.token).collect(),
            mask: vec![true; drawn.len()],
            rollout_log_probs: Some(drawn.iter().map(|drawn| drawn.drawn_log_prob).collect()),
            truncated: *truncated,
        };
        let old = drawn.iter().map(|drawn| drawn.stats).collect();
        Ok(Trajectory { old, ..Trajectory::new(example, response, &self.tokenizer)? })
    }
}

/// How trajectories are split: among the workers, and then into passes.
pub struct Splitter {
    pub limits: Limits,
    pub cluster: Arc<Cluster>,
}

impl Splitter {
    /// This rank's passes over the trajectories at `indices`.
    pub fn passes(&self, batch: &[Trajectory], indices: &[usize]) -> Result<Vec<Vec<usize>>> {
        let work: Vec<_> =
            indices.iter().map(|&index| (&batch[index].example.prompt[..], batch[index].length())).collect();
        let own = self.cluster.own(&work, self.cluster.ranks.sequence, self.limits.tokens)?;
        let own: Vec<usize> = own.into_iter().map(|at| indices[at]).collect();
        let positions = micro_batches(&Flat::of(batch, &own).sequences(), self.limits);
        Ok(positions.into_iter().map(|pass| pass.into_iter().map(|position| own[position]).collect()).collect())
    }

    pub fn pack(&self, members: &Flat) -> Result<Pack> {
        Pack::new(&members.sequences(), self.limits.share_prefixes)
    }

    /// Runs `pass` over the trajectories at `indices`, and gives each index with its tokens' results.
    pub fn evaluate<T: Clone + Serialize + DeserializeOwned>(
        &self,
        model: &Model,
        (batch, indices): (&[Trajectory], &[usize]),
        label: &str,
        pass: impl Fn(&Model, &Pack) -> Result<Vec<T>>,
    ) -> Result<Vec<(usize, Vec<T>)>> {
        if indices.is_empty() {
            return Ok(Vec::new());
        }
        let (passes, mut results) = (self.passes(batch, indices)?, Vec::new());
        let bar = Bar::new(label, passes.iter().map(Vec::len).sum());
        model.together(|| {
            for members in passes {
                interrupt::check()?;
                let flat = Flat::of(batch, &members);
                let outputs = pass(model, &self.pack(&flat)?)?;
                bar.advance(members.len());
                results.extend(members.into_iter().zip(flat.split(&outputs)));
            }
            Ok(())
        })?;
        self.cluster.pool(results)
    }
}
