//! Samples episodes for a list of prompts. The prompts are divided among the ranks, and every rank gets all the
//! results.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use rlhf_data::{Episode, Example, StatsLevel, Tokenizer};
use rlhf_dist::interrupt;
use rlhf_model::{
    Cluster, EngineConfig, EngineReport, EngineRequest, EngineStats, GenerateOptions, Model, SampledRoutes, Sampling,
    StopFn, StreamKey,
};
use rlhf_serve::StopStrings;
use rlhf_settings::Settings;
use rlhf_track::Metrics;
use rlhf_track::console::Bar;

use crate::sampled_episode::{SampledEpisode, into_episodes};
use crate::task::{EpisodePlace, EpisodeRequest, Task};

#[derive(Clone)]
pub struct Sampler {
    config: EngineConfig,
    /// The number of episodes for each prompt.
    pub n: usize,
    stop: Vec<String>,
    /// The maximum length of a prompt and its response together.
    max_length: Option<usize>,
    /// The engine's statistics for each call since the last report. Clones of the sampler share them.
    engine_stats: Arc<Mutex<Vec<EngineStats>>>,
    tokenizer: Arc<Tokenizer>,
    cluster: Arc<Cluster>,
    /// The task that runs multi-turn episodes. Without one, an episode is a single response.
    pub task: Option<Arc<Task>>,
    /// The step that agents are told.
    step: usize,
    /// Which token stats are kept for each sampled token.
    pub stats_level: StatsLevel,
    /// On the asynchronous sampling thread, this flag stops sampling, and signals do not.
    cancel_flag: Option<Arc<AtomicBool>>,
}

/// One of this rank's prompts.
struct LocalPrompt<'a> {
    /// The example's index in the batch.
    example_index: usize,
    example: &'a Arc<Example>,
    /// The key of each episode's random stream.
    stream_keys: Vec<StreamKey>,
}

impl Sampler {
    pub fn new(config: EngineConfig, settings: &Settings, tokenizer: Arc<Tokenizer>, cluster: Arc<Cluster>) -> Self {
        let end_tokens = if settings.rollout.ignore_eos { Vec::new() } else { tokenizer.end_tokens().into() };
        Self {
            config: EngineConfig { end_tokens, ..config },
            n: settings.rollout.n,
            stop: settings.rollout.stop.clone(),
            max_length: settings.model.max_length,
            engine_stats: Arc::default(),
            tokenizer,
            cluster,
            task: None,
            step: 0,
            stats_level: StatsLevel::Nothing,
            cancel_flag: None,
        }
    }

    /// Returns a copy with other sampling parameters.
    pub fn with_sampling(&self, sampling: Sampling, n: usize) -> Self {
        Self { config: EngineConfig { sampling, ..self.config.clone() }, n, ..self.clone() }
    }

    /// Returns a copy that tells agents this step.
    pub fn at_step(&self, step: usize) -> Self {
        Self { step, ..self.clone() }
    }

    /// Returns a copy for the asynchronous sampling thread, which has its own process groups and device streams.
    pub(crate) fn for_thread(&self, cluster: Arc<Cluster>, cancel_flag: Arc<AtomicBool>) -> Self {
        Self { cluster, cancel_flag: Some(cancel_flag), stats_level: StatsLevel::Nothing, ..self.clone() }
    }

    /// Samples `n` episodes for each example, in order. `key` maps a row's index and a sample's index to a random
    /// stream, and `label` names the progress bar. Every rank must call this.
    pub fn sample_episodes(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
    ) -> Result<Vec<Episode>> {
        let (episodes, _) = self.sample(model, examples, key, label, false)?;
        into_episodes(episodes, examples, &self.tokenizer)
    }

    /// Samples the same episodes, but leaves them in the form that can be serialized. With `record_routes`, it also
    /// returns the experts that were chosen on any rank.
    pub(crate) fn sample(
        &self,
        model: &Model,
        examples: &[Arc<Example>],
        key: impl Fn(usize, usize) -> StreamKey,
        label: &str,
        record_routes: bool,
    ) -> Result<(Vec<SampledEpisode>, SampledRoutes)> {
        let data_parallel = self.cluster.ranks.data_parallel;
        let work: Vec<_> = examples.iter().map(|example| (&example.prompt[..], self.max_tokens_per_prompt())).collect();
        let mut prompts = Vec::new();
        for example_index in self.cluster.local_indices(&work, data_parallel, self.config.limits.tokens)? {
            let example = &examples[example_index];
            let stream_keys = (0..self.n).map(|sample| key(example.index, sample)).collect();
            prompts.push(LocalPrompt { example_index, example, stream_keys });
        }
        let (local_episodes, report) = match &self.task {
            Some(task) => self.sample_multi_turn(task, model, &prompts, label, record_routes)?,
            None => self.sample_single_turn(model, &prompts, label, record_routes)?,
        };
        self.engine_stats.lock().unwrap_or_else(PoisonError::into_inner).push(report.stats);
        let mut episodes = data_parallel.all_gather_items(local_episodes)?;
        episodes.sort_by_key(|episode| episode.example_index);
        let routes = if record_routes { report.routes.all_gather(data_parallel)? } else { SampledRoutes::default() };
        Ok((episodes, routes))
    }

