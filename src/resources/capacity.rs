//! What the node has, and what of it is left for pods.

use std::io;

use keelet_config::{Config, Signal};
use keelet_host::machine::Machine;
use keelet_host::machine::cpus::CpuSet;
use keelet_model::{Amounts, CPU, HUGE_PAGES, MEMORY, PODS, Quantity, STORAGE};

#[derive(Debug, Default)]
pub struct Capacity {
    pub total: Amounts,
    /// For the system and for Kubernetes' own daemons.
    pub reserved: Amounts,
    pub allocatable: Amounts,
}

impl Capacity {
    pub fn new(config: &Config, machine: &Machine, root_dir_bytes: i64) -> Self {
        let kubelet = &config.kubelet;
        let by_cores = Some(i64::from(kubelet.pods_per_core) * machine.cpus).filter(|pods| *pods > 0);
        let pods = i64::from(kubelet.max_pods).min(by_cores.unwrap_or(i64::MAX));
        let mut total = Amounts(
            [(CPU.into(), machine.cpus * 1000), (MEMORY.into(), machine.memory_bytes), (PODS.into(), pods)].into(),
        );
        if kubelet.local_storage_capacity_isolation {
            total.0.insert(STORAGE.into(), root_dir_bytes);
        }
        for (size, count) in &machine.huge_pages {
            total.0.insert(format!("{HUGE_PAGES}{}", Quantity::from_bytes(*size)), size * count);
        }

        let mut reserved = Amounts::of(&kubelet.kube_reserved);
        reserved.add(&Amounts::of(&kubelet.system_reserved));
        let listed = kubelet.reserved_system_cpus.parse::<CpuSet>().unwrap_or_default().0.len() as i64;
        reserved.0.extend((listed > 0).then(|| (CPU.into(), listed * 1000)));
        let mut withheld = reserved.clone();
        withheld.add(&Amounts([(MEMORY.into(), total.huge_pages().values().sum())].into()));
        for (name, signal) in [(MEMORY, Signal::Memory), (STORAGE, Signal::NodeFsBytes)] {
            if let Some(threshold) = kubelet.eviction_hard.get(&signal)
                && !config.options.experimental_allocatable_ignore_eviction
            {
                withheld.add(&Amounts([(name.into(), threshold.of(total.get(name)))].into()));
            }
        }
        let allocatable = total.0.iter().map(|(name, amount)| (name.clone(), (amount - withheld.get(name)).max(0)));
        Self { allocatable: Amounts(allocatable.collect()), total, reserved }
    }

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
        let left = Capacity::new(&config, &machine, 1000).allocatable;
        assert_eq!(
            [CPU, MEMORY, STORAGE, PODS, "hugepages-2Mi"].map(|name| left.get(name)),
            [0, (6 << 30) - (100 << 20), 900, 40, 1 << 30]
        );
    }
}
