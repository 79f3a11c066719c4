//! Which devices a container may get, given its NUMA nodes and what other containers hold.
//!
//! Devices are chosen when a container is created, but the topology manager places it at admission. In between, a
//! reservation keeps enough devices on its NUMA nodes for it.

use std::collections::BTreeSet;

use keelet_model::{Container, ContainerType, Pod};

use super::checkpoint::DeviceAllocation;
use super::error::AllocateError;
use super::state::{Device, DeviceState, choose_devices};
use super::wire::ContainerPreferredAllocationRequest;
use crate::resources::manager::Scope;
use crate::resources::topology::{Affinity, Demand, NumaMask, TopologyHints};

impl Device {
    fn nodes(&self) -> NumaMask {
        self.numa_nodes.iter().filter_map(|id| u32::try_from(*id).ok()).collect()
    }
}

/// The healthy devices of one resource that a container could take.
struct Available<'a> {
    all: Vec<(&'a String, &'a Device)>,
    /// Those of its pod's init containers, which have ended. They are taken first.
    reusable: BTreeSet<&'a String>,
}

impl DeviceState {
    /// `container` is `None` if the whole pod is meant.
    fn available(&self, pod: &Pod, container: Option<&str>, resource: &str) -> Available<'_> {
        let is_init = |name: &str| pod.container(name).is_some_and(|(role, _)| role == ContainerType::Init);
        let position = |name: &str| pod.containers().position(|(_, other)| other.name == name);
        let mut reusable = BTreeSet::new();
        let mut taken = BTreeSet::new();
        for held in self.allocations.iter().chain(&self.reservations).filter(|held| held.resource == resource) {
            let own = container.filter(|_| held.uid == pod.meta.uid);
            match own {
                Some(own) if own == held.container => {}
                Some(own) if is_init(own) && position(own) < position(&held.container) => {}
                Some(own) if is_init(&held.container) && position(&held.container) < position(own) => {
                    reusable.extend(held.ids())
                }
                _ => taken.extend(held.ids()),
            }
        }
        let devices = self.devices.get(resource).into_iter().flatten();
        let all: Vec<_> = devices.filter(|(id, device)| device.is_healthy && !taken.contains(id)).collect();
        reusable.retain(|id| all.iter().any(|(other, _)| other == id));
        Available { all, reusable }
    }

    fn has_topology(&self, resource: &str) -> bool {
        self.devices.get(resource).into_iter().flatten().any(|(_, device)| !device.nodes().is_empty())
    }

    /// A resource whose plugin tells no NUMA nodes gives no hints.
    pub(super) fn topology_hints(&self, pod: &Pod, scope: Scope) -> Vec<TopologyHints> {
        let mut hints = Vec::new();
        for (resource, devices) in self.devices.iter().filter(|(resource, _)| self.has_topology(resource)) {
            let request = scope.peak(pod, |container| requested(pod, container, resource));
            if request == 0 {
                continue;
            }
            let allocated =
                scope.containers(pod).filter_map(|(_, one)| self.find_allocation(&pod.meta.uid, &one.name, resource));
            let nodes: NumaMask = allocated
                .flat_map(|held| held.by_numa_node.into_keys())
                .filter_map(|id| u32::try_from(id).ok())
                .collect();
            if !nodes.is_empty() {
                hints.push(TopologyHints::pinned(resource, nodes));
                continue;
            }
            let container = match scope {
                Scope::Container(container) => Some(container.name.as_str()),
                Scope::Pod => None,
            };
            let Available { all, reusable } = self.available(pod, container, resource);
            let demand = Demand {
                request,
                free: all.iter().map(|(_, device)| (device.nodes(), 1)).collect(),
                capacity: devices.values().map(|device| (device.nodes(), 1)).collect(),
            };
            let required =
                reusable.into_iter().map(|id| devices[id].nodes()).filter(|nodes| !nodes.is_empty()).collect();
            hints.push(TopologyHints { required, ..TopologyHints::new(resource, vec![demand]) });
        }
        hints
    }

    /// Notes where a container's devices have to be, and sets enough of them aside. If there are too few, the container
    /// waits when it is created, as it does for a plugin that is away.
    pub(super) fn reserve(&mut self, pod: &Pod, container: &Container, affinity: Affinity) {
        let uid = &pod.meta.uid;
        self.affinities.insert((uid.clone(), container.name.clone()), affinity);
        self.reservations.retain(|held| held.uid != *uid || held.container != container.name);
        let reservation = |resource: &String| {
            let count = usize::try_from(requested(pod, container, resource)).ok().filter(|count| *count > 0)?;
            let is_due = self.has_topology(resource) && self.find_allocation(uid, &container.name, resource).is_none();
            let candidates = self.candidates(pod, &container.name, resource, count).ok().filter(|_| is_due)?;
            Some(self.new_allocation(uid, &container.name, resource, choose_devices(&candidates, Vec::new())))
        };
        let reservations: Vec<DeviceAllocation> = self.devices.keys().filter_map(reservation).collect();
        self.reservations.extend(reservations);
    }

    /// Returns the devices that a container may choose from, and those that it has to take.
    pub(super) fn candidates(
        &self,
        pod: &Pod,
        container: &str,
        resource: &str,
        count: usize,
    ) -> Result<ContainerPreferredAllocationRequest, AllocateError> {
        let Available { mut all, reusable } = self.available(pod, Some(container), resource);
        if all.len() < count {
            return Err(AllocateError::TooFewDevices { requested: count, available: all.len() });
        }
        let mut required: BTreeSet<&String> = reusable.into_iter().take(count).collect();
        let affinity =
            self.affinities.get(&(pod.meta.uid.clone(), container.into())).filter(|_| self.has_topology(resource));
        if let Some(&Affinity { nodes, is_binding }) = affinity {
            let is_aligned =
                |(id, device): &(&String, &Device)| required.contains(id) || device.nodes().intersects(nodes);
            let aligned: Vec<_> = all.iter().copied().filter(is_aligned).collect();
            if aligned.len() >= count {
                all = aligned;
            } else if is_binding {
                return Err(AllocateError::TooFewAligned { requested: count, available: aligned.len(), nodes });
            } else {
                required = aligned.into_iter().map(|(id, _)| id).collect();
            }
        }
        Ok(ContainerPreferredAllocationRequest {
            available_device_i_ds: all.into_iter().map(|(id, _)| id.clone()).collect(),
            must_include_device_i_ds: required.into_iter().cloned().collect(),
            allocation_size: count.try_into().unwrap_or(i32::MAX),
        })
    }
}

