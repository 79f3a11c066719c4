//! Who has which CPUs.

use std::collections::{BTreeMap, BTreeSet};

use keelet_config::KubeletConfig;
use keelet_host::machine::cpus::{Cpu, CpuSet};
use keelet_model::{Amounts, CPU, Pod, QosClass, Requirements, Role};
use serde::{Deserialize, Serialize};

use super::picking::pick;
use crate::resources::checkpoint::go_map;
use crate::runtime::labels::fnv1a;

/// The reason and the message with which a pod fails.
pub type Refusal = (&'static str, String);

pub struct Ledger {
    topology: Vec<Cpu>,
    reserved: BTreeSet<u32>,
    whole_cores_only: bool,
    shares_reserved: bool,
    /// By pod UID and container name.
    pub(super) assigned: BTreeMap<String, BTreeMap<String, CpuSet>>,
}

impl Ledger {
    pub fn new(config: &KubeletConfig, topology: Vec<Cpu>, stored: Stored) -> Result<Self, String> {
        let all: BTreeSet<u32> = topology.iter().map(|cpu| cpu.id).collect();
        let mut reserved = config.reserved_system_cpus.parse::<CpuSet>()?.0;
        if reserved.is_empty() {
            let milli = Amounts::of(&config.kube_reserved).get(CPU) + Amounts::of(&config.system_reserved).get(CPU);
            reserved = pick(&topology, &all, (milli as usize).div_ceil(1000), false).unwrap_or_default();
        }
        if reserved.is_empty() || !reserved.is_subset(&all) {
            return Err(format!("cpuManagerPolicy: static needs some of the CPUs {} to be reserved", CpuSet(all)));
        }
        let is_on = |option| config.cpu_manager_policy_options.get(option).is_some_and(|value| value.0);
        let mut ledger = Self {
            whole_cores_only: is_on("full-pcpus-only"),
            shares_reserved: !is_on("strict-cpu-reservation"),
            assigned: BTreeMap::new(),
            topology,
            reserved,
        };
        // A pod whose CPUs have been reserved since, or are offline, gets others.
        for (uid, containers) in stored.entries {
            let sets = containers.into_iter().map(|(name, list)| Ok((name, list.parse()?)));
            let sets: Result<BTreeMap<_, CpuSet>, String> = sets.collect();
            let free: _ = ledger.free();
            ledger.assigned.extend(
                sets.ok().filter(|sets| sets.values().all(|set| set.0.is_subset(&free))).map(|sets| (uid, sets)),
            );
        }
        Ok(ledger)
    }

    pub fn allocatable(&self) -> CpuSet {
        CpuSet(self.topology.iter().map(|cpu| cpu.id).filter(|id| !self.reserved.contains(id)).collect())
    }

    fn free(&self) -> BTreeSet<u32> {
        self.assigned.values().flat_map(BTreeMap::values).fold(self.allocatable().0, |free, taken| &free - &taken.0)
    }

    pub fn shared(&self) -> CpuSet {
        let free = self.free();
        // An empty set would mean all CPUs.
        CpuSet(if self.shares_reserved || free.is_empty() { &free | &self.reserved } else { free })
    }

    /// Returns whether anything was given out.
    pub fn assign(&mut self, pod: &Pod) -> Result<bool, Refusal> {
        let is_entitled = pod.qos() == QosClass::Guaranteed && pod.spec.resources == Requirements::default();
        if !is_entitled || self.assigned.contains_key(&pod.meta.uid) {
            return Ok(false);
        }
        let threads_per_core =
            self.topology.len() / self.topology.iter().filter(|cpu| cpu.core == cpu.id).count().max(1);
        let mut own = BTreeMap::new();
        let mut free = self.free();
        let mut of_init = BTreeSet::new();
        for (role, container) in pod.containers() {
            let milli = container.resources.requested().get(CPU) as usize;
            if milli == 0 || !milli.is_multiple_of(1000) {
                continue;
            }
            let count = milli / 1000;
            if self.whole_cores_only && !count.is_multiple_of(threads_per_core) {
                let message =
                    format!("full-pcpus-only: {count} CPUs are not whole cores of {threads_per_core} threads");
                return Err(("SMTAlignmentError", message));
            }
            // An init container has ended before the next starts, so its CPUs are used again first.
            let reused =
                pick(&self.topology, &of_init, count.min(of_init.len()), self.whole_cores_only).unwrap_or_default();
            let Some(new) = pick(&self.topology, &free, count - reused.len(), self.whole_cores_only) else {
                let reason = if self.whole_cores_only { "SMTAlignmentError" } else { "UnexpectedAdmissionError" };
                return Err((
                    reason,
                    format!("container {} wants {count} CPUs of its own, and too few are free", container.name),
                ));
            };
            let given = &reused | &new;
            free = &free - &new;
            of_init = if role == Role::Init { &of_init | &given } else { &of_init - &given };
            own.insert(container.name.clone(), CpuSet(given));
        }
        Ok(!own.is_empty() && self.assigned.insert(pod.meta.uid.clone(), own).is_none())
    }

    /// Returns whether anything was freed.
    pub fn keep_only(&mut self, is_kept: impl Fn(&str) -> bool) -> bool {
        self.assigned.extract_if(.., |uid, _| !is_kept(uid)).count() > 0
    }

    pub fn to_json(&self) -> String {
        let lists =
            |sets: &BTreeMap<String, CpuSet>| sets.iter().map(|(name, set)| (name.clone(), set.to_string())).collect();
        let entries = self.assigned.iter().map(|(uid, sets)| (uid.clone(), lists(sets))).collect();
        let shared = if self.shares_reserved { self.shared() } else { CpuSet(self.free()) };
        let stored = Stored { policy_name: "static".into(), default_cpu_set: shared.to_string(), entries, checksum: 0 };
        serde_json::json!(Stored { checksum: stored.sum(), ..stored }).to_string()
    }
}

/// The file `cpu_manager_state`.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    policy_name: String,
    default_cpu_set: String,
    #[serde(default)]
    entries: BTreeMap<String, BTreeMap<String, String>>,
    checksum: u32,
}

