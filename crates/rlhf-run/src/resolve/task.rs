//! Starts a job's tools, environment or agent.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rlhf_data::expand_home;
use rlhf_model::Hardware;
use rlhf_rollout::{DataPurpose, ModelLoader, RowGenerator, Task};
use rlhf_serve::ServiceConfig;
use rlhf_settings::{Objective, Settings};

use super::Resolver;
use crate::options::{engine_config, inference_options};
use crate::pretrained::{Pretrained, stored_name};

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
            ("tools.mcp", &mut tools.mcp),
            ("tools.verl_config (tool_config_path)", &mut tools.verl_config),
            ("tools.verl_functions (function_tool_path)", &mut tools.verl_functions),
            ("environment.path", &mut environment.path),
            ("agent.path", &mut agent.path),
        ] {
            locate_file(key, path)?;
        }
        self.make_reward_function_paths_absolute()?;

        let settings = &self.draft.settings;
        let rules =
            ServiceConfig::new(settings, self.tokenizer.clone(), self.actor.config.vocabulary, self.context_length)?;
        self.task = Some(Task::start(settings, rules, self.starting_model_loader())?.into());
        Ok(())
    }

    /// Returns what makes the rows for `purpose`, unless they are in files. The user's rows replace an environment's.
    pub(super) fn row_generator(&mut self, purpose: DataPurpose) -> Result<Option<RowGenerator>> {
        let data = &mut self.draft.settings.data;
        locate_file("data.generator", &mut data.generator)?;
        let is_validation = purpose == DataPurpose::Validation;
        let has_files = !if is_validation { &data.val_files } else { &data.train_files }.is_empty();
        let generator = data.generator.clone().filter(|_| !is_validation);
        ensure!(
            !(has_files && generator.is_some()),
            "only one of data.train_files and data.generator can supply the rows; leave the other out"
        );
        ensure!(
            has_files || is_validation || data.train_weights.is_empty(),
            "data.train_weights needs data.train_files; leave it out"
        );
        match generator {
            Some(path) => RowGenerator::start(&path, &self.draft.settings).map(Some),
            None if has_files => Ok(None),
            None => Ok(self.task.as_ref().and_then(|task| task.rows.clone())),
        }
    }

    fn starting_model_loader(&self) -> ModelLoader {
        let settings = &self.draft.settings;
        let name =
            self.starting_model.clone().unwrap_or_else(|| stored_name(&self.actor.files, self.actor.adapter.as_ref()));
        let options = inference_options(settings);
        ModelLoader {
            load: Box::new(move || Pretrained::locate(&name)?.load(options)),
            engine: engine_config(settings, Hardware::of(&rlhf_model::Cpu)),
        }
    }
}

/// Makes a setting's path absolute, and checks that the file exists.
fn locate_file(key: &str, path: &mut Option<PathBuf>) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    *path = std::path::absolute(expand_home(&path.to_string_lossy()))?;
    ensure!(path.is_file(), "the file {} does not exist; check {key}", path.display());
    Ok(())
}
