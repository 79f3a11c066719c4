//! The CPU manager. Under the static policy, containers of Guaranteed pods that request whole CPUs get exclusive ones,
//! and all other containers share the rest.

mod checkpoint;
mod metrics;
mod selection;
mod state;

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use keelet_config::{Config, CpuManagerPolicy};
use keelet_host::machine::Machine;
use keelet_host::machine::cpus::CpuSet;
use keelet_model::{Container, Pod};
use tokio::sync::watch;

use self::checkpoint::CpuCheckpoint;
use self::state::CpuState;
use super::checkpoint::Checkpoint;
use super::manager::Scope;
use super::static_policy::{PolicyState, StaticPolicy};
use super::topology::{Affinity, TopologyHints};
use super::{AllocationError, CgroupLimits, ResourceManager};
use crate::metrics::Counter;
use crate::runtime::cri::LinuxContainerResources;

/// The value of a CFS quota that means "unlimited".
const NO_QUOTA: i64 = -1;

/// Owns the CPU assignments and their checkpoint.
pub struct CpuManager {
    policy: Arc<StaticPolicy<CpuState>>,
}

impl PolicyState for CpuState {
    const TASK: &'static str = "CPU checkpoint";

    fn counters() -> [&'static Counter; 2] {
        [&metrics::REQUESTS, &metrics::ERRORS]
    }

    fn to_json(&self) -> String {
        serde_json::json!(self.checkpoint()).to_string()
    }

    fn update_gauges(state: Option<&Self>) {
        metrics::update(state);
    }
}

impl CpuManager {
    /// Restores the assignments from the checkpoint.
    pub fn new(config: &Config, machine: &Machine) -> io::Result<Arc<Self>> {
        let checkpoint = Checkpoint::new(config.paths.root.join("cpu_manager_state"));
        let mut state = None;
        if config.kubelet.cpu_manager_policy == CpuManagerPolicy::Static {
            let restored = checkpoint.load(CpuCheckpoint::has_valid_checksum)?.unwrap_or_default();
            state = Some(CpuState::new(&config.kubelet, machine.topology.clone(), restored).map_err(io::Error::other)?);
        }
        Ok(Arc::new(Self { policy: StaticPolicy::start(state, checkpoint)? }))
    }

    /// Checks that [`Self::new`] would accept the settings. It reads and changes no file.
    pub fn check(config: &Config, machine: &Machine) -> io::Result<()> {
        if config.kubelet.cpu_manager_policy == CpuManagerPolicy::Static {
            CpuState::new(&config.kubelet, machine.topology.clone(), CpuCheckpoint::default())
                .map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Notifies of each change of the assignments, after which containers in the shared pool need a new cpuset.
    pub fn changes(&self) -> watch::Receiver<Option<CpuState>> {
        self.policy.changes()
    }

    /// Returns a container's exclusive CPUs, if it has any.
    pub fn exclusive(&self, uid: &str, container: &str) -> Option<CpuSet> {
        self.policy.read(|state| state.assignments.get(uid)?.get(container).cloned())
    }

    /// Returns all CPUs that can be exclusive. The set is empty under the policy `none`.
    pub fn allocatable(&self) -> CpuSet {
        self.policy.read(CpuState::allocatable)
    }
}

impl ResourceManager for CpuManager {
    fn topology_hints(&self, pod: &Pod, scope: Scope) -> Vec<TopologyHints> {
        self.policy.read(|state| state.topology_hints(pod, scope)).into_iter().collect()
    }

    fn allocate(&self, pod: &Pod, container: &Container, affinity: Affinity) -> Result<(), AllocationError> {
        self.policy.allocate(|state| state.assign(pod, container, affinity.nodes))
    }

    fn has_allocations(&self, uid: &str) -> bool {
        self.policy.read(|state| state.assignments.contains_key(uid))
    }

    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        self.policy.modify(|state| state.release_except(is_kept));
    }

    fn checkpoint(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.policy.save())
    }

    /// A pod with exclusive CPUs gets no CFS quota, which would only throttle it.
    fn apply_to_pod_cgroup(&self, pod: &Pod, limits: &mut CgroupLimits) {
        if self.has_allocations(&pod.meta.uid) {
            limits.cpu_quota = None;
        }
    }

    /// Under the policy `none`, the cpuset is empty, which leaves the container unconfined.
    fn apply_to_container_cgroup(&self, pod: &Pod, container: &Container, resources: &mut LinuxContainerResources) {
        match self.exclusive(&pod.meta.uid, &container.name) {
            Some(cpus) => {
                resources.cpuset_cpus = cpus.to_string();
                resources.cpu_quota = NO_QUOTA;
            }
            None => resources.cpuset_cpus = self.policy.read(CpuState::shared).to_string(),
        }
    }
}
