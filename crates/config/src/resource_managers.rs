//! The settings of the CPU, memory and topology managers, and the rules between them.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{HUGE_PAGES_PREFIX, MEMORY, Quantity};
use serde::{Deserialize, Serialize};

use crate::feature_gates::{self, Feature};
use crate::flags::parse_bool;
use crate::kubelet::{MemoryManagerPolicy, TopologyManagerPolicy};
use crate::{KubeletConfig, Release};

const PREFER_CLOSEST: &str = "prefer-closest-numa-nodes";

/// The keys of `cpuManagerPolicyOptions`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum CpuPolicyOption {
    #[serde(rename = "full-pcpus-only")]
    FullPcpusOnly,
    #[serde(rename = "strict-cpu-reservation")]
    StrictCpuReservation,
    #[serde(rename = "distribute-cpus-across-numa")]
    DistributeAcrossNuma,
    #[serde(rename = "distribute-cpus-across-cores")]
    DistributeAcrossCores,
    #[serde(rename = "align-by-socket")]
    AlignBySocket,
    #[serde(rename = "prefer-align-cpus-by-uncorecache")]
    PreferAlignByUncoreCache,
}

impl KubeletConfig {
    /// Returns the options that are set to true.
    pub fn cpu_policy_options(&self) -> Vec<CpuPolicyOption> {
        enabled_cpu_options(self).filter_map(Result::ok).collect()
    }

    pub fn prefers_closest_numa_nodes(&self) -> bool {
        self.topology_manager_policy_options.get(PREFER_CLOSEST).is_some_and(|text| parse_bool(text).unwrap_or(false))
    }

    /// Returns the bytes of each kind of memory that `reservedMemory` keeps from pods on one NUMA node.
    pub fn reserved_memory_of(&self, numa_node: u32) -> BTreeMap<&String, i64> {
        let of_node = self.reserved_memory.iter().filter(|reservation| reservation.numa_node == numa_node);
        of_node.flat_map(|reservation| &reservation.limits).map(|(name, size)| (name, size.value())).collect()
    }
}

fn enabled_cpu_options(config: &KubeletConfig) -> impl Iterator<Item = serde_json::Result<CpuPolicyOption>> {
    let names = config.cpu_manager_policy_options.iter().filter(|(_, value)| value.0).map(|(name, _)| name);
    names.map(|name| CpuPolicyOption::deserialize(&serde_json::Value::from(name.as_str())))
}

/// Returns each field that is invalid, with the reason.
pub(crate) fn invalid_fields(config: &KubeletConfig) -> impl Iterator<Item = (&'static str, String)> {
    let problems = [
        ("cpuManagerPolicyOptions", cpu_options_problem(config)),
        ("topologyManagerPolicyOptions", topology_options_problem(config)),
        ("reservedMemory", reserved_memory_problem(config)),
    ];
    problems.into_iter().filter_map(|(field, problem)| Some((field, problem?)))
}

fn cpu_options_problem(config: &KubeletConfig) -> Option<String> {
    use CpuPolicyOption::*;
    if let Some(unknown) = enabled_cpu_options(config).find_map(Result::err) {
        return Some(unknown.to_string());
    }
    let options = config.cpu_policy_options();
    let name = |option| serde_json::json!(option);
    for (option, gate) in [
        (AlignBySocket, Feature::CPUManagerPolicyAlphaOptions),
        (DistributeAcrossCores, Feature::CPUManagerPolicyAlphaOptions),
        (DistributeAcrossNuma, Feature::CPUManagerPolicyBetaOptions),
    ] {
        // These gates are the same in every release.
        if options.contains(&option) && !feature_gates::is_enabled(&config.feature_gates, Release::NEWEST, gate) {
            return Some(format!("{} needs the feature gate {gate:?}", name(option)));
        }
    }
    if options.contains(&AlignBySocket) && config.topology_manager_policy == TopologyManagerPolicy::SingleNumaNode {
        return Some(format!("{} cannot be used with topologyManagerPolicy: single-numa-node", name(AlignBySocket)));
    }
    let conflicts = [
        [DistributeAcrossCores, FullPcpusOnly],
        [DistributeAcrossCores, DistributeAcrossNuma],
        [DistributeAcrossCores, PreferAlignByUncoreCache],
        [DistributeAcrossNuma, PreferAlignByUncoreCache],
    ];
    let [one, other] = conflicts.into_iter().find(|pair| pair.iter().all(|option| options.contains(option)))?;
    Some(format!("{} cannot be used with {}", name(one), name(other)))
}

/// keelet needs no limit on the number of NUMA nodes, so it only checks that option's value.
fn topology_options_problem(config: &KubeletConfig) -> Option<String> {
    if config.topology_manager_policy == TopologyManagerPolicy::None {
        return None;
    }
    config.topology_manager_policy_options.iter().find_map(|(name, value)| match name.as_str() {
        PREFER_CLOSEST => parse_bool(value).err().map(|error| format!("{name}: {error}")),
        "max-allowable-numa-nodes" if value.parse::<u32>().is_ok_and(|limit| limit >= 8) => None,
        "max-allowable-numa-nodes" => Some(format!("{name} must be a number, 8 or more")),
        _ => Some(format!("{name:?} is neither {PREFER_CLOSEST} nor max-allowable-numa-nodes")),
    })
}

fn reserved_memory_problem(config: &KubeletConfig) -> Option<String> {
    if config.memory_manager_policy == MemoryManagerPolicy::None {
        return None;
    }
    let is_memory = |name: &str| {
        name == MEMORY || name.strip_prefix(HUGE_PAGES_PREFIX).is_some_and(|size| size.parse::<Quantity>().is_ok())
    };
    let mut seen = BTreeSet::new();
    for reservation in &config.reserved_memory {
        let node = reservation.numa_node;
        for name in reservation.limits.keys() {
            if !is_memory(name) {
                return Some(format!("{name:?} is neither memory nor huge pages"));
            }
            if !seen.insert((node, name)) {
                return Some(format!("{name} of NUMA node {node} is given twice"));
            }
        }
    }
    (!seen.iter().any(|(_, name)| *name == MEMORY))
        .then(|| "memoryManagerPolicy: Static needs some memory to be reserved".into())
}
