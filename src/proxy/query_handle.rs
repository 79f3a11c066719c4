//! Lets other parts of keelet ask the proxier about its state, whether or not it is running.

use tokio::sync::{mpsc, oneshot, watch};

use super::error::{ExplainError, NotRunning};
use super::input::Input;
use super::model::{Explanation, NamespacedName};

/// Holds the queue of the current sync loop, or the reason why there is none. It outlives the proxier's restarts.
#[derive(Clone)]
pub struct QueryHandle(watch::Sender<Result<mpsc::Sender<Input>, NotRunning>>);

impl Default for QueryHandle {
    fn default() -> Self {
        Self(watch::Sender::new(Err(NotRunning::Disabled)))
    }
}

impl QueryHandle {
    pub(super) fn set_running(&self, sync_loop: mpsc::Sender<Input>) {
        drop(self.0.send_replace(Ok(sync_loop)));
    }

    pub(super) fn set_not_running(&self, reason: NotRunning) {
        drop(self.0.send_replace(Err(reason)));
    }

    /// Why the proxier does not run, or `None` if it does.
    pub fn problem(&self) -> Option<String> {
        self.0.borrow().as_ref().err().map(ToString::to_string)
    }

    /// Asks the sync loop where a Service's traffic goes. The answer waits for a sync that is in progress.
    pub async fn explain(&self, namespace: &str, name: &str) -> Result<Explanation, ExplainError> {
        let sync_loop = self.0.borrow().clone()?;
        let (reply, answer) = oneshot::channel();
        drop(sync_loop.send(Input::Explain(NamespacedName::new(namespace, name), reply)).await);
        answer.await.map_err(|_| ExplainError::Restarting)?
    }
}
