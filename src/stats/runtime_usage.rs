//! Asks the runtime for the usage of containers that have no cgroup on the node, as under Kata or gVisor.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::measurement_cache::{Freshness, MeasurementCache};
use crate::pod::PodSnapshot;
use crate::resources::MemoryStats;
use crate::runtime::{Runtime, cri};

/// Keyed by container id.
pub type UsageByContainer = BTreeMap<String, Usage>;

#[derive(Clone, Copy)]
pub struct Usage {
    pub cpu_nanos: i64,
    pub memory: MemoryStats,
}

pub struct RuntimeUsage {
    runtime: Runtime,
    /// Keyed by pod UID, so that a virtual machine that hangs costs only its own figures.
    by_pod: MeasurementCache<String, Arc<[(String, Usage)]>>,
}

impl RuntimeUsage {
    pub fn new(runtime: Runtime) -> Self {
        Self { runtime, by_pod: MeasurementCache::default() }
    }

    /// On a node where every container has a cgroup, this asks nothing.
    pub async fn of(&self, pods: &[PodSnapshot], freshness: Freshness) -> UsageByContainer {
        let freshness = Freshness { max_age: Duration::from_secs(1), ..freshness };
        let lacking =
            pods.iter().filter(|pod| pod.running.containers.iter().any(|container| container.cgroup.is_none()));
        let answers = lacking.map(|snapshot| {
            let runtime = self.runtime.clone();
            let uid = snapshot.pod.meta.uid.clone();
            self.by_pod.get(uid.clone(), freshness, async move {
                Some(runtime.list_container_stats(Some(&uid)).await.ok()?.into_iter().filter_map(usage_in).collect())
            })
        });
        join_all(answers.collect::<Vec<_>>()).await.iter().flatten().flat_map(|of_pod| of_pod.iter().cloned()).collect()
    }
}

fn usage_in(stats: cri::ContainerStats) -> Option<(String, Usage)> {
    let reported = stats.memory?;
    let or_zero = |number: Option<cri::UInt64Value>| number.unwrap_or_default().value;
    let memory = MemoryStats {
        working_set: reported.working_set_bytes?.value,
        usage: or_zero(reported.usage_bytes),
        rss: or_zero(reported.rss_bytes),
        page_faults: or_zero(reported.page_faults),
        major_page_faults: or_zero(reported.major_page_faults),
        ..MemoryStats::default()
    };
    Some((stats.attributes?.id, Usage { cpu_nanos: stats.cpu?.usage_core_nano_seconds?.value, memory }))
}
