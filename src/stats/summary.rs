//! `/stats/summary`.

use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use keelet_host::machine::Filesystem;
use keelet_host::network::interface_stats;
use keelet_host::{blocking, machine, process};
use keelet_model::document::{drop_nulls, merge};
use procfs::net::DeviceStatus;
use serde_json::{Value, json};

use super::Stats;
use super::disks::{PodDisks, Space};
use crate::pod::PodSnapshot;
use crate::runtime::ImageStore;

/// The node's disks. `None` stands for one that could not be measured in time.
#[derive(Default)]
struct NodeDisks {
    root: Option<Filesystem>,
    logs: Option<Filesystem>,
    images: Option<Filesystem>,
    layers: Option<Filesystem>,
    store: Option<ImageStore>,
}

impl Stats {
    /// As JSON. Without `in_full`, only CPU and memory.
    pub async fn summary(self: Arc<Self>, in_full: bool) -> String {
        let pods = self.running_pods();
        let (node_disks, pod_disks) = if in_full { self.all_disks(&pods).await } else { Default::default() };
        blocking(move || {
            let summary = Summary { stats: &self, disks: node_disks, in_full, now: Timestamp::now() };
            self.forget_old_samples(summary.now);
            // Each pod becomes text at once, so that the whole tree is never in memory.
            let text = |mut value: Value| {
                drop_nulls(&mut value);
                value.to_string()
            };
            let pods = pods.iter().enumerate().filter_map(|(index, pod)| summary.pod(pod, pod_disks.get(index)));
            format!(r#"{{"node":{},"pods":[{}]}}"#, text(summary.node()), pods.map(text).collect::<Vec<_>>().join(","))
        })
        .await
    }

    async fn all_disks(&self, pods: &[PodSnapshot]) -> (NodeDisks, Vec<PodDisks>) {
        let disks = &self.disks;
        let paths = &self.config.paths;
        let wanted = self.disks.for_a_scrape();
        let (layers, store) = tokio::join!(disks.layers(None, wanted), disks.image_store(wanted));
        let wanted = disks.for_a_scrape();
        let mut node = NodeDisks::default();
        node.root = disks.filesystem(paths.root.clone(), wanted).await;
        node.logs = disks.filesystem(paths.pod_logs.clone(), wanted).await;
        if let Some(store) = &store {
            node.images = disks.filesystem(store.images.clone(), wanted).await;
            node.layers = disks.filesystem(store.layers.clone(), wanted).await;
        }
        let pods = pods.iter().map(|pod| disks.of_pod(pod, &layers, wanted));
        (NodeDisks { store, ..node }, join_all(pods.collect::<Vec<_>>()).await)
    }
}

struct Summary<'a> {
    stats: &'a Stats,
    disks: NodeDisks,
    in_full: bool,
    now: Timestamp,
}

