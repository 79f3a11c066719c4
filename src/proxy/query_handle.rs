//! Where others put questions to the proxier, which may not be running.

use tokio::sync::{mpsc, oneshot, watch};

use super::feeds::Input;
use super::model::{Explanation, Name};

#[derive(Clone)]
pub struct QueryHandle(watch::Sender<Result<mpsc::Sender<Input>, String>>);

impl Default for QueryHandle {
    fn default() -> Self {
        Self(watch::Sender::new(Err("it is off, without --proxy-config".into())))
    }
}

impl QueryHandle {
    pub(super) fn open(&self, engine: mpsc::Sender<Input>) {
        drop(self.0.send_replace(Ok(engine)));
    }

    pub(super) fn close(&self, why: impl Into<String>) {
        drop(self.0.send_replace(Err(why.into())));
    }

    /// Why the proxier does not run.
    pub fn problem(&self) -> Option<String> {
        self.0.borrow().as_ref().err().cloned()
    }

    pub async fn explain(&self, namespace: &str, name: &str) -> Result<Explanation, String> {
        let engine = self.0.borrow().clone().map_err(|why| format!("the proxier does not run: {why}"))?;
        let (asker, answer) = oneshot::channel();
        drop(engine.send(Input::Question(Name::new(namespace, name), asker)).await);
        answer.await.map_err(|_| "the proxier is starting again")?
    }
}
