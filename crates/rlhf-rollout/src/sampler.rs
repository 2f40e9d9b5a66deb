//! Samples responses to prompts. The work is shared among the ranks, and every rank gets all the results.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rlhf_data::{Drawn, Episode, Example, PolicyStats, Tokenizer};
use rlhf_dist::interrupt;
use rlhf_model::{
    Cluster, Completion, EngineConfig, Model, Occupancy, Request, SampledToken, Sampling, Stop, StreamKey, TokenStats,
};
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::console::Bar;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::completion::Sequence;
use crate::stop::StopTexts;
use crate::task::{Played, Task};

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
}

impl Sampler {
    pub fn new(config: EngineConfig, settings: &Settings, tokenizer: Arc<Tokenizer>, cluster: Arc<Cluster>) -> Self {
        let end_tokens = if settings.rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() };
        let (n, stop, occupancies) = (settings.rollout.n, settings.rollout.stop.clone(), Arc::default());
        let (config, max_length) = (EngineConfig { end_tokens, ..config }, settings.model.max_length);
        Self { config, n, stop, max_length, occupancies, tokenizer, cluster, task: None }
    }

    pub fn with(&self, sampling: Sampling, n: usize) -> Self {
        Self { config: EngineConfig { sampling, ..self.config.clone() }, n, ..self.clone() }
    }

    /// The responses to each example in turn. `key` names the stream of a row's sample.
    pub fn respond(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
    ) -> Result<Vec<Episode>> {
        let most_tokens = self.n * self.config.max_new_tokens;
        let work: Vec<_> = examples.iter().map(|example| (&example.prompt[..], most_tokens)).collect();
        let own = self.cluster.own(&work, self.cluster.ranks.column, self.config.limits.tokens)?;
        if let Some(task) = &self.task {
            let of_row = |&at: &usize| (0..self.n).map(move |sample| (&examples[at], sample));
            let episodes = own.iter().flat_map(of_row).map(|(it, sample)| (it.clone(), key(it.index, sample)));
            let (played, occupancy) = task.play(model, &self.config, episodes.collect(), label)?;
            let played = (self.cluster.ranks.tensor.lead(|| Ok(played))?, occupancy);
            return self.gather(own, played)?.map(|(at, played)| self.played(&examples[at], played)).collect();
        }
        let streams = |row: usize| (0..self.n).map(|sample| key(row, sample)).collect();
        let requests: Vec<Request> =
            own.iter().map(|&at| Request { prompt: work[at].0, streams: streams(examples[at].index) }).collect();
        let bar = Bar::new(label, own.len() * most_tokens);
        let stop_texts = StopTexts::new(self.stop.clone(), &self.tokenizer)?;
        let stop: Stop = &|tokens| stop_texts.end(tokens);
        let progress = |done| {
            bar.set(done);
            interrupt::check()
        };
        let sampled =
            model.sample_until(&requests, &self.config, (!self.stop.is_empty()).then_some(stop), &progress)?;
        self.gather(own, sampled)?.map(|(at, completion)| self.sampled(&examples[at], completion)).collect()
    }

    /// From this rank's results for the examples at `own` to all ranks', each with its example's place.
    fn gather<T: Serialize + DeserializeOwned>(
        &self,
        own: Vec<usize>,
        (results, occupancy): (Vec<T>, Occupancy),
    ) -> Result<impl Iterator<Item = (usize, T)>> {
        self.occupancies.lock().unwrap_or_else(PoisonError::into_inner).push(occupancy);
        let own: Vec<_> = own.into_iter().flat_map(|at| std::iter::repeat_n(at, self.n)).zip(results).collect();
        let mut all: Vec<_> = self.cluster.ranks.column.exchange(own)?.into_iter().flatten().collect();
        all.sort_by_key(|(at, _)| *at);
        Ok(all.into_iter())
    }

    /// Cut where it reaches `model.max_length`, as if sampling had stopped there.
    fn sampled(&self, example: &Arc<Example>, Completion { tokens, truncated }: Completion) -> Result<Episode> {
        let room = self.max_length.unwrap_or(usize::MAX).saturating_sub(example.prompt.len());
        let truncated = truncated || tokens.len() > room;
        self.episode(
            example,
            tokens.into_iter().take(room).map(|drawn| (drawn.token, Some(drawn))).collect(),
            truncated,
        )
    }

    fn played(&self, example: &Arc<Example>, (sequences, conversation): Played) -> Result<Episode> {
        let episode = |Sequence { prompt, tokens, truncated }| {
            let other = |prompt| {
                Arc::new(Example { index: example.index, row: example.row.clone(), prompt, ..Example::default() })
            };
            self.episode(&if prompt == example.prompt { example.clone() } else { other(prompt) }, tokens, truncated)
        };
        let mut earlier: Vec<Episode> = sequences.into_iter().map(episode).collect::<Result<_>>()?;
        let last = earlier.pop().map_or_else(|| self.episode(example, Vec::new(), false), Ok)?;
        Ok(Episode { earlier, conversation: Some(conversation.into()), ..last })
    }

    /// Only the tokens that come with their draw are trained on.
    fn episode(
        &self,
        example: &Arc<Example>,
        tokens: Vec<(u32, Option<SampledToken>)>,
        truncated: bool,
    ) -> Result<Episode> {
        let describe =
            |SampledToken { stats: TokenStats { log_prob, entropy, sum_pi_squared, .. }, drawn_log_prob, .. }| {
                (drawn_log_prob, PolicyStats { log_prob, entropy, sum_pi_squared })
            };
        let (log_probs, stats) = tokens.iter().map(|(_, drawn)| drawn.map(describe).unwrap_or_default()).unzip();
        let (ids, mask) = tokens.iter().map(|(token, drawn)| (*token, drawn.is_some())).unzip();
        Ok(Episode {
            mask,
            drawn: Some(Drawn { log_probs, stats }),
            ..Episode::new(example, ids, truncated, &self.tokenizer)?
        })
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
