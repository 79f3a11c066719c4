//! The pulls that a pod begins at its admission, beside its volumes, its sandbox and its init containers.
//!
//! They report nothing. Each container takes its own over when its turn comes, and reports it then.

use std::sync::{Arc, Mutex};

use futures::FutureExt;
use keelet_host::lock;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::pull_outcome::{PullError, Pulled};
use crate::supervisor;

/// This is less than the node's default limit, so that one pod's large images leave room for other pods.
const PULLS_PER_POD: usize = 4;

/// This is `None` if no pull was needed, or none could be begun.
pub type Outcome = Option<Result<Pulled, PullError>>;

/// One pod's early pulls. They stop when this is dropped.
pub struct EarlyPulls {
    by_image: Mutex<Vec<(String, EarlyPull)>>,
    turns: Arc<Semaphore>,
}

/// The pull stops when this is dropped.
pub(super) struct EarlyPull(AbortOnDropHandle<Option<Outcome>>);

impl Default for EarlyPulls {
    fn default() -> Self {
        Self { by_image: Mutex::default(), turns: Arc::new(Semaphore::new(PULLS_PER_POD)) }
    }
}

impl EarlyPulls {
    /// Runs `pull` as a task, unless the image has one already.
    pub fn begin(&self, image: &str, pull: impl Future<Output = Outcome> + Send + 'static) {
        let mut by_image = lock(&self.by_image);
        if by_image.iter().all(|(other, _)| other != image) {
            let in_turn = self.turns.clone().acquire_owned().then(async |_turn| pull.await);
            let task = supervisor::spawn_isolated("early image pull", in_turn.in_current_span());
            by_image.push((image.into(), EarlyPull(AbortOnDropHandle::new(task))));
        }
    }

    pub fn stop(&self) {
        lock(&self.by_image).clear();
    }

    pub(super) fn take(&self, image: &str) -> Option<EarlyPull> {
        let mut by_image = lock(&self.by_image);
        let index = by_image.iter().position(|(other, _)| other == image)?;
        Some(by_image.swap_remove(index).1)
    }
}

impl EarlyPull {
    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }

    pub async fn outcome(self) -> Outcome {
        self.0.await.ok()?.flatten()
    }
}
