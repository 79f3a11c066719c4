//! Builds the iptables rules of the IPVS mode. IPVS itself cannot masquerade, filter, or tell clients apart.

use keelet_model::Protocol;

use super::desired_state::node_port_sets;
use super::ipsets;
use super::ipsets::IpSet;
use crate::proxy::iptables::Table::{Filter, Nat};
use crate::proxy::iptables::base_rules::{add_jumps, add_masquerade_and_forwarding, match_client, reject_target};
use crate::proxy::iptables::chain_names::*;
use crate::proxy::iptables::{PortChains, Ruleset};
use crate::proxy::model::{Action, Client, Frontend, FrontendKind, NodeFacts, PortPlan, TrafficPolicy};

/// Lets pods and the node bypass a virtual server that has only the local endpoints.
const IN_CLUSTER_CLIENTS: &str = "KUBE-SVC-INSIDERS";
/// Drops the ICMP error that IPVS sends when it has no destination, which turns the rejection into a drop.
const SUPPRESS_REJECTION: &str = "KUBE-FW-SILENCE";
/// Applies source ranges to the node's own packets, which IPVS translates before any filter sees them.
const NODE_SOURCE_RANGES: &str = "KUBE-FW-OWN-TRAFFIC";

/// This matches more than [`IF_NEW`], because IPVS also forwards packets that conntrack does not track.
const UNLESS_ESTABLISHED: &str = "-m conntrack ! --ctstate RELATED,ESTABLISHED ";

/// All rules of the mode: the fixed ones, and those of `ports`.
pub fn complete(facts: &NodeFacts, ports: &[&PortPlan]) -> Ruleset {
    let mut rules = of_ports(facts, ports);
    let hairpin = format!("{} -j MASQUERADE", match_set(facts, ipsets::HAIRPIN, "dst,dst,src"));
    add_masquerade_and_forwarding(&mut rules, facts, Some(hairpin), None);
    add_marking(&mut rules, facts);
    add_filters(&mut rules, facts);
    rules
}

/// The rules that belong to `ports`. Only a Local policy and source ranges need any.
pub fn of_ports(facts: &NodeFacts, ports: &[&PortPlan]) -> Ruleset {
    let mut rules = Ruleset::default();
    for port in ports.iter().filter(|port| {
        [port.internal_policy, port.external_policy].contains(&TrafficPolicy::Local) || port.source_ranges.is_some()
    }) {
        let chains = PortChains::of(port, facts);
        let serves_in_cluster_clients = port.external_routes(facts).iter().any(|route| route.client != Client::Any);
        if serves_in_cluster_clients {
            chains.add_external(&mut rules, |client| client != Client::Any);
            chains.add_policy_chain(&mut rules, TrafficPolicy::Cluster);
        }
        for &Frontend { address, kind } in &port.frontends {
            let protocol = port.protocol.number();
            let ip = address.ip();
            let number = address.port();
            let original_destination =
                format!("-m conntrack --ctproto {protocol} --ctorigdst {ip} --ctorigdstport {number}");
            if serves_in_cluster_clients && kind != FrontendKind::ClusterIp {
                rules.add_service_rule(
                    Nat,
                    IN_CLUSTER_CLIENTS,
                    format!("{} -j {}", chains.match_frontend(address), chains.external()),
                );
            }
            if port.action(kind) == Action::Drop {
                rules.add_service_rule(Filter, SUPPRESS_REJECTION, format!("{original_destination} -j DROP"));
            }
            if port.has_firewall(kind) {
                chains.add_source_filter(&mut rules);
                rules.add_service_rule(
                    Filter,
                    NODE_SOURCE_RANGES,
                    format!("{original_destination} -j {}", chains.firewall()),
                );
            }
        }
    }
    rules
}

fn match_set(facts: &NodeFacts, set: IpSet, fields: &str) -> String {
    format!("-m set --match-set {} {fields}", set.name(facts.family))
}

