//! Waits for a container's process to exit, without polling.

use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::cgroup::cgroup_of;
use crate::async_fd::register;

/// A pidfd of a process that is not keelet's child.
pub struct Pidfd(AsyncFd<OwnedFd>);

impl Pidfd {
    /// Returns `None` unless `pid` is in a cgroup named after `container_id`. A runtime may report the PID of another
    /// PID namespace, or one that has been reused.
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
