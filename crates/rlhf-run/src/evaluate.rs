//! Validation without training: `rlhf eval`, and `val.only`.

use std::path::Path;

use anyhow::{Context, Result};
use rlhf_rewards::Rewards;
use rlhf_settings::{Objective, Settings};
use rlhf_track::console;

use crate::build::ObjectiveParts;
use crate::checkpoint::Start;
use crate::folder;
use crate::job::{ObjectiveJob, SamplingJob, TrainingJob};
use crate::spec::AuxiliaryModels;
use crate::validation::{Validation, Validator};

/// Scores the checkpoint that a run would resume from, and changes none of the run's files.
pub fn latest_checkpoint(training: TrainingJob) -> Result<Validation> {
    let TrainingJob { job, spec, plugins, mut rewards, val, mut auxiliary, .. } = training;
    let settings = &spec.settings;
    let latest = Start::latest(folder::named(settings).as_deref(), settings)?;
    if settings.objective == Objective::Ppo {
        // PPO validates by rewards, which need only the actor.
        auxiliary = AuxiliaryModels::NONE;
    }
    let mut models = job.load_models(&auxiliary)?;
    let mut step = 0;
    if let Some(checkpoint) = &latest {
        console::note(format!("Validating {}", checkpoint.path.display()));
        models.actor.load_trained(&checkpoint.path.join("actor"))?;
        step = checkpoint.state.position.step;
    } else {
        console::note("There is no checkpoint, so the starting model is validated");
    }
    let keeps_existing_dumps = latest.is_some() || dump_dir_belongs_to_a_run(settings);
    let validator = Validator { keeps_existing_dumps, ..job.validator(val.context("there is no validation data")?) };
    let parts = ObjectiveParts { plugins, models, ppo: spec.ppo.clone(), is_plain_text: false, total_steps: 0 };
    let mut objective = job.objective(parts)?;
    validator.evaluate(&mut *objective, &mut rewards, step)
}

/// Scores a model by the rewards of its responses.
pub fn by_rewards(sampling: SamplingJob) -> Result<Validation> {
    let model = sampling.load_model()?;
    let SamplingJob { job, data, mut rewards, .. } = sampling;
    let keeps_existing_dumps = job.settings.is_stored("val.dump_dir") || dump_dir_belongs_to_a_run(&job.settings);
    Validator { keeps_existing_dumps, ..job.validator(data) }.score_responses(&model, &mut rewards, 0)
}

/// Scores a model as the training runs of its objective do.
pub fn by_objective(evaluation: ObjectiveJob) -> Result<Validation> {
    let ObjectiveJob { job, data, plugins, auxiliary } = evaluation;
    let models = job.load_models(&auxiliary)?;
    let parts = ObjectiveParts { plugins, models, ppo: None, is_plain_text: false, total_steps: 0 };
    let mut objective = job.objective(parts)?;
    job.validator(data).evaluate(&mut *objective, &mut Rewards::new(job.world.group), 0)
}

/// Whether `val.dump_dir` lies in a run's folder, or holds a dump of a step after 0, which only a run writes.
fn dump_dir_belongs_to_a_run(settings: &Settings) -> bool {
    let Some(dump_dir) = &settings.val.dump_dir else { return false };
    let step_of = |file: &Path| file.file_stem()?.to_str()?.parse::<usize>().ok();
    let mut entries = dump_dir.read_dir().into_iter().flatten().flatten();
    folder::resolved(dump_dir).ancestors().any(folder::is_run) || entries.any(|entry| step_of(&entry.path()) > Some(0))
}
