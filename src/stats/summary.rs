//! Renders `/stats/summary`, the kubelet's Summary API.

use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use keelet_host::machine::FilesystemStats;
use keelet_host::network::interface_stats;
use keelet_host::{blocking, machine, process};
use procfs::net::DeviceStatus;
use serde::Serialize;

use super::StatsProvider;
use super::runtime_usage::{Usage, UsageByContainer};
use super::storage_usage::{FsStats, PodStorageUsage};
use super::summary_api as api;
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
        let now = Timestamp::now();
        self.forget_old_samples(now);
        let time = format!("{now:.0}");
        let summary =
            Arc::new(Summary { stats: self, filesystems: node_filesystems, from_runtime, is_full, now, time });
        let mut pod_usage = pod_usage.into_iter();
        let mut pods: Vec<_> = pods.into_iter().map(|pod| (pod, pod_usage.next())).collect();
        // The kernel takes most of the time, so two threads share the pods.
        let second_half = pods.split_off(pods.len() / 2);
        let halves = [pods, second_half].map(|pods| {
            let summary = summary.clone();
            blocking(move || -> Vec<String> {
                pods.iter().filter_map(|(pod, usage)| summary.pod(pod, usage.as_ref())).map(to_json).collect()
            })
        });
        let (halves, node) = tokio::join!(join_all(halves), blocking(move || to_json(summary.node())));
        format!(r#"{{"node":{node},"pods":[{}]}}"#, halves.concat().join(","))
    }

    async fn measure_storage(&self, pods: &[PodSnapshot]) -> (NodeFilesystems, Vec<PodStorageUsage>) {
        self.summary_requests.send_replace(());
        let storage = &self.storage;
        let paths = &self.config.paths;
        let freshness = storage.scrape_freshness();
        let (layers, pod_logs, store) = tokio::join!(
            storage.layers(None, freshness),
            storage.logs(None, freshness),
            storage.image_fs_info(freshness)
        );
        let freshness = storage.scrape_freshness();
        let root = storage.filesystem(paths.root.clone(), freshness).await;
        let logs = storage.filesystem(paths.pod_logs.clone(), freshness).await;
        let mut node = NodeFilesystems { root, logs, ..NodeFilesystems::default() };
        if let Some(store) = &store {
            node.images = storage.filesystem(store.images.clone(), freshness).await;
            node.layers = storage.filesystem(store.layers.clone(), freshness).await;
        }
        let pods = pods.iter().map(|pod| storage.of_pod(pod, &layers, &pod_logs, freshness));
        (NodeFilesystems { store, ..node }, join_all(pods.collect::<Vec<_>>()).await)
    }
}

/// Builds the parts of one summary. Its methods read cgroups, so they block.
struct Summary {
    stats: Arc<StatsProvider>,
    filesystems: NodeFilesystems,
    from_runtime: UsageByContainer,
    is_full: bool,
    now: Timestamp,
    /// `now` as the API writes it.
    time: String,
}

