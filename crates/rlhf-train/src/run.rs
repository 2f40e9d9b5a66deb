//! `rlhf train`: the loop around the step, with validation, logs, checkpoints and the export at the end.

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rlhf_model::DType;
use rlhf_track::console::{self, Bar, duration};
use rlhf_track::{Metrics, StepLog};
use serde_json::{Value, json};

use crate::checkpoint::{self, Best, Identity, Journal, Manifest, Start, State};
use crate::folder::{self, RunFolder};
use crate::learner::Learner;
use crate::plan::{Models, Plan};
use crate::policy::Responder;
use crate::samples::{Dump, Sample};
use crate::settings::{Inputs, Precision};
use crate::step::Trainer;
use crate::validation::{Validator, validate_only};
use crate::{interrupt, plugins, report};

/// With `dry_run`, checks everything short of the weights, and prints the resolved settings.
pub fn train(inputs: &Inputs, dry_run: bool) -> Result<()> {
    let mut plan = Plan::new(inputs)?;
    if dry_run {
        plan.announce()?;
        console::result(plan.job.config.to_yaml()?.trim_end());
        // The check may be for a run on a larger machine.
        plan.check_memory().unwrap_or_else(console::warn);
        return Ok(());
    }
    if plan.settings().val.only {
        return validate_only(plan);
    }
    let named = folder::named(plan.settings()).map(RunFolder::claim).transpose()?;
    plan.check_memory()?;
    let identity = Identity::of(&mut plan)?;
    let start = Start::decide(named.as_ref().map(|folder| &*folder.path), &identity, &mut plan)?;
    if let (Start::Finished, Some(folder)) = (&start, &named) {
        console::result(format!("This run has already finished; its results are in {}", folder.path.display()));
        return Ok(());
    }
    plan.announce()?;
    let models = plan.load_models()?;
    run(plan, models, identity, start, named.map_or_else(RunFolder::fresh, Ok)?)
}

fn run(plan: Plan, models: Models, identity: Identity, start: Start, folder: RunFolder) -> Result<()> {
    let Plan { job, algorithm, rewards, correction, train, val, order, critic, .. } = plan;
    let (settings, tokenizer) = (&job.config.settings, &job.tokenizer);
    let learner = |name, model, learning| Learner::new(name, model, learning, settings, order.steps);
    let mut trainer = Trainer {
        actor: learner("actor", models.actor, &settings.actor.learning),
        critic: models.critic.map(|critic| learner("critic", critic, &settings.critic.learning)),
        reference: models.reference,
        responder: (!train.is_offline).then(|| Responder::for_training(settings, tokenizer)),
        data: train,
        position: 0,
        known_ref_log_probs: HashMap::new(),
        guard: Default::default(),
        events: Default::default(),
        settings,
        tokenizer,
        order,
        rewards,
        algorithm,
        correction,
    };
    let validator = val.map(|data| Validator::new(data, &job));
    let mut manifest = Manifest::new(identity);
    let state = if let Start::From(checkpoint) = &start {
        let (state, path) = (checkpoint.state.clone(), &checkpoint.path);
        state.restore(&mut trainer, path).with_context(|| format!("cannot resume from {}", path.display()))?;
        console::note(format!("Resuming after step {}, from {}", state.position.step, path.display()));
        manifest.resumed_from = settings.checkpoint.resume_from.as_ref().map(std::path::absolute).transpose()?;
        manifest.has_saved = true;
        state
    } else {
        // Validation before training is the end of a step 0.
        let pending = (validator.is_some() && settings.val.before_train).then(Default::default);
        State::of(&mut trainer, 0, &Journal { pending, ..Journal::default() })?
    };

    interrupt::listen()?;
    start.prepare(&folder.path)?;
    manifest.write(&folder.path)?;
    folder::write_file(&folder.path.join(folder::CONFIG), &job.config.to_yaml()?)?;
    let instances = trainer.algorithm.instances(&mut trainer.rewards);
    let records: Vec<Value> = instances.into_iter().map(|(slot, instance)| plugins::record(slot, instance)).collect();
    folder::write_file(
        &folder.path.join("plugins.json"),
        &format!("{:#}\n", json!({"version": 1, "plugins": records})),
    )?;
    let logs = Logs::open(&folder.path, state.position.step + usize::from(state.journal.pending.is_none()))?;
    let bases = [&job.actor].into_iter().chain(&critic).map(|model| model.name().to_owned()).collect();
    Run { trainer, validator, path: &folder.path, manifest, logs, bases, state }.to_the_end()
}

