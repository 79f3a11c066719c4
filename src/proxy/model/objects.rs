//! Services and EndpointSlices, reduced to what routing needs. Every value that can end up in a rule is validated here.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Protocol;
use keelet_model::names::{ip_address, is_dns_label};
use serde::Deserialize;

use super::node_facts::is_restrictive;
use super::wire;

const DEFAULT_AFFINITY_SECONDS: u32 = 3 * 3600;
const MAX_AFFINITY_SECONDS: u32 = 24 * 3600;
/// The length of `::ffff:0:0/96`, the prefix of IPv4-mapped addresses.
const MAPPED_PREFIX_BITS: u8 = 96;

/// Identifies an object as `namespace/name`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NamespacedName(Arc<str>);

impl NamespacedName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// The namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl fmt::Display for NamespacedName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// Why a Service or an EndpointSlice is skipped.
#[derive(Debug, thiserror::Error)]
pub enum MalformedObject {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("the name {0:?} is not a DNS label")]
    InvalidName(String),
    #[error("the port {0:?} has no number, or shares its name or number with another")]
    InvalidPort(Box<str>),
    #[error("{0:?} is not an IP address")]
    InvalidIp(String),
    #[error("{address:?} is not a unicast {} address", family.name())]
    EndpointAddress { address: String, family: IpFamily },
    #[error("the source range {0:?} is not a CIDR")]
    SourceRange(String),
}

/// An object that is parsed and validated from the API server's JSON.
pub trait ApiObject: Sized + Send + 'static {
    const KIND: &str;

    /// Returns the name even if the object is malformed. The object is `None` if it is well-formed but has nothing to
    /// route.
    fn read(json: &str) -> (NamespacedName, Result<Option<Self>, MalformedObject>);
}

/// A value of `internalTrafficPolicy` or `externalTrafficPolicy`, and the set of endpoints that it allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum TrafficPolicy {
    #[default]
    #[serde(alias = "")]
    Cluster,
    Local,
}

/// A Service that has a cluster IP.
#[derive(Debug, PartialEq)]
pub struct Service {
    /// The creation time in seconds since the epoch, by which the older Service wins a contested address.
    pub created: i64,
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    pub load_balancer_ips: Box<[IpAddr]>,
    pub source_ranges: Box<[IpNet]>,
    pub ports: Box<[ServicePort]>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// The timeout of `ClientIP` session affinity, if the Service has that.
    pub affinity_seconds: Option<u32>,
    pub health_check_node_port: Option<u16>,
    pub publish_not_ready_addresses: bool,
}

/// A port of a Service or of an EndpointSlice.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    /// Zero means that the port has no node port.
    pub node_port: u16,
}

/// An EndpointSlice of IP addresses that belongs to a Service.
#[derive(Debug, PartialEq)]
pub struct EndpointSlice {
    pub service: NamespacedName,
    pub family: IpFamily,
    /// When the pod or Service change happened that caused this version of the slice.
    pub last_change_trigger_time: Option<Timestamp>,
    pub ports: Box<[ServicePort]>,
    pub endpoints: Box<[Endpoint]>,
}

/// One endpoint of an EndpointSlice, by its first address.
#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<Box<str>>,
    /// The UID of the pod, if the conditions only mirror that pod's readiness.
    pub pod: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
}

/// The nodes and zones whose clients should prefer an endpoint.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    pub for_nodes: Box<[Hint]>,
    pub for_zones: Box<[Hint]>,
}

/// The name of a node or of a zone.
#[derive(Debug, PartialEq, Deserialize)]
pub struct Hint {
    pub name: Box<str>,
}

impl ApiObject for Service {
    const KIND: &str = "Service";

    fn read(json: &str) -> (NamespacedName, Result<Option<Self>, MalformedObject>) {
        read_with(json, |one: &wire::Service| one.metadata.name(), Self::from_wire)
    }
}

impl ApiObject for EndpointSlice {
    const KIND: &str = "EndpointSlice";

    fn read(json: &str) -> (NamespacedName, Result<Option<Self>, MalformedObject>) {
        read_with(json, |one: &wire::EndpointSlice| one.metadata.name(), Self::from_wire)
    }
}

fn read_with<'a, W: Deserialize<'a>, T>(
    json: &'a str,
    name: fn(&W) -> NamespacedName,
    convert: fn(W) -> Result<T, MalformedObject>,
) -> (NamespacedName, Result<T, MalformedObject>) {
    match serde_json::from_str(json) {
        Ok(wire) => (name(&wire), convert(wire)),
        Err(error) => {
            let object: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
            let part = |key| object["metadata"][key].as_str().unwrap_or_default();
            (NamespacedName::new(part("namespace"), part("name")), Err(error.into()))
        }
    }
}

impl Service {
    /// The ranges that `loadBalancerSourceRanges` admits in one family, or `None` if it admits all. A list that
    /// restricts the other family and has no range of this one admits nobody in this one.
    pub fn allowed_sources(&self, family: IpFamily) -> Option<Vec<IpNet>> {
        let (own, other): (Vec<_>, Vec<_>) = self.source_ranges.iter().partition(|range| family.has(range.addr()));
        is_restrictive(if own.is_empty() { &other } else { &own }).then_some(own)
    }

    fn from_wire(wire::Service { metadata, spec, status }: wire::Service) -> Result<Option<Self>, MalformedObject> {
        if spec.r#type == "ExternalName" || ["", "None"].contains(&spec.cluster_ip.as_str()) {
            return Ok(None);
        }
        check_names_and_ports(&metadata, &spec.ports)?;

