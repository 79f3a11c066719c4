//! Which devices there are, and who has them.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::*;
use keelet_model::{Pod, Role};
use serde::{Deserialize, Serialize};

use super::wire;
use super::wire::choice::Terms;
use crate::resources::checkpoint::{go_list, go_map};
use crate::runtime::labels::{CONTAINER_NAME, POD_UID, fnv1a};

/// Stands for the NUMA node of a device that has none.
const NOWHERE: i64 = -1;

#[derive(Default)]
pub struct Ledger {
    /// By resource and id.
    pub devices: BTreeMap<String, BTreeMap<String, Device>>,
    pub grants: Vec<Grant>,
}

#[derive(Default)]
pub struct Device {
    pub is_healthy: bool,
    pub numa_nodes: Vec<i64>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Count {
    pub all: i64,
    pub healthy: i64,
}

/// The devices of one resource that one container has. The field names are those of the checkpoint.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Grant {
    #[serde(rename = "PodUID")]
    pub uid: String,
    #[serde(rename = "ContainerName")]
    pub container: String,
    #[serde(rename = "ResourceName")]
    pub resource: String,
    #[serde(rename = "DeviceIDs")]
    pub by_numa_node: BTreeMap<i64, Vec<String>>,
    /// The plugin's answer, encoded. `None` if it has yet to be asked.
    #[serde(rename = "AllocResp", with = "in_base64")]
    pub allocation: Option<Vec<u8>>,
}

impl Grant {
    pub fn ids(&self) -> BTreeSet<&String> {
        self.by_numa_node.values().flatten().collect()
    }

    fn is_for(&self, uid: &str, container: &str, resource: &str) -> bool {
        (self.uid.as_str(), self.container.as_str(), self.resource.as_str()) == (uid, container, resource)
    }
}

impl Ledger {
    pub fn counts(&self) -> BTreeMap<String, Count> {
        let count = |devices: &BTreeMap<String, Device>| Count {
            all: devices.len() as i64,
            healthy: devices.values().filter(|device| device.is_healthy).count() as i64,
        };
        self.devices.iter().map(|(resource, devices)| (resource.clone(), count(devices))).collect()
    }

    pub(super) fn list(&mut self, resource: &str, devices: Vec<wire::Device>) {
        let devices = devices.into_iter().map(|device| {
            let numa_nodes = device.topology.unwrap_or_default().nodes.iter().map(|node| node.id).collect();
            (device.id, Device { is_healthy: device.health == "Healthy", numa_nodes })
        });
        self.devices.insert(resource.into(), devices.collect());
    }

    pub(super) fn mark_unhealthy(&mut self, resource: &str) {
        self.devices.entry(resource.into()).or_default().values_mut().for_each(|device| device.is_healthy = false);
    }

    /// Returns whether anything was freed.
    pub(super) fn keep_only(&mut self, is_kept: impl Fn(&str) -> bool) -> bool {
        self.grants.extract_if(.., |grant| !is_kept(&grant.uid)).count() > 0
    }

    pub(super) fn grant_of(&self, uid: &str, container: &str, resource: &str) -> Option<Grant> {
        self.grants.iter().find(|grant| grant.is_for(uid, container, resource)).cloned()
    }

    /// What a container may choose from. Devices of its pod's init containers are used again first.
    pub(super) fn terms(&self, pod: &Pod, resource: &str, count: usize) -> Result<Terms, String> {
        let has_ended = |grant: &&Grant| {
            grant.uid == pod.meta.uid && pod.container(&grant.container).is_some_and(|(role, _)| role == Role::Init)
        };
        let (of_init, others): (Vec<&Grant>, Vec<&Grant>) =
            self.grants.iter().filter(|grant| grant.resource == resource).partition(has_ended);
        let [reusable, taken] =
            [of_init, others].map(|grants| BTreeSet::from_iter(grants.into_iter().flat_map(Grant::ids)));
        let devices = self.devices.get(resource).into_iter().flatten();
        let available: Vec<String> =
            devices.filter(|(id, device)| device.is_healthy && !taken.contains(id)).map(|(id, _)| id.clone()).collect();
        if available.len() < count {
            return Err(format!("{count} devices are wanted, and {} are healthy and free", available.len()));
        }
        let required = available.iter().filter(|id| reusable.contains(id)).take(count).cloned().collect();
        Ok(Terms { available, required, count: count.try_into().unwrap_or(i32::MAX) })
    }

    pub(super) fn draft(&self, uid: &str, container: &str, resource: &str, ids: Vec<String>) -> Grant {
        let mut by_numa_node: BTreeMap<i64, Vec<String>> = BTreeMap::new();
        for id in ids {
            let nodes =
                self.devices.get(resource).and_then(|devices| devices.get(&id)).map(|device| &device.numa_nodes[..]);
            for node in nodes.filter(|nodes| !nodes.is_empty()).unwrap_or(&[NOWHERE]) {
                by_numa_node.entry(*node).or_default().push(id.clone());
            }
        }
        Grant {
            uid: uid.into(),
            container: container.into(),
            resource: resource.into(),
            by_numa_node,
            allocation: None,
        }
    }

