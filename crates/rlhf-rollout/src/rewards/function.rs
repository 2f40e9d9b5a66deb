//! A verl user's reward function, run in a pool of Python processes. `rlhf_reward.py` is the other end.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rlhf_data::Episode;
use rlhf_settings::Settings;
use rlhf_track::console::{self, one_line};
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::sheet::{Scored, Sheet};
use crate::python::{self, Interpreter, result, timed_out};

/// What verl puts before a module's name, and may put before a file's.
const PACKAGE: &str = "pkg://";
const FILE: &str = "file://";

pub struct Function {
    recipe: Recipe,
    arguments: Arguments,
    /// Where Python found it.
    file: Option<PathBuf>,
    /// `None` until one is needed, and after it has died.
    workers: Vec<Option<Interpreter>>,
    calls_that_printed: AtomicUsize,
}

/// How to start a worker.
struct Recipe {
    python: Option<String>,
    path: PathBuf,
    name: String,
    kwargs: Value,
    timeout: Duration,
    import_timeout: Duration,
}

impl Function {
    /// A module's name as it is, or a file's absolute path.
    pub fn locate(path: &Path) -> Result<PathBuf> {
        let given = path.to_string_lossy();
        if given.starts_with(PACKAGE) {
            return Ok(path.into());
        }
        let file = PathBuf::from(rlhf_data::expand_home(given.strip_prefix(FILE).unwrap_or(&given)));
        ensure!(file.is_file(), "the reward function's file {given} does not exist; check reward.function.path");
        Ok(std::path::absolute(file)?)
    }

    /// Starts one worker, so that a file that cannot be loaded is refused before any training.
    pub fn start(path: PathBuf, settings: &Settings, workers: usize) -> Result<Self> {
        let (arguments, reward, function) = (Arguments::new(settings), &settings.reward, &settings.reward.function);
        let (python, name, kwargs) = (function.python.clone(), function.name.clone(), function.kwargs.clone().into());
        let [timeout, import_timeout] =
            [reward.timeout, reward.timeout.max(function.import_timeout)].map(Duration::from_secs_f64);
        let recipe = Recipe { python, path, name, kwargs, timeout, import_timeout };
        let (first, file) = recipe.start(|| {
            console::note(format!(
                "Waiting up to {} s (reward.function.import_timeout) for the reward function {recipe} to be imported",
                import_timeout.as_secs_f64()
            ));
        })?;
        let workers =
            [Some(first)].into_iter().chain(std::iter::repeat_with(|| None)).take(workers.min(1024)).collect();
        Ok(Self { recipe, arguments, file, workers, calls_that_printed: AtomicUsize::new(0) })
    }

    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The weights that responded had taken `steps` steps.
    pub fn score(&mut self, batch: &[&Episode], steps: usize, sheet: &Sheet) -> Result<()> {
        let Self { recipe, arguments, workers, calls_that_printed, .. } = self;
        sheet.share_out(workers, batch.len(), |slot, at| {
            let mut call = || {
                // One that fails to answer is dropped here, which ends it.
                let mut worker = slot.take().map_or_else(|| recipe.start(|| ()).map(|(new, _)| new), Ok)?;
                worker.send(&arguments.for_function(batch[at], steps));
                let reply =
                    worker.reply(recipe.timeout)?.with_context(|| timed_out(recipe.timeout, "reward.timeout"))?;
                *slot = Some(worker);
                if let Some(printed) = reply["printed"].as_str().map(str::trim).filter(|printed| !printed.is_empty()) {
                    let count = calls_that_printed.fetch_add(1, Ordering::Relaxed) + 1;
                    if count.is_power_of_two() {
                        let origin = &batch[at].example.row.origin;
                        console::note(format!(
                            "{origin}: the reward function printed (call {count} to do so): {}",
                            one_line(printed, 500)
                        ));
                    }
                }
                Scored::from_json(result(&reply)?)
            };
            sheet.record(at, call().with_context(|| format!("the reward function {recipe} failed")));
        })
    }
}

impl Recipe {
    /// Also gives the function's file, if its module has one.
    fn start(&self, when_slow: impl FnOnce()) -> Result<(Interpreter, Option<PathBuf>)> {
        let mut worker = Interpreter::start(self.python.as_deref(), python::REWARD)
            .context("a reward function needs Python; install it, or set reward.function.python")?;
        let setup = json!({"path": self.path.to_string_lossy(), "name": self.name, "kwargs": self.kwargs});
        let file = worker.load(&setup, self.import_timeout, when_slow);
        let file = file.with_context(|| format!("cannot load the reward function {self}"))?;
        Ok((worker, file.as_str().map(PathBuf::from).filter(|file| file.is_file())))
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` in {}", self.name, self.path.display())
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, in up to {} Python processes", self.recipe, self.workers.len())
    }
}
