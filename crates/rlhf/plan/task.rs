//! Starts a job's tools, environment or agent.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rlhf_data::expand_home;
use rlhf_rollout::Task;
use rlhf_rollout::completion::Rules;
use rlhf_settings::{Objective, Settings};

use super::job::Job;

pub const OF_TASKS: [&str; 7] =
    ["tools", "environment", "agent", "rollout.max_turns", "rollout.max_episodes", "rollout.timeout", "rollout.python"];

impl Job {
    pub fn rules(&self) -> Result<Rules> {
        Rules::new(&self.config.settings, self.tokenizer.clone(), self.actor.config.vocabulary, self.context)
    }

    /// Unless it has none, or has started it.
    pub(super) fn start_task(&mut self) -> Result<()> {
        if !self.config.settings.has_task() {
            self.config.set_aside(&OF_TASKS, "there are no tools and no agent");
            return Ok(());
        } else if self.task.is_some() {
            return Ok(());
        }
        let Settings { objective, tools, environment, agent, .. } = &mut self.config.settings;
        ensure!(
            *objective == Objective::Ppo,
            "`rlhf {}` runs no tools or agents; store their episodes with `rlhf rollout`, and train on that file",
            objective.command()
        );
        for (key, path) in [
            ("tools.path", &mut tools.path),
            ("tools.verl_config (tool_config_path)", &mut tools.verl_config),
            ("tools.verl_functions (function_tool_path)", &mut tools.verl_functions),
            ("environment.path", &mut environment.path),
            ("agent.path", &mut agent.path),
        ] {
            let Some(path) = path else { continue };
            // So that the stored settings repeat the run from any folder.
            *path = std::path::absolute(PathBuf::from(expand_home(&path.to_string_lossy())))?;
            ensure!(path.is_file(), "the file {} does not exist; check {key}", path.display());
        }
        self.locate_functions()?;

        let task = Task::start(&self.config.settings, self.rules()?)?;
        if !self.config.settings.tools.are_verls() {
            self.config.set_aside(&["tools.default_loop"], "the tools are not verl's");
        }
        if task.is_agent() {
            let of_loop = ["tools.max_parallel_calls", "tools.max_result_length", "tools.truncation"];
            self.config.set_aside(&of_loop, "the agent calls its own tools");
        }
        self.task = Some(task.into());
        Ok(())
    }

    pub fn task_notes(&self) -> impl Iterator<Item = String> {
        self.task.iter().flat_map(|task| task.notes.clone())
    }
}
