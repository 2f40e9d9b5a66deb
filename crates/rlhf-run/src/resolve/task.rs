//! Starts a job's tools, environment or agent.

use anyhow::{Result, ensure};
use rlhf_data::expand_home;
use rlhf_rollout::Task;
use rlhf_serve::ServiceConfig;
use rlhf_settings::{Objective, Settings};

use super::Resolver;

impl Resolver {
    /// Does nothing if the job has no task, or if the task is already running.
    pub(super) fn start_task(&mut self) -> Result<()> {
        if !self.draft.settings.has_task() || self.task.is_some() {
            return Ok(());
        }
        let Settings { objective, tools, environment, agent, .. } = &mut self.draft.settings;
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
            *path = std::path::absolute(expand_home(&path.to_string_lossy()))?;
            ensure!(path.is_file(), "the file {} does not exist; check {key}", path.display());
        }
        self.make_reward_function_paths_absolute()?;

        let settings = &self.draft.settings;
        let rules =
            ServiceConfig::new(settings, self.tokenizer.clone(), self.actor.config.vocabulary, self.context_length)?;
        self.task = Some(Task::start(settings, rules)?.into());
        Ok(())
    }
}
