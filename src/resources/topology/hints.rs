//! What a resource manager tells the topology manager about one resource.
//!
//! The kubelet lists every set of NUMA nodes that would do, and there are 2^n sets. These hints state the rule instead.

use std::collections::BTreeMap;

use super::mask::NumaMask;

/// Amounts of a resource, keyed by the NUMA nodes that they are near. Only a device can be near several.
#[derive(Clone, Debug, Default)]
pub struct Supply(BTreeMap<NumaMask, i64>);

impl Supply {
    /// Returns how much is near any of `nodes`.
    pub fn near(&self, nodes: NumaMask) -> i64 {
        self.0.iter().filter(|(near, _)| near.intersects(nodes)).fold(0, |sum, (_, amount)| sum.saturating_add(*amount))
    }
}

impl FromIterator<(NumaMask, i64)> for Supply {
    fn from_iter<I: IntoIterator<Item = (NumaMask, i64)>>(amounts: I) -> Self {
        let mut supply = BTreeMap::new();
        for (nodes, amount) in amounts {
            *supply.entry(nodes).or_default() += amount;
        }
        Self(supply)
    }
}

#[derive(Clone, Debug)]
pub struct Demand {
    pub request: i64,
    pub free: Supply,
    /// What an empty node has. A set of NUMA nodes is preferred if even an empty node would need that many.
    pub capacity: Supply,
}

/// Which sets of NUMA nodes can serve a container's or a pod's request for one resource.
#[derive(Clone, Debug)]
pub struct TopologyHints {
    pub resource: String,
    /// A set has to meet all of these. Memory and huge pages come from one set, so each has the other's demand too.
    pub demands: Vec<Demand>,
    /// A set has no nodes but these.
    pub within: NumaMask,
    /// A set has to intersect each of these. They are where an init container's CPUs or devices are, which are reused.
    pub required: Vec<NumaMask>,
    /// A set that intersects one of these has to equal it. The kernel takes a container's memory from any of its nodes,
    /// so nothing could be promised to containers whose sets overlap in part.
    pub groups: Vec<NumaMask>,
    /// If these are given, a set is also preferred if it lies on as few sockets as possible.
    pub sockets: Vec<NumaMask>,
}

impl TopologyHints {
    pub fn new(resource: &str, demands: Vec<Demand>) -> Self {
        let resource = resource.into();
        Self { resource, demands, within: NumaMask::ALL, required: Vec::new(), groups: Vec::new(), sockets: Vec::new() }
    }

    /// The hints of what has been allocated already.
    pub fn pinned(resource: &str, nodes: NumaMask) -> Self {
        Self { within: nodes, required: nodes.ids().map(NumaMask::of).collect(), ..Self::new(resource, Vec::new()) }
    }

    pub fn is_satisfied_by(&self, nodes: NumaMask) -> bool {
        self.within.contains(nodes)
            && self.required.iter().all(|required| required.intersects(nodes))
            && self.groups.iter().all(|group| *group == nodes || !group.intersects(nodes))
            && self.demands.iter().all(|demand| demand.free.near(nodes) >= demand.request)
    }

    /// `fewest` is the number of NUMA nodes that the request would need on an empty node.
    pub(super) fn prefers(&self, nodes: NumaMask, fewest: u32) -> bool {
        let nodes_per_socket = self.within.count().checked_div(self.sockets.len() as u32).filter(|count| *count > 0);
        let sockets_used = self.sockets.iter().filter(|socket| socket.intersects(nodes)).count() as u32;
        nodes.count() == fewest || nodes_per_socket.is_some_and(|count| sockets_used == fewest.div_ceil(count))
    }
}

/// Where the topology manager has put a container.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Affinity {
    /// If this is empty, the container may be anywhere.
    pub nodes: NumaMask,
    /// Whether the policy promises that all of the container's resources come from `nodes`.
    pub is_binding: bool,
}
