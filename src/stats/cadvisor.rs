//! Renders `/metrics/cadvisor` with cAdvisor's names and labels, for the root cgroup, the QoS cgroups, each pod and
//! each container.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use keelet_host::machine::{FilesystemStats, Machine};
use keelet_host::network::interface_stats;
use keelet_host::{blocking, machine};

use super::StatsProvider;
use super::exposition::{Exposition, Labels, seconds};
use super::runtime_usage::{Usage, UsageByContainer};
use crate::pod::{PodSnapshot, RunningContainer};
use crate::resources::CgroupStats;

impl StatsProvider {
    /// Returns the metrics as Prometheus text, in parts, because the whole takes megabytes.
    pub async fn cadvisor_metrics(self: Arc<Self>) -> impl Iterator<Item = String> + Send {
        let freshness = self.storage.scrape_freshness();
        let mut paths = vec![PathBuf::from("/"), self.config.paths.root.clone()];
        paths.extend(self.storage.image_fs_info(freshness).await.map(|store| store.images));
        let mut disks = Vec::new();
        for path in paths {
            disks.extend(self.storage.filesystem(path, freshness).await);
        }
        let mut pods = self.running_pods();
        let from_runtime = Arc::new(self.usage_from_runtime(&pods).await);
        // The kernel takes most of the time, for some sixty files of each pod, so two threads share the pods.
        let other_half = {
            let pods = pods.split_off(pods.len() / 2);
            let provider = self.clone();
            let from_runtime = from_runtime.clone();
            blocking(move || provider.scrape_pods(Scrape::new(), pods, &from_runtime))
        };
        let node_and_half = blocking(move || self.scrape_pods(self.scrape_node(&disks), pods, &from_runtime));
        let (mut text, rest) = tokio::join!(node_and_half, other_half);
        text.append(rest);
        text.into_parts()
    }

    fn scrape_node(&self, disks: &[FilesystemStats]) -> Scrape {
        let cgroups = &self.cgroups;
        let machine = &self.machine;
        let mut scrape = Scrape::new();
        scrape.machine(machine);

        let root = labels(Path::new(""), None, None);
        scrape.cgroup(cgroups.stats(Path::new("")), &root, machine.booted_at, Some(machine.memory_bytes));
        scrape.text.add(
            "container_scrape_error",
            &Labels::default(),
            Some(u8::from(cgroups.stats(Path::new("")).memory().is_none())),
        );
        scrape.network(&root, None);
        let by_device: BTreeMap<_, _> = disks.iter().map(|disk| (scrape.device(&disk.device), disk)).collect();
        by_device.iter().for_each(|(device, disk)| scrape.filesystem(&root.and("device", device), disk));
        scrape.disk_io(&root, disks);
        for qos_cgroup in cgroups.qos_paths() {
            scrape.cgroup(cgroups.stats(&qos_cgroup), &labels(&qos_cgroup, None, None), machine.booted_at, None);
        }
        scrape
    }

    fn scrape_pods(&self, mut scrape: Scrape, pods: Vec<PodSnapshot>, from_runtime: &UsageByContainer) -> Exposition {
        let cgroups = &self.cgroups;
        for snapshot in pods {
            let Some(sandbox) = &snapshot.running.sandbox else { continue };
            let pod_cgroup = cgroups.pod_path(&snapshot.pod);
            scrape.cgroup(
                cgroups.stats(&pod_cgroup),
                &labels(&pod_cgroup, Some(&snapshot), None),
                sandbox.started_at,
                None,
            );
            for running in snapshot.running.containers.iter().chain([sandbox]) {
                let labels = labels(running.cgroup.as_ref().unwrap_or(&pod_cgroup), Some(&snapshot), Some(running));
                match (&running.cgroup, from_runtime.get(&running.id)) {
                    (Some(cgroup), _) => scrape.cgroup(cgroups.stats(cgroup), &labels, running.started_at, None),
                    (None, Some(usage)) => scrape.usage(usage, &labels, running.started_at),
                    (None, None) => {}
                }
                if running.id == sandbox.id
                    && let Some(pid) = self.network_pid(&snapshot)
                {
                    scrape.network(&labels, Some(pid));
                }
            }
        }
        scrape.text
    }
}

fn labels(cgroup: &Path, snapshot: Option<&PodSnapshot>, running: Option<&RunningContainer>) -> Labels {
    let [namespace, pod] = snapshot.map_or(["", ""], |snapshot| snapshot.pod.full_name().into());
    let [container, image, name] =
        running.map_or([""; 3], |running| [&running.name, &running.image, &running.id].map(String::as_str));
    let id = format!("/{}", cgroup.display());
    Labels::of([
        ("container", container),
        ("id", &id),
        ("image", image),
        ("name", name),
        ("namespace", namespace),
        ("pod", pod),
    ])
}

