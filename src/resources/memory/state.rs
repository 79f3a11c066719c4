//! The state of the static memory policy: which containers have how much on which NUMA nodes. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use keelet_config::{EvictionSignal, KubeletConfig};
use keelet_host::machine::{Machine, NumaNode};
use keelet_model::{Container, ContainerType, HUGE_PAGES_PREFIX, MEMORY, Pod, Quantity, ResourceAmounts};

use super::checkpoint::{Assignments, Block, MemoryCheckpoint, MemoryTable, NumaNodeState};
use crate::resources::manager::{AllocationError, Scope, may_be_pinned};
use crate::resources::topology::{Demand, NumaMask, NumaNodes, TopologyHints};

/// Why `reservedMemory` does not suit the machine or the other settings.
#[derive(Debug, thiserror::Error)]
pub enum ReservationError {
    #[error("reservedMemory: the machine has no NUMA node {0}")]
    NoSuchNode(u32),
    #[error("reservedMemory: NUMA node {node} has less {resource} than is reserved")]
    TooLarge { node: u32, resource: String },
    #[error(
        "reservedMemory has {given} of {resource} in all, and must have {wanted}, which is the sum of kubeReserved, \
         systemReserved and evictionHard"
    )]
    WrongTotal { resource: String, given: Quantity, wanted: Quantity },
}

pub struct MemoryState {
    /// The NUMA nodes as they are without any container, keyed by id.
    empty: BTreeMap<u32, NumaNodeState>,
    nodes: NumaNodes,
    pub(super) assignments: Assignments,
}

impl MemoryState {
    pub fn new(
        config: &KubeletConfig,
        machine: &Machine,
        checkpoint: MemoryCheckpoint,
    ) -> Result<Self, ReservationError> {
        check_reservation(config, machine)?;
        let empty = machine.numa_nodes.iter().map(|node| Ok((node.id, empty_node(config, node)?)));
        let empty: BTreeMap<u32, NumaNodeState> = empty.collect::<Result<_, _>>()?;
        // A pod whose NUMA node has gone is assigned another.
        let exists = |block: &Block| {
            !block.numa_affinity.is_empty() && block.numa_affinity.iter().all(|id| empty.contains_key(id))
        };
        let mut assignments = checkpoint.entries;
        assignments.retain(|_, containers| containers.values().flatten().all(|block| exists(block) && block.size >= 0));
        Ok(Self { empty, nodes: NumaNodes::new(machine, false), assignments })
    }

    pub fn blocks_of(&self, uid: &str, container: &str) -> &[Block] {
        self.assignments.get(uid).and_then(|containers| containers.get(container)).map_or(&[], Vec::as_slice)
    }

    /// Returns the nodes that a container's memory comes from. The set is empty if it may come from any.
    pub fn nodes_of(&self, uid: &str, container: &str) -> NumaMask {
        self.blocks_of(uid, container).iter().fold(NumaMask::EMPTY, |nodes, block| nodes | block.nodes())
    }

    /// Returns what each NUMA node has for pods, whether or not it is assigned.
    pub fn allocatable(&self) -> Vec<Block> {
        let tables = self.empty.iter().flat_map(|(id, node)| node.memory_map.iter().map(move |table| (id, table)));
        let blocks = tables.map(|(id, (resource, table))| Block {
            numa_affinity: vec![*id],
            resource: resource.clone(),
            size: table.allocatable,
        });
        blocks.filter(|block| block.size > 0).collect()
    }

    /// A block on several nodes fills them in order. Only their sum means anything, as they serve no other set.
    fn machine_state(&self) -> BTreeMap<u32, NumaNodeState> {
        let mut nodes = self.empty.clone();
        for block in self.assignments.values().flat_map(BTreeMap::values).flatten() {
            let mut left = block.size;
            for id in &block.numa_affinity {
                let Some(node) = nodes.get_mut(id) else { continue };
                node.number_of_assignments += 1;
                node.cells.clone_from(&block.numa_affinity);
                let Some(table) = node.memory_map.get_mut(&block.resource) else { continue };
                let taken = left.min(table.free);
                table.free -= taken;
                table.reserved += taken;
                left -= taken;
            }
        }
        nodes
    }

    /// Returns hints for each kind of memory that is requested. They differ only in their names.
    pub fn topology_hints(&self, pod: &Pod, scope: Scope) -> Vec<TopologyHints> {
        let assigned = scope.containers(pod).map(|(_, container)| self.nodes_of(&pod.meta.uid, &container.name));
        let assigned = assigned.fold(NumaMask::EMPTY, |all, nodes| all | nodes);
        if !assigned.is_empty() {
            return vec![TopologyHints::pinned(MEMORY, assigned)];
        }
        let requests = requests(pod, scope);
        if requests.is_empty() {
            return Vec::new();
        }
        let hints = self.hints_for(pod, &requests);
        requests.into_keys().map(|resource| TopologyHints { resource, ..hints.clone() }).collect()
    }

