//! Evicts pods while the node is under pressure, one at a time, and observes the signals again after each.
//!
//! Each resource has a loop of its own, so that a slow walk of a full disk never delays an eviction for memory.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use keelet_config::{Config, EvictionSignal};
use keelet_host::blocking;
use keelet_host::files::disk_usage::UsedSpace;
use keelet_model::{EPHEMERAL_STORAGE, MEMORY, Quantity, seconds};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::evict::{HARD_EVICTION_GRACE_PERIOD, evict, eviction_failure};
use super::local_storage;
use super::pressure::{PressureMonitor, Resource, Threshold};
use super::ranking::{self, Candidate};
use crate::client::events::EventRecorder;
use crate::gc::images::ImageGarbageCollector;
use crate::pod::{Failure, PodSnapshot, Stage};
use crate::resources::CgroupManager;
use crate::stats::{Freshness, PodStorageUsage, StatsProvider};

/// How long an evicted pod may take to release its resources before the next one is evicted.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);
/// The wait after finding no pod that may be evicted.
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// Chooses and evicts pods. The thresholds are those of the last-known-good configuration.
pub struct EvictionManager {
    pub config: Arc<Config>,
    pub cgroups: Arc<CgroupManager>,
    pub events: EventRecorder,
    pub stats: Arc<StatsProvider>,
    pub monitor: PressureMonitor,
    pub images: Arc<ImageGarbageCollector>,
    pub last_known_good: watch::Receiver<Arc<Config>>,
}

impl EvictionManager {
    /// Runs all eviction loops for as long as keelet does.
    pub async fn run(&self) {
        let loops =
            [Resource::Memory, Resource::Disk, Resource::Pids].map(|resource| self.evict_under_pressure(resource));
        tokio::join!(join_all(loops), local_storage::enforce_limits(&self.config, &self.stats));
    }

    async fn evict_under_pressure(&self, resource: Resource) {
        let mut due_thresholds = self.monitor.due_thresholds.clone();
        let most_urgent = |all: &[Threshold]| all.iter().find(|threshold| threshold.resource() == resource).copied();
        while due_thresholds.wait_for(|all| most_urgent(all).is_some()).await.is_ok() {
            let Some(mut threshold) = most_urgent(&self.monitor.measure().await) else { continue };
            self.events
                .warning("EvictionThresholdMet", format!("Attempting to reclaim {}", resource_name(threshold.signal)));
            if resource == Resource::Disk {
                self.reclaim_node_storage(threshold.signal).await;
                let Some(remaining) = most_urgent(&self.monitor.measure().await) else { continue };
                threshold = remaining;
            }
            let Some(victim) = ranking::choose_victim(self.candidates(threshold.signal).await, threshold.signal) else {
                warn!(signal = threshold.signal.name(), "the node is short, and has no pod that may be evicted");
                sleep(RETRY_DELAY).await;
                continue;
            };
            let limit = seconds(self.last_known_good.borrow().kubelet.eviction_max_pod_grace_period.into());
            let grace = if threshold.is_hard {
                HARD_EVICTION_GRACE_PERIOD
            } else {
                limit.min(victim.snapshot.pod.grace_period()).max(HARD_EVICTION_GRACE_PERIOD)
            };
            let message = eviction_message(&threshold, &victim);
            evict(
                &victim.snapshot,
                &threshold.signal.name(),
                Failure { grace: Some(grace), disruption: Some(message.clone()), ..eviction_failure(message) },
            );

            // The wait for a pod under a soft threshold ends as soon as a hard threshold is met.
            let hard_threshold_met =
                due_thresholds.wait_for(|all| !threshold.is_hard && most_urgent(all).is_some_and(|due| due.is_hard));
            tokio::select! {
                _ = timeout(grace + CLEANUP_TIMEOUT, victim.snapshot.wait_for_stage(Stage::Removed)) => {}
                true = async { hard_threshold_met.await.is_ok() } => {}
            }
        }
    }

    /// Removes the containers and logs of ended pods, and unused images, so that perhaps no pod has to be evicted.
    async fn reclaim_node_storage(&self, signal: EvictionSignal) {
        let mut ended = Vec::new();
        for snapshot in self.stats.pods.all() {
            let is_discarded = snapshot.discard_if_terminal();
            if is_discarded {
                ended.push(snapshot);
            }
        }
        let removals: Vec<_> = ended.iter().map(|snapshot| snapshot.wait_for_stage(Stage::Removed)).collect();
        drop(timeout(CLEANUP_TIMEOUT, join_all(removals)).await);
        if self.filesystem_contents(signal).await.holds_images {
            drop(timeout(4 * CLEANUP_TIMEOUT, self.images.remove_unused()).await);
        }
    }

