//! A cgroup's limits, and their form in cgroup v1, cgroup v2 and systemd.

use std::collections::BTreeMap;

use keelet_model::Quantity;

use super::memory_qos::MemoryProtection;

/// The lowest `cpu.shares` that the kernel accepts.
pub const MIN_SHARES: i64 = 2;

/// The limits to set on a cgroup. A limit that is `None` is left unchanged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CgroupLimits {
    pub cpu_shares: i64,
    pub cpu_quota: Option<CpuQuota>,
    pub memory: Option<i64>,
    /// Only cgroup v2 has this.
    pub memory_protection: Option<MemoryProtection>,
    pub pids: Option<i64>,
    /// Maps each page size to its limit, both in bytes.
    pub huge_pages: BTreeMap<i64, i64>,
}

/// A CFS quota: the cgroup may use `time` microseconds of CPU in each `period` of microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuQuota {
    pub time: i64,
    pub period: i64,
}

impl CpuQuota {
    /// The quota is at least a millisecond, which is the kernel's minimum.
    pub fn new(milli_cpus: i64, period: i64) -> Self {
        Self { time: (milli_cpus.saturating_mul(period) / 1000).max(1000), period }
    }
}

/// Converts a CPU request to `cpu.shares`, within the range that the kernel accepts.
pub fn milli_cpus_to_shares(milli_cpus: i64) -> i64 {
    (milli_cpus.saturating_mul(1024) / 1000).clamp(MIN_SHARES, 262_144)
}

/// Formats a huge page size as the names of cgroup files do, such as `2MB`.
pub fn page_size_name(bytes: i64) -> String {
    Quantity::from_bytes(bytes).to_string().replace('i', "B")
}

impl CgroupLimits {
    /// Returns `other` with the higher CPU quota and memory limit of the two, to hold while a pod is resized.
    pub fn widened(&self, other: &Self) -> Self {
        Self {
            cpu_quota: self.cpu_quota.zip(other.cpu_quota).map(|(a, b)| if a.time > b.time { a } else { b }),
            memory: self.memory.zip(other.memory).map(|(a, b)| a.max(b)),
            ..other.clone()
        }
    }

    fn cpu_weight(&self) -> i64 {
        1 + (self.cpu_shares - MIN_SHARES) * 9999 / 262_142
    }

    /// Returns the control files and their content, in the order in which to write them.
    pub fn files(&self, is_v2: bool) -> Vec<(String, String)> {
        let mut files = Vec::new();
        let mut set = |name: &str, value: Option<String>| files.extend(value.map(|value| (name.to_owned(), value)));
        let text = |number: Option<i64>| number.map(|number| number.to_string());
        if is_v2 {
            set("cpu.weight", text(Some(self.cpu_weight())));
            set("cpu.max", self.cpu_quota.map(|quota| format!("{} {}", quota.time, quota.period)));
            set("memory.max", text(self.memory));
        } else {
            set("cpu.shares", text(Some(self.cpu_shares)));
            set("cpu.cfs_period_us", text(self.cpu_quota.map(|quota| quota.period)));
            set("cpu.cfs_quota_us", text(self.cpu_quota.map(|quota| quota.time)));
            set("memory.limit_in_bytes", text(self.memory));
        }
        set("pids.max", text(self.pids));
        for (size, limit) in &self.huge_pages {
            set(
                &format!("hugetlb.{}.{}", page_size_name(*size), if is_v2 { "max" } else { "limit_in_bytes" }),
                text(Some(*limit)),
            );
        }
        files.extend(self.memory_protection.into_iter().flat_map(MemoryProtection::files));
        files
    }

    /// Returns the limits as properties of a slice. Without them, systemd would undo the limits at its next reload.
    pub fn systemd_properties(&self, is_v2: bool) -> Vec<(&'static str, u64)> {
        // systemd stores a quota in whole percent and would round it down, so it is rounded up here.
        let per_second =
            |quota: CpuQuota| (quota.time.saturating_mul(100).saturating_add(quota.period - 1) / quota.period) * 10_000;
        let properties = [
            if is_v2 { ("CPUWeight", Some(self.cpu_weight())) } else { ("CPUShares", Some(self.cpu_shares)) },
            ("CPUQuotaPerSecUSec", self.cpu_quota.map(per_second)),
            ("CPUQuotaPeriodUSec", self.cpu_quota.map(|quota| quota.period).filter(|period| *period != 100_000)),
            (if is_v2 { "MemoryMax" } else { "MemoryLimit" }, self.memory),
            ("TasksMax", self.pids),
        ];
        let properties = properties.into_iter().filter_map(|(name, value)| Some((name, value?.unsigned_abs())));
        properties.chain(self.memory_protection.into_iter().flat_map(MemoryProtection::systemd_properties)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_converted_for_v1_v2_and_systemd() {
        let cpu_quota = Some(CpuQuota::new(505, 100_000));
        let limits = CgroupLimits {
            memory_protection: None,
            cpu_shares: milli_cpus_to_shares(1000),
            cpu_quota,
            memory: Some(64),
            pids: None,
            huge_pages: [(2 << 20, 0)].into(),
        };
        let files = |is_v2| {
            limits.files(is_v2).iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", ")
        };
        assert_eq!(files(true), "cpu.weight=39, cpu.max=50500 100000, memory.max=64, hugetlb.2MB.max=0");
        assert_eq!(
            files(false),
            "cpu.shares=1024, cpu.cfs_period_us=100000, cpu.cfs_quota_us=50500, memory.limit_in_bytes=64, hugetlb.2MB.limit_in_bytes=0"
        );
        assert_eq!(
            limits.systemd_properties(true),
            [("CPUWeight", 39), ("CPUQuotaPerSecUSec", 510_000), ("MemoryMax", 64)]
        );
        assert_eq!(
            (milli_cpus_to_shares(0), milli_cpus_to_shares(i64::MAX), CpuQuota::new(1, 100_000).time),
            (2, 262_144, 1000)
        );
    }
}
