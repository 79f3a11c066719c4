//! The interface of the managers that give pods a resource for their exclusive use, such as CPUs and devices.
//!
//! Admission, the pod worker and the generator of container configurations allocate and apply through this trait, so a
//! new kind of resource is one more implementation, added to `ResourceManagers`.

use std::io;

use futures::future::BoxFuture;
use keelet_model::{Container, ContainerType, Pod, QosClass, ResourceRequirements};
use tokio::sync::watch;

use super::cgroup_limits::CgroupLimits;
use super::topology::{Affinity, TopologyHints};
use crate::client::events::EventRecorder;
use crate::runtime::Health;
use crate::runtime::cri::{ContainerConfig, LinuxContainerResources};

/// Why a pod cannot have what it asks for. The pod is refused with this reason.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct AllocationError {
    pub reason: &'static str,
    pub message: String,
}

impl AllocationError {
    /// The kubelet gives this reason wherever it has no better one.
    pub fn unexpected(message: String) -> Self {
        Self { reason: "UnexpectedAdmissionError", message }
    }
}

/// Why a manager could not prepare a pod or a container. Each manager has its own error type, which callers only display.
pub type ApplyError = Box<dyn std::error::Error + Send + Sync>;

/// A container that is about to be created.
#[derive(Clone, Copy)]
pub struct ContainerContext<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    /// Tells which features the container runtime supports.
    pub runtime_health: &'a watch::Receiver<Health>,
}

/// What the topology manager aligns at once.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Container(&'a Container),
    Pod,
}

impl Scope<'_> {
    /// Returns the containers that are aligned together.
    pub fn containers(self, pod: &Pod) -> impl Iterator<Item = (ContainerType, &Container)> {
        pod.containers().filter(move |(role, one)| match self {
            Self::Container(container) => container.name == one.name,
            Self::Pod => *role != ContainerType::Ephemeral,
        })
    }

    /// Returns the most that they request at any one time. An init container runs beside the sidecars before it.
    pub fn peak(self, pod: &Pod, request_of: impl Fn(&Container) -> i64) -> i64 {
        let mut long_running: i64 = 0;
        let totals = self.containers(pod).map(|(role, container)| {
            let total = long_running.saturating_add(request_of(container));
            if role != ContainerType::Init {
                long_running = total;
            }
            total
        });
        totals.max().unwrap_or(0)
    }
}

/// Whether a pod's containers may get CPUs and memory nodes of their own. Pod-level resources are shared by all of them.
pub fn may_be_pinned(pod: &Pod) -> bool {
    pod.qos() == QosClass::Guaranteed && pod.spec.resources == ResourceRequirements::default()
}

/// Allocates one kind of resource to pods, and applies the allocations to their containers.
///
/// The methods that are not async do no I/O, because the state machines of the pod manager and worker call them.
pub trait ResourceManager: Send + Sync {
    /// Says which NUMA nodes could serve the request, for each of its resources that has a place.
    fn topology_hints(&self, _pod: &Pod, _scope: Scope) -> Vec<TopologyHints> {
        Vec::new()
    }

    /// Reserves what a container needs. A pod's containers come in order, and one that has an allocation keeps it.
    fn allocate(&self, _pod: &Pod, _container: &Container, _affinity: Affinity) -> Result<(), AllocationError> {
        Ok(())
    }

    /// Whether the pod with this UID has been admitted here before.
    fn has_allocations(&self, uid: &str) -> bool;

    /// Notes a pod that was admitted before keelet started.
    fn restore(&self, _pod: &Pod) {}

    /// Releases the allocations of all pods, except for those whose UIDs `is_kept` accepts.
    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool);

    /// Writes the allocations durably. It is awaited before a sandbox or a container gets them.
    fn checkpoint(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Has a plugin set up what the pod as a whole uses, before its sandbox is made.
    fn prepare<'a>(&'a self, _pod: &'a Pod, _events: &'a EventRecorder) -> BoxFuture<'a, Result<(), ApplyError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Undoes [`Self::prepare`], once nothing of the pod runs.
    fn unprepare<'a>(&'a self, _uid: &'a str) -> BoxFuture<'a, Result<(), ApplyError>> {
        Box::pin(std::future::ready(Ok(())))
    }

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
