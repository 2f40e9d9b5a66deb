//! Runs the checks in a worker process. If a check crashes or hangs, a new worker continues with the next one.
//!
//! An illegal memory access ruins a process's CUDA context, and a hung kernel cannot be stopped from inside its
//! process. Without a worker, either would hide all later results.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};

use super::protocol::{OutputLine, WorkerAssignment, WorkerMessage};

/// The task that the worker has started but not finished.
struct RunningTask {
    operation: String,
    label: String,
}

/// Runs an assignment, and passes each line to `show` as it arrives. `limit` is the timeout of each task.
pub fn supervise(
    mut assignment: WorkerAssignment,
    limit: Option<Duration>,
    mut show: impl FnMut(OutputLine),
) -> Result<()> {
    loop {
        let (mut worker, messages) = start_worker(&assignment)?;
        let mut running = None;
        let mut failure = None;
        let has_hung = loop {
            let timeout = if running.is_some() { limit } else { None };
            match messages.recv_timeout(timeout.unwrap_or(Duration::MAX)) {
                Ok(WorkerMessage::Begin { number, operation, label }) => {
                    assignment.tasks_started = number;
                    running = Some(RunningTask { operation, label });
                }
                Ok(WorkerMessage::End(lines)) => {
                    running = None;
                    lines.into_iter().for_each(&mut show);
                }
                Ok(WorkerMessage::Failed(why)) => failure = Some(why),
                Err(error) => break error == RecvTimeoutError::Timeout,
            }
        };
        if has_hung {
            worker.kill()?;
        }
        let status = worker.wait()?;
        let Some(RunningTask { operation, label }) = running else {
            if !status.success() {
                show(OutputLine::verdict(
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
        show(OutputLine::verdict(&label, false, how));
        assignment.broken.push(operation);
    }
}

/// Runs the current command line again with `--worker`, and returns the process and a channel of its messages.
fn start_worker(assignment: &WorkerAssignment) -> Result<(Child, Receiver<WorkerMessage>)> {
    let mut command = Command::new(rlhf_process::current_executable()?);
    command.args(std::env::args_os().skip(1)).arg("--worker").arg(serde_json::to_string(assignment)?);
    let mut worker = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start a worker")?;
    let output = BufReader::new(worker.stdout.take().context("the worker has no output")?);
    let (sender, messages) = channel();
    std::thread::spawn(move || {
        for line in output.split(b'\n').map_while(Result::ok) {
            match serde_json::from_slice(&line) {
                Ok(message) => drop(sender.send(message)),
                // Libraries also print to standard output, as NCCL does with NCCL_DEBUG.
                Err(_) => rlhf_track::console::note(String::from_utf8_lossy(&line)),
            }
        }
    });
    Ok((worker, messages))
}
