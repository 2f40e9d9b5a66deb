//! What the trainer asks of a model without changing it: responses, and a number for each of their tokens. The work is
//! shared among the ranks, and every rank gets all the results.

mod stop;

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rlhf_data::{Example, Response, Tokenizer};
use rlhf_dist::{Group, world};
use rlhf_model::{
    Cluster, Completion, Hardware, Limits, Model, Occupancy, Pack, Request, SamplerConfig, Sampling, Stop, StreamKey,
    micro_batches,
};
use rlhf_settings::{Learning, Settings};
use rlhf_track::Metrics;
use rlhf_track::console::Bar;
use rlhf_track::statistics::GB;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::stop::StopTexts;
use crate::interrupt;
use crate::job::Job;
use crate::sizing::fastest_pass;
use crate::trajectory::{Flat, Trajectory};

/// For the KV cache, where no plan has chosen. A GPU's also keeps to what is free.
pub const CACHE_GB: f64 = 2.0;
const GPU_SHARE: f64 = 0.9;

pub fn limits(learning: &Learning, settings: &Settings, hardware: Hardware) -> Limits {
    Limits {
        tokens: learning.max_tokens.unwrap_or(fastest_pass(hardware)),
        sequences: learning.micro_batch_size.unwrap_or(usize::MAX),
        share_prefixes: settings.model.share_prefixes,
    }
}

/// For training, and with no end tokens.
pub fn sampler_config(settings @ Settings { rollout, .. }: &Settings, hardware: Hardware) -> SamplerConfig {
    let sequences = rollout.max_sequences.unwrap_or(if hardware.is_gpu() { 1024 } else { 128 });
    let cache_bytes = match hardware.gpu_bytes {
        Some(all) => rollout.gpu_memory_utilization.unwrap_or(GPU_SHARE) * all as f64,
        None => rollout.cache_gb.unwrap_or(CACHE_GB) * GB,
    };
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
    stop: Vec<String>,
    /// Of each call since the last report.
    occupancies: Arc<Mutex<Vec<Occupancy>>>,
    tokenizer: Arc<Tokenizer>,
    cluster: Arc<Cluster>,
}

impl Responder {
    pub fn for_training(Job { config, tokenizer, cluster, .. }: &Job) -> Self {
        let settings = &config.settings;
        let end_tokens = if settings.rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() };
        let config = SamplerConfig { end_tokens, ..sampler_config(settings, cluster.hardware()) };
        let (n, stop, occupancies) = (settings.rollout.n, settings.rollout.stop.clone(), Arc::default());
        Self { config, n, stop, occupancies, tokenizer: tokenizer.clone(), cluster: cluster.clone() }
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
        let stop_texts = StopTexts::new(&self.stop, &self.tokenizer)?;
        let stop: Stop = &|tokens| stop_texts.end(tokens);
        let progress = |done| {
            bar.set(done);
            interrupt::check()
        };
        let (completions, occupancy) =
            model.sample_until(&requests, &self.config, (!self.stop.is_empty()).then_some(stop), &progress)?;
        self.occupancies.lock().unwrap_or_else(PoisonError::into_inner).push(occupancy);

        let own = own.into_iter().flat_map(|at| std::iter::repeat_n(at, self.n)).zip(completions).collect();
        let mut all: Vec<(usize, Completion)> = world().exchange::<Vec<_>>(own)?.into_iter().flatten().collect();
        all.sort_by_key(|(at, _)| *at);
        all.into_iter().map(|(at, completion)| self.trajectory(&examples[at], &completion)).collect()
    }

    /// How this rank has sampled since the last call.
    pub fn report(&self, metrics: &mut Metrics) {
        let calls = std::mem::take(&mut *self.occupancies.lock().unwrap_or_else(PoisonError::into_inner));
        let sum = |field: fn(&Occupancy) -> f64| calls.iter().map(field).sum::<f64>();
        metrics.set("perf/sampling/prompt_passes", sum(|call| call.prompt_passes as f64));
        metrics.set("perf/sampling/preemptions", sum(|call| call.preemptions as f64));
        let steps = sum(|call| call.steps as f64);
        if steps > 0.0 {
            metrics.set("perf/sampling/at_once", sum(|call| call.rows as f64) / steps);
            if self.cluster.hardware().is_gpu() {
                let busy = sum(|call| call.busy.as_secs_f64()) / sum(|call| call.decoding.as_secs_f64());
                metrics.set("perf/sampling/gpu_busy", busy.min(1.0));
            }
        }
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
