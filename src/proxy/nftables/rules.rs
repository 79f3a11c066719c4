//! Builds the table of the nftables mode: its base chains and sets, and the rules of each port. The names are
//! kube-proxy's.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use keelet_host::netlink::nftables::Field::{Destination, DestinationPort, Protocol, Source};
use keelet_host::netlink::nftables::Statement::*;
use keelet_host::netlink::nftables::{Elements, Field, Hook, SetKind, Verdict, parse_service_key, set_key};
use keelet_host::network::ip_family::IpFamily;

use super::desired_table::DesiredTable;
use super::hairpin;
use super::names::*;
use super::port_chains::{PortChains, jump};
use crate::proxy::model::{NodeFacts, PortPlan};

const BY_ADDRESS: &[Field] = &[Destination, Protocol, DestinationPort];
const BY_PORT: &[Field] = &[Protocol, DestinationPort];
const SOURCE_AND_DESTINATION: &[Field] = &[Source, Destination];

impl DesiredTable {
    /// The whole table: the base chains and sets, and the rules of `ports`.
    pub fn complete(facts: &NodeFacts, ports: &[&PortPlan]) -> Self {
        let mut all = Self::of_ports(facts, ports);
        all.add_base_chains();
        all.add_sets(facts);
        hairpin::keys(ports).for_each(|key| all.element(HAIRPIN_CONNECTIONS, key, None));

        let node_port = |map| match facts.node_port_ips {
            Some(_) => vec![InSet(Destination, NODE_PORT_IPS.into()), VerdictMap(BY_PORT, map)],
            None => {
                vec![IsLocal(Destination), NotInCidr(Destination, facts.family.loopback()), VerdictMap(BY_PORT, map)]
            }
        };
        let unallocated =
            facts.service_cidrs.iter().map(|range| vec![InCidr(Destination, *range), Immediate(Verdict::Drop)]);
        let mark = facts.masquerade_mark;
        all.chain("services", [vec![VerdictMap(BY_ADDRESS, SERVICE_IPS)], node_port(SERVICE_NODE_PORTS)]);
        all.chain("firewall-check", [vec![VerdictMap(BY_ADDRESS, FIREWALL_IPS)]]);
        all.chain("service-endpoints-check", [vec![VerdictMap(BY_ADDRESS, NO_ENDPOINT_SERVICES)]]);
        all.chain("nodeport-endpoints-check", [node_port(NO_ENDPOINT_NODE_PORTS)]);
        all.chain(
            "cluster-ips-check",
            [vec![InSet(Destination, CLUSTER_IPS.into()), Reject]].into_iter().chain(unallocated),
        );
        all.chain(
            "masquerading",
            [
                vec![IsDnat, InConcatenatedSet(SOURCE_AND_DESTINATION, HAIRPIN_CONNECTIONS), SetMark(mark)],
                vec![LacksMark(mark), Immediate(Verdict::Return)],
                vec![ClearMark(mark), Masquerade],
            ],
        );
        all.chain(MARK_FOR_MASQUERADE, [vec![SetMark(mark)]]);
        all.chain(REJECT, [vec![Reject]]);
        all
    }

    /// Only the chains, sets and elements that belong to `ports`. Hairpin elements belong to no one port.
    pub fn of_ports(facts: &NodeFacts, ports: &[&PortPlan]) -> Self {
        let mut all = Self::default();
        for port in ports {
            let mut chains = PortChains::new(&mut all, port, facts);
            if let Some(seconds) = port.affinity_seconds {
                port.endpoints_in_use(facts).into_iter().for_each(|endpoint| chains.add_endpoint(endpoint, seconds));
            }
            port.policies_in_use(facts).for_each(|policy| chains.add_policy_chain(policy));
            chains.add_external();
            port.frontends.iter().for_each(|frontend| chains.add_frontend(*frontend));
        }
        all
    }

    fn add_base_chains(&mut self) {
        let destination_nat = -100;
        let source_nat = 100;
        let unserved = ["service-endpoints-check", "cluster-ips-check"];
        let chains: [(_, _, _, &[_]); 8] = [
            ("filter-prerouting-pre-dnat", Hook::PREROUTING, destination_nat - 10, &["firewall-check"]),
            ("filter-output-pre-dnat", Hook::OUTPUT, destination_nat - 10, &["firewall-check"]),
            ("filter-input", Hook::INPUT, 0, &["nodeport-endpoints-check", "service-endpoints-check"]),
            ("filter-forward", Hook::FORWARD, 0, &unserved),
            ("filter-output", Hook::OUTPUT, 0, &unserved),
            ("nat-prerouting", Hook::PREROUTING, destination_nat, &["services"]),
            ("nat-output", Hook::OUTPUT, destination_nat, &["services"]),
            ("nat-postrouting", Hook::POSTROUTING, source_nat, &["masquerading"]),
        ];
        for (name, number, priority, targets) in chains {
            let is_nat = name.starts_with("nat-");
            let rule = |target: &&str| (!is_nat).then_some(IsNewConnection).into_iter().chain([jump(target)]).collect();
            self.hooks.insert(name.into(), Hook { number, priority, is_nat });
            self.chain(name, targets.iter().map(rule));
        }
    }

    fn add_sets(&mut self, facts: &NodeFacts) {
        let by_address =
            [SERVICE_IPS, FIREWALL_IPS, NO_ENDPOINT_SERVICES].map(|name| (name, SetKind::Verdicts(BY_ADDRESS)));
        let by_port = [SERVICE_NODE_PORTS, NO_ENDPOINT_NODE_PORTS].map(|name| (name, SetKind::Verdicts(BY_PORT)));
        let plain = [CLUSTER_IPS, NODE_PORT_IPS].map(|name| (name, SetKind::Keys(&[Destination])));
        let hairpin = (HAIRPIN_CONNECTIONS, SetKind::Keys(SOURCE_AND_DESTINATION));
        for (name, kind) in by_address.into_iter().chain(by_port).chain(plain).chain([hairpin]) {
            self.sets.insert(name.into(), kind);
            self.elements.entry(name).or_default();
        }
        for ip in facts.node_port_ips.iter().flatten() {
            self.element(NODE_PORT_IPS, set_key(Some(*ip), None), None);
        }
    }
}

/// The frontends for which these maps translate UDP. A node port has the unspecified address.
pub fn udp_frontends(family: IpFamily, elements: &BTreeMap<&str, Elements>) -> Vec<SocketAddr> {
    let maps = [SERVICE_IPS, SERVICE_NODE_PORTS].into_iter().filter_map(|map| elements.get(map));
    let services = maps.flat_map(Elements::keys).filter_map(|key| parse_service_key(family, key));
    services
        .filter(|(protocol, _)| *protocol == keelet_model::Protocol::Udp.number())
        .map(|(_, address)| address)
        .collect()
}
