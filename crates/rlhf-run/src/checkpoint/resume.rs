//! Decides from a run's folder whether the run starts from scratch, resumes, or has already finished. It never restarts
//! a run silently, and never overwrites another run.
//!
//! A *branch* is a run that starts from the checkpoint in `checkpoint.resume_from`, which may belong to another run.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_rollout::BatchOrder;
use rlhf_settings::{OnResume, Settings};
use rlhf_track::{METRICS, StepLog, console};
use serde::{Deserialize, Serialize};

use super::{Checkpoint, Identity, Manifest, Position, path, steps};
use crate::atomic;
use crate::folder::{self, CHECKPOINTS, CONFIG, MODEL};

#[derive(Serialize, Deserialize)]
pub enum Start {
    FromScratch,
    From(Box<Checkpoint>),
    /// The run has already finished, and there is nothing to do.
    Finished,
}

/// What an earlier invocation of the same run left in its folder.
struct EarlierRun<'a> {
    folder: &'a Path,
    manifest: Manifest,
}

impl EarlierRun<'_> {
    /// Returns the position at which the run finished. If its exported model was deleted but its last checkpoint
    /// remains, the run counts as unfinished, so that the model is exported again.
    fn finished_at(&self) -> Option<Position> {
        let end = self.manifest.finished?;
        let needs_export = !self.folder.join(MODEL).exists() && path(self.folder, end.step).exists();
        (!needs_export).then_some(end)
    }
}

impl Start {
    /// Decides where the run starts, without writing anything. `run` is the run's folder, if the settings name one.
    pub(crate) fn decide(
        run: Option<&Path>,
        identity: &Identity,
        settings: &Settings,
        order: &mut BatchOrder,
    ) -> Result<Self> {
        let earlier = match run {
            Some(run) => earlier_run(run, identity, settings)?,
            None => None,
        };
        let resume_from = settings.checkpoint.resume_from.as_ref().map(std::path::absolute).transpose()?;
        // A new `resume_from` overrides the run's own progress. One that the run has already resumed from does not, so
        // repeating a command continues from the newest checkpoint.
        let continued =
            earlier.as_ref().filter(|earlier| resume_from.is_none() || earlier.manifest.resumed_from == resume_from);
        let finished_at = continued.and_then(EarlierRun::finished_at);
        if finished_at.is_some_and(|end| end.step <= order.steps && order.is_over(end.step, end.batches)) {
            return Ok(Self::Finished);
        }

        let checkpoint = match (continued, resume_from) {
            (None, None) => return Ok(Self::FromScratch),
            (None, Some(resume_from)) => branch(&resume_from, identity)?,
            (Some(earlier), Some(resume_from)) => continue_branch(earlier.folder, &resume_from, identity)?,
            (Some(earlier), None) => match newest(earlier.folder)? {
                Some(checkpoint) => checkpoint,
                None => return restart(earlier),
            },
        };
        let steps_taken = checkpoint.state.position.step.max(finished_at.map_or(0, |end| end.step));
        ensure!(
            steps_taken <= order.steps,
            "the run has already taken {steps_taken} steps, and these settings give it {}; raise trainer.steps or \
             trainer.epochs, or choose another --out",
            order.steps
        );
        if let Some(key) = identity.changed_contents(&checkpoint.identity).next() {
            bail!(
                "{} was trained with other contents of {key}, which have changed since; put them back",
                checkpoint.path.display()
            );
        }
        for code in identity.changed_code(&checkpoint.identity) {
            console::warn(format!("{code} has changed since the checkpoint was saved"));
        }
        if let Some(earlier) = earlier {
            warn_of_missing_steps(earlier.folder, checkpoint.state.position.step)?;
        }
        Ok(Self::From(checkpoint.into()))
    }

    /// Fails if the folder `run` holds a different run, or one that may not be resumed.
    pub fn require_same_run(run: &Path, identity: &Identity, settings: &Settings) -> Result<()> {
        earlier_run(run, identity, settings).map(drop)
    }

    /// Removes what a killed run left half written. Checkpoints later than the start are renamed, so that they are
    /// neither lost nor resumed.
    pub(crate) fn prepare_folder(&self, run: &Path) -> Result<()> {
        atomic::remove_leftovers(run)?;
        atomic::remove_leftovers(&run.join(CHECKPOINTS))?;
        let Self::From(checkpoint) = self else { return Ok(()) };
        for step in steps(run).into_iter().filter(|&step| step > checkpoint.state.position.step) {
            let later = path(run, step);
            let mut names = (1..).map(|number| later.with_added_extension(format!("set-aside-{number}")));
            let renamed = names.find(|name| !name.exists()).unwrap_or_default();
            std::fs::rename(&later, &renamed).with_context(|| format!("cannot rename {}", later.display()))?;
            console::note(format!("A later checkpoint is set aside as {}", renamed.display()));
        }
        Ok(())
    }

    /// Returns the checkpoint that `val.only` is to score, if there is one.
    pub(crate) fn latest(run: Option<&Path>, settings: &Settings) -> Result<Option<Checkpoint>> {
        if let Some(named) = &settings.checkpoint.resume_from {
            return Checkpoint::open(named).map(Some);
        }
        match run {
            Some(run) if settings.checkpoint.resume => newest(run),
            _ => Ok(None),
        }
    }
}

