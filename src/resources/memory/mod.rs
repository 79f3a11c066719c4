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
use tokio::sync::watch;
use tracing::warn;

pub use self::checkpoint::Block;
use self::checkpoint::MemoryCheckpoint;
use self::state::MemoryState;
use super::checkpoint::Checkpoint;
use super::manager::{AllocationError, ResourceManager, Scope};
use super::topology::{Affinity, TopologyHints};
use crate::metrics::Counter;
use crate::runtime::cri::LinuxContainerResources;
use crate::supervisor;

static REQUESTS: Counter =
    Counter::new("kubelet_memory_manager_pinning_requests_total", "Containers whose memory was to be pinned", &[]);
static ERRORS: Counter =
    Counter::new("kubelet_memory_manager_pinning_errors_total", "Containers whose memory could not be pinned", &[]);

/// Owns the memory assignments and their checkpoint.
pub struct MemoryManager {
    /// The state is `None` under the policy `None`.
    state: watch::Sender<Option<MemoryState>>,
    checkpoint: Checkpoint,
}

impl MemoryManager {
    /// Restores the assignments from the checkpoint, and starts a task that saves each change.
    pub fn new(config: &Config, machine: &Machine) -> io::Result<Arc<Self>> {
        let checkpoint = Checkpoint::new(config.paths.root.join("memory_manager_state"));
        let mut state = None;
        if config.kubelet.memory_manager_policy == MemoryManagerPolicy::Static {
            let restored = checkpoint.load(MemoryCheckpoint::has_valid_checksum)?.unwrap_or_default();
            state = Some(MemoryState::new(&config.kubelet, machine, restored).map_err(io::Error::other)?);
        } else {
            // A kubelet that replaces keelet would refuse to start on the checkpoint of another policy.
            checkpoint.remove()?;
        }
        REQUESTS.with(&[]);
        ERRORS.with(&[]);
        let memory = Arc::new(Self { state: watch::Sender::new(state), checkpoint });
        let manager = memory.clone();
        let mut changes = memory.state.subscribe();
        // The file may still be that of another policy or reservation.
        changes.mark_changed();
        supervisor::spawn_vital("memory checkpoint", async move {
            while changes.changed().await.is_ok() {
                manager.save().await.unwrap_or_else(|error| warn!(%error, "cannot record the pinned memory"));
            }
        });
        Ok(memory)
    }

    /// Checks that [`Self::new`] would accept the settings. It reads and changes no file.
    pub fn check(config: &Config, machine: &Machine) -> io::Result<()> {
        if config.kubelet.memory_manager_policy == MemoryManagerPolicy::Static {
            MemoryState::new(&config.kubelet, machine, MemoryCheckpoint::default()).map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub fn blocks_of(&self, uid: &str, container: &str) -> Vec<Block> {
        self.read(|state| state.blocks_of(uid, container).into())
    }

    /// Returns what each NUMA node has for pods. The list is empty under the policy `None`.
    pub fn allocatable(&self) -> Vec<Block> {
        self.read(MemoryState::allocatable)
    }

    async fn save(&self) -> io::Result<()> {
        if self.state.borrow().is_none() {
            return Ok(());
        }
        self.checkpoint.save(|| self.read(MemoryState::to_json)).await
    }

    fn read<T: Default>(&self, reader: impl FnOnce(&MemoryState) -> T) -> T {
        self.state.borrow().as_ref().map(reader).unwrap_or_default()
    }
}

impl ResourceManager for MemoryManager {
    fn topology_hints(&self, pod: &Pod, scope: Scope) -> Vec<TopologyHints> {
        self.read(|state| state.topology_hints(pod, scope))
    }

    fn allocate(&self, pod: &Pod, container: &Container, affinity: Affinity) -> Result<(), AllocationError> {
        let mut outcome = Ok(false);
        self.state.send_if_modified(|state| {
            outcome = state.as_mut().map_or(Ok(false), |state| state.assign(pod, container, affinity.nodes));
            matches!(outcome, Ok(true))
        });
        REQUESTS.with(&[]).inc_by((!matches!(outcome, Ok(false))).into());
        ERRORS.with(&[]).inc_by(outcome.is_err().into());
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

    /// An empty list leaves the container unconfined.
    fn apply_to_container_cgroup(&self, pod: &Pod, container: &Container, resources: &mut LinuxContainerResources) {
        resources.cpuset_mems = self.read(|state| state.nodes_of(&pod.meta.uid, &container.name).to_string());
    }
}
