//! A verl user's reward function, run in a pool of Python processes. `worker.py` is the other end.

use std::fmt;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_data::Episode;
use rlhf_dist::descendants;
use rlhf_settings::Settings;
use rlhf_track::console::{self, one_line};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::sheet::{Scored, Sheet};

/// What verl puts before a module's name, and may put before a file's.
const PACKAGE: &str = "pkg://";
const FILE: &str = "file://";
/// An import that takes longer than this is said to be what the run waits for.
const PATIENCE: Duration = Duration::from_secs(3);
/// Of a process's output, kept to explain its death.
const TAIL_BYTES: usize = 1000;
/// Of a reply.
const MOST_BYTES: u64 = 16 << 20;

pub struct Function {
    recipe: Recipe,
    arguments: Arguments,
    /// Where Python found it.
    file: Option<PathBuf>,
    /// `None` until one is needed, and after it has died.
    workers: Vec<Option<Worker>>,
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
        let (first, file) = Worker::start(&recipe, || {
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
                let mut worker = slot.take().map_or_else(|| Worker::start(recipe, || ()).map(|(new, _)| new), Ok)?;
                worker.send(&arguments.for_function(batch[at], steps));
                let reply = worker.reply(recipe.timeout)?.with_context(|| timed_out(recipe.timeout, "timeout"))?;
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

fn result(reply: &Value) -> Result<&Value> {
    reply["error"].as_str().map_or(Ok(&reply["result"]), |error| Err(anyhow!(one_line(error, 1000))))
}

fn timed_out(limit: Duration, setting: &str) -> String {
    format!("it timed out after {} s (reward.{setting}), and was ended with its children", limit.as_secs_f64())
}

/// A Python process. Its pipes are served by threads, so that nothing it does can block ours.
struct Worker {
    child: Child,
    requests: Sender<String>,
    replies: Receiver<Vec<u8>>,
    tail: Arc<Mutex<Vec<u8>>>,
    is_ended: bool,
}

impl Worker {
    /// Also gives the function's file, if its module has one.
    fn start(recipe: &Recipe, when_slow: impl FnOnce()) -> Result<(Self, Option<PathBuf>)> {
        let mut child = spawn(recipe.python.as_deref())?;
        let (Some(mut input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("Python was started without its pipes")
        };
        let ((requests, to_send), (reply, replies)) = (mpsc::channel::<String>(), mpsc::channel());
        let mut worker = Self { child, requests, replies, tail: Arc::default(), is_ended: false };
        std::thread::spawn(move || to_send.iter().try_for_each(|line| writeln!(input, "{line}")));
        std::thread::spawn(move || {
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while output.by_ref().take(MOST_BYTES).read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
                // Whatever Python's own start-up prints comes before the worker has taken the stream.
                if line.starts_with(b"{") && reply.send(line.clone()).is_err() {
                    return;
                }
                line.clear();
            }
        });
        let tail = worker.tail.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 1 << 14];
            while let (Ok(count @ 1..), Ok(mut tail)) = (errors.read(&mut buffer), tail.lock()) {
                tail.extend(&buffer[..count]);
                let excess = tail.len().saturating_sub(TAIL_BYTES);
                tail.drain(..excess);
            }
        });

        worker.send(&json!({"path": recipe.path.to_string_lossy(), "name": recipe.name, "kwargs": recipe.kwargs}));
        let limit = recipe.import_timeout;
        let load = || {
            let mut reply = worker.reply(limit.min(PATIENCE))?;
            if reply.is_none() && limit > PATIENCE {
                when_slow();
                reply = worker.reply(limit - PATIENCE)?;
            }
            let reply = reply.with_context(|| timed_out(limit, "function.import_timeout"))?;
            anyhow::Ok(result(&reply)?.as_str().map(PathBuf::from).filter(|file| file.is_file()))
        };
        let file = load().with_context(|| format!("cannot load the reward function {recipe}"))?;
        Ok((worker, file))
    }

    fn send(&self, request: &Value) {
        // If it is dead, the reply's channel says so.
        let _ = self.requests.send(request.to_string());
    }

    /// `None` if there is none in time.
    fn reply(&mut self, timeout: Duration) -> Result<Option<Value>> {
        match self.replies.recv_timeout(timeout) {
            Ok(line) => serde_json::from_slice(&line).map(Some).context("its reply is damaged or too large"),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                // Time for it to finish dying, and for its last words to arrive.
                std::thread::sleep(Duration::from_millis(50));
                let status = self.end();
                let tail = self.tail.lock().map(|tail| String::from_utf8_lossy(&tail).into_owned()).unwrap_or_default();
                let words = Some(tail.trim())
                    .filter(|tail| !tail.is_empty())
                    .map(|tail| format!("; it last printed: {}", one_line(tail, TAIL_BYTES)));
                bail!("its process died ({status}){}", words.unwrap_or_default())
            }
        }
    }

    /// Ends it and all that it started, and says how it exited.
    fn end(&mut self) -> String {
        // Only once: after the wait, its id may be another process's.
        if !std::mem::replace(&mut self.is_ended, true) {
            let leader = Pid::from_child(&self.child);
            // These fail only for a process that is gone already.
            for pid in descendants(self.child.id()) {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = kill_process_group(leader, Signal::KILL);
        }
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end();
    }
}

fn spawn(python: Option<&str>) -> Result<Child> {
    let candidates = python.map_or(vec!["python3", "python"], |python| vec![python]);
    for program in &candidates {
        let mut command = Command::new(program);
        command
            .args(["-B", "-c", include_str!("worker.py")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // A group of its own can be ended whole, and does not get the terminal's Ctrl-C.
        match command.process_group(0).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome.with_context(|| format!("cannot start {program}")),
        }
    }
    bail!(
        "a reward function needs Python, and {} was not found; install it, or set reward.function.python",
        candidates.join(" or ")
    )
}
