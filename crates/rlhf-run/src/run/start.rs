//! Starts a run: decides whether it resumes, loads the models, builds the trainer, and sets up the run's folder.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use rlhf_track::{RunInfo, Service, Tracker, console};
use serde_json::{Value, json};

use super::{SetupFile, TrainingLoop};
use crate::build::{LoadedModels, ObjectiveParts};
use crate::checkpoint::{Checkpoint, Identity, Journal, Manifest, Start, State};
use crate::folder::{self, RunFolder};
use crate::job::{Job, TrainingJob};
use crate::stopping::listen_for_signals;
use crate::trainer::Trainer;
use crate::{atomic, estimate, plugins};

/// Trains a resolved run to its end. Every rank calls it.
pub fn train(mut training: TrainingJob) -> Result<()> {
    let world = training.job.world;
    let named_folder = folder::named(&training.spec.settings);
    // Only the first rank reads the folder, and it holds the folder's lock until the run ends.
    let mut locked_folder = None;
    let (identity, start) = world.group.broadcast_from_leader(|| {
        locked_folder = named_folder.clone().map(RunFolder::lock).transpose()?;
        estimate::check_fits_here(&training.spec, world)?;
        let identity = training.identity()?;
        let start = Start::decide(named_folder.as_deref(), &identity, &training.spec.settings, &mut training.order)?;
        Ok((identity, start))
    })?;
    if let (Start::Finished, Some(path)) = (&start, &named_folder) {
        console::result(format!("This run has already finished; its results are in {}", path.display()));
        return Ok(());
    }

    training.announce()?;
    let models = training.job.load_models(&training.auxiliary)?;
    let path = match named_folder {
        Some(path) => path,
        // The folder is made only now, so that a run that fails to load leaves none behind.
        None => {
            world.group.broadcast_from_leader(|| Ok(locked_folder.insert(RunFolder::create_new()?).path.clone()))?
        }
    };
    build_and_run(training, models, identity, &start, path)
}

fn build_and_run(
    training: TrainingJob,
    models: LoadedModels,
    identity: Identity,
    start: &Start,
    path: PathBuf,
) -> Result<()> {
    let TrainingJob { job, spec, plugins, rewards, curriculum, train, val, order, auxiliary, trackers } = training;
    let total_steps = order.steps;
    let is_plain_text = train.is_plain_text();
    let source = job.source(&spec, train, order, curriculum, &plugins)?;
    let objective =
        job.objective(ObjectiveParts { plugins, models, ppo: spec.ppo.clone(), is_plain_text, total_steps })?;
    let mut trainer = Trainer {
        spec: &spec,
        cluster: &job.cluster,
        source,
        rewards,
        objective,
        guard: Default::default(),
        events: Default::default(),
    };
    let validator = val.map(|data| job.validator(data));

    let mut manifest = Manifest::new(identity);
    let state = if let Start::From(checkpoint) = start {
        restore(&mut trainer, checkpoint, &manifest.identity)
            .with_context(|| format!("cannot resume from {}", checkpoint.path.display()))?;
        let step = checkpoint.state.position.step;
        console::note(format!("Resuming after step {step}, from {}", checkpoint.path.display()));
        manifest.resumed_from = spec.settings.checkpoint.resume_from.as_ref().map(std::path::absolute).transpose()?;
        manifest.has_saved = true;
        checkpoint.state.clone()
    } else {
        // Validation before training is handled as the end of a step 0, which has no metrics of its own.
        let pending = (validator.is_some() && spec.settings.val.before_train).then(Default::default);
        State::capture(&mut trainer, 0, &Journal { pending, ..Journal::default() })?
    };

    listen_for_signals(job.world.group)?;
    let setup_files = setup_files(&job, &mut trainer)?;
    let mut tracker = None;
    job.world.group.broadcast_from_leader(|| {
        start.prepare_folder(&path)?;
        manifest.write(&path)?;
        for file in &setup_files {
            atomic::write_file(&path.join(file.name), &file.text)?;
        }
        let first_step = state.position.step + usize::from(state.journal.pending.is_none());
        tracker = Some(Tracker::start(run_info(&path, &job, trackers), first_step)?);
        Ok(())
    })?;

    let training_loop = TrainingLoop {
        trainer,
        validator,
        world: job.world,
        tokenizer: &job.tokenizer,
        path,
        manifest,
        setup_files,
        tracker,
        base_models: [&job.actor].into_iter().chain(&auxiliary.critic).map(|model| model.name().to_owned()).collect(),
        state,
        last_saved: Instant::now(),
    };
    training_loop.run()
}

fn restore(trainer: &mut Trainer, checkpoint: &Checkpoint, identity: &Identity) -> Result<()> {
    checkpoint.state.restore(trainer, &checkpoint.path)?;
    // A branch with other settings samples its own batches, instead of those that the checkpoint has waiting.
    let is_same_run = identity.changed_settings(&checkpoint.identity).is_empty();
    if is_same_run && let Some(rollouts) = trainer.source.async_rollouts() {
        rollouts.load(&checkpoint.path)?;
    }
    Ok(())
}

fn setup_files(job: &Job, trainer: &mut Trainer) -> Result<Vec<SetupFile>> {
    let mut strategies = job.strategies.lock();
    let instances = trainer.plugins().chain(strategies.iter_mut().map(|strategy| ("parallel", strategy)));
    let plugins: Vec<Value> =
        instances.map(|(slot, instance)| plugins::record(slot, instance, job.settings.secrets())).collect();
    Ok(vec![
        SetupFile { name: folder::PLUGINS, text: format!("{:#}\n", json!({"version": 1, "plugins": plugins})) },
        SetupFile { name: folder::CONFIG, text: job.settings.to_yaml()? },
    ])
}

fn run_info(run: &Path, job: &Job, services: Vec<Service>) -> RunInfo {
    RunInfo {
        folder: run.into(),
        project: job.settings.trainer.project.clone(),
        name: job.settings.trainer.experiment.clone(),
        settings: job.settings.masked().collect(),
        services,
    }
}
