//! The pool of Python processes that a run's reward functions share. Each process runs `rlhf_reward.py`.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use rlhf_data::Episode;
use rlhf_process::program;
use rlhf_process::python::{Interpreter, Program};
use rlhf_settings::Reward;
use rlhf_track::console::{self, one_line};
use serde::Deserialize;
use serde_json::{Value, json};

use super::spec::split_function_spec;

const PROGRAM: Program = program!("rlhf_reward_forms", "rlhf_reward");
const MAX_WORKERS: usize = 1024;

/// Python's description of a reward function.
#[derive(Deserialize)]
pub struct FunctionInfo {
    pub name: String,
    /// The file or module, as the settings name it.
    pub path: String,
    /// The file from which Python imported it.
    pub file: Option<PathBuf>,
    /// The user's own modules that were imported with it.
    pub modules: Vec<PathBuf>,
    /// Whether it comes from a module's `reward_funcs` list.
    pub is_listed: bool,
    /// Whether it scores a whole batch, as in TRL, or one response, as in verl.
    pub is_batch: bool,
    pub is_async: bool,
    pub takes_prompt: bool,
    /// Its other required parameters, which are filled from the row's columns.
    pub columns: Vec<String>,
}

impl fmt::Display for FunctionInfo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` in {}", self.name, self.path)
    }
}

pub struct RewardWorkerPool {
    python: Option<String>,
    /// The first request to each worker, which says what to import.
    setup: Value,
    /// The entries of `reward.function.path`, for messages.
    paths: String,
    import_timeout: Duration,
    /// A slot is empty until its worker is first needed, and again after the worker has failed.
    slots: Mutex<Vec<Option<Interpreter>>>,
    calls_that_printed: AtomicUsize,
}

impl RewardWorkerPool {
    /// Starts the first worker immediately, so that a file that cannot be imported is reported before training begins.
    pub fn start(settings: &Reward, workers: usize) -> Result<(Self, Vec<FunctionInfo>)> {
        let function = &settings.function;
        let specs: Vec<_> = function.path.iter().map(|spec| split_function_spec(spec)).collect();
        let paths: Vec<_> = function.path.iter().map(|spec| spec.to_string_lossy()).collect();
        let pool = Self {
            python: function.python.clone(),
            setup: json!({"specs": specs, "names": *function.name, "kwargs": function.kwargs}),
            paths: paths.join(", "),
            import_timeout: Duration::from_secs_f64(settings.timeout.max(function.import_timeout)),
            slots: Mutex::new(std::iter::repeat_with(|| None).take(workers.min(MAX_WORKERS)).collect()),
            calls_that_printed: AtomicUsize::new(0),
        };
        let (worker, functions) = pool.start_worker(|| {
            console::note(format!(
                "Waiting up to {} s (reward.function.import_timeout) for the reward in {} to be imported",
                pool.import_timeout.as_secs_f64(),
                pool.paths
            ));
        })?;
        pool.slots()[0] = Some(worker);
        Ok((pool, serde_json::from_value(functions)?))
    }

    /// Returns a new worker, and its description of the functions that it imported.
    fn start_worker(&self, on_slow: impl FnOnce()) -> Result<(Interpreter, Value)> {
        let mut worker = Interpreter::start(self.python.as_deref(), PROGRAM)
            .context("a reward function needs Python; install it, or set reward.function.python")?;
        let functions = worker
            .import_user_code(&self.setup, self.import_timeout, on_slow)
            .with_context(|| format!("cannot load the reward function in {}", self.paths))?;
        Ok((worker, functions))
    }

    pub fn slots(&self) -> MutexGuard<'_, Vec<Option<Interpreter>>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `exchange` with the slot's worker, and starts one first if the slot is empty. If `exchange` fails, the
    /// worker is killed and the slot is left empty.
    pub fn with_worker<T>(
        &self,
        slot: &mut Option<Interpreter>,
        exchange: impl FnOnce(&mut Interpreter) -> Result<T>,
    ) -> Result<T> {
        let mut worker = match slot.take() {
            Some(worker) => worker,
            None => self.start_worker(|| ())?.0,
        };
        let result = exchange(&mut worker)?;
        *slot = Some(worker);
        Ok(result)
    }

    /// Shows what a call printed. To keep the terminal readable, only the 1st, 2nd, 4th, 8th… such call is shown.
    pub fn show_printed(&self, reply: &Value, episode: &Episode) {
        let printed = reply["printed"].as_str().unwrap_or_default().trim();
        if printed.is_empty() {
            return;
        }
        let count = self.calls_that_printed.fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() {
            let origin = &episode.example.row.origin;
            let printed = one_line(printed, 500);
            console::note(format!(
                "{origin}: the reward function printed (calls with output so far: {count}): {printed}"
            ));
        }
    }
}
