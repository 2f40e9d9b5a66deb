//! Decides where a run starts, from what its folder holds. It never starts afresh in silence, or over another run.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_rollout::Order;
use rlhf_settings::{Settings, is_within};
use rlhf_track::{METRICS, StepLog, console};
use serde::{Deserialize, Serialize};

use super::{Checkpoint, Identity, Manifest, path, steps};
use crate::folder::{self, CHECKPOINTS, MODEL};

/// What a run that branches off a checkpoint must keep, since the stored position and weights depend on it.
const KEPT_BY_A_BRANCH: [&str; 6] =
    ["objective", "data.batch_size", "model.lora_rank", "model.lora_alpha", "model.lora_targets", "critic.lora_rank"];

#[derive(Serialize, Deserialize)]
pub enum Start {
    Afresh,
    From(Box<Checkpoint>),
    Finished,
}

impl Start {
    /// Changes nothing. `run` is the run's folder, if it is named.
    pub fn decide(run: Option<&Path>, identity: &Identity, settings: &Settings, order: &mut Order) -> Result<Self> {
        let earlier =
            run.map(|run| earlier_run(run, identity, settings).map(|earlier| earlier.map(|earlier| (run, earlier))));
        let earlier = earlier.transpose()?.flatten();
        let named = settings.checkpoint.resume_from.as_ref().map(std::path::absolute).transpose()?;
        let is_followed = earlier.as_ref().is_some_and(|(_, earlier)| named.is_none() || earlier.resumed_from == named);

        let finished = earlier.as_ref().and_then(|(run, earlier)| {
            // A model that was removed is exported again, if it can be.
            earlier.finished.filter(|end| run.join(MODEL).exists() || !path(run, end.step).exists())
        });
        if finished.is_some_and(|end| is_followed && end.step <= order.steps && order.is_over(end.step, end.batches)) {
            return Ok(Self::Finished);
        }
        let checkpoint = match (&earlier, named) {
            (Some((run, _)), Some(named)) if is_followed => go_on_from(run, &named, identity)?,
            (_, Some(named)) => branch(&named, identity)?,
            (None, None) => return Ok(Self::Afresh),
            (Some((run, earlier)), None) => match newest(run)? {
                Some(checkpoint) => checkpoint,
                None => return without_checkpoint(run, earlier).map(|()| Self::Afresh),
            },
        };
        let taken = checkpoint.state.position.step.max(finished.filter(|_| is_followed).map_or(0, |end| end.step));
        ensure!(
            taken <= order.steps,
            "the run has already taken {taken} steps, and these settings give it {}; raise trainer.steps or \
             trainer.epochs, or choose another --out",
            order.steps
        );
        if let Some(key) = identity.changed_contents(&checkpoint.identity).next() {
            bail!(
                "{} was trained with other contents of {key}, which have changed since; put them back",
                checkpoint.path.display()
            );
        }
        identity
            .changed_code(&checkpoint.identity)
            .for_each(|code| console::warn(format!("{code} has changed since the checkpoint was saved")));
        for (_, change) in identity.corrected_settings(&checkpoint.identity) {
            console::warn(format!("an earlier rlhf read verl's keys otherwise, and began this run with {change}"));
        }
        if let Some((run, _)) = earlier {
            warn_of_missing_steps(run, checkpoint.state.position.step)?;
        }
        Ok(Self::From(checkpoint.into()))
    }

    pub fn require_same_run(run: &Path, identity: &Identity, settings: &Settings) -> Result<()> {
        earlier_run(run, identity, settings).map(drop)
    }

    /// Clears the way in the run's folder. Checkpoints later than the start are renamed, so that none is lost or
    /// resumed.
    pub fn prepare(&self, run: &Path) -> Result<()> {
        folder::sweep(run).and_then(|()| folder::sweep(&run.join(CHECKPOINTS)))?;
        let Self::From(checkpoint) = self else { return Ok(()) };
        for later in
            steps(run).into_iter().filter(|&step| step > checkpoint.state.position.step).map(|step| path(run, step))
        {
            let aside = (1..)
                .map(|number| later.with_added_extension(format!("set-aside-{number}")))
                .find(|name| !name.exists());
            let aside = aside.unwrap_or_default();
            std::fs::rename(&later, &aside).with_context(|| format!("cannot rename {}", later.display()))?;
            console::note(format!("A later checkpoint is set aside as {}", aside.display()));
        }
        Ok(())
    }

