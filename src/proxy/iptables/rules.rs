//! Builds the rules of the iptables mode.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use super::base_rules::{add_jumps, add_masquerade_and_forwarding, match_client, reject_target};
use super::chain_names::*;
use super::packet_counters::{INVALID_DROPPED, LOCALHOST_NODE_PORTS};
use super::port_chains::PortChains;
use super::ruleset::Ruleset;
use super::table::Table::{Filter, Nat};
use crate::proxy::model::{Action, Client, Frontend, FrontendKind, NodeFacts, PortPlan};

/// How frontends are spread over chains. A connection's first packet walks all of `KUBE-SERVICES`. So with many ports,
/// that chain only sends packets to shorter bucket chains, by the low bits of their destination.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Layout {
    has_buckets: bool,
}

const MAX_PORTS_WITHOUT_BUCKETS: usize = 500;
const BUCKETS: u8 = 64;

impl Layout {
    pub fn for_port_count(count: usize) -> Self {
        Self { has_buckets: count > MAX_PORTS_WITHOUT_BUCKETS }
    }

    /// All rules of the mode: the shared chains, the jumps to them, and the rules of `ports`.
    pub fn complete(self, facts: &NodeFacts, ports: &[&PortPlan], counts_packets: bool) -> Ruleset {
        let mut rules = self.of_ports(facts, ports);
        let external = "kubernetes externally-visible service portals";
        let services = "kubernetes service portals";
        add_jumps(&mut rules, Filter, &["INPUT", "FORWARD"], IF_NEW, external, EXTERNAL_SERVICES);
        add_jumps(&mut rules, Filter, &["INPUT"], "", "kubernetes health check service ports", NODE_PORTS);
        add_jumps(&mut rules, Filter, &["FORWARD", "OUTPUT"], IF_NEW, services, SERVICES);
        // An endpoint's reply that conntrack finds invalid would reach the client untranslated, and the client would
        // reset the connection. The drop is limited to pods' packets, because other traffic may be routed
        // asymmetrically.
        let count = if counts_packets { INVALID_DROPPED.as_match() + " " } else { String::new() };
        let invalid =
            format!("{}-m conntrack --ctstate INVALID {count}-j DROP", match_client(Client::Pod, facts, None));
        // Only a connection to a node port can come from loopback and be marked for masquerading.
        let mark = format!("{0:#x}/{0:#x}", facts.masquerade_mark);
        let from_localhost =
            format!("-s {} -m mark --mark {mark} {}", facts.family.loopback(), LOCALHOST_NODE_PORTS.as_match());
        let from_localhost = (counts_packets && facts.localhost_node_ports).then_some(from_localhost);
        add_masquerade_and_forwarding(&mut rules, facts, from_localhost, facts.drops_invalid.then_some(invalid));
        add_jumps(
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
                |bits: u8| facts.family.pick(format!("0.0.0.{bits}"), Ipv6Addr::from(u128::from(bits)).to_string());
            last.push(format!("-d {}/{} -j {}", low_bits(number), low_bits(BUCKETS - 1), bucket(number)));
            rules.chain(Nat, &bucket(number), []);
        }
        last.extend(node_addresses(facts).iter().map(|(ip, kind)| format!("{ip}{kind}-j {NODE_PORTS}")));
        rules.chain(Nat, SERVICES, last);
        rules.chain(Nat, NODE_PORTS, []);
        rules
    }

    /// Only the rules that belong to `ports`.
    pub fn of_ports(self, facts: &NodeFacts, ports: &[&PortPlan]) -> Ruleset {
        let mut rules = Ruleset::default();
        for port in ports {
            let chains = PortChains::of(port, facts);
            port.policies_in_use(facts).for_each(|policy| chains.add_policy_chain(&mut rules, policy));
            if !port.external_routes(facts).is_empty() {
                chains.add_external(&mut rules, |_| true);
            }
            for frontend in &port.frontends {
                self.add_translation(&mut rules, &chains, *frontend);
                add_refusal(&mut rules, &chains, *frontend, facts);
            }
            if let Some(number) = port.health_check_node_port {
                let comment = format!("-m comment --comment \"{} health check\"", port.service);
                rules.add_service_rule(
                    Filter,
                    NODE_PORTS,
                    format!("-p tcp {comment} -m tcp --dport {number} -j ACCEPT"),
                );
            }
        }
        rules
    }

    fn add_translation(self, rules: &mut Ruleset, chains: &PortChains, Frontend { address, kind }: Frontend) {
        let port = chains.port;
        let matches = chains.match_frontend(address);
        let target = match (kind, port.action(kind)) {
            (_, Action::Reject) | (FrontendKind::ClusterIp, Action::Drop) => return,
            (FrontendKind::ClusterIp, Action::Forward(policy)) => chains.policy_chain(policy),
            _ if port.has_firewall(kind) => {
                let allowed = port.allowed_sources().iter().map(|range| format!("-s {range} -j {}", chains.external()));
                rules.chain(Nat, &chains.firewall(), allowed);
                rules.add_service_rule(Filter, FIREWALL, format!("{matches} -j DROP"));
                chains.firewall()
            }
            _ => chains.external(),
        };
        let chain = match address.ip() {
            _ if kind == FrontendKind::NodePort => NODE_PORTS.into(),
            _ if !self.has_buckets => SERVICES.into(),
            IpAddr::V4(ip) => bucket(ip.octets()[3] % BUCKETS),
            IpAddr::V6(ip) => bucket(ip.octets()[15] % BUCKETS),
        };
        rules.add_service_rule(Nat, &chain, format!("{matches} -j {target}"));
    }
}

fn bucket(number: u8) -> String {
    format!("{BUCKET_PREFIX}{number}")
}

/// Drops or rejects a frontend that has no usable endpoint. Its packets are not translated, so they reach the filter
/// table with their destination unchanged.
fn add_refusal(rules: &mut Ruleset, chains: &PortChains, Frontend { address, kind }: Frontend, facts: &NodeFacts) {
    let action = chains.port.action(kind);
    let verdict = match action {
        Action::Forward(_) => return,
        Action::Drop => "DROP",
        Action::Reject => reject_target(facts),
    };
    let matches = chains.match_frontend(address);
    if kind == FrontendKind::NodePort {
        for (ip, address_type) in node_addresses(facts) {
            rules.add_service_rule(Filter, EXTERNAL_SERVICES, format!("{ip}{matches} {address_type}-j {verdict}"));
        }
        return;
    }
    // The node's own packets pass `KUBE-SERVICES` but not `KUBE-EXTERNAL-SERVICES`. An external IP may also belong to a
    // real host, which the node must still reach.
    let chain = if kind == FrontendKind::ClusterIp { SERVICES } else { EXTERNAL_SERVICES };
    rules.add_service_rule(Filter, chain, format!("{matches} -j {verdict}"));
    if chains.port.has_firewall(kind) && action == Action::Reject {
        chains.add_source_filter(rules);
        rules.add_service_rule(Filter, FIREWALL, format!("{matches} -j {}", chains.firewall()));
    }
}

/// The matches for the addresses on which node ports are served. Each has two parts, because `iptables-save` prints
/// other matches between them.
fn node_addresses(facts: &NodeFacts) -> Vec<(String, &'static str)> {
    let is_local = "-m addrtype --dst-type LOCAL ";
    match &facts.node_port_ips {
        Some(ips) => ips.iter().map(|ip| (format!("-d {} ", IpNet::from(*ip)), "")).collect(),
        None if facts.localhost_node_ports => vec![(String::new(), is_local)],
        None => vec![(format!("! -d {} ", facts.family.loopback()), is_local)],
    }
}
