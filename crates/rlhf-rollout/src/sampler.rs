//! Samples responses to prompts. The work is shared among the ranks, and every rank gets all the results.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use rlhf_data::{Detail, Episode, Example, Tokenizer};
use rlhf_dist::interrupt;
use rlhf_model::{Cluster, Ending, EngineConfig, Model, Occupancy, Request, Sampling, Stop, StreamKey};
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::console::Bar;

use crate::response::{Response, into_episodes};
use crate::stop::StopTexts;
use crate::task::Task;

#[derive(Clone)]
pub struct Sampler {
    config: EngineConfig,
    /// Responses to each prompt.
    pub n: usize,
    stop: Vec<String>,
    /// Of a prompt and its response together.
    max_length: Option<usize>,
    /// Of each call since the last report.
    occupancies: Arc<Mutex<Vec<Occupancy>>>,
    tokenizer: Arc<Tokenizer>,
    cluster: Arc<Cluster>,
    /// What plays the episodes, if they are more than one response.
    pub task: Option<Arc<Task>>,
    /// What is kept of the policy's view of each token.
    pub detail: Detail,
    is_abandoned: Option<Arc<AtomicBool>>,
}

impl Sampler {
    pub fn new(config: EngineConfig, settings: &Settings, tokenizer: Arc<Tokenizer>, cluster: Arc<Cluster>) -> Self {
        let end_tokens = if settings.rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() };
        let n = settings.rollout.n;
        let stop = settings.rollout.stop.clone();
        let occupancies = Arc::default();
        let config = EngineConfig { end_tokens, ..config };
        let max_length = settings.model.max_length;
        Self {
            config,
            n,
            stop,
            max_length,
            occupancies,
            tokenizer,
            cluster,
            task: None,
            detail: Detail::Nothing,
            is_abandoned: None,
        }
    }

    pub fn with(&self, sampling: Sampling, n: usize) -> Self {
        Self { config: EngineConfig { sampling, ..self.config.clone() }, n, ..self.clone() }
    }

    /// The same on other ranks and devices, for a thread that a signal does not stop.
    pub fn beside(&self, cluster: Arc<Cluster>, is_abandoned: Arc<AtomicBool>) -> Self {
        Self { cluster, is_abandoned: Some(is_abandoned), detail: Detail::Nothing, ..self.clone() }
    }

    /// The responses to each example in turn. `key` names the stream of a row's sample.
    pub fn respond(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
    ) -> Result<Vec<Episode>> {
        into_episodes(self.draw(model, examples, key, label)?, examples, &self.tokenizer)
    }

    /// The same before they are joined to their examples.
    pub(crate) fn draw(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
    ) -> Result<Vec<Response>> {
        let most_tokens = self.n * self.config.max_new_tokens;
        let ranks = &self.cluster.ranks;
        let work: Vec<_> = examples.iter().map(|example| (&example.prompt[..], most_tokens)).collect();
        let own = self.cluster.own(&work, ranks.column, self.config.limits.tokens)?;
        let places = own.iter().flat_map(|&at| (0..self.n).map(move |sample| (at, sample)));
        let (responses, occupancy): (Vec<Response>, _) = if let Some(task) = &self.task {
            let episodes = places.clone().map(|(at, sample)| (examples[at].clone(), key(examples[at].index, sample)));
            let (played, occupancy) = task.play(model, &self.config, episodes.collect(), (label, &|| self.check()))?;
            let responses =
                places.zip(played).map(|((at, _), it)| Response::played(at, &examples[at], it, self.detail));
            (ranks.tensor.lead(|| Ok(responses.collect()))?, occupancy)
        } else {
            let streams = |row: usize| (0..self.n).map(|sample| key(row, sample)).collect();
            let request = |&at: &usize| Request { prompt: work[at].0, streams: streams(examples[at].index) };
            let bar = Bar::new(label, own.len() * most_tokens);
            let stop_texts = StopTexts::new(self.stop.clone(), &self.tokenizer)?;
            let stop: Stop = &|tokens| stop_texts.end(tokens);
            let progress = |done| {
                bar.set(done);
                self.check()
            };
            let keep = |request: usize, it| Response::sampled(own[request], it, self.detail);
            let requests = Vec::from_iter(own.iter().map(request));
            let ending = Ending { stop: (!self.stop.is_empty()).then_some(stop), max_length: self.max_length };
            model.sample_until(&requests, &self.config, ending, &progress, keep)?
        };
        self.occupancies.lock().unwrap_or_else(PoisonError::into_inner).push(occupancy);
        let mut all = ranks.column.pool(responses)?;
        all.sort_by_key(|response| response.example);
        Ok(all)
    }

    fn check(&self) -> Result<()> {
        let Some(is_abandoned) = &self.is_abandoned else { return interrupt::check() };
        ensure!(!is_abandoned.load(Ordering::Relaxed), "the run has ended");
        Ok(())
    }

    /// How this rank has sampled since the last call.
    pub fn report(&self, metrics: &mut Metrics) {
        let calls = std::mem::take(&mut *self.occupancies.lock().unwrap_or_else(PoisonError::into_inner));
        let sum = |field: fn(&Occupancy) -> f64| calls.iter().map(field).sum::<f64>();
        metrics.set("perf/sampling/prompt_passes", sum(|call| call.prompt_passes as f64));
        metrics.set("perf/sampling/prompt_tokens", sum(|call| call.prompt_tokens as f64));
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
}
