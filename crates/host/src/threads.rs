//! Helpers for blocking work and for state that threads share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs work that can block in the kernel on a thread apart from the async ones. A panic passes to the caller.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_shutting_down)) => std::future::pending().await,
    }
}

/// Locks a mutex even if it is poisoned, so that a panic in one pod's task does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