/// The response to one scrape, while it is being built.
struct Scrape {
    text: Exposition,
    /// The names of block devices, keyed by `major:minor`.
    devices: BTreeMap<String, String>,
    now: Timestamp,
}

impl Scrape {
    fn new() -> Self {
        Self { text: Exposition::default(), devices: BTreeMap::new(), now: Timestamp::now() }
    }

    fn device(&mut self, number: &str) -> String {
        self.devices.entry(number.into()).or_insert_with(|| machine::device_name(number)).clone()
    }

    fn machine(&mut self, machine: &Machine) {
        let ids = [
            ("boot_id", &*machine.boot_id),
            ("machine_id", &machine.machine_id),
            ("system_uuid", &machine.system_uuid),
        ];
        let distinct = |key: fn(&keelet_host::machine::cpus::Cpu) -> i64| {
            BTreeSet::from_iter(machine.topology.iter().map(key)).len() as i64
        };
        let machine_metrics = [
            ("machine_cpu_cores", machine.cpus),
            ("machine_cpu_physical_cores", distinct(|cpu| cpu.core.into())),
            ("machine_cpu_sockets", distinct(|cpu| cpu.socket)),
            ("machine_memory_bytes", machine.memory_bytes),
            ("machine_swap_bytes", machine.swap_bytes),
        ];
        machine_metrics.into_iter().for_each(|(name, value)| self.text.add(name, &Labels::of(ids), Some(value)));
        self.text.add("machine_scrape_error", &Labels::default(), Some(u8::from(machine::memory().is_err())));
    }

    /// The figures that a runtime can give too.
    fn usage(&mut self, Usage { cpu_nanos, memory }: &Usage, labels: &Labels, started_at: Timestamp) {
        let integer_metrics = [
            ("container_last_seen", self.now.as_second()),
            ("container_start_time_seconds", started_at.as_second()),
            ("container_memory_usage_bytes", memory.usage),
            ("container_memory_working_set_bytes", memory.working_set),
            ("container_memory_rss", memory.rss),
        ];
        integer_metrics.into_iter().for_each(|(name, value)| self.text.add(name, labels, Some(value)));
        self.text.add("container_cpu_usage_seconds_total", &labels.and("cpu", "total"), Some(seconds(*cpu_nanos)));
    }

    /// `node_memory` is given for the root cgroup, which has no limit of its own.
    fn cgroup(&mut self, cgroup_stats: CgroupStats, labels: &Labels, started_at: Timestamp, node_memory: Option<i64>) {
        let Some((memory, cpu_nanos)) = cgroup_stats.memory().zip(cgroup_stats.cpu_nanos()) else { return };
        self.usage(&Usage { cpu_nanos, memory }, labels, started_at);
        let limit = node_memory.or(cgroup_stats.memory_limit());
        let quota = cgroup_stats.cpu_quota();
        let throttling = quota.and_then(|_| cgroup_stats.throttling());
        let throttling = throttling.as_ref();
        let integer_metrics = [
            ("container_cpu_cfs_periods_total", throttling.map(|throttling| throttling.periods)),
            ("container_cpu_cfs_throttled_periods_total", throttling.map(|throttling| throttling.throttled_periods)),
            ("container_memory_total_active_file_bytes", Some(memory.active_file)),
            ("container_memory_total_inactive_file_bytes", Some(memory.inactive_file)),
            ("container_memory_kernel_usage", memory.kernel.or_else(|| cgroup_stats.kernel_memory_v1())),
            ("container_memory_cache", Some(memory.cache)),
            ("container_memory_mapped_file", Some(memory.mapped_file)),
            ("container_memory_swap", Some(memory.swap)),
            ("container_memory_max_usage_bytes", cgroup_stats.memory_peak()),
            ("container_memory_failcnt", cgroup_stats.memory_failures()),
            ("container_oom_events_total", cgroup_stats.oom_kills()),
            ("container_processes", cgroup_stats.processes().map(|all| all.len() as i64)),
            ("container_threads", cgroup_stats.threads()),
            ("container_threads_max", cgroup_stats.thread_limit().or(Some(0))),
            ("container_spec_cpu_period", cgroup_stats.cpu_period()),
            ("container_spec_cpu_quota", quota),
            ("container_spec_cpu_shares", cgroup_stats.cpu_shares()),
            ("container_spec_memory_limit_bytes", limit.or(Some(0))),
            ("container_spec_memory_reservation_limit_bytes", cgroup_stats.memory_reservation().or(Some(0))),
            (
                "container_spec_memory_swap_limit_bytes",
                limit.and_then(|limit| Some(limit + cgroup_stats.swap_limit()?)).or(Some(0)),
            ),
        ];
        integer_metrics.into_iter().for_each(|(name, value)| self.text.add(name, labels, value));
        for (kind, count) in [("pgfault", memory.page_faults), ("pgmajfault", memory.major_page_faults)] {
            let labels = labels.and("failure_type", kind).and("scope", "hierarchy");
            self.text.add("container_memory_failures_total", &labels, Some(count));
        }

        let by_mode = cgroup_stats.cpu_nanos_by_mode();

        self.text.add("container_cpu_user_seconds_total", labels, by_mode.map(|[user, _]| seconds(user)));
        self.text.add("container_cpu_system_seconds_total", labels, by_mode.map(|[_, system]| seconds(system)));
        self.text.add(
            "container_cpu_cfs_throttled_seconds_total",
            labels,
            throttling.map(|all| seconds(all.throttled_nanos)),
        );
        self.psi(&cgroup_stats, labels);

        for (number, io) in cgroup_stats.io() {
            let labels = labels.and("device", &self.device(&number));
            // The root cgroup's counts are those of the disks, which `disk_io` adds.
            if node_memory.is_none() {
                self.text.add("container_fs_reads_total", &labels, Some(io.reads));
                self.text.add("container_fs_writes_total", &labels, Some(io.writes));
            }
            self.text.add("container_fs_reads_bytes_total", &labels, Some(io.read_bytes));
            self.text.add("container_fs_writes_bytes_total", &labels, Some(io.written_bytes));
        }
    }

