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
use prost::Message;
use serde::de::DeserializeOwned;

use super::node_facts::is_restrictive;
use crate::client::protobuf::PartialObject;
use crate::client::service_objects as wire;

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
    #[error(transparent)]
    Protobuf(#[from] prost::DecodeError),
    #[error("{field} cannot be {value:?}")]
    InvalidValue { field: &'static str, value: String },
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

/// An object's name, which is known even if the object is malformed, and the object. That is `None` if it is
/// well-formed but has nothing to route.
pub type Read<T> = (NamespacedName, Result<Option<T>, MalformedObject>);

/// An object that is parsed and validated from what the API server sends.
pub trait ApiObject: Sized + Send + 'static {
    const KIND: &str;
    type Wire: Message + Default + DeserializeOwned;

    fn from_wire(wire: Self::Wire) -> Read<Self>;

    fn read(json: &str) -> Read<Self> {
        serde_json::from_str(json).map(Self::from_wire).unwrap_or_else(|error| {
            let object: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
            let part = |key| object["metadata"][key].as_str().unwrap_or_default();
            (NamespacedName::new(part("namespace"), part("name")), Err(error.into()))
        })
    }

    fn read_protobuf(bytes: &[u8]) -> Read<Self> {
        Self::Wire::decode(bytes).map(Self::from_wire).unwrap_or_else(|error| {
            let metadata = PartialObject::decode(bytes).unwrap_or_default().metadata;
            (NamespacedName::new(&metadata.namespace, &metadata.name), Err(error.into()))
        })
    }
}

/// A value of `internalTrafficPolicy` or `externalTrafficPolicy`, and the set of endpoints that it allows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TrafficPolicy {
    #[default]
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
    pub is_labelled_headless: bool,
}

/// A port of a Service or of an EndpointSlice.
#[derive(Debug, Default, PartialEq)]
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
#[derive(Debug, Default, PartialEq)]
pub struct Hints {
    pub for_nodes: Box<[Hint]>,
    pub for_zones: Box<[Hint]>,
}

/// The name of a node or of a zone.
#[derive(Debug, PartialEq)]
pub struct Hint {
    pub name: Box<str>,
}

impl ApiObject for Service {
    const KIND: &str = "Service";
    type Wire = wire::Service;

    fn from_wire(wire: wire::Service) -> Read<Self> {
        (NamespacedName::new(&wire.metadata.namespace, &wire.metadata.name), Self::validated(wire))
    }
}

impl ApiObject for EndpointSlice {
    const KIND: &str = "EndpointSlice";
    type Wire = wire::EndpointSlice;

    fn from_wire(wire: wire::EndpointSlice) -> Read<Self> {
        (NamespacedName::new(&wire.metadata.namespace, &wire.metadata.name), Self::validated(wire))
    }
}

impl Service {
    /// The ranges that `loadBalancerSourceRanges` admits in one family, or `None` if it admits all. A list that
    /// restricts the other family and has no range of this one admits nobody in this one.
    pub fn allowed_sources(&self, family: IpFamily) -> Option<Vec<IpNet>> {
        let (own, other): (Vec<_>, Vec<_>) = self.source_ranges.iter().partition(|range| family.has(range.addr()));
        is_restrictive(if own.is_empty() { &other } else { &own }).then_some(own)
    }

    fn validated(wire::Service { metadata, spec, status }: wire::Service) -> Result<Option<Self>, MalformedObject> {
        let is_for_another_proxier = metadata.labels.contains_key("service.kubernetes.io/service-proxy-name");
        if is_for_another_proxier || spec.r#type == "ExternalName" || ["", "None"].contains(&spec.cluster_ip.as_str()) {
            return Ok(None);
        }
        let ports = spec.ports.into_iter().map(parse_port).collect::<Result<Box<_>, _>>()?;
        check_names_and_ports(&metadata, &ports)?;
        let external_policy = parse_policy("externalTrafficPolicy", spec.external_traffic_policy)?;
        let health_check_node_port = port_number("healthCheckNodePort", spec.health_check_node_port)?;

