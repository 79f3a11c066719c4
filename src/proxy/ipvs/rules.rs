//! The iptables rules around IPVS, which can itself neither masquerade, nor filter, nor tell clients apart.

use keelet_model::Protocol;

use super::layout::node_port_sets;
use super::sets;
use super::sets::Set;
use crate::proxy::iptables::Ruleset;
use crate::proxy::iptables::Table::{Filter, Nat};
use crate::proxy::iptables::common::*;
use crate::proxy::model::{Client, Fate, Frontend, Kind, Port, Scope, Site};

/// Takes pods and the node past a virtual service that has only the local endpoints.
const INSIDERS: &str = "KUBE-SVC-INSIDERS";
/// Holds back the refusal that IPVS sends when it has no destination, which makes it a drop.
const SILENCE: &str = "KUBE-FW-SILENCE";
/// Applies source ranges to the node itself, whose packets IPVS translates before any filter sees them.
const OWN_TRAFFIC: &str = "KUBE-FW-OWN-TRAFFIC";

/// Wider than [`IF_NEW`], because IPVS also forwards what conntrack does not follow.
const UNLESS_ADMITTED: &str = "-m conntrack ! --ctstate RELATED,ESTABLISHED ";

pub fn whole(site: &Site, ports: &[&Port]) -> Ruleset {
    let mut rules = of_ports(site, ports);
    let hairpin = format!("{} -j MASQUERADE", matching(site, sets::HAIRPIN, "dst,dst,src"));
    add_masquerade_and_forwarding(&mut rules, site, [Some(hairpin), None]);
    add_marking(&mut rules, site);
    add_filters(&mut rules, site);
    rules
}

/// Only a Local policy and source ranges need rules of their own.
pub fn of_ports(site: &Site, ports: &[&Port]) -> Ruleset {
    let mut rules = Ruleset::default();
    for port in
        ports.iter().filter(|port| [port.internal, port.external].contains(&Scope::Local) || port.sources.is_some())
    {
        let chains = Chains::of(port, site);
        let has_insiders = port.external_routes(site).iter().any(|route| route.client != Client::Any);
        if has_insiders {
            chains.add_external(&mut rules, |client| client != Client::Any);
            chains.add_scope(&mut rules, Scope::Cluster);
        }
        for &Frontend { address, kind } in &port.frontends {
            let protocol = port.protocol.number();
            let ip = address.ip();
            let number = address.port();
            let began_at = format!("-m conntrack --ctproto {protocol} --ctorigdst {ip} --ctorigdstport {number}");
            if has_insiders && kind != Kind::ClusterIp {
                rules.portal(Nat, INSIDERS, format!("{} -j {}", chains.aimed_at(address), chains.external()));
            }
            if port.fate(kind) == Fate::Drop {
                rules.portal(Filter, SILENCE, format!("{began_at} -j DROP"));
            }
            if port.has_firewall(kind) {
                chains.add_source_filter(&mut rules);
                rules.portal(Filter, OWN_TRAFFIC, format!("{began_at} -j {}", chains.firewall()));
            }
        }
    }
    rules
}

fn matching(site: &Site, set: Set, fields: &str) -> String {
    format!("-m set --match-set {} {fields}", set.name(site.family))
}

