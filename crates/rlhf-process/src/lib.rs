//! Other processes, and the Python ones that run users' code. Internal to rlhf: nothing here is a stable interface.

pub mod python;

use std::path::PathBuf;

use rustix::process::Pid;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

/// Those that have left its process group too.
pub fn descendants(root: u32) -> Vec<Pid> {
    let Ok(mut system) = System::new() else { return Vec::new() };
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        let children =
            system.processes().values().filter(|process| process.parent().is_some_and(|of| of.as_u32() == parent));
        found.extend(children.map(|process| process.pid().as_u32()));
        next += 1;
    }
    found[1..].iter().filter_map(|&id| Pid::from_raw(id as i32)).collect()
}

/// The file that a process is running, with any links followed.
pub fn program_of(id: u32) -> Option<PathBuf> {
    let mut system = System::new().ok()?;
    let id = sysinfo::Pid::from_u32(id);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_exe(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
    system.process(id)?.exe()?.canonicalize().ok()
}

/// The same for this one.
pub fn own_program() -> std::io::Result<PathBuf> {
    // Only Linux follows the links by itself. A file that has since been replaced keeps the name that it gives.
    std::env::current_exe().map(|path| path.canonicalize().unwrap_or(path))
}
