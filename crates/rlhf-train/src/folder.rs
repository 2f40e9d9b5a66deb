//! A run's folder. `model/` appears last and all at once, so it marks a finished run.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rlhf_track::{MetricsFile, console};
use serde_json::{Value, json};

use crate::settings::{Config, Section, Settings};

const CONFIG: &str = "config.yaml";
pub const METRICS: &str = "metrics.jsonl";
pub const MODEL: &str = "model";

/// The folder that the settings name, if they name one.
pub fn named(settings: &Settings) -> Option<PathBuf> {
    let (trainer, verl_default) =
        (&settings.trainer, |name: &Option<String>, default: &str| name.clone().unwrap_or(default.into()));
    let as_in_verl = (trainer.project.is_some() || trainer.experiment.is_some()).then(|| {
        Path::new("checkpoints")
            .join(verl_default(&trainer.project, "verl_examples"))
            .join(verl_default(&trainer.experiment, "gsm8k"))
    });
    trainer.out.clone().or(as_in_verl)
}

/// The settings of the run that a folder holds, if it holds one.
pub fn earlier_run(path: &Path) -> Result<Option<Settings>> {
    ensure!(!path.is_file(), "{} is a file; --out names a folder", path.display());
    // A config alone may be the user's own, and is then not ours to replace.
    let present = [CONFIG, METRICS, MODEL, "critic", "adapter"].into_iter().find(|name| path.join(name).exists());
    match present {
        None => Ok(None),
        Some(CONFIG) if path.join(METRICS).exists() => Config::stored(&path.join(CONFIG)).map(Some),
        Some(name) => bail!("{} already has a {name} but is not a run's folder; choose another --out", path.display()),
    }
}

pub fn require_same_run(path: &Path, config: &Config, earlier: &Settings) -> Result<()> {
    let earlier = earlier.entries();
    for (key, value) in config.in_force() {
        if let Some(before) = earlier.iter().find(|entry| entry.key == key && entry.value != value) {
            bail!(
                "{} holds another run, with {key}={} where this one has {value}; choose another --out",
                path.display(),
                before.value
            );
        }
    }
    Ok(())
}

pub fn is_finished(path: &Path) -> bool {
    path.join(MODEL).exists()
}

/// A folder that this process alone is writing.
pub struct RunFolder {
    pub path: PathBuf,
    pub metrics: MetricsFile,
    _lock: File,
}

impl RunFolder {
    /// With no `path`, makes a new folder under `runs/`.
    pub fn create(path: Option<PathBuf>, config: &Config, plugins: Vec<Value>) -> Result<Self> {
        let path = path.map_or_else(new_folder, Ok)?;
        let create = || {
            fs::create_dir_all(&path)?;
            let lock = File::create(path.join(".lock"))?;
            // A file system without locks is no reason to refuse.
            ensure!(
                !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)),
                "another run is using it; choose another --out"
            );
            ensure!(!is_finished(&path), "another run has just finished in it; choose another --out");
            let earlier = path.join(METRICS);
            if fs::metadata(&earlier).is_ok_and(|file| file.len() > 0) {
                let kept = (1..)
                    .map(|number| format!("metrics.unfinished-{number}.jsonl"))
                    .find(|name| !path.join(name).exists());
                let kept = kept.unwrap_or_default();
                fs::rename(&earlier, path.join(&kept))?;
                console::warn(format!(
                    "an earlier try at this run did not finish, so it starts again at step 1; its metrics are in {kept}"
                ));
            }
            let metrics = MetricsFile::create(&earlier)?;
            fs::write(path.join(CONFIG), config.to_yaml()?)?;
            fs::write(path.join("plugins.json"), format!("{:#}\n", json!({ "version": 1, "plugins": plugins })))?;
            Ok(Self { path: path.clone(), metrics, _lock: lock })
        };
        create().with_context(|| format!("cannot use the folder {}", path.display()))
    }

    /// Makes the folder `name` by having `write` fill another, which then takes its place.
    pub fn export(&self, name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let (aside, target) = (self.path.join(format!(".{name}.partial")), self.path.join(name));
        let export = || {
            // Either may be left from a try that was stopped while exporting.
            [&aside, &target].into_iter().filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)?;
            fs::create_dir(&aside)?;
            write(&aside)?;
            for entry in fs::read_dir(&aside)? {
                File::options().write(true).open(entry?.path())?.sync_all()?;
            }
            anyhow::Ok(fs::rename(&aside, &target)?)
        };
        export().with_context(|| format!("cannot write {}", target.display()))
    }
}

fn new_folder() -> Result<PathBuf> {
    let (stamp, failure) =
        (chrono::Local::now().format("%Y-%m-%d_%H-%M-%S"), "cannot make a folder under runs/; name one with --out");
    fs::create_dir_all("runs").context(failure)?;
    let mut path = PathBuf::from(format!("runs/{stamp}"));
    let mut number = 1;
    loop {
        number += 1;
        match fs::create_dir(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                path = format!("runs/{stamp}-{number}").into()
            }
            outcome => return outcome.map(|()| path).context(failure),
        }
    }
}
