//! Computes the virtual servers, bound addresses and ipset entries that ports need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use keelet_host::netlink::ipvs::{Scheduling, VirtualServer};
use keelet_model::Protocol;

use super::ipsets;
use super::ipsets::{Entry, IpSet};
use crate::proxy::model::{Action, Frontend, FrontendKind, NodeFacts, PortPlan, TrafficPolicy};

/// The kernel state that some ports need, apart from iptables rules.
#[derive(Debug, Default)]
pub struct DesiredState<'a> {
    /// Each virtual server, with its scheduling and the destinations that take new connections.
    pub services: BTreeMap<VirtualServer, (Scheduling, &'a [SocketAddr])>,
    /// The virtual servers to which source ranges apply.
    pub firewalled: BTreeSet<VirtualServer>,
    /// The addresses to bind. Services can share one, so it appears once for each use.
    pub addresses: Vec<IpAddr>,
    /// The ipset entries, which also appear once for each use.
    pub entries: Vec<Entry>,
}

impl<'a> DesiredState<'a> {
    pub fn of(facts: &NodeFacts, scheduler: &str, ports: &[&'a PortPlan]) -> Self {
        let mut all = Self::default();
        for port in ports {
            for frontend in &port.frontends {
                let key = VirtualServer { address: frontend.address, protocol: port.protocol.number() };
                let destinations = match port.action(frontend.kind) {
                    Action::Forward(policy) => port.endpoints_in(policy),
                    Action::Drop | Action::Reject => &[],
                };
                all.services.insert(key, (scheduling(scheduler, port), destinations));
                all.firewalled.extend(port.has_firewall(frontend.kind).then_some(key));
                all.add_frontend(facts, port, *frontend);
            }
            let hairpin = |one: &SocketAddr| (ipsets::HAIRPIN, format!("{},{}", member(*one, port.protocol), one.ip()));
            all.entries.extend(port.endpoints.hairpin_candidates.iter().map(hairpin));
            all.entries
                .extend(port.health_check_node_port.map(|number| (ipsets::HEALTH_CHECK_NODE_PORT, number.to_string())));
        }
        all
    }

    fn add_frontend(&mut self, facts: &NodeFacts, port: &PortPlan, Frontend { address, kind }: Frontend) {
        let ip = address.ip();
        let protocol = port.protocol;
        let is_local = port.external_policy == TrafficPolicy::Local;
        let (set, if_local) = match kind {
            FrontendKind::ClusterIp => (ipsets::CLUSTER_IP, None),
            FrontendKind::ExternalIp => (if is_local { ipsets::EXTERNAL_IP_LOCAL } else { ipsets::EXTERNAL_IP }, None),
            FrontendKind::LoadBalancer => (ipsets::LOAD_BALANCER, Some(ipsets::LOAD_BALANCER_LOCAL)),
            FrontendKind::NodePort => (node_port_sets(protocol).0, Some(node_port_sets(protocol).1)),
        };
        let firewall = port.has_firewall(kind).then_some(ipsets::LOAD_BALANCER_FIREWALL);
        let all_sets = [Some(set), if_local.filter(|_| is_local), firewall].into_iter().flatten();
        self.entries.extend(all_sets.map(|set| entry(set, address, protocol)));
        for range in port.allowed_sources().iter().filter(|_| firewall.is_some()) {
            self.entries.push(match range.prefix_len() == range.max_prefix_len() {
                true => (ipsets::SOURCE_IP, format!("{},{}", member(address, protocol), range.addr())),
                false => (ipsets::SOURCE_RANGE, format!("{},{range}", member(address, protocol))),
            });
        }
        // IPVS sees only packets for local addresses.
        if !facts.host_ips.contains(&ip) && !ip.is_loopback() {
            self.addresses.push(ip);
            self.entries.push((ipsets::IPVS_IPS, ip.to_string()));
        }
    }
}

/// The set of all node ports of a protocol, and the set of those with a Local policy.
pub fn node_port_sets(protocol: Protocol) -> (IpSet, IpSet) {
    match protocol {
        Protocol::Tcp => (ipsets::NODE_PORT_TCP, ipsets::NODE_PORT_LOCAL_TCP),
        Protocol::Udp => (ipsets::NODE_PORT_UDP, ipsets::NODE_PORT_LOCAL_UDP),
        Protocol::Sctp => (ipsets::NODE_PORT_SCTP, ipsets::NODE_PORT_LOCAL_SCTP),
    }
}

pub fn entry(set: IpSet, address: SocketAddr, protocol: Protocol) -> Entry {
    (set, if set.holds_only_ports() { address.port().to_string() } else { member(address, protocol) })
}

fn member(address: SocketAddr, protocol: Protocol) -> String {
    format!("{},{}:{}", address.ip(), protocol.lowercase(), address.port())
}

fn scheduling(scheduler: &str, port: &PortPlan) -> Scheduling {
    // Without the fallback, a hashing scheduler would refuse the clients of a destination that is draining.
    let flags = match scheduler {
        "sh" => Scheduling::FALLBACK,
        "mh" => Scheduling::FALLBACK | Scheduling::HASH_PORT,
        _ => 0,
    };
    let persistence = port.affinity_seconds.map_or(0, |_| Scheduling::PERSISTENT);
    Scheduling { scheduler: scheduler.into(), flags: flags | persistence, timeout: port.affinity_seconds.unwrap_or(0) }
}
