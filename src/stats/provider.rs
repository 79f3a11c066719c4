//! The sources that all statistics are read from, and the samples from which CPU usage rates are computed.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::Config;
use keelet_host::lock;
use keelet_host::machine::Machine;

use super::storage::StorageStats;
use crate::pod::{PodSnapshot, PodStore};
use crate::resources::{CgroupManager, CgroupStats};
use crate::runtime::Runtime;
use crate::volume::VolumeManager;

/// A rate over a shorter interval would be mostly noise.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLE_LIFETIME: Duration = Duration::from_secs(600);

/// Provides the statistics. Each endpoint's method is in the file that is named after the endpoint.
pub struct StatsProvider {
    pub(super) config: Arc<Config>,
    pub(super) machine: Arc<Machine>,
    pub(super) cgroups: Arc<CgroupManager>,
    pub(crate) pods: PodStore,
    pub(crate) storage: StorageStats,
    /// The latest sample of each cgroup, keyed by its path.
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
            storage: StorageStats::new(config.clone(), runtime, volumes),
            cpu_samples: Mutex::default(),
            config,
            machine,
            cgroups,
            pods,
        })
    }

    /// Returns the pods that have a sandbox.
    pub(crate) fn running_pods(&self) -> Vec<PodSnapshot> {
        self.pods.all().into_iter().filter(|snapshot| snapshot.running.sandbox.is_some()).collect()
    }

    /// Returns a cgroup's total CPU time in nanoseconds, and its usage in nanocores since the previous call. The first
    /// call gives the mean since `start`.
    pub(super) fn cpu_usage(&self, cgroup_stats: CgroupStats, start: Timestamp, now: Timestamp) -> Option<(i64, i64)> {
        let nanos = cgroup_stats.cpu_nanos()?;
        let mut samples = lock(&self.cpu_samples);
        let last =
            samples.entry(cgroup_stats.cgroup.into()).or_insert(CpuSample { at: start, nanos: 0, nano_cores: 0 });
        let interval = now.duration_since(last.at);
        if interval.unsigned_abs() >= MIN_SAMPLE_INTERVAL {
            let nano_cores = ((nanos - last.nanos) as f64 / interval.as_secs_f64()).max(0.0) as i64;
            *last = CpuSample { at: now, nanos, nano_cores };
        }
        Some((nanos, last.nano_cores))
    }

    pub(super) fn forget_old_samples(&self, now: Timestamp) {
        lock(&self.cpu_samples).retain(|_, sample| sample.at + SAMPLE_LIFETIME > now);
    }
}
