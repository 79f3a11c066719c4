//! Reads the current value of each eviction signal.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::{Config, EvictionSignal};
use keelet_host::machine;
use keelet_host::machine::{Availability, Machine};
use tokio::sync::watch;
use tokio::time::sleep;

use super::thresholds::Observations;
use crate::resources::CgroupManager;
use crate::runtime::Runtime;
use crate::supervisor;

/// How long keelet's start waits for the path of the image filesystem, and how often the runtime is asked for it.
const LOOKUP_PERIOD: Duration = Duration::from_secs(10);

/// The sources of the eviction signals.
pub struct Observer {
    pub config: Arc<Config>,
    machine: Arc<Machine>,
    pub cgroups: Arc<CgroupManager>,
    image_path: watch::Receiver<Option<PathBuf>>,
}

impl Observer {
    pub async fn new(
        config: Arc<Config>,
        machine: Arc<Machine>,
        cgroups: Arc<CgroupManager>,
        runtime: Runtime,
    ) -> Self {
        Self { config, machine, cgroups, image_path: watch_image_path(runtime).await }
    }

    /// Returns the cgroup whose memory a signal measures.
    pub fn cgroup_of(&self, signal: EvictionSignal) -> PathBuf {
        if signal == EvictionSignal::AllocatableMemory {
            self.cgroups.qos_paths().swap_remove(0)
        } else {
            PathBuf::new()
        }
    }

    /// Reads all signals, and leaves out those that cannot be measured. It blocks.
    pub fn observe(&self) -> Observations {
        let mut observations = Observations::new();
        let node_memory = self.machine.memory_bytes;
        let remaining = |capacity: i64, used: i64| Availability { available: capacity - used, capacity };
        for signal in [EvictionSignal::Memory, EvictionSignal::AllocatableMemory] {
            let cgroup = self.cgroup_of(signal);
            observations.extend(
                self.cgroups.stats(&cgroup).memory().map(|used| (signal, remaining(node_memory, used.working_set))),
            );
        }
        observations
            .extend(machine::task_count().map(|used| (EvictionSignal::Pids, remaining(self.machine.max_pids, used))));
        let disks = [
            (Some(self.config.paths.root.clone()), EvictionSignal::NodeFsBytes, EvictionSignal::NodeFsInodes),
            (self.image_path.borrow().clone(), EvictionSignal::ImageFsBytes, EvictionSignal::ImageFsInodes),
        ];
        for (path, bytes, inodes) in disks {
            if let Some(Ok(disk)) = path.as_deref().map(machine::filesystem_stats) {
                observations.extend([(bytes, disk.bytes), (inodes, disk.inodes)]);
            }
        }
        observations
    }
}

/// Finds where the runtime keeps its images. If the runtime cannot tell at once, a task keeps asking.
async fn watch_image_path(runtime: Runtime) -> watch::Receiver<Option<PathBuf>> {
    let (sender, mut path) = watch::channel(None);
    supervisor::spawn("image filesystem lookup", async move {
        while sender.borrow().is_none() {
            sender.send_replace(runtime.image_fs_info().await.ok().map(|store| store.images));
            sleep(LOOKUP_PERIOD).await;
        }
    });
    drop(tokio::time::timeout(LOOKUP_PERIOD, path.changed()).await);
    path
}
