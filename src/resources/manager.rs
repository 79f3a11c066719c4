//! The interface of the managers that give pods a resource for their exclusive use, such as CPUs and devices.
//!
//! Admission, the pod worker and the generator of container configurations allocate and apply through this trait, so a
//! new kind of resource is one more implementation, added to [`ResourceManagers`].

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use keelet_model::{Container, Pod};
use tokio::sync::watch;

use super::cgroup_limits::CgroupLimits;
use crate::runtime::Health;
use crate::runtime::cri::{ContainerConfig, LinuxContainerResources};

/// Why a pod cannot have what it asks for. The pod is refused with this reason.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct AllocationError {
    pub reason: &'static str,
    pub message: String,
}

/// Why a manager could not prepare a container. Each manager has its own error type, which callers only display.
pub type ApplyError = Box<dyn std::error::Error + Send + Sync>;

/// A container that is about to be created.
#[derive(Clone, Copy)]
pub struct ContainerContext<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    /// Tells which features the container runtime supports.
    pub runtime_health: &'a watch::Receiver<Health>,
}

/// Allocates one kind of resource to pods, and applies the allocations to their containers.
///
/// The methods that are not async do no I/O, because the state machines of the pod manager and worker call them.
pub trait ResourceManager: Send + Sync {
    /// Reserves all that a pod needs, or nothing. A pod that already has an allocation keeps it.
    fn allocate(&self, pod: &Pod) -> Result<(), AllocationError>;

    /// Accounts for a pod that was admitted before keelet started, and so cannot be refused.
    fn restore(&self, pod: &Pod);

    /// Releases the allocations of all pods, except for those whose UIDs `is_kept` accepts.
    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool);

    /// Writes the allocations durably. It is awaited before a sandbox or a container gets them.
    fn checkpoint(&self) -> BoxFuture<'_, io::Result<()>>;

    /// Adjusts the limits of a pod's cgroup to what the pod has been allocated.
    fn apply_to_pod_cgroup(&self, _pod: &Pod, _limits: &mut CgroupLimits) {}

    /// Adjusts a container's cgroup settings. Running containers are updated when the result changes.
    fn apply_to_container_cgroup(&self, _pod: &Pod, _container: &Container, _resources: &mut LinuxContainerResources) {}

    /// Adds what is fixed when a container is created, such as devices, mounts and environment variables. It may wait
    /// for a plugin, and is dropped if the container's start is cancelled.
    fn apply_to_container<'a>(
        &'a self,
        _context: ContainerContext<'a>,
        _config: &'a mut ContainerConfig,
    ) -> BoxFuture<'a, Result<(), ApplyError>> {
        Box::pin(std::future::ready(Ok(())))
    }
}

/// All of the node's resource managers. Each call goes to every one of them, in order.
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

    fn apply_to_pod_cgroup(&self, pod: &Pod, limits: &mut CgroupLimits) {
        self.0.iter().for_each(|manager| manager.apply_to_pod_cgroup(pod, limits));
    }

    fn apply_to_container_cgroup(&self, pod: &Pod, container: &Container, resources: &mut LinuxContainerResources) {
        self.0.iter().for_each(|manager| manager.apply_to_container_cgroup(pod, container, resources));
    }

    fn apply_to_container<'a>(
        &'a self,
        context: ContainerContext<'a>,
        config: &'a mut ContainerConfig,
    ) -> BoxFuture<'a, Result<(), ApplyError>> {
        Box::pin(async move {
            for manager in &self.0 {
                manager.apply_to_container(context, config).await?;
            }
            Ok(())
        })
    }
}
