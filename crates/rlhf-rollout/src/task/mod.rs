//! Multi-turn tasks. Whether an agent asks or the tool loop does, an episode is a [`Recording`] of requests.
//!
//! Episodes run at once on a runtime's threads, and the caller's thread decodes for whichever are waiting.

mod agent;
mod play;
mod process;
mod start;
mod tools;
mod watchdog;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rlhf_data::{Conversation, Example, Row};
use rlhf_dist::interrupt;
use rlhf_model::{EngineConfig, Model, Occupancy, StreamKey, Workload};
use rlhf_track::console::{Bar, masked};
use rlhf_track::secrets::mask_within;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use self::agent::Agent;
use self::play::Play;
use self::tools::ToolLoop;
use self::workers::Workers;
use crate::completion::{Bounds, Recording, Rules, Sequence, Service};

pub struct Task {
    players: Arc<Players>,
    rules: Rules,
    bounds: Bounds,
    timeout: Duration,
    at_once: usize,
    /// The user's code.
    pub files: Vec<PathBuf>,
    /// What it is, and whether the model suits it.
    pub notes: Vec<String>,
    runtime: Runtime,
}

struct Players {
    door: Door,
    workers: Option<Workers>,
}

enum Door {
    Tools(ToolLoop),
    Agent(Agent),
}

/// An episode's sequences, of which one that failed may have none.
pub type Played = (Vec<Sequence>, Conversation);

impl Task {
    /// Gives a row its tools, so that its prompt is measured with them.
    pub fn equip(&self, row: &mut Row) -> Result<()> {
        if let Door::Tools(tools) = &self.players.door {
            row.tools = Some(tools.offered(row)?).filter(|offered| !offered.is_empty()).map(Into::into);
        }
        Ok(())
    }

    /// What its own scores are called, if it may give any.
    pub fn scorer(&self) -> Option<&'static str> {
        match &self.players.door {
            Door::Tools(tools) => tools.toolbox.environments.values().any(|it| it.scores).then_some("environment"),
            Door::Agent(_) => Some("agent"),
        }
    }

    pub fn is_agent(&self) -> bool {
        matches!(self.players.door, Door::Agent(_))
    }

    /// Whether its scores include the reward function's.
    pub fn runs_reward_function(&self) -> bool {
        matches!(&self.players.door, Door::Tools(tools) if tools.toolbox.runs_reward)
    }

    /// Every rank calls it at once, with episodes of its own or none. `check` stops it by failing.
    pub(crate) fn play(
        &self,
        model: &Model,
        config: &EngineConfig,
        episodes: Vec<(Arc<Example>, StreamKey)>,
        (label, check): (&str, &dyn Fn() -> Result<()>),
    ) -> Result<(Vec<Played>, Occupancy)> {
        let (service, queue) = Service::new(self.rules.clone(), config.sampling);
        let count = episodes.len();
        let longest = self.bounds.sequence;
        // An agent may make several requests at once.
        let responses = if self.is_agent() { config.limits.sequences } else { count.clamp(1, self.at_once) };
        let tokens = count.min(self.at_once) * config.tokens_for_one(self.bounds.prompt);
        let workload = Workload { longest, responses, tokens, may_cancel: true, keeps_prefixes: true };

        let mut waiting = episodes.into_iter().enumerate();
        let mut running = JoinSet::new();
        let bar = Bar::new(label, count);
        let mut played = Vec::new();
        let occupancy = queue.work((model, &self.rules.tokenizer), config.clone(), workload, || {
            while let Some(ended) = running.try_join_next() {
                played.push(ended??);
            }
            for (at, (example, key)) in waiting.by_ref().take(self.at_once - running.len()) {
                let recording = Recording::new(example, key, self.bounds);
                let players = self.players.clone();
                let play = Play { service: service.clone(), recording, timeout: self.timeout };
                running.spawn_on(async move { anyhow::Ok((at, players.play(play).await?)) }, self.runtime.handle());
            }
            bar.set(played.len());
            check().map(|()| played.len() < count)
        })?;
        played.sort_by_key(|(at, _)| *at);
        Ok((played.into_iter().map(|(_, played)| played).collect(), occupancy))
    }
}

impl Players {
    /// A fault of the user's code is the episode's failure, and no error.
    async fn play(&self, play: Play) -> Result<Played> {
        let played = self.play_once(&play).await?;
        // A signal to the whole job may have ended one of its processes, which must not change what is learned.
        if played.1.failure.is_some() && interrupt::is_signalled() {
            return self.play_once(&Play { recording: play.recording.afresh(), ..play }).await;
        }
        Ok(played)
    }

    async fn play_once(&self, play: &Play) -> Result<Played> {
        let mut worker = self.workers.as_ref().map(Workers::take).transpose()?;
        let mut conversation = Conversation::default();
        let (what, outcome) = match (&self.door, &mut worker) {
            (Door::Agent(agent), worker) => ("agent", agent.play(play, worker.as_mut(), &mut conversation).await),
            (Door::Tools(tools), Some(worker)) => ("tools", tools.play(play, worker, &mut conversation).await),
            (Door::Tools(_), None) => return Err(anyhow!("tools need a worker")),
        };
        if let Some((workers, worker)) = self.workers.as_ref().zip(worker).filter(|_| outcome.is_ok()) {
            workers.put_back(worker);
        }
        let sequences = play.recording.finish(&mut conversation);
        let limit = play.recording.limit_reached();
        conversation.failure = match outcome {
            Err(error) => Some(masked(&format!("the {what} failed: {error:#}"))),
            Ok(()) if sequences.is_empty() => Some(limit.unwrap_or("the agent never called the model".into())),
            Ok(()) => None,
        };
        conversation.score.iter_mut().chain(conversation.extra_info.values_mut()).for_each(mask_within);
        Ok((sequences, conversation))
    }
}