    /// The checkpoint that `val.only` is to score, if there is one.
    pub fn latest(run: Option<&Path>, settings: &Settings) -> Result<Option<Checkpoint>> {
        let wanted = &settings.checkpoint;
        match (&wanted.resume_from, run.filter(|_| wanted.resume)) {
            (Some(named), _) => Checkpoint::open(named).map(Some),
            (None, run) => Ok(run.map(newest).transpose()?.flatten()),
        }
    }
}

/// The manifest of the run that a folder holds, which must be this one. A try that took no step counts as none.
fn earlier_run(run: &Path, identity: &Identity, settings: &Settings) -> Result<Option<Manifest>> {
    folder::require_ours(run)?;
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
    if let Some((_, change)) = identity.changed_settings(&earlier.identity).next() {
        bail!(
            "{name} holds another run, with {change}; choose another --out. There, checkpoint.resume_from can branch \
             off this one"
        );
    }
    let may_change = earlier.has_failed || settings.checkpoint.allow_changed_code;
    // A file that the user named is reported before a module that it imports.
    let changed = identity.changed_code(&earlier.identity).min_by_key(|code| code.contains("module"));
    if !may_change && let Some(code) = changed {
        bail!(
            "{name} holds another run: {code} has changed since; choose another --out, or go on with this one by \
             checkpoint.allow_changed_code=true"
        );
    }
    Ok(Some(earlier))
}

pub fn newest(run: &Path) -> Result<Option<Checkpoint>> {
    let mut opened = steps(run).into_iter().rev().map(|step| Checkpoint::open(&path(run, step)));
    opened.next().transpose().map_err(|error| match opened.flatten().next() {
        Some(whole) => {
            anyhow!("{error:#}.\nTo go on from the last whole one, add checkpoint.resume_from={}", whole.path.display())
        }
        None => anyhow!("{error:#}.\nThere is no whole one before it; restore it, or start again with another --out"),
    })
}

/// For a run that has already followed `named`, its `checkpoint.resume_from`.
fn go_on_from(run: &Path, named: &Path, identity: &Identity) -> Result<Checkpoint> {
    let last_whole = || steps(run).into_iter().rev().find_map(|step| Checkpoint::open(&path(run, step)).ok());
    match newest(run) {
        Ok(Some(checkpoint)) => return Ok(checkpoint),
        Ok(None) => console::warn(format!("{} has no checkpoint of its own, so it starts again", run.display())),
        // It is the very one that the error would offer.
        Err(error) if last_whole().is_some_and(|whole| folder::resolved(&whole.path) == folder::resolved(named)) => {
            console::warn(error.to_string().lines().next().unwrap_or_default());
        }
        Err(error) => return Err(error),
    }
    branch(named, identity)
}

/// A checkpoint's own step is logged before it is saved, unless a stop came between the two.
fn warn_of_missing_steps(run: &Path, step: usize) -> Result<()> {
    let logged = StepLog::read(&run.join(METRICS))?.filter_map(|line| line.get("step")?.as_u64()).last();
    if logged.unwrap_or(0) + 1 < step as u64 {
        console::warn(format!("{} lacks steps from before the checkpoint", run.join(METRICS).display()));
    }
    Ok(())
}

fn branch(named: &Path, identity: &Identity) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(named).context("checkpoint.resume_from")?;
    for (key, change) in identity.changed_settings(&checkpoint.identity) {
        let is_kept = KEPT_BY_A_BRANCH.iter().any(|kept| is_within(&key, kept));
        ensure!(!is_kept, "{} is of a run with {change}; that cannot change on resuming", named.display());
        console::note(format!("The checkpoint is of a run with {change}"));
    }
    Ok(checkpoint)
}

fn without_checkpoint(run: &Path, earlier: &Manifest) -> Result<()> {
    let name = run.display();
    ensure!(
        !earlier.has_saved,
        "the checkpoints in {name} are missing; put them back, or start again with another --out"
    );
    ensure!(
        earlier.finished.is_none(),
        "{name} holds a run that finished with no checkpoint (checkpoint.at_end), so it cannot go on; choose another \
         --out"
    );
    console::warn(
        "an earlier try at this run saved no checkpoint, so it starts again at step 1; its logs are kept, as \
         metrics.abandoned.jsonl and the like",
    );
    Ok(())
}
