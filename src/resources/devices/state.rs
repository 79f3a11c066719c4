//! The state of the device manager: the devices that plugins have listed, and their allocations. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ResourceHealth, ResourceStatus};

use super::checkpoint::{CheckpointData, DeviceAllocation, DeviceCheckpoint};
use super::error::AllocateError;
use super::wire;
use super::wire::ContainerPreferredAllocationRequest;
use crate::resources::topology::Affinity;
use crate::runtime::labels::{CONTAINER_NAME, POD_UID};

/// The checkpoint lists a device that has no NUMA node under this number.
const NO_NUMA_NODE: i64 = -1;

/// The node's devices, and the containers that they are allocated to.
#[derive(Default)]
pub struct DeviceState {
    /// Keyed by resource name and device id.
    pub devices: BTreeMap<String, BTreeMap<String, Device>>,
    pub allocations: Vec<DeviceAllocation>,
    /// The devices that are set aside for containers which have not been created yet.
    pub(super) reservations: Vec<DeviceAllocation>,
    /// Keyed by pod UID and container name.
    pub(super) affinities: BTreeMap<(String, String), Affinity>,
}

/// A device as its plugin last listed it. One that is known only from the checkpoint is unhealthy.
#[derive(Default)]
pub struct Device {
    pub is_healthy: bool,
    pub numa_nodes: Vec<i64>,
}

/// How many devices of a resource there are. The Node's capacity is `all`, and its allocatable is `healthy`.
#[derive(Clone, Copy, PartialEq)]
pub struct DeviceCount {
    pub all: i64,
    pub healthy: i64,
}

impl DeviceState {
    /// Returns the entries of a container's `allocatedResourcesStatus`. A device that its plugin no longer lists is
    /// unhealthy.
    pub fn health_of(&self, uid: &str, container: &str) -> Vec<ResourceStatus> {
        let status = |allocation: &DeviceAllocation| {
            let of_device = |id: &String| {
                let device = self.devices.get(&allocation.resource).and_then(|devices| devices.get(id));
                let health = if device.is_some_and(|device| device.is_healthy) { "Healthy" } else { "Unhealthy" };
                ResourceHealth { resource_id: id.clone(), health: Some(health.into()), message: None }
            };
            let resources = Some(allocation.ids().into_iter().map(of_device).collect());
            (allocation.resource.clone(), ResourceStatus { name: allocation.resource.clone(), resources })
        };
        let own =
            self.allocations.iter().filter(|allocation| allocation.uid == uid && allocation.container == container);
        BTreeMap::from_iter(own.map(status)).into_values().collect()
    }

    /// The result is keyed by resource name.
    pub fn counts(&self) -> BTreeMap<String, DeviceCount> {
        let count = |devices: &BTreeMap<String, Device>| DeviceCount {
            all: devices.len() as i64,
            healthy: devices.values().filter(|device| device.is_healthy).count() as i64,
        };
        self.devices.iter().map(|(resource, devices)| (resource.clone(), count(devices))).collect()
    }

    /// Replaces the devices of a resource. Allocations stay as they are.
    pub(super) fn set_devices(&mut self, resource: &str, devices: Vec<wire::Device>) {
        let devices = devices.into_iter().map(|device| {
            let numa_nodes = device.topology.unwrap_or_default().nodes.iter().map(|node| node.id).collect();
            (device.id, Device { is_healthy: device.health == "Healthy", numa_nodes })
        });
        self.devices.insert(resource.into(), devices.collect());
    }

    pub(super) fn mark_unhealthy(&mut self, resource: &str) {
        self.devices.entry(resource.into()).or_default().values_mut().for_each(|device| device.is_healthy = false);
    }

    /// Returns whether any devices were released.
    pub(super) fn release_except(&mut self, is_kept: impl Fn(&str) -> bool) -> bool {
        self.reservations.retain(|reservation| is_kept(&reservation.uid));
        self.affinities.retain(|(uid, _), _| is_kept(uid));
        self.allocations.extract_if(.., |allocation| !is_kept(&allocation.uid)).count() > 0
    }

