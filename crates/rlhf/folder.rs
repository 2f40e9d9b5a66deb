//! A run's folder, and how anything is written into it: aside, synced, and then renamed.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rlhf_dist::Group;
use rlhf_settings::{EXPERIMENT, PROJECT, Settings};
use rlhf_track::{EVENTS, METRICS, SAMPLES, report};

pub const CHECKPOINTS: &str = "checkpoints";
pub const CONFIG: &str = "config.yaml";
pub const MANIFEST: &str = "run.json";
pub const MODEL: &str = "model";
pub const PLUGINS: &str = "plugins.json";
/// What else a run writes, and would write over.
const OTHERS: [&str; 7] = ["critic", "adapter", "critic_adapter", EVENTS, SAMPLES, report::FILE, PLUGINS];
/// And what may also be in a folder that is no run's.
const BESIDES: [&str; 5] = [MANIFEST, CHECKPOINTS, LOCK, "tensorboard", "wandb"];
const LOCK: &str = ".lock";

/// The folder that the settings name, if they name one.
pub fn named(Settings { trainer, .. }: &Settings) -> Option<PathBuf> {
    let project = trainer.project.as_deref();
    let experiment = trainer.experiment.as_deref();
    let as_in_verl = Path::new("checkpoints").join(project.unwrap_or(PROJECT)).join(experiment.unwrap_or(EXPERIMENT));
    trainer.out.clone().or(project.or(experiment).map(|_| as_in_verl))
}

/// Refuses a folder whose files are not a run's, and so not ours to replace.
pub fn require_ours(path: &Path) -> Result<()> {
    ensure!(!path.is_file(), "{} is a file; --out names a folder", path.display());
    let mut names = [CONFIG, METRICS, MODEL, "latest_checkpointed_iteration.txt"].into_iter().chain(OTHERS);
    match names.find(|name| path.join(name).exists()) {
        Some(name) if !path.join(MANIFEST).exists() => {
            bail!(
                "{} already has a {name} but no {MANIFEST}, so it is not a run's folder; choose another --out",
                path.display()
            )
        }
        _ => Ok(()),
    }
}

pub fn is_run(path: &Path) -> bool {
    path.join(MANIFEST).is_file()
}

/// The run whose own `config.yaml` a file is, if it is one.
pub fn run_of(file: &Path) -> Option<&Path> {
    let run = file.parent().filter(|_| file.ends_with(CONFIG))?;
    Some(if run == Path::new("") { Path::new(".") } else { run }).filter(|run| is_run(run))
}

/// Where a path leads, which need not exist yet.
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
pub fn require_no_runs_own(path: &Path) -> Result<()> {
    let names = || [CONFIG, METRICS, MODEL].into_iter().chain(OTHERS).chain(BESIDES);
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
        _ => require_no_runs_own(out),
    }
}

/// A folder that this process alone is writing.
pub struct RunFolder {
    pub path: PathBuf,
    _lock: File,
}

impl RunFolder {
    pub fn claim(path: PathBuf) -> Result<Self> {
        require_no_runs_own(&path).and_then(|()| require_ours(&path))?;
        let lock = || {
            fs::create_dir_all(&path)?;
            let lock = File::options().create(true).append(true).open(path.join(LOCK))?;
            // A file system without locks is no reason to refuse.
            let is_taken = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
            ensure!(!is_taken, "another run is using it; choose another --out");
            Ok(lock)
        };
        Ok(Self { _lock: lock().with_context(|| format!("cannot use the folder {}", path.display()))?, path })
    }

    /// A new one under `runs/`.
    pub fn fresh() -> Result<Self> {
        let failure = "cannot make a folder under runs/; name one with --out";
        fs::create_dir_all("runs").context(failure)?;
        let stamp = chrono::Local::now().format("%Y-%m-%d_%H-%M-%S");
        let mut path = PathBuf::from(format!("runs/{stamp}"));
        let mut number = 1;
        loop {
            number += 1;
            match fs::create_dir(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    path = format!("runs/{stamp}-{number}").into()
                }
                outcome => return outcome.context(failure).and_then(|()| Self::claim(path)),
            }
        }
    }
}

pub fn write_file(path: &Path, text: &str) -> Result<()> {
    write_aside(path, Group::default(), |aside| {
        let mut file = File::create(aside)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        put_in_place(aside, path)
    })
}

/// Makes a folder as another, which then takes its place. Every rank calls `fill`, and then the first calls `complete`.
pub fn write_folder(
    path: &Path,
    world: Group,
    fill: impl FnOnce(&Path) -> Result<()>,
    complete: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    write_aside(path, world, |aside| {
        world.lead(|| erase(aside).and_then(|()| Ok(fs::create_dir_all(aside)?)))?;
        fill(aside)?;
        world.barrier()?;
        world.lead(|| {
            complete(aside)
                .and_then(|()| sync_tree(aside))
                .and_then(|()| remove(path))
                .and_then(|()| put_in_place(aside, path))
        })
    })
}

fn write_aside(path: &Path, world: Group, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let aside = hidden(path, "partial");
    // On a full disk, what was written is in the way.
    let outcome = write(&aside).inspect_err(|_| drop(world.is_leader().then(|| erase(&aside))));
    outcome.with_context(|| {
        format!("cannot write {}; check that the disk has room, and run the command again", path.display())
    })
}

fn put_in_place(aside: &Path, path: &Path) -> Result<()> {
    fs::rename(aside, path)?;
    // Not every file system can sync a folder.
    let _ = path.parent().map(|parent| File::open(parent)?.sync_all());
    Ok(())
}

/// Renames a folder first, so that half of it is never taken for the whole.
pub fn remove(path: &Path) -> Result<()> {
    let aside = hidden(path, "removed");
    erase(&aside)?;
    if path.exists() {
        fs::rename(path, &aside)?;
    }
    erase(&aside)
}

/// Clears a folder of what a killed process was writing or removing.
pub fn sweep(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let (name, path) = entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))?;
        if name.starts_with('.') && (name.ends_with(".rlhf-partial") || name.ends_with(".rlhf-removed")) {
            erase(&path)?;
        }
    }
    Ok(())
}

fn hidden(path: &Path, state: &str) -> PathBuf {
    path.with_file_name(format!(".{}.rlhf-{state}", path.file_name().unwrap_or_default().display()))
}

fn erase(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).context(format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

/// The files in and below a folder, in order.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        found.extend(if path.is_dir() { files(&path)? } else { vec![path] });
    }
    found.sort();
    Ok(found)
}

fn sync_tree(folder: &Path) -> Result<()> {
    for path in files(folder)? {
        File::open(&path)?.sync_all()?;
        let _ = path.parent().map(|parent| File::open(parent)?.sync_all());
    }
    Ok(())
}
