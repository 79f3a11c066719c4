//! Our own process, and watching others.

pub mod command;
pub mod socket_holder;
pub mod tool;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::{fs, io};

use jiff::Timestamp;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, getrlimit, pidfd_open, setrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::IoContext;

/// A process that we did not start, held by a pidfd.
pub struct Process(AsyncFd<OwnedFd>);

impl Process {
    /// `None` unless `pid` lives in a cgroup named after `container_id`: a runtime may report
    /// the pid of another PID namespace, or one that was reused.
    pub fn of_container(pid: i32, container_id: &str) -> Option<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid.max(0))?, PidfdFlags::empty()).ok()?;
        cgroup_of(pid, container_id)?;
        register(pidfd, Interest::READABLE).ok().map(Self)
    }

    pub async fn ended(self) {
        // An error means that the async runtime is shutting down.
        drop(self.0.readable().await);
    }
}

pub(super) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped, which is when the `AsyncFd` is.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// The cgroup that is named after a container, if `pid` lives in or below it.
pub fn cgroup_of(pid: i32, container_id: &str) -> Option<PathBuf> {
    let own = memory_cgroup(&pid.to_string())?;
    own.ancestors().filter(|path| path.to_string_lossy().contains(container_id)).last().map(Into::into)
}

fn memory_cgroup(process: &str) -> Option<PathBuf> {
    let table = fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?;
    let of = |controllers| table.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(controllers));
    of("memory:/").or(of(":/")).map(Into::into)
}

pub struct OwnUsage {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    pub virtual_bytes: u64,
    pub started_at: Timestamp,
    pub open_files: usize,
    pub max_files: Option<u64>,
    pub cgroup: Option<PathBuf>,
}

pub fn own_usage() -> procfs::ProcResult<OwnUsage> {
    let process = procfs::process::Process::myself()?;
    let stat = process.stat()?;
    let ticks = procfs::ticks_per_second();
    Ok(OwnUsage {
        cpu_seconds: (stat.utime + stat.stime) as f64 / ticks as f64,
        resident_bytes: stat.rss * procfs::page_size(),
        virtual_bytes: stat.vsize,
        started_at: Timestamp::from_second((procfs::boot_time_secs()? + stat.starttime / ticks).cast_signed())
            .unwrap_or_default(),
        open_files: process.fd_count()?,
        max_files: getrlimit(Resource::Nofile).current,
        cgroup: memory_cgroup("self"),
    })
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

/// glibc gives each thread a heap of its own, and each heap keeps its own peak. Call this before any thread starts.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a limit inside the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// glibc keeps what was freed in the middle of its heaps, which after a burst is most of what the process holds.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
