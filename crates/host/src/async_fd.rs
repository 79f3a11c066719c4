//! Registers file descriptors with the async runtime.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped, which is when the `AsyncFd` is.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
