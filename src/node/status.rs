//! The Node's status, as a pure function of what the node knows.

use std::net::IpAddr;

use jiff::Timestamp;
use keelet_config::Feature;
use keelet_host::machine::architecture;
use keelet_model::{NodeAddress, NodeCondition, NodeStatus, Quantity, ResourceList, is_extended_resource};
use serde_json::{Value, json};

use super::context::NodeContext;
use super::{addresses, declared_features};
use crate::eviction::pressure::Pressure;
use crate::resources::devices::DeviceCount;
use crate::runtime;
use crate::volume::VolumesInUse;

/// The part of the status that the node owns.
#[derive(Clone, PartialEq)]
pub struct Status {
    /// This is `None` if someone else sets the addresses.
    addresses: Option<Vec<NodeAddress>>,
    capacity: ResourceList,
    allocatable: ResourceList,
    /// The extended resources whose capacity someone else sets.
    external_resources: ResourceList,
    pub conditions: Vec<Condition>,
    /// This is `None` until the volumes have been reconstructed.
    pub volumes_in_use: Option<VolumesInUse>,
    /// The fields that nobody else writes, so that they are never read back.
    write_only_fields: Value,
}

/// A condition of the Node, without its times.
#[derive(Clone, PartialEq)]
pub struct Condition {
    kind: &'static str,
    is_true: bool,
    reason: &'static str,
    message: String,
    /// The reason of the event for a change to this state.
    pub event: &'static str,
}

impl Status {
    /// `stored` is the status in the API, from which the fields that others own are taken.
    pub fn new(context: &NodeContext, host_ips: &[IpAddr], images: &Value, stored: &NodeStatus) -> Self {
        let config = &context.config;
        let machine = &context.machine;
        let runtime = context.runtime_health.borrow();
        let devices = context.devices.borrow().counts();
        let mut external_resources = stored.capacity.clone();
        external_resources.retain(|name, _| is_extended_resource(name) && !devices.contains_key(name));
        let extended = |pick: fn(&DeviceCount) -> i64| {
            devices
                .iter()
                .map(move |(name, count)| (name.clone(), Quantity::from_count(pick(count))))
                .chain(external_resources.clone())
        };
        let handlers = runtime.handlers.iter().map(|handler| {
            let has = handler.features.unwrap_or_default();
            let features = json!({
                "recursiveReadOnlyMounts": has.recursive_read_only_mounts,
                "userNamespaces": has.user_namespaces && config.is_enabled(Feature::UserNamespacesSupport),
            });
            json!({"name": handler.name, "features": features})
        });
        let supports_groups_policy =
            runtime.supports_groups_policy && config.is_enabled(Feature::SupplementalGroupsPolicy);
        let write_only_fields = json!({
            "daemonEndpoints": {"kubeletEndpoint": {"Port": config.kubelet.port}},
            "nodeInfo": {
                "machineID": machine.machine_id,
                "systemUUID": machine.system_uuid,
                "bootID": machine.boot_id,
                "kernelVersion": machine.kernel,
                "osImage": machine.os_image,
                "containerRuntimeVersion": format!("{}://{}", runtime.name, runtime.version),
                "kubeletVersion": config.release().kubelet_version(),
                "kubeProxyVersion": "",
                "operatingSystem": "linux",
                "architecture": architecture(),
                "swap": (machine.swap_bytes > 0).then(|| json!({"capacity": machine.swap_bytes})),
            },
            "images": images,
            "runtimeHandlers": handlers.collect::<Value>(),
            "features": supports_groups_policy.then(|| json!({"supplementalGroupsPolicy": true})),
            "declaredFeatures": declared_features::of(config),
        });
        Self {
            addresses: addresses::to_report(config, host_ips, &stored.addresses),
            capacity: context.capacity.total.to_list().into_iter().chain(extended(|count| count.all)).collect(),
            allocatable: context
                .capacity
                .allocatable
                .to_list()
                .into_iter()
                .chain(extended(|count| count.healthy))
                .collect(),
            conditions: conditions(*context.pressure.borrow(), &runtime, *context.is_shutting_down.borrow()),
            external_resources,
            volumes_in_use: context.volumes_in_use.borrow().clone(),
            write_only_fields,
        }
    }

