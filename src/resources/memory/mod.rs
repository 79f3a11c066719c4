//! The memory manager. Under the policy `Static`, each container of a Guaranteed pod gets its memory and huge pages from
//! as few NUMA nodes as possible.

mod checkpoint;
mod state;

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use keelet_config::{Config, MemoryManagerPolicy};
use keelet_host::machine::Machine;
use keelet_model::{Container, Pod};

pub use self::checkpoint::Block;
use self::checkpoint::MemoryCheckpoint;
use self::state::MemoryState;
use super::checkpoint::Checkpoint;
use super::manager::{AllocationError, ResourceManager, Scope};
use super::static_policy::{PolicyState, StaticPolicy};
use super::topology::{Affinity, TopologyHints};
use crate::metrics::Counter;
use crate::runtime::cri::LinuxContainerResources;

static REQUESTS: Counter =
    Counter::new("kubelet_memory_manager_pinning_requests_total", "Containers whose memory was to be pinned", &[]);
static ERRORS: Counter =
    Counter::new("kubelet_memory_manager_pinning_errors_total", "Containers whose memory could not be pinned", &[]);

/// Owns the memory assignments and their checkpoint.
pub struct MemoryManager {
    policy: Arc<StaticPolicy<MemoryState>>,
}

impl PolicyState for MemoryState {
    const TASK: &'static str = "memory checkpoint";

    fn counters() -> [&'static Counter; 2] {
        [&REQUESTS, &ERRORS]
    }

    fn to_json(&self) -> String {
        serde_json::json!(self.checkpoint()).to_string()
    }
}

impl MemoryManager {
    /// Restores the assignments from the checkpoint.
    pub fn new(config: &Config, machine: &Machine) -> io::Result<Arc<Self>> {
        let checkpoint = Checkpoint::new(config.paths.root.join("memory_manager_state"));
        let mut state = None;
        if config.kubelet.memory_manager_policy == MemoryManagerPolicy::Static {
            let restored = checkpoint.load(MemoryCheckpoint::has_valid_checksum)?.unwrap_or_default();
            state = Some(MemoryState::new(&config.kubelet, machine, restored).map_err(io::Error::other)?);
        }
        Ok(Arc::new(Self { policy: StaticPolicy::start(state, checkpoint)? }))
    }

    /// Checks that [`Self::new`] would accept the settings. It reads and changes no file.
    pub fn check(config: &Config, machine: &Machine) -> io::Result<()> {
        if config.kubelet.memory_manager_policy == MemoryManagerPolicy::Static {
            MemoryState::new(&config.kubelet, machine, MemoryCheckpoint::default()).map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub fn blocks_of(&self, uid: &str, container: &str) -> Vec<Block> {
        self.policy.read(|state| state.blocks_of(uid, container).into())
    }

    /// Returns what each NUMA node has for pods. The list is empty under the policy `None`.
    pub fn allocatable(&self) -> Vec<Block> {
        self.policy.read(MemoryState::allocatable)
    }
}

impl ResourceManager for MemoryManager {
    fn topology_hints(&self, pod: &Pod, scope: Scope) -> Vec<TopologyHints> {
        self.policy.read(|state| state.topology_hints(pod, scope))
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

    /// An empty list leaves the container unconfined.
    fn apply_to_container_cgroup(&self, pod: &Pod, container: &Container, resources: &mut LinuxContainerResources) {
        resources.cpuset_mems = self.policy.read(|state| state.nodes_of(&pod.meta.uid, &container.name).to_string());
    }
}
