//! Reads a cgroup's usage and limits, under cgroup v1 or v2. A cgroup can vanish at any moment, so every reading is
//! optional.

use std::cell::{LazyCell, OnceCell};
use std::collections::BTreeMap;
use std::path::Path;

use keelet_host::cgroups::cgroupfs::Cgroupfs;
use keelet_host::cgroups::reader::CgroupReader;
use keelet_host::machine;

/// Cgroup v1 reports "no limit" as a number above this.
const UNLIMITED: i64 = 1 << 62;
/// The unit of `cpuacct.stat`, in nanoseconds.
const NANOS_PER_TICK: i64 = 10_000_000;

/// Reads the statistics of one cgroup. Its methods read files, so they block. It is meant for one look at the cgroup.
pub struct CgroupStats<'a> {
    fs: &'a Cgroupfs,
    pub cgroup: &'a Path,
    files: CgroupReader<'a>,
    /// Several figures come from each of these files, which are read only once.
    cpu_stat: OnceCell<Option<FlatKeyed>>,
    memory_events: OnceCell<Option<FlatKeyed>>,
    memory_limit: OnceCell<Option<i64>>,
}

/// A cgroup's memory usage in bytes, and its counts of page faults.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryStats {
    pub usage: i64,
    /// The usage without inactive file pages, which the kernel can drop at once.
    pub working_set: i64,
    pub rss: i64,
    pub cache: i64,
    pub active_file: i64,
    pub inactive_file: i64,
    /// Cgroup v1 has this figure in a file of its own.
    pub kernel: Option<i64>,
    pub mapped_file: i64,
    pub swap: i64,
    pub page_faults: i64,
    pub major_page_faults: i64,
}

/// How often, and for how long, the CFS quota has throttled a cgroup.
pub struct CpuThrottling {
    pub periods: i64,
    pub throttled_periods: i64,
    pub throttled_nanos: i64,
}

/// One line of pressure stall information (PSI). The fields are serialised by these names in `/stats/summary`.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct PsiData {
    /// The time for which tasks have stalled, in microseconds.
    pub total: i64,
    avg10: f64,
    avg60: f64,
    avg300: f64,
}

/// A cgroup's operations on one block device.
#[derive(Default)]
pub struct IoStats {
    pub reads: i64,
    pub writes: i64,
    pub read_bytes: i64,
    pub written_bytes: i64,
}

/// The content of a file in the kernel's flat keyed format, which has a name and a number on each line.
struct FlatKeyed(String);

impl FlatKeyed {
    /// The name has to be a whole word at the start of a line, because `total_cache` also contains `cache`.
    fn get(&self, name: &str) -> Option<i64> {
        let text = &self.0;
        text.match_indices(name).find_map(|(start, _)| {
            let rest = text[start + name.len()..].strip_prefix(' ')?;
            let starts_line = start == 0 || text[..start].ends_with('\n');
            rest.lines().next().filter(|_| starts_line)?.parse().ok()
        })
    }
}

impl<'a> CgroupStats<'a> {
    pub(super) fn new(fs: &'a Cgroupfs, cgroup: &'a Path) -> Self {
        Self {
            fs,
            cgroup,
            files: CgroupReader::new(fs, cgroup),
            cpu_stat: OnceCell::new(),
            memory_events: OnceCell::new(),
            memory_limit: OnceCell::new(),
        }
    }

    fn by_version<T>(&self, v1: T, v2: T) -> T {
        if self.fs.is_v2() { v2 } else { v1 }
    }

    /// Reads the number at `index` among a file's words. Returns `None` if it means "no limit".
    fn number_at(&self, file: &str, index: usize) -> Option<i64> {
        self.files
            .read(file)?
            .split_whitespace()
            .nth(index)?
            .parse()
            .ok()
            .filter(|number| (0..UNLIMITED).contains(number))
    }

    fn number(&self, v1: &str, v2: &str) -> Option<i64> {
        self.number_at(self.by_version(v1, v2), 0)
    }

    fn flat_keyed(&self, file: &str) -> Option<FlatKeyed> {
        self.files.read(file).map(FlatKeyed)
    }

    fn cpu_stat(&self) -> Option<&FlatKeyed> {
        self.cpu_stat.get_or_init(|| self.flat_keyed("cpu.stat")).as_ref()
    }

