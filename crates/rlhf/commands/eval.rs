//! The commands that only validate, and which model they take.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rlhf_dist::World;
use rlhf_rollout::Use;
use rlhf_rollout::rewards::Rewards;
use rlhf_settings::{Inputs, Objective, Settings};
use rlhf_track::console;

use crate::checkpoint::{self, Manifest, Start};
use crate::folder;
use crate::plan::job::Job;
use crate::plan::recipe::Others;
use crate::plan::{Plan, limits};
use crate::run::report;
use crate::validation::{Validation, Validator};

/// `rlhf train val.only=true`: scores the checkpoint that the run would resume from, and changes none of its files.
pub fn validate_only(mut plan: Plan) -> Result<()> {
    plan.announce()?;
    let latest = Start::latest(folder::named(plan.settings()).as_deref(), plan.settings())?;
    let is_ppo = plan.settings().objective == Objective::Ppo;
    let mut step = 0;
    let others =
        if is_ppo { Others { critic: None, reference: None, teacher: None } } else { plan.others.map(Clone::clone) };
    let mut models = plan.job.load_models(&others)?;
    if let Some(checkpoint) = &latest {
        console::note(format!("Validating {}", checkpoint.path.display()));
        models.0.load_trained(&checkpoint.path.join("actor"))?;
        step = checkpoint.state.position.step;
    } else {
        console::note("There is no checkpoint, so the starting model is validated");
    }
    let spares_dumps = latest.is_some() || dumps_beside_a_run(plan.settings());
    let data = plan.val.context("there is no validation data")?;
    let validator = Validator { spares_dumps, ..plan.job.validator(data) };
    let mut objective = plan.job.objective(plan.recipe, models, None, false, 0)?;
    report::validation(
        &validator.evaluate(&mut *objective, &mut plan.rewards, step)?,
        plan.job.config.settings.val.show,
    );
    Ok(())
}

/// `rlhf eval`
pub fn eval(inputs: &Inputs, as_json: bool, world: World) -> Result<()> {
    let mut job = open_for_sampling(inputs, world)?;
    let validation =
        if job.config.settings.objective == Objective::Ppo { score(&mut job)? } else { measure(&mut job)? };
    if as_json {
        console::result(serde_json::Value::Object(validation.metrics.to_json()));
    } else {
        report::validation(&validation, job.config.settings.val.show);
    }
    Ok(())
}

/// By the rewards of its answers.
fn score(job: &mut Job) -> Result<Validation> {
    let data = job.data(Use::Validation)?;
    limits::check_validation(&data, &job.config.settings)?;
    let mut rewards = job.rewards(&[&data])?;
    let model = job.load_for_sampling(Use::Validation, &data, &rewards)?;
    let spares_dumps = job.config.is_stored("val.dump_dir") || dumps_beside_a_run(&job.config.settings);
    Validator { spares_dumps, ..job.validator(data) }.validate(&model, &mut rewards, 0)
}

/// As the objective's own runs validate.
fn measure(job: &mut Job) -> Result<Validation> {
    let (recipe, others) = job.recipe()?;
    let data = job.data(Use::Validation)?;
    if !data.is_offline {
        limits::check_validation(&data, &job.config.settings)?;
    }
    let mut objective = job.objective(recipe, job.load_models(&others)?, None, false, 0)?;
    job.validator(data).evaluate(&mut *objective, &mut Rewards::new(job.world.all), 0)
}

/// Whether `val.dump_dir` lies in a run's folder, or holds later steps, which only a run writes.
fn dumps_beside_a_run(settings: &Settings) -> bool {
    let is_later = |file: PathBuf| file.file_stem().and_then(|stem| stem.to_str()?.parse::<usize>().ok()) > Some(0);
    settings.val.dump_dir.as_deref().is_some_and(|dumps| {
        folder::resolved(dumps).ancestors().any(folder::is_run)
            || dumps.read_dir().into_iter().flatten().flatten().any(|entry| is_later(entry.path()))
    })
}

/// Opens a job that trains nothing. In place of a config file it takes a run's folder, which
/// stands for the run's settings and the model that it trained.
pub fn open_for_sampling(inputs: &Inputs, world: World) -> Result<Job> {
    let mut inputs = inputs.clone();
    if let Some(run) = inputs.file.clone().filter(|path| path.is_dir()) {
        // First, so that the user's own model.path wins.
        let model = trained_model(&run)?.to_string_lossy().replace("${", "\\${").replace('\'', "\\'");
        inputs.overrides.insert(0, format!("model.path='{model}'"));
        inputs.file = Some(run.join(folder::CONFIG));
    }
    let mut job = Job::open(&inputs, world)?;
    if job.config.is_stored("model.int8")
        && !job.config.is_stored("model.path")
        && job.config.settings.model.lora_adapter.is_none()
    {
        // Rounding a run's export again would lose some of what its adapters learned.
        job.config.settings.model.int8 = false;
    }
    job.attach_adapter()?;
    job.actor.adapter.iter().for_each(|adapter| console::note(format!("adapter: {}", adapter.folder.display())));
    if let Some(run) = inputs.file.as_deref().and_then(folder::run_of).filter(|_| job.config.is_stored("model.path")) {
        console::warn(format!(
            "{} is the untrained model that the run started from; for the trained one, name the folder {} in place of \
             its {}",
            job.actor.name(),
            run.display(),
            folder::CONFIG
        ));
    }
    Ok(job)
}

/// The export of a run that has finished; of any other, the newest checkpoint.
fn trained_model(run: &Path) -> Result<PathBuf> {
    let name = run.display();
    let manifest = Manifest::read(run)?.with_context(|| {
        format!("{name} is a folder, but no run's, since it has no run.json; for a model, write model.path={name}")
    })?;
    let export = run.join(folder::MODEL);
    if manifest.finished.is_some() && export.exists() {
        return Ok(export);
    }
    let newest = checkpoint::newest(run)?.map(|checkpoint| checkpoint.path.join("actor"));
    ensure!(newest.is_some() || export.exists(), "the run in {name} has saved no model and no checkpoint yet");
    Ok(newest.unwrap_or(export))
}
