//! Looks after a launcher, and the signals that stop its ranks.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Context, Result, bail};
use rlhf_process::{descendants, own_program, program_of};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::lifeline::Lifelines;

/// Those that ask a run to save and stop. SIGHUP is none if it is ignored, as under `nohup`.
pub fn stop_signals() -> Vec<i32> {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    [SIGINT, SIGTERM].into_iter().chain((!is_ignored).then_some(SIGHUP)).collect()
}

/// Has this process killed when its parent ends, which only Linux offers.
pub fn end_with_parent() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(())
}

/// Runs a launcher of copies of this program, and gives the job's exit status. The [`stop_signals`] go straight to
/// the ranks: Open MPI's launcher would kill them before they had saved, and MPICH's would report success.
pub(crate) fn supervise(launcher: &mut Command, ranks: usize, advice: &str) -> Result<u8> {
    let mut signals = Signals::new(stop_signals())?;
    let program = own_program()?;
    // Without them the job runs all the same, and only the launcher can name a rank that dies.
    let lifelines = Lifelines::offer(launcher, ranks).ok();
    // SAFETY: it makes one system call, and allocates nothing.
    unsafe { launcher.pre_exec(end_with_parent) };
    // A group of its own does not get the terminal's Ctrl-C.
    let child = launcher.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start {}; {advice}", launcher.get_program().display()))?;
    let results = child.stdout.take().map(|from| std::thread::spawn(|| relay(from, io::stdout())));
    let notes = child.stderr.take().map(|from| std::thread::spawn(|| relay(from, io::stderr())));
    let id = child.id();
    let pid = Pid::from_child(&child);
    let received = Arc::new(AtomicI32::new(0));
    let noted = received.clone();
    std::thread::spawn(move || {
        for signal in signals.forever() {
            noted.store(signal, Ordering::Relaxed);
            let is_rank = |pid: &Pid| program_of(pid.as_raw_nonzero().get() as u32).is_some_and(|path| path == program);
            let ranks: Vec<Pid> = descendants(id).into_iter().filter(is_rank).collect();
            for target in if ranks.is_empty() { vec![pid] } else { ranks } {
                // It fails only for a process that is gone already.
                let _ = kill_process(target, Signal::from_named_raw(signal).unwrap_or(Signal::TERM));
            }
        }
    });
    let status = child.wait()?;
    let [results, _] = [results, notes].map(|thread| thread?.join().ok());
    match (received.load(Ordering::Relaxed), lifelines.and_then(Lifelines::lost)) {
        (0, Some(rank)) if !status.success() => bail!(
            "{rank} was killed or crashed, so the job was ended. Unless a message above says why, see whether the \
             system ran out of memory"
        ),
        (0, _) if status.success() => results.transpose().map(|_| 0).context("cannot write to standard output"),
        (0, _) => Ok(status.code().map_or(1, |code| code as u8)),
        (signal, _) => Ok(128 + signal as u8),
    }
}

/// Copies a launcher's output. It is read to its end even if it cannot be written, as to a terminal that was closed,
/// since the launcher would end the ranks before they had saved.
fn relay(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let copied = io::copy(&mut from, &mut to).and_then(|_| to.flush());
    io::copy(&mut from, &mut io::sink())?;
    copied.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}
