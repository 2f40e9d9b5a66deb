//! Samples responses to prompts. The work is shared among the ranks, and every rank gets all the results.

mod stop;

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rlhf_data::{Drawn, Episode, Example, PolicyStats, Tokenizer};
use rlhf_dist::{Group, interrupt};
use rlhf_model::{Cluster, Completion, EngineConfig, Model, Occupancy, Request, Sampling, Stop, StreamKey, TokenStats};
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::console::Bar;

use self::stop::StopTexts;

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
}

impl Sampler {
    pub fn new(config: EngineConfig, settings: &Settings, tokenizer: Arc<Tokenizer>, cluster: Arc<Cluster>) -> Self {
        let end_tokens = if settings.rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() };
        let (n, stop, occupancies) = (settings.rollout.n, settings.rollout.stop.clone(), Arc::default());
        let (config, max_length) = (EngineConfig { end_tokens, ..config }, settings.model.max_length);
        Self { config, n, stop, max_length, occupancies, tokenizer, cluster }
    }

    pub fn with(&self, sampling: Sampling, n: usize) -> Self {
        Self { config: EngineConfig { sampling, ..self.config.clone() }, n, ..self.clone() }
    }

    /// The responses to each example  in turn. `key` names the stream of a row's sample.
    pub fn respond(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
    ) -> Result<Vec<Episode>> {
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
        all.into_iter().map(|(at, completion)| self.episode(&examples[at], completion)).collect()
    }

    /// Cut where it reaches `model.max_length`, as if sampling had stopped there.
    fn episode(&self, example: &Arc<Example>, Completion { mut tokens, truncated }: Completion) -> Result<Episode> {
        let room = self.max_length.unwrap_or(usize::MAX).saturating_sub(example.prompt.len());
        let truncated = truncated || tokens.len() > room;
        tokens.truncate(room);
        let stats =
            |TokenStats { log_prob, entropy, sum_pi_squared, .. }| PolicyStats { log_prob, entropy, sum_pi_squared };
        let (log_probs, stats) = tokens.iter().map(|drawn| (drawn.drawn_log_prob, stats(drawn.stats))).unzip();
        let episode =
            Episode::new(example, tokens.iter().map(|drawn| drawn.token).collect(), truncated, &self.tokenizer)?;
        Ok(Episode { drawn: Some(Drawn { log_probs, stats }), ..episode })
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
}
