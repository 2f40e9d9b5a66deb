//! Resolves the commands that train nothing: `rollout`, `eval`, `serve` and `chat`.

use anyhow::{Result, ensure};
use rlhf_dist::World;
use rlhf_model::ModelUse;
use rlhf_rollout::{DataPurpose, Dataset};
use rlhf_settings::{Command, Inputs, Objective, RunFacts};
use rlhf_track::console;

use super::{Resolver, limits, plugins};
use crate::folder;
use crate::job::{Job, ObjectiveJob, SamplingJob};
use crate::pretrained::trained_model;

const SAMPLING: ModelUse = ModelUse { trains: false, samples: true, is_quantized: false };

/// How `rlhf eval` scores a model, which depends on the objective of its settings.
pub enum EvalJob {
    ByRewards(Box<SamplingJob>),
    ByObjective(Box<ObjectiveJob>),
}

pub fn rollout(inputs: &Inputs, world: World) -> Result<SamplingJob> {
    let mut resolver = Resolver::open_for_inference(inputs, world)?;
    let objective = resolver.draft.settings.objective;
    ensure!(
        objective == Objective::Ppo,
        "these settings are for `rlhf {}`; to sample from that run's model, set model.path to it in their place",
        objective.command()
    );
    let data = resolver.load_data(DataPurpose::Rollout)?;
    limits::check_rollout(&data, &resolver.draft.settings)?;
    resolver.finish_sampling(Command::Rollout, data)
}

pub fn evaluation(inputs: &Inputs, world: World) -> Result<EvalJob> {
    let mut resolver = Resolver::open_for_inference(inputs, world)?;
    if resolver.draft.settings.objective == Objective::Ppo {
        let data = resolver.load_data(DataPurpose::Validation)?;
        limits::check_validation(&data, &resolver.draft.settings)?;
        return Ok(EvalJob::ByRewards(resolver.finish_sampling(Command::Eval, data)?.into()));
    }
    let plugins = plugins::start_objective(&mut resolver.draft, &resolver.registry)?;
    let auxiliary = resolver.locate_auxiliary_models(&plugins)?;
    let data = resolver.load_data(DataPurpose::Validation)?;
    if !data.is_offline {
        limits::check_validation(&data, &resolver.draft.settings)?;
    }
    let facts = RunFacts { samples: !data.is_offline, validates: true, ..resolver.common_facts(Command::Eval) };
    let job = resolver.finish(&facts);
    job.require_adapter()?;
    Ok(EvalJob::ByObjective(ObjectiveJob { job, data, plugins, auxiliary }.into()))
}

/// `command` is `Serve` or `Chat`.
pub fn serving(inputs: &Inputs, command: Command) -> Result<Job> {
    let mut resolver = Resolver::open_for_inference(inputs, World::default())?;
    let settings = &mut resolver.draft.settings;
    if command == Command::Chat && settings.tools.are_given() {
        // An environment needs a row, and a chat has none.
        settings.environment = Default::default();
        resolver.start_task()?;
    }
    resolver.check_kernels(SAMPLING, &[])?;
    let facts = RunFacts { samples: true, ..resolver.common_facts(command) };
    let job = resolver.finish(&facts);
    job.require_adapter()?;
    Ok(job)
}

impl Resolver {
    /// These commands accept a run's folder in place of a config file. It stands for the run's settings, with the model
    /// that the run trained.
    fn open_for_inference(inputs: &Inputs, world: World) -> Result<Self> {
        let mut inputs = inputs.clone();
        let run_folder = inputs.file.clone().filter(|path| path.is_dir());
        if let Some(run) = &run_folder {
            let escaped_path = trained_model(run)?.to_string_lossy().replace("${", "\\${").replace('\'', "\\'");
            // This override goes first, so that the user's own `model.path` takes precedence.
            inputs.overrides.insert(0, format!("model.path='{escaped_path}'"));
            inputs.file = Some(run.join(folder::CONFIG));
        }
        let mut resolver = Self::open(&inputs, world)?;
        if run_folder.is_some() {
            resolver.starting_model = resolver.draft.model_in_file.clone();
        }

        let draft = &mut resolver.draft;
        let is_starting_model = draft.is_stored("model.path");
        if !is_starting_model && draft.settings.model.lora_adapter.is_none() {
            // The export has its adapters merged in, and quantising it would round away some of what they learned.
            draft.settings.model.int8 &= !draft.is_stored("model.int8");
            draft.settings.model.int4 &= !draft.is_stored("model.int4");
        }
        if let Some(adapter) = &resolver.actor.adapter {
            console::note(format!("adapter: {}", adapter.folder.display()));
        }
        let has_given_adapter = resolver.actor.adapter.is_some() && !draft.is_stored("model.lora_adapter");
        if is_starting_model
            && !has_given_adapter
            && let Some(run) = inputs.file.as_deref().and_then(folder::run_of)
        {
            console::warn(format!(
                "{} is the untrained model that the run started from; for the trained one, name the folder {} in \
                 place of its {}",
                resolver.actor.name(),
                run.display(),
                folder::CONFIG
            ));
        }
        Ok(resolver)
    }

    fn finish_sampling(mut self, command: Command, data: Dataset) -> Result<SamplingJob> {
        let rewards = self.start_rewards(&[&data])?;
        let reward_decoder = rewards.reward_model().and_then(|model| model.config.decoder());
        self.check_kernels(SAMPLING, reward_decoder.map(|config| (config, ModelUse::default())).as_slice())?;

        let validates = command == Command::Eval;
        let facts =
            RunFacts { samples: true, validates, computes_rewards: !rewards.is_empty(), ..self.common_facts(command) };
        let job = self.finish(&facts);
        job.require_adapter()?;
        let responses_per_prompt = if validates { job.settings.val.n } else { job.settings.rollout.n };
        Ok(SamplingJob { job, data, rewards, responses_per_prompt })
    }
}
