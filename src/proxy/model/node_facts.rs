//! What the rules of one IP family depend on besides Services: the configuration, the Node and the machine.

use std::net::IpAddr;

use ipnet::IpNet;
use keelet_config::proxy::{DetectLocalMode, Mode, NodePortAddress, ProxyConfig};
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Node;

/// The facts for one family. Any change of them leads to a full sync.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub family: IpFamily,
    pub node_name: String,
    pub zone: Option<String>,
    pub node_ip: Option<IpAddr>,
    /// How packets from pods are told apart from others, if the configuration gives a way.
    pub local_detector: Option<LocalDetector>,
    /// The addresses on which node ports are served. `None` means every local address.
    pub node_port_ips: Option<Vec<IpAddr>>,
    pub localhost_node_ports: bool,
    /// Whether each node port becomes one frontend for each address, because IPVS has no wildcard address.
    pub expands_node_ports: bool,
    /// The addresses that need no binding, because an interface has them. Empty except in the IPVS mode.
    pub host_ips: Vec<IpAddr>,
    pub service_cidrs: Vec<IpNet>,
    pub masquerade_all: bool,
    pub masquerade_mark: u32,
    /// Whether the iptables mode drops forwarded packets that conntrack finds invalid.
    pub drops_invalid: bool,
}

/// The match for packets from pods that `detectLocalMode` selects.
#[derive(Clone, Debug, PartialEq)]
pub enum LocalDetector {
    Cidr(IpNet),
    Interface { interface: String, is_prefix: bool },
}

/// What has been observed of the Node and the machine, in both families.
#[derive(Debug, Default)]
pub struct ObservedNode {
    pub node_name: String,
    /// The last version of the Node that was seen. It is kept if the Node is deleted.
    pub node: Node,
    pub node_ips: Vec<IpAddr>,
    pub host_ips: Vec<IpAddr>,
    pub service_cidrs: Vec<IpNet>,
    pub conntrack_is_liberal: bool,
}

impl NodeFacts {
    pub fn new(family: IpFamily, config: &ProxyConfig, observed: &ObservedNode) -> Self {
        let is_ipvs = config.mode == Mode::Ipvs;
        let bound = Some(config.bind_address).filter(|ip| !ip.is_unspecified());
        let node_ip = bound.iter().chain(&observed.node_ips).copied().find(|ip| family.has(*ip));
        let ranges = node_port_ranges(family, config, node_ip, observed.node_ips.is_empty());
        let is_listed =
            |ip: &IpAddr| ranges.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(ip)));
        let localhost_node_ports = (config.mode, family) == (Mode::Iptables, IpFamily::V4)
            && config.iptables.localhost_node_ports
            && is_listed(&[127, 0, 0, 1].into());

        let host_ips: Vec<IpAddr> = observed.host_ips.iter().copied().filter(|ip| family.has(*ip)).collect();
        let listed = host_ips.iter().copied().filter(|ip| is_listed(ip) && (localhost_node_ports || !ip.is_loopback()));
        let settings = config.mode_settings();
        Self {
            family,
            node_name: observed.node_name.clone(),
            zone: observed.node.meta.labels.get("topology.kubernetes.io/zone").cloned(),
            node_ip,
            local_detector: local_detector(family, config, &observed.node),
            node_port_ips: (is_ipvs || ranges.is_some()).then(|| listed.collect()),
            localhost_node_ports,
            expands_node_ports: is_ipvs,
            host_ips: if is_ipvs { host_ips } else { Vec::new() },
            service_cidrs: of_family(family, observed.service_cidrs.iter().copied()),
            masquerade_all: settings.masquerade_all,
            masquerade_mark: 1 << settings.masquerade_bit,
            drops_invalid: !(config.conntrack.tcp_be_liberal || observed.conntrack_is_liberal),
        }
    }
}

fn of_family(family: IpFamily, ranges: impl Iterator<Item = IpNet>) -> Vec<IpNet> {
    ranges.filter(|range| family.has(range.addr())).collect()
}

/// The ranges of `nodePortAddresses` in one family, or `None` if there is no limit. As in kube-proxy, a family that the
/// list does not mention has no limit.
fn node_port_ranges(
    family: IpFamily,
    config: &ProxyConfig,
    node_ip: Option<IpAddr>,
    node_ips_are_unknown: bool,
) -> Option<Vec<IpNet>> {
    let given = match &config.node_port_addresses[..] {
        [] if config.mode == Mode::Nftables => &[NodePortAddress::Primary],
        given => given,
    };
    if given == [NodePortAddress::Primary] && node_ip.is_none() && node_ips_are_unknown {
        return Some(Vec::new());
    }
    let ranges = given.iter().filter_map(|entry| match entry {
        NodePortAddress::Primary => node_ip.map(IpNet::from),
        NodePortAddress::Within(range) => Some(*range),
    });
    Some(of_family(family, ranges)).filter(|ranges| is_restrictive(ranges))
}

/// Whether a list of ranges excludes any address. An empty list admits all.
pub fn is_restrictive(ranges: &[IpNet]) -> bool {
    !ranges.is_empty() && ranges.iter().all(|range| range.prefix_len() > 0)
}

fn local_detector(family: IpFamily, config: &ProxyConfig, node: &Node) -> Option<LocalDetector> {
    let interface_match =
        |interface: &String, is_prefix| Some(LocalDetector::Interface { interface: interface.clone(), is_prefix });
    let ranges = match config.detect_local_mode {
        DetectLocalMode::ClusterCidr => config.cluster_cidr.0.clone(),
        DetectLocalMode::NodeCidr => node.spec.pod_cidrs.iter().filter_map(|text| text.parse().ok()).collect(),
        DetectLocalMode::BridgeInterface => return interface_match(&config.detect_local.bridge_interface, false),
        DetectLocalMode::InterfaceNamePrefix => {
            return interface_match(&config.detect_local.interface_name_prefix, true);
        }
    };
    of_family(family, ranges.into_iter()).first().map(|range| LocalDetector::Cidr(range.trunc()))
}
