//! Renders `/stats/summary`, the kubelet's Summary API.

use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use keelet_host::machine::FilesystemStats;
use keelet_host::network::interface_stats;
use keelet_host::{blocking, machine, process};
use keelet_model::document::{drop_nulls, merge};
use procfs::net::DeviceStatus;
use serde_json::{Value, json};

use super::StatsProvider;
use super::runtime_usage::{Usage, UsageByContainer};
use super::storage_usage::{FsStats, PodStorageUsage};
use crate::pod::PodSnapshot;
use crate::runtime::ImageFsInfo;

/// The node's filesystems. One that could not be measured in time is `None`.
#[derive(Default)]
struct NodeFilesystems {
    root: Option<FilesystemStats>,
    logs: Option<FilesystemStats>,
    images: Option<FilesystemStats>,
    layers: Option<FilesystemStats>,
    store: Option<ImageFsInfo>,
}

impl StatsProvider {
    /// Returns the summary as JSON. Unless `is_full` is set, it leaves out storage, network and processes.
    pub async fn summary(self: Arc<Self>, is_full: bool) -> String {
        let pods = self.running_pods();
        let (node_filesystems, pod_usage) =
            if is_full { self.measure_storage(&pods).await } else { Default::default() };
        let from_runtime = self.usage_from_runtime(&pods).await;
        blocking(move || {
            let summary =
                Summary { stats: &self, filesystems: node_filesystems, from_runtime, is_full, now: Timestamp::now() };
            self.forget_old_samples(summary.now);
            // Each pod becomes text at once, so that the whole tree is never in memory.
            let text = |mut value: Value| {
                drop_nulls(&mut value);
                value.to_string()
            };
            let pods = pods.iter().enumerate().filter_map(|(index, pod)| summary.pod(pod, pod_usage.get(index)));
            format!(r#"{{"node":{},"pods":[{}]}}"#, text(summary.node()), pods.map(text).collect::<Vec<_>>().join(","))
        })
        .await
    }

    async fn measure_storage(&self, pods: &[PodSnapshot]) -> (NodeFilesystems, Vec<PodStorageUsage>) {
        let storage = &self.storage;
        let paths = &self.config.paths;
        let freshness = storage.scrape_freshness();
        let (layers, store) = tokio::join!(storage.layers(None, freshness), storage.image_fs_info(freshness));
        let freshness = storage.scrape_freshness();
        let root = storage.filesystem(paths.root.clone(), freshness).await;
        let logs = storage.filesystem(paths.pod_logs.clone(), freshness).await;
        let mut node = NodeFilesystems { root, logs, ..NodeFilesystems::default() };
        if let Some(store) = &store {
            node.images = storage.filesystem(store.images.clone(), freshness).await;
            node.layers = storage.filesystem(store.layers.clone(), freshness).await;
        }
        let pods = pods.iter().map(|pod| storage.of_pod(pod, &layers, freshness));
        (NodeFilesystems { store, ..node }, join_all(pods.collect::<Vec<_>>()).await)
    }
}

/// Builds the parts of one summary. Its methods read cgroups, so they block.
struct Summary<'a> {
    stats: &'a StatsProvider,
    filesystems: NodeFilesystems,
    from_runtime: UsageByContainer,
    is_full: bool,
    now: Timestamp,
}