    fn max_tokens_per_prompt(&self) -> usize {
        self.n * self.config.max_new_tokens
    }

    fn sample_single_turn(
        &self,
        model: &Model,
        prompts: &[LocalPrompt],
        label: &str,
        record_routes: bool,
    ) -> Result<(Vec<SampledEpisode>, EngineReport)> {
        let requests: Vec<EngineRequest> = prompts
            .iter()
            .map(|prompt| EngineRequest { prompt: &prompt.example.prompt, streams: prompt.stream_keys.clone() })
            .collect();
        let stop_strings = StopStrings::new(self.stop.clone(), &self.tokenizer)?;
        let should_stop: StopFn = &|tokens| stop_strings.should_stop(tokens);
        let options = GenerateOptions {
            stop: (!self.stop.is_empty()).then_some(should_stop),
            max_length: self.max_length,
            record_routes,
        };
        let bar = Bar::new(label, prompts.len() * self.max_tokens_per_prompt());
        let on_progress = |tokens| {
            bar.set(tokens);
            self.check_cancelled()
        };
        let to_episode = |request: usize, completion| {
            SampledEpisode::single_turn(prompts[request].example_index, completion, self.stats_level)
        };
        model.generate(&requests, &self.config, options, &on_progress, to_episode)
    }

    fn sample_multi_turn(
        &self,
        task: &Task,
        model: &Model,
        prompts: &[LocalPrompt],
        label: &str,
        record_routes: bool,
    ) -> Result<(Vec<SampledEpisode>, EngineReport)> {
        let mut requests = Vec::new();
        for prompt in prompts {
            for (sample, &key) in prompt.stream_keys.iter().enumerate() {
                let place = EpisodePlace { step: self.step, group: prompt.example.index, sample };
                requests.push(EpisodeRequest { example: prompt.example.clone(), key, place });
            }
        }
        let (finished, report) =
            task.run_episodes(model, &self.config, requests, record_routes, label, &|| self.check_cancelled())?;
        let mut episodes = Vec::new();
        for (index, episode) in finished.into_iter().enumerate() {
            let prompt = &prompts[index / self.n];
            episodes.push(SampledEpisode::multi_turn(prompt.example_index, prompt.example, episode, self.stats_level));
        }
        // Only the first rank of a tensor-parallel group runs the episodes, so it broadcasts them to the others.
        let episodes = self.cluster.ranks.tensor.broadcast_from_leader(|| Ok(episodes))?;
        Ok((episodes, report))
    }

    fn check_cancelled(&self) -> Result<()> {
        let Some(cancel_flag) = &self.cancel_flag else { return interrupt::check() };
        ensure!(!cancel_flag.load(Ordering::Relaxed), "the run has ended");
        Ok(())
    }

    /// Adds this rank's `perf/sampling/` metrics for the calls since the last report.
    pub(crate) fn report(&self, metrics: &mut Metrics) {
        let calls = std::mem::take(&mut *self.engine_stats.lock().unwrap_or_else(PoisonError::into_inner));
        let sum = |field: fn(&EngineStats) -> f64| calls.iter().map(field).sum::<f64>();
        metrics.set("perf/sampling/prompt_passes", sum(|call| call.prefills as f64));
        metrics.set("perf/sampling/prompt_tokens", sum(|call| call.prefill_tokens as f64));
        metrics.set("perf/sampling/preemptions", sum(|call| call.preemptions as f64));
        let draft_tokens = sum(|call| call.draft_tokens as f64);
        metrics.set("perf/sampling/draft_tokens", draft_tokens);
        if draft_tokens > 0.0 {
            let accepted = sum(|call| call.accepted_draft_tokens as f64);
            metrics.set("perf/sampling/draft_acceptance_rate", accepted / draft_tokens);
        }
        let decode_steps = sum(|call| call.steps as f64);
        if decode_steps > 0.0 {
            metrics.set("perf/sampling/at_once", sum(|call| call.rows as f64) / decode_steps);
            if self.cluster.hardware().is_gpu() {
                let busy = sum(|call| call.busy.as_secs_f64()) / sum(|call| call.decoding.as_secs_f64());
                metrics.set("perf/sampling/gpu_busy", busy.min(1.0));
            }
        }
    }
}
