//! The interface of all that gives pods a resource for their exclusive use, such as CPUs and devices.

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use keelet_model::Pod;

/// Why a pod cannot have what it asks for. The pod is refused with this reason.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct AllocationError {
    pub reason: &'static str,
    pub message: String,
}

/// The methods that are not async do no I/O, because the pod manager calls them.
pub trait ResourceManager: Send + Sync {
    /// Reserves what a pod needs, or nothing of it. A pod that has its share already keeps that.
    fn allocate(&self, pod: &Pod) -> Result<(), AllocationError>;

    /// Takes up a pod that was admitted before keelet started, and so cannot be refused.
    fn restore(&self, pod: &Pod);

    /// Releases what all pods have, except for those whose UIDs `is_kept` accepts.
    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool);

    /// Writes the allocations durably. It is awaited before a sandbox or a container gets them.
    fn checkpoint(&self) -> BoxFuture<'_, io::Result<()>>;
}

/// All of the node's resource managers, as one.
#[derive(Clone, Default)]
pub struct ResourceManagers(pub Vec<Arc<dyn ResourceManager>>);

impl ResourceManager for ResourceManagers {
    /// What an earlier manager has allocated to a refused pod is released once that pod's worker has ended it.
    fn allocate(&self, pod: &Pod) -> Result<(), AllocationError> {
        self.0.iter().try_for_each(|manager| manager.allocate(pod))
    }

    fn restore(&self, pod: &Pod) {
        self.0.iter().for_each(|manager| manager.restore(pod));
    }

    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        self.0.iter().for_each(|manager| manager.release_except(is_kept));
    }

    fn checkpoint(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async {
            for manager in &self.0 {
                manager.checkpoint().await?;
            }
            Ok(())
        })
    }
}