    fn hints_for(&self, pod: &Pod, requests: &BTreeMap<String, i64>) -> TopologyHints {
        let nodes = self.machine_state();
        let of_init = Scope::Pod.containers(pod).filter(|(role, _)| *role == ContainerType::Init);
        let reusable: Vec<&Block> = of_init.flat_map(|(_, init)| self.blocks_of(&pod.meta.uid, &init.name)).collect();
        let demand = |(resource, request): (&String, &i64)| {
            let tables =
                || nodes.iter().filter_map(|(id, node)| Some((NumaMask::of(*id), node.memory_map.get(resource)?)));
            let reusable = reusable.iter().filter(|block| block.resource == *resource);
            Demand {
                request: *request,
                free: tables()
                    .map(|(node, table)| (node, table.free))
                    .chain(reusable.map(|block| (block.nodes(), block.size)))
                    .collect(),
                capacity: tables().map(|(node, table)| (node, table.allocatable)).collect(),
            }
        };
        let in_use = nodes.values().filter(|node| node.number_of_assignments > 0);
        TopologyHints {
            groups: in_use.map(|node| node.cells.iter().copied().collect()).collect(),
            ..TopologyHints::new(MEMORY, requests.iter().map(demand).collect())
        }
    }

    /// Assigns memory on the fewest nodes that include `affinity`. Returns whether the state has changed.
    pub fn assign(&mut self, pod: &Pod, container: &Container, affinity: NumaMask) -> Result<bool, AllocationError> {
        let uid = &pod.meta.uid;
        let requests = requests(pod, Scope::Container(container));
        // The kubelet forgets an init container once a later one has started.
        let mut from_here = pod.containers().skip_while(|(_, other)| other.name != container.name);
        if requests.is_empty() || from_here.any(|(_, other)| !self.blocks_of(uid, &other.name).is_empty()) {
            return Ok(false);
        }
        let nodes = self.nodes.best_superset(&self.hints_for(pod, &requests), affinity).ok_or_else(|| {
            let kinds = Vec::from_iter(requests.keys().map(String::as_str)).join(" and ");
            AllocationError::unexpected(format!(
                "no set of NUMA nodes has enough free {kinds} for container {}",
                container.name
            ))
        })?;
        let of_pod = self.assignments.entry(uid.clone()).or_default();
        let blocks =
            requests.into_iter().map(|(resource, size)| Block { numa_affinity: nodes.ids().collect(), resource, size });
        let blocks: Vec<Block> = blocks.collect();
        // An init container has ended before the next starts, so its memory passes on.
        for new in &blocks {
            let mut left = new.size;
            for (_, init) in pod.containers().filter(|(role, _)| *role == ContainerType::Init) {
                let old = of_pod.get_mut(&init.name).into_iter().flatten();
                for old in old.filter(|old| old.resource == new.resource && old.nodes() == nodes) {
                    let reused = left.min(old.size);
                    old.size -= reused;
                    left -= reused;
                }
            }
        }
        of_pod.insert(container.name.clone(), blocks);
        Ok(true)
    }

    /// Returns whether any memory was released.
    pub fn release_except(&mut self, is_kept: impl Fn(&str) -> bool) -> bool {
        self.assignments.extract_if(.., |uid, _| !is_kept(uid)).count() > 0
    }

    pub fn checkpoint(&self) -> MemoryCheckpoint {
        MemoryCheckpoint::new(self.machine_state(), self.assignments.clone())
    }
}

/// Returns the bytes of each kind of memory that have to be pinned.
fn requests(pod: &Pod, scope: Scope) -> BTreeMap<String, i64> {
    let names = scope
        .containers(pod)
        .filter(|_| may_be_pinned(pod))
        .flat_map(|(_, one)| one.resources.requested().0.into_keys());
    let names = names.filter(|name| name == MEMORY || name.starts_with(HUGE_PAGES_PREFIX));
    names.map(|name| (name.clone(), scope.peak(pod, |one| one.resources.requested().get(&name)))).collect()
}

/// The reservations of all NUMA nodes have to add up to what the Node keeps from its allocatable.
fn check_reservation(config: &KubeletConfig, machine: &Machine) -> Result<(), ReservationError> {
    let mut given = ResourceAmounts::default();
    for reservation in &config.reserved_memory {
        if machine.numa_nodes.iter().all(|node| node.id != reservation.numa_node) {
            return Err(ReservationError::NoSuchNode(reservation.numa_node));
        }
        given.add(&ResourceAmounts::of(&reservation.limits));
    }
    let mut wanted = ResourceAmounts::of(&config.kube_reserved);
    wanted.add(&ResourceAmounts::of(&config.system_reserved));
    let threshold =
        config.eviction_hard.get(&EvictionSignal::Memory).map_or(0, |threshold| threshold.of(machine.memory_bytes));
    wanted.add(&ResourceAmounts([(MEMORY.into(), threshold)].into()));
    match given.0.into_iter().find(|(resource, bytes)| wanted.get(resource) != *bytes) {
        Some((resource, bytes)) => Err(ReservationError::WrongTotal {
            given: Quantity::from_bytes(bytes),
            wanted: Quantity::from_bytes(wanted.get(&resource)),
            resource,
        }),
        None => Ok(()),
    }
}

