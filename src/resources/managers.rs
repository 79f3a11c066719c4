//! All of the node's resource managers as one, which is how admission and the pod workers see them.

use std::io;
use std::sync::Arc;

use keelet_config::TopologyManagerScope;
use keelet_model::{Container, Pod};
use tracing::warn;

use super::cgroup_limits::CgroupLimits;
use super::manager::{AllocationError, ApplyError, ContainerContext, ResourceManager, Scope};
use super::topology::{Affinity, Conflict, TopologyManager, metrics};
use crate::client::events::EventRecorder;
use crate::runtime::cri::{ContainerConfig, LinuxContainerResources};

/// Each call goes to every manager, in order.
#[derive(Clone, Default)]
pub struct ResourceManagers {
    topology: Arc<TopologyManager>,
    managers: Vec<Arc<dyn ResourceManager>>,
}

impl ResourceManagers {
    pub fn new(topology: TopologyManager, managers: Vec<Arc<dyn ResourceManager>>) -> Self {
        Self { topology: Arc::new(topology), managers }
    }

    /// Reserves all that a pod needs, or nothing. A pod that has allocations, as after a reboot, keeps its place.
    pub fn allocate(&self, pod: &Pod) -> Result<(), AllocationError> {
        let uid = &pod.meta.uid;
        let is_new = !self.managers.iter().any(|manager| manager.has_allocations(uid));
        let began = std::time::Instant::now();
        let outcome = self.allocate_aligned(pod, is_new, Err);
        metrics::REQUESTS.with(&[]).inc();
        metrics::DURATION.with(&[]).observe(began.elapsed().as_secs_f64() * 1e3);
        if outcome.is_err() {
            metrics::ERRORS.with(&[]).inc();
            self.release_except(&|other| other != uid);
        }
        outcome
    }

    /// Accounts for a pod that was admitted before keelet started, and so cannot be refused.
    pub fn restore(&self, pod: &Pod) {
        self.managers.iter().for_each(|manager| manager.restore(pod));
        let go_on = |error: AllocationError| {
            warn!(%pod, problem = error.message, "a container goes on sharing what it should have for itself");
            Ok(())
        };
        self.allocate_aligned(pod, false, go_on).ok();
    }

    fn allocate_aligned(
        &self,
        pod: &Pod,
        may_refuse: bool,
        on_error: impl Fn(AllocationError) -> Result<(), AllocationError>,
    ) -> Result<(), AllocationError> {
        let scopes = match self.topology.scope {
            TopologyManagerScope::Pod => vec![Scope::Pod],
            TopologyManagerScope::Container => {
                Scope::Pod.containers(pod).map(|(_, one)| Scope::Container(one)).collect()
            }
        };
        for scope in scopes {
            let affinity = self.align(pod, scope, may_refuse)?;
            for (_, container) in scope.containers(pod) {
                self.managers
                    .iter()
                    .try_for_each(|manager| manager.allocate(pod, container, affinity).or_else(&on_error))?;
            }
        }
        Ok(())
    }

    fn align(&self, pod: &Pod, scope: Scope, may_refuse: bool) -> Result<Affinity, AllocationError> {
        if !self.topology.is_enabled() {
            return Ok(Affinity::default());
        }
        let hints: Vec<_> = self.managers.iter().flat_map(|manager| manager.topology_hints(pod, scope)).collect();
        self.topology.align(&hints, may_refuse).map_err(|Conflict(conflict)| {
            let whose = match scope {
                Scope::Container(container) => format!("container {}", container.name),
                Scope::Pod => "the pod".into(),
            };
            let message = format!("Resources cannot be allocated with Topology locality: for {whose}, {conflict}");
            AllocationError { reason: "TopologyAffinityError", message }
        })
    }

    pub fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        self.managers.iter().for_each(|manager| manager.release_except(is_kept));
    }

    pub async fn checkpoint(&self) -> io::Result<()> {
        for manager in &self.managers {
            manager.checkpoint().await?;
        }
        Ok(())
    }

    pub async fn prepare(&self, pod: &Pod, events: &EventRecorder) -> Result<(), ApplyError> {
        for manager in &self.managers {
            manager.prepare(pod, events).await?;
        }
        Ok(())
    }

    pub async fn unprepare(&self, uid: &str) -> Result<(), ApplyError> {
        for manager in &self.managers {
            manager.unprepare(uid).await?;
        }
        Ok(())
    }

    pub fn apply_to_pod_cgroup(&self, pod: &Pod, limits: &mut CgroupLimits) {
        self.managers.iter().for_each(|manager| manager.apply_to_pod_cgroup(pod, limits));
    }

    pub fn apply_to_container_cgroup(&self, pod: &Pod, container: &Container, resources: &mut LinuxContainerResources) {
        self.managers.iter().for_each(|manager| manager.apply_to_container_cgroup(pod, container, resources));
    }

    pub async fn apply_to_container(
        &self,
        context: ContainerContext<'_>,
        config: &mut ContainerConfig,
    ) -> Result<(), ApplyError> {
        for manager in &self.managers {
            manager.apply_to_container(context, config).await?;
        }
        Ok(())
    }
}
