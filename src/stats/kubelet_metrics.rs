//! Renders the part of `/metrics` that is read at each scrape instead of being kept in the registry.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;

use super::exposition::{Exposition, Labels};
use super::process_metrics::process_metrics;
use super::{StatsProvider, pod_counts};
use crate::problems;

impl StatsProvider {
    /// Returns the build information, the counts of pods, and the usage of keelet and of claims, as Prometheus text.
    pub async fn kubelet_metrics(self: Arc<Self>) -> String {
        let mut text = Exposition::default();
        let no_labels = Labels::default();
        let config = &self.config;
        text.add("kubelet_node_name", &Labels::of([("node", &config.node_name)]), Some(1));
        text.add("kubelet_cgroup_version", &no_labels, Some(if self.cgroups.is_v2() { 2 } else { 1 }));

        pod_counts::add(&mut text, &self.pods.all_including_removed());
        for of_kind in problems::current().chunk_by(|one, other| one.reason == other.reason) {
            let reason = format!("{:?}", of_kind[0].reason);
            text.add("keelet_problems", &Labels::of([("reason", &reason)]), Some(of_kind.len()));
        }

        let running = self.running_pods();
        let freshness = self.storage.scrape_freshness();
        let logs = self.storage.logs(None, freshness).await;
        for snapshot in &running {
            let meta = &snapshot.pod.meta;
            let pod = Labels::of([("namespace", &meta.namespace), ("pod", &meta.name), ("uid", &meta.uid)]);
            for (container, used) in logs.get(&meta.uid).into_iter().flatten() {
                text.add(
                    "kubelet_container_log_filesystem_used_bytes",
                    &pod.and("container", container),
                    Some(used.bytes),
                );
            }
        }

        // Several pods can share a claim, which gets one row.
        let freshness = self.storage.scrape_freshness();
        let volumes =
            running.iter().map(|snapshot| self.storage.volumes(snapshot, freshness, |volume| volume.claim.is_some()));
        let volumes = join_all(volumes.collect::<Vec<_>>()).await.into_iter().flatten();
        for ((namespace, name), fs_stats) in
            BTreeMap::from_iter(volumes.filter_map(|volume| Some((volume.claim?, volume.fs_stats))))
        {
            let claim = Labels::of([("namespace", &namespace), ("persistentvolumeclaim", &name)]);
            text.add("kubelet_volume_stats_capacity_bytes", &claim, fs_stats.bytes.map(|bytes| bytes.capacity));
            text.add("kubelet_volume_stats_available_bytes", &claim, fs_stats.bytes.map(|bytes| bytes.available));
            text.add("kubelet_volume_stats_used_bytes", &claim, fs_stats.bytes.map(|bytes| bytes.used));
            text.add("kubelet_volume_stats_inodes", &claim, fs_stats.inodes.map(|inodes| inodes.capacity));
            text.add("kubelet_volume_stats_inodes_free", &claim, fs_stats.inodes.map(|inodes| inodes.available));
            text.add("kubelet_volume_stats_inodes_used", &claim, fs_stats.inodes.map(|inodes| inodes.used));
        }
        text.finish() + &process_metrics(config.release()).await
    }
}