        let ingress = status.load_balancer.ingress.into_iter();
        let ingress_ips =
            ingress.filter(|entry| !entry.ip.is_empty() && entry.ip_mode != "Proxy").map(|entry| entry.ip);
        let cluster_ips = if spec.cluster_ips.is_empty() { vec![spec.cluster_ip] } else { spec.cluster_ips };
        let seconds = spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let has_health_check = external_policy == TrafficPolicy::Local && health_check_node_port > 0;
        Ok(Some(Self {
            created: metadata.creation_timestamp.map_or(0, |time| time.seconds),
            cluster_ips: unicast_ips(cluster_ips)?,
            external_ips: unicast_ips(spec.external_ips)?,
            load_balancer_ips: unicast_ips(ingress_ips)?,
            source_ranges: spec
                .load_balancer_source_ranges
                .iter()
                .map(|text| parse_range(text))
                .collect::<Result<_, _>>()?,
            ports,
            internal_policy: parse_policy("internalTrafficPolicy", spec.internal_traffic_policy)?,
            external_policy,
            affinity_seconds: (spec.session_affinity == "ClientIP").then(|| seconds.clamp(1, MAX_AFFINITY_SECONDS)),
            health_check_node_port: has_health_check.then_some(health_check_node_port),
            publish_not_ready_addresses: spec.publish_not_ready_addresses,
            is_labelled_headless: metadata.labels.contains_key("service.kubernetes.io/headless"),
        }))
    }
}

impl EndpointSlice {
    fn validated(slice: wire::EndpointSlice) -> Result<Option<Self>, MalformedObject> {
        let wire::ObjectMeta { namespace, labels, annotations, .. } = slice.metadata;
        let family = IpFamily::BOTH.into_iter().find(|family| family.name() == slice.address_type);
        let Some(family) = family else { return Ok(None) };
        let Some(service) = labels.get("kubernetes.io/service-name") else { return Ok(None) };
        // In a slice that anyone else manages, the conditions are that manager's decision, and need not follow the pod.
        let manager = labels.get("endpointslice.kubernetes.io/managed-by");
        let follows_pods = manager.is_some_and(|manager| manager == "endpointslice-controller.k8s.io");
        let trigger_time = annotations.get("endpoints.kubernetes.io/last-change-trigger-time");
        let hints = |list: Vec<wire::Hint>| list.into_iter().map(|hint| Hint { name: hint.name.into() }).collect();

        let mut endpoints = Vec::new();
        for one in slice.endpoints {
            let Some(address) = one.addresses.first() else { continue };
            let ip = Some(parse_ip(address)?).filter(|ip| family.has(*ip) && is_unicast(*ip));
            endpoints.push(Endpoint {
                ip: ip.ok_or_else(|| MalformedObject::EndpointAddress { address: address.clone(), family })?,
                ready: one.conditions.ready.unwrap_or(true),
                serving: one.conditions.serving.unwrap_or(true),
                terminating: one.conditions.terminating.unwrap_or(false),
                node: one.node_name.map(Into::into),
                pod: Some(one.target_ref.uid).filter(|uid| follows_pods && !uid.is_empty()).map(Into::into),
                hints: one
                    .hints
                    .map(|all| Box::new(Hints { for_nodes: hints(all.for_nodes), for_zones: hints(all.for_zones) })),
            });
        }
        Ok(Some(Self {
            service: NamespacedName::new(&namespace, service),
            family,
            last_change_trigger_time: trigger_time.and_then(|text| str::from_utf8(text).ok()?.parse().ok()),
            ports: slice.ports.into_iter().filter(|port| port.port != 0).map(parse_port).collect::<Result<_, _>>()?,
            endpoints: endpoints.into(),
        }))
    }
}

fn parse_port(port: wire::Port) -> Result<ServicePort, MalformedObject> {
    Ok(ServicePort {
        protocol: port.protocol().ok_or(MalformedObject::InvalidValue { field: "protocol", value: port.protocol })?,
        port: port_number("port", port.port)?,
        node_port: port_number("nodePort", port.node_port)?,
        name: port.name.into(),
    })
}

fn port_number(field: &'static str, number: i32) -> Result<u16, MalformedObject> {
    number.try_into().map_err(|_| MalformedObject::InvalidValue { field, value: number.to_string() })
}

fn parse_policy(field: &'static str, value: String) -> Result<TrafficPolicy, MalformedObject> {
    match value.as_str() {
        "" | "Cluster" => Ok(TrafficPolicy::Cluster),
        "Local" => Ok(TrafficPolicy::Local),
        _ => Err(MalformedObject::InvalidValue { field, value }),
    }
}

fn check_names_and_ports(metadata: &wire::ObjectMeta, ports: &[ServicePort]) -> Result<(), MalformedObject> {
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
