//! The host's memory.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Returns this process's resident memory in bytes, if known. Freed memory is kept, so this is also about its peak.
pub fn resident() -> Option<u64> {
    let mut system = System::new().ok()?;
    let id = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[id]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    Some(system.process(id)?.memory())
}

/// Returns the bytes that are available to this process, within any container's limit.
pub fn available() -> u64 {
    let Ok(mut system) = System::new() else { return u64::MAX };
    system.refresh_memory();
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    // 0 means that the system does not say.
    Some(system.available_memory()).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX).min(container)
}