    fn memory_events(&self) -> Option<&FlatKeyed> {
        let file = self.by_version("memory.oom_control", "memory.events");
        self.memory_events.get_or_init(|| self.flat_keyed(file)).as_ref()
    }

    pub fn cpu_nanos(&self) -> Option<i64> {
        if self.fs.is_v2() {
            Some(self.cpu_stat()?.get("usage_usec")? * 1000)
        } else {
            self.number_at("cpuacct.usage", 0)
        }
    }

    /// Returns the CPU time spent in user mode and in the kernel, in that order.
    pub fn cpu_nanos_by_mode(&self) -> Option<[i64; 2]> {
        let read = |stat: &FlatKeyed, user, system, unit| Some([stat.get(user)? * unit, stat.get(system)? * unit]);
        if self.fs.is_v2() {
            read(self.cpu_stat()?, "user_usec", "system_usec", 1000)
        } else {
            read(&self.flat_keyed("cpuacct.stat")?, "user", "system", NANOS_PER_TICK)
        }
    }

    pub fn throttling(&self) -> Option<CpuThrottling> {
        let stat = self.cpu_stat()?;
        let throttled_nanos = stat.get("throttled_time").or(stat.get("throttled_usec").map(|micros| micros * 1000))?;
        Some(CpuThrottling {
            periods: stat.get("nr_periods")?,
            throttled_periods: stat.get("nr_throttled")?,
            throttled_nanos,
        })
    }

    pub fn cpu_quota(&self) -> Option<i64> {
        self.number("cpu.cfs_quota_us", "cpu.max")
    }

    pub fn cpu_period(&self) -> Option<i64> {
        self.number_at(self.by_version("cpu.cfs_period_us", "cpu.max"), self.by_version(0, 1))
    }

    /// Under cgroup v2, the weight is converted back to shares.
    pub fn cpu_shares(&self) -> Option<i64> {
        let number = self.number("cpu.shares", "cpu.weight")?;
        Some(self.by_version(number, 2 + (number - 1) * 262_142 / 9999))
    }

    pub fn memory(&self) -> Option<MemoryStats> {
        if self.fs.is_v2() && self.cgroup.as_os_str().is_empty() {
            return memory_of_machine();
        }
        let usage = self.number("memory.usage_in_bytes", "memory.current")?;
        let stat = self.flat_keyed("memory.stat")?;
        let find = |name| stat.get(name);
        let get = |v1, v2| find(self.by_version(v1, v2)).unwrap_or(0);
        Some(MemoryStats {
            usage,
            working_set: (usage - get("total_inactive_file", "inactive_file")).max(0),
            rss: get("total_rss", "anon"),
            cache: get("total_cache", "file"),
            active_file: get("total_active_file", "active_file"),
            inactive_file: get("total_inactive_file", "inactive_file"),
            kernel: find("kernel"),
            mapped_file: get("total_mapped_file", "file_mapped"),
            swap: if self.fs.is_v2() { self.number_at("memory.swap.current", 0) } else { find("total_swap") }
                .unwrap_or(0),
            page_faults: get("total_pgfault", "pgfault"),
            major_page_faults: get("total_pgmajfault", "pgmajfault"),
        })
    }

    pub fn kernel_memory_v1(&self) -> Option<i64> {
        self.number_at("memory.kmem.usage_in_bytes", 0)
    }

    pub fn memory_peak(&self) -> Option<i64> {
        self.number("memory.max_usage_in_bytes", "memory.peak")
    }

    pub fn memory_limit(&self) -> Option<i64> {
        *self.memory_limit.get_or_init(|| self.number("memory.limit_in_bytes", "memory.max"))
    }

    pub fn memory_reservation(&self) -> Option<i64> {
        self.number("memory.soft_limit_in_bytes", "memory.min")
    }

    /// Returns the limit on swap alone. Cgroup v1 stores it as a sum with the memory limit.
    pub fn swap_limit(&self) -> Option<i64> {
        let included = if self.fs.is_v2() { 0 } else { self.memory_limit()? };
        Some(self.number("memory.memsw.limit_in_bytes", "memory.swap.max")? - included)
    }

    /// Returns how often the cgroup has hit its memory limit.
    pub fn memory_failures(&self) -> Option<i64> {
        if self.fs.is_v2() { self.memory_events()?.get("max") } else { self.number_at("memory.failcnt", 0) }
    }

