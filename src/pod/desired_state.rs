//! What the pod manager wants of a pod's worker.

use std::sync::Arc;

use keelet_model::{Pod, PodStatusExt};

use super::failure::Failure;

#[derive(Clone)]
pub struct DesiredState {
    /// While a resize is pending, it has the sizes that were allocated before.
    pub pod: Arc<Pod>,
    /// A static pod's mirror pod, if the API server has one.
    pub mirror: Option<Arc<Pod>>,
    /// Set once the pod's source no longer has it.
    pub removed: bool,
    /// What has to happen before the pod may start.
    pub held: Option<Hold>,
    /// Set if the pod's containers and logs are to be removed once it has terminated, to free the disk.
    pub discarded: bool,
    /// Set if the node has refused, evicted or preempted the pod.
    pub failure: Option<Failure>,
}

#[derive(Clone, PartialEq)]
pub enum Hold {
    /// The pod waits until the pods with these UIDs have terminated.
    After(Vec<String>),
    /// The pod is known only from the offline cache, and for this reason waits for the API server.
    Unconfirmed(String),
}

impl DesiredState {
    pub fn new(pod: Arc<Pod>) -> Self {
        Self { pod, mirror: None, removed: false, held: None, discarded: false, failure: None }
    }

    /// The object in the API that carries the pod's status.
    pub fn api_object(&self) -> Option<&Arc<Pod>> {
        if self.pod.is_static() { self.mirror.as_ref() } else { Some(&self.pod).filter(|_| !self.removed) }
    }

    /// Whether the API server has the pod's final status, or has no object to take one.
    pub fn is_end_reported(&self) -> bool {
        self.api_object().is_none_or(|object| object.status.is_terminal())
    }

    /// Pods are compared by address, since each version from a source is a new allocation.
    pub fn is_same(&self, other: &Self) -> bool {
        let identity = |state: &Self| (Arc::as_ptr(&state.pod), state.mirror.as_ref().map(Arc::as_ptr), state.removed);
        identity(self) == identity(other) && self.failure == other.failure && self.held == other.held
    }

    /// Takes the manager's update. What eviction has set through the pod store stays.
    pub fn merge(&mut self, update: Self) {
        *self = Self { discarded: self.discarded, failure: self.failure.take().or(update.failure), ..update };
    }
}
