//! Services and EndpointSlices, cut down to what routing needs. Whatever can reach a rule is checked here.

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

use super::site::limits;
use super::wire;

const DEFAULT_AFFINITY_SECONDS: u32 = 3 * 3600;
const MAX_AFFINITY_SECONDS: u32 = 24 * 3600;
const MAPPED_PREFIX_BITS: u8 = 96;

/// `namespace/name`
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// What an API object is read as.
pub trait Object: Sized + Send + 'static {
    const KIND: &str;

    /// `None` for one that is well-formed, but nothing to route.
    fn read(json: &str) -> (Name, Result<Option<Self>, String>);
}

/// Which endpoints a traffic policy allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Scope {
    #[default]
    #[serde(alias = "")]
    Cluster,
    Local,
}

#[derive(Debug, PartialEq)]
pub struct Service {
    pub created: i64,
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    pub balancer_ips: Box<[IpAddr]>,
    pub source_ranges: Box<[IpNet]>,
    pub ports: Box<[ServicePort]>,
    pub internal: Scope,
    pub external: Scope,
    pub affinity_seconds: Option<u32>,
    pub health_port: Option<u16>,
    pub publishes_unready: bool,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    /// 0 if there is none.
    pub node_port: u16,
}

#[derive(Debug, PartialEq)]
pub struct Slice {
    pub service: Name,
    pub family: IpFamily,
    /// When the change happened that this version tells of.
    pub triggered: Option<Timestamp>,
    pub ports: Box<[ServicePort]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<Box<str>>,
    /// The UID of the pod whose readiness the conditions repeat.
    pub pod: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    pub for_nodes: Box<[Hint]>,
    pub for_zones: Box<[Hint]>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Hint {
    pub name: Box<str>,
}

impl Object for Service {
    const KIND: &str = "Service";

    fn read(json: &str) -> (Name, Result<Option<Self>, String>) {
        read_with(json, |one: &wire::Service| one.metadata.name(), Self::from_wire)
    }
}

impl Object for Slice {
    const KIND: &str = "EndpointSlice";

    fn read(json: &str) -> (Name, Result<Option<Self>, String>) {
        read_with(json, |one: &wire::Slice| one.metadata.name(), Self::from_wire)
    }
}

fn read_with<'a, W: Deserialize<'a>, T>(
    json: &'a str,
    name: fn(&W) -> Name,
    convert: fn(W) -> Result<T, String>,
) -> (Name, Result<T, String>) {
    match serde_json::from_str(json) {
        Ok(wire) => (name(&wire), convert(wire)),
        Err(error) => {
            let object: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
            let part = |key| object["metadata"][key].as_str().unwrap_or_default();
            (Name::new(part("namespace"), part("name")), Err(error.to_string()))
        }
    }
}

impl Service {
    /// What `loadBalancerSourceRanges` admits in one family, or `None` for all. A list that limits the other family
    /// and does not mention this one admits nobody here.
    pub fn allowed_sources(&self, family: IpFamily) -> Option<Vec<IpNet>> {
        let (own, other): (Vec<_>, Vec<_>) = self.source_ranges.iter().partition(|range| family.has(range.addr()));
        limits(if own.is_empty() { &other } else { &own }).then_some(own)
    }

    fn from_wire(wire::Service { metadata, spec, status }: wire::Service) -> Result<Option<Self>, String> {
        if spec.r#type == "ExternalName" || ["", "None"].contains(&spec.cluster_ip.as_str()) {
            return Ok(None);
        }
        check_names_and_ports(&metadata, &spec.ports)?;

        let ingress = status.load_balancer.ingress.into_iter();
        let balanced = ingress.filter(|entry| !entry.ip.is_empty() && entry.ip_mode != "Proxy").map(|entry| entry.ip);
        let cluster_ips = if spec.cluster_ips.is_empty() { vec![spec.cluster_ip] } else { spec.cluster_ips };
        let seconds = spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let has_health_port = spec.external_traffic_policy == Scope::Local && spec.health_check_node_port > 0;
        Ok(Some(Self {
            created: metadata.creation_timestamp.map_or(0, Timestamp::as_second),
            cluster_ips: unicast_ips(cluster_ips)?,
            external_ips: unicast_ips(spec.external_ips)?,
            balancer_ips: unicast_ips(balanced)?,
            source_ranges: spec.load_balancer_source_ranges.iter().map(|text| range(text)).collect::<Result<_, _>>()?,
            ports: spec.ports,
            internal: spec.internal_traffic_policy,
            external: spec.external_traffic_policy,
            affinity_seconds: (spec.session_affinity == "ClientIP").then(|| seconds.clamp(1, MAX_AFFINITY_SECONDS)),
            health_port: has_health_port.then_some(spec.health_check_node_port),
            publishes_unready: spec.publish_not_ready_addresses,
        }))
    }
}

