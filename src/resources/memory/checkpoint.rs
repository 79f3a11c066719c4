//! The format of the memory manager's checkpoint, which is the kubelet's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::resources::checkpoint::{go_list, go_map};
use crate::resources::topology::NumaMask;
use crate::runtime::labels::fnv1a;

/// Keyed by pod UID and container name.
pub type Assignments = BTreeMap<String, BTreeMap<String, Vec<Block>>>;

/// The content of the file `memory_manager_state`.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryCheckpoint {
    policy_name: String,
    /// The kubelet checks this against the entries. keelet computes it from them.
    machine_state: BTreeMap<u32, NumaNodeState>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub entries: Assignments,
    checksum: u32,
}

/// A container's memory of one kind.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Block {
    pub numa_affinity: Vec<u32>,
    /// `memory`, or the name of a size of huge pages.
    #[serde(rename = "type")]
    pub resource: String,
    pub size: i64,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NumaNodeState {
    pub number_of_assignments: u32,
    /// Keyed by resource name.
    pub memory_map: BTreeMap<String, MemoryTable>,
    /// The nodes that this one serves containers together with, itself included.
    pub cells: Vec<u32>,
}

/// The sizes are in bytes. `reserved` is what containers have.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryTable {
    pub total: i64,
    pub system_reserved: i64,
    pub allocatable: i64,
    pub reserved: i64,
    pub free: i64,
}

impl Block {
    pub fn nodes(&self) -> NumaMask {
        self.numa_affinity.iter().copied().collect()
    }
}

impl MemoryCheckpoint {
    pub fn new(machine_state: BTreeMap<u32, NumaNodeState>, entries: Assignments) -> Self {
        let checkpoint = Self { policy_name: "Static".into(), machine_state, entries, checksum: 0 };
        Self { checksum: checkpoint.compute_checksum(), ..checkpoint }
    }

    pub fn has_valid_checksum(&self) -> bool {
        self.checksum == self.compute_checksum()
    }

    /// Hashes the text that Go prints for the kubelet's struct.
    fn compute_checksum(&self) -> u32 {
        let table = |MemoryTable { total, system_reserved, allocatable, reserved, free }: &MemoryTable| {
            format!(
                "<*>{{TotalMemSize:(uint64){total} SystemReserved:(uint64){system_reserved} \
                 Allocatable:(uint64){allocatable} Reserved:(uint64){reserved} Free:(uint64){free}}}"
            )
        };
        let node = |node: &NumaNodeState| {
            format!(
                "<*>{{NumberOfAssignments:(int){} MemoryMap:(map[v1.ResourceName]*state.MemoryTable){} Cells:([]int){}}}",
                node.number_of_assignments,
                go_map(node.memory_map.iter().map(|(resource, one)| (resource, table(one)))),
                go_list(&node.cells),
            )
        };
        let block = |Block { numa_affinity, resource, size }: &Block| {
            let nodes = go_list(numa_affinity);
            format!("{{NUMAAffinity:([]int){nodes} Type:(v1.ResourceName){resource} Size:(uint64){size}}}")
        };
        let pod = |containers: &BTreeMap<String, Vec<Block>>| {
            go_map(containers.iter().map(|(name, blocks)| (name, go_list(blocks.iter().map(block)))))
        };
        fnv1a(&format!(
            "(*state.MemoryManagerCheckpoint){{PolicyName:(string){} MachineState:(state.NUMANodeMap){} \
             Entries:(state.ContainerMemoryAssignments){} Checksum:(checksum.Checksum)0}}",
            self.policy_name,
            go_map(self.machine_state.iter().map(|(id, one)| (id, node(one)))),
            go_map(self.entries.iter().map(|(uid, containers)| (uid, pod(containers)))),
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The two checksums are the kubelet's for the same content.
    #[test]
    fn the_checksum_is_the_kubelets() {
        let is_valid = |json| serde_json::from_value::<MemoryCheckpoint>(json).unwrap().has_valid_checksum();
        assert!(is_valid(json!({"policyName": "None", "machineState": {}, "checksum": 4236770233u32})));
        let node = |id: u32| {
            json!({"numberOfAssignments": 1, "cells": [id], "memoryMap": {
                "hugepages-2Mi": {"total": 0, "systemReserved": 0, "allocatable": 0, "reserved": 0, "free": 0},
                "memory": {"total": 1000, "systemReserved": 100, "allocatable": 900, "reserved": 64, "free": 836},
            }})
        };
        let block = |resource, size| json!({"numaAffinity": [0, 2], "type": resource, "size": size});
        let with_size = |size| {
            json!({
                "policyName": "Static",
                "machineState": {"0": node(0), "10": node(10), "2": node(2)},
                "entries": {"u": {"main": [block("memory", size), block("hugepages-2Mi", 0)]}},
                "checksum": 341846975,
            })
        };
        assert!(is_valid(with_size(64)) && !is_valid(with_size(65)));
    }
}
