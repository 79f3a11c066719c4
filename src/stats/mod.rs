//! Statistics of the node and its pods. Nothing is collected until someone asks.

mod cached;
mod cadvisor;
pub mod disks;
mod exposition;
mod metrics;
mod sandbox_files;
mod summary;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::Config;
use keelet_host::lock;
use keelet_host::machine::Machine;

use crate::pod::{PodSnapshot, PodStore};
use crate::resources::{CgroupManager, CgroupStats};
use crate::runtime::Runtime;
use crate::volume::Volumes;

/// A rate over less than this would be noise.
const SHORTEST_SPAN: Duration = Duration::from_secs(1);
const SAMPLES_KEPT_FOR: Duration = Duration::from_secs(600);

pub struct Stats {
    config: Arc<Config>,
    machine: Arc<Machine>,
    cgroups: Arc<CgroupManager>,
    pub(super) pods: PodStore,
    pub(super) disks: disks::Disks,
    cpu_samples: Mutex<HashMap<PathBuf, CpuSample>>,
}

#[derive(Clone, Copy)]
struct CpuSample {
    at: Timestamp,
    nanos: i64,
    nano_cores: i64,
}

impl Stats {
    pub fn new(
        config: Arc<Config>,
        machine: Arc<Machine>,
        cgroups: Arc<CgroupManager>,
        runtime: Runtime,
        volumes: Arc<Volumes>,
        pods: PodStore,
    ) -> Arc<Self> {
        Arc::new(Self {
            disks: disks::Disks::new(config.clone(), runtime, volumes),
            cpu_samples: Mutex::default(),
            config,
            machine,
            cgroups,
            pods,
        })
    }

    /// The pods that have a sandbox.
    pub(super) fn running_pods(&self) -> Vec<PodSnapshot> {
        self.pods.all().into_iter().filter(|listing| listing.running.sandbox.is_some()).collect()
    }

    /// The CPU time so far, and its rate since the last question. The first answer is the mean since `start`.
    fn cpu_of(&self, gauge: CgroupStats, start: Timestamp, now: Timestamp) -> Option<(i64, i64)> {
        let nanos = gauge.cpu_nanos()?;
        let mut samples = lock(&self.cpu_samples);
        let last = samples.entry(gauge.cgroup.into()).or_insert(CpuSample { at: start, nanos: 0, nano_cores: 0 });
        let span = now.duration_since(last.at);
        if span.unsigned_abs() >= SHORTEST_SPAN {
            let nano_cores = ((nanos - last.nanos) as f64 / span.as_secs_f64()).max(0.0) as i64;
            *last = CpuSample { at: now, nanos, nano_cores };
        }
        Some((nanos, last.nano_cores))
    }

    fn forget_old_samples(&self, now: Timestamp) {
        lock(&self.cpu_samples).retain(|_, sample| sample.at + SAMPLES_KEPT_FOR > now);
    }
}