    pub(super) fn find_allocation(&self, uid: &str, container: &str, resource: &str) -> Option<DeviceAllocation> {
        self.allocations.iter().find(|allocation| allocation.is_for(uid, container, resource)).cloned()
    }

    /// Builds an allocation of these devices, without recording it.
    pub(super) fn new_allocation(
        &self,
        uid: &str,
        container: &str,
        resource: &str,
        ids: Vec<String>,
    ) -> DeviceAllocation {
        let mut by_numa_node: BTreeMap<i64, Vec<String>> = BTreeMap::new();
        for id in ids {
            let nodes =
                self.devices.get(resource).and_then(|devices| devices.get(&id)).map(|device| &device.numa_nodes[..]);
            for node in nodes.filter(|nodes| !nodes.is_empty()).unwrap_or(&[NO_NUMA_NODE]) {
                by_numa_node.entry(*node).or_default().push(id.clone());
            }
        }
        DeviceAllocation {
            uid: uid.into(),
            container: container.into(),
            resource: resource.into(),
            by_numa_node,
            encoded_response: None,
        }
    }

    /// Stores an allocation. It fails if another pod has got one of the devices meanwhile, which can happen when the
    /// plugin was replaced.
    pub(super) fn record(&mut self, new: DeviceAllocation) -> Result<(), AllocateError> {
        if self
            .allocations
            .iter()
            .any(|old| old.resource == new.resource && old.uid != new.uid && !old.ids().is_disjoint(&new.ids()))
        {
            return Err(AllocateError::Conflict);
        }
        self.allocations.retain(|old| !old.is_for(&new.uid, &new.container, &new.resource));
        self.reservations.retain(|old| !old.is_for(&new.uid, &new.container, &new.resource));
        self.allocations.push(new);
        Ok(())
    }

    /// Records the devices that a container's annotation lists, in case the checkpoint was lost.
    pub(super) fn restore_from_container(&mut self, labels: &BTreeMap<String, String>, annotation: Option<&String>) {
        let Some((uid, container)) = labels.get(POD_UID).zip(labels.get(CONTAINER_NAME)) else { return };
        let ids_by_resource: Option<BTreeMap<String, Vec<String>>> =
            annotation.and_then(|text| serde_json::from_str(text).ok());
        for (resource, ids) in ids_by_resource.into_iter().flatten() {
            if self.find_allocation(uid, container, &resource).is_none() {
                self.allocations.push(self.new_allocation(uid, container, &resource, ids));
                self.devices.entry(resource).or_default();
            }
        }
    }

    /// Renders the checkpoint.
    pub(super) fn to_json(&self) -> String {
        let registered = self.devices.iter().filter(|(_, devices)| !devices.is_empty());
        let data = CheckpointData {
            allocations: Some(self.allocations.clone()).filter(|allocations| !allocations.is_empty()),
            devices: registered
                .map(|(resource, devices)| (resource.clone(), devices.keys().cloned().collect()))
                .collect(),
        };
        serde_json::json!(DeviceCheckpoint::new(data)).to_string()
    }
}

/// Chooses the devices that must be included, then the available ones that the plugin prefers, then any others.
pub fn choose_devices(candidates: &ContainerPreferredAllocationRequest, preferred: Vec<String>) -> Vec<String> {
    let mut free: BTreeSet<&String> = candidates.available_device_i_ds.iter().collect();
    let in_order =
        candidates.must_include_device_i_ds.iter().chain(&preferred).chain(&candidates.available_device_i_ds);
    in_order.filter(|id| free.remove(id)).take(candidates.allocation_size as usize).cloned().collect()
}

