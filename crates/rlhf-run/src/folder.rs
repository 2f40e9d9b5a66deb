//! A run's folder: the names of its files, its lock, and the checks that keep other commands from writing over it.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rlhf_settings::{EXPERIMENT, PROJECT, Settings};
use rlhf_track::{EVENTS, METRICS, SAMPLES, report};

pub const ADAPTER: &str = "adapter";
pub const CHECKPOINTS: &str = "checkpoints";
pub const CONFIG: &str = "config.yaml";
pub const MANIFEST: &str = "run.json";
pub const MODEL: &str = "model";
pub const PLUGINS: &str = "plugins.json";
const LOCK: &str = ".lock";
/// The files and folders that a run would overwrite. A folder that has one of them but no `run.json` is not a run's.
const OUTPUTS: [&str; 10] =
    [CONFIG, METRICS, MODEL, "critic", "adapter", "critic_adapter", EVENTS, SAMPLES, report::FILE, PLUGINS];
/// The rest of a run's files. These may also be in a folder that holds no run yet.
const OTHER_FILES: [&str; 5] = [MANIFEST, CHECKPOINTS, LOCK, "tensorboard", "wandb"];
/// The file that marks a folder of verl's checkpoints.
const VERL_MARKER: &str = "latest_checkpointed_iteration.txt";

/// Returns the folder that the settings name: by `--out`, or as in verl by the project and the experiment.
pub fn named(settings: &Settings) -> Option<PathBuf> {
    let trainer = &settings.trainer;
    if trainer.out.is_some() || (trainer.project.is_none() && trainer.experiment.is_none()) {
        return trainer.out.clone();
    }
    let project = trainer.project.as_deref().unwrap_or(PROJECT);
    let experiment = trainer.experiment.as_deref().unwrap_or(EXPERIMENT);
    Some(Path::new("checkpoints").join(project).join(experiment))
}

/// Refuses a folder in which a run would write over files that no run wrote.
pub(crate) fn require_no_foreign_files(path: &Path) -> Result<()> {
    ensure!(!path.is_file(), "{} is a file; --out names a folder", path.display());
    if !path.join(MANIFEST).exists()
        && let Some(name) = OUTPUTS.into_iter().chain([VERL_MARKER]).find(|name| path.join(name).exists())
    {
        bail!(
            "{} already has a {name} but no {MANIFEST}, so it is not a run's folder; choose another --out",
            path.display()
        );
    }
    Ok(())
}

pub fn is_run(path: &Path) -> bool {
    path.join(MANIFEST).is_file()
}

/// If `file` is a run's own `config.yaml`, returns that run's folder.
pub fn run_of(file: &Path) -> Option<&Path> {
    let run = file.parent().filter(|_| file.ends_with(CONFIG))?;
    Some(if run == Path::new("") { Path::new(".") } else { run }).filter(|run| is_run(run))
}

/// Like `canonicalize`, but the path need not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or(path.into()).components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    resolved
}

/// Refuses to write at a path that is one of a run's own files, or lies in one of its own folders.
pub fn require_outside_run_files(path: &Path) -> Result<()> {
    let names = || OUTPUTS.into_iter().chain(OTHER_FILES);
    for within in resolved(path).ancestors().filter(|within| names().any(|name| within.ends_with(name))) {
        if let Some(run) = within.parent().filter(|run| is_run(run)) {
            bail!(
                "cannot write {}, since {} belongs to the run in {}; choose another place",
                path.display(),
                within.file_name().unwrap_or_default().display(),
                run.display()
            );
        }
    }
    Ok(())
}

/// Checks where `rlhf report` is to write. A run's own report may be made again, from that run alone.
pub fn require_room_for_report(runs: &[PathBuf], out: &Path) -> Result<()> {
    ensure!(!out.exists() || out.is_file(), "{} is not a file; --out names the page to write", out.display());
    match runs {
        [run] if resolved(&run.join(report::FILE)) == resolved(out) => Ok(()),
        _ => require_outside_run_files(out),
    }
}

/// A run's folder, locked against other processes until this is dropped.
pub(crate) struct RunFolder {
    pub path: PathBuf,
    _lock: File,
}

impl RunFolder {
    /// Creates the folder if it does not exist.
    pub fn lock(path: PathBuf) -> Result<Self> {
        require_outside_run_files(&path)?;
        require_no_foreign_files(&path)?;
        let lock = take_lock(&path).with_context(|| format!("cannot use the folder {}", path.display()))?;
        Ok(Self { path, _lock: lock })
    }

    /// Creates a folder under `runs/` that is named by the time, with a number if that name is taken.
    pub fn create_new() -> Result<Self> {
        let failure = "cannot make a folder under runs/; name one with --out";
        fs::create_dir_all("runs").context(failure)?;
        let stamp = chrono::Local::now().format("%Y-%m-%d_%H-%M-%S");
        let mut path = PathBuf::from(format!("runs/{stamp}"));
        let mut number = 1;
        while let Err(error) = fs::create_dir(&path) {
            if error.kind() != ErrorKind::AlreadyExists {
                return Err(error).context(failure);
            }
            number += 1;
            path = format!("runs/{stamp}-{number}").into();
        }
        Self::lock(path)
    }
}

fn take_lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::options().create(true).append(true).open(folder.join(LOCK))?;
    // Any other error means a file system without locks, which is no reason to refuse.
    let is_taken = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
    ensure!(!is_taken, "another run is using it; choose another --out");
    Ok(lock)
}
