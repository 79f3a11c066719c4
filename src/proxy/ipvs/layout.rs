//! The virtual services, addresses and set entries that ports need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use keelet_host::netlink::ipvs::{Scheduling, VirtualServer};
use keelet_model::Protocol;

use super::sets;
use super::sets::{Entry, Set};
use crate::proxy::model::{Fate, Frontend, Kind, Port, Scope, Site};

#[derive(Debug, Default)]
pub struct Needs<'a> {
    /// With the destinations that take new connections.
    pub services: BTreeMap<VirtualServer, (Scheduling, &'a [SocketAddr])>,
    /// Those that source ranges apply to.
    pub guarded: BTreeSet<VirtualServer>,
    /// These two have an item for each use, since Services can share one.
    pub addresses: Vec<IpAddr>,
    pub entries: Vec<Entry>,
}

impl<'a> Needs<'a> {
    pub fn of(site: &Site, scheduler: &str, ports: &[&'a Port]) -> Self {
        let mut all = Self::default();
        for port in ports {
            for frontend in &port.frontends {
                let key = VirtualServer { address: frontend.address, protocol: port.protocol.number() };
                let destinations = match port.fate(frontend.kind) {
                    Fate::Forward(scope) => port.endpoints_in(scope),
                    Fate::Drop | Fate::Reject => &[],
                };
                all.services.insert(key, (scheduling(scheduler, port), destinations));
                all.guarded.extend(port.has_firewall(frontend.kind).then_some(key));
                all.add_frontend(site, port, *frontend);
            }
            let hairpin = |one: &SocketAddr| (sets::HAIRPIN, format!("{},{}", member(*one, port.protocol), one.ip()));
            all.entries.extend(port.endpoints.nearby.iter().map(hairpin));
            all.entries.extend(port.health_port.map(|number| (sets::HEALTH_PORT, number.to_string())));
        }
        all
    }

    fn add_frontend(&mut self, site: &Site, port: &Port, Frontend { address, kind }: Frontend) {
        let ip = address.ip();
        let protocol = port.protocol;
        let is_local = port.external == Scope::Local;
        let (set, if_local) = match kind {
            Kind::ClusterIp => (sets::CLUSTER_IP, None),
            Kind::ExternalIp => (if is_local { sets::EXTERNAL_IP_LOCAL } else { sets::EXTERNAL_IP }, None),
            Kind::LoadBalancer => (sets::BALANCER, Some(sets::BALANCER_LOCAL)),
            Kind::NodePort => (node_port_sets(protocol).0, Some(node_port_sets(protocol).1)),
        };
        let firewall = port.has_firewall(kind).then_some(sets::BALANCER_FIREWALL);
        let all_sets = [Some(set), if_local.filter(|_| is_local), firewall].into_iter().flatten();
        self.entries.extend(all_sets.map(|set| entry(set, address, protocol)));
        for range in port.allowed_sources().iter().filter(|_| firewall.is_some()) {
            self.entries.push(match range.prefix_len() == range.max_prefix_len() {
                true => (sets::SOURCE_IP, format!("{},{}", member(address, protocol), range.addr())),
                false => (sets::SOURCE_RANGE, format!("{},{range}", member(address, protocol))),
            });
        }
        // IPVS sees only packets for local addresses.
        if !site.host_ips.contains(&ip) && !ip.is_loopback() {
            self.addresses.push(ip);
            self.entries.push((sets::BOUND, ip.to_string()));
        }
    }
}

/// The set of all node ports, and that of those with a Local policy.
pub fn node_port_sets(protocol: Protocol) -> (Set, Set) {
    match protocol {
        Protocol::Tcp => (sets::NODE_PORT_TCP, sets::NODE_PORT_LOCAL_TCP),
        Protocol::Udp => (sets::NODE_PORT_UDP, sets::NODE_PORT_LOCAL_UDP),
        Protocol::Sctp => (sets::NODE_PORT_SCTP, sets::NODE_PORT_LOCAL_SCTP),
    }
}

pub fn entry(set: Set, address: SocketAddr, protocol: Protocol) -> Entry {
    (set, if set.holds_only_ports() { address.port().to_string() } else { member(address, protocol) })
}

fn member(address: SocketAddr, protocol: Protocol) -> String {
    format!("{},{}:{}", address.ip(), protocol.lowercase(), address.port())
}

fn scheduling(scheduler: &str, port: &Port) -> Scheduling {
    // Without the fallback, a hashing scheduler would refuse the clients of a destination that is draining.
    let flags = match scheduler {
        "sh" => Scheduling::FALLBACK,
        "mh" => Scheduling::FALLBACK | Scheduling::HASH_PORT,
        _ => 0,
    };
    let persistence = port.affinity_seconds.map_or(0, |_| Scheduling::PERSISTENT);
    Scheduling { scheduler: scheduler.into(), flags: flags | persistence, timeout: port.affinity_seconds.unwrap_or(0) }
}
