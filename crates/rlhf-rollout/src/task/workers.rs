//! The Python workers that run a task. Each is forked from one process that has imported the user's code. The Python
//! side is `rlhf_task.py`.
//!
//! A worker runs one episode at a time. It is killed if that episode fails, so a fault affects no other episode.

use std::fmt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use rlhf_process::python::{Interpreter, MAX_REPLY_BYTES, reply_result, reply_traceback};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::process::{OutputReader, UnixProcessGroup};
use super::watchdog::EpisodeWatchdog;

/// This is long enough for a fork even on a heavily loaded node.
const FORK_TIMEOUT: Duration = Duration::from_secs(120);

pub struct TaskWorkerPool {
    idle: Mutex<Vec<TaskWorker>>,
    /// The process that the workers are forked from.
    parent: Arc<Mutex<Interpreter>>,
    /// Each new worker connects to this socket.
    listener: UnixListener,
    socket_path: PathBuf,
    _socket_folder: tempfile::TempDir,
}

pub struct TaskWorker {
    _group: UnixProcessGroup,
    /// The connection for requests and replies.
    connection: BufReader<UnixStream>,
    output: OutputReader,
}

/// An error that the user's code reported itself, as opposed to a hang or a crash.
#[derive(Debug)]
pub struct UserCodeError(pub String);

impl fmt::Display for UserCodeError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UserCodeError {}

impl TaskWorkerPool {
    /// `parent` has imported the task.
    pub fn new(parent: Arc<Mutex<Interpreter>>) -> Result<Self> {
        let socket_folder = tempfile::Builder::new().prefix("rlhf").tempdir()?;
        let socket_path = socket_folder.path().join("workers");
        let listener = UnixListener::bind(&socket_path).with_context(|| {
            format!("cannot create the socket {}; set TMPDIR to another folder", socket_path.display())
        })?;
        Ok(Self { idle: Mutex::default(), parent, listener, socket_path, _socket_folder: socket_folder })
    }

    /// Takes an idle worker, or forks a new one.
    pub fn acquire(&self) -> Result<TaskWorker> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let worker = match idle {
            Some(worker) => worker,
            None => tokio::task::block_in_place(|| self.fork()).context(
                "cannot start a worker; if the system is short of processes or files, lower rollout.max_episodes",
            )?,
        };
        *worker.output.captured() = Default::default();
        Ok(worker)
    }

    pub fn release(&self, worker: TaskWorker) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(worker);
    }

    fn fork(&self) -> Result<TaskWorker> {
        let mut parent = self.parent.lock().unwrap_or_else(PoisonError::into_inner);
        let mut group = UnixProcessGroup::new()?;
        parent.send(&json!({"address": self.socket_path, "group": group.id()}));
        let reply = parent.receive(FORK_TIMEOUT)?.context("Python does not answer")?;
        let pid = reply_result(&reply)?.as_u64().context("Python gave no process id")?;
        group.set_member(pid as u32)?;
        // Python makes both connections before it replies, so accepting them does not block.
        let connection = BufReader::new(self.accept()?);
        let output = OutputReader::spawn(self.accept()?);
        Ok(TaskWorker { _group: group, connection, output })
    }

    fn accept(&self) -> Result<UnixStream> {
        let (stream, _) = self.listener.accept()?;
        stream.set_nonblocking(true)?;
        Ok(UnixStream::from_std(stream)?)
    }
}

impl TaskWorker {
    /// Calls a method of the Python task object, and returns its result. With a `seed`, Python's and NumPy's random
    /// generators are seeded first.
    pub async fn call(
        &mut self,
        method: &str,
        arguments: Value,
        seed: Option<u32>,
        mut watchdog: EpisodeWatchdog<'_>,
    ) -> Result<Value> {
        let Self { connection, output, .. } = self;
        let mut request = json!({"method": method, "arguments": arguments});
        if let Some(seed) = seed {
            request["seed"] = seed.into();
        }
        let mut line = Vec::new();
        let exchange = async {
            connection.write_all(format!("{request}\n").as_bytes()).await?;
            (&mut *connection).take(MAX_REPLY_BYTES).read_until(b'\n', &mut line).await
        };
        tokio::select! {
            // An I/O error leaves the line incomplete, which is handled below.
            _ = exchange => {}
            error = wait_for_fault(&mut watchdog, output) => return Err(error),
        }
        ensure!((line.len() as u64) < MAX_REPLY_BYTES, "its result has over {} MiB", MAX_REPLY_BYTES >> 20);
        // Before a failure is reported, one tick gives the worker's last output time to arrive.
        if !line.ends_with(b"\n") {
            watchdog.tick().await?;
            bail!("its process died{}", output.captured().tail.message_suffix());
        }
        let reply: Value = serde_json::from_slice(&line).context("its result is not finite, or cannot be read")?;
        match reply_result(&reply) {
            Ok(result) => Ok(result.clone()),
            Err(error) => {
                watchdog.tick().await?;
                let printed = output.captured().tail.message_suffix();
                bail!(UserCodeError(format!("{error}{printed}{}", reply_traceback(&reply))))
            }
        }
    }
}

/// Returns only when the worker hangs or prints too much.
async fn wait_for_fault(watchdog: &mut EpisodeWatchdog<'_>, output: &OutputReader) -> Error {
    loop {
        if let Err(error) = watchdog.tick().await {
            return error;
        }
        if let Err(error) = output.check_size() {
            return error;
        }
    }
}