    /// Fails if another pod has got one of its devices meanwhile, as it can when the plugin was replaced.
    pub(super) fn record(&mut self, new: Grant) -> Result<(), String> {
        if self
            .grants
            .iter()
            .any(|old| old.resource == new.resource && old.uid != new.uid && !old.ids().is_disjoint(&new.ids()))
        {
            return Err("another pod has got the chosen devices".into());
        }
        self.grants.retain(|old| !old.is_for(&new.uid, &new.container, &new.resource));
        self.grants.push(new);
        Ok(())
    }

    /// Takes note of what a container in the runtime says that it has, in case the checkpoint was lost.
    pub(super) fn adopt(&mut self, labels: &BTreeMap<String, String>, annotation: Option<&String>) {
        let Some((uid, container)) = labels.get(POD_UID).zip(labels.get(CONTAINER_NAME)) else { return };
        let held: Option<BTreeMap<String, Vec<String>>> = annotation.and_then(|text| serde_json::from_str(text).ok());
        for (resource, ids) in held.into_iter().flatten() {
            if self.grant_of(uid, container, &resource).is_none() {
                self.grants.push(self.draft(uid, container, &resource, ids));
                self.devices.entry(resource).or_default();
            }
        }
    }

    pub(super) fn to_json(&self) -> String {
        let listed = self.devices.iter().filter(|(_, devices)| !devices.is_empty());
        let data = Data {
            grants: Some(self.grants.clone()).filter(|grants| !grants.is_empty()),
            devices: listed.map(|(resource, devices)| (resource.clone(), devices.keys().cloned().collect())).collect(),
        };
        serde_json::json!(Stored { checksum: data.sum(), data }).to_string()
    }
}

/// The required devices, then those that the plugin prefers and may have, then any.
pub fn choose(terms: &Terms, preferred: Vec<String>) -> Vec<String> {
    let mut free: BTreeSet<&String> = terms.available.iter().collect();
    let candidates = terms.required.iter().chain(&preferred).chain(&terms.available);
    candidates.filter(|id| free.remove(id)).take(terms.count as usize).cloned().collect()
}

/// The file `kubelet_internal_checkpoint`.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Stored {
    data: Data,
    checksum: u32,
}

#[derive(Deserialize, Serialize)]
struct Data {
    #[serde(rename = "PodDeviceEntries")]
    grants: Option<Vec<Grant>>,
    #[serde(rename = "RegisteredDevices")]
    devices: BTreeMap<String, Vec<String>>,
}

impl Stored {
    pub fn is_sound(&self) -> bool {
        self.data.sum() == self.checksum
    }
}

impl From<Stored> for Ledger {
    fn from(Stored { data, .. }: Stored) -> Self {
        let unheard_of = |ids: Vec<String>| ids.into_iter().map(|id| (id, Device::default())).collect();
        let devices = data.devices.into_iter().map(|(resource, ids)| (resource, unheard_of(ids))).collect();
        Self { devices, grants: data.grants.unwrap_or_default() }
    }
}

impl Data {
    fn sum(&self) -> u32 {
        let grant = |grant: &Grant| {
            let ids = go_map(grant.by_numa_node.iter().map(|(node, ids)| (node, go_list(ids))));
            format!(
                "{{PodUID:(string){} ContainerName:(string){} ResourceName:(string){} \
                 DeviceIDs:(checkpoint.DevicesPerNUMA){ids} AllocResp:([]uint8){}}}",
                grant.uid,
                grant.container,
                grant.resource,
                grant.allocation.as_ref().map_or("<nil>".into(), go_list),
            )
        };
        fnv1a(&format!(
            "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){} \
             RegisteredDevices:(map[string][]string){}}}",
            self.grants.as_ref().map_or("<nil>".into(), |grants| go_list(grants.iter().map(grant))),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_reuses_an_init_containers_devices_and_ignores_a_plugins_lies() {
        let mut ledger = Ledger::default();
        let device = |id: &str| wire::Device {
            id: id.into(),
            health: if id == "sick" { "" } else { "Healthy" }.into(),
            topology: None,
        };
        ledger.list("r", ["a", "b", "c", "d", "sick"].map(device).into());
        for (uid, container, id) in [("u", "init", "c"), ("other", "init", "a")] {
            ledger.record(ledger.draft(uid, container, "r", vec![id.into()])).unwrap();
        }
        let pod = Pod::sample("initContainers: [{name: init}]");
        let preferred = ["sick", "a", "unknown", "d", "d"].map(String::from).into();
        assert_eq!(choose(&ledger.terms(&pod, "r", 2).unwrap(), preferred), ["c", "d"]);
        assert!(ledger.terms(&pod, "r", 4).unwrap_err().contains("3 are healthy and free"));
        assert!(ledger.record(ledger.draft("u", "main", "r", vec!["a".into()])).is_err());
    }

    #[test]
    fn the_kubelets_checkpoint_is_read_and_written() {
        let kubelets = r#"{"Data":{"PodDeviceEntries":[{"PodUID":"357738fc-d2b5-4ca1-b479-ff4f8464e8f3","ContainerName":"main","ResourceName":"lab.example/widget",
            "DeviceIDs":{"-1":["d1"]},"AllocResp":"CgwKBkRFVklDRRICZDE="}],
            "RegisteredDevices":{"lab.example/widget":["d0","d1"]}},"Checksum":1511128082}"#;
        let stored: Stored = serde_json::from_str(kubelets).unwrap();
        assert!(stored.is_sound());
        let json = |text: &str| text.parse::<serde_json::Value>().unwrap();
        assert_eq!(json(&Ledger::from(stored).to_json()), json(kubelets));
    }
}
