//! Our own process, and watching others.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, getrlimit, pidfd_open, setrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::IoContext;

/// A process that we did not start, held by a pidfd.
pub struct Process(AsyncFd<OwnedFd>);

impl Process {
    /// `None` unless `pid` lives in a cgroup named after `container_id`: a runtime may report
    /// the pid of another PID namespace, or one that was reused.
    pub fn of_container(pid: i32, container_id: &str) -> Option<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid.max(0))?, PidfdFlags::empty()).ok()?;
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        if !cgroups.contains(container_id) {
            return None;
        }
        // SAFETY: an `OwnedFd` stays open and the same until it is dropped, which is when the `AsyncFd` is.
        unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }.ok().map(Self)
    }

    pub async fn ended(self) {
        // An error means that the async runtime is shutting down.
        drop(self.0.readable().await);
    }
}

pub fn set_oom_score_adj(score: i32) -> io::Result<()> {
    let path = "/proc/self/oom_score_adj";
    fs::write(path, score.to_string()).on("write", path)
}

/// Without the right to raise the hard limit, goes as far as that allows.
pub fn raise_open_files(wanted: u64) -> io::Result<()> {
    let set = |limit| setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    Ok(set(Some(wanted)).or_else(|_| set(getrlimit(Resource::Nofile).maximum))?)
}

/// glibc keeps what was freed in the middle of its heaps, which after a burst is most of what the process holds.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