fn add_marking(rules: &mut Ruleset, site: &Site) {
    let to = |set, target: &str| format!("{} -j {target}", matching(site, set, "dst,dst"));
    let not_from = |set: Set| format!("-m set ! --match-set {} dst,dst,src", set.name(site.family));
    let masquerade_cluster_ip = match site.masqueraded_clients() {
        Some(client) => from(client, site, None) + &to(sets::CLUSTER_IP, MARK_MASQ),
        // The node's own packets have the cluster IP as their source too, to which no endpoint could reply.
        None => format!("{} -j {MARK_MASQ}", matching(site, sets::CLUSTER_IP, "src,dst")),
    };
    let is_barred =
        [matching(site, sets::BALANCER_FIREWALL, "dst,dst"), not_from(sets::SOURCE_RANGE), not_from(sets::SOURCE_IP)];
    let services = [
        format!("-s {} -j RETURN", site.family.loopback()),
        masquerade_cluster_ip,
        to(sets::CLUSTER_IP, "ACCEPT"),
        // Left untranslated, these run into the firewall.
        format!("{} -j ACCEPT", is_barred.join(" ")),
        format!("-m addrtype --dst-type LOCAL -j {INSIDERS}"),
        to(sets::BALANCER, IPVS_LOAD_BALANCER),
        to(sets::BALANCER, "ACCEPT"),
        to(sets::EXTERNAL_IP, MARK_MASQ),
        to(sets::EXTERNAL_IP, "ACCEPT"),
        to(sets::EXTERNAL_IP_LOCAL, "ACCEPT"),
        format!("-m addrtype --dst-type LOCAL -j {IPVS_NODE_PORT}"),
    ];
    let node_ports = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter().flat_map(|protocol| {
        let (all, local) = node_port_sets(protocol);
        let fields = if all.holds_only_ports() { "dst" } else { "dst,dst" };
        let rule = |(set, target)| format!("-p {} {} -j {target}", protocol.lowercase(), matching(site, set, fields));
        [(local, "RETURN"), (all, MARK_MASQ)].map(rule)
    });
    rules.chain(Nat, SERVICES, services);
    rules.chain(Nat, INSIDERS, []);
    rules.chain(Nat, IPVS_LOAD_BALANCER, [to(sets::BALANCER_LOCAL, "RETURN"), format!("-j {MARK_MASQ}")]);
    rules.chain(Nat, IPVS_NODE_PORT, node_ports);
}

fn add_filters(rules: &mut Ruleset, site: &Site) {
    let rule = |set, fields, target: &str| format!("{} -j {target}", matching(site, set, fields));
    enter(rules, Filter, &["INPUT"], "", "kubernetes health check rules", IPVS_NODE_PORT);
    enter(rules, Filter, &["INPUT", "FORWARD"], "", "kube-proxy firewall rules", FIREWALL);
    enter(rules, Filter, &["INPUT"], "", "kubernetes ipvs access filter", IPVS_FILTER);
    enter(rules, Filter, &["OUTPUT"], "", "kubernetes ipvs access filter", IPVS_OUT_FILTER);

    rules.chain(Filter, IPVS_NODE_PORT, [format!("-p tcp {}", rule(sets::HEALTH_PORT, "dst", "ACCEPT"))]);
    rules.chain(
        Filter,
        FIREWALL,
        [format!("{UNLESS_ADMITTED}{}", rule(sets::BALANCER_FIREWALL, "dst,dst", IPVS_SOURCE_RANGES))],
    );
    let allowed = [sets::SOURCE_RANGE, sets::SOURCE_IP].map(|set| rule(set, "dst,dst,src", "RETURN"));
    rules.chain(Filter, IPVS_SOURCE_RANGES, allowed.into_iter().chain(["-j DROP".into()]));

    // Any other port of a bound address would lead to the node's own daemons.
    let served = [sets::BALANCER, sets::CLUSTER_IP, sets::EXTERNAL_IP, sets::EXTERNAL_IP_LOCAL];
    let others =
        [rule(sets::HEALTH_PORT, "dst", "RETURN"), format!("{IF_NEW}{}", rule(sets::BOUND, "dst", reject(site)))];
    rules.chain(Filter, IPVS_FILTER, served.map(|set| rule(set, "dst,dst", "RETURN")).into_iter().chain(others));

    let unreachable = site.family.pick("-p icmp -m icmp --icmp-type 3/3", "-p ipv6-icmp -m icmp6 --icmpv6-type 1/4");
    let outgoing =
        [format!("{unreachable} -j {SILENCE}"), format!("{IF_NEW}-m addrtype --src-type LOCAL -j {OWN_TRAFFIC}")];
    rules.chain(Filter, IPVS_OUT_FILTER, outgoing);
    rules.chain(Filter, SILENCE, []);
    rules.chain(Filter, OWN_TRAFFIC, []);
}
