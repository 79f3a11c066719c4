//! Renders the part of `/metrics` that is read at each scrape instead of being kept in the registry.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use keelet_host::{blocking, machine, process};

use super::StatsProvider;
use super::exposition::{Exposition, Labels};

impl StatsProvider {
    /// Returns the build information, the counts of pods, and the usage of keelet and of claims, as Prometheus text.
    pub async fn kubelet_metrics(self: Arc<Self>) -> String {
        let mut text = Exposition::default();
        let no_labels = Labels::default();
        let config = &self.config;
        let platform = format!("linux/{}", machine::architecture());
        let build = [
            ("compiler", "rustc"),
            ("git_version", &config.release().kubelet_version()),
            ("major", "1"),
            ("minor", &config.release().minor().to_string()),
            ("platform", &platform),
        ];
        text.add("kubernetes_build_info", &Labels::of(build), Some(1));
        text.add("kubelet_node_name", &Labels::of([("node", &config.node_name)]), Some(1));
        text.add("kubelet_cgroup_version", &no_labels, Some(if self.cgroups.is_v2() { 2 } else { 1 }));

        let all = self.pods.all();
        let running = self.running_pods();
        text.add("kubelet_running_pods", &no_labels, Some(running.len()));
        let in_state = |state| Labels::of([("container_state", state)]);
        let runtime_states = || all.iter().map(|snapshot| &snapshot.running);
        text.add(
            "kubelet_running_containers",
            &in_state("running"),
            Some(runtime_states().map(|state| state.containers.len()).sum::<usize>()),
        );
        text.add(
            "kubelet_running_containers",
            &in_state("exited"),
            Some(runtime_states().map(|state| state.exited).sum::<usize>()),
        );

        if let Ok(usage) = blocking(process::current_usage).await {
            text.add("process_cpu_seconds_total", &no_labels, Some(usage.cpu_seconds));
            text.add("process_resident_memory_bytes", &no_labels, Some(usage.resident_bytes));
            text.add("process_virtual_memory_bytes", &no_labels, Some(usage.virtual_bytes));
            text.add("process_start_time_seconds", &no_labels, Some(usage.started_at.as_second()));
            text.add("process_open_fds", &no_labels, Some(usage.open_files));
            text.add("process_max_fds", &no_labels, usage.max_files);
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
        text.finish()
    }
}
