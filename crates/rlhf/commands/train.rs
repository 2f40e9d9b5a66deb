//! `rlhf train`, up to its first step: checks the plan, decides where to start, loads the models, and sets up the
//! folder.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use rlhf_dist::World;
use rlhf_model::Model;
use rlhf_settings::{Inputs, Settings};
use rlhf_track::{RunInfo, Service, Tracker, console};
use serde_json::{Value, json};

use super::eval::validate_only;
use crate::checkpoint::{Identity, Journal, Manifest, Start, State};
use crate::folder::{self, RunFolder};
use crate::plan::job::Job;
use crate::plan::recipe::Others;
use crate::plan::{Plan, plugins};
use crate::ranks::listen_for_signals;
use crate::run::{Records, Run};
use crate::trainer::Trainer;

/// With `dry_run`, checks everything short of the weights, and prints the resolved settings.
pub fn train(inputs: &Inputs, dry_run: bool, world: World) -> Result<()> {
    let mut plan = Plan::new(inputs, world)?;
    let attached = plan.job.attach_adapter();
    if dry_run {
        announce(&mut plan)?;
        console::result(plan.job.config.to_yaml()?.trim_end());
        // The check may be for a run on a larger machine, or for one that follows the run which writes the adapter.
        [plan.check_memory(), attached].into_iter().for_each(|check| check.unwrap_or_else(console::warn));
        return Ok(());
    }
    attached?;
    if plan.settings().val.only {
        return validate_only(plan);
    }
    // The first rank alone reads and holds the folder.
    let named = folder::named(plan.settings());
    let mut claim = None;
    let (identity, start) = world.all.lead(|| {
        claim = named.clone().map(RunFolder::claim).transpose()?;
        plan.check_memory()?;
        let identity = plan.identity()?;
        Start::decide(named.as_deref(), &identity, &plan.job.config.settings, &mut plan.order)
            .map(|start| (identity, start))
    })?;
    if let (Start::Finished, Some(path)) = (&start, &named) {
        console::result(format!("This run has already finished; its results are in {}", path.display()));
        return Ok(());
    }
    announce(&mut plan)?;
    let models = plan.job.load_models(&plan.others)?;
    let path = named.map_or_else(|| world.all.lead(|| Ok(claim.insert(RunFolder::fresh()?).path.clone())), Ok)?;
    run(plan, models, identity, &start, path)
}

fn announce(plan: &mut Plan) -> Result<()> {
    plan.announce()?;
    let Settings { model, critic, .. } = plan.settings();
    if let Some(adapter) = &plan.job.actor.adapter {
        console::note(format!("adapter: the actor goes on from {}", adapter.folder.display()));
    }
    if plan.others.critic.is_some() && model.lora_rank > 0 && critic.lora_rank.is_none() {
        console::note(format!(
            "LoRA: the actor's lora_rank={} covers the critic too, unlike in verl; critic.lora_rank=0 trains all of it",
            model.lora_rank
        ));
    }
    Ok(())
}

fn run(plan: Plan, models: (Model, Others<Model>), identity: Identity, start: &Start, path: PathBuf) -> Result<()> {
    let Plan { job, recipe, rewards, correction, train, val, order, others, services, .. } = plan;
    let settings = &job.config.settings;
    let tokenizer = &job.tokenizer;
    let total_steps = order.steps;
    let is_plain_text = train.is_plain_text();
    let source = job.source(train, order, &recipe, correction.is_some())?;
    let objective = job.objective(recipe, models, correction, is_plain_text, total_steps)?;
    let (guard, events) = Default::default();
    let mut trainer = Trainer { settings, cluster: &job.cluster, source, rewards, objective, guard, events };
    let validator = val.map(|data| job.validator(data));
    let mut manifest = Manifest::new(identity);
    let state = if let Start::From(checkpoint) = start {
        let state = checkpoint.state.clone();
        let path = &checkpoint.path;
        // A branch with other settings draws its own batches.
        let is_same_run = manifest.identity.changed_settings(&checkpoint.identity).next().is_none();
        let restored = state.restore(&mut trainer, path);
        let restored =
            restored.and_then(|()| trainer.source.ahead().filter(|_| is_same_run).map_or(Ok(()), |it| it.load(path)));
        restored.with_context(|| format!("cannot resume from {}", path.display()))?;
        console::note(format!("Resuming after step {}, from {}", state.position.step, path.display()));
        manifest.resumed_from = settings.checkpoint.resume_from.as_ref().map(std::path::absolute).transpose()?;
        manifest.has_saved = true;
        state
    } else {
        // Validation before training is the end of a step 0.
        let pending = (validator.is_some() && settings.val.before_train).then(Default::default);
        State::of(&mut trainer, 0, &Journal { pending, ..Journal::default() })?
    };

    listen_for_signals(job.world.all)?;
    let mut tracker = None;
    let records = records(&job, &mut trainer)?;
    job.world.all.lead(|| {
        start.prepare(&path)?;
        manifest.write(&path)?;
        records.iter().try_for_each(|(name, text)| folder::write_file(&path.join(name), text))?;
        let first_step = state.position.step + usize::from(state.journal.pending.is_none());
        tracker = Some(Tracker::start(describe(&path, &job, services), first_step)?);
        Ok(())
    })?;
    let bases = [&job.actor].into_iter().chain(&others.critic).map(|model| model.name().to_owned()).collect();
    let last_saved = Instant::now();
    Run { trainer, validator, world: job.world, tokenizer, path, manifest, records, tracker, bases, state, last_saved }
        .carry_out()
}

/// The files that say how the run was set up, with their texts.
fn records(job: &Job, trainer: &mut Trainer) -> Result<Records> {
    let mut strategies = job.strategies.lock();
    let instances = trainer.plugins().chain(strategies.iter_mut().map(|each| ("parallel", each)));
    let plugins: Vec<Value> =
        instances.map(|(slot, instance)| plugins::record(slot, instance, &job.config.secrets)).collect();
    let plugins = format!("{:#}\n", json!({"version": 1, "plugins": plugins}));
    Ok([(folder::PLUGINS, plugins), (folder::CONFIG, job.config.to_yaml()?)])
}

fn describe(run: &Path, Job { config, .. }: &Job, services: Vec<Service>) -> RunInfo {
    let trainer = &config.settings.trainer;
    RunInfo {
        folder: run.into(),
        project: trainer.project.clone(),
        name: trainer.experiment.clone(),
        settings: config.in_force().into_iter().collect(),
        services,
    }
}