    /// Whether someone has changed the node's fields, as the node controller does when it misses the heartbeat.
    pub fn differs_from(&self, stored: &NodeStatus) -> bool {
        self.addresses.as_ref().is_some_and(|addresses| *addresses != stored.addresses)
            || (&self.capacity, &self.allocatable) != (&stored.capacity, &stored.allocatable)
            || self.volumes_in_use.as_ref().is_some_and(|own| own.names != stored.volumes_in_use)
            || self.conditions.iter().any(|condition| condition.unchanged_in(stored).is_none())
    }

    /// The whole status, as for a new Node. A condition that is unchanged in `stored` keeps its transition time.
    pub fn to_json(&self, stored: &NodeStatus, now: Timestamp) -> Value {
        let conditions = self.conditions.iter().map(|condition| {
            let since = condition.unchanged_in(stored).and_then(|same| same.last_transition_time).unwrap_or(now);
            json!({
                "type": condition.kind,
                "status": condition.status(),
                "reason": condition.reason,
                "message": condition.message,
                "lastHeartbeatTime": format!("{now:.0}"),
                "lastTransitionTime": format!("{since:.0}"),
            })
        });
        let mut status = self.write_only_fields.clone();
        status["conditions"] = conditions.collect();
        status["capacity"] = json!(self.capacity);
        status["allocatable"] = json!(self.allocatable);
        if let Some(addresses) = &self.addresses {
            status["addresses"] = json!(addresses);
        }
        if let Some(in_use) = &self.volumes_in_use {
            status["volumesInUse"] = json!(in_use.names);
        }
        status
    }

    /// A strategic merge patch that leaves the fields of others alone.
    pub fn to_patch(&self, stored: &NodeStatus, now: Timestamp) -> Value {
        let mut patch = self.to_json(stored, now);
        // Addresses merge by their type, which a node with two families has twice.
        if let Some(Value::Array(addresses)) = patch.get_mut("addresses") {
            addresses.push(json!({"$patch": "replace"}));
        }
        if let Some(capacity) = patch["capacity"].as_object_mut() {
            capacity.retain(|name, _| !self.external_resources.contains_key(name));
        }
        for (field, own, old) in
            [("capacity", &self.capacity, &stored.capacity), ("allocatable", &self.allocatable, &stored.allocatable)]
        {
            old.keys().filter(|name| !own.contains_key(*name)).for_each(|gone| patch[field][gone] = Value::Null);
        }
        patch
    }
}

impl Condition {
    fn status(&self) -> &'static str {
        if self.is_true { "True" } else { "False" }
    }

    /// The stored condition of the same type, if it has the same status.
    pub fn unchanged_in<'a>(&self, stored: &'a NodeStatus) -> Option<&'a NodeCondition> {
        stored.conditions.iter().find(|old| old.r#type == self.kind && old.status == self.status())
    }
}

fn conditions(pressure: Pressure, runtime: &runtime::Health, is_shutting_down: bool) -> Vec<Condition> {
    let problems: Vec<&str> = runtime
        .runtime_problem
        .iter()
        .chain(&runtime.network_problem)
        .map(String::as_str)
        .chain(is_shutting_down.then_some("node is shutting down"))
        .collect();
    let not_ready = problems.join(", ");
    #[rustfmt::skip]
    let table = [
        ("MemoryPressure", pressure.memory,
            ("KubeletHasInsufficientMemory", "kubelet has insufficient memory available", "NodeHasInsufficientMemory"),
            ("KubeletHasSufficientMemory", "kubelet has sufficient memory available", "NodeHasSufficientMemory")),
        ("DiskPressure", pressure.disk,
            ("KubeletHasDiskPressure", "kubelet has disk pressure", "NodeHasDiskPressure"),
            ("KubeletHasNoDiskPressure", "kubelet has no disk pressure", "NodeHasNoDiskPressure")),
        ("PIDPressure", pressure.pids,
            ("KubeletHasInsufficientPID", "kubelet has insufficient PID available", "NodeHasInsufficientPID"),
            ("KubeletHasSufficientPID", "kubelet has sufficient PID available", "NodeHasSufficientPID")),
        ("Ready", problems.is_empty(),
            ("KubeletReady", "kubelet is posting ready status", "NodeReady"),
            ("KubeletNotReady", not_ready.as_str(), "NodeNotReady")),
    ];
    let rows = table.into_iter().map(|(kind, is_true, when_true, when_false)| {
        let (reason, message, event) = if is_true { when_true } else { when_false };
        Condition { kind, is_true, reason, message: message.into(), event }
    });
    rows.collect()
}