impl Summary<'_> {
    fn node(&self) -> Value {
        let Stats { config, machine, cgroups, .. } = self.stats;
        let own = process::own_usage().ok().and_then(|own| Some(("kubelet", own.cgroup?, own.started_at)));
        let system = [("pods", cgroups.shared_paths().swap_remove(0), machine.booted_at)].into_iter().chain(own);
        let system =
            system.filter_map(|(name, cgroup, since)| Some(with(self.cgroup(&cgroup, since)?, json!({"name": name}))));
        let mut node = self.cgroup(Path::new(""), machine.booted_at).unwrap_or(json!({}));
        merge(&mut node, json!({"nodeName": config.node_name, "systemContainers": system.collect::<Value>()}));
        if !self.in_full {
            return node;
        }
        let NodeDisks { root, images, layers, store, .. } = &self.disks;
        let of_store = |disk: &Option<Filesystem>, used| self.space(Space::on(disk.clone(), store.as_ref().map(used)));
        let rest = json!({
            "network": self.network(None),
            "fs": self.space(Space::on(root.clone(), None)),
            "runtime": {
                "imageFs": of_store(images, (|store| store.in_images) as fn(&ImageStore) -> _),
                "containerFs": of_store(layers, |store| store.in_layers),
            },
            "rlimit": {"time": self.time(), "maxpid": machine.max_pids, "curproc": machine::task_count().ok()},
        });
        with(node, rest)
    }

    fn pod(&self, listing: &PodSnapshot, disks: Option<&PodDisks>) -> Option<Value> {
        let meta = &listing.pod.meta;
        let running = &listing.running;
        let cgroups = &self.stats.cgroups;
        let sandbox = running.sandbox.as_ref()?;
        let containers = running.containers.iter().filter_map(|one| {
            let on =
                |disk: &Option<Filesystem>, used: Option<&_>| Some(self.space(Space::on(disk.clone(), Some(*used?))));
            let rootfs = on(&self.disks.layers, disks.and_then(|disks| disks.layers.get(&one.name)));
            let logs = on(&self.disks.logs, disks.and_then(|disks| disks.logs.get(&one.name)));
            Some(with(
                self.cgroup(one.cgroup.as_ref()?, one.started_at)?,
                json!({"name": one.name, "rootfs": rootfs, "logs": logs}),
            ))
        });
        let mut pod = self.cgroup(&cgroups.path_of(&listing.pod), sandbox.started_at).unwrap_or(json!({}));
        pod["podRef"] = json!({"name": meta.name, "namespace": meta.namespace, "uid": meta.uid});
        pod["containers"] = containers.collect();
        let Some(disks) = disks else { return Some(pod) };

        let volumes = disks.volumes.iter().map(|volume| {
            let claim = volume.claim.as_ref().map(|(namespace, name)| json!({"name": name, "namespace": namespace}));
            with(self.space(volume.space), json!({"name": volume.name, "pvcRef": claim}))
        });
        let processes = running.containers.iter().filter_map(|one| cgroups.gauge(one.cgroup.as_ref()?).processes());
        let rest = json!({
            "network": sandbox.pid.and_then(|pid| self.network(Some(pid))),
            "volume": volumes.collect::<Value>(),
            "ephemeral-storage": self.space(Space::on(self.disks.root.clone(), Some(disks.ephemeral()))),
            "process_stats": {"process_count": processes.flatten().count()},
        });
        Some(with(pod, rest))
    }

    fn cgroup(&self, cgroup: &Path, started_at: Timestamp) -> Option<Value> {
        let time = self.time();
        let gauge = self.stats.cgroups.gauge(cgroup);
        let machine = &self.stats.machine;
        let memory = gauge.memory()?;
        let (nanos, nano_cores) = self.stats.cpu_of(gauge, started_at, self.now)?;
        let (limit, swap_limit) = match cgroup.as_os_str().is_empty() {
            true => (Some(machine.memory_bytes), Some(machine.swap_bytes)),
            false => (gauge.memory_limit(), gauge.swap_limit()),
        };
        let psi = |resource| gauge.stalls(resource).map(|[some, full]| json!({"some": some, "full": full}));
        let left = |limit: Option<i64>, used: i64| limit.map(|limit| (limit - used).max(0));
        Some(json!({
            "startTime": format!("{started_at:.0}"),
            "cpu": {"time": time, "usageNanoCores": nano_cores, "usageCoreNanoSeconds": nanos, "psi": psi("cpu")},
            "memory": {
                "time": time,
                "availableBytes": left(limit, memory.working_set),
                "usageBytes": memory.usage,
                "workingSetBytes": memory.working_set,
                "rssBytes": memory.rss,
                "pageFaults": memory.page_faults,
                "majorPageFaults": memory.major_page_faults,
                "psi": psi("memory"),
            },
            "swap": {"time": time, "swapAvailableBytes": left(swap_limit, memory.swap), "swapUsageBytes": memory.swap},
            "io": self.in_full.then(|| psi("io")).flatten().map(|psi| json!({"time": time, "psi": psi})),
        }))
    }

    /// The figures of `eth0` also stand at the top.
    fn network(&self, pid: Option<i32>) -> Option<Value> {
        let entry = |one: &DeviceStatus| json!({"name": one.name, "rxBytes": one.recv_bytes, "rxErrors": one.recv_errs, "txBytes": one.sent_bytes, "txErrors": one.sent_errs});
        let interfaces = Some(interface_stats::of(pid)).filter(|all| !all.is_empty())?;
        let top = interfaces.iter().find(|one| one.name == "eth0").map_or(json!({"name": ""}), entry);
        Some(with(top, json!({"time": self.time(), "interfaces": interfaces.iter().map(entry).collect::<Value>()})))
    }

    fn space(&self, Space { bytes, inodes }: Space) -> Value {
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

fn with(mut object: Value, more: Value) -> Value {
    merge(&mut object, more);
    object
}
