//! The proxier's tasks, which stop together when one of them fails.

use futures::future::{join_all, select_all};
use tokio_util::task::AbortOnDropHandle;

use super::error::RunError;
use crate::supervisor;

/// Tasks that should never end. The supervisor logs and counts a panic, and the owner starts a new group.
#[derive(Default)]
pub struct TaskGroup(Vec<AbortOnDropHandle<Option<()>>>);

impl TaskGroup {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.0.push(AbortOnDropHandle::new(supervisor::spawn_isolated(name, task)));
    }

    /// Waits until a task panics or returns. Then it stops the others, and waits until they have released their ports.
    /// The group must not be empty.
    pub async fn first_failure(self) -> RunError {
        let (outcome, _, others) = select_all(self.0).await;
        others.iter().for_each(AbortOnDropHandle::abort);
        join_all(others).await;
        if matches!(outcome, Ok(None)) { RunError::TaskPanicked } else { RunError::TaskEnded }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::sync::Arc;

    use super::*;

    #[tokio::test]
    async fn a_panic_has_stopped_the_other_tasks_when_it_is_returned() {
        let resource = Arc::new(());
        let held = resource.clone();
        let mut tasks = TaskGroup::default();
        tasks.spawn("proxier holder", async move {
            let _held = held;
            pending().await
        });
        tasks.spawn("proxier panics", async { panic!("planted") });
        assert!(matches!(tasks.first_failure().await, RunError::TaskPanicked));
        assert_eq!(Arc::strong_count(&resource), 1);
    }

    #[tokio::test]
    async fn a_task_that_returns_is_a_failure() {
        let mut tasks = TaskGroup::default();
        tasks.spawn("proxier waits", pending());
        tasks.spawn("proxier returns", async {});
        assert!(matches!(tasks.first_failure().await, RunError::TaskEnded));
    }
}
