//! Notifications from the kernel that memory is running short.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::IoContext;

/// A request for one notification. Dropping it cancels the request.
pub struct MemoryNotifier(AsyncFd<OwnedFd>, Interest);

impl MemoryNotifier {
    /// Notifies when the value in a `memory.usage_in_bytes` file crosses `bytes`. This needs cgroup v1.
    pub fn at_usage(file: &Path, bytes: i64) -> io::Result<Self> {
        let event_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let usage = File::open(file).on("open", file)?;
        let control = file.with_file_name("cgroup.event_control");
        fs::write(&control, format!("{} {} {bytes}", event_fd.as_raw_fd(), usage.as_raw_fd())).on("write", &control)?;
        Self::new(event_fd, Interest::READABLE)
    }

    /// Notifies when tasks have stalled on memory for 20 ms within 2 s. This is for cgroup v2, which has no thresholds.
    pub fn at_stall() -> io::Result<Self> {
        let path = "/proc/pressure/memory";
        let mut trigger = File::options().read(true).write(true).open(path).on("open", path)?;
        trigger.write_all(b"some 20000 2000000\0").on("write", path)?;
        Self::new(trigger.into(), Interest::PRIORITY)
    }

    fn new(fd: OwnedFd, interest: Interest) -> io::Result<Self> {
        Ok(Self(crate::async_fd::register(fd, interest)?, interest))
    }

    /// Waits for the notification.
    pub async fn notified(&self) {
        // An error means that the async runtime is shutting down.
        drop(self.0.ready(self.1).await.map(|mut ready| ready.clear_ready()));
    }
}
