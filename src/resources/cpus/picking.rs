//! Which CPUs to give: close to each other, and so that what is left stays whole.

use std::collections::{BTreeMap, BTreeSet};

use keelet_host::machine::cpus::Cpu;

/// `count` of the CPUs in `free`, if there are that many.
pub fn pick(all: &[Cpu], free: &BTreeSet<u32>, count: usize, whole_cores_only: bool) -> Option<BTreeSet<u32>> {
    let mut cores: BTreeMap<u32, Vec<&Cpu>> = BTreeMap::new();
    all.iter().for_each(|cpu| cores.entry(cpu.core).or_default().push(cpu));
    let mut nodes: BTreeMap<(u32, i64), Vec<Core>> = BTreeMap::new();
    for threads in cores.values() {
        let ids: Vec<u32> = threads.iter().map(|cpu| cpu.id).filter(|id| free.contains(id)).collect();
        let core = Core { is_whole: ids.len() == threads.len(), free: ids };
        if core.is_whole || !whole_cores_only {
            nodes.entry((threads[0].numa_node, threads[0].socket)).or_default().push(core);
        }
    }

    // The fullest node that has room for all. Failing that, as few nodes as will do.
    let mut nodes: Vec<Vec<Core>> = nodes.into_values().collect();
    nodes.sort_by_key(|cores| {
        let room: usize = cores.iter().map(|core| core.free.len()).sum();
        (room < count, room.abs_diff(count))
    });
    let mut chosen = BTreeSet::new();
    for mut cores in nodes {
        for core in cores.iter_mut().filter(|core| core.is_whole) {
            if chosen.len() + core.free.len() <= count {
                chosen.extend(core.free.drain(..));
            }
        }
        cores.sort_by_key(|core| core.is_whole);
        let threads = cores.iter().flat_map(|core| &core.free).filter(|_| !whole_cores_only);
        chosen.extend(threads.take(count - chosen.len()));
    }
    (chosen.len() == count).then_some(chosen)
}

struct Core {
    free: Vec<u32>,
    is_whole: bool,
}