    fn psi(&mut self, cgroup_stats: &CgroupStats, labels: &Labels) {
        let names = [
            ("cpu", ["container_pressure_cpu_waiting_seconds_total", "container_pressure_cpu_stalled_seconds_total"]),
            (
                "memory",
                ["container_pressure_memory_waiting_seconds_total", "container_pressure_memory_stalled_seconds_total"],
            ),
            ("io", ["container_pressure_io_waiting_seconds_total", "container_pressure_io_stalled_seconds_total"]),
        ];
        for (resource, names) in names {
            for (name, pressure) in names.into_iter().zip(cgroup_stats.psi(resource).into_iter().flatten()) {
                self.text.add(name, labels, Some(seconds(pressure.total * 1000)));
            }
        }
    }

    fn network(&mut self, labels: &Labels, pid: Option<i32>) {
        for interface in interface_stats::read(pid) {
            let counts = [
                ("container_network_receive_bytes_total", interface.recv_bytes),
                ("container_network_receive_packets_total", interface.recv_packets),
                ("container_network_receive_errors_total", interface.recv_errs),
                ("container_network_receive_packets_dropped_total", interface.recv_drop),
                ("container_network_transmit_bytes_total", interface.sent_bytes),
                ("container_network_transmit_packets_total", interface.sent_packets),
                ("container_network_transmit_errors_total", interface.sent_errs),
                ("container_network_transmit_packets_dropped_total", interface.sent_drop),
            ];
            let labels = labels.and("interface", &interface.name);
            counts.into_iter().for_each(|(name, count)| self.text.add(name, &labels, Some(count)));
        }
    }

    /// Adds the counters of each block device that has seen requests or holds one of `filesystems`.
    fn disk_io(&mut self, root: &Labels, filesystems: &[FilesystemStats]) {
        for disk in procfs::diskstats().unwrap_or_default() {
            let number = format!("{}:{}", disk.major, disk.minor);
            if disk.reads + disk.writes == 0 && filesystems.iter().all(|filesystem| filesystem.device != number) {
                continue;
            }
            let labels = root.and("device", &self.device(&number));
            let counts = [
                ("container_fs_reads_total", disk.reads),
                ("container_fs_reads_merged_total", disk.merged),
                ("container_fs_sector_reads_total", disk.sectors_read),
                ("container_fs_writes_total", disk.writes),
                ("container_fs_writes_merged_total", disk.writes_merged),
                ("container_fs_sector_writes_total", disk.sectors_written),
                ("container_fs_io_current", disk.in_progress),
            ];
            counts.into_iter().for_each(|(name, count)| self.text.add(name, &labels, Some(count)));
            let milliseconds = [
                ("container_fs_read_seconds_total", disk.time_reading),
                ("container_fs_write_seconds_total", disk.time_writing),
                ("container_fs_io_time_seconds_total", disk.time_in_progress),
                ("container_fs_io_time_weighted_seconds_total", disk.weighted_time_in_progress),
            ];
            milliseconds.into_iter().for_each(|(name, time)| self.text.add(name, &labels, Some(time as f64 / 1e3)));
        }
    }

    fn filesystem(&mut self, labels: &Labels, disk: &FilesystemStats) {
        self.text.add("container_fs_usage_bytes", labels, Some(disk.used.bytes));
        self.text.add("container_fs_limit_bytes", labels, Some(disk.bytes.capacity));
        self.text.add("container_fs_inodes_free", labels, Some(disk.inodes.available));
        self.text.add("container_fs_inodes_total", labels, Some(disk.inodes.capacity));
    }
}
