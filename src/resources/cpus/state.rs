//! The state of the static CPU policy: which containers have which exclusive CPUs. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use keelet_config::CpuPolicyOption::{self, AlignBySocket, FullPcpusOnly, StrictCpuReservation};
use keelet_config::KubeletConfig;
use keelet_host::machine::cpus::{Cpu, CpuSet};
use keelet_model::{CPU, Container, ContainerType, Pod, ResourceAmounts};

use super::checkpoint::CpuCheckpoint;
use super::selection::{select_cpus, threads_per_core};
use crate::resources::manager::{AllocationError, Scope, may_be_pinned};
use crate::resources::topology::metrics::count_alignment;
use crate::resources::topology::{Demand, NumaMask, TopologyHints};

/// Why the static policy cannot run with the configured reservation.
#[derive(Debug, thiserror::Error)]
pub enum ReservationError {
    #[error("{0}")]
    InvalidList(<CpuSet as FromStr>::Err),
    #[error("cpuManagerPolicy: static needs some of the CPUs {online} to be reserved")]
    NoOnlineCpusReserved { online: CpuSet },
}

/// The node's CPUs, divided into the reserved ones, the exclusive assignments and the shared pool.
pub struct CpuState {
    topology: Vec<Cpu>,
    reserved: BTreeSet<u32>,
    options: Vec<CpuPolicyOption>,
    /// The exclusive CPUs, keyed by pod UID and container name.
    pub(super) assignments: BTreeMap<String, BTreeMap<String, CpuSet>>,
}

impl CpuState {
    pub fn new(
        config: &KubeletConfig,
        topology: Vec<Cpu>,
        checkpoint: CpuCheckpoint,
    ) -> Result<Self, ReservationError> {
        let all: BTreeSet<u32> = topology.iter().map(|cpu| cpu.id).collect();
        let mut reserved = config.reserved_system_cpus.parse::<CpuSet>().map_err(ReservationError::InvalidList)?.0;
        let options = config.cpu_policy_options();
        if reserved.is_empty() {
            let milli = ResourceAmounts::of(&config.kube_reserved).get(CPU)
                + ResourceAmounts::of(&config.system_reserved).get(CPU);
            reserved = select_cpus(&topology, &options, &all, (milli as usize).div_ceil(1000)).unwrap_or_default();
        }
        if reserved.is_empty() || !reserved.is_subset(&all) {
            return Err(ReservationError::NoOnlineCpusReserved { online: CpuSet(all) });
        }
        let mut state = Self { options, assignments: BTreeMap::new(), topology, reserved };
        // An entry whose CPUs are now reserved, offline or taken is dropped, so that its pod is assigned others.
        for (uid, containers) in checkpoint.entries {
            let parsed = containers.into_iter().map(|(name, list)| Some((name, list.parse().ok()?)));
            let Some(sets) = parsed.collect::<Option<BTreeMap<String, CpuSet>>>() else { continue };
            let free = state.free();
            if sets.values().all(|set| set.0.is_subset(&free)) {
                state.assignments.insert(uid, sets);
            }
        }
        Ok(state)
    }

    /// Returns the CPUs that are not reserved, whether or not they are assigned.
    pub fn allocatable(&self) -> CpuSet {
        CpuSet(self.topology.iter().map(|cpu| cpu.id).filter(|id| !self.reserved.contains(id)).collect())
    }

    fn free(&self) -> BTreeSet<u32> {
        let mut free = self.allocatable().0;
        for taken in self.assignments.values().flat_map(BTreeMap::values).flat_map(|cpus| &cpus.0) {
            free.remove(taken);
        }
        free
    }

    /// Returns the shared pool, on which all containers without exclusive CPUs run.
    pub fn shared(&self) -> CpuSet {
        let free = self.free();
        // The reserved CPUs stand in for an empty pool, because the runtime reads an empty set as all CPUs.
        CpuSet(if self.shares_reserved() || free.is_empty() { &free | &self.reserved } else { free })
    }

    fn shares_reserved(&self) -> bool {
        !self.options.contains(&StrictCpuReservation)
    }

