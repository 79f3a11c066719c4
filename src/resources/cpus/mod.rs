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
use tracing::warn;

use self::checkpoint::CpuCheckpoint;
use self::state::CpuState;
use super::checkpoint::Checkpoint;
use super::manager::Scope;
use super::topology::{Affinity, TopologyHints};
use super::{AllocationError, CgroupLimits, ResourceManager};
use crate::runtime::cri::LinuxContainerResources;
use crate::supervisor;

/// The value of a CFS quota that means "unlimited".
const NO_QUOTA: i64 = -1;

/// Owns the CPU assignments and their checkpoint.
pub struct CpuManager {
    /// The state is `None` under the policy `none`.
    state: watch::Sender<Option<CpuState>>,
    checkpoint: Checkpoint,
}

impl CpuManager {
    /// Restores the assignments from the checkpoint, and starts a task that saves each change.
    pub fn new(config: &Config, machine: &Machine) -> io::Result<Arc<Self>> {
        let mut state = None;
        let checkpoint = Checkpoint::new(config.paths.root.join("cpu_manager_state"));
        if config.kubelet.cpu_manager_policy == CpuManagerPolicy::Static {
            let restored = checkpoint.load(CpuCheckpoint::has_valid_checksum)?.unwrap_or_default();
            state = Some(CpuState::new(&config.kubelet, machine.topology.clone(), restored).map_err(io::Error::other)?);
        } else {
            // A kubelet that replaces keelet would refuse to start on the checkpoint of another policy.
            checkpoint.remove()?;
        }
        let cpus = Arc::new(Self { state: watch::Sender::new(state), checkpoint });
        let manager = cpus.clone();
        let mut changes = cpus.changes();
        supervisor::spawn_vital("CPU checkpoint", async move {
            metrics::update(changes.borrow().as_ref());
            while changes.changed().await.is_ok() {
                metrics::update(changes.borrow().as_ref());
                manager.save().await.unwrap_or_else(|error| warn!(%error, "cannot record the exclusive CPUs"));
            }
        });
        Ok(cpus)
    }

    /// Checks that [`Self::new`] would accept the settings. It reads and changes no file.
    pub fn check(config: &Config, machine: &Machine) -> io::Result<()> {
        if config.kubelet.cpu_manager_policy == CpuManagerPolicy::Static {
            CpuState::new(&config.kubelet, machine.topology.clone(), CpuCheckpoint::default())
                .map_err(io::Error::other)?;
        }
        Ok(())
    }

    async fn save(&self) -> io::Result<()> {
        if !self.is_static() {
            return Ok(());
        }
        self.checkpoint.save(|| self.read(CpuState::to_json)).await
    }

    /// Notifies of each change of the assignments, after which containers in the shared pool need a new cpuset.
    pub fn changes(&self) -> watch::Receiver<Option<CpuState>> {
        self.state.subscribe()
    }

    fn is_static(&self) -> bool {
        self.state.borrow().is_some()
    }

    /// Returns a container's exclusive CPUs, if it has any.
    pub fn exclusive(&self, uid: &str, container: &str) -> Option<CpuSet> {
        self.read(|state| state.assignments.get(uid)?.get(container).cloned())
    }

    /// Returns all CPUs that can be exclusive. The set is empty under the policy `none`.
    pub fn allocatable(&self) -> CpuSet {
        self.read(CpuState::allocatable)
    }

    fn read<T: Default>(&self, reader: impl FnOnce(&CpuState) -> T) -> T {
        self.state.borrow().as_ref().map(reader).unwrap_or_default()
    }
}

impl ResourceManager for CpuManager {
    fn topology_hints(&self, pod: &Pod, scope: Scope) -> Vec<TopologyHints> {
        self.read(|state| state.topology_hints(pod, scope)).into_iter().collect()
    }

    fn allocate(&self, pod: &Pod, container: &Container, affinity: Affinity) -> Result<(), AllocationError> {
        let mut outcome = Ok(false);
        self.state.send_if_modified(|state| {
            outcome = state.as_mut().map_or(Ok(false), |state| state.assign(pod, container, affinity.nodes));
            matches!(outcome, Ok(true))
        });
        metrics::count_allocation(&outcome);
        outcome.map(drop)
    }

    fn has_allocations(&self, uid: &str) -> bool {
        self.read(|state| state.assignments.contains_key(uid))
    }

    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        self.state.send_if_modified(|state| state.as_mut().is_some_and(|state| state.release_except(is_kept)));
    }

    fn checkpoint(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.save())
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
            None => resources.cpuset_cpus = self.read(CpuState::shared).to_string(),
        }
    }
}
