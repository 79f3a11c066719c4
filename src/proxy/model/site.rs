//! All that shapes the rules of one family, apart from Services: the configuration, the Node and the machine.

use std::net::IpAddr;

use ipnet::IpNet;
use keelet_config::proxy::{DetectLocalMode, Mode, NodePortAddress, ProxyConfig};
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Node;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    pub family: IpFamily,
    pub node_name: String,
    pub zone: Option<String>,
    pub node_ip: Option<IpAddr>,
    /// How a pod's packets are told from others, if they can be.
    pub pods: Option<PodTraffic>,
    /// `None` stands for every local address.
    pub node_port_ips: Option<Vec<IpAddr>>,
    pub localhost_node_ports: bool,
    /// IPVS has no wildcard, so each node port becomes a frontend on each address.
    pub spells_out_node_ports: bool,
    /// Addresses that need no binding, because an interface has them. Only IPVS asks.
    pub host_ips: Vec<IpAddr>,
    pub service_cidrs: Vec<IpNet>,
    pub masquerade_all: bool,
    pub masquerade_mark: u32,
    pub drops_invalid: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodTraffic {
    From(IpNet),
    Through { interface: String, is_prefix: bool },
}

/// What has been observed, of both families.
#[derive(Debug, Default)]
pub struct Surroundings {
    pub node_name: String,
    /// As it was last seen.
    pub node: Node,
    pub node_ips: Vec<IpAddr>,
    pub host_ips: Vec<IpAddr>,
    pub service_cidrs: Vec<IpNet>,
    pub conntrack_is_liberal: bool,
}

impl Site {
    pub fn new(family: IpFamily, config: &ProxyConfig, seen: &Surroundings) -> Self {
        let is_ipvs = config.mode == Mode::Ipvs;
        let bound = Some(config.bind_address).filter(|ip| !ip.is_unspecified());
        let node_ip = bound.iter().chain(&seen.node_ips).copied().find(|ip| family.has(*ip));
        let ranges = node_port_ranges(family, config, node_ip, seen.node_ips.is_empty());
        let is_listed =
            |ip: &IpAddr| ranges.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(ip)));
        let localhost_node_ports = (config.mode, family) == (Mode::Iptables, IpFamily::V4)
            && config.iptables.localhost_node_ports
            && is_listed(&[127, 0, 0, 1].into());

        let host_ips: Vec<IpAddr> = seen.host_ips.iter().copied().filter(|ip| family.has(*ip)).collect();
        let listed = host_ips.iter().copied().filter(|ip| is_listed(ip) && (localhost_node_ports || !ip.is_loopback()));
        let settings = config.of_mode();
        Self {
            family,
            node_name: seen.node_name.clone(),
            zone: seen.node.meta.labels.get("topology.kubernetes.io/zone").cloned(),
            node_ip,
            pods: pod_traffic(family, config, &seen.node),
            node_port_ips: (is_ipvs || ranges.is_some()).then(|| listed.collect()),
            localhost_node_ports,
            spells_out_node_ports: is_ipvs,
            host_ips: if is_ipvs { host_ips } else { Vec::new() },
            service_cidrs: of_family(family, seen.service_cidrs.iter().copied()),
            masquerade_all: settings.masquerade_all,
            masquerade_mark: 1 << settings.masquerade_bit,
            drops_invalid: !(config.conntrack.tcp_be_liberal || seen.conntrack_is_liberal),
        }
    }
}

fn of_family(family: IpFamily, ranges: impl Iterator<Item = IpNet>) -> Vec<IpNet> {
    ranges.filter(|range| family.has(range.addr())).collect()
}

/// `None` if there is no limit, which as upstream has it is also the case for a family that is not mentioned.
fn node_port_ranges(
    family: IpFamily,
    config: &ProxyConfig,
    node_ip: Option<IpAddr>,
    is_unknown: bool,
) -> Option<Vec<IpNet>> {
    let given = match &config.node_port_addresses[..] {
        [] if config.mode == Mode::Nftables => &[NodePortAddress::Primary],
        given => given,
    };
    if given == [NodePortAddress::Primary] && node_ip.is_none() && is_unknown {
        return Some(Vec::new());
    }
    let ranges = given.iter().filter_map(|entry| match entry {
        NodePortAddress::Primary => node_ip.map(IpNet::from),
        NodePortAddress::Within(range) => Some(*range),
    });
    Some(of_family(family, ranges)).filter(|ranges| limits(ranges))
}

/// Whether a list of ranges leaves any address out. An empty list stands for all.
pub fn limits(ranges: &[IpNet]) -> bool {
    !ranges.is_empty() && ranges.iter().all(|range| range.prefix_len() > 0)
}

fn pod_traffic(family: IpFamily, config: &ProxyConfig, node: &Node) -> Option<PodTraffic> {
    let through = |interface: &String, is_prefix| Some(PodTraffic::Through { interface: interface.clone(), is_prefix });
    let ranges = match config.detect_local_mode {
        DetectLocalMode::ClusterCidr => config.cluster_cidr.0.clone(),
        DetectLocalMode::NodeCidr => node.spec.pod_cidrs.iter().filter_map(|text| text.parse().ok()).collect(),
        DetectLocalMode::BridgeInterface => return through(&config.detect_local.bridge_interface, false),
        DetectLocalMode::InterfaceNamePrefix => return through(&config.detect_local.interface_name_prefix, true),
    };
    of_family(family, ranges.into_iter()).first().map(|range| PodTraffic::From(range.trunc()))
}
