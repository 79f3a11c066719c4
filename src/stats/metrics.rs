//! `/metrics/resource`, and the part of `/metrics` that is read when asked for.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use keelet_config::VERSION;
use keelet_host::{blocking, machine, process};

use super::Stats;
use super::exposition::{Exposition, Labels, seconds};

const NODE: [&str; 3] = ["node_cpu_usage_seconds_total", "node_memory_working_set_bytes", "node_swap_usage_bytes"];
const POD: [&str; 3] = ["pod_cpu_usage_seconds_total", "pod_memory_working_set_bytes", "pod_swap_usage_bytes"];
const CONTAINER: [&str; 3] =
    ["container_cpu_usage_seconds_total", "container_memory_working_set_bytes", "container_swap_usage_bytes"];

impl Stats {
    /// What metrics-server reads.
    pub async fn resource_metrics(self: Arc<Self>) -> String {
        blocking(move || {
            let cgroups = &self.cgroups;
            let mut text = Exposition::stamped(Timestamp::now());
            let add =
                |text: &mut Exposition, [cpu, working_set, swap]: [&'static str; 3], labels: &Labels, cgroup: &Path| {
                    let gauge = cgroups.gauge(cgroup);
                    let memory = gauge.memory();
                    text.add(cpu, labels, gauge.cpu_nanos().map(seconds));
                    text.add(working_set, labels, memory.map(|memory| memory.working_set));
                    text.add(swap, labels, memory.map(|memory| memory.swap));
                    memory.is_some()
                };
            let has_node = add(&mut text, NODE, &Labels::default(), Path::new(""));
            text.add("resource_scrape_error", &Labels::default(), Some(u8::from(!has_node)));
            for listing in self.running_pods() {
                let pod = [("namespace", listing.pod.meta.namespace.as_str()), ("pod", &listing.pod.meta.name)];
                add(&mut text, POD, &Labels::of(pod), &cgroups.path_of(&listing.pod));
                for container in &listing.running.containers {
                    let labels = Labels::of([("container", &container.name), pod[0], pod[1]]);
                    let Some(cgroup) =
                        container.cgroup.as_ref().filter(|cgroup| add(&mut text, CONTAINER, &labels, cgroup))
                    else {
                        continue;
                    };
                    text.add(
                        "container_start_time_seconds",
                        &labels,
                        Some(container.started_at.as_duration().as_secs_f64()),
                    );
                    if self.machine.swap_bytes > 0 {
                        text.add("container_swap_limit_bytes", &labels, cgroups.gauge(cgroup).swap_limit());
                    }
                }
            }
            text.finish()
        })
        .await
    }

    pub async fn own_metrics(self: Arc<Self>) -> String {
        let mut text = Exposition::default();
        let none = Labels::default();
        let config = &self.config;
        let platform = format!("linux/{}", machine::architecture());
        let build =
            [("compiler", "rustc"), ("git_version", VERSION), ("major", "1"), ("minor", "34"), ("platform", &platform)];
        text.add("kubernetes_build_info", &Labels::of(build), Some(1));
        text.add("kubelet_node_name", &Labels::of([("node", &config.node_name)]), Some(1));
        text.add("kubelet_cgroup_version", &none, Some(if self.cgroups.is_v2() { 2 } else { 1 }));

        let all = self.pods.all();
        let running = self.running_pods();
        text.add("kubelet_running_pods", &none, Some(running.len()));
        let in_state = |state| Labels::of([("container_state", state)]);
        let presences = || all.iter().map(|listing| &listing.running);
        text.add(
            "kubelet_running_containers",
            &in_state("running"),
            Some(presences().map(|one| one.containers.len()).sum::<usize>()),
        );
        text.add(
            "kubelet_running_containers",
            &in_state("exited"),
            Some(presences().map(|one| one.exited).sum::<usize>()),
        );

        if let Ok(own) = blocking(process::own_usage).await {
            text.add("process_cpu_seconds_total", &none, Some(own.cpu_seconds));
            text.add("process_resident_memory_bytes", &none, Some(own.resident_bytes));
            text.add("process_virtual_memory_bytes", &none, Some(own.virtual_bytes));
            text.add("process_start_time_seconds", &none, Some(own.started_at.as_second()));
            text.add("process_open_fds", &none, Some(own.open_files));
            text.add("process_max_fds", &none, own.max_files);
        }

        // Several pods can share a claim, which gets one row.
        let wanted = self.disks.for_a_scrape();
        let volumes =
            running.iter().map(|listing| self.disks.volumes(listing, wanted, |volume| volume.claim.is_some()));
        let volumes = join_all(volumes.collect::<Vec<_>>()).await.into_iter().flatten();
        for ((namespace, name), space) in
            BTreeMap::from_iter(volumes.filter_map(|volume| Some((volume.claim?, volume.space))))
        {
            let claim = Labels::of([("namespace", &namespace), ("persistentvolumeclaim", &name)]);
            text.add("kubelet_volume_stats_capacity_bytes", &claim, space.bytes.map(|bytes| bytes.capacity));
            text.add("kubelet_volume_stats_available_bytes", &claim, space.bytes.map(|bytes| bytes.available));
            text.add("kubelet_volume_stats_used_bytes", &claim, space.bytes.map(|bytes| bytes.used));
            text.add("kubelet_volume_stats_inodes", &claim, space.inodes.map(|inodes| inodes.capacity));
            text.add("kubelet_volume_stats_inodes_free", &claim, space.inodes.map(|inodes| inodes.available));
            text.add("kubelet_volume_stats_inodes_used", &claim, space.inodes.map(|inodes| inodes.used));
        }
        text.finish()
    }
}
