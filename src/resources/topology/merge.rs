//! Merges the hints of a container's resources into one set of NUMA nodes, or says which of them conflict.

use std::collections::BTreeSet;

use super::hints::TopologyHints;
use super::mask::NumaMask;
use super::search::NumaNodes;

/// A message lists no more of a resource's sets than this.
const SETS_IN_A_MESSAGE: usize = 4;

pub struct HintMerger<'a> {
    pub nodes: &'a NumaNodes,
    /// Under the policy `single-numa-node`, this is 1.
    pub most_nodes: u32,
}

impl HintMerger<'_> {
    /// Returns the best set that every resource prefers.
    pub fn preferred(&self, hints: &[&TopologyHints]) -> Option<NumaMask> {
        self.preferred_sets(hints).into_iter().min_by_key(|set| self.nodes.rank(*set))
    }

    fn preferred_sets(&self, hints: &[&TopologyHints]) -> BTreeSet<NumaMask> {
        let mut sets = self.nodes.candidates(hints);
        sets.retain(|set| set.count() <= self.most_nodes && hints.iter().all(|hints| hints.is_satisfied_by(*set)));
        for hints in hints {
            let fewest = self.nodes.fewest_nodes(hints);
            sets.retain(|set| hints.prefers(*set, fewest));
        }
        sets
    }

    /// Returns where the resources' sets overlap. Best is an overlap as wide as the widest resource needs, then a
    /// narrower one, and then a wider one.
    pub fn best_effort(&self, hints: &[&TopologyHints]) -> NumaMask {
        let candidates = self.nodes.candidates(hints);
        if !self.nodes.is_fully_searched() {
            let sets = candidates.into_iter().filter(|set| hints.iter().all(|hints| hints.is_satisfied_by(*set)));
            return sets.min_by_key(|set| self.nodes.rank(*set)).unwrap_or_default();
        }
        // However many resources there are, there are at most 255 different overlaps.
        let mut overlaps = BTreeSet::from([self.nodes.all]);
        let mut widest = 0;
        for hints in hints {
            let sets: Vec<NumaMask> = candidates.iter().copied().filter(|set| hints.is_satisfied_by(*set)).collect();
            let Some(narrowest) = sets.iter().map(|set| set.count()).min() else { continue };
            widest = widest.max(narrowest);
            for overlap in std::mem::take(&mut overlaps) {
                overlaps.extend(sets.iter().map(|set| overlap & *set).filter(|overlap| !overlap.is_empty()));
            }
        }
        let order = |set: &NumaMask| (set.count() > widest, set.count().abs_diff(widest), self.nodes.rank(*set));
        overlaps.into_iter().min_by_key(order).unwrap_or(self.nodes.all)
    }

    /// Names the fewest resources for which [`Self::preferred`] finds no set.
    pub fn describe_conflict(&self, hints: &[&TopologyHints]) -> String {
        if let Some(alone) = hints.iter().find(|hints| self.preferred(&[hints]).is_none()) {
            let resource = &alone.resource;
            let wanted = self.nodes.fewest_nodes(alone).min(self.most_nodes);
            return match self.nodes.best_superset(alone, NumaMask::EMPTY) {
                None => format!("too little {resource} is free"),
                Some(set) => format!("{resource} has to fit on {wanted} of the NUMA nodes, and needs the nodes {set}"),
            };
        }
        let pairs = hints.iter().enumerate().flat_map(|(index, one)| hints[..index].iter().map(|other| [*other, *one]));
        let pair = pairs.into_iter().find(|pair| self.preferred(pair).is_none());
        let with_places = |hints: &&TopologyHints| {
            let sets = self.preferred_sets(&[hints]).into_iter().take(SETS_IN_A_MESSAGE).map(|set| set.to_string());
            format!("{} (free on the NUMA nodes {})", hints.resource, sets.collect::<Vec<_>>().join(" or "))
        };
        let mut named = pair.as_ref().map_or(hints, |pair| pair).iter().map(with_places);
        let first = named.next().unwrap_or_default();
        format!("{first} cannot be aligned with {}", named.collect::<Vec<_>>().join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use keelet_host::machine::{Machine, NumaNode};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::hints::Demand;
    use super::*;

    /// Nodes whose ids differ by 2 are close to each other.
    fn nodes(count: u32, prefers_closest: bool) -> NumaNodes {
        let distance = |from: u32, to: u32| [10, 30, 20].get(from.abs_diff(to) as usize).map_or(30, |near| *near);
        let node = |id| NumaNode {
            id,
            distances: (0..count).map(|to| (to, distance(id, to))).collect(),
            ..Default::default()
        };
        NumaNodes::new(&Machine { numa_nodes: (0..count).map(node).collect(), ..Machine::default() }, prefers_closest)
    }

    /// Each node has 4 of the resource, of which `free` says how many are left.
    fn hints(resource: &str, request: i64, free: &[i64]) -> TopologyHints {
        let places = || (0..free.len() as u32).map(NumaMask::of);
        let capacity = places().map(|node| (node, 4)).collect();
        TopologyHints::new(resource, vec![Demand { request, free: places().zip(free.to_vec()).collect(), capacity }])
    }

    fn merged(nodes: &NumaNodes, most_nodes: u32, hints: &[TopologyHints]) -> String {
        let merger = HintMerger { nodes, most_nodes };
        let hints: Vec<_> = hints.iter().collect();
        merger.preferred(&hints).map_or_else(|| merger.describe_conflict(&hints), |set| set.to_string())
    }

    #[test]
    fn a_refusal_names_the_resources_and_where_they_are_free() {
        let two = nodes(2, false);
        let all = [hints("cpu", 2, &[4, 1]), hints("memory", 1, &[4, 4]), hints("gpu", 1, &[0, 1])];
        assert_eq!(
            merged(&two, 1, &all),
            "cpu (free on the NUMA nodes 0) cannot be aligned with gpu (free on the NUMA nodes 1)"
        );
        assert_eq!(merged(&two, 1, &all[1..]), "1");
        assert_eq!(
            merged(&two, 2, &[hints("cpu", 4, &[2, 2])]),
            "cpu has to fit on 1 of the NUMA nodes, and needs the nodes 0-1"
        );
        assert_eq!(merged(&two, 2, &[hints("cpu", 5, &[2, 2])]), "too little cpu is free");
        assert_eq!(merged(&two, 2, &[hints("cpu", 5, &[2, 3])]), "0-1");
    }

    #[test]
    fn close_nodes_win_over_low_ones_only_if_they_are_preferred() {
        for count in [4, 64] {
            let all = [hints("cpu", 8, &vec![4; count as usize])];
            assert_eq!([false, true].map(|closest| merged(&nodes(count, closest), count, &all)), ["0-1", "0,2"]);
        }
    }

    #[test]
    fn on_64_nodes_the_few_that_have_everything_are_found() {
        let free = |full: &[usize]| Vec::from_iter((0..64).map(|id| if full.contains(&id) { 4 } else { 3 }));
        let all = [hints("cpu", 12, &free(&[1, 9, 40, 63])), hints("gpu", 12, &free(&[2, 9, 40, 63]))];
        assert_eq!(merged(&nodes(64, false), 64, &all), "9,40,63");
    }

    /// The definition: of all ways to pick one set for each resource, the best overlap, and whether it is preferred.
    fn by_every_combination(count: u32, requests: &[(i64, Vec<i64>)]) -> (NumaMask, bool) {
        let all: NumaMask = (0..count).collect();
        let mut combinations = vec![(all, None, true)];
        let mut widest = 0;
        for (request, free) in requests {
            let sets: Vec<_> =
                all.subsets().filter(|set| set.ids().map(|id| free[id as usize]).sum::<i64>() >= *request).collect();
            let Some(narrowest) = sets.iter().map(|set| set.count()).min() else {
                combinations.iter_mut().for_each(|(_, _, is_preferred)| *is_preferred = false);
                continue;
            };
            widest = widest.max(narrowest);
            let pick = |&(overlap, last, is_preferred): &(NumaMask, Option<NumaMask>, bool), set: NumaMask| {
                let is_narrowest = i64::from(set.count()) == (request + 3) / 4;
                (overlap & set, Some(set), is_preferred && is_narrowest && last.is_none_or(|last| last == set))
            };
            combinations =
                combinations.iter().flat_map(|so_far| sets.iter().map(move |set| pick(so_far, *set))).collect();
        }
        let overlaps = combinations.into_iter().filter(|(overlap, ..)| !overlap.is_empty());
        let best = overlaps
            .min_by_key(|(set, _, preferred)| (!preferred, set.count() > widest, set.count().abs_diff(widest), *set));
        best.map_or((all, false), |(set, _, is_preferred)| (set, is_preferred))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_merge_gives_what_trying_every_combination_gives(
            count in 1..=5u32,
            requests in prop::collection::vec((1..10i64, prop::collection::vec(0..=4i64, 5)), 1..4),
        ) {
            let all: Vec<_> = requests.iter().map(|(request, free)| hints("r", *request, free)).collect();
            let all: Vec<_> = all.iter().collect();
            let merger = HintMerger { nodes: &nodes(count, false), most_nodes: count };
            let found = merger.preferred(&all).map_or_else(|| (merger.best_effort(&all), false), |set| (set, true));
            prop_assert_eq!(found, by_every_combination(count, &requests));
        }

        #[test]
        fn on_many_nodes_one_or_two_that_fit_are_never_missed(
            request in 1..=8i64,
            free in prop::collection::vec(prop::collection::vec(0..=4i64, 10), 1..4),
        ) {
            let all: Vec<_> = free.iter().map(|free| hints("r", request, free)).collect();
            let all: Vec<_> = all.iter().collect();
            let nodes = nodes(10, false);
            let is_preferred = |set: &NumaMask| i64::from(set.count()) == (request + 3) / 4 && all.iter().all(|hints| hints.is_satisfied_by(*set));
            let best = nodes.all.subsets().filter(is_preferred).min();
            prop_assert_eq!(HintMerger { nodes: &nodes, most_nodes: 10 }.preferred(&all), best);
        }
    }
}
