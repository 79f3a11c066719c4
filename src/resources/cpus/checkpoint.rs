//! The format of the CPU manager's checkpoint, which is the kubelet's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::resources::checkpoint::go_map;
use crate::runtime::labels::fnv1a;

/// The content of the file `cpu_manager_state`.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CpuCheckpoint {
    policy_name: String,
    default_cpu_set: String,
    /// CPU lists, keyed by pod UID and container name.
    #[serde(default)]
    pub entries: BTreeMap<String, BTreeMap<String, String>>,
    checksum: u32,
}

impl CpuCheckpoint {
    pub fn new(default_cpu_set: String, entries: BTreeMap<String, BTreeMap<String, String>>) -> Self {
        let checkpoint = Self { policy_name: "static".into(), default_cpu_set, entries, checksum: 0 };
        Self { checksum: checkpoint.compute_checksum(), ..checkpoint }
    }

    /// A checksum of zero is accepted without a check, as the kubelet does.
    pub fn has_valid_checksum(&self) -> bool {
        [0, self.compute_checksum()].contains(&self.checksum)
    }

    /// Hashes the text that Go prints for the kubelet's struct.
    fn compute_checksum(&self) -> u32 {
        let Self { policy_name, default_cpu_set, .. } = self;
        let entries = go_map(self.entries.iter().map(|(uid, sets)| (uid, go_map(sets.clone()))));
        fnv1a(&format!(
            "(*state.CPUManagerCheckpoint){{PolicyName:(string){policy_name} DefaultCPUSet:(string){default_cpu_set} \
             Entries:(map[string]map[string]string){entries} Checksum:(checksum.Checksum)0}}"
        ))
    }
}
