//! The node's capacity, its reservations, and what is allocatable to pods.

use std::io;

use keelet_config::{Config, EvictionSignal};
use keelet_host::machine::Machine;
use keelet_host::machine::cpus::CpuSet;
use keelet_model::{CPU, EPHEMERAL_STORAGE, HUGE_PAGES_PREFIX, MEMORY, PODS, Quantity, ResourceAmounts};

/// The node's resources, without the extended ones. CPU is in millicores, and memory and storage are in bytes.
#[derive(Debug, Default)]
pub struct Capacity {
    pub total: ResourceAmounts,
    /// The sum of `systemReserved` and `kubeReserved`.
    pub reserved: ResourceAmounts,
    /// The total, less the reservations and the hard eviction thresholds. Huge pages do not count as memory.
    pub allocatable: ResourceAmounts,
}

impl Capacity {
    /// `root_dir_bytes` is the size of the filesystem that holds `--root-dir`.
    pub fn new(config: &Config, machine: &Machine, root_dir_bytes: i64) -> Self {
        let kubelet = &config.kubelet;
        let pods_by_cores = Some(i64::from(kubelet.pods_per_core) * machine.cpus).filter(|pods| *pods > 0);
        let pods = i64::from(kubelet.max_pods).min(pods_by_cores.unwrap_or(i64::MAX));
        let mut total = ResourceAmounts(
            [(CPU.into(), machine.cpus * 1000), (MEMORY.into(), machine.memory_bytes), (PODS.into(), pods)].into(),
        );
        if kubelet.local_storage_capacity_isolation {
            total.0.insert(EPHEMERAL_STORAGE.into(), root_dir_bytes);
        }
        for (size, count) in &machine.huge_pages {
            total.0.insert(format!("{HUGE_PAGES_PREFIX}{}", Quantity::from_bytes(*size)), size * count);
        }

        let mut reserved = ResourceAmounts::of(&kubelet.kube_reserved);
        reserved.add(&ResourceAmounts::of(&kubelet.system_reserved));
        let reserved_cpus = kubelet.reserved_system_cpus.parse::<CpuSet>().unwrap_or_default().0.len() as i64;
        if reserved_cpus > 0 {
            reserved.0.insert(CPU.into(), reserved_cpus * 1000);
        }
        let mut unallocatable = reserved.clone();
        unallocatable.add(&ResourceAmounts([(MEMORY.into(), total.huge_pages().values().sum())].into()));
        for (name, signal) in [(MEMORY, EvictionSignal::Memory), (EPHEMERAL_STORAGE, EvictionSignal::NodeFsBytes)] {
            if let Some(threshold) = kubelet.eviction_hard.get(&signal)
                && !config.options.experimental_allocatable_ignore_eviction
            {
                unallocatable.add(&ResourceAmounts([(name.into(), threshold.of(total.get(name)))].into()));
            }
        }
        let allocatable =
            total.0.iter().map(|(name, amount)| (name.clone(), (amount - unallocatable.get(name)).max(0)));
        Self { allocatable: ResourceAmounts(allocatable.collect()), total, reserved }
    }

    /// Fails if the reservations take all of the node's memory or PIDs.
    pub fn leaves_room_for_pods(&self, machine: &Machine) -> io::Result<()> {
        if self.reserved.get(MEMORY) < machine.memory_bytes && self.reserved.get("pid") < machine.max_pids {
            return Ok(());
        }
        Err(io::Error::other("kubeReserved and systemReserved leave no memory or no PIDs for pods; lower them"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocatable_is_what_reservations_eviction_and_huge_pages_leave() {
        let config = Config::sample(
            "--kube-reserved=cpu=100m,memory=1Gi --system-reserved=cpu=5 --pods-per-core=10 \
             --eviction-hard=memory.available<100Mi,nodefs.available<10%",
        );
        let machine =
            Machine { cpus: 4, memory_bytes: 8 << 30, huge_pages: [(2 << 20, 512)].into(), ..Machine::default() };
        let allocatable = Capacity::new(&config, &machine, 1000).allocatable;
        assert_eq!(
            [CPU, MEMORY, EPHEMERAL_STORAGE, PODS, "hugepages-2Mi"].map(|name| allocatable.get(name)),
            [0, (6 << 30) - (100 << 20), 900, 40, 1 << 30]
        );
    }
}