    /// Counts the exclusive CPUs of each NUMA node.
    pub fn exclusive_by_numa_node(&self) -> BTreeMap<u32, u32> {
        let exclusive = &self.allocatable().0 - &self.free();
        let mut counts = BTreeMap::new();
        for cpu in &self.topology {
            *counts.entry(cpu.numa_node).or_default() += u32::from(exclusive.contains(&cpu.id));
        }
        counts
    }

    fn assigned(&self, pod: &Pod, container: &Container) -> Option<&BTreeSet<u32>> {
        Some(&self.assignments.get(&pod.meta.uid)?.get(&container.name)?.0)
    }

    /// Returns the CPUs of the pod's init containers that no later container has taken over.
    fn reusable(&self, pod: &Pod) -> BTreeSet<u32> {
        let assigned = pod.containers().filter_map(|(role, container)| Some((role, self.assigned(pod, container)?)));
        assigned.fold(
            BTreeSet::new(),
            |all, (role, cpus)| if role == ContainerType::Init { &all | cpus } else { &all - cpus },
        )
    }

    /// Returns the CPUs that the pod's next container can get.
    fn available(&self, pod: &Pod) -> BTreeSet<u32> {
        let mut available = self.free();
        available.extend(self.reusable(pod));
        if self.options.contains(&FullPcpusOnly) {
            let in_use = self.topology.iter().filter(|cpu| !available.contains(&cpu.id));
            let split_cores: BTreeSet<u32> = in_use.map(|cpu| cpu.core).collect();
            available = self.cpus_where(|cpu| !split_cores.contains(&cpu.core));
        }
        available
    }

    fn cpus_where(&self, is_wanted: impl Fn(&Cpu) -> bool) -> BTreeSet<u32> {
        self.topology.iter().filter(|cpu| is_wanted(cpu)).map(|cpu| cpu.id).collect()
    }

    fn nodes_where(&self, is_wanted: impl Fn(&Cpu) -> bool) -> NumaMask {
        self.topology.iter().filter(|cpu| is_wanted(cpu)).map(|cpu| cpu.numa_node).collect()
    }

    /// Returns the NUMA nodes of each socket under `align-by-socket`, and otherwise none.
    fn sockets_to_align(&self) -> Vec<NumaMask> {
        let sockets = self.topology.iter().filter(|_| self.options.contains(&AlignBySocket)).map(|cpu| cpu.socket);
        BTreeSet::from_iter(sockets).into_iter().map(|socket| self.nodes_where(|cpu| cpu.socket == socket)).collect()
    }

    pub fn topology_hints(&self, pod: &Pod, scope: Scope) -> Option<TopologyHints> {
        let request = Some(scope.peak(pod, |container| requested(pod, container))).filter(|count| *count > 0)?;
        let assigned: BTreeSet<&u32> =
            scope.containers(pod).filter_map(|(_, one)| self.assigned(pod, one)).flatten().collect();
        if !assigned.is_empty() {
            return Some(TopologyHints::pinned(CPU, self.nodes_where(|cpu| assigned.contains(&cpu.id))));
        }
        let available = self.available(pod);
        let reusable = self.reusable(pod);
        let one_cpu = |cpu: &Cpu| (NumaMask::of(cpu.numa_node), 1);
        let demand = Demand {
            request,
            free: self.topology.iter().filter(|cpu| available.contains(&cpu.id)).map(one_cpu).collect(),
            capacity: self.topology.iter().map(one_cpu).collect(),
        };
        Some(TopologyHints {
            within: self.nodes_where(|_| true),
            required: self.nodes_where(|cpu| reusable.contains(&cpu.id)).ids().map(NumaMask::of).collect(),
            sockets: self.sockets_to_align(),
            ..TopologyHints::new(CPU, vec![demand])
        })
    }

    /// Assigns a container as many CPUs on `nodes` as it can get, and the rest elsewhere. Returns whether the state has
    /// changed.
    pub fn assign(&mut self, pod: &Pod, container: &Container, nodes: NumaMask) -> Result<bool, AllocationError> {
        let count = requested(pod, container) as usize;
        if count == 0 || self.assigned(pod, container).is_some() {
            return Ok(false);
        }
        let outcome = self.select(pod, container, count, nodes);
        if self.options.contains(&FullPcpusOnly) {
            count_alignment("container", "physical_cpu", outcome.is_ok());
        }
        let cpus = outcome?;
        let caches = self.topology.iter().filter(|cpu| cpus.contains(&cpu.id)).map(|cpu| cpu.uncore_cache);
        if BTreeSet::from_iter(caches).len() == 1 {
            count_alignment("container", "uncore_cache", true);
        }
        self.assignments.entry(pod.meta.uid.clone()).or_default().insert(container.name.clone(), CpuSet(cpus));
        Ok(true)
    }

