//! The loop around the step, with validation, logs, checkpoints and the export at the end.

pub mod report;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rlhf_data::Tokenizer;
use rlhf_dist::World;
use rlhf_dist::interrupt::{self, Interrupted};
use rlhf_model::DType;
use rlhf_settings::Precision;
use rlhf_track::console::{self, Bar, duration};
use rlhf_track::{Metrics, Outcome, Record, Tracker};
use rlhf_train::learner::Learner;

use crate::checkpoint::{self, Best, Journal, Manifest, Occasion, Position, State};
use crate::folder;
use crate::samples::{Dump, best_and_worst};
use crate::trainer::Trainer;
use crate::validation::Validator;

/// Names of files in the run's folder, with their texts.
pub type Records = [(&'static str, String); 2];

pub struct Run<'a> {
    pub trainer: Trainer<'a>,
    pub validator: Option<Validator<'a>>,
    pub world: World,
    pub tokenizer: &'a Tokenizer,
    pub path: PathBuf,
    pub manifest: Manifest,
    pub records: Records,
    /// On the first rank.
    pub tracker: Option<Tracker>,
    /// The models that the actor and any critic started from.
    pub bases: Vec<String>,
    /// As of the last point from which the run can go on exactly.
    pub state: State,
    /// Or when the run began.
    pub last_saved: Instant,
}

impl Run<'_> {
    pub fn carry_out(mut self) -> Result<()> {
        let started = Instant::now();
        let result = self.take_steps().inspect_err(|error| self.save_what_is_left(error)).and_then(|()| self.finish());
        // Ranks that end together must have no thread still talking to the others.
        let end_together = result.as_ref().err().is_none_or(|error| self.world.have_all_failed(&format!("{error:#}")));
        let result = result.and(if self.world.all.size() > 1 && end_together { self.trainer.settle() } else { Ok(()) });
        let outcome = match &result {
            Ok(()) => Outcome::Finished,
            Err(error) if error.is::<Interrupted>() => Outcome::Stopped,
            Err(_) => Outcome::Failed,
        };
        if matches!(outcome, Outcome::Failed) && self.world.all.is_leader() {
            self.manifest.has_failed = true;
            // The failure itself is what the user must hear of.
            let _ = self.manifest.write(&self.path);
        }
        self.tracker.take().into_iter().for_each(|tracker| tracker.finish(outcome));
        result.map(|()| report::closing(&self.path, &self.state.journal, self.trainer.settings, started.elapsed()))
    }

    fn take_steps(&mut self) -> Result<()> {
        let first = self.state.position.step;
        let total = self.trainer.source.order().steps;
        let started = Instant::now();
        let bar = Bar::steps("training", total);
        loop {
            let step = self.state.position.step;
            let diagnosis = self.trainer.guard.diagnosis(self.trainer.settings);
            let is_last = step >= total || self.trainer.source.order().has_run_out() || diagnosis.is_some();
            let left = (step > first && !is_last)
                .then(|| started.elapsed().as_secs_f64() / (step - first) as f64 * (total - step) as f64);
            self.close_step(is_last, left).with_context(|| format!("after step {step}"))?;
            match diagnosis {
                Some(diagnosis) if self.trainer.settings.guard.rollback => {
                    self.export()?;
                    bail!(
                        "step {step}: {diagnosis}.\nThe last healthy model is in {}",
                        self.path.join(folder::MODEL).display()
                    );
                }
                Some(diagnosis) => bail!("step {step}: {diagnosis}"),
                None if is_last => return Ok(()),
                None => {}
            }
            left.into_iter().for_each(|left| bar.say(format!("{} left", duration(left))));
            bar.set(step);
            self.take_step(step + 1).with_context(|| format!("step {}", step + 1))?;
        }
    }

    fn take_step(&mut self, step: usize) -> Result<()> {
        interrupt::agree(self.world.all)?;
        let (batch, mut metrics) = self.trainer.step(step)?;
        let settings = self.trainer.settings;
        metrics.set("training/global_step", step as f64);
        let pending = Some((metrics, best_and_worst(&batch, self.tokenizer)?));
        self.state = State::of(&mut self.trainer, step, &Journal { pending, ..self.state.journal.clone() })?;
        let dump = Dump::create(&settings.rollout.dump_dir, step, false, self.world.all)?;
        dump.map_or(Ok(()), |mut dump| dump.write(&batch.episodes, self.tokenizer).and_then(|()| dump.finish()))
    }

    /// Validates, logs and saves, as the last step calls for.
    fn close_step(&mut self, is_last: bool, seconds_left: Option<f64>) -> Result<()> {
        let settings = self.trainer.settings;
        let step = self.state.position.step;
        let mut journal = self.state.journal.clone();
        let Some((mut metrics, mut samples)) = journal.pending.take() else { return Ok(()) };
        let is_due = |every: Option<usize>| every.is_some_and(|every| step % every == 0);
        let validates = step == 0 || is_due(settings.val.every) || is_last;
        if let Some(validator) = self.validator.as_ref().filter(|_| validates) {
            // The two would compete for the cache's memory, and for the task's processes.
            self.trainer.settle()?;
            let started = Instant::now();
            let validation = validator.evaluate(&mut *self.trainer.objective, &mut self.trainer.rewards, step)?;
            metrics.extend(validation.metrics.clone());
            metrics.set("timing_s/testing", started.elapsed().as_secs_f64());
            samples.extend(validation.samples.clone());
            if let Some(metric) = &settings.checkpoint.best {
                note_best(&mut journal.best, metric, step, &validation.metrics)?;
            }
            *(if step == 0 { &mut journal.first_validation } else { &mut journal.last_validation }) = Some(validation);
        }
        journal.adviser.review(&metrics, settings, &mut self.trainer.events);

        if settings.trainer.logger.iter().any(|name| name.eq_ignore_ascii_case("console")) {
            report::step(step, self.trainer.source.order().steps, &metrics, seconds_left);
        }
        let record = Record { step, metrics, samples, events: self.trainer.events.take(step) };
        self.world.all.lead(|| {
            self.restore_records()?;
            self.tracker.as_mut().map_or(Ok(()), |tracker| tracker.log(record))
        })?;
        self.state = State::of(&mut self.trainer, step, &journal)?;
        let is_best = journal.best.is_some_and(|best| best.step == step);
        if step > 0 && (is_best || is_due(settings.checkpoint.every)) {
            return self.save(Occasion::Asked);
        }
        let minutes = settings.checkpoint.minutes;
        let is_overdue = || Ok(minutes > 0.0 && self.last_saved.elapsed().as_secs_f64() >= 60.0 * minutes);
        if step > 0 && !is_last && self.world.all.lead(is_overdue)? { self.save(Occasion::Timed) } else { Ok(()) }
    }

    /// Without them the run could be neither resumed nor repeated.
    fn restore_records(&self) -> Result<()> {
        let is_gone = |name: &str| {
            let path = self.path.join(name);
            let is_gone = !path.exists();
            if is_gone {
                console::warn(format!("{} was removed during the run, and is written again", path.display()));
            }
            is_gone
        };
        if is_gone(folder::MANIFEST) {
            std::fs::create_dir_all(&self.path).with_context(|| format!("cannot make {}", self.path.display()))?;
            self.manifest.write(&self.path)?;
        }
        let mut gone = self.records.iter().filter(|(name, _)| is_gone(name));
        gone.try_for_each(|(name, text)| folder::write_file(&self.path.join(name), text))
    }

    fn finish(&mut self) -> Result<()> {
        self.trainer.objective.learners().into_iter().try_for_each(Learner::require_learned)?;
        if self.trainer.settings.checkpoint.at_end {
            self.save(Occasion::Asked)?;
        }
        self.export()?;
        self.manifest.finished = Some(self.state.position);
        let Self { world, tracker, manifest, path, .. } = self;
        world.all.lead(|| tracker.iter_mut().try_for_each(Tracker::sync).and_then(|()| manifest.write(path)))
    }

    /// Nothing is saved over a checkpoint: one of the same step holds the same weights.
    fn save(&mut self, occasion: Occasion) -> Result<()> {
        let world = self.world.all;
        world.lead(|| self.restore_records())?;
        let Self { trainer, state, path, manifest, tracker, bases, tokenizer, .. } = self;
        // A checkpoint says that the steps before it are logged.
        let is_new = || {
            tracker.iter_mut().try_for_each(Tracker::sync)?;
            Ok(!checkpoint::path(path, state.position.step).exists())
        };
        if world.lead(is_new)? {
            let _bar = Bar::steps("saving", 1);
            let learners = trainer.objective.learners();
            let Position { step, batches } = state.position;
            checkpoint::save(path, &manifest.identity, state, occasion, world, |folder| {
                learners.iter().zip(&*bases).try_for_each(|(learner, base)| learner.save(folder, base, tokenizer))?;
                trainer.source.ahead().map_or(Ok(()), |ahead| ahead.save(folder, step, batches))
            })?;
        }
        self.last_saved = Instant::now();
        world.lead(|| {
            if !std::mem::replace(&mut manifest.has_saved, true) {
                manifest.write(path)?;
            }
            checkpoint::prune(path, trainer.settings.checkpoint.keep, state.journal.best.as_ref().map(|best| best.step))
        })
    }

    /// There is nothing exact to save in the middle of an update, and saving takes every rank.
    fn save_what_is_left(&mut self, error: &anyhow::Error) {
        let step = self.state.position.step;
        if self.world.have_all_failed(&format!("{error:#}")) && step > 0 && self.state.has_weights_of(&self.trainer) {
            let checkpoint = checkpoint::path(&self.path, step);
            match self.save(Occasion::Asked) {
                Ok(()) => console::note(format!(
                    "Saved {}. The same command with --out {} goes on from it.",
                    checkpoint.display(),
                    self.path.display()
                )),
                Err(error) => console::warn(format!("{error:#}")),
            }
        }
    }

    fn export(&self) -> Result<()> {
        let _bar = Bar::steps("exporting", 1);
        let dtype = match self.trainer.settings.model.export_dtype {
            Precision::Float32 => DType::F32,
            Precision::Bfloat16 => DType::BF16,
            Precision::Float16 => DType::F16,
        };
        let learners = self.trainer.objective.learners();
        let world = self.world.all;
        let names = [(folder::MODEL, "adapter"), ("critic", "critic_adapter")];
        for ((Learner { model, .. }, base), (name, adapter)) in learners.into_iter().zip(&self.bases).zip(names) {
            let add_tokenizer = |path: &Path| self.tokenizer.copy_to(path);
            if model.has_adapters() {
                let save = |path: &Path| model.save_adapter(path, base);
                folder::write_folder(&self.path.join(adapter), world, save, add_tokenizer)?;
            }
            folder::write_folder(&self.path.join(name), world, |path| model.save(path, dtype), add_tokenizer)?;
        }
        Ok(())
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