fn add_marking(rules: &mut Ruleset, facts: &NodeFacts) {
    let to = |set, target: &str| format!("{} -j {target}", match_set(facts, set, "dst,dst"));
    let not_from = |set: IpSet| format!("-m set ! --match-set {} dst,dst,src", set.name(facts.family));
    let masquerade_cluster_ip = match facts.masqueraded_clients() {
        Some(client) => match_client(client, facts, None) + &to(ipsets::CLUSTER_IP, MARK_MASQ),
        // The node's own packets also have the cluster IP as their source, and no endpoint could reply to that.
        None => format!("{} -j {MARK_MASQ}", match_set(facts, ipsets::CLUSTER_IP, "src,dst")),
    };
    let is_denied = [
        match_set(facts, ipsets::LOAD_BALANCER_FIREWALL, "dst,dst"),
        not_from(ipsets::SOURCE_RANGE),
        not_from(ipsets::SOURCE_IP),
    ];
    let services = [
        format!("-s {} -j RETURN", facts.family.loopback()),
        masquerade_cluster_ip,
        to(ipsets::CLUSTER_IP, "ACCEPT"),
        // Packets from sources that are not allowed stay untranslated, so that the filter table drops them.
        format!("{} -j ACCEPT", is_denied.join(" ")),
        format!("-m addrtype --dst-type LOCAL -j {IN_CLUSTER_CLIENTS}"),
        to(ipsets::LOAD_BALANCER, IPVS_LOAD_BALANCER),
        to(ipsets::LOAD_BALANCER, "ACCEPT"),
        to(ipsets::EXTERNAL_IP, MARK_MASQ),
        to(ipsets::EXTERNAL_IP, "ACCEPT"),
        to(ipsets::EXTERNAL_IP_LOCAL, "ACCEPT"),
        format!("-m addrtype --dst-type LOCAL -j {IPVS_NODE_PORT}"),
    ];
    let node_ports = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter().flat_map(|protocol| {
        let (all, local) = node_port_sets(protocol);
        let fields = if all.holds_only_ports() { "dst" } else { "dst,dst" };
        let rule = |(set, target)| format!("-p {} {} -j {target}", protocol.lowercase(), match_set(facts, set, fields));
        [(local, "RETURN"), (all, MARK_MASQ)].map(rule)
    });
    rules.chain(Nat, SERVICES, services);
    rules.chain(Nat, IN_CLUSTER_CLIENTS, []);
    rules.chain(Nat, IPVS_LOAD_BALANCER, [to(ipsets::LOAD_BALANCER_LOCAL, "RETURN"), format!("-j {MARK_MASQ}")]);
    rules.chain(Nat, IPVS_NODE_PORT, node_ports);
}

fn add_filters(rules: &mut Ruleset, facts: &NodeFacts) {
    let rule = |set, fields, target: &str| format!("{} -j {target}", match_set(facts, set, fields));
    add_jumps(rules, Filter, &["INPUT"], "", "kubernetes health check rules", IPVS_NODE_PORT);
    add_jumps(rules, Filter, &["INPUT", "FORWARD"], "", "kube-proxy firewall rules", FIREWALL);
    add_jumps(rules, Filter, &["INPUT"], "", "kubernetes ipvs access filter", IPVS_FILTER);
    add_jumps(rules, Filter, &["OUTPUT"], "", "kubernetes ipvs access filter", IPVS_OUT_FILTER);

    rules.chain(Filter, IPVS_NODE_PORT, [format!("-p tcp {}", rule(ipsets::HEALTH_CHECK_NODE_PORT, "dst", "ACCEPT"))]);
    rules.chain(
        Filter,
        FIREWALL,
        [format!("{UNLESS_ESTABLISHED}{}", rule(ipsets::LOAD_BALANCER_FIREWALL, "dst,dst", IPVS_SOURCE_RANGES))],
    );
    let allowed = [ipsets::SOURCE_RANGE, ipsets::SOURCE_IP].map(|set| rule(set, "dst,dst,src", "RETURN"));
    rules.chain(Filter, IPVS_SOURCE_RANGES, allowed.into_iter().chain(["-j DROP".into()]));

    // Any other port of a bound address would reach the node's own daemons, so it is rejected.
    let served = [ipsets::LOAD_BALANCER, ipsets::CLUSTER_IP, ipsets::EXTERNAL_IP, ipsets::EXTERNAL_IP_LOCAL];
    let others = [
        rule(ipsets::HEALTH_CHECK_NODE_PORT, "dst", "RETURN"),
        format!("{IF_NEW}{}", rule(ipsets::IPVS_IPS, "dst", reject_target(facts))),
    ];
    rules.chain(Filter, IPVS_FILTER, served.map(|set| rule(set, "dst,dst", "RETURN")).into_iter().chain(others));

    let unreachable = facts.family.pick("-p icmp -m icmp --icmp-type 3/3", "-p ipv6-icmp -m icmp6 --icmpv6-type 1/4");
    let outgoing = [
        format!("{unreachable} -j {SUPPRESS_REJECTION}"),
        format!("{IF_NEW}-m addrtype --src-type LOCAL -j {NODE_SOURCE_RANGES}"),
    ];
    rules.chain(Filter, IPVS_OUT_FILTER, outgoing);
    rules.chain(Filter, SUPPRESS_REJECTION, []);
    rules.chain(Filter, NODE_SOURCE_RANGES, []);
}
