//! The training loop. Around each step it validates and logs; `saving.rs` writes the checkpoints and the final export.

pub mod report;
mod saving;
mod start;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rlhf_data::Tokenizer;
use rlhf_dist::World;
use rlhf_dist::interrupt::{self, Interrupted};
use rlhf_track::console::{Bar, duration};
use rlhf_track::{Metrics, RunOutcome, StepRecord, Tracker};

pub use self::start::train;
use crate::checkpoint::{Best, Journal, Manifest, Occasion, State};
use crate::folder;
use crate::samples::{Dump, best_and_worst};
use crate::trainer::Trainer;
use crate::validation::Validator;

/// A file that records how the run was set up, such as `config.yaml`.
struct SetupFile {
    name: &'static str,
    text: String,
}

struct TrainingLoop<'a> {
    trainer: Trainer<'a>,
    validator: Option<Validator<'a>>,
    world: World,
    tokenizer: &'a Tokenizer,
    /// The run's folder.
    path: PathBuf,
    /// The contents of `run.json`.
    manifest: Manifest,
    setup_files: Vec<SetupFile>,
    /// The metrics logger, which only rank 0 has.
    tracker: Option<Tracker>,
    /// The names of the models that the actor and any critic started from.
    base_models: Vec<String>,
    /// The state at the last point from which the run can resume exactly.
    state: State,
    /// When the last checkpoint was saved, or else when the run began.
    last_saved: Instant,
}

