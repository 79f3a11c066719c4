//! Evicts pods that exceed their own limits on ephemeral storage, which the kernel does not enforce.

use std::time::Duration;

use futures::future::join_all;
use keelet_config::Config;
use keelet_model::{EPHEMERAL_STORAGE, Pod, Quantity, VolumeSource};
use tokio::time::{Instant, sleep};

use super::evict::{evict, eviction_failure};
use crate::pod::PodSnapshot;
use crate::stats::{Freshness, PodStorageUsage, StatsProvider};

const PERIOD: Duration = Duration::from_secs(10);

/// Checks the pods periodically. It returns at once if `localStorageCapacityIsolation` is off.
pub async fn enforce_limits(config: &Config, stats: &StatsProvider) {
    if !config.kubelet.local_storage_capacity_isolation {
        return;
    }
    loop {
        sleep(PERIOD).await;
        let limited =
            stats.running_pods().into_iter().filter(|snapshot| has_limits(&snapshot.pod) && !snapshot.has_failure());
        join_all(limited.map(|snapshot| check(stats, snapshot)).collect::<Vec<_>>()).await;
    }
}

async fn check(stats: &StatsProvider, snapshot: PodSnapshot) {
    let storage = &stats.storage;
    let freshness = Freshness { max_age: PERIOD, deadline: Instant::now() + PERIOD };
    let layers = match snapshot
        .pod
        .containers()
        .any(|(_, container)| container.resources.limits.contains_key(EPHEMERAL_STORAGE))
    {
        true => storage.layers(Some(&snapshot.pod.meta.uid), freshness).await,
        false => Default::default(),
    };
    let logs = storage.logs(Some(&snapshot.pod.meta.uid), freshness).await;
    let usage = storage.of_pod(&snapshot, &layers, &logs, freshness).await;
    if let Some((signal, message)) = exceeded_limit(&snapshot.pod, &usage) {
        evict(&snapshot, signal, eviction_failure(message));
    }
}

fn has_limits(pod: &Pod) -> bool {
    let of_containers = pod.containers().any(|(_, container)| container.resources.limited().get(EPHEMERAL_STORAGE) > 0);
    !pod.is_critical() && (of_containers || limited_empty_dirs(pod).next().is_some())
}

/// Returns the emptyDirs on disk that have a `sizeLimit`. Those in memory are limited by their filesystem.
fn limited_empty_dirs(pod: &Pod) -> impl Iterator<Item = (&String, &Quantity)> {
    pod.spec.volumes.iter().filter_map(|volume| match &volume.source {
        VolumeSource::EmptyDir(dir) if dir.medium.is_empty() => {
            Some((&volume.name, dir.size_limit.as_ref().filter(|limit| limit.value() > 0)?))
        }
        _ => None,
    })
}

/// Returns the eviction signal and the message for the first limit that the pod exceeds.
fn exceeded_limit(pod: &Pod, usage: &PodStorageUsage) -> Option<(&'static str, String)> {
    for (name, limit) in limited_empty_dirs(pod) {
        if usage
            .volumes
            .iter()
            .any(|volume| volume.name == *name && volume.local.is_some_and(|used| used.bytes > limit.value()))
        {
            return Some((
                "emptydirfs.limit",
                format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\". "),
            ));
        }
    }
    if let Some(limit) = pod.sum_of_container_limits(EPHEMERAL_STORAGE).filter(|limit| usage.ephemeral().bytes > *limit)
    {
        let message = format!(
            "Pod ephemeral local storage usage exceeds the total limit of containers {}. ",
            Quantity::from_bytes(limit)
        );
        return Some(("ephemeralpodfs.limit", message));
    }
    pod.containers().find_map(|(_, container)| {
        let name = &container.name;
        let limit = container.resources.limits.get(EPHEMERAL_STORAGE)?;
        let used: i64 = [&usage.layers, &usage.logs].iter().filter_map(|by_name| Some(by_name.get(name)?.bytes)).sum();
        let message = format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". ");
        (1..used).contains(&limit.value()).then_some(("ephemeralcontainerfs.limit", message))
    })
}

#[cfg(test)]
mod tests {
    use keelet_host::files::disk_usage::UsedSpace;

    use super::*;
    use crate::stats::VolumeUsage;

    #[test]
    fn each_limit_has_its_signal() {
        let limited = |name| format!("{{name: {name}, resources: {{limits: {{ephemeral-storage: 100}}}}}}");
        let spec = format!(
            "volumes: [{{name: v, emptyDir: {{sizeLimit: 150}}}}]\ncontainers: [{}, {}]",
            limited("a"),
            limited("b")
        );
        let signal = |layer, log, volume| {
            let used = |bytes| UsedSpace { bytes, inodes: 1 };
            let volume =
                VolumeUsage { name: "v".into(), claim: None, fs_stats: Default::default(), local: Some(used(volume)) };
            let usage = PodStorageUsage {
                layers: [("a".into(), used(layer))].into(),
                logs: [("a".into(), used(log))].into(),
                volumes: vec![volume],
                files: UsedSpace::default(),
            };
            exceeded_limit(&Pod::sample(&spec), &usage).map_or("", |(signal, _)| signal)
        };
        let found = [signal(50, 50, 100), signal(0, 0, 151), signal(50, 50, 101), signal(50, 51, 0)];
        assert_eq!(found, ["", "emptydirfs.limit", "ephemeralpodfs.limit", "ephemeralcontainerfs.limit"]);
        let hosts = PodStorageUsage { files: UsedSpace { bytes: 201, inodes: 1 }, ..PodStorageUsage::default() };
        assert_eq!(exceeded_limit(&Pod::sample(&spec), &hosts).unwrap().0, "ephemeralpodfs.limit");
    }
}