impl Stored {
    pub fn is_sound(&self) -> bool {
        [0, self.sum()].contains(&self.checksum)
    }

    fn sum(&self) -> u32 {
        let Self { policy_name, default_cpu_set, .. } = self;
        let entries = go_map(self.entries.iter().map(|(uid, sets)| (uid, go_map(sets.clone()))));
        fnv1a(&format!(
            "(*state.CPUManagerCheckpoint){{PolicyName:(string){policy_name} DefaultCPUSet:(string){default_cpu_set} \
             Entries:(map[string]map[string]string){entries} Checksum:(checksum.Checksum)0}}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use keelet_config::Config;

    use super::*;

    /// Two nodes of four cores. CPU n and n + 8 share a core.
    fn ledger(flags: &str, stored: &str) -> Ledger {
        let topology = (0..16).map(|id| Cpu { id, core: id % 8, socket: 0, numa_node: id % 8 / 4 }).collect();
        let config = Config::sample(&format!("--cpu-manager-policy=static {flags}")).kubelet;
        Ledger::new(&config, topology, serde_json::from_str(stored).unwrap_or_default()).unwrap()
    }

    /// The CPUs of each container, or the reason for having none.
    fn give(ledger: &mut Ledger, uid: &str, init: &[&str], main: &[&str]) -> String {
        let list = |prefix: &str, cpus: &[&str]| {
            let one =
                |(index, cpu)| format!("{{name: {prefix}{index}, resources: {{limits: {{cpu: {cpu}, memory: 1}}}}}}");
            cpus.iter().enumerate().map(one).collect::<Vec<_>>().join(", ")
        };
        let mut pod = Pod::sample(&format!("initContainers: [{}]\ncontainers: [{}]", list("i", init), list("m", main)));
        pod.meta.uid = uid.into();
        let refusal = ledger.assign(&pod).err().map(|(reason, _)| reason.to_owned());
        let sets = ledger.assigned.get(uid).into_iter().flat_map(BTreeMap::values).map(ToString::to_string);
        sets.chain(refusal).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn cpus_are_packed_by_core_and_node() {
        let mut ledger = ledger("--kube-reserved=cpu=500m", "");
        assert_eq!(give(&mut ledger, "a", &[], &["2", "1", "1500m"]), "1,9 8");
        assert_eq!(give(&mut ledger, "b", &["6"], &["2"]), "4-6,12-14 4,12");
        assert_eq!(give(&mut ledger, "c", &[], &["4", "3"]), "UnexpectedAdmissionError");
        assert_eq!(ledger.shared().to_string(), "0,2-3,7,10-11,15");
        assert!(ledger.keep_only(|uid| uid == "a"));
        assert_eq!(give(&mut ledger, "c", &[], &["4", "3"]), "2-3,10-11 4-5,12");
    }

    #[test]
    fn the_options_keep_cores_whole_and_reserved_cpus_apart() {
        let mut ledger = ledger(
            "--reserved-cpus=0 --cpu-manager-policy-options=full-pcpus-only=true,strict-cpu-reservation=true",
            "",
        );
        assert_eq!(
            [give(&mut ledger, "a", &[], &["3"]), give(&mut ledger, "a", &[], &["2"])],
            ["SMTAlignmentError", "1,9"]
        );
        assert_eq!(ledger.shared().to_string(), "2-8,10-15");
    }

    #[test]
    fn the_kubelets_checkpoint_is_read_and_written() {
        let kubelets = r#"{"policyName":"static","defaultCpuSet":"0",
            "entries":{"357738fc-d2b5-4ca1-b479-ff4f8464e8f3":{"main":"1"}},"checksum":3415311528}"#;
        let is_sound = |text: &str| serde_json::from_str::<Stored>(text).unwrap().is_sound();
        assert!(is_sound(kubelets) && !is_sound(&kubelets.replace("main", "mein")));
        let kept = ledger("--reserved-cpus=0", kubelets);
        assert!(kept.shared().to_string() == "0,2-15" && is_sound(&kept.to_json()));
        assert!(ledger("--reserved-cpus=0-1", kubelets).assigned.is_empty());
    }
}