impl TrainingLoop<'_> {
    fn run(mut self) -> Result<()> {
        let started = Instant::now();
        let mut result = self.take_steps();
        match &result {
            Ok(()) => result = self.finish(),
            Err(error) => self.save_after_error(error),
        }
        // If all ranks exit together, they first wait for their rollout threads, which may still be in a collective. A
        // rank that fails alone does not wait.
        let all_ranks_exit = match &result {
            Ok(()) => true,
            Err(error) => self.world.have_all_failed(&format!("{error:#}")),
        };
        if self.world.group.size() > 1 && all_ranks_exit {
            result = result.and(self.trainer.wait_for_rollouts());
        }

        let outcome = match &result {
            Ok(()) => RunOutcome::Finished,
            Err(error) if error.is::<Interrupted>() => RunOutcome::Stopped,
            Err(_) => RunOutcome::Failed,
        };
        if matches!(outcome, RunOutcome::Failed) && self.world.group.is_leader() {
            self.manifest.has_failed = true;
            // A write error is ignored, so that it does not hide the original failure.
            let _ = self.manifest.write(&self.path);
        }
        if let Some(tracker) = self.tracker.take() {
            tracker.finish(outcome);
        }
        result?;
        report::closing(&self.path, &self.state, &self.trainer.spec.settings, started.elapsed());
        Ok(())
    }

    /// Runs the remaining steps. Each iteration first validates and logs the previous step, because a checkpoint may
    /// have been saved before its step was logged.
    fn take_steps(&mut self) -> Result<()> {
        let settings = &self.trainer.spec.settings;
        let first_step = self.state.position.step;
        let total_steps = self.trainer.source.order().steps;
        let started = Instant::now();
        let bar = Bar::steps("training", total_steps);
        loop {
            let step = self.state.position.step;
            let stop_reason = self.trainer.guard.diagnosis(settings);
            let is_last = step >= total_steps || self.trainer.source.order().is_exhausted() || stop_reason.is_some();
            let seconds_left = (step > first_step && !is_last)
                .then(|| started.elapsed().as_secs_f64() / (step - first_step) as f64 * (total_steps - step) as f64);
            self.finish_step(is_last, seconds_left).with_context(|| format!("after step {step}"))?;

            if let Some(stop_reason) = stop_reason {
                if !settings.guard.rollback {
                    bail!("step {step}: {stop_reason}");
                }
                self.export()?;
                let model = self.path.join(folder::MODEL);
                bail!("step {step}: {stop_reason}.\nThe last healthy model is in {}", model.display());
            }
            if is_last {
                return Ok(());
            }
            if let Some(seconds) = seconds_left {
                bar.set_message(format!("{} left", duration(seconds)));
            }
            bar.set(step);
            self.take_step(step + 1).with_context(|| format!("step {}", step + 1))?;
        }
    }

    fn take_step(&mut self, step: usize) -> Result<()> {
        interrupt::check_all_ranks(self.world.group)?;
        let (batch, mut metrics) = self.trainer.step(step)?;
        metrics.set("training/global_step", step as f64);
        let pending = Some((metrics, best_and_worst(&batch, self.tokenizer)?));
        // The journal holds the metrics and samples until `finish_step` logs them.
        let journal = Journal { pending, ..self.state.journal.clone() };
        self.state = State::capture(&mut self.trainer, step, &journal)?;

        let dump_dir = &self.trainer.spec.settings.rollout.dump_dir;
        let keeps_existing = false;
        if let Some(mut dump) = Dump::create(dump_dir, step, keeps_existing, self.world.group)? {
            dump.write(&batch.episodes, self.tokenizer)?;
            dump.finish()?;
        }
        Ok(())
    }

    /// Logs the step that was just taken, and runs validation and saves a checkpoint if they are due.
    fn finish_step(&mut self, is_last: bool, seconds_left: Option<f64>) -> Result<()> {
        let settings = &self.trainer.spec.settings;
        let step = self.state.position.step;
        let mut journal = self.state.journal.clone();
        let Some((mut metrics, mut samples)) = journal.pending.take() else { return Ok(()) };

        if let Some(validator) = &self.validator
            && (step == 0 || is_due(step, settings.val.every) || is_last)
        {
            // Asynchronous rollouts would compete with validation for KV cache memory, and for the processes that run
            // tools, environments and agents.
            self.trainer.wait_for_rollouts()?;
            let started = Instant::now();
            let validation = validator.evaluate(&mut *self.trainer.objective, &mut self.trainer.rewards, step)?;
            metrics.extend(validation.metrics.clone());
            metrics.set("timing_s/testing", started.elapsed().as_secs_f64());
            samples.extend(validation.samples.clone());
            if let Some(metric) = &settings.checkpoint.best {
                update_best(&mut journal.best, metric, step, &validation.metrics)?;
            }
            if step == 0 {
                journal.first_validation = Some(validation);
            } else {
                journal.last_validation = Some(validation);
            }
        }
        // The adviser warns of signs that training is going badly.
        journal.adviser.review(&metrics, settings, &mut self.trainer.events);

        if settings.trainer.logger.iter().any(|name| name.eq_ignore_ascii_case("console")) {
            report::step(step, self.trainer.source.order().steps, &metrics, seconds_left);
        }
        let record = StepRecord { step, metrics, samples, events: self.trainer.events.take(step) };
        self.world.group.broadcast_from_leader(|| {
            self.rewrite_missing_files()?;
            self.tracker.as_mut().map_or(Ok(()), |tracker| tracker.log(record))
        })?;
        self.state = State::capture(&mut self.trainer, step, &journal)?;
        self.save_if_due(is_last)
    }

    fn save_if_due(&mut self, is_last: bool) -> Result<()> {
        let checkpoint = &self.trainer.spec.settings.checkpoint;
        let step = self.state.position.step;
        if step == 0 {
            return Ok(());
        }
        let is_best = self.state.journal.best.as_ref().is_some_and(|best| best.step == step);
        if is_best || is_due(step, checkpoint.every) {
            return self.save(Occasion::Requested);
        }
        // The ranks' clocks differ, so the first rank decides for all.
        let minutes = checkpoint.minutes;
        let is_overdue = || Ok(minutes > 0.0 && self.last_saved.elapsed().as_secs_f64() >= 60.0 * minutes);
        if !is_last && self.world.group.broadcast_from_leader(is_overdue)? {
            self.save(Occasion::Timed)?;
        }
        Ok(())
    }
}

fn is_due(step: usize, every: Option<usize>) -> bool {
    every.is_some_and(|every| step.is_multiple_of(every))
}

/// Records `step` in `best` if its validation score is the highest so far. Step 0 has no checkpoint and is never
/// recorded, but passing it here reports an unknown metric before training starts.
fn update_best(best: &mut Option<Best>, metric: &str, step: usize, validation: &Metrics) -> Result<()> {
    let score = if metric == "core" { validation.core_score() } else { validation.get(metric) };
    let score = score.with_context(|| {
        let names: Vec<&str> = validation.iter().map(|(name, _)| name).collect();
        format!("checkpoint.best={metric} is no validation metric; set it to core, or to one of {}", names.join(", "))
    })?;
    let is_better = best.as_ref().is_none_or(|best| best.metric != metric || score > best.score);
    if step > 0 && score.is_finite() && is_better {
        *best = Some(Best { metric: metric.into(), step, score });
    }
    Ok(())
}
