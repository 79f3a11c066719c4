//! `/metrics/cadvisor`: cAdvisor's names and labels, for the root, the classes, each pod and each container.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use keelet_host::machine::{Filesystem, Machine};
use keelet_host::network::interface_stats;
use keelet_host::{blocking, machine};

use super::Stats;
use super::exposition::{Exposition, Labels, seconds};
use crate::pod::{PodSnapshot, RunningContainer};
use crate::resources::CgroupStats;

impl Stats {
    pub async fn cadvisor_metrics(self: Arc<Self>) -> String {
        let wanted = self.disks.for_a_scrape();
        let mut paths = vec![PathBuf::from("/"), self.config.paths.root.clone()];
        paths.extend(self.disks.image_store(wanted).await.map(|store| store.images));
        let mut disks = Vec::new();
        for path in paths {
            disks.extend(self.disks.filesystem(path, wanted).await);
        }
        blocking(move || self.scrape(&disks)).await
    }

    fn scrape(&self, disks: &[Filesystem]) -> String {
        let cgroups = &self.cgroups;
        let machine = &self.machine;
        let mut scrape = Scrape { text: Exposition::default(), devices: BTreeMap::new(), now: Timestamp::now() };
        scrape.machine(machine);

        let root = labels(Path::new(""), None, None);
        scrape.cgroup(cgroups.gauge(Path::new("")), &root, machine.booted_at, Some(machine.memory_bytes));
        scrape.network(&root, None);
        let by_device: BTreeMap<_, _> = disks.iter().map(|disk| (scrape.device(&disk.device), disk)).collect();
        by_device.iter().for_each(|(device, disk)| scrape.filesystem(&root.and("device", device), disk));
        for shared in cgroups.shared_paths() {
            scrape.cgroup(cgroups.gauge(&shared), &labels(&shared, None, None), machine.booted_at, None);
        }

        for listing in self.running_pods() {
            let Some(sandbox) = &listing.running.sandbox else { continue };
            let of_pod = cgroups.path_of(&listing.pod);
            scrape.cgroup(cgroups.gauge(&of_pod), &labels(&of_pod, Some(&listing), None), sandbox.started_at, None);
            for process in listing.running.containers.iter().chain([sandbox]) {
                let Some(cgroup) = &process.cgroup else { continue };
                let labels = labels(cgroup, Some(&listing), Some(process));
                scrape.cgroup(cgroups.gauge(cgroup), &labels, process.started_at, None);
                if process.id == sandbox.id {
                    scrape.network(&labels, sandbox.pid);
                }
            }
        }
        scrape.text.finish()
    }
}

