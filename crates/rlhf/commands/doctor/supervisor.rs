//! Runs the checks in a worker process, and starts another past any that crashes or hangs.
//!
//! An illegal address ruins a process's CUDA context, and a kernel that hangs cannot be stopped from within. In one
//! process, either would hide every later verdict and timing.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};

use super::report::{Assignment, Line, Message};

/// The task that a worker has begun and not ended.
struct Running {
    operation: String,
    label: String,
}

/// Gives each line to `show` as it comes. `limit` is for one task.
pub fn supervise(mut assignment: Assignment, limit: Option<Duration>, mut show: impl FnMut(Line)) -> Result<()> {
    loop {
        let (mut worker, messages) = start_worker(&assignment)?;
        let mut running = None;
        let mut failure = None;
        let has_hung = loop {
            match messages.recv_timeout(limit.filter(|_| running.is_some()).unwrap_or(Duration::MAX)) {
                Ok(Message::Begin { number, operation, label }) => {
                    assignment.begun = number;
                    running = Some(Running { operation, label });
                }
                Ok(Message::End(lines)) => {
                    running = None;
                    lines.into_iter().for_each(&mut show);
                }
                Ok(Message::Failed(why)) => failure = Some(why),
                Err(error) => break error == RecvTimeoutError::Timeout,
            }
        };
        if has_hung {
            worker.kill()?;
        }
        let status = worker.wait()?;
        let Some(Running { operation, label }) = running else {
            if !status.success() {
                show(Line::verdict(
                    "setup",
                    false,
                    format!("fails ({status}), so this device's other checks were not run"),
                ));
            }
            return Ok(());
        };
        let how = match (failure, limit) {
            (Some(why), _) => format!("fails: {why}"),
            (None, Some(limit)) if has_hung => {
                format!("hangs: it has not finished after {} s (see --timeout)", limit.as_secs())
            }
            _ => format!("crashes ({status})"),
        };
        show(Line::verdict(&label, false, how));
        assignment.broken.push(operation);
    }
}

/// This very command, with the assignment added.
fn start_worker(assignment: &Assignment) -> Result<(Child, Receiver<Message>)> {
    let mut command = Command::new(rlhf_process::own_program()?);
    command.args(std::env::args_os().skip(1)).arg("--worker").arg(serde_json::to_string(assignment)?);
    let mut worker = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start a worker")?;
    let output = BufReader::new(worker.stdout.take().context("the worker has no output")?);
    let (sender, messages) = channel();
    std::thread::spawn(move || {
        for line in output.split(b'\n').map_while(Result::ok) {
            match serde_json::from_slice(&line) {
                Ok(message) => drop(sender.send(message)),
                // Libraries print there too, as NCCL does under NCCL_DEBUG.
                Err(_) => rlhf_track::console::note(String::from_utf8_lossy(&line)),
            }
        }
    });
    Ok((worker, messages))
}
