//! Python workers, each a fork of one process that has imported the task. `rlhf_task.py` is the other end.
//!
//! A worker plays one episode at a time. One whose episode fails is ended, so a fault costs that episode alone.

use std::fmt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rlhf_process::python::{Interpreter, MOST_BYTES, origin_of_error, result};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::process::{Output, ProcessGroup};
use super::watchdog::Watchdog;
use crate::python;

/// For a fork, however busy the machine.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Workers {
    idle: Mutex<Vec<Worker>>,
    parent: Mutex<Interpreter>,
    listener: UnixListener,
    address: PathBuf,
    _folder: tempfile::TempDir,
}

pub struct Worker {
    _group: ProcessGroup,
    talk: BufReader<UnixStream>,
    output: Output,
}

/// The user's code raised it, and so did not hang or die.
#[derive(Debug)]
pub struct Raised(pub String);

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Raised {}

impl Workers {
    /// Also gives what the task says of itself.
    pub fn start(
        python: Option<&str>,
        withheld: &[String],
        setup: &Value,
        limit: Duration,
        when_slow: impl FnOnce(),
    ) -> Result<(Self, Value)> {
        let mut parent = Interpreter::start_without(python, python::TASK, withheld)
            .context("it needs Python; install it, or set rollout.python")?;
        let description = python::load(&mut parent, setup, limit, when_slow)?;
        let folder = tempfile::Builder::new().prefix("rlhf").tempdir()?;
        let address = folder.path().join("workers");
        let listener =
            UnixListener::bind(&address).with_context(|| format!("cannot make {}; set TMPDIR", address.display()))?;
        Ok((Self { idle: Mutex::default(), parent: parent.into(), listener, address, _folder: folder }, description))
    }

    pub fn take(&self) -> Result<Worker> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let worker = idle.map_or_else(|| tokio::task::block_in_place(|| self.fork()), Ok);
        let worker = worker.context(
            "cannot start a worker; if the system is short of processes or files, lower rollout.max_episodes",
        )?;
        *worker.output.printed() = Default::default();
        Ok(worker)
    }

    pub fn put_back(&self, worker: Worker) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(worker);
    }

    fn fork(&self) -> Result<Worker> {
        let mut parent = self.parent.lock().unwrap_or_else(PoisonError::into_inner);
        let mut group = ProcessGroup::new()?;
        parent.send(&json!({"address": self.address, "group": group.id()}));
        let reply = parent.reply(PATIENCE)?.context("Python does not answer")?;
        group.adopt(result(&reply)?.as_u64().context("Python gave no process id")? as u32)?;
        // It has connected before it replies.
        let accept = || {
            let (stream, _) = self.listener.accept()?;
            stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream))
        };
        Ok(Worker { _group: group, talk: BufReader::new(accept()?), output: Output::read(accept()?) })
    }
}

impl Worker {
    /// Calls a method of the task. With a `seed`, Python's and NumPy's generators start from that.
    pub async fn ask(
        &mut self,
        method: &str,
        arguments: Value,
        seed: Option<u32>,
        mut watchdog: Watchdog<'_>,
    ) -> Result<Value> {
        let Self { talk, output, .. } = self;
        let mut line = Vec::new();
        let mut request = json!({"method": method, "arguments": arguments});
        seed.into_iter().for_each(|seed| request["seed"] = seed.into());
        let exchange = async {
            talk.write_all(format!("{request}\n").as_bytes()).await?;
            (&mut *talk).take(MOST_BYTES).read_until(b'\n', &mut line).await
        };
        let watch = async {
            loop {
                if let Err(error) = watchdog.tick().await.and_then(|()| output.check()) {
                    break error;
                }
            }
        };
        tokio::select! {
            _ = exchange => {}
            error = watch => return Err(error),
        }
        ensure!((line.len() as u64) < MOST_BYTES, "its result has over {} MiB", MOST_BYTES >> 20);
        if !line.ends_with(b"\n") {
            // Time for its last words to arrive.
            watchdog.tick().await?;
            bail!("its process died{}", output.printed().tail.last_words());
        }
        let reply: Value = serde_json::from_slice(&line).context("its result is not finite, or cannot be read")?;
        let Err(error) = result(&reply) else { return Ok(reply["result"].clone()) };
        watchdog.tick().await?;
        bail!(Raised(format!("{error}{}{}", output.printed().tail.last_words(), origin_of_error(&reply))))
    }
}
