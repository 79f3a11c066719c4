//! The Node's status, as a pure function of what the node knows.

use std::net::IpAddr;

use jiff::Timestamp;
use keelet_config::VERSION;
use keelet_host::machine::architecture;
use keelet_model::{
    Amounts, CPU, NodeAddress, NodeCondition, NodeStatus, PODS, Quantity, ResourceList, is_extended_resource,
};
use serde_json::{Value, json};

use super::{Sources, addresses};
use crate::eviction::pressure::Pressure;
use crate::resources::devices::Count;
use crate::runtime;
use crate::runtime::wire;
use crate::volume::InUse;

const NAMES_PER_IMAGE: usize = 5;

/// The part of the status that the node owns.
#[derive(Clone, PartialEq)]
pub struct Status {
    /// `None` if they are someone else's to set.
    addresses: Option<Vec<NodeAddress>>,
    capacity: ResourceList,
    allocatable: ResourceList,
    /// The extended resources whose capacity someone else sets.
    foreign: ResourceList,
    pub conditions: Vec<Condition>,
    /// `None` until the volumes have been rebuilt.
    pub volumes_in_use: Option<InUse>,
    /// The fields that nobody else writes, so that they are never read back.
    description: Value,
}

#[derive(Clone, PartialEq)]
pub struct Condition {
    kind: &'static str,
    holds: bool,
    reason: &'static str,
    message: String,
    /// The reason of the event for a change to this state.
    pub event: &'static str,
}

impl Status {
    pub fn new(sources: &Sources, own_ips: &[IpAddr], images: &Value, stored: &NodeStatus) -> Self {
        let config = &sources.config;
        let machine = &sources.machine;
        let runtime = sources.runtime_health.borrow();
        let devices = sources.devices.borrow().counts();
        let mut foreign = stored.capacity.clone();
        foreign.retain(|name, _| is_extended_resource(name) && !devices.contains_key(name));
        let extended = |pick: fn(&Count) -> i64| {
            devices
                .iter()
                .map(move |(name, count)| (name.clone(), Quantity::from_count(pick(count))))
                .chain(foreign.clone())
        };
        let handlers = runtime.handlers.iter().map(|handler| {
            let has = handler.features.unwrap_or_default();
            let features =
                json!({"recursiveReadOnlyMounts": has.recursive_read_only_mounts, "userNamespaces": has.user_namespaces});
            json!({"name": handler.name, "features": features})
        });
        let description = json!({
            "daemonEndpoints": {"kubeletEndpoint": {"Port": config.kubelet.port}},
            "nodeInfo": {
                "machineID": machine.machine_id,
                "systemUUID": machine.system_uuid,
                "bootID": machine.boot_id,
                "kernelVersion": machine.kernel,
                "osImage": machine.os_image,
                "containerRuntimeVersion": format!("{}://{}", runtime.name, runtime.version),
                "kubeletVersion": VERSION,
                "kubeProxyVersion": "",
                "operatingSystem": "linux",
                "architecture": architecture(),
                "swap": (machine.swap_bytes > 0).then(|| json!({"capacity": machine.swap_bytes})),
            },
            "images": images,
            "runtimeHandlers": handlers.collect::<Value>(),
            "features": runtime.strict_groups.then(|| json!({"supplementalGroupsPolicy": true})),
        });
        Self {
            addresses: addresses::to_report(config, own_ips, &stored.addresses),
            capacity: quantities(&sources.capacity.total).chain(extended(|count| count.all)).collect(),
            allocatable: quantities(&sources.capacity.allocatable).chain(extended(|count| count.healthy)).collect(),
            conditions: conditions(*sources.pressure.borrow(), &runtime, *sources.is_shutting_down.borrow()),
            foreign,
            volumes_in_use: sources.volumes.in_use.borrow().clone(),
            description,
        }
    }

    /// Whether someone has changed our fields, as the node controller does when it misses the heartbeat.
    pub fn differs_from(&self, stored: &NodeStatus) -> bool {
        self.addresses.as_ref().is_some_and(|addresses| *addresses != stored.addresses)
            || (&self.capacity, &self.allocatable) != (&stored.capacity, &stored.allocatable)
            || self.volumes_in_use.as_ref().is_some_and(|own| own.names != stored.volumes_in_use)
            || self.conditions.iter().any(|condition| condition.unchanged_in(stored).is_none())
    }

    /// For a new Node.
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
        let mut status = self.description.clone();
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
            capacity.retain(|name, _| !self.foreign.contains_key(name));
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
        if self.holds { "True" } else { "False" }
    }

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
    let rows = table.into_iter().map(|(kind, holds, when_true, when_false)| {
        let (reason, message, event) = if holds { when_true } else { when_false };
        Condition { kind, holds, reason, message: message.into(), event }
    });
    rows.collect()
}

fn quantities(amounts: &Amounts) -> impl Iterator<Item = (String, Quantity)> {
    amounts.0.iter().map(|(name, &amount)| {
        let quantity = match name.as_str() {
            CPU => Quantity::from_milli(amount),
            PODS => Quantity::from_count(amount),
            _ => Quantity::from_bytes(amount),
        };
        (name.clone(), quantity)
    })
}

/// The largest images, which the scheduler weighs. A negative `limit` means all.
pub fn image_list(mut images: Vec<wire::Image>, limit: i32) -> Value {
    images.sort_by(|a, b| b.size.cmp(&a.size).then_with(|| a.id.cmp(&b.id)));
    images.truncate(limit.try_into().unwrap_or(usize::MAX));
    let entries = images.into_iter().map(|mut image| {
        image.repo_digests.sort();
        image.repo_tags.sort();
        let names: Value = image.repo_digests.into_iter().chain(image.repo_tags).take(NAMES_PER_IMAGE).collect();
        json!({"names": names, "sizeBytes": image.size})
    });
    entries.collect()
}