    pub fn oom_kills(&self) -> Option<i64> {
        self.memory_events()?.get("oom_kill")
    }

    pub fn threads(&self) -> Option<i64> {
        self.number_at("pids.current", 0)
    }

    pub fn thread_limit(&self) -> Option<i64> {
        self.number_at("pids.max", 0)
    }

    /// Returns the PIDs in this cgroup, without those in its children.
    pub fn processes(&self) -> Option<Vec<i32>> {
        Some(self.files.read_processes()?.lines().filter_map(|pid| pid.parse().ok()).collect())
    }

    /// Returns the `some` and `full` lines for `cpu`, `memory` or `io`. Only cgroup v2 has them.
    pub fn psi(&self, resource: &str) -> Option<[PsiData; 2]> {
        let text = self.fs.is_v2().then(|| self.files.read(&format!("{resource}.pressure")))??;
        Some(["some", "full"].map(|kind| {
            let line = text.lines().find(|line| line.starts_with(kind)).unwrap_or_default();
            let [total, avg10, avg60, avg300] =
                ["total", "avg10", "avg60", "avg300"].map(|key| field(line, key).unwrap_or(0.0));
            PsiData { total: total as i64, avg10, avg60, avg300 }
        }))
    }

    /// The result is keyed by the device's `major:minor`.
    pub fn io(&self) -> BTreeMap<String, IoStats> {
        let mut devices: BTreeMap<String, IoStats> = BTreeMap::new();
        if self.fs.is_v2() {
            for (device, line) in
                self.files.read("io.stat").unwrap_or_default().lines().filter_map(|line| line.split_once(' '))
            {
                let [reads, writes, read_bytes, written_bytes] =
                    ["rios", "wios", "rbytes", "wbytes"].map(|key| field(line, key).unwrap_or(0));
                devices.insert(device.into(), IoStats { reads, writes, read_bytes, written_bytes });
            }
            return devices;
        }
        let read =
            |file| FlatKeyed(self.files.read(&format!("blkio.throttle.io_{file}_recursive")).unwrap_or_default());
        let counts = read("serviced");
        let bytes = LazyCell::new(|| read("service_bytes"));
        for (device, _) in counts.0.lines().filter_map(|line| line.split_once(" Read ")) {
            let [reads, writes, read_bytes, written_bytes] =
                [(&counts, "Read"), (&counts, "Write"), (&*bytes, "Read"), (&*bytes, "Write")]
                    .map(|(stat, operation)| stat.get(&format!("{device} {operation}")).unwrap_or(0));
            devices.insert(device.into(), IoStats { reads, writes, read_bytes, written_bytes });
        }
        devices
    }
}

/// Parses the value of `key=value` in a line.
fn field<T: std::str::FromStr>(line: &str, key: &str) -> Option<T> {
    line.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}

/// Reads the whole node's usage from `/proc`, because the root of cgroup v2 has no `memory.current`.
fn memory_of_machine() -> Option<MemoryStats> {
    let meminfo = machine::memory().ok()?;
    let vmstat = FlatKeyed(std::fs::read_to_string("/proc/vmstat").ok()?);
    let rss = meminfo.anon_pages?.cast_signed();
    let cache = (meminfo.cached + meminfo.buffers).cast_signed();
    Some(MemoryStats {
        usage: rss + cache,
        working_set: (rss + cache - meminfo.inactive_file?.cast_signed()).max(0),
        rss,
        cache,
        active_file: meminfo.active_file?.cast_signed(),
        inactive_file: meminfo.inactive_file?.cast_signed(),
        kernel: None,
        mapped_file: meminfo.mapped.cast_signed(),
        swap: meminfo.swap_total.saturating_sub(meminfo.swap_free).cast_signed(),
        page_faults: vmstat.get("pgfault")?,
        major_page_faults: vmstat.get("pgmajfault")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_not_mistaken_for_a_part_of_another() {
        let stat = FlatKeyed("inactive_file 1\nfile_mapped 2\nfile 3\nactive_file 4\n18:0 Read 5\n8:0 Read 6".into());
        let found = ["inactive_file", "file", "active_file", "8:0 Read", "mapped"].map(|key| stat.get(key));
        assert_eq!(found, [Some(1), Some(3), Some(4), Some(6), None]);
    }
}
