//! The Python processes that a run's reward functions share. `rlhf_reward.py` is the other end.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_data::{Episode, expand_home};
use rlhf_process::python::Interpreter;
use rlhf_settings::Reward;
use rlhf_track::console::{self, one_line};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::python;

/// What verl puts before a module's name, and may put before a file's.
const PACKAGE: &str = "pkg://";
const FILE: &str = "file://";
const MOST_WORKERS: usize = 1024;

/// What Python says of a function.
#[derive(Deserialize)]
pub struct Found {
    pub name: String,
    /// As it was named.
    pub path: String,
    /// Where Python found that.
    pub file: Option<PathBuf>,
    /// The user's own modules that were imported with it.
    pub modules: Vec<PathBuf>,
    /// Whether it is one of a module's `reward_funcs`.
    pub is_listed: bool,
    /// Whether it is in TRL's form, and not in verl's.
    pub is_batch: bool,
    pub is_async: bool,
    pub takes_prompt: bool,
    /// Its other parameters that have no default.
    pub columns: Vec<String>,
}

pub struct Pool {
    python: Option<String>,
    setup: Value,
    /// For messages.
    places: String,
    import_timeout: Duration,
    /// Each is `None` until it is needed, and after it has died.
    workers: Mutex<Vec<Option<Interpreter>>>,
    calls_that_printed: AtomicUsize,
}

/// A file or a module, and the function after any `#`.
pub fn split(place: &Path) -> (String, Option<String>) {
    let given = place.to_string_lossy();
    match given.rsplit_once('#') {
        Some((path, name)) if !name.contains(['.', '/']) && !place.exists() => (path.into(), Some(name.into())),
        _ => (given.into(), None),
    }
}

/// With a module's name as it is, or a file's absolute path.
pub fn locate(place: &Path) -> Result<PathBuf> {
    let (given, name) = split(place);
    if given.starts_with(PACKAGE) {
        return Ok(place.into());
    }
    let file = PathBuf::from(expand_home(given.strip_prefix(FILE).unwrap_or(&given)));
    ensure!(file.is_file(), "the reward function's file {given} does not exist; check reward.function.path");
    let mut located = std::path::absolute(file)?.into_os_string();
    name.iter().for_each(|name| located.push(format!("#{name}")));
    Ok(located.into())
}

impl Pool {
    /// Starts one worker, so that a file that cannot be loaded is refused before any training.
    pub fn start(reward @ Reward { function, .. }: &Reward, workers: usize) -> Result<(Self, Vec<Found>)> {
        let places: Vec<_> = function.path.iter().map(|place| split(place)).collect();
        let pool = Self {
            python: function.python.clone(),
            setup: json!({"places": places, "names": *function.name, "kwargs": function.kwargs}),
            places: function.path.iter().map(|place| place.to_string_lossy()).collect::<Vec<_>>().join(", "),
            import_timeout: Duration::from_secs_f64(reward.timeout.max(function.import_timeout)),
            workers: Mutex::new(std::iter::repeat_with(|| None).take(workers.min(MOST_WORKERS)).collect()),
            calls_that_printed: AtomicUsize::new(0),
        };
        let (first, found) = pool.start_worker(|| {
            console::note(format!(
                "Waiting up to {} s (reward.function.import_timeout) for the reward in {} to be imported",
                pool.import_timeout.as_secs_f64(),
                pool.places
            ));
        })?;
        pool.workers()[0] = Some(first);
        Ok((pool, serde_json::from_value(found)?))
    }

    fn start_worker(&self, when_slow: impl FnOnce()) -> Result<(Interpreter, Value)> {
        let mut worker = Interpreter::start(self.python.as_deref(), python::REWARD)
            .context("a reward function needs Python; install it, or set reward.function.python")?;
        let found = python::load(&mut worker, &self.setup, self.import_timeout, when_slow);
        Ok((worker, found.with_context(|| format!("cannot load the reward function in {}", self.places))?))
    }

    pub fn workers(&self) -> MutexGuard<'_, Vec<Option<Interpreter>>> {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lends `talk` a slot's worker. If that fails, the worker is ended, and the slot gets another when next asked.
    pub fn with<T>(
        &self,
        slot: &mut Option<Interpreter>,
        talk: impl FnOnce(&mut Interpreter) -> Result<T>,
    ) -> Result<T> {
        let mut worker = slot.take().map_or_else(|| self.start_worker(|| ()).map(|(new, _)| new), Ok)?;
        talk(&mut worker).inspect(|_| *slot = Some(worker))
    }

    /// Ever more rarely.
    pub fn show_printed(&self, reply: &Value, episode: &Episode) {
        let Some(printed) = reply["printed"].as_str().map(str::trim).filter(|text| !text.is_empty()) else { return };
        let count = self.calls_that_printed.fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() {
            let origin = &episode.example.row.origin;
            let printed = one_line(printed, 500);
            console::note(format!("{origin}: the reward function printed (call {count} to do so): {printed}"));
        }
    }
}
