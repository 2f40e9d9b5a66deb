//! A running Python process, and the exchange of requests and replies with it.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Child;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use super::Program;
use super::messages::{OutputTail, reply_result, reply_traceback, timeout_message};
use super::spawn::spawn;
use crate::inspect::descendants;
use crate::program;

/// Starts the line that gives an attachment's size.
const ATTACHMENT_MARKER: &str = "{attached} ";
/// When an import takes longer than this, the user is told what the run is waiting for.
const SLOW_IMPORT: Duration = Duration::from_secs(3);
pub const MAX_REPLY_BYTES: u64 = 16 << 20;

/// A Python process. Background threads serve its pipes, so that it can never block the caller.
pub struct Interpreter {
    child: Child,
    requests: Sender<Vec<u8>>,
    replies: Receiver<RawReply>,
    stderr_tail: Arc<Mutex<OutputTail>>,
    is_killed: bool,
}

struct RawReply {
    line: Vec<u8>,
    attachment: Vec<u8>,
}

impl Interpreter {
    pub fn start(python: Option<&str>, program: Program) -> Result<Self> {
        Self::start_without_variables(python, program, &[])
    }

    /// Starts a process that does not inherit the environment variables in `hidden_variables`.
    pub fn start_without_variables(
        python: Option<&str>,
        program: Program,
        hidden_variables: &[String],
    ) -> Result<Self> {
        let modules = json!([program!("rlhf_common"), program].concat());
        let line_length = modules.to_string().len() + 1;
        let mut child = spawn(python, line_length, hidden_variables)?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("Python was started without its pipes")
        };
        let (requests, request_receiver) = mpsc::channel::<Vec<u8>>();
        let (reply_sender, replies) = mpsc::channel();
        let stderr_tail = Arc::<Mutex<OutputTail>>::default();
        let interpreter = Self { child, requests, replies, stderr_tail: stderr_tail.clone(), is_killed: false };
        std::thread::spawn(move || request_receiver.iter().try_for_each(|bytes| stdin.write_all(&bytes)));
        std::thread::spawn(move || read_replies(BufReader::new(stdout), &reply_sender));
        std::thread::spawn(move || read_stderr(stderr, &stderr_tail));

        interpreter.send(&modules);
        Ok(interpreter)
    }

    /// Sends the first request, which imports the user's code, and returns the reply, or `None` on a timeout. Calls
    /// `on_slow` if the import takes more than a few seconds.
    pub fn send_setup(&mut self, setup: &Value, timeout: Duration, on_slow: impl FnOnce()) -> Result<Option<Value>> {
        self.send(setup);
        let reply = self.receive(timeout.min(SLOW_IMPORT))?;
        if reply.is_some() || timeout <= SLOW_IMPORT {
            return Ok(reply);
        }
        on_slow();
        self.receive(timeout - SLOW_IMPORT)
    }

    /// Imports a reward function or a task, and returns Python's description of it. An exception is an error, and so is
    /// exceeding `timeout`, which is `reward.function.import_timeout`.
    pub fn import_user_code(&mut self, setup: &Value, timeout: Duration, on_slow: impl FnOnce()) -> Result<Value> {
        let Some(reply) = self.send_setup(setup, timeout, on_slow)? else {
            bail!(timeout_message(timeout, "reward.function.import_timeout"));
        };
        match reply_result(&reply) {
            Ok(description) => Ok(description.clone()),
            Err(error) => bail!("{error}{}", reply_traceback(&reply)),
        }
    }

    pub fn send(&self, request: &Value) {
        self.send_with_attachment(request, Vec::new());
    }

    pub fn send_with_attachment(&self, request: &Value, attachment: Vec<u8>) {
        // Sending fails only if the process is dead, which the next receive reports.
        if !attachment.is_empty() {
            let _ = self.requests.send(format!("{ATTACHMENT_MARKER}{}\n", attachment.len()).into());
            let _ = self.requests.send(attachment);
        }
        let _ = self.requests.send(format!("{request}\n").into());
    }

    /// Waits for the next reply. Returns `None` on a timeout.
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<Value>> {
        Ok(self.receive_with_attachment(timeout)?.map(|(reply, _)| reply))
    }

    /// Waits for the next reply, and returns it with its attachment. Returns `None` on a timeout.
    pub fn receive_with_attachment(&mut self, timeout: Duration) -> Result<Option<(Value, Vec<u8>)>> {
        match self.replies.recv_timeout(timeout) {
            Ok(RawReply { line, attachment }) => {
                let reply = serde_json::from_slice(&line).context("its reply is damaged or too large")?;
                Ok(Some((reply, attachment)))
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                // Give the process time to exit, and its last output time to arrive.
                std::thread::sleep(Duration::from_millis(50));
                let status = self.kill();
                let output = self.stderr_tail.lock().map(|tail| tail.message_suffix()).unwrap_or_default();
                bail!("its process died ({status}){output}")
            }
        }
    }

    /// Kills the process and its descendants, and returns its exit status as text.
    pub fn kill(&mut self) -> String {
        // The signals are sent only once, because after `wait` the id may belong to another process.
        if !self.is_killed {
            self.is_killed = true;
            // Killing fails only for a process that has already exited.
            for pid in descendants(self.child.id()) {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        match self.child.wait() {
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        }
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Forwards replies until the process closes its output or nobody is receiving.
fn read_replies(mut stdout: impl BufRead, replies: &Sender<RawReply>) -> Result<()> {
    let mut attachment = Vec::new();
    loop {
        let mut line = Vec::new();
        if stdout.by_ref().take(MAX_REPLY_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        if let Some(size) = line.strip_prefix(ATTACHMENT_MARKER.as_bytes()) {
            let size = str::from_utf8(size)?.trim().parse()?;
            stdout.by_ref().take(size).read_to_end(&mut attachment)?;
        } else if line.starts_with(b"{") {
            // Any other line was printed by Python's own start-up, before rlhf's modules took over the stream.
            replies.send(RawReply { line, attachment: std::mem::take(&mut attachment) })?;
        }
    }
}

fn read_stderr(mut stderr: impl Read, tail: &Mutex<OutputTail>) {
    let mut buffer = [0; 1 << 14];
    while let Ok(count @ 1..) = stderr.read(&mut buffer)
        && let Ok(mut tail) = tail.lock()
    {
        tail.push(&buffer[..count]);
    }
}
