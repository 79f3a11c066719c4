//! The resource usage and limits of keelet's own process.

use std::path::PathBuf;
use std::{fs, io};

use jiff::Timestamp;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::cgroup::memory_cgroup;
use crate::IoContext;

/// The resources that keelet's process uses.
pub struct ProcessUsage {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    pub virtual_bytes: u64,
    pub max_virtual_bytes: Option<u64>,
    pub started_at: Timestamp,
    pub open_files: usize,
    pub max_files: Option<u64>,
    pub cgroup: Option<PathBuf>,
}

pub fn current_usage() -> procfs::ProcResult<ProcessUsage> {
    let process = procfs::process::Process::myself()?;
    let stat = process.stat()?;
    let ticks = procfs::ticks_per_second();
    Ok(ProcessUsage {
        cpu_seconds: (stat.utime + stat.stime) as f64 / ticks as f64,
        resident_bytes: stat.rss * procfs::page_size(),
        virtual_bytes: stat.vsize,
        max_virtual_bytes: getrlimit(Resource::As).current,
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

/// Sets the limit on open files. Without the right to raise the hard limit, it goes only as far as that limit.
pub fn raise_open_files(wanted: u64) -> io::Result<()> {
    let set = |limit| setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    Ok(set(Some(wanted)).or_else(|_| set(getrlimit(Resource::Nofile).maximum))?)
}
