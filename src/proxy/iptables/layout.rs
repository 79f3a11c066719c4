//! The rules of the iptables mode.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use super::common::*;
use super::ruleset::Ruleset;
use super::ruleset::Table::{Filter, Nat};
use crate::proxy::model::{Client, Fate, Frontend, Kind, Port, Site};

/// A connection's first packet walks `KUBE-SERVICES`. With many ports, that chain only sorts packets by the low bits
/// of their address into short ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Layout {
    has_buckets: bool,
}

const PORTS_IN_ONE_CHAIN: usize = 500;
const BUCKETS: u8 = 64;

impl Layout {
    pub fn for_ports(count: usize) -> Self {
        Self { has_buckets: count > PORTS_IN_ONE_CHAIN }
    }

    pub fn whole(self, site: &Site, ports: &[&Port]) -> Ruleset {
        let mut rules = self.of_ports(site, ports);
        let external = "kubernetes externally-visible service portals";
        let services = "kubernetes service portals";
        enter(&mut rules, Filter, &["INPUT", "FORWARD"], IF_NEW, external, EXTERNAL_SERVICES);
        enter(&mut rules, Filter, &["INPUT"], "", "kubernetes health check service ports", NODE_PORTS);
        enter(&mut rules, Filter, &["FORWARD", "OUTPUT"], IF_NEW, services, SERVICES);
        // An endpoint's reply that conntrack cannot place would reach the client untranslated, and be reset.
        // Other traffic may well be routed asymmetrically, and is none of our business.
        let invalid = format!("{}-m conntrack --ctstate INVALID -j DROP", from(Client::Pod, site, None));
        add_masquerade_and_forwarding(&mut rules, site, [None, site.drops_invalid.then_some(invalid)]);
        enter(
            &mut rules,
            Filter,
            &["INPUT", "OUTPUT", "FORWARD"],
            IF_NEW,
            "kubernetes load balancer firewall",
            FIREWALL,
        );
        for name in [EXTERNAL_SERVICES, NODE_PORTS, SERVICES, FIREWALL] {
            rules.chain(Filter, name, []);
        }

        let mut last = Vec::new();
        for number in (0..BUCKETS).filter(|_| self.has_buckets) {
            let low_bits =
                |bits: u8| site.family.pick(format!("0.0.0.{bits}"), Ipv6Addr::from(u128::from(bits)).to_string());
            last.push(format!("-d {}/{} -j {}", low_bits(number), low_bits(BUCKETS - 1), bucket(number)));
            rules.chain(Nat, &bucket(number), []);
        }
        last.extend(node_addresses(site).iter().map(|(ip, kind)| format!("{ip}{kind}-j {NODE_PORTS}")));
        rules.chain(Nat, SERVICES, last);
        rules.chain(Nat, NODE_PORTS, []);
        rules
    }

    pub fn of_ports(self, site: &Site, ports: &[&Port]) -> Ruleset {
        let mut rules = Ruleset::default();
        for port in ports {
            let chains = Chains::of(port, site);
            port.scopes_in_use(site).for_each(|scope| chains.add_scope(&mut rules, scope));
            if !port.external_routes(site).is_empty() {
                chains.add_external(&mut rules, |_| true);
            }
            for frontend in &port.frontends {
                self.add_translation(&mut rules, &chains, *frontend);
                add_refusal(&mut rules, &chains, *frontend, site);
            }
            if let Some(number) = port.health_port {
                let comment = format!("-m comment --comment \"{} health check\"", port.service);
                rules.portal(Filter, NODE_PORTS, format!("-p tcp {comment} -m tcp --dport {number} -j ACCEPT"));
            }
        }
        rules
    }

    fn add_translation(self, rules: &mut Ruleset, chains: &Chains, Frontend { address, kind }: Frontend) {
        let port = chains.port;
        let aimed = chains.aimed_at(address);
        let target = match (kind, port.fate(kind)) {
            (_, Fate::Reject) | (Kind::ClusterIp, Fate::Drop) => return,
            (Kind::ClusterIp, Fate::Forward(scope)) => chains.scope(scope),
            _ if port.has_firewall(kind) => {
                let allowed = port.allowed_sources().iter().map(|range| format!("-s {range} -j {}", chains.external()));
                rules.chain(Nat, &chains.firewall(), allowed);
                rules.portal(Filter, FIREWALL, format!("{aimed} -j DROP"));
                chains.firewall()
            }
            _ => chains.external(),
        };
        let chain = match address.ip() {
            _ if kind == Kind::NodePort => NODE_PORTS.into(),
            _ if !self.has_buckets => SERVICES.into(),
            IpAddr::V4(ip) => bucket(ip.octets()[3] % BUCKETS),
            IpAddr::V6(ip) => bucket(ip.octets()[15] % BUCKETS),
        };
        rules.portal(Nat, &chain, format!("{aimed} -j {target}"));
    }
}

fn bucket(number: u8) -> String {
    format!("{BUCKET}{number}")
}

/// What has not been translated reaches the filter table with its address unchanged.
fn add_refusal(rules: &mut Ruleset, chains: &Chains, Frontend { address, kind }: Frontend, site: &Site) {
    let fate = chains.port.fate(kind);
    let verdict = match fate {
        Fate::Forward(_) => return,
        Fate::Drop => "DROP",
        Fate::Reject => reject(site),
    };
    let aimed = chains.aimed_at(address);
    if kind == Kind::NodePort {
        for (ip, address_type) in node_addresses(site) {
            rules.portal(Filter, EXTERNAL_SERVICES, format!("{ip}{aimed} {address_type}-j {verdict}"));
        }
        return;
    }
    // The node's own packets pass only the former. An external address may be a real host's, which it has to reach.
    let chain = if kind == Kind::ClusterIp { SERVICES } else { EXTERNAL_SERVICES };
    rules.portal(Filter, chain, format!("{aimed} -j {verdict}"));
    if chains.port.has_firewall(kind) && fate == Fate::Reject {
        chains.add_source_filter(rules);
        rules.portal(Filter, FIREWALL, format!("{aimed} -j {}", chains.firewall()));
    }
}

/// Matches for where node ports are served, each in two parts, since others may stand between them.
fn node_addresses(site: &Site) -> Vec<(String, &'static str)> {
    let is_local = "-m addrtype --dst-type LOCAL ";
    match &site.node_port_ips {
        Some(ips) => ips.iter().map(|ip| (format!("-d {} ", IpNet::from(*ip)), "")).collect(),
        None if site.localhost_node_ports => vec![(String::new(), is_local)],
        None => vec![(format!("! -d {} ", site.family.loopback()), is_local)],
    }
}
