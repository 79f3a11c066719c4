//! Finds the sets of NUMA nodes that are worth a look, and ranks them.

use std::collections::BTreeSet;

use keelet_host::machine::Machine;

use super::hints::{Supply, TopologyHints};
use super::mask::NumaMask;

/// Up to this many nodes, all sets are tried, as in the kubelet. Beyond it, one set is grown from each node.
const MOST_NODES_FOR_FULL_SEARCH: u32 = 8;

/// The machine's NUMA nodes.
#[derive(Clone, Default)]
pub struct NumaNodes {
    pub(super) all: NumaMask,
    /// Indexed by two node ids. It is empty unless close nodes are preferred.
    distances: Vec<Vec<u32>>,
}

impl NumaNodes {
    pub fn new(machine: &Machine, prefers_closest: bool) -> Self {
        let row = |from: u32| {
            let node = machine.numa_nodes.iter().find(|node| node.id == from);
            (0..NumaMask::LIMIT)
                .map(|to| node.and_then(|node| node.distances.get(&to)).map_or(0, |found| *found))
                .collect()
        };
        Self {
            all: machine.numa_nodes.iter().map(|node| node.id).collect(),
            distances: (0..NumaMask::LIMIT).filter(|_| prefers_closest).map(row).collect(),
        }
    }

    pub(super) fn is_fully_searched(&self) -> bool {
        self.all.count() <= MOST_NODES_FOR_FULL_SEARCH
    }

    /// Orders sets from best to worst: fewer nodes, then closer ones, then lower ones.
    pub(super) fn rank(&self, nodes: NumaMask) -> (u32, u64, NumaMask) {
        let from = |one| nodes.ids().map(move |other| u64::from(self.distance(one, other)));
        (nodes.count(), nodes.ids().flat_map(from).sum(), nodes)
    }

    /// Returns the best set that satisfies `hints` and includes `nodes`.
    pub fn best_superset(&self, hints: &TopologyHints, nodes: NumaMask) -> Option<NumaMask> {
        let mut hints = hints.clone();
        hints.required.extend(nodes.ids().map(NumaMask::of));
        let sets = self.candidates(&[&hints]).into_iter().filter(|set| hints.is_satisfied_by(*set));
        sets.min_by_key(|set| self.rank(*set))
    }

    /// Returns the sets that may satisfy all of `hints`.
    pub(super) fn candidates(&self, hints: &[&TopologyHints]) -> BTreeSet<NumaMask> {
        if self.is_fully_searched() {
            return self.all.subsets().collect();
        }
        let groups = || hints.iter().flat_map(|hints| hints.groups.iter().copied());
        let within = hints.iter().fold(self.all, |nodes, hints| nodes & hints.within);
        let ungrouped = groups().fold(within, |nodes, group| nodes - group);
        let required = hints.iter().flat_map(|hints| &hints.required).filter_map(|nodes| nodes.ids().next()).collect();
        let demands = hints.iter().flat_map(|hints| &hints.demands).map(|demand| (demand.request, &demand.free));
        let mut sets = self.grown_sets(ungrouped, required, demands.collect());
        sets.extend(groups());
        sets
    }

    /// Returns how many nodes the request would need if nothing were allocated.
    pub(super) fn fewest_nodes(&self, hints: &TopologyHints) -> u32 {
        let within = self.all & hints.within;
        let sets = if self.is_fully_searched() {
            within.subsets().collect()
        } else {
            let demands = hints.demands.iter().map(|demand| (demand.request, &demand.capacity));
            self.grown_sets(within, NumaMask::EMPTY, demands.collect())
        };
        let has_room = |set: &NumaMask| hints.demands.iter().all(|demand| demand.capacity.near(*set) >= demand.request);
        sets.into_iter().filter(has_room).map(NumaMask::count).min().unwrap_or(within.count())
    }

    /// Starts at each node in turn, and adds the node that covers most of what is lacking until nothing is. So if one or
    /// two nodes can meet the demands, they are found. A larger set may have more nodes than the best one.
    fn grown_sets(&self, within: NumaMask, required: NumaMask, demands: Vec<(i64, &Supply)>) -> BTreeSet<NumaMask> {
        let offer = |id| demands.iter().map(|(_, supply)| supply.near(NumaMask::of(id))).collect();
        let offers: Vec<Vec<i64>> = (0..NumaMask::LIMIT).map(offer).collect();
        let mut visited = BTreeSet::new();
        let grow = |first: u32| {
            let mut set = required | NumaMask::of(first);
            // A set that an earlier start has passed through leads to the same end.
            while visited.insert(set) {
                let lacking: Vec<i64> =
                    demands.iter().map(|(request, supply)| (request - supply.near(set)).max(0)).collect();
                if lacking.iter().all(|amount| *amount == 0) {
                    return Some(set);
                }
                let share = |(offer, lacking): (&i64, &i64)| *offer.min(lacking) as f32 / *lacking.max(&1) as f32;
                let gain = |id: u32| offers[id as usize].iter().zip(&lacking).map(share).sum::<f32>();
                let choices = (within - set).ids().map(|id| (-gain(id), self.distance(first, id), id));
                let (_, _, best) = choices.reduce(|best, other| if other < best { other } else { best })?;
                set = set | NumaMask::of(best);
            }
            None
        };
        within.ids().filter_map(grow).collect()
    }

    fn distance(&self, from: u32, to: u32) -> u32 {
        self.distances.get(from as usize).map_or(0, |row| row[to as usize])
    }
}