impl From<DeviceCheckpoint> for DeviceState {
    fn from(DeviceCheckpoint { data, .. }: DeviceCheckpoint) -> Self {
        let unhealthy = |ids: Vec<String>| ids.into_iter().map(|id| (id, Device::default())).collect();
        let devices = data.devices.into_iter().map(|(resource, ids)| (resource, unhealthy(ids))).collect();
        Self { devices, allocations: data.allocations.unwrap_or_default(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use prost::Message;

    use super::*;
    use crate::resources::checkpoint::fuzzing::damaged;

    const KUBELET_CHECKPOINT: &str = r#"{"Data":{"PodDeviceEntries":[{"PodUID":"357738fc-d2b5-4ca1-b479-ff4f8464e8f3","ContainerName":"main","ResourceName":"lab.example/widget",
            "DeviceIDs":{"-1":["d1"]},"AllocResp":"CgwKBkRFVklDRRICZDE="}],
            "RegisteredDevices":{"lab.example/widget":["d0","d1"]}},"Checksum":1511128082}"#;

    #[test]
    fn a_choice_reuses_an_init_containers_devices_and_ignores_preferences_that_are_not_available() {
        let mut state = DeviceState::default();
        let device = |id: &str| wire::Device {
            id: id.into(),
            health: if id == "sick" { "" } else { "Healthy" }.into(),
            topology: None,
        };
        state.set_devices("r", ["a", "b", "c", "d", "sick"].map(device).into());
        for (uid, container, id) in [("u", "init", "c"), ("other", "init", "a")] {
            state.record(state.new_allocation(uid, container, "r", vec![id.into()])).unwrap();
        }
        let pod = keelet_model::Pod::sample("initContainers: [{name: init}]\ncontainers: [{name: main}]");
        let preferred = ["sick", "a", "unknown", "d", "d"].map(String::from).into();
        assert_eq!(choose_devices(&state.candidates(&pod, "main", "r", 2).unwrap(), preferred), ["c", "d"]);
        assert!(state.candidates(&pod, "main", "r", 4).unwrap_err().to_string().contains("3 are healthy and free"));
        assert!(state.record(state.new_allocation("u", "main", "r", vec!["a".into()])).is_err());
    }

    #[test]
    fn the_kubelets_checkpoint_is_read_and_written() {
        let checkpoint: DeviceCheckpoint = serde_json::from_str(KUBELET_CHECKPOINT).unwrap();
        assert!(checkpoint.has_valid_checksum());
        let json = |text: &str| text.parse::<serde_json::Value>().unwrap();
        assert_eq!(json(&DeviceState::from(checkpoint).to_json()), json(KUBELET_CHECKPOINT));
    }

    #[test]
    fn the_kubelets_stored_response_is_encoded_again_unchanged() {
        let checkpoint: DeviceCheckpoint = serde_json::from_str(KUBELET_CHECKPOINT).unwrap();
        let stored = checkpoint.data.allocations.unwrap().remove(0).encoded_response.unwrap();
        let response = wire::ContainerAllocateResponse::decode(&stored[..]).unwrap();
        assert_eq!(response.envs["DEVICE"], "d1");
        assert_eq!(response.encode_to_vec(), stored);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_a_damaged_checkpoint_is_rejected_or_means_the_same(bytes in damaged(KUBELET_CHECKPOINT)) {
            let parsed = serde_json::from_slice(&bytes).ok().filter(DeviceCheckpoint::has_valid_checksum);
            if let Some(checkpoint) = parsed {
                let original: DeviceCheckpoint = serde_json::from_str(KUBELET_CHECKPOINT).unwrap();
                prop_assert_eq!(DeviceState::from(checkpoint).to_json(), DeviceState::from(original).to_json());
            }
        }

        #[test]
        fn fuzz_any_state_survives_its_checkpoint(
            name in ".{0,8}",
            numa_nodes in prop::collection::btree_map(".{0,8}", prop::collection::vec(any::<i64>(), 0..3), 0..4),
            encoded_response in any::<Option<Vec<u8>>>(),
        ) {
            let ids = numa_nodes.keys().cloned().collect();
            let devices = numa_nodes.into_iter().map(|(id, numa_nodes)| (id, Device { is_healthy: true, numa_nodes }));
            let mut state = DeviceState::default();
            state.devices.insert(name.clone(), devices.collect());
            let allocation = state.new_allocation(&name, &name, &name, ids);
            state.record(DeviceAllocation { encoded_response, ..allocation }).unwrap();

            let checkpoint: DeviceCheckpoint = serde_json::from_str(&state.to_json()).unwrap();
            prop_assert!(checkpoint.has_valid_checksum());
            prop_assert_eq!(DeviceState::from(checkpoint).to_json(), state.to_json());
        }
    }
}
