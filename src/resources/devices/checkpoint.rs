//! The format of the device manager's checkpoint, which is the kubelet's.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::*;
use serde::{Deserialize, Serialize};

use crate::resources::checkpoint::{go_list, go_map};
use crate::runtime::labels::fnv1a;

/// The devices of one resource that one container has.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DeviceAllocation {
    #[serde(rename = "PodUID")]
    pub uid: String,
    #[serde(rename = "ContainerName")]
    pub container: String,
    #[serde(rename = "ResourceName")]
    pub resource: String,
    /// The device ids. A device is listed under each of its NUMA nodes, or under -1 if it has none.
    #[serde(rename = "DeviceIDs")]
    pub by_numa_node: BTreeMap<i64, Vec<String>>,
    /// The plugin's `ContainerAllocateResponse`, or `None` if the plugin has yet to be asked.
    #[serde(rename = "AllocResp", with = "in_base64")]
    pub encoded_response: Option<Vec<u8>>,
}

impl DeviceAllocation {
    pub fn ids(&self) -> BTreeSet<&String> {
        self.by_numa_node.values().flatten().collect()
    }

    pub(super) fn is_for(&self, uid: &str, container: &str, resource: &str) -> bool {
        (self.uid.as_str(), self.container.as_str(), self.resource.as_str()) == (uid, container, resource)
    }
}

/// The content of the file `kubelet_internal_checkpoint`.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct DeviceCheckpoint {
    pub data: CheckpointData,
    checksum: u32,
}

/// The part of the checkpoint that the checksum covers.
#[derive(Deserialize, Serialize)]
pub struct CheckpointData {
    /// Go writes an empty list as `null`, and the checksum tells the two apart.
    #[serde(rename = "PodDeviceEntries")]
    pub allocations: Option<Vec<DeviceAllocation>>,
    /// The device ids, keyed by resource name.
    #[serde(rename = "RegisteredDevices")]
    pub devices: BTreeMap<String, Vec<String>>,
}

impl DeviceCheckpoint {
    pub fn new(data: CheckpointData) -> Self {
        Self { checksum: data.compute_checksum(), data }
    }

    pub fn has_valid_checksum(&self) -> bool {
        self.data.compute_checksum() == self.checksum
    }
}

impl CheckpointData {
    /// Hashes the text that Go prints for the kubelet's struct.
    fn compute_checksum(&self) -> u32 {
        let format_entry = |allocation: &DeviceAllocation| {
            let ids = go_map(allocation.by_numa_node.iter().map(|(node, ids)| (node, go_list(ids))));
            format!(
                "{{PodUID:(string){} ContainerName:(string){} ResourceName:(string){} \
                 DeviceIDs:(checkpoint.DevicesPerNUMA){ids} AllocResp:([]uint8){}}}",
                allocation.uid,
                allocation.container,
                allocation.resource,
                allocation.encoded_response.as_ref().map_or("<nil>".into(), go_list),
            )
        };
        fnv1a(&format!(
            "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){} \
             RegisteredDevices:(map[string][]string){}}}",
            self.allocations
                .as_ref()
                .map_or("<nil>".into(), |allocations| go_list(allocations.iter().map(format_entry))),
            go_map(self.devices.iter().map(|(resource, ids)| (resource, go_list(ids)))),
        ))
    }
}

mod in_base64 {
    use super::*;

    pub fn serialize<S: serde::Serializer>(bytes: &Option<Vec<u8>>, serializer: S) -> Result<S::Ok, S::Error> {
        bytes.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes)).serialize(serializer)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<u8>>, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        text.map(|text| BASE64_STANDARD.decode(text).map_err(serde::de::Error::custom)).transpose()
    }
}