impl Slice {
    fn from_wire(slice: wire::Slice) -> Result<Option<Self>, String> {
        let wire::Metadata { namespace, labels, annotations, .. } = slice.metadata;
        let family = IpFamily::BOTH.into_iter().find(|family| family.name() == slice.address_type);
        let (Some(family), Some(service)) = (family, labels.service) else { return Ok(None) };
        // In a slice from anyone else, the conditions are that author's decision.
        let follows_pods = labels.manager == "endpointslice-controller.k8s.io";

        let mut endpoints = Vec::new();
        for one in slice.endpoints.into_iter().flatten() {
            let Some(address) = one.addresses.first() else { continue };
            let ip = Some(ip(address)?).filter(|ip| family.has(*ip) && is_unicast(*ip));
            endpoints.push(Endpoint {
                ip: ip.ok_or_else(|| format!("{address:?} is not a unicast {} address", family.name()))?,
                ready: one.conditions.ready.unwrap_or(true),
                serving: one.conditions.serving.unwrap_or(true),
                terminating: one.conditions.terminating.unwrap_or(false),
                node: one.node_name,
                pod: one.target_ref.uid.filter(|_| follows_pods),
                hints: one.hints,
            });
        }
        Ok(Some(Self {
            service: Name::new(&namespace, &service),
            family,
            triggered: annotations.triggered.parse().ok(),
            ports: slice.ports.into_iter().flatten().filter(|port| port.port > 0).collect(),
            endpoints: endpoints.into(),
        }))
    }
}

fn check_names_and_ports(metadata: &wire::Metadata, ports: &[ServicePort]) -> Result<(), String> {
    let port_names = ports.iter().map(|port| &*port.name).filter(|name| !name.is_empty());
    let mut names = [&*metadata.namespace, &*metadata.name].into_iter().chain(port_names);
    if let Some(name) = names.find(|name| !is_dns_label(name)) {
        return Err(format!("the name {name:?} is not a DNS label"));
    }
    let mut names = BTreeSet::new();
    let mut numbers = BTreeSet::new();
    let mut node_ports = BTreeSet::new();
    for ServicePort { name, protocol, port, node_port } in ports {
        let is_own = names.insert(name) && numbers.insert((protocol, port));
        if *port == 0 || !is_own || (*node_port > 0 && !node_ports.insert((protocol, node_port))) {
            return Err(format!("the port {name:?} has no number, or shares its name or number with another"));
        }
    }
    Ok(())
}

fn ip(text: &str) -> Result<IpAddr, String> {
    ip_address(text).ok_or_else(|| format!("{text:?} is not an IP address"))
}

fn is_unicast(ip: IpAddr) -> bool {
    !(ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST)
}

/// A load balancer may report a placeholder such as 0.0.0.0, which must not cost the Service its other addresses.
fn unicast_ips(texts: impl IntoIterator<Item = String>) -> Result<Box<[IpAddr]>, String> {
    texts
        .into_iter()
        .map(|text| ip(&text))
        .filter(|parsed| parsed.as_ref().map_or(true, |ip| is_unicast(*ip)))
        .collect()
}

/// The API server also admits an IPv4 range in its IPv4-mapped spelling, as `::ffff:10.0.0.0/104`.
fn range(text: &str) -> Result<IpNet, String> {
    let parsed = text.trim().split_once('/').and_then(|(base, bits)| {
        let bits: u8 = bits.parse().ok()?;
        match ip(base).ok()? {
            IpAddr::V4(ip) if base.contains(':') => match bits.checked_sub(MAPPED_PREFIX_BITS) {
                Some(bits) => IpNet::new(ip.into(), bits).ok(),
                None => IpNet::new(ip.to_ipv6_mapped().into(), bits).ok(),
            },
            ip => IpNet::new(ip, bits).ok(),
        }
    });
    parsed.map(|range| range.trunc()).ok_or_else(|| format!("the source range {text:?} is not a CIDR"))
}
