//! Multi-turn tasks: tools, environments and agents.
//!
//! An agent and the tool loop make the same requests, and each episode's requests go into a [`Recording`]. Episodes run
//! concurrently on an async runtime, while the calling thread runs the engine for whichever of them are waiting.

mod agent;
mod chat;
mod context;
mod process;
mod reference;
mod result;
mod runner;
mod start;
mod template_check;
mod tool_loop;
mod watchdog;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rlhf_data::Example;
use rlhf_model::{DriverConfig, EngineConfig, EngineReport, Model, StreamKey, Workload};
use rlhf_serve::{CompletionService, EpisodeLimits, Recording, ServiceConfig};
use rlhf_track::console::Bar;
use serde::Serialize;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

pub use self::chat::ChatTools;
use self::context::EpisodeContext;
pub use self::reference::ModelLoader;
pub(crate) use self::runner::FinishedEpisode;
use self::runner::{EpisodeRunner, TaskKind};
pub(crate) use self::start::import_user_code;
use crate::row_generator::RowGenerator;
use crate::tool_catalog::TaskTools;

pub struct Task {
    runner: Arc<EpisodeRunner>,
    pub service_config: ServiceConfig,
    limits: EpisodeLimits,
    /// `rollout.timeout`
    timeout: Duration,
    max_concurrent_episodes: usize,
    /// The rows of the environment that `environment.id` names.
    pub rows: Option<RowGenerator>,
    /// The files that hold the user's code.
    pub files: Vec<PathBuf>,
    /// Start-up lines that describe the task, and say whether the chat template supports it.
    pub notes: Vec<String>,
    runtime: Runtime,
}

pub(crate) struct EpisodeRequest {
    pub example: Arc<Example>,
    /// The key of the episode's random stream.
    pub key: StreamKey,
    pub place: EpisodePlace,
}

/// Where an episode stands in the run. An agent gets this as its `context`.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct EpisodePlace {
    /// The number of the training batch, or in validation the number of steps taken.
    pub step: usize,
    /// The index of the episode's row.
    pub group: usize,
    pub sample: usize,
}

impl Task {
    /// Returns the tool schemas that data preparation needs.
    pub fn tools(&self) -> TaskTools {
        match &self.runner.kind {
            TaskKind::Tools(tool_loop) => TaskTools::Catalog(tool_loop.catalog.clone()),
            TaskKind::Agent(_) => TaskTools::Agent,
        }
    }

    /// Returns the name under which the task's own scores are reported, or `None` if it gives no scores.
    pub fn reward_name(&self) -> Option<&'static str> {
        match &self.runner.kind {
            TaskKind::Tools(tool_loop) => {
                let gives_scores = tool_loop.catalog.environments.values().any(|environment| environment.gives_scores);
                gives_scores.then_some("environment")
            }
            TaskKind::Agent(_) if self.rows.is_some() => Some("environment"),
            TaskKind::Agent(_) => Some("agent"),
        }
    }

    pub fn is_agent(&self) -> bool {
        matches!(self.runner.kind, TaskKind::Agent(_))
    }

    /// Whether the task's workers call the reward function themselves, because it reads their environments.
    pub fn runs_reward_function(&self) -> bool {
        matches!(&self.runner.kind, TaskKind::Tools(tool_loop) if tool_loop.runs_reward_function)
    }

    /// Runs the requested episodes, and returns them in order. Every rank must call this, even with no requests. It
    /// stops when `check_cancelled` returns an error.
    pub(crate) fn run_episodes(
        &self,
        model: &Model,
        config: &EngineConfig,
        requests: Vec<EpisodeRequest>,
        record_routes: bool,
        label: &str,
        check_cancelled: &dyn Fn() -> Result<()>,
    ) -> Result<(Vec<FinishedEpisode>, EngineReport)> {
        let (service, queue) = CompletionService::new(self.service_config.clone(), config.sampling);
        let count = requests.len();
        let driver_config =
            DriverConfig { engine: config.clone(), workload: self.workload(config, count), record_routes };
        let bar = Bar::new(label, count);
        let mut waiting = requests.into_iter().enumerate();
        let mut running = JoinSet::new();
        let mut finished = Vec::new();

        // The engine calls this between its steps, until it returns false.
        let schedule_episodes = || {
            while let Some(joined) = running.try_join_next() {
                finished.push(joined??);
            }
            for (index, request) in waiting.by_ref().take(self.max_concurrent_episodes - running.len()) {
                let recording = Recording::new(request.example, request.key, self.limits);
                let context =
                    EpisodeContext { service: service.clone(), recording, timeout: self.timeout, place: request.place };
                let runner = self.runner.clone();
                running.spawn_on(async move { anyhow::Ok((index, runner.run(context).await?)) }, self.runtime.handle());
            }
            bar.set(finished.len());
            check_cancelled()?;
            if let TaskKind::Agent(agent) = &self.runner.kind {
                agent.reference.check()?;
            }
            Ok(finished.len() < count)
        };
        let report = queue.serve(model, &self.service_config.tokenizer, driver_config, schedule_episodes)?;
        finished.sort_by_key(|(index, _)| *index);
        Ok((finished.into_iter().map(|(_, episode)| episode).collect(), report))
    }

    /// Describes `episode_count` episodes to the engine, which sizes its KV cache for them.
    fn workload(&self, config: &EngineConfig, episode_count: usize) -> Workload {
        let concurrent_episodes = episode_count.min(self.max_concurrent_episodes);
        Workload {
            longest: self.limits.max_sequence_length,
            // An agent may make several requests concurrently.
            responses: if self.is_agent() { config.limits.sequences } else { concurrent_episodes.max(1) },
            tokens: concurrent_episodes * config.cache_tokens_for_one(self.limits.max_prompt_length),
            may_cancel: true,
            prefix_caching: true,
        }
    }
}
