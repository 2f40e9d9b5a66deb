//! A run's tools, for `rlhf chat`. Nothing is recorded or scored.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::Conversation;
use rlhf_serve::{CompletionService, Recording, Reply, ToolChoice};
use serde_json::{Value, json};

use super::context::EpisodeContext;
use super::runner::TaskKind;
use super::tool_loop::ToolLoop;
use super::workers::TaskWorker;
use super::{EpisodePlace, Task};
use crate::tool_catalog::tool_name;

pub struct ChatTools<'a> {
    task: &'a Task,
    tool_loop: &'a ToolLoop,
    context: EpisodeContext,
    /// The worker is started for the first call.
    worker: Option<TaskWorker>,
}

impl<'a> ChatTools<'a> {
    /// Returns `None` if the task is an agent, whose tools are its own.
    pub fn new(task: &'a Task, service: Arc<CompletionService>) -> Option<Self> {
        let TaskKind::Tools(tool_loop) = &task.runner.kind else { return None };
        let recording = Recording::new(Arc::default(), [0; 4], task.limits);
        let context = EpisodeContext { service, recording, timeout: task.timeout, place: EpisodePlace::default() };
        Some(Self { task, tool_loop, context, worker: None })
    }

    pub fn schemas(&self) -> &[Value] {
        &self.tool_loop.catalog.tools
    }

    pub fn choice(&self) -> ToolChoice {
        self.tool_loop.tool_choice()
    }

    /// Runs a reply's calls, and returns a tool message for each.
    pub fn call(&mut self, reply: &Reply, messages: &[Value]) -> Result<Vec<Value>> {
        let runtime = &self.task.runtime;
        let _runtime_context = runtime.enter();
        let worker = match &mut self.worker {
            Some(worker) => worker,
            None => {
                let mut worker = self.task.runner.workers.as_ref().context("tools need a worker")?.acquire()?;
                let names = Vec::from_iter(self.schemas().iter().map(tool_name));
                let arguments = json!({"row": {}, "extra_info": null, "tools": names, "environment": null});
                runtime.block_on(worker.call("reset", arguments, None, self.context.watchdog()))?;
                self.worker.insert(worker)
            }
        };
        let mut conversation = Conversation::default();
        runtime.block_on(self.tool_loop.call_tools(
            &reply.parsed.calls,
            messages,
            &self.context,
            worker,
            &mut conversation,
        ))
    }
}
