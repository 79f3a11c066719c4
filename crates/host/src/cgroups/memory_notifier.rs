//! The kernel's word that memory is running short.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::IoContext;

/// Rings once. Dropping it takes it back.
pub struct MemoryNotifier(AsyncFd<OwnedFd>, Interest);

impl MemoryNotifier {
    /// For cgroup v1: when the figure in a `memory.usage_in_bytes` crosses `bytes`.
    pub fn at_usage(file: &Path, bytes: i64) -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let usage = File::open(file).on("open", file)?;
        let control = file.with_file_name("cgroup.event_control");
        fs::write(&control, format!("{} {} {bytes}", bell.as_raw_fd(), usage.as_raw_fd())).on("write", &control)?;
        Self::new(bell, Interest::READABLE)
    }

    /// For cgroup v2, which has no thresholds: when tasks have waited for memory for 20 ms.
    pub fn at_stall() -> io::Result<Self> {
        let path = "/proc/pressure/memory";
        let mut trigger = File::options().read(true).write(true).open(path).on("open", path)?;
        trigger.write_all(b"some 20000 2000000\0").on("write", path)?;
        Self::new(trigger.into(), Interest::PRIORITY)
    }

    fn new(fd: OwnedFd, interest: Interest) -> io::Result<Self> {
        Ok(Self(crate::process::register(fd, interest)?, interest))
    }

    pub async fn rung(&self) {
        // An error means that the async runtime is shutting down.
        drop(self.0.ready(self.1).await.map(|mut ready| ready.clear_ready()));
    }
}