    async fn filesystem_contents(&self, signal: EvictionSignal) -> FilesystemContents {
        let storage = &self.stats.storage;
        let freshness = eviction_freshness();
        let device = async |path: Option<std::path::PathBuf>| Some(storage.filesystem(path?, freshness).await?.device);
        let store = storage.image_fs_info(freshness).await;
        let root = device(Some(self.config.paths.root.clone())).await;
        let images = device(store.as_ref().map(|store| store.images.clone())).await.or(root.clone());
        let layers = device(store.map(|store| store.layers)).await.or(root.clone());
        let pressured = if matches!(signal, EvictionSignal::ImageFsBytes | EvictionSignal::ImageFsInodes) {
            &images
        } else {
            &root
        };
        FilesystemContents {
            holds_images: *pressured == images,
            holds_layers: *pressured == layers,
            holds_pod_files: *pressured == root,
        }
    }

    /// Returns the pods that may be evicted, each with its usage of the signal's resource.
    async fn candidates(&self, signal: EvictionSignal) -> Vec<Candidate> {
        let pods: Vec<PodSnapshot> =
            self.stats.running_pods().into_iter().filter(|snapshot| !snapshot.pod.is_critical()).collect();
        if !matches!(signal, EvictionSignal::Memory | EvictionSignal::AllocatableMemory | EvictionSignal::Pids) {
            return self.candidates_on_disk(pods, signal).await;
        }
        let cgroups = self.cgroups.clone();
        blocking(move || {
            let of_cgroup = |cgroup: &std::path::Path| match signal {
                EvictionSignal::Pids => cgroups.stats(cgroup).threads(),
                _ => cgroups.stats(cgroup).memory().map(|memory| memory.working_set),
            };
            let measure = |snapshot: PodSnapshot| {
                let of_containers = || {
                    snapshot
                        .running
                        .containers
                        .iter()
                        .filter_map(|container| of_cgroup(container.cgroup.as_ref()?))
                        .sum()
                };
                let used = of_cgroup(&cgroups.pod_path(&snapshot.pod)).unwrap_or_else(of_containers);
                Candidate::new(snapshot, resource_name(signal), used)
            };
            pods.into_iter().map(measure).collect()
        })
        .await
    }

    async fn candidates_on_disk(&self, pods: Vec<PodSnapshot>, signal: EvictionSignal) -> Vec<Candidate> {
        let contents = self.filesystem_contents(signal).await;
        let freshness = eviction_freshness();
        let storage = &self.stats.storage;
        let (layers, logs) = tokio::join!(storage.layers(None, freshness), storage.logs(None, freshness));
        let freshness = eviction_freshness();
        let usage =
            join_all(pods.iter().map(|pod| storage.of_pod(pod, &layers, &logs, freshness)).collect::<Vec<_>>()).await;
        let measure = |(snapshot, usage): (PodSnapshot, PodStorageUsage)| {
            let parts =
                [(contents.holds_layers, usage.in_layers()), (contents.holds_pod_files, usage.outside_layers())];
            let used: UsedSpace = parts.into_iter().filter_map(|(counts, used)| counts.then_some(used)).sum();
            Candidate::new(
                snapshot,
                resource_name(signal),
                if resource_name(signal) == EPHEMERAL_STORAGE { used.bytes } else { used.inodes },
            )
        };
        pods.into_iter().zip(usage).map(measure).collect()
    }
}

/// What is stored on the filesystem that a signal refers to.
struct FilesystemContents {
    holds_images: bool,
    holds_layers: bool,
    holds_pod_files: bool,
}

fn eviction_freshness() -> Freshness {
    Freshness { max_age: Duration::from_secs(1), deadline: Instant::now() + CLEANUP_TIMEOUT }
}

/// Returns the name of a signal's resource, as events and messages give it.
fn resource_name(signal: EvictionSignal) -> &'static str {
    match signal {
        EvictionSignal::Memory | EvictionSignal::AllocatableMemory => MEMORY,
        EvictionSignal::NodeFsBytes | EvictionSignal::ImageFsBytes | EvictionSignal::ContainerFsBytes => {
            EPHEMERAL_STORAGE
        }
        EvictionSignal::NodeFsInodes | EvictionSignal::ImageFsInodes | EvictionSignal::ContainerFsInodes => "inodes",
        EvictionSignal::Pids => "pids",
    }
}

fn eviction_message(threshold: &Threshold, victim: &Candidate) -> String {
    let resource = resource_name(threshold.signal);
    let to_quantity =
        if [MEMORY, EPHEMERAL_STORAGE].contains(&resource) { Quantity::from_bytes } else { Quantity::from_count };
    let [threshold, available, used, requested] =
        [threshold.value, threshold.available.max(0), victim.used, victim.requested].map(to_quantity);
    format!(
        "The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. \
         Pod {} was using {used}, request is {requested}.",
        victim.snapshot.pod.meta.name
    )
}
