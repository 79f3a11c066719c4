//! Finds the cgroup that a process is in.

use std::fs;
use std::path::PathBuf;

/// Returns the cgroup that is named after a container, if `pid` is in or below it.
pub fn cgroup_of(pid: i32, container_id: &str) -> Option<PathBuf> {
    let own = memory_cgroup(&pid.to_string())?;
    own.ancestors().filter(|path| path.to_string_lossy().contains(container_id)).last().map(Into::into)
}

/// Returns a process's cgroup in the v1 memory hierarchy, or else in the v2 hierarchy. `process` is a PID or `self`.
pub(super) fn memory_cgroup(process: &str) -> Option<PathBuf> {
    let table = fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?;
    let of = |controllers| table.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(controllers));
    of("memory:/").or(of(":/")).map(Into::into)
}