/// Returns how many devices of a resource its device plugin has to give the container.
pub(super) fn requested(pod: &Pod, container: &Container, resource: &str) -> i64 {
    if pod.has_claim_for(resource) { 0 } else { container.resources.limited().get(resource) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The devices a and b are on NUMA node 0, and c and d on node 1.
    fn state() -> DeviceState {
        let device = |(id, node): (&str, i64)| (id.to_owned(), Device { is_healthy: true, numa_nodes: vec![node] });
        let devices = [("a", 0), ("b", 0), ("c", 1), ("d", 1)].map(device);
        DeviceState { devices: [("a.example/r".into(), devices.into())].into(), ..DeviceState::default() }
    }

    fn pod(uid: &str, count: u32) -> Pod {
        let container = |name| format!("[{{name: {name}, resources: {{limits: {{a.example/r: {count}}}}}}}]");
        let mut pod = Pod::sample(&format!("initContainers: {}\ncontainers: {}", container("init"), container("main")));
        pod.meta.uid = uid.into();
        pod
    }

    #[test]
    fn a_reservation_keeps_a_numa_nodes_devices_for_a_pod_that_has_not_started() {
        let mut state = state();
        let first = pod("first", 2);
        let on_node_1 = Affinity { nodes: NumaMask::of(1), is_binding: true };
        first.containers().for_each(|(_, container)| state.reserve(&first, container, on_node_1));
        let hints = state.topology_hints(&pod("second", 1), Scope::Pod);
        assert_eq!([0, 1].map(|node| hints[0].is_satisfied_by(NumaMask::of(node))), [true, false]);
        for container in ["init", "main"] {
            let candidates = state.candidates(&first, container, "a.example/r", 2).unwrap();
            let ids = choose_devices(&candidates, vec!["a".into()]);
            assert_eq!(ids, ["c", "d"]);
            state.record(state.new_allocation("first", container, "a.example/r", ids)).unwrap();
        }
        assert!(state.reservations.is_empty());
    }

    #[test]
    fn only_a_binding_affinity_keeps_a_container_from_other_numa_nodes() {
        for is_binding in [false, true] {
            let mut state = state();
            let pod = pod("u", 3);
            state.reserve(&pod, &pod.spec.containers[0], Affinity { nodes: NumaMask::of(1), is_binding });
            let ids = state
                .candidates(&pod, "main", "a.example/r", 3)
                .map(|candidates| choose_devices(&candidates, Vec::new()));
            assert_eq!(ids.ok().map(|ids| ids.concat()), (!is_binding).then(|| "cda".into()));
        }
    }
}