    fn select(
        &self,
        pod: &Pod,
        container: &Container,
        count: usize,
        nodes: NumaMask,
    ) -> Result<BTreeSet<u32>, AllocationError> {
        let full_pcpus_only = self.options.contains(&FullPcpusOnly);
        let threads = threads_per_core(&self.topology);
        if full_pcpus_only && !count.is_multiple_of(threads) {
            let message = format!("full-pcpus-only: {count} CPUs are not whole cores of {threads} threads");
            return Err(AllocationError { reason: "SMTAlignmentError", message });
        }
        let sockets = self.sockets_to_align().into_iter().filter(|socket| socket.intersects(nodes));
        let nodes = sockets.fold(nodes, |nodes, socket| nodes | socket);
        let available = self.available(pod);
        let aligned = &available & &self.cpus_where(|cpu| nodes.intersects(NumaMask::of(cpu.numa_node)));
        let near = select_cpus(&self.topology, &self.options, &aligned, count.min(aligned.len())).unwrap_or_default();
        let far =
            select_cpus(&self.topology, &self.options, &(&available - &near), count - near.len()).ok_or_else(|| {
                let message = format!(
                    "container {} wants {count} CPUs of its own, and {} are free",
                    container.name,
                    available.len()
                );
                match full_pcpus_only {
                    true => AllocationError { reason: "SMTAlignmentError", message },
                    false => AllocationError::unexpected(message),
                }
            })?;
        Ok(&near | &far)
    }

    /// Returns whether any CPUs were released.
    pub fn release_except(&mut self, is_kept: impl Fn(&str) -> bool) -> bool {
        self.assignments.extract_if(.., |uid, _| !is_kept(uid)).count() > 0
    }

    pub fn checkpoint(&self) -> CpuCheckpoint {
        let lists =
            |sets: &BTreeMap<String, CpuSet>| sets.iter().map(|(name, set)| (name.clone(), set.to_string())).collect();
        let entries = self.assignments.iter().map(|(uid, sets)| (uid.clone(), lists(sets))).collect();
        let shared = if self.shares_reserved() { self.shared() } else { CpuSet(self.free()) };
        CpuCheckpoint::new(shared.to_string(), entries)
    }
}

/// Returns how many CPUs a container gets for itself.
fn requested(pod: &Pod, container: &Container) -> i64 {
    let milli = container.resources.requested().get(CPU);
    if may_be_pinned(pod) && milli % 1000 == 0 { milli / 1000 } else { 0 }
}

#[cfg(test)]
mod tests {
    use keelet_config::Config;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::resources::checkpoint::fuzzing::damaged;
    use crate::resources::static_policy::PolicyState;