struct Logs {
    metrics: StepLog,
    events: StepLog,
    samples: StepLog,
}

impl Logs {
    fn open(run: &Path, first_step: usize) -> Result<Self> {
        let open = |name: &str| StepLog::open(&run.join(name), first_step);
        Ok(Self { metrics: open(folder::METRICS)?, events: open("events.jsonl")?, samples: open("samples.jsonl")? })
    }

    fn sync(&self) -> Result<()> {
        [&self.metrics, &self.events, &self.samples].into_iter().try_for_each(StepLog::sync)
    }
}

struct Run<'a> {
    trainer: Trainer<'a>,
    validator: Option<Validator<'a>>,
    path: &'a Path,
    manifest: Manifest,
    logs: Logs,
    /// The models that the actor and any critic started from.
    bases: Vec<String>,
    /// As of the last point from which the run can go on exactly.
    state: State,
}

impl Run<'_> {
    fn to_the_end(mut self) -> Result<()> {
        let (settings, started) = (self.trainer.settings, Instant::now());
        if let Err(error) = self.take_steps() {
            self.save_what_is_left();
            return Err(error);
        }
        let (model, diagnosis) = (self.path.join(folder::MODEL), self.trainer.guard.diagnosis(settings));
        if let Some(diagnosis) = diagnosis {
            self.save_what_is_left();
            let step = self.state.position.step;
            if !settings.guard.rollback {
                bail!("step {step}: {diagnosis}");
            }
            self.export()?;
            bail!("step {step}: {diagnosis}.\nThe last healthy model is in {}", model.display());
        }
        self.trainer.learners().try_for_each(Learner::require_learned)?;
        if settings.checkpoint.at_end {
            self.save()?;
        }
        self.export()?;
        self.manifest.finished = Some(self.state.position);
        self.manifest.write(self.path)?;

        let Journal { first_validation, last_validation, best, .. } = &self.state.journal;
        report::before_and_after(first_validation.as_ref(), last_validation.as_ref(), settings.val.show);
        if let Some(Best { step, score, .. }) = best {
            let actor = checkpoint::path(self.path, *step).join("actor");
            console::result(format!(
                "The best validation score, {score:.3}, was at step {step}; that model is in {}",
                actor.display()
            ));
        }
        let time = duration(started.elapsed().as_secs_f64());
        console::result(format!(
            "Trained in {time}. The model is in {}, beside metrics.jsonl and samples.jsonl.",
            model.display()
        ));
        Ok(())
    }

    fn take_steps(&mut self) -> Result<()> {
        let (first, total, started) = (self.state.position.step, self.trainer.order.steps, Instant::now());
        let bar = Bar::steps("training", total);
        loop {
            let step = self.state.position.step;
            let is_last = self.trainer.order.is_over(step, self.trainer.position)
                || self.trainer.guard.diagnosis(self.trainer.settings).is_some();
            let left = (step > first && !is_last)
                .then(|| started.elapsed().as_secs_f64() / (step - first) as f64 * (total - step) as f64);
            self.close_step(is_last, left).with_context(|| format!("after step {step}"))?;
            if is_last {
                return Ok(());
            }
            left.into_iter().for_each(|left| bar.say(format!("{} left", duration(left))));
            bar.set(step);
            interrupt::check().and_then(|()| self.take_step(step + 1)).with_context(|| format!("step {}", step + 1))?;
        }
    }

    fn take_step(&mut self, step: usize) -> Result<()> {
        let ((batch, mut metrics), tokenizer) = (self.trainer.step(step)?, self.trainer.tokenizer);
        metrics.set("training/global_step", step as f64);
        let pending = Some((metrics, Sample::best_and_worst(&batch, tokenizer)?));
        self.state = State::of(&mut self.trainer, step, &Journal { pending, ..self.state.journal.clone() })?;
        if let Some(folder) = &self.trainer.settings.rollout.dump_dir {
            let mut dump = Dump::create(folder, step)?;
            dump.write(&batch, tokenizer).and_then(|()| dump.finish())?;
        }
        Ok(())
    }

    /// Validates, logs and saves, as the last step calls for.
    fn close_step(&mut self, is_last: bool, seconds_left: Option<f64>) -> Result<()> {
        let (settings, step, mut journal) =
            (self.trainer.settings, self.state.position.step, self.state.journal.clone());
        let Some((mut metrics, mut samples)) = journal.pending.take() else { return Ok(()) };
        let is_due = |every: Option<usize>| every.is_some_and(|every| step % every == 0);
        let validates = step == 0 || is_due(settings.val.every) || (is_last && settings.val.every.is_some());
        if let Some(validator) = self.validator.as_ref().filter(|_| validates) {
            let started = Instant::now();
            let validation = validator.validate(&self.trainer.actor.model, &mut self.trainer.rewards, step)?;
            metrics.extend(validation.metrics.clone());
            metrics.set("timing_s/testing", started.elapsed().as_secs_f64());
            samples.extend(validation.samples.clone());
            if let Some(metric) = &settings.checkpoint.best {
                note_best(&mut journal.best, metric, step, &validation.metrics)?;
            }
            *(if step == 0 { &mut journal.first_validation } else { &mut journal.last_validation }) = Some(validation);
        }
        journal.adviser.review(&metrics, settings, self.trainer.data.is_offline, &mut self.trainer.events);

        report::step(step, self.trainer.order.steps, &metrics, seconds_left);
        self.logs.metrics.log(step, metrics.to_json())?;
        self.trainer.events.flush(step, &mut self.logs.events)?;
        for sample in samples {
            self.logs.samples.log(step, serde_json::from_value(json!(sample))?)?;
        }
        self.state = State::of(&mut self.trainer, step, &journal)?;
        let is_best = journal.best.is_some_and(|best| best.step == step);
        if step > 0 && (is_best || is_due(settings.checkpoint.every)) { self.save() } else { Ok(()) }
    }

    /// Nothing is saved over a checkpoint: one of the same step holds the same weights.
    fn save(&mut self) -> Result<()> {
        let (trainer, state) = (&self.trainer, &self.state);
        if !checkpoint::path(self.path, state.position.step).exists() {
            let _bar = Bar::steps("saving", 1);
            // A checkpoint says that the steps before it are logged.
            self.logs.sync()?;
            checkpoint::save(self.path, &self.manifest.identity, state, |folder| {
                trainer
                    .learners()
                    .zip(&self.bases)
                    .try_for_each(|(learner, base)| learner.save(folder, base, trainer.tokenizer))
            })?;
        }
        if !std::mem::replace(&mut self.manifest.has_saved, true) {
            self.manifest.write(self.path)?;
        }
        checkpoint::prune(
            self.path,
            trainer.settings.checkpoint.keep,
            state.journal.best.as_ref().map(|best| best.step),
        )
    }

    /// On a signal or an error. There is nothing exact to save in the middle of an update.
    fn save_what_is_left(&mut self) {
        if self.state.position.step > 0 && self.state.has_weights_of(&self.trainer) {
            let path = checkpoint::path(self.path, self.state.position.step);
            match self.save() {
                Ok(()) => console::note(format!(
                    "Saved {}. The same command with --out {} goes on from it.",
                    path.display(),
                    self.path.display()
                )),
                Err(error) => console::warn(format!("{error:#}")),
            }
        }
    }

    fn export(&self) -> Result<()> {
        let dtype = match self.trainer.settings.model.export_dtype {
            Precision::Float32 => DType::F32,
            Precision::Bfloat16 => DType::BF16,
            Precision::Float16 => DType::F16,
        };
        let names = [(folder::MODEL, "adapter"), ("critic", "critic_adapter")];
        for ((Learner { model, .. }, base), (name, adapter)) in self.trainer.learners().zip(&self.bases).zip(names) {
            if model.has_adapters() {
                folder::write_folder(&self.path.join(adapter), |path| model.save_adapter(path, base))?;
            }
            let write = |path: &Path| model.save(path, dtype).and_then(|()| self.trainer.tokenizer.copy_to(path));
            folder::write_folder(&self.path.join(name), write)?;
        }
        self.logs.sync()
    }
}

/// The starting model has no checkpoint, so step 0 only shows that the metric exists.
fn note_best(best: &mut Option<Best>, metric: &str, step: usize, validation: &Metrics) -> Result<()> {
    let score = if metric == "core" { validation.core_score() } else { validation.get(metric) };
    let score = score.with_context(|| {
        let names: Vec<&str> = validation.iter().map(|(name, _)| name).collect();
        format!("checkpoint.best={metric} is no validation metric; set it to core, or to one of {}", names.join(", "))
    })?;
    if step > 0 && score.is_finite() && best.as_ref().is_none_or(|best| best.metric != metric || score > best.score) {
        *best = Some(Best { metric: metric.into(), step, score });
    }
    Ok(())
}
