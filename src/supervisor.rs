//! Starts keelet's tasks, so that none can die unnoticed while `/healthz` says ok.
//!
//! Each task has a name, and a span of that name. A failure is logged and counted. Then the task is restarted, or only
//! its one request is lost, or the process exits. An exit costs the pods nothing, and systemd starts keelet again.

#![allow(clippy::disallowed_methods, reason = "this is the one place that spawns")]

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;
use tracing::{Instrument, Span, debug_span, error};

use crate::metrics::Counter;
use crate::problems::Problem;

const RESTART_DELAY: Duration = Duration::from_secs(1);

static FAILURES: Counter =
    Counter::new("keelet_task_failures_total", "Tasks that have panicked, or ended though they must not", &["task"]);
static FATAL_FAILURE: SetOnce<TaskFailure> = SetOnce::const_new();

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TaskFailure {
    #[error("the task {task} panicked: {message}")]
    Panicked { task: &'static str, message: String },
    #[error("the task {task} ended")]
    Returned { task: &'static str },
}

/// Returns once a task has failed that the node cannot do without. The caller has to end the process.
pub async fn fatal_failure() -> TaskFailure {
    FATAL_FAILURE.wait().await.clone()
}

/// Starts a task that has to run for as long as keelet does. If it panics or returns, the process exits.
pub fn spawn_vital(name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(run_vital(name, task.boxed(), &FATAL_FAILURE));
}

/// Starts a task that returns when its work is done. Others wait for that work, so a panic ends the process.
pub fn spawn(name: &'static str, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    tokio::spawn(run_to_completion(name, task.boxed(), &FATAL_FAILURE))
}

/// Starts a task that serves one connection or request, or whose caller restarts it. A panic gives `None`.
pub fn spawn_isolated<T: Send + 'static>(
    name: &'static str,
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<Option<T>> {
    tokio::spawn(catch_panic(name, task.boxed()).map(Result::ok))
}

/// Runs a task that can observe all its state again, and makes a new one after each panic.
pub async fn restart_on_panic<F: Future + Send>(name: &'static str, mut make_task: impl FnMut() -> F) -> F::Output {
    loop {
        if let Ok(output) = catch_panic(name, make_task().boxed()).await {
            return output;
        }
        tokio::time::sleep(RESTART_DELAY).await;
    }
}

// The tasks are boxed. Each async function that takes a future by value doubles its size, and each type of future gets
// its own copy of tokio's task code.

async fn run_vital(name: &'static str, task: BoxFuture<'_, ()>, fatal: &SetOnce<TaskFailure>) {
    let failure = match catch_panic(name, task).await {
        Ok(()) => record(name, TaskFailure::Returned { task: name }),
        Err(failure) => failure,
    };
    fatal.set(failure).ok();
}

async fn run_to_completion(name: &'static str, task: BoxFuture<'_, ()>, fatal: &SetOnce<TaskFailure>) {
    if let Err(failure) = catch_panic(name, task).await {
        fatal.set(failure).ok();
    }
}

fn catch_panic<T>(name: &'static str, task: BoxFuture<T>) -> impl Future<Output = Result<T, TaskFailure>> {
    let on_panic = move |panic| record(name, TaskFailure::Panicked { task: name, message: message_of(panic) });
    AssertUnwindSafe(task.instrument(span_of(name))).catch_unwind().map(move |outcome| outcome.map_err(on_panic))
}

/// A task can outlive the one that started it, so its span has no parent.
fn span_of(name: &'static str) -> Span {
    debug_span!(parent: None, "task", name)
}

fn record(name: &'static str, failure: TaskFailure) -> TaskFailure {
    error!(task = name, %failure, "a task failed");
    Problem::TaskFailed.report(name, &failure);
    FAILURES.with(&[name]).inc();
    failure
}

fn message_of(panic: Box<dyn Any + Send>) -> String {
    let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
    literal.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    /// What was logged while `task` ran.
    async fn log_of(task: impl Future<Output = ()>) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).finish();
        // With only one subscriber, tracing lets the first thread that logs decide whether anyone listens.
        let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
        let _default = tracing::subscriber::set_default(subscriber);
        task.await;
        std::fs::read_to_string(file.path()).unwrap()
    }

    fn failures_of(name: &str) -> u64 {
        FAILURES.with(&[name]).get()
    }

    #[tokio::test(start_paused = true)]
    async fn a_panic_is_logged_and_counted_and_the_task_is_restarted() {
        let attempts = AtomicU32::new(0);
        let flaky = || async {
            let attempt = attempts.fetch_add(1, SeqCst) + 1;
            assert!(attempt == 3, "attempt {attempt}");
        };
        let log = log_of(restart_on_panic("flaky", flaky)).await;
        assert_eq!((attempts.load(SeqCst), failures_of("flaky")), (3, 2));
        assert!(log.contains("the task flaky panicked: attempt 2"), "{log}");
    }

    #[tokio::test]
    async fn a_vital_task_that_panics_or_returns_is_fatal() {
        let fatal = SetOnce::new();
        let log = log_of(run_vital("panics", async { panic!("planted") }.boxed(), &fatal)).await;
        assert_eq!(fatal.get(), Some(&TaskFailure::Panicked { task: "panics", message: "planted".into() }));
        assert!(log.contains("the task panics panicked: planted"), "{log}");

        let fatal = SetOnce::new();
        log_of(run_vital("returns", async {}.boxed(), &fatal)).await;
        assert_eq!(fatal.get(), Some(&TaskFailure::Returned { task: "returns" }));
        assert_eq!((failures_of("panics"), failures_of("returns")), (1, 1));
    }

    #[tokio::test]
    async fn a_task_with_an_end_is_fatal_only_if_it_panics() {
        let fatal = SetOnce::new();
        run_to_completion("finite", async {}.boxed(), &fatal).await;
        assert_eq!((fatal.get(), failures_of("finite")), (None, 0));
        log_of(run_to_completion("finite", async { panic!("planted") }.boxed(), &fatal)).await;
        assert_eq!((fatal.initialized(), failures_of("finite")), (true, 1));
    }

    #[tokio::test]
    async fn a_panic_in_a_request_costs_only_that_request() {
        log_of(async { assert_eq!(spawn_isolated::<()>("request", async { panic!("planted") }).await.unwrap(), None) })
            .await;
        assert_eq!(spawn_isolated("request", async { 7 }).await.unwrap(), Some(7));
        assert_eq!(failures_of("request"), 1);
    }
}
