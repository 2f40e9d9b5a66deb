//! Looks up running processes.

use std::path::PathBuf;

use rustix::process::Pid;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

/// Returns all descendants of a process, including those that have left its process group.
pub fn descendants(root: u32) -> Vec<Pid> {
    let Ok(mut system) = System::new() else { return Vec::new() };
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    // This is a breadth-first search, in which `found` is also the queue.
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        for process in system.processes().values() {
            if process.parent() == Some(sysinfo::Pid::from_u32(parent)) {
                found.push(process.pid().as_u32());
            }
        }
        next += 1;
    }
    found[1..].iter().filter_map(|&id| Pid::from_raw(id as i32)).collect()
}

/// Returns the path of a process's executable, with symbolic links resolved.
pub fn executable_of(pid: u32) -> Option<PathBuf> {
    let mut system = System::new().ok()?;
    let pid = sysinfo::Pid::from_u32(pid);
    let fields = ProcessRefreshKind::nothing().without_tasks().with_exe(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, fields);
    system.process(pid)?.exe()?.canonicalize().ok()
}

/// Returns the path of this process's executable, with symbolic links resolved.
pub fn current_executable() -> std::io::Result<PathBuf> {
    // Only Linux resolves the links by itself. If the file has since been replaced, its path is returned unresolved.
    let path = std::env::current_exe()?;
    Ok(path.canonicalize().unwrap_or(path))
}
