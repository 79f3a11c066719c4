//! What a cgroup uses, in either version. A cgroup can vanish at any moment, so every reading is optional.

use std::collections::BTreeMap;
use std::path::Path;

use keelet_host::cgroups::cgroupfs::Cgroupfs;
use keelet_host::machine;

/// Version 1 writes "no limit" as a number above this.
const UNLIMITED: i64 = 1 << 62;
/// The unit of `cpuacct.stat`, in nanoseconds.
const TICK: i64 = 10_000_000;

/// Its calls block.
#[derive(Clone, Copy)]
pub struct CgroupStats<'a> {
    pub(super) fs: &'a Cgroupfs,
    pub cgroup: &'a Path,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    pub usage: i64,
    /// What the kernel cannot drop at once.
    pub working_set: i64,
    pub rss: i64,
    pub cache: i64,
    pub mapped_file: i64,
    pub swap: i64,
    pub page_faults: i64,
    pub major_page_faults: i64,
}

pub struct Throttling {
    pub periods: i64,
    pub throttled_periods: i64,
    pub throttled_nanos: i64,
}

/// One line of a pressure file: for how long tasks have waited.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Stall {
    /// In microseconds.
    pub total: i64,
    avg10: f64,
    avg60: f64,
    avg300: f64,
}

#[derive(Default)]
pub struct Io {
    pub reads: i64,
    pub writes: i64,
    pub read_bytes: i64,
    pub written_bytes: i64,
}

/// A file with a name and a number on each line.
struct Table(String);

impl Table {
    fn get(&self, name: &str) -> Option<i64> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}