/// Returns the run in a folder, and fails if it is a different run or may not be resumed. Returns `None` if the folder
/// holds no run, or only an attempt that took no step.
fn earlier_run<'a>(run: &'a Path, identity: &Identity, settings: &Settings) -> Result<Option<EarlierRun<'a>>> {
    folder::require_no_foreign_files(run)?;
    let name = run.display();
    let has_checkpoints = !steps(run).is_empty();
    let Some(earlier) = Manifest::read(run)? else {
        ensure!(
            !has_checkpoints,
            "{name} has checkpoints but no run.json; choose another --out, and name one with checkpoint.resume_from"
        );
        return Ok(None);
    };
    let has_stepped = StepLog::read(&run.join(METRICS))?.any(|line| line.get("step").is_some_and(|step| step != 0));
    if !has_stepped && !has_checkpoints && !earlier.has_saved && earlier.finished.is_none() {
        return Ok(None);
    }
    ensure!(
        settings.checkpoint.resume,
        "{name} already holds a run, and resuming is off (checkpoint.resume); choose another --out, or remove the \
         folder"
    );
    if let Some(key) = identity.changed_contents(&earlier.identity).next() {
        bail!(
            "{name} holds another run: the contents of {key} have changed since; put them back, or choose another --out"
        );
    }
    if let Some(change) = identity.changed_settings(&earlier.identity).first() {
        bail!(
            "{name} holds another run, with {change}; choose another --out. There, checkpoint.resume_from can branch \
             off this one. To resume it with its own settings, give {} in place of yours",
            run.join(CONFIG).display()
        );
    }
    // Code may change after a failure, because the change may be the fix.
    let code_may_change = earlier.has_failed || settings.checkpoint.allow_changed_code;
    // A file that the user named is reported before a module that it imports.
    let changed = identity.changed_code(&earlier.identity).min_by_key(|code| code.contains("module"));
    if !code_may_change && let Some(code) = changed {
        bail!(
            "{name} holds another run: {code} has changed since; choose another --out, or go on with this one by \
             checkpoint.allow_changed_code=true"
        );
    }
    Ok(Some(EarlierRun { folder: run, manifest: earlier }))
}

/// Opens a run's newest checkpoint. If that is damaged, the error names the last intact one, and the user decides.
pub fn newest(run: &Path) -> Result<Option<Checkpoint>> {
    let Some(&step) = steps(run).last() else { return Ok(None) };
    let error = match Checkpoint::open(&path(run, step)) {
        Ok(checkpoint) => return Ok(Some(checkpoint)),
        Err(error) => error,
    };
    Err(match last_intact(run) {
        Some(intact) => {
            anyhow!(
                "{error:#}.\nTo go on from the last whole one, add checkpoint.resume_from={}",
                intact.path.display()
            )
        }
        None => anyhow!("{error:#}.\nThere is no whole one before it; restore it, or start again with another --out"),
    })
}

fn last_intact(run: &Path) -> Option<Checkpoint> {
    steps(run).into_iter().rev().find_map(|step| Checkpoint::open(&path(run, step)).ok())
}

/// Picks the checkpoint for a run that has resumed from `resume_from` before. The run's own newest checkpoint is
/// preferred to `resume_from`.
fn continue_branch(run: &Path, resume_from: &Path, identity: &Identity) -> Result<Checkpoint> {
    match newest(run) {
        Ok(Some(checkpoint)) => return Ok(checkpoint),
        Ok(None) => console::warn(format!("{} has no checkpoint of its own, so it starts again", run.display())),
        Err(error) => {
            // The newest checkpoint is damaged, and the error suggests the last intact one. If `resume_from` already
            // names that one, a warning is enough.
            let is_named = |intact: Checkpoint| folder::resolved(&intact.path) == folder::resolved(resume_from);
            if !last_intact(run).is_some_and(is_named) {
                return Err(error);
            }
            console::warn(error.to_string().lines().next().unwrap_or_default());
        }
    }
    branch(resume_from, identity)
}

/// Warns if the metrics log lacks steps from before the checkpoint at `step`. That step itself may be missing, because
/// an interrupted run can save it before logging it.
fn warn_of_missing_steps(run: &Path, step: usize) -> Result<()> {
    let logged = StepLog::read(&run.join(METRICS))?.filter_map(|line| line.get("step")?.as_u64()).last();
    if logged.unwrap_or(0) + 1 < step as u64 {
        console::warn(format!("{} lacks steps from before the checkpoint", run.join(METRICS).display()));
    }
    Ok(())
}

/// Opens a checkpoint that may be another run's, and lists the settings that differ.
fn branch(resume_from: &Path, identity: &Identity) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(resume_from).context("checkpoint.resume_from")?;
    for change in identity.changed_settings(&checkpoint.identity) {
        ensure!(
            change.on_resume != OnResume::FixedEvenInBranch,
            "{} is of a run with {change}; that cannot change on resuming",
            resume_from.display()
        );
        console::note(format!("The checkpoint is of a run with {change}"));
    }
    Ok(checkpoint)
}

/// A run with no checkpoint starts again, but only if it never had one.
fn restart(earlier: &EarlierRun) -> Result<Start> {
    let name = earlier.folder.display();
    ensure!(
        !earlier.manifest.has_saved,
        "the checkpoints in {name} are missing; put them back, or start again with another --out"
    );
    ensure!(
        earlier.manifest.finished.is_none(),
        "{name} holds a run that finished with no checkpoint (checkpoint.at_end), so it cannot go on; choose another \
         --out"
    );
    console::warn(
        "an earlier try at this run saved no checkpoint, so it starts again at step 1; its logs are kept, as \
         metrics.abandoned.jsonl and the like",
    );
    Ok(Start::FromScratch)
}
