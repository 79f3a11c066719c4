//! The operating system. Its file and mount functions block: call them through [`blocking`].

#![allow(unsafe_code, reason = "this crate is the only one that calls the kernel directly")]

pub mod block;
pub mod cgroups;
pub mod files;
pub mod kernel;
pub mod machine;
pub mod mounts;
pub mod netlink;
pub mod network;
pub mod process;
pub mod systemd;

use std::io;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs work that can block in the kernel off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_shutting_down)) => std::future::pending().await,
    }
}

/// A panic in one pod's task must not spread to others through a poisoned lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An error with all its causes, on one line.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Makes an I/O error name the action and the file.
pub trait IoContext<T> {
    fn on(self, action: &str, path: impl AsRef<Path>) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn on(self, action: &str, path: impl AsRef<Path>) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.as_ref().display()))
        })
    }
}

/// Turns "not found" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