impl Summary {
    fn node(&self) -> api::NodeStats<'_> {
        let StatsProvider { config, machine, cgroups, .. } = &*self.stats;
        let keelet =
            process::current_usage().ok().and_then(|keelet| Some(("kubelet", keelet.cgroup?, keelet.started_at)));
        let system = [("pods", cgroups.qos_paths().swap_remove(0), machine.booted_at)].into_iter().chain(keelet);
        let system = system.filter_map(|(name, cgroup, since)| {
            Some(api::ContainerStats { name, usage: self.cgroup(&cgroup, since)?, rootfs: None, logs: None })
        });
        let node = api::NodeStats {
            node_name: &config.node_name,
            system_containers: system.collect(),
            usage: self.cgroup(Path::new(""), machine.booted_at),
            ..Default::default()
        };
        if !self.is_full {
            return node;
        }
        let NodeFilesystems { root, images, layers, store, .. } = &self.filesystems;
        let runtime = api::RuntimeStats {
            image_fs: self.fs_stats(FsStats::on(images.clone(), store.as_ref().map(|store| store.used_by_images))),
            container_fs: self.fs_stats(FsStats::on(layers.clone(), store.as_ref().map(|store| store.used_by_layers))),
        };
        api::NodeStats {
            network: self.network(None),
            fs: Some(self.fs_stats(FsStats::on(root.clone(), None))),
            runtime: Some(runtime),
            rlimit: Some(api::RlimitStats {
                time: &self.time,
                maxpid: machine.max_pids,
                curproc: machine::task_count().ok(),
            }),
            ..node
        }
    }

    fn pod<'a>(&'a self, snapshot: &'a PodSnapshot, storage: Option<&'a PodStorageUsage>) -> Option<api::PodStats<'a>> {
        let meta = &snapshot.pod.meta;
        let running = &snapshot.running;
        let cgroups = &self.stats.cgroups;
        let sandbox = running.sandbox.as_ref()?;
        let containers = running.containers.iter().filter_map(|container| {
            let on = |disk: &Option<FilesystemStats>, used: Option<&_>| {
                Some(self.fs_stats(FsStats::on(disk.clone(), Some(*used?))))
            };
            Some(api::ContainerStats {
                name: &container.name,
                usage: match &container.cgroup {
                    Some(cgroup) => self.cgroup(cgroup, container.started_at)?,
                    None => {
                        self.usage(container.id.as_ref(), self.from_runtime.get(&container.id)?, container.started_at)
                    }
                },
                rootfs: on(&self.filesystems.layers, storage.and_then(|storage| storage.layers.get(&container.name))),
                logs: on(&self.filesystems.logs, storage.and_then(|storage| storage.logs.get(&container.name))),
            })
        });
        let pod = api::PodStats {
            pod_ref: api::PodReference { name: &meta.name, namespace: &meta.namespace, uid: &meta.uid },
            usage: self.cgroup(&cgroups.pod_path(&snapshot.pod), sandbox.started_at),
            containers: containers.collect(),
            ..Default::default()
        };
        let Some(storage) = storage else { return Some(pod) };

        let volumes = storage.volumes.iter().map(|volume| api::VolumeStats {
            name: &volume.name,
            pvc_ref: volume.claim.as_ref().map(|(namespace, name)| api::PvcReference { name, namespace }),
            fs: self.fs_stats(volume.fs_stats),
        });
        let processes =
            running.containers.iter().filter_map(|container| cgroups.stats(container.cgroup.as_ref()?).processes());
        Some(api::PodStats {
            network: self.stats.network_pid(snapshot).and_then(|pid| self.network(Some(pid))),
            volume: Some(volumes.collect()),
            ephemeral_storage: Some(
                self.fs_stats(FsStats::on(self.filesystems.root.clone(), Some(storage.ephemeral()))),
            ),
            process_stats: Some(api::ProcessStats { process_count: processes.flatten().count() }),
            ..pod
        })
    }

    fn cgroup(&self, cgroup: &Path, started_at: Timestamp) -> Option<api::Usage<'_>> {
        let time = &self.time;
        let cgroup_stats = self.stats.cgroups.stats(cgroup);
        let machine = &self.stats.machine;
        let memory = cgroup_stats.memory()?;
        let mut usage = self.usage(cgroup, &Usage { cpu_nanos: cgroup_stats.cpu_nanos()?, memory }, started_at);
        let (limit, swap_limit) = match cgroup.as_os_str().is_empty() {
            true => (Some(machine.memory_bytes), Some(machine.swap_bytes)),
            false => (cgroup_stats.memory_limit(), cgroup_stats.swap_limit()),
        };
        let psi = |resource| cgroup_stats.psi(resource).map(|[some, full]| api::PsiStats { some, full });
        let available = |limit: Option<i64>, used: i64| limit.map(|limit| (limit - used).max(0));
        usage.cpu.psi = psi("cpu");
        usage.memory.psi = psi("memory");
        usage.memory.available_bytes = available(limit, memory.working_set);
        usage.swap = Some(api::SwapStats {
            time,
            swap_available_bytes: available(swap_limit, memory.swap),
            swap_usage_bytes: memory.swap,
        });
        usage.io = self.is_full.then(|| psi("io")).flatten().map(|psi| api::IoStats { time, psi });
        Some(usage)
    }

    /// The figures that a runtime can give too. `key` names what they are of, for the rate of CPU usage.
    fn usage(&self, key: &Path, Usage { cpu_nanos, memory }: &Usage, started_at: Timestamp) -> api::Usage<'_> {
        api::Usage {
            start_time: format!("{started_at:.0}"),
            cpu: api::CpuStats {
                time: &self.time,
                usage_nano_cores: self.stats.nano_cores(key, *cpu_nanos, started_at, self.now),
                usage_core_nano_seconds: *cpu_nanos,
                psi: None,
            },
            memory: api::MemoryStats {
                time: &self.time,
                usage_bytes: memory.usage,
                working_set_bytes: memory.working_set,
                rss_bytes: memory.rss,
                page_faults: memory.page_faults,
                major_page_faults: memory.major_page_faults,
                available_bytes: None,
                psi: None,
            },
            swap: None,
            io: None,
        }
    }

    fn network(&self, pid: Option<i32>) -> Option<api::NetworkStats<'_>> {
        let entry = |interface: DeviceStatus| api::InterfaceStats {
            name: interface.name,
            rx_bytes: Some(interface.recv_bytes),
            rx_errors: Some(interface.recv_errs),
            tx_bytes: Some(interface.sent_bytes),
            tx_errors: Some(interface.sent_errs),
        };
        let interfaces: Vec<_> = interface_stats::read(pid).into_iter().map(entry).collect();
        let default = interfaces.iter().find(|interface| interface.name == "eth0").cloned().unwrap_or_default();
        (!interfaces.is_empty()).then_some(api::NetworkStats { time: &self.time, default, interfaces })
    }

    fn fs_stats(&self, FsStats { bytes, inodes }: FsStats) -> api::FsStats<'_> {
        api::FsStats {
            time: &self.time,
            available_bytes: bytes.map(|counts| counts.available),
            capacity_bytes: bytes.map(|counts| counts.capacity),
            used_bytes: bytes.map(|counts| counts.used),
            inodes_free: inodes.map(|counts| counts.available),
            inodes: inodes.map(|counts| counts.capacity),
            inodes_used: inodes.map(|counts| counts.used),
        }
    }
}

/// Serialising fails only for a map whose keys are not strings, and the summary has no map.
fn to_json(stats: impl Serialize) -> String {
    serde_json::to_string(&stats).unwrap_or_default()
}
