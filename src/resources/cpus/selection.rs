//! Selects the CPUs for an assignment. The choices are the kubelet's, so a pod gets the same CPUs from either agent.
//!
//! Whole NUMA nodes, sockets and cores go first, so that a container shares few caches. Among the parts of one kind, the
//! one with the fewest free CPUs goes first, so that the others stay whole for later pods.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use keelet_config::CpuPolicyOption::{
    self, DistributeAcrossCores, DistributeAcrossNuma, FullPcpusOnly, PreferAlignByUncoreCache,
};
use keelet_host::machine::cpus::Cpu;

/// Gives the id of the NUMA node, socket, cache or core that a CPU belongs to.
type Level = fn(&Cpu) -> i64;

const NUMA_NODE: Level = |cpu| cpu.numa_node.into();
const SOCKET: Level = |cpu| cpu.socket;
const UNCORE_CACHE: Level = |cpu| cpu.uncore_cache;
const CORE: Level = |cpu| cpu.core.into();

/// Selects `count` of the CPUs in `free`. Returns `None` if there are too few.
pub fn select_cpus(
    topology: &[Cpu],
    options: &[CpuPolicyOption],
    free: &BTreeSet<u32>,
    count: usize,
) -> Option<BTreeSet<u32>> {
    if count == 0 {
        return Some(BTreeSet::new());
    }
    let free: Vec<Cpu> = topology.iter().filter(|cpu| free.contains(&cpu.id)).copied().collect();
    if free.len() < count {
        return None;
    }
    let unit = if options.contains(&FullPcpusOnly) { threads_per_core(topology) } else { 1 };
    let selection = |free, needed| Selection { topology, free, needed, taken: BTreeSet::new() };
    let whole = selection(free, count);
    let Some(shares) = options.contains(&DistributeAcrossNuma).then(|| whole.even_shares(unit)).flatten() else {
        return Some(whole.pack(options));
    };
    let of_node = |(node, share)| selection(whole.free_in(NUMA_NODE, node), share).pack(options);
    Some(shares.into_iter().flat_map(of_node).collect())
}

pub fn threads_per_core(topology: &[Cpu]) -> usize {
    (topology.len() / sizes(topology, CORE).len().max(1)).max(1)
}

/// Counts the CPUs in each part.
fn sizes(cpus: &[Cpu], level: Level) -> BTreeMap<i64, usize> {
    let mut sizes = BTreeMap::new();
    cpus.iter().for_each(|cpu| *sizes.entry(level(cpu)).or_default() += 1);
    sizes
}

struct Selection<'a> {
    topology: &'a [Cpu],
    /// In the order of their ids.
    free: Vec<Cpu>,
    needed: usize,
    taken: BTreeSet<u32>,
}