        let ingress = status.load_balancer.ingress.into_iter();
        let ingress_ips =
            ingress.filter(|entry| !entry.ip.is_empty() && entry.ip_mode != "Proxy").map(|entry| entry.ip);
        let cluster_ips = if spec.cluster_ips.is_empty() { vec![spec.cluster_ip] } else { spec.cluster_ips };
        let seconds = spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let has_health_check = spec.external_traffic_policy == TrafficPolicy::Local && spec.health_check_node_port > 0;
        Ok(Some(Self {
            created: metadata.creation_timestamp.map_or(0, Timestamp::as_second),
            cluster_ips: unicast_ips(cluster_ips)?,
            external_ips: unicast_ips(spec.external_ips)?,
            load_balancer_ips: unicast_ips(ingress_ips)?,
            source_ranges: spec
                .load_balancer_source_ranges
                .iter()
                .map(|text| parse_range(text))
                .collect::<Result<_, _>>()?,
            ports: spec.ports,
            internal_policy: spec.internal_traffic_policy,
            external_policy: spec.external_traffic_policy,
            affinity_seconds: (spec.session_affinity == "ClientIP").then(|| seconds.clamp(1, MAX_AFFINITY_SECONDS)),
            health_check_node_port: has_health_check.then_some(spec.health_check_node_port),
            publish_not_ready_addresses: spec.publish_not_ready_addresses,
        }))
    }
}

impl EndpointSlice {
    fn from_wire(slice: wire::EndpointSlice) -> Result<Option<Self>, MalformedObject> {
        let wire::Metadata { namespace, labels, annotations, .. } = slice.metadata;
        let family = IpFamily::BOTH.into_iter().find(|family| family.name() == slice.address_type);
        let Some(family) = family else { return Ok(None) };
        let Some(service) = labels.service else { return Ok(None) };
        // In a slice that anyone else manages, the conditions are that manager's decision, and need not follow the pod.
        let follows_pods = labels.managed_by == "endpointslice-controller.k8s.io";

        let mut endpoints = Vec::new();
        for one in slice.endpoints.into_iter().flatten() {
            let Some(address) = one.addresses.first() else { continue };
            let ip = Some(parse_ip(address)?).filter(|ip| family.has(*ip) && is_unicast(*ip));
            endpoints.push(Endpoint {
                ip: ip.ok_or_else(|| MalformedObject::EndpointAddress { address: address.clone(), family })?,
                ready: one.conditions.ready.unwrap_or(true),
                serving: one.conditions.serving.unwrap_or(true),
                terminating: one.conditions.terminating.unwrap_or(false),
                node: one.node_name,
                pod: one.target_ref.uid.filter(|_| follows_pods),
                hints: one.hints,
            });
        }
        Ok(Some(Self {
            service: NamespacedName::new(&namespace, &service),
            family,
            last_change_trigger_time: annotations.last_change_trigger_time.parse().ok(),
            ports: slice.ports.into_iter().flatten().filter(|port| port.port > 0).collect(),
            endpoints: endpoints.into(),
        }))
    }
}

fn check_names_and_ports(metadata: &wire::Metadata, ports: &[ServicePort]) -> Result<(), MalformedObject> {
    let port_names = ports.iter().map(|port| &*port.name).filter(|name| !name.is_empty());
    let mut names = [&*metadata.namespace, &*metadata.name].into_iter().chain(port_names);
    if let Some(name) = names.find(|name| !is_dns_label(name)) {
        return Err(MalformedObject::InvalidName(name.into()));
    }
    let mut names = BTreeSet::new();
    let mut numbers = BTreeSet::new();
    let mut node_ports = BTreeSet::new();
    for ServicePort { name, protocol, port, node_port } in ports {
        let has_own_name = names.insert(name);
        let has_own_number = numbers.insert((protocol, port));
        let has_own_node_port = *node_port == 0 || node_ports.insert((protocol, node_port));
        if *port == 0 || !(has_own_name && has_own_number && has_own_node_port) {
            return Err(MalformedObject::InvalidPort(name.clone()));
        }
    }
    Ok(())
}

fn parse_ip(text: &str) -> Result<IpAddr, MalformedObject> {
    ip_address(text).ok_or_else(|| MalformedObject::InvalidIp(text.into()))
}

fn is_unicast(ip: IpAddr) -> bool {
    !(ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST)
}

/// Skips other addresses without an error. A load balancer may report a placeholder such as 0.0.0.0, which must not
/// cost the Service its other addresses.
fn unicast_ips(texts: impl IntoIterator<Item = String>) -> Result<Box<[IpAddr]>, MalformedObject> {
    texts
        .into_iter()
        .map(|text| parse_ip(&text))
        .filter(|parsed| parsed.as_ref().map_or(true, |ip| is_unicast(*ip)))
        .collect()
}

/// Parses a source range. The API server also admits an IPv4 range in its IPv4-mapped form, such as
/// `::ffff:10.0.0.0/104`.
fn parse_range(text: &str) -> Result<IpNet, MalformedObject> {
    let parsed = text.trim().split_once('/').and_then(|(base, bits)| {
        let bits: u8 = bits.parse().ok()?;
        match parse_ip(base).ok()? {
            IpAddr::V4(ip) if base.contains(':') => match bits.checked_sub(MAPPED_PREFIX_BITS) {
                Some(bits) => IpNet::new(ip.into(), bits).ok(),
                None => IpNet::new(ip.to_ipv6_mapped().into(), bits).ok(),
            },
            ip => IpNet::new(ip, bits).ok(),
        }
    });
    parsed.map(|range| range.trunc()).ok_or_else(|| MalformedObject::SourceRange(text.into()))
}