fn labels(cgroup: &Path, listing: Option<&PodSnapshot>, process: Option<&RunningContainer>) -> Labels {
    let [namespace, pod] = listing.map_or(["", ""], |listing| listing.pod.full_name().into());
    let [container, image, name] = process.map_or([""; 3], |one| [&one.name, &one.image, &one.id].map(String::as_str));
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

struct Scrape {
    text: Exposition,
    /// Their names, by `major:minor`.
    devices: BTreeMap<String, String>,
    now: Timestamp,
}

impl Scrape {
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
        let facts = [
            ("machine_cpu_cores", machine.cpus),
            ("machine_cpu_physical_cores", distinct(|cpu| cpu.core.into())),
            ("machine_cpu_sockets", distinct(|cpu| cpu.socket)),
            ("machine_memory_bytes", machine.memory_bytes),
            ("machine_swap_bytes", machine.swap_bytes),
        ];
        facts.into_iter().for_each(|(name, value)| self.text.add(name, &Labels::of(ids), Some(value)));
        self.text.add("machine_scrape_error", &Labels::default(), Some(u8::from(machine::memory().is_err())));
    }

    /// `all_memory` is given for the root, which has no limit of its own.
    fn cgroup(&mut self, gauge: CgroupStats, labels: &Labels, started_at: Timestamp, all_memory: Option<i64>) {
        let Some(memory) = gauge.memory() else { return };
        let limit = all_memory.or(gauge.memory_limit());
        let quota = gauge.cpu_quota();
        let throttling = quota.and_then(|_| gauge.throttling());
        let throttling = throttling.as_ref();
        let whole_numbers = [
            ("container_last_seen", Some(self.now.as_second())),
            ("container_start_time_seconds", Some(started_at.as_second())),
            ("container_cpu_cfs_periods_total", throttling.map(|so_far| so_far.periods)),
            ("container_cpu_cfs_throttled_periods_total", throttling.map(|so_far| so_far.throttled_periods)),
            ("container_memory_usage_bytes", Some(memory.usage)),
            ("container_memory_working_set_bytes", Some(memory.working_set)),
            ("container_memory_rss", Some(memory.rss)),
            ("container_memory_cache", Some(memory.cache)),
            ("container_memory_mapped_file", Some(memory.mapped_file)),
            ("container_memory_swap", Some(memory.swap)),
            ("container_memory_max_usage_bytes", gauge.memory_peak()),
            ("container_memory_failcnt", gauge.memory_failures()),
            ("container_oom_events_total", gauge.oom_kills()),
            ("container_processes", gauge.processes().map(|all| all.len() as i64)),
            ("container_threads", gauge.threads()),
            ("container_threads_max", gauge.thread_limit().or(Some(0))),
            ("container_spec_cpu_period", gauge.cpu_period()),
            ("container_spec_cpu_quota", quota),
            ("container_spec_cpu_shares", gauge.cpu_shares()),
            ("container_spec_memory_limit_bytes", limit.or(Some(0))),
            ("container_spec_memory_reservation_limit_bytes", gauge.memory_reservation().or(Some(0))),
            ("container_spec_memory_swap_limit_bytes", limit.zip(gauge.swap_limit()).map(|(a, b)| a + b).or(Some(0))),
        ];
        whole_numbers.into_iter().for_each(|(name, value)| self.text.add(name, labels, value));
        for (kind, count) in [("pgfault", memory.page_faults), ("pgmajfault", memory.major_page_faults)] {
            let labels = labels.and("failure_type", kind).and("scope", "hierarchy");
            self.text.add("container_memory_failures_total", &labels, Some(count));
        }

        let by_mode = gauge.cpu_nanos_by_mode();
        self.text.add("container_cpu_usage_seconds_total", &labels.and("cpu", "total"), gauge.cpu_nanos().map(seconds));
        self.text.add("container_cpu_user_seconds_total", labels, by_mode.map(|[user, _]| seconds(user)));
        self.text.add("container_cpu_system_seconds_total", labels, by_mode.map(|[_, system]| seconds(system)));
        self.text.add(
            "container_cpu_cfs_throttled_seconds_total",
            labels,
            throttling.map(|all| seconds(all.throttled_nanos)),
        );
        self.stalls(gauge, labels);

        for (number, io) in gauge.io() {
            let labels = labels.and("device", &self.device(&number));
            self.text.add("container_fs_reads_total", &labels, Some(io.reads));
            self.text.add("container_fs_writes_total", &labels, Some(io.writes));
            self.text.add("container_fs_reads_bytes_total", &labels, Some(io.read_bytes));
            self.text.add("container_fs_writes_bytes_total", &labels, Some(io.written_bytes));
        }
    }

    fn stalls(&mut self, gauge: CgroupStats, labels: &Labels) {
        let names = [
            ("cpu", ["container_pressure_cpu_waiting_seconds_total", "container_pressure_cpu_stalled_seconds_total"]),
            (
                "memory",
                ["container_pressure_memory_waiting_seconds_total", "container_pressure_memory_stalled_seconds_total"],
            ),
            ("io", ["container_pressure_io_waiting_seconds_total", "container_pressure_io_stalled_seconds_total"]),
        ];
        for (resource, names) in names {
            for (name, stall) in names.into_iter().zip(gauge.stalls(resource).into_iter().flatten()) {
                self.text.add(name, labels, Some(seconds(stall.total * 1000)));
            }
        }
    }

    fn network(&mut self, labels: &Labels, pid: Option<i32>) {
        for interface in interface_stats::of(pid) {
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

    fn filesystem(&mut self, labels: &Labels, disk: &Filesystem) {
        self.text.add("container_fs_usage_bytes", labels, Some(disk.used.bytes));
        self.text.add("container_fs_limit_bytes", labels, Some(disk.bytes.capacity));
        self.text.add("container_fs_inodes_free", labels, Some(disk.inodes.available));
        self.text.add("container_fs_inodes_total", labels, Some(disk.inodes.capacity));
    }
}