impl Selection<'_> {
    fn pack(mut self, options: &[CpuPolicyOption]) -> BTreeSet<u32> {
        let [outer, inner] = self.hierarchy();
        self.take_whole(&[outer]);
        self.take_whole(&[outer, inner]);
        if options.contains(&PreferAlignByUncoreCache) {
            self.take_by_uncore_cache();
        }
        let rest = if options.contains(&DistributeAcrossCores) {
            // The kernel numbers the first threads of all cores before the second ones.
            self.in_order(&self.levels_to(SOCKET))
        } else {
            self.take_whole(&[outer, inner, CORE]);
            self.in_order(&[outer, inner, CORE])
        };
        self.take(&rest[..self.needed]);
        self.taken
    }

    /// A socket may hold several NUMA nodes, or the other way round.
    fn hierarchy(&self) -> [Level; 2] {
        let has_more_nodes = sizes(self.topology, NUMA_NODE).len() > sizes(self.topology, SOCKET).len();
        if has_more_nodes { [SOCKET, NUMA_NODE] } else { [NUMA_NODE, SOCKET] }
    }

    /// Returns the levels from the outermost down to NUMA nodes or sockets.
    fn levels_to(&self, level: Level) -> Vec<Level> {
        let [outer, _] = self.hierarchy();
        vec![outer, level]
    }

    /// Sorts the free CPUs by each level in turn, with the fullest part first.
    fn in_order(&self, levels: &[Level]) -> Vec<Cpu> {
        let free_sizes: Vec<_> = levels.iter().map(|level| (level, sizes(&self.free, *level))).collect();
        let place =
            |cpu: &Cpu| Vec::from_iter(free_sizes.iter().map(|(level, sizes)| (sizes[&level(cpu)], level(cpu))));
        let mut cpus = self.free.clone();
        cpus.sort_by_cached_key(place);
        cpus
    }

    /// Returns the ids of the last level's parts that have free CPUs, in order.
    fn parts(&self, levels: &[Level]) -> Vec<i64> {
        let mut seen = BTreeSet::new();
        let ids = self.in_order(levels).into_iter().filter_map(|cpu| levels.last().map(|level| level(&cpu)));
        ids.filter(|id| seen.insert(*id)).collect()
    }

    fn free_in(&self, level: Level, part: i64) -> Vec<Cpu> {
        self.free.iter().filter(|cpu| level(cpu) == part).copied().collect()
    }

    fn take(&mut self, cpus: &[Cpu]) {
        self.needed -= cpus.len();
        self.taken.extend(cpus.iter().map(|cpu| cpu.id));
        self.free.retain(|cpu| !self.taken.contains(&cpu.id));
    }

    /// Takes each part of the last level that is all free, and not larger than what is still needed.
    fn take_whole(&mut self, levels: &[Level]) {
        let Some(&level) = levels.last() else { return };
        let whole_sizes = sizes(self.topology, level);
        for part in self.parts(levels) {
            if whole_sizes[&part] <= self.needed {
                let cpus = self.free_in(level, part);
                if cpus.len() == whole_sizes[&part] {
                    self.take(&cpus);
                }
            }
        }
    }

    /// Takes whole last-level caches, and the rest from the first cache whose lowest cores give just that.
    fn take_by_uncore_cache(&mut self) {
        let levels = [self.levels_to(NUMA_NODE), vec![UNCORE_CACHE]].concat();
        let caches = self.parts(&levels);
        self.take_whole(&levels);
        let threads = threads_per_core(self.topology);
        for cache in caches {
            let mut cpus = self.free_in(UNCORE_CACHE, cache);
            let cores: Vec<i64> = sizes(&cpus, CORE).into_keys().take(self.needed.div_ceil(threads)).collect();
            cpus.retain(|cpu| cores.contains(&CORE(cpu)));
            if cpus.len() >= self.needed {
                self.take(&cpus[..self.needed]);
            }
        }
    }

    /// Splits the request evenly, in multiples of `unit`, over as few NUMA nodes as can serve it. The emptiest nodes are
    /// used, which leaves all of them most alike. Returns `None` if there is no such split.
    fn even_shares(&self, unit: usize) -> Option<Vec<(i64, usize)>> {
        let units = Some(self.needed / unit).filter(|units| *units > 0 && self.needed.is_multiple_of(unit))?;
        let node_count = sizes(self.topology, NUMA_NODE).len();
        let fewest = units.div_ceil(self.topology.len().div_ceil(unit).div_ceil(node_count));
        let free = sizes(&self.free, NUMA_NODE);
        let in_order = self.parts(&self.levels_to(NUMA_NODE));
        let mut emptiest = in_order.clone();
        emptiest.sort_by_key(|node| Reverse(free[node]));
        (fewest..=units.min(emptiest.len())).find_map(|count| {
            let chosen = in_order.iter().filter(|node| emptiest[..count].contains(node));
            let mut shares: Vec<(i64, usize)> = chosen.map(|node| (*node, units / count * unit)).collect();
            for _ in 0..units % count {
                shares
                    .iter_mut()
                    .min_by_key(|(node, share)| (Reverse(free[node].saturating_sub(*share)), *share))?
                    .1 += unit;
            }
            shares.iter().all(|(node, share)| *share <= free[node]).then_some(shares)
        })
    }
}

#[cfg(test)]
mod tests {
    use keelet_host::machine::cpus::CpuSet;

    use super::*;

    /// Two cores share each last-level cache, and a core's second thread has the id of its first plus the core count.
    fn machine(sockets: u32, nodes_per_socket: u32, cores_per_node: u32, threads: u32) -> Vec<Cpu> {
        let cores = sockets * nodes_per_socket * cores_per_node;
        let cpu = |id| {
            let core = id % cores;
            let numa_node = core / cores_per_node;
            Cpu { id, core, numa_node, socket: (numa_node / nodes_per_socket).into(), uncore_cache: (core / 2).into() }
        };
        (0..cores * threads).map(cpu).collect()
    }

    fn select(topology: &[Cpu], options: &[CpuPolicyOption], free: &str, count: usize) -> String {
        CpuSet(select_cpus(topology, options, &free.parse::<CpuSet>().unwrap().0, count).unwrap_or_default())
            .to_string()
    }

    #[test]
    fn each_option_places_cpus_in_its_own_way() {
        let topology = machine(2, 1, 4, 2);
        for (options, count, wanted) in [
            (&[][..], 3, "1,8-9"),
            (&[], 9, "4-8,12-15"),
            (&[], 16, ""),
            (&[DistributeAcrossCores], 3, "1-3"),
            (&[PreferAlignByUncoreCache], 4, "2-3,10-11"),
            (&[DistributeAcrossNuma], 10, "1-2,4-6,8-10,12-13"),
        ] {
            assert_eq!(select(&topology, options, "1-15", count), wanted, "{options:?} {count}");
        }
    }
}
