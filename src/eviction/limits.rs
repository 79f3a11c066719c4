//! Evicts pods that have outgrown their own limits on ephemeral storage. The kernel does not enforce those.

use std::time::Duration;

use futures::future::join_all;
use keelet_model::{Pod, Quantity, STORAGE, VolumeSource};
use tokio::time::{Instant, sleep};

use super::{Evictor, evicted};
use crate::pod::PodSnapshot;
use crate::stats::disks::{Freshness, PodDisks};

const PERIOD: Duration = Duration::from_secs(10);

pub async fn enforce(evictor: &Evictor) {
    if !evictor.config.kubelet.local_storage_capacity_isolation {
        return;
    }
    loop {
        sleep(PERIOD).await;
        let limited = evictor.stats.running_pods().into_iter().filter(|one| has_limits(&one.pod) && !one.is_ending());
        join_all(limited.map(|listing| check(evictor, listing)).collect::<Vec<_>>()).await;
    }
}

async fn check(evictor: &Evictor, listing: PodSnapshot) {
    let disks = &evictor.stats.disks;
    let wanted = Freshness { max_age: PERIOD, deadline: Instant::now() + PERIOD };
    let layers = match listing.pod.containers().any(|(_, one)| one.resources.limits.contains_key(STORAGE)) {
        true => disks.layers(Some(&listing.pod.meta.uid), wanted).await,
        false => Default::default(),
    };
    if let Some((signal, message)) = breach(&listing.pod, &disks.of_pod(&listing, &layers, wanted).await) {
        evictor.evict(&listing, signal, evicted(message));
    }
}

fn has_limits(pod: &Pod) -> bool {
    let of_containers = pod.containers().any(|(_, one)| one.resources.limited().get(STORAGE) > 0);
    !pod.is_critical() && (of_containers || limited_empty_dirs(pod).next().is_some())
}

/// Those in memory are held to their size by their filesystem.
fn limited_empty_dirs(pod: &Pod) -> impl Iterator<Item = (&String, &Quantity)> {
    pod.spec.volumes.iter().filter_map(|volume| match &volume.source {
        VolumeSource::EmptyDir(dir) if dir.medium.is_empty() => {
            Some((&volume.name, dir.size_limit.as_ref().filter(|limit| limit.value() > 0)?))
        }
        _ => None,
    })
}

/// The name of the signal, and the message.
fn breach(pod: &Pod, disks: &PodDisks) -> Option<(&'static str, String)> {
    for (name, limit) in limited_empty_dirs(pod) {
        if disks.volumes.iter().any(|one| one.name == *name && one.local.is_some_and(|used| used.bytes > limit.value()))
        {
            return Some((
                "emptydirfs.limit",
                format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\". "),
            ));
        }
    }
    if let Some(limit) = pod.summed_limit(STORAGE).filter(|limit| disks.ephemeral().bytes > *limit) {
        let message = format!(
            "Pod ephemeral local storage usage exceeds the total limit of containers {}. ",
            Quantity::from_bytes(limit)
        );
        return Some(("ephemeralpodfs.limit", message));
    }
    pod.containers().find_map(|(_, container)| {
        let name = &container.name;
        let limit = container.resources.limits.get(STORAGE)?;
        let used: i64 = [&disks.layers, &disks.logs].iter().filter_map(|by_name| Some(by_name.get(name)?.bytes)).sum();
        let message = format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". ");
        (1..used).contains(&limit.value()).then_some(("ephemeralcontainerfs.limit", message))
    })
}

#[cfg(test)]
mod tests {
    use keelet_host::files::disk_usage::Used;

    use super::*;
    use crate::stats::disks::Volume;

    #[test]
    fn each_limit_has_its_signal() {
        let limited = |name| format!("{{name: {name}, resources: {{limits: {{ephemeral-storage: 100}}}}}}");
        let spec = format!(
            "volumes: [{{name: v, emptyDir: {{sizeLimit: 150}}}}]\ncontainers: [{}, {}]",
            limited("a"),
            limited("b")
        );
        let signal = |layer, log, volume| {
            let used = |bytes| Used { bytes, inodes: 1 };
            let volume = Volume { name: "v".into(), claim: None, space: Default::default(), local: Some(used(volume)) };
            let disks = PodDisks {
                layers: [("a".into(), used(layer))].into(),
                logs: [("a".into(), used(log))].into(),
                volumes: vec![volume],
                files: Used::default(),
            };
            breach(&Pod::sample(&spec), &disks).map_or("", |(signal, _)| signal)
        };
        let found = [signal(50, 50, 100), signal(0, 0, 151), signal(50, 50, 101), signal(50, 51, 0)];
        assert_eq!(found, ["", "emptydirfs.limit", "ephemeralpodfs.limit", "ephemeralcontainerfs.limit"]);
        let hosts = PodDisks { files: Used { bytes: 201, inodes: 1 }, ..PodDisks::default() };
        assert_eq!(breach(&Pod::sample(&spec), &hosts).unwrap().0, "ephemeralpodfs.limit");
    }
}
