//! The sources that all statistics are read from, and the samples from which CPU usage rates are computed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::Config;
use keelet_host::lock;
use keelet_host::machine::Machine;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::runtime_usage::{RuntimeUsage, UsageByContainer};
use super::storage::{PREFETCH_PERIOD, StorageStats};
use crate::pod::{PodSnapshot, PodStore};
use crate::resources::CgroupManager;
use crate::runtime::Runtime;
use crate::volume::VolumeManager;

/// A rate over a shorter interval would be mostly noise.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLE_LIFETIME: Duration = Duration::from_secs(600);
/// A little more than a minute, which is the longest of the usual scrape intervals.
const PREFETCH_LIFETIME: Duration = Duration::from_secs(70);

/// Provides the statistics. Each endpoint's method is in the file that is named after the endpoint.
pub struct StatsProvider {
    pub(super) config: Arc<Config>,
    pub(super) machine: Arc<Machine>,
    pub(super) cgroups: Arc<CgroupManager>,
    pub(crate) pods: PodStore,
    pub(crate) storage: StorageStats,
    runtime_usage: RuntimeUsage,
    /// Signalled at each request for the full summary.
    pub(super) summary_requests: watch::Sender<()>,
    /// The latest sample of each cgroup, keyed by its path, and of each container without one, keyed by its id.
    cpu_samples: Mutex<HashMap<PathBuf, CpuSample>>,
}

#[derive(Clone, Copy)]
struct CpuSample {
    at: Timestamp,
    nanos: i64,
    nano_cores: i64,
}

impl StatsProvider {
    pub fn new(
        config: Arc<Config>,
        machine: Arc<Machine>,
        cgroups: Arc<CgroupManager>,
        runtime: Runtime,
        volumes: Arc<VolumeManager>,
        pods: PodStore,
    ) -> Arc<Self> {
        Arc::new(Self {
            runtime_usage: RuntimeUsage::new(runtime.clone()),
            storage: StorageStats::new(config.clone(), runtime, volumes, pods.clone()),
            summary_requests: watch::Sender::default(),
            cpu_samples: Mutex::default(),
            config,
            machine,
            cgroups,
            pods,
        })
    }

    /// Keeps the runtime's figures current while the summary is being scraped, because the runtime takes much longer
    /// to give them than keelet takes for all the rest. It never returns.
    pub async fn prefetch_while_scraped(self: Arc<Self>) {
        let mut requests = self.summary_requests.subscribe();
        while requests.changed().await.is_ok() {
            let mut last_request = Instant::now();
            while last_request.elapsed() < PREFETCH_LIFETIME {
                sleep(PREFETCH_PERIOD).await;
                self.storage.prefetch().await;
                if requests.borrow_and_update().has_changed() {
                    last_request = Instant::now();
                }
            }
        }
    }

    /// Returns the pods that have a sandbox.
    pub(crate) fn running_pods(&self) -> Vec<PodSnapshot> {
        self.pods.all().into_iter().filter(|snapshot| snapshot.running.sandbox.is_some()).collect()
    }

    /// Returns the usage of those containers of `pods` that have no cgroup.
    pub(super) async fn usage_from_runtime(&self, pods: &[PodSnapshot]) -> UsageByContainer {
        self.runtime_usage.of(pods, self.storage.scrape_freshness()).await
    }

    /// Returns a process in the network namespace of a pod. CRI-O's sandboxes have none of their own.
    pub(super) fn network_pid(&self, snapshot: &PodSnapshot) -> Option<i32> {
        let running = &snapshot.running;
        running.sandbox.iter().chain(&running.containers).find_map(|container| {
            let cgroup = container.cgroup.as_ref()?;
            container.pid.or_else(|| self.cgroups.stats(cgroup).processes()?.first().copied())
        })
    }

    /// Returns the usage in nanocores since the previous call, given the total CPU time. The first call gives the mean
    /// since `start`.
    pub(super) fn nano_cores(&self, key: &Path, nanos: i64, start: Timestamp, now: Timestamp) -> i64 {
        let mut samples = lock(&self.cpu_samples);
        let last = samples.entry(key.into()).or_insert(CpuSample { at: start, nanos: 0, nano_cores: 0 });
        let interval = now.duration_since(last.at);
        if interval.unsigned_abs() >= MIN_SAMPLE_INTERVAL {
            let nano_cores = ((nanos - last.nanos) as f64 / interval.as_secs_f64()).max(0.0) as i64;
            *last = CpuSample { at: now, nanos, nano_cores };
        }
        last.nano_cores
    }

    pub(super) fn forget_old_samples(&self, now: Timestamp) {
        lock(&self.cpu_samples).retain(|_, sample| sample.at + SAMPLE_LIFETIME > now);
    }
}
