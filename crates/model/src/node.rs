//! The Node object, and what pods need to know of it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{ObjectMeta, ResourceAmounts, ResourceList, Taint};

/// The fields of a Node that keelet reads back from the API server.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Node {
    #[serde(rename = "metadata")]
    pub meta: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    pub capacity: ResourceList,
    pub allocatable: ResourceList,
    pub conditions: Vec<NodeCondition>,
    pub node_info: NodeSystemInfo,
    pub volumes_in_use: Vec<String>,
    pub volumes_attached: Vec<AttachedVolume>,
}

/// A volume that the attach/detach controller has attached to the node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachedVolume {
    pub name: String,
    pub device_path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct NodeAddress {
    pub r#type: String,
    pub address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_heartbeat_time: Option<Timestamp>,
    pub last_transition_time: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSystemInfo {
    #[serde(rename = "bootID")]
    pub boot_id: String,
    #[serde(rename = "kubeletVersion")]
    pub kubelet_version: String,
}

/// What pods need to know of their node. Until the Node has been read, the values come from the configuration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub name: String,
    /// This is `None` while there is no Node object.
    pub uid: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Holds at most one address of each family, with the primary address first.
    pub ips: Vec<IpAddr>,
    pub allocatable: ResourceAmounts,
    /// Lists the pressure conditions that are true, such as `DiskPressure`.
    pub pressures: Vec<&'static str>,
    pub is_shutting_down: bool,
}

/// Whether this is a resource such as `example.com/gpu`, which a device plugin or an operator adds to the Node.
pub fn is_extended_resource(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

/// Returns the first address of each family, beginning with the family of `primary`, or else with IPv4.
pub fn one_of_each_family(ips: &[IpAddr], primary: Option<&IpAddr>) -> Vec<IpAddr> {
    let ipv6_first = primary.is_some_and(IpAddr::is_ipv6);
    [ipv6_first, !ipv6_first].iter().filter_map(|ipv6| ips.iter().find(|ip| ip.is_ipv6() == *ipv6).copied()).collect()
}

/// Picks the addresses for a pod's `status.hostIPs`. Internal addresses are preferred to external ones.
pub fn host_ips_of(addresses: &[NodeAddress]) -> Vec<IpAddr> {
    let of_kind = |kind| addresses.iter().filter(move |entry| entry.r#type == kind);
    let all = of_kind("InternalIP").chain(of_kind("ExternalIP"));
    let ips: Vec<IpAddr> = all.filter_map(|entry| entry.address.parse().ok()).collect();
    one_of_each_family(&ips, ips.first())
}
