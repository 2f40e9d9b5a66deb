//! Supervises the MPI launcher that `--ranks` starts, and forwards stop signals to its ranks.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rlhf_process::{current_executable, descendants, executable_of};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::lifeline::Lifelines;

/// How long after the launch a stop signal waits for all ranks to report in. Those on other nodes never do.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// The signals that ask a run to save and stop. SIGHUP is left out if it is ignored, as under `nohup`.
pub fn stop_signals() -> Vec<i32> {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    if is_ignored { vec![SIGINT, SIGTERM] } else { vec![SIGINT, SIGTERM, SIGHUP] }
}

/// Has the kernel kill this process when its parent exits. It does nothing on systems other than Linux.
pub fn end_with_parent() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(())
}

/// Makes the process that `command` starts end when this one does.
pub(crate) fn end_with_this_process(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let before_exec = move || {
        end_with_parent()?;
        // If the parent was killed just after the fork, the signal will never come.
        if getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe { command.pre_exec(before_exec) }
}

/// Runs `launcher`, which starts `ranks` copies of this program, and returns the job's exit status. `advice` is shown
/// if the launcher cannot be started.
///
/// The [`stop_signals`] are sent directly to the ranks. Open MPI's launcher would kill them before they had saved, and
/// MPICH's would report success.
pub(crate) fn supervise(launcher: &mut Command, ranks: usize, advice: &str) -> Result<u8> {
    let mut signals = Signals::new(stop_signals())?;
    let program = current_executable()?;
    let (started_sender, started) = mpsc::channel();
    let start_deadline = Instant::now() + START_TIMEOUT;
    // The job can run without lifelines, but then only the launcher can say which rank died.
    let lifelines = Lifelines::listen(launcher, ranks, started_sender).ok();
    end_with_this_process(launcher);
    // In a process group of its own, the launcher does not receive the terminal's Ctrl-C.
    let child = launcher.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start {}; {advice}", launcher.get_program().display()))?;
    let stdout_relay = child.stdout.take().map(|from| std::thread::spawn(|| relay(from, io::stdout())));
    let stderr_relay = child.stderr.take().map(|from| std::thread::spawn(|| relay(from, io::stderr())));
    let launcher_pid = Pid::from_child(&child);
    let last_signal = Arc::new(AtomicI32::new(0));
    std::thread::spawn({
        let last_signal = last_signal.clone();
        move || {
            for signal in signals.forever() {
                last_signal.store(signal, Ordering::Relaxed);
                // Until every rank has joined MPI, a signal can be lost, or leave MPICH's launcher waiting forever.
                let _ = started.recv_timeout(start_deadline.saturating_duration_since(Instant::now()));
                forward_signal(signal, launcher_pid, &program);
            }
        }
    });

    let status = child.wait()?;
    let stdout_result = stdout_relay.and_then(|thread| thread.join().ok());
    if let Some(thread) = stderr_relay {
        let _ = thread.join();
    }
    let signal = last_signal.load(Ordering::Relaxed);
    let dead_rank = lifelines.and_then(Lifelines::first_dead_rank);
    if signal != 0 {
        return Ok(128 + signal as u8);
    }
    if status.success() {
        stdout_result.transpose().context("cannot write to standard output")?;
        return Ok(0);
    }
    if let Some(rank) = dead_rank {
        bail!(
            "{rank} was killed or crashed, so the job was ended. Unless a message above says why, see whether the \
             system ran out of memory"
        );
    }
    Ok(status.code().map_or(1, |code| code as u8))
}

/// Sends `signal` to the launcher's descendants that run `program`, or to the launcher itself if there are none.
fn forward_signal(signal: i32, launcher: Pid, program: &Path) {
    let raw_id = |pid: Pid| pid.as_raw_nonzero().get() as u32;
    let mut targets = descendants(raw_id(launcher));
    targets.retain(|&pid| executable_of(raw_id(pid)).is_some_and(|path| path == program));
    if targets.is_empty() {
        targets.push(launcher);
    }
    for target in targets {
        // This fails only if the process has already exited.
        let _ = kill_process(target, Signal::from_named_raw(signal).unwrap_or(Signal::TERM));
    }
}

/// Copies one of the launcher's output streams. The stream is drained even if it cannot be written, for example to a
/// closed terminal, because otherwise the launcher would end the ranks before they had saved.
fn relay(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let copied = io::copy(&mut from, &mut to).and_then(|_| to.flush());
    io::copy(&mut from, &mut io::sink())?;
    match copied {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
