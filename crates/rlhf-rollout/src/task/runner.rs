//! Runs one episode with the tool loop or with an agent, and collects its result.

use anyhow::{Result, bail};
use rlhf_data::Conversation;
use rlhf_dist::interrupt;
use rlhf_serve::RecordedSequence;
use rlhf_track::console::masked;
use rlhf_track::secrets::mask_within;

use super::agent::Agent;
use super::context::EpisodeContext;
use super::tool_loop::ToolLoop;
use super::workers::TaskWorkerPool;

pub struct EpisodeRunner {
    pub kind: TaskKind,
    /// The Python workers. There are none for an agent that is a shell command.
    pub workers: Option<TaskWorkerPool>,
}

pub enum TaskKind {
    Tools(ToolLoop),
    Agent(Agent),
}

pub struct FinishedEpisode {
    /// An episode that failed may have no sequences.
    pub sequences: Vec<RecordedSequence>,
    pub conversation: Conversation,
}

impl EpisodeRunner {
    /// A fault in the user's code is not returned as an error. It is recorded as the episode's failure.
    pub async fn run(&self, mut context: EpisodeContext) -> Result<FinishedEpisode> {
        let episode = self.run_once(&context).await?;
        // A signal to the whole job may have killed one of the episode's processes. That must not change what is
        // trained on, so the episode is run again.
        if episode.conversation.failure.is_some() && interrupt::is_signalled() {
            context.recording = context.recording.restarted();
            return self.run_once(&context).await;
        }
        Ok(episode)
    }

    async fn run_once(&self, context: &EpisodeContext) -> Result<FinishedEpisode> {
        let mut worker = self.workers.as_ref().map(TaskWorkerPool::acquire).transpose()?;
        let mut conversation = Conversation::default();
        let (subject, result) = match (&self.kind, worker.as_mut()) {
            (TaskKind::Agent(agent), worker) => ("agent", agent.run_episode(context, worker, &mut conversation).await),
            (TaskKind::Tools(tool_loop), Some(worker)) => {
                ("tools", tool_loop.run_episode(context, worker, &mut conversation).await)
            }
            (TaskKind::Tools(_), None) => bail!("tools need a worker"),
        };
        // A worker whose episode failed is dropped, which kills it.
        if let Some(worker) = worker
            && let Some(pool) = &self.workers
            && result.is_ok()
        {
            pool.release(worker);
        }

        let sequences = context.recording.finish(&mut conversation);
        conversation.failure = match result {
            Err(error) => Some(masked(&format!("the {subject} failed: {error:#}"))),
            Ok(()) if sequences.is_empty() => {
                Some(context.recording.limit_reached().unwrap_or("the agent never called the model".into()))
            }
            Ok(()) => None,
        };
        if let Some(score) = &mut conversation.score {
            mask_within(score);
        }
        conversation.extra_info.values_mut().for_each(mask_within);
        Ok(FinishedEpisode { sequences, conversation })
    }
}
