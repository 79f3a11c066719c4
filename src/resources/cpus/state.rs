//! The state of the static CPU policy: which containers have which exclusive CPUs. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use keelet_config::KubeletConfig;
use keelet_host::machine::cpus::{Cpu, CpuSet};
use keelet_model::{CPU, ContainerType, Pod, QosClass, ResourceAmounts, ResourceRequirements};

use super::checkpoint::CpuCheckpoint;
use super::selection::select_cpus;
use crate::resources::AllocationError;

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
    full_pcpus_only: bool,
    /// Whether the shared pool includes the reserved CPUs, as it does without `strict-cpu-reservation`.
    shares_reserved: bool,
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
        if reserved.is_empty() {
            let milli = ResourceAmounts::of(&config.kube_reserved).get(CPU)
                + ResourceAmounts::of(&config.system_reserved).get(CPU);
            reserved = select_cpus(&topology, &all, (milli as usize).div_ceil(1000), false).unwrap_or_default();
        }
        if reserved.is_empty() || !reserved.is_subset(&all) {
            return Err(ReservationError::NoOnlineCpusReserved { online: CpuSet(all) });
        }
        let is_enabled = |option| config.cpu_manager_policy_options.get(option).is_some_and(|value| value.0);
        let mut state = Self {
            full_pcpus_only: is_enabled("full-pcpus-only"),
            shares_reserved: !is_enabled("strict-cpu-reservation"),
            assignments: BTreeMap::new(),
            topology,
            reserved,
        };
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
        self.assignments.values().flat_map(BTreeMap::values).fold(self.allocatable().0, |free, taken| &free - &taken.0)
    }

    /// Returns the shared pool, on which all containers without exclusive CPUs run.
    pub fn shared(&self) -> CpuSet {
        let free = self.free();
        // The reserved CPUs stand in for an empty pool, because the runtime reads an empty set as all CPUs.
        CpuSet(if self.shares_reserved || free.is_empty() { &free | &self.reserved } else { free })
    }

    /// Assigns CPUs to all of a pod's eligible containers, or to none. Returns whether the state has changed.
    pub fn assign(&mut self, pod: &Pod) -> Result<bool, AllocationError> {
        let is_eligible = pod.qos() == QosClass::Guaranteed && pod.spec.resources == ResourceRequirements::default();
        if !is_eligible || self.assignments.contains_key(&pod.meta.uid) {
            return Ok(false);
        }
        let threads_per_core =
            self.topology.len() / self.topology.iter().filter(|cpu| cpu.core == cpu.id).count().max(1);
        let mut pod_assignments = BTreeMap::new();
        let mut free = self.free();
        let mut reusable = BTreeSet::new();
        for (role, container) in pod.containers() {
            let milli = container.resources.requested().get(CPU) as usize;
            if milli == 0 || !milli.is_multiple_of(1000) {
                continue;
            }
            let count = milli / 1000;
            if self.full_pcpus_only && !count.is_multiple_of(threads_per_core) {
                let message =
                    format!("full-pcpus-only: {count} CPUs are not whole cores of {threads_per_core} threads");
                return Err(AllocationError { reason: "SMTAlignmentError", message });
            }
            // An init container has ended before the next starts, so its CPUs are used again first.
            let reused = select_cpus(&self.topology, &reusable, count.min(reusable.len()), self.full_pcpus_only)
                .unwrap_or_default();
            let Some(new) = select_cpus(&self.topology, &free, count - reused.len(), self.full_pcpus_only) else {
                let reason = if self.full_pcpus_only { "SMTAlignmentError" } else { "UnexpectedAdmissionError" };
                let message =
                    format!("container {} wants {count} CPUs of its own, and too few are free", container.name);
                return Err(AllocationError { reason, message });
            };
            let assigned = &reused | &new;
            free = &free - &new;
            reusable = if role == ContainerType::Init { &reusable | &assigned } else { &reusable - &assigned };
            pod_assignments.insert(container.name.clone(), CpuSet(assigned));
        }
        if pod_assignments.is_empty() {
            return Ok(false);
        }
        self.assignments.insert(pod.meta.uid.clone(), pod_assignments);
        Ok(true)
    }

    /// Returns whether any CPUs were released.
    pub fn release_except(&mut self, is_kept: impl Fn(&str) -> bool) -> bool {
        self.assignments.extract_if(.., |uid, _| !is_kept(uid)).count() > 0
    }

    /// Renders the checkpoint.
    pub fn to_json(&self) -> String {
        let lists =
            |sets: &BTreeMap<String, CpuSet>| sets.iter().map(|(name, set)| (name.clone(), set.to_string())).collect();
        let entries = self.assignments.iter().map(|(uid, sets)| (uid.clone(), lists(sets))).collect();
        let shared = if self.shares_reserved { self.shared() } else { CpuSet(self.free()) };
        serde_json::json!(CpuCheckpoint::new(shared.to_string(), entries)).to_string()
    }
}

#[cfg(test)]
mod tests {
    use keelet_config::Config;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::resources::checkpoint::fuzzing::damaged;

    const KUBELET_CHECKPOINT: &str = r#"{"policyName":"static","defaultCpuSet":"0",
            "entries":{"357738fc-d2b5-4ca1-b479-ff4f8464e8f3":{"main":"1"}},"checksum":3415311528}"#;

    /// Makes a machine with two NUMA nodes of four cores each. CPUs n and n + 8 share a core.
    fn state(flags: &str, checkpoint: &str) -> CpuState {
        let topology = (0..16).map(|id| Cpu { id, core: id % 8, socket: 0, numa_node: id % 8 / 4 }).collect();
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
        let refusal = state.assign(&pod).err().map(|error| error.reason.to_owned());
        let sets = state.assignments.get(uid).into_iter().flat_map(BTreeMap::values).map(ToString::to_string);
        sets.chain(refusal).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn cpus_are_packed_by_core_and_node() {
        let mut state = state("--kube-reserved=cpu=500m", "");
        assert_eq!(assign_pod(&mut state, "a", &[], &["2", "1", "1500m"]), "1,9 8");
        assert_eq!(assign_pod(&mut state, "b", &["6"], &["2"]), "4-6,12-14 4,12");
        assert_eq!(assign_pod(&mut state, "c", &[], &["4", "3"]), "UnexpectedAdmissionError");
        assert_eq!(state.shared().to_string(), "0,2-3,7,10-11,15");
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