impl Summary<'_> {
    fn node(&self) -> Value {
        let StatsProvider { config, machine, cgroups, .. } = self.stats;
        let keelet =
            process::current_usage().ok().and_then(|keelet| Some(("kubelet", keelet.cgroup?, keelet.started_at)));
        let system = [("pods", cgroups.qos_paths().swap_remove(0), machine.booted_at)].into_iter().chain(keelet);
        let system = system
            .filter_map(|(name, cgroup, since)| Some(merged(self.cgroup(&cgroup, since)?, json!({"name": name}))));
        let mut node = self.cgroup(Path::new(""), machine.booted_at).unwrap_or(json!({}));
        merge(&mut node, json!({"nodeName": config.node_name, "systemContainers": system.collect::<Value>()}));
        if !self.is_full {
            return node;
        }
        let NodeFilesystems { root, images, layers, store, .. } = &self.filesystems;
        let of_store =
            |disk: &Option<FilesystemStats>, used| self.fs_stats(FsStats::on(disk.clone(), store.as_ref().map(used)));
        let rest = json!({
            "network": self.network(None),
            "fs": self.fs_stats(FsStats::on(root.clone(), None)),
            "runtime": {
                "imageFs": of_store(images, (|store| store.used_by_images) as fn(&ImageFsInfo) -> _),
                "containerFs": of_store(layers, |store| store.used_by_layers),
            },
            "rlimit": {"time": self.time(), "maxpid": machine.max_pids, "curproc": machine::task_count().ok()},
        });
        merged(node, rest)
    }

    fn pod(&self, snapshot: &PodSnapshot, usage: Option<&PodStorageUsage>) -> Option<Value> {
        let meta = &snapshot.pod.meta;
        let running = &snapshot.running;
        let cgroups = &self.stats.cgroups;
        let sandbox = running.sandbox.as_ref()?;
        let containers = running.containers.iter().filter_map(|container| {
            let on = |disk: &Option<FilesystemStats>, used: Option<&_>| {
                Some(self.fs_stats(FsStats::on(disk.clone(), Some(*used?))))
            };
            let rootfs = on(&self.filesystems.layers, usage.and_then(|usage| usage.layers.get(&container.name)));
            let logs = on(&self.filesystems.logs, usage.and_then(|usage| usage.logs.get(&container.name)));
            let usage = match &container.cgroup {
                Some(cgroup) => self.cgroup(cgroup, container.started_at)?,
                None => self.usage(container.id.as_ref(), self.from_runtime.get(&container.id)?, container.started_at),
            };
            Some(merged(usage, json!({"name": container.name, "rootfs": rootfs, "logs": logs})))
        });
        let mut pod = self.cgroup(&cgroups.pod_path(&snapshot.pod), sandbox.started_at).unwrap_or(json!({}));
        pod["podRef"] = json!({"name": meta.name, "namespace": meta.namespace, "uid": meta.uid});
        pod["containers"] = containers.collect();
        let Some(usage) = usage else { return Some(pod) };

        let volumes = usage.volumes.iter().map(|volume| {
            let claim = volume.claim.as_ref().map(|(namespace, name)| json!({"name": name, "namespace": namespace}));
            merged(self.fs_stats(volume.fs_stats), json!({"name": volume.name, "pvcRef": claim}))
        });
        let processes =
            running.containers.iter().filter_map(|container| cgroups.stats(container.cgroup.as_ref()?).processes());
        let rest = json!({
            "network": self.stats.network_pid(snapshot).and_then(|pid| self.network(Some(pid))),
            "volume": volumes.collect::<Value>(),
            "ephemeral-storage": self.fs_stats(FsStats::on(self.filesystems.root.clone(), Some(usage.ephemeral()))),
            "process_stats": {"process_count": processes.flatten().count()},
        });
        Some(merged(pod, rest))
    }

    fn cgroup(&self, cgroup: &Path, started_at: Timestamp) -> Option<Value> {
        let time = self.time();
        let cgroup_stats = self.stats.cgroups.stats(cgroup);
        let machine = &self.stats.machine;
        let memory = cgroup_stats.memory()?;
        let usage = self.usage(cgroup, &Usage { cpu_nanos: cgroup_stats.cpu_nanos()?, memory }, started_at);
        let (limit, swap_limit) = match cgroup.as_os_str().is_empty() {
            true => (Some(machine.memory_bytes), Some(machine.swap_bytes)),
            false => (cgroup_stats.memory_limit(), cgroup_stats.swap_limit()),
        };
        let psi = |resource| cgroup_stats.psi(resource).map(|[some, full]| json!({"some": some, "full": full}));
        let available = |limit: Option<i64>, used: i64| limit.map(|limit| (limit - used).max(0));
        let of_cgroup = json!({
            "cpu": {"psi": psi("cpu")},
            "memory": {"availableBytes": available(limit, memory.working_set), "psi": psi("memory")},
            "swap": {
                "time": time,
                "swapAvailableBytes": available(swap_limit, memory.swap),
                "swapUsageBytes": memory.swap,
            },
            "io": self.is_full.then(|| psi("io")).flatten().map(|psi| json!({"time": time, "psi": psi})),
        });
        Some(merged(usage, of_cgroup))
    }

    /// The figures that a runtime can give too. `key` names what they are of, for the rate of CPU usage.
    fn usage(&self, key: &Path, Usage { cpu_nanos, memory }: &Usage, started_at: Timestamp) -> Value {
        let time = self.time();
        let nano_cores = self.stats.nano_cores(key, *cpu_nanos, started_at, self.now);
        json!({
            "startTime": format!("{started_at:.0}"),
            "cpu": {"time": time, "usageNanoCores": nano_cores, "usageCoreNanoSeconds": cpu_nanos},
            "memory": {
                "time": time,
                "usageBytes": memory.usage,
                "workingSetBytes": memory.working_set,
                "rssBytes": memory.rss,
                "pageFaults": memory.page_faults,
                "majorPageFaults": memory.major_page_faults,
            },
        })
    }

    /// The figures of `eth0`, the default interface, are repeated at the top level.
    fn network(&self, pid: Option<i32>) -> Option<Value> {
        let entry = |interface: &DeviceStatus| {
            json!({
                "name": interface.name,
                "rxBytes": interface.recv_bytes,
                "rxErrors": interface.recv_errs,
                "txBytes": interface.sent_bytes,
                "txErrors": interface.sent_errs,
            })
        };
        let interfaces = Some(interface_stats::read(pid)).filter(|all| !all.is_empty())?;
        let top = interfaces.iter().find(|interface| interface.name == "eth0").map_or(json!({"name": ""}), entry);
        Some(merged(top, json!({"time": self.time(), "interfaces": interfaces.iter().map(entry).collect::<Value>()})))
    }

    fn fs_stats(&self, FsStats { bytes, inodes }: FsStats) -> Value {
        json!({
            "time": self.time(),
            "availableBytes": bytes.map(|counts| counts.available),
            "capacityBytes": bytes.map(|counts| counts.capacity),
            "usedBytes": bytes.map(|counts| counts.used),
            "inodesFree": inodes.map(|counts| counts.available),
            "inodes": inodes.map(|counts| counts.capacity),
            "inodesUsed": inodes.map(|counts| counts.used),
        })
    }

    fn time(&self) -> String {
        format!("{:.0}", self.now)
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    merge(&mut object, more);
    object
}
