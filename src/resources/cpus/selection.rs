//! Selects the CPUs for an assignment, so that they are close to each other and the remaining cores stay whole.

use std::collections::{BTreeMap, BTreeSet};

use keelet_host::machine::cpus::Cpu;

/// Selects `count` of the CPUs in `free`. Returns `None` if there are too few.
pub fn select_cpus(
    topology: &[Cpu],
    free: &BTreeSet<u32>,
    count: usize,
    full_pcpus_only: bool,
) -> Option<BTreeSet<u32>> {
    let mut cores: BTreeMap<u32, Vec<&Cpu>> = BTreeMap::new();
    topology.iter().for_each(|cpu| cores.entry(cpu.core).or_default().push(cpu));
    let mut nodes: BTreeMap<(u32, i64), Vec<Core>> = BTreeMap::new();
    for threads in cores.values() {
        let ids: Vec<u32> = threads.iter().map(|cpu| cpu.id).filter(|id| free.contains(id)).collect();
        let core = Core { is_whole: ids.len() == threads.len(), free: ids };
        if core.is_whole || !full_pcpus_only {
            nodes.entry((threads[0].numa_node, threads[0].socket)).or_default().push(core);
        }
    }

    // The fullest NUMA node that has room for all comes first. If none has, the emptiest do, so that few are used.
    let mut nodes: Vec<Vec<Core>> = nodes.into_values().collect();
    nodes.sort_by_key(|cores| {
        let free_count: usize = cores.iter().map(|core| core.free.len()).sum();
        (free_count < count, free_count.abs_diff(count))
    });
    let mut chosen = BTreeSet::new();
    for mut cores in nodes {
        for core in cores.iter_mut().filter(|core| core.is_whole) {
            if chosen.len() + core.free.len() <= count {
                chosen.extend(core.free.drain(..));
            }
        }
        cores.sort_by_key(|core| core.is_whole);
        let threads = cores.iter().flat_map(|core| &core.free).filter(|_| !full_pcpus_only);
        chosen.extend(threads.take(count - chosen.len()));
    }
    (chosen.len() == count).then_some(chosen)
}

struct Core {
    free: Vec<u32>,
    /// Whether all of the core's threads are free.
    is_whole: bool,
}
