//! Helpers for blocking work and for state that threads share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;
use tokio::task::JoinError;

/// Runs work that can block in the kernel on a thread apart from the async ones. A panic passes to the caller.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = oneshot::channel();
    run_blocking(Box::new(|| drop(sender.send(work())))).await;
    match result.await {
        Ok(value) => value,
        Err(_shutting_down) => std::future::pending().await,
    }
}

/// This is not generic, because each type of closure would get its own copy of tokio's task code.
async fn run_blocking(work: Box<dyn FnOnce() + Send>) {
    if let Err(Ok(panic)) = tokio::task::spawn_blocking(work).await.map_err(JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}

/// Locks a mutex even if it is poisoned, so that a panic in one pod's task does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
