//! What the trainer asks of a model without changing it: responses, and a number for each of their tokens. The work is
//! shared among the ranks, and every rank gets all the results.

mod stop;

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rlhf_data::{Example, Response, Tokenizer};
use rlhf_dist::{Group, interrupt};
use rlhf_model::{
    Cluster, Completion, Limits, Model, Occupancy, Pack, Request, SamplerConfig, Sampling, Stop, StreamKey,
    micro_batches,
};
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::console::Bar;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::stop::StopTexts;
use crate::trajectory::{Flat, Trajectory};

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
    pub fn new(config: SamplerConfig, settings: &Settings, tokenizer: Arc<Tokenizer>, cluster: Arc<Cluster>) -> Self {
        let end_tokens = if settings.rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() };
        let (n, stop, occupancies) = (settings.rollout.n, settings.rollout.stop.clone(), Arc::default());
        Self { config: SamplerConfig { end_tokens, ..config }, n, stop, occupancies, tokenizer, cluster }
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
        let mut all: Vec<(usize, Completion)> =
            self.cluster.ranks.world.exchange::<Vec<_>>(own)?.into_iter().flatten().collect();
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
