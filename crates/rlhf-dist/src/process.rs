//! Child processes: finding them, and looking after a launcher.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Those that have left its process group too.
pub fn descendants(root: u32) -> Vec<Pid> {
    let Ok(mut system) = System::new() else { return Vec::new() };
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    let (mut found, mut next) = (vec![root], 0);
    while let Some(&parent) = found.get(next) {
        let children =
            system.processes().values().filter(|process| process.parent().is_some_and(|of| of.as_u32() == parent));
        found.extend(children.map(|process| process.pid().as_u32()));
        next += 1;
    }
    found[1..].iter().filter_map(|&id| Pid::from_raw(id as i32)).collect()
}

/// Has this process killed when its parent ends.
pub(crate) fn end_with_parent() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(())
}

/// Runs a launcher of copies of this program, and gives the job's exit status. SIGINT and SIGTERM go straight to the
/// ranks: Open MPI's launcher would kill them before they had saved, and MPICH's would report success.
pub(crate) fn supervise(launcher: &mut Command) -> Result<u8> {
    let (mut signals, program) = (Signals::new([SIGINT, SIGTERM])?, std::env::current_exe()?);
    // SAFETY: it makes one system call, and allocates nothing.
    unsafe { launcher.pre_exec(end_with_parent) };
    // A group of its own does not get the terminal's Ctrl-C.
    let mut child = launcher.process_group(0).stdin(Stdio::null()).spawn()?;
    let (id, pid, received) = (child.id(), Pid::from_child(&child), Arc::new(AtomicI32::new(0)));
    let noted = received.clone();
    std::thread::spawn(move || {
        for signal in signals.forever() {
            noted.store(signal, Ordering::Relaxed);
            let is_rank = |pid: &Pid| {
                std::fs::read_link(format!("/proc/{}/exe", pid.as_raw_nonzero())).is_ok_and(|path| path == program)
            };
            let ranks: Vec<Pid> = descendants(id).into_iter().filter(is_rank).collect();
            for target in if ranks.is_empty() { vec![pid] } else { ranks } {
                // It fails only for a process that is gone already.
                let _ = kill_process(target, if signal == SIGINT { Signal::INT } else { Signal::TERM });
            }
        }
    });
    let status = child.wait()?;
    Ok(match received.load(Ordering::Relaxed) {
        0 => status.code().map_or(1, |code| code as u8),
        signal => 128 + signal as u8,
    })
}