impl CgroupStats<'_> {
    fn either<T>(&self, v1: T, v2: T) -> T {
        if self.fs.is_v2() { v2 } else { v1 }
    }

    fn text(&self, file: &str) -> Option<String> {
        std::fs::read_to_string(self.fs.file(self.cgroup, file)?).ok()
    }

    /// A word of a file, unless it stands for "no limit".
    fn word(&self, file: &str, index: usize) -> Option<i64> {
        self.text(file)?.split_whitespace().nth(index)?.parse().ok().filter(|number| (0..UNLIMITED).contains(number))
    }

    fn number(&self, v1: &str, v2: &str) -> Option<i64> {
        self.word(self.either(v1, v2), 0)
    }

    fn table(&self, v1: &str, v2: &str) -> Option<Table> {
        self.text(self.either(v1, v2)).map(Table)
    }

    pub fn cpu_nanos(&self) -> Option<i64> {
        if self.fs.is_v2() {
            Some(Table(self.text("cpu.stat")?).get("usage_usec")? * 1000)
        } else {
            self.word("cpuacct.usage", 0)
        }
    }

    /// In user mode and in the kernel.
    pub fn cpu_nanos_by_mode(&self) -> Option<[i64; 2]> {
        let table = self.table("cpuacct.stat", "cpu.stat")?;
        let unit = self.either(TICK, 1000);
        let [user, system] = self.either(["user", "system"], ["user_usec", "system_usec"]);
        Some([table.get(user)? * unit, table.get(system)? * unit])
    }

    pub fn throttling(&self) -> Option<Throttling> {
        let table = Table(self.text("cpu.stat")?);
        let throttled_nanos =
            table.get("throttled_time").or(table.get("throttled_usec").map(|micros| micros * 1000))?;
        Some(Throttling {
            periods: table.get("nr_periods")?,
            throttled_periods: table.get("nr_throttled")?,
            throttled_nanos,
        })
    }

    pub fn cpu_quota(&self) -> Option<i64> {
        self.number("cpu.cfs_quota_us", "cpu.max")
    }

    pub fn cpu_period(&self) -> Option<i64> {
        self.word(self.either("cpu.cfs_period_us", "cpu.max"), self.either(0, 1))
    }

    pub fn cpu_shares(&self) -> Option<i64> {
        let number = self.number("cpu.shares", "cpu.weight")?;
        Some(self.either(number, 2 + (number - 1) * 262_142 / 9999))
    }

    pub fn memory(&self) -> Option<Memory> {
        if self.fs.is_v2() && self.cgroup.as_os_str().is_empty() {
            return memory_of_machine();
        }
        let usage = self.number("memory.usage_in_bytes", "memory.current")?;
        let table = Table(self.text("memory.stat")?);
        let get = |v1, v2| table.get(self.either(v1, v2)).unwrap_or(0);
        Some(Memory {
            usage,
            working_set: (usage - get("total_inactive_file", "inactive_file")).max(0),
            rss: get("total_rss", "anon"),
            cache: get("total_cache", "file"),
            mapped_file: get("total_mapped_file", "file_mapped"),
            swap: if self.fs.is_v2() { self.word("memory.swap.current", 0) } else { table.get("total_swap") }
                .unwrap_or(0),
            page_faults: get("total_pgfault", "pgfault"),
            major_page_faults: get("total_pgmajfault", "pgmajfault"),
        })
    }

    pub fn memory_peak(&self) -> Option<i64> {
        self.number("memory.max_usage_in_bytes", "memory.peak")
    }

    pub fn memory_limit(&self) -> Option<i64> {
        self.number("memory.limit_in_bytes", "memory.max")
    }

    pub fn memory_reservation(&self) -> Option<i64> {
        self.number("memory.soft_limit_in_bytes", "memory.min")
    }

    /// For swap alone.
    pub fn swap_limit(&self) -> Option<i64> {
        let limit = self.number("memory.memsw.limit_in_bytes", "memory.swap.max")?;
        Some(if self.fs.is_v2() { limit } else { limit - self.memory_limit()? })
    }

    /// How often it has hit its memory limit.
    pub fn memory_failures(&self) -> Option<i64> {
        if self.fs.is_v2() { Table(self.text("memory.events")?).get("max") } else { self.word("memory.failcnt", 0) }
    }

    pub fn oom_kills(&self) -> Option<i64> {
        self.table("memory.oom_control", "memory.events")?.get("oom_kill")
    }

    pub fn threads(&self) -> Option<i64> {
        self.word("pids.current", 0)
    }

    pub fn thread_limit(&self) -> Option<i64> {
        self.word("pids.max", 0)
    }

    /// Those in this very cgroup, without its children's.
    pub fn processes(&self) -> Option<Vec<i32>> {
        let list =
            std::fs::read_to_string(self.fs.file(self.cgroup, "memory.stat")?.with_file_name("cgroup.procs")).ok()?;
        Some(list.lines().filter_map(|pid| pid.parse().ok()).collect())
    }

    /// While some tasks waited for `cpu`, `memory` or `io`, and while all did. Only version 2 tells.
    pub fn stalls(&self, resource: &str) -> Option<[Stall; 2]> {
        let text = self.fs.is_v2().then(|| self.text(&format!("{resource}.pressure")))??;
        Some(["some", "full"].map(|kind| {
            let line = text.lines().find(|line| line.starts_with(kind)).unwrap_or_default();
            let [total, avg10, avg60, avg300] =
                ["total", "avg10", "avg60", "avg300"].map(|key| field(line, key).unwrap_or(0.0));
            Stall { total: total as i64, avg10, avg60, avg300 }
        }))
    }

    /// By the device's `major:minor`.
    pub fn io(&self) -> BTreeMap<String, Io> {
        let mut devices: BTreeMap<String, Io> = BTreeMap::new();
        if self.fs.is_v2() {
            for (device, line) in
                self.text("io.stat").unwrap_or_default().lines().filter_map(|line| line.split_once(' '))
            {
                let [reads, writes, read_bytes, written_bytes] =
                    ["rios", "wios", "rbytes", "wbytes"].map(|key| field(line, key).unwrap_or(0));
                devices.insert(device.into(), Io { reads, writes, read_bytes, written_bytes });
            }
            return devices;
        }
        let [counts, bytes] = ["serviced", "service_bytes"]
            .map(|file| Table(self.text(&format!("blkio.throttle.io_{file}_recursive")).unwrap_or_default()));
        for (device, _) in counts.0.lines().filter_map(|line| line.split_once(" Read ")) {
            let [reads, writes, read_bytes, written_bytes] =
                [(&counts, "Read"), (&counts, "Write"), (&bytes, "Read"), (&bytes, "Write")]
                    .map(|(table, operation)| table.get(&format!("{device} {operation}")).unwrap_or(0));
            devices.insert(device.into(), Io { reads, writes, read_bytes, written_bytes });
        }
        devices
    }
}

/// The value of `key=value` in a line.
fn field<T: std::str::FromStr>(line: &str, key: &str) -> Option<T> {
    line.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}

/// The root cgroup of version 2 keeps no account.
fn memory_of_machine() -> Option<Memory> {
    let facts = machine::memory().ok()?;
    let events = Table(std::fs::read_to_string("/proc/vmstat").ok()?);
    let rss = facts.anon_pages?.cast_signed();
    let cache = (facts.cached + facts.buffers).cast_signed();
    Some(Memory {
        usage: rss + cache,
        working_set: (rss + cache - facts.inactive_file?.cast_signed()).max(0),
        rss,
        cache,
        mapped_file: facts.mapped.cast_signed(),
        swap: facts.swap_total.saturating_sub(facts.swap_free).cast_signed(),
        page_faults: events.get("pgfault")?,
        major_page_faults: events.get("pgmajfault")?,
    })
}
