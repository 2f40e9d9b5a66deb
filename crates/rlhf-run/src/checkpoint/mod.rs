//! Checkpoints: `checkpoints/step-NNNNNN/`, with the learners' tensors, `state.json`, and `SHA256SUMS` of them all.
//! `docs/checkpoints.md` gives the format. Random numbers are keyed by position, so they have no state to keep.

mod identity;
mod manifest;
mod resume;
mod state;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use rlhf_data::sha256_of_file;
use rlhf_dist::ProcessGroup;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::identity::Identity;
pub use self::manifest::Manifest;
pub use self::resume::{Start, newest};
pub use self::state::{Best, Journal, Position, State};
use crate::atomic;
use crate::folder::CHECKPOINTS;

/// The format version of `state.json` and `run.json`.
const VERSION: u64 = 1;
const STATE: &str = "state.json";
const SUMS: &str = "SHA256SUMS";
/// An empty file that marks a checkpoint which only `checkpoint.minutes` called for.
const TIMED: &str = "TIMED";

/// Why a checkpoint is saved.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// By `checkpoint.every` or `checkpoint.best`, at the end of the run, or when it is stopped.
    Requested,
    /// By `checkpoint.minutes`. Such a checkpoint is removed once there is a newer one.
    Timed,
}

/// The contents of `state.json`.
#[derive(Serialize, Deserialize)]
struct StateFile {
    version: u64,
    identity: Identity,
    state: State,
}

/// A checkpoint whose every file has been verified against its checksum.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub path: PathBuf,
    pub identity: Identity,
    pub state: State,
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.is_dir(), "the checkpoint {} does not exist", path.display());
        verify(path).with_context(|| format!("the checkpoint {} is damaged", path.display()))?;
        let StateFile { identity, mut state, .. } = read_versioned(&path.join(STATE))?;
        if let Some(best) = &mut state.journal.best {
            rlhf_settings::migrate_best_metric(&mut best.metric);
        }
        Ok(Self { path: path.into(), identity, state })
    }
}

pub fn path(run: &Path, step: usize) -> PathBuf {
    run.join(CHECKPOINTS).join(format!("step-{step:06}"))
}

/// Returns the steps at which a run has checkpoints, oldest first.
pub fn steps(run: &Path) -> Vec<usize> {
    let entries = fs::read_dir(run.join(CHECKPOINTS)).into_iter().flatten().flatten();
    let step = |entry: fs::DirEntry| {
        let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
        (entry.path() == path(run, step) && entry.path().is_dir()).then_some(step)
    };
    let mut steps: Vec<usize> = entries.filter_map(step).collect();
    steps.sort_unstable();
    steps
}

/// Every rank calls `write_tensors` with the folder to write into.
pub(crate) fn save(
    run: &Path,
    identity: &Identity,
    state: &State,
    occasion: Occasion,
    world: ProcessGroup,
    write_tensors: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    atomic::write_folder(&path(run, state.position.step), world, write_tensors, |partial| {
        let stored = StateFile { version: VERSION, identity: identity.clone(), state: state.clone() };
        // Indented JSON would give each byte of a plugin's state, such as a replay buffer, a line of its own.
        fs::write(partial.join(STATE), serde_json::to_string(&stored)? + "\n")?;
        if occasion == Occasion::Timed {
            fs::write(partial.join(TIMED), "")?;
        }
        let line =
            |file: &PathBuf| Ok(format!("{}  {}\n", sha256_of_file(file)?, file.strip_prefix(partial)?.display()));
        let sums: String = atomic::files_below(partial)?.par_iter().map(line).collect::<Result<_>>()?;
        Ok(fs::write(partial.join(SUMS), sums)?)
    })
}

/// Removes all checkpoints but the newest `keep` and the best. A timed one is kept only while it is the newest of all,
/// and does not count towards `keep`.
pub fn prune(run: &Path, keep: Option<usize>, best: Option<usize>) -> Result<()> {
    let all = steps(run);
    let (timed, requested): (Vec<usize>, Vec<usize>) =
        all.iter().partition(|&&step| path(run, step).join(TIMED).exists());
    let outdated = timed.into_iter().filter(|step| Some(step) != all.last());
    let surplus = requested.into_iter().rev().skip(keep.unwrap_or(usize::MAX));
    for step in surplus.chain(outdated) {
        if Some(step) != best {
            atomic::remove(&path(run, step))?;
        }
    }
    Ok(())
}

fn verify(folder: &Path) -> Result<()> {
    let sums = fs::read_to_string(folder.join(SUMS)).with_context(|| format!("cannot read its {SUMS}"))?;
    let listed: Option<Vec<(&str, &str)>> = sums.lines().map(|line| line.split_once("  ")).collect();
    // `state.json` is listed last, so a truncated list of checksums lacks it.
    let listed = listed.filter(|listed| listed.iter().any(|(_, name)| *name == STATE));
    let listed = listed.with_context(|| format!("its {SUMS} is incomplete"))?;
    let present = atomic::files_below(folder)?;
    for file in present.iter().filter(|file| file.extension().is_some_and(|extension| extension == "safetensors")) {
        ensure!(listed.iter().any(|(_, name)| folder.join(name) == *file), "{} is not in its {SUMS}", file.display());
    }
    listed.par_iter().try_for_each(|(sum, name)| {
        ensure!(present.contains(&folder.join(name)), "{name} is missing");
        ensure!(sha256_of_file(&folder.join(name))? == *sum, "{name} does not match its checksum");
        Ok(())
    })
}

fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let damaged = || format!("{} is damaged; restore it, or choose another --out", path.display());
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let Versioned { version } = serde_json::from_slice(&bytes).with_context(damaged)?;
    ensure!(
        version == VERSION,
        "{} has format version {version}, and this rlhf reads {VERSION}; upgrade rlhf",
        path.display()
    );
    serde_json::from_slice(&bytes).with_context(damaged)
}
