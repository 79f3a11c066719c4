//! The topology manager, which chooses the NUMA nodes that a container's CPUs, memory and devices come from.
//!
//! Each resource manager gives [`TopologyHints`]. [`merge`] finds the best set for all of them among those from
//! [`search`], and the policy decides whether that is good enough.

mod hints;
mod mask;
mod merge;
pub(super) mod metrics;
mod search;

use std::io;

use keelet_config::{KubeletConfig, MemoryManagerPolicy, TopologyManagerPolicy, TopologyManagerScope};
use keelet_host::machine::Machine;

pub use self::hints::{Affinity, Demand, TopologyHints};
pub use self::mask::NumaMask;
use self::merge::HintMerger;
pub use self::search::NumaNodes;

#[derive(Clone, Default)]
pub struct TopologyManager {
    policy: TopologyManagerPolicy,
    pub(super) scope: TopologyManagerScope,
    nodes: NumaNodes,
}

/// Says which resources cannot be aligned as the policy demands.
#[derive(Debug)]
pub struct Conflict(pub String);

impl TopologyManager {
    pub fn new(config: &KubeletConfig, machine: &Machine) -> io::Result<Self> {
        let policy = config.topology_manager_policy;
        let is_needed =
            policy != TopologyManagerPolicy::None || config.memory_manager_policy != MemoryManagerPolicy::None;
        if is_needed && machine.numa_nodes.iter().any(|node| node.id >= NumaMask::LIMIT) {
            let problem = "the topology and memory managers handle at most 64 NUMA nodes; set their policies to none";
            return Err(io::Error::other(problem));
        }
        metrics::register();
        let nodes = NumaNodes::new(machine, is_needed && config.prefers_closest_numa_nodes());
        Ok(Self { policy, scope: config.topology_manager_scope, nodes })
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.policy != TopologyManagerPolicy::None
    }

    /// Without `may_refuse`, every policy settles for the best that is left.
    pub(super) fn align(&self, hints: &[TopologyHints], may_refuse: bool) -> Result<Affinity, Conflict> {
        if hints.is_empty() {
            return Ok(Affinity::default());
        }
        let hints: Vec<&TopologyHints> = hints.iter().collect();
        let is_single = self.policy == TopologyManagerPolicy::SingleNumaNode;
        let is_binding = self.policy != TopologyManagerPolicy::BestEffort;
        let merger = HintMerger { nodes: &self.nodes, most_nodes: if is_single { 1 } else { NumaMask::LIMIT } };
        let preferred = merger.preferred(&hints);
        if is_single && may_refuse {
            let scope = if self.scope == TopologyManagerScope::Pod { "pod" } else { "container" };
            metrics::count_alignment(scope, "numa_node", preferred.is_some());
        }
        match preferred {
            Some(nodes) => Ok(Affinity { nodes, is_binding }),
            None if is_binding && may_refuse => Err(Conflict(merger.describe_conflict(&hints))),
            None => Ok(Affinity { nodes: merger.best_effort(&hints), is_binding: false }),
        }
    }
}