fn empty_node(config: &KubeletConfig, node: &NumaNode) -> Result<NumaNodeState, ReservationError> {
    let reserved = config.reserved_memory_of(node.id);
    let pages = node
        .huge_pages
        .iter()
        .map(|(size, count)| (format!("{HUGE_PAGES_PREFIX}{}", Quantity::from_bytes(*size)), size * count));
    let in_pages: i64 = pages.clone().map(|(_, bytes)| bytes).sum();
    let resources: BTreeSet<(String, i64)> = pages.chain([(MEMORY.into(), node.memory_bytes)]).collect();
    let mut memory_map = BTreeMap::new();
    for (resource, total) in resources {
        let system_reserved = reserved.get(&resource).copied().unwrap_or(0);
        let allocatable = total - system_reserved - if resource == MEMORY { in_pages } else { 0 };
        if allocatable < 0 {
            return Err(ReservationError::TooLarge { node: node.id, resource });
        }
        memory_map
            .insert(resource, MemoryTable { total, system_reserved, allocatable, reserved: 0, free: allocatable });
    }
    Ok(NumaNodeState { number_of_assignments: 0, memory_map, cells: vec![node.id] })
}

#[cfg(test)]
mod tests {
    use keelet_config::Config;

    use super::*;
    use crate::resources::static_policy::PolicyState;

    /// Makes three NUMA nodes of 4 GiB. The last has 1 GiB of that in huge pages.
    fn state(reserved: &str, checkpoint: &str) -> Result<MemoryState, ReservationError> {
        let node = |id| NumaNode {
            id,
            memory_bytes: 4 << 30,
            huge_pages: [(2 << 20, if id == 2 { 512 } else { 0 })].into(),
            ..Default::default()
        };
        let machine = Machine { numa_nodes: (0..3).map(node).collect(), ..Machine::default() };
        let flags =
            format!("--memory-manager-policy=Static --eviction-hard=memory.available<1Gi --reserved-memory={reserved}");
        MemoryState::new(
            &Config::sample(&flags).kubelet,
            &machine,
            serde_json::from_str(checkpoint).unwrap_or_default(),
        )
    }

    /// Returns the nodes of each container, or the reason why the pod is refused.
    fn assign(state: &mut MemoryState, uid: &str, init: &[&str], main: &[&str]) -> String {
        let list = |prefix: &str, sizes: &[&str]| {
            let one =
                |(index, size)| format!("{{name: {prefix}{index}, resources: {{limits: {{cpu: 1, memory: {size}}}}}}}");
            sizes.iter().enumerate().map(one).collect::<Vec<_>>().join(", ")
        };
        let mut pod = Pod::sample(&format!("initContainers: [{}]\ncontainers: [{}]", list("i", init), list("m", main)));
        pod.meta.uid = uid.into();
        let outcomes = pod.containers().map(|(_, container)| match state.assign(&pod, container, NumaMask::EMPTY) {
            Ok(_) => state.nodes_of(uid, &container.name).to_string(),
            Err(error) => error.reason.into(),
        });
        outcomes.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn nodes_that_serve_a_container_together_serve_no_other_set() {
        let mut state = state("0:memory=1Gi", "").unwrap();
        assert_eq!(assign(&mut state, "wide", &[], &["5Gi"]), "0-1");
        assert_eq!(assign(&mut state, "small", &[], &["2Gi", "2Gi", "2Gi"]), "2 0-1 UnexpectedAdmissionError");
        assert!(state.release_except(|_| false));
        assert_eq!(assign(&mut state, "small", &[], &["1Gi"]), "0");
        assert_eq!(assign(&mut state, "wide", &[], &["5Gi"]), "1-2");
    }

    #[test]
    fn an_init_containers_memory_passes_on_and_huge_pages_decide_the_node() {
        let mut state = state("0:memory=1Gi", "").unwrap();
        assert_eq!(assign(&mut state, "a", &["3Gi"], &["2Gi", "1Gi", "1Gi"]), "0 0 0 1");
        assert_eq!(state.blocks_of("a", "i0")[0].size, 0);
        assert_eq!(
            assign(&mut state, "b", &[], &["1Gi, hugepages-2Mi: 1Gi", "1Gi, hugepages-2Mi: 2Mi"]),
            "2 UnexpectedAdmissionError"
        );
    }

    #[test]
    fn the_checkpoint_restores_the_assignments() {
        let mut first = state("0:memory=512Mi;1:memory=512Mi", "").unwrap();
        assign(&mut first, "a", &[], &["5Gi"]);
        let written = first.to_json();
        assert!(serde_json::from_str::<MemoryCheckpoint>(&written).unwrap().has_valid_checksum());
        assert_eq!(state("0:memory=512Mi;1:memory=512Mi", &written).unwrap().to_json(), written);
    }

    #[test]
    fn a_reservation_that_does_not_add_up_is_refused_with_the_right_total() {
        let refusal = |reserved| state(reserved, "").err().unwrap().to_string();
        assert!(refusal("0:memory=100Mi").contains("has 100Mi of memory in all, and must have 1Gi"));
        assert!(refusal("3:memory=1Gi").contains("no NUMA node 3"));
    }
}