    const KUBELET_CHECKPOINT: &str = r#"{"policyName":"static","defaultCpuSet":"0",
            "entries":{"357738fc-d2b5-4ca1-b479-ff4f8464e8f3":{"main":"1"}},"checksum":3415311528}"#;

    /// Makes a machine with two NUMA nodes of four cores each. CPUs n and n + 8 share a core.
    fn state(flags: &str, checkpoint: &str) -> CpuState {
        let topology =
            (0..16).map(|id| Cpu { id, core: id % 8, socket: 0, numa_node: id % 8 / 4, uncore_cache: 0 }).collect();
        let config = Config::sample(&format!("--cpu-manager-policy=static {flags}")).kubelet;
        CpuState::new(&config, topology, serde_json::from_str(checkpoint).unwrap_or_default()).unwrap()
    }

    /// Returns the CPUs of each container, or the reason why the pod is refused.
    fn assign_pod(state: &mut CpuState, uid: &str, init: &[&str], main: &[&str]) -> String {
        let list = |prefix: &str, cpus: &[&str]| {
            let one =
                |(index, cpu)| format!("{{name: {prefix}{index}, resources: {{limits: {{cpu: {cpu}, memory: 1}}}}}}");
            cpus.iter().enumerate().map(one).collect::<Vec<_>>().join(", ")
        };
        let mut pod = Pod::sample(&format!("initContainers: [{}]\ncontainers: [{}]", list("i", init), list("m", main)));
        pod.meta.uid = uid.into();
        let outcome = pod.containers().try_for_each(|(_, one)| state.assign(&pod, one, NumaMask::EMPTY).map(drop));
        let refusal = outcome.err().map(|error| error.reason.to_owned());
        state.release_except(|other| other != uid || refusal.is_none());
        let sets = state.assignments.get(uid).into_iter().flat_map(BTreeMap::values).map(ToString::to_string);
        sets.chain(refusal).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn cpus_are_packed_by_core_and_node() {
        let mut state = state("--kube-reserved=cpu=500m", "");
        assert_eq!(assign_pod(&mut state, "a", &[], &["2", "1", "1500m"]), "1,9 8");
        assert_eq!(assign_pod(&mut state, "b", &["8"], &["2"]), "4-7,12-15 2,10");
        assert_eq!(assign_pod(&mut state, "c", &[], &["2", "1"]), "UnexpectedAdmissionError");
        assert_eq!(state.shared().to_string(), "0,3,11");
        assert!(state.release_except(|uid| uid == "a"));
        assert_eq!(assign_pod(&mut state, "c", &[], &["4", "3"]), "2-3,10-11 4-5,12");
    }

    #[test]
    fn the_options_keep_cores_whole_and_reserved_cpus_apart() {
        let mut state = state(
            "--reserved-cpus=0 --cpu-manager-policy-options=full-pcpus-only=true,strict-cpu-reservation=true",
            "",
        );
        assert_eq!(
            [assign_pod(&mut state, "a", &[], &["3"]), assign_pod(&mut state, "a", &[], &["2"])],
            ["SMTAlignmentError", "1,9"]
        );
        assert_eq!(state.shared().to_string(), "2-8,10-15");
    }

    #[test]
    fn the_kubelets_checkpoint_is_read_and_written() {
        let has_valid_checksum = |text: &str| serde_json::from_str::<CpuCheckpoint>(text).unwrap().has_valid_checksum();
        assert!(
            has_valid_checksum(KUBELET_CHECKPOINT) && !has_valid_checksum(&KUBELET_CHECKPOINT.replace("main", "mein"))
        );
        let kept = state("--reserved-cpus=0", KUBELET_CHECKPOINT);
        assert!(kept.shared().to_string() == "0,2-15" && has_valid_checksum(&kept.to_json()));
        assert!(state("--reserved-cpus=0-1", KUBELET_CHECKPOINT).assignments.is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_a_damaged_checkpoint_is_rejected_or_means_the_same(bytes in damaged(KUBELET_CHECKPOINT)) {
            let parsed = serde_json::from_slice(&bytes).ok().filter(CpuCheckpoint::has_valid_checksum);
            if let Some(checkpoint) = parsed {
                let original: CpuCheckpoint = serde_json::from_str(KUBELET_CHECKPOINT).unwrap();
                prop_assert_eq!(checkpoint.entries, original.entries);
            }
        }

        #[test]
        fn fuzz_no_checkpoint_gives_a_cpu_to_two_pods(
            entries in prop::collection::btree_map(
                "[a-f]",
                prop::collection::btree_map("[a-c]", "1?[0-9](-1?[0-9]|,[0-9])?|[-, 0-9]{0,4}|.{0,4}", 0..3),
                0..5,
            ),
        ) {
            let text = serde_json::json!(CpuCheckpoint::new(String::new(), entries)).to_string();
            let restored = state("--reserved-cpus=0", &text);
            let mut free = restored.allocatable().0;
            for containers in restored.assignments.values() {
                let of_pod: BTreeSet<u32> = containers.values().flat_map(|set| set.0.clone()).collect();
                prop_assert!(of_pod.is_subset(&free));
                free = &free - &of_pod;
            }
            let written = restored.to_json();
            prop_assert!(serde_json::from_str::<CpuCheckpoint>(&written).unwrap().has_valid_checksum());
            prop_assert_eq!(state("--reserved-cpus=0", &written).assignments, restored.assignments);
        }
    }
}
