//! What the table of the nftables mode holds. The names are upstream's.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use keelet_host::netlink::nftables::Field::{Destination, DestinationPort, Protocol, Source};
use keelet_host::netlink::nftables::Step::*;
use keelet_host::netlink::nftables::{Elements, Field, Hook, Rule, SetKind, Step, Verdict, key, service_in};
use keelet_host::network::ip_family::IpFamily;

use crate::proxy::model::{Client, Fate, Frontend, Kind, PodTraffic, Port, Scope, Site, short_hash};

const BY_ADDRESS: &[Field] = &[Destination, Protocol, DestinationPort];
const BY_PORT: &[Field] = &[Protocol, DestinationPort];

const SERVICE_IPS: &str = "service-ips";
const SERVICE_NODE_PORTS: &str = "service-nodeports";
const FIREWALL_IPS: &str = "firewall-ips";
const UNSERVED_IPS: &str = "no-endpoint-services";
const UNSERVED_NODE_PORTS: &str = "no-endpoint-nodeports";
const CLUSTER_IPS: &str = "cluster-ips";
const NODE_PORT_IPS: &str = "nodeport-ips";

const MARK: &str = "mark-for-masquerade";
const REJECT: &str = "reject-chain";

/// The kernel's time to add a map grows with the number of maps, so a few endpoints are simply tried in turn.
const ENDPOINTS_WITHOUT_A_MAP: usize = 16;

#[derive(Debug, Default)]
pub struct Contents {
    pub hooks: BTreeMap<String, Hook>,
    pub chains: BTreeMap<String, Vec<Rule>>,
    pub sets: BTreeMap<String, SetKind>,
    pub elements: BTreeMap<&'static str, Elements>,
}

impl Contents {
    pub fn whole(site: &Site, ports: &[&Port]) -> Self {
        let mut all = Self::of_ports(site, ports);
        all.add_base_chains();
        all.add_sets(site);

        let node_port = |map| match site.node_port_ips {
            Some(_) => vec![InSet(Destination, NODE_PORT_IPS.into()), Dispatch(BY_PORT, map)],
            None => vec![IsLocal(Destination), Outside(Destination, site.family.loopback()), Dispatch(BY_PORT, map)],
        };
        let unallocated = site.service_cidrs.iter().map(|range| vec![Within(Destination, *range), Then(Verdict::Drop)]);
        let mark = site.masquerade_mark;
        all.chain("services", [vec![Dispatch(BY_ADDRESS, SERVICE_IPS)], node_port(SERVICE_NODE_PORTS)]);
        all.chain("firewall-check", [vec![Dispatch(BY_ADDRESS, FIREWALL_IPS)]]);
        all.chain("service-endpoints-check", [vec![Dispatch(BY_ADDRESS, UNSERVED_IPS)]]);
        all.chain("nodeport-endpoints-check", [node_port(UNSERVED_NODE_PORTS)]);
        all.chain(
            "cluster-ips-check",
            [vec![InSet(Destination, CLUSTER_IPS.into()), Reject]].into_iter().chain(unallocated),
        );
        all.chain("masquerading", [vec![Unmarked(mark), Then(Verdict::Return)], vec![ClearMark(mark), Masquerade]]);
        all.chain(MARK, [vec![SetMark(mark)]]);
        all.chain(REJECT, [vec![Reject]]);
        all
    }

    pub fn of_ports(site: &Site, ports: &[&Port]) -> Self {
        let mut all = Self::default();
        for port in ports {
            let mut chains = Chains::new(&mut all, port, site);
            port.endpoints_in_use(site).into_iter().for_each(|endpoint| chains.add_endpoint(endpoint));
            port.scopes_in_use(site).for_each(|scope| chains.add_scope(scope));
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
            let rule = |target: &&str| (!is_nat).then_some(IsNew).into_iter().chain([jump(target)]).collect();
            self.hooks.insert(name.into(), Hook { number, priority, is_nat });
            self.chain(name, targets.iter().map(rule));
        }
    }

    fn add_sets(&mut self, site: &Site) {
        let by_address = [SERVICE_IPS, FIREWALL_IPS, UNSERVED_IPS].map(|name| (name, SetKind::Verdicts(BY_ADDRESS)));
        let by_port = [SERVICE_NODE_PORTS, UNSERVED_NODE_PORTS].map(|name| (name, SetKind::Verdicts(BY_PORT)));
        let plain = [CLUSTER_IPS, NODE_PORT_IPS].map(|name| (name, SetKind::Addresses));
        for (name, kind) in by_address.into_iter().chain(by_port).chain(plain) {
            self.sets.insert(name.into(), kind);
            self.elements.entry(name).or_default();
        }
        for ip in site.node_port_ips.iter().flatten() {
            self.element(NODE_PORT_IPS, key(Some(*ip), None), None);
        }
    }

    fn chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        self.chains.insert(name.into(), rules.into_iter().collect());
    }

    fn element(&mut self, set: &'static str, key: Vec<u8>, verdict: Option<Verdict>) {
        self.elements.entry(set).or_default().insert(key, verdict);
    }
}

/// The addresses that these maps translate UDP for. A node port has the unspecified one.
pub fn udp_frontends(family: IpFamily, elements: &BTreeMap<&str, Elements>) -> Vec<SocketAddr> {
    let maps = [SERVICE_IPS, SERVICE_NODE_PORTS].into_iter().filter_map(|map| elements.get(map));
    let services = maps.flat_map(Elements::keys).filter_map(|key| service_in(family, key));
    services
        .filter(|(protocol, _)| *protocol == keelet_model::Protocol::Udp.number())
        .map(|(_, address)| address)
        .collect()
}

fn jump(chain: &str) -> Step {
    Then(Verdict::Jump(chain.into()))
}

/// Adds what one port needs.
struct Chains<'a> {
    all: &'a mut Contents,
    port: &'a Port,
    site: &'a Site,
    path: String,
    stem: String,
}

impl<'a> Chains<'a> {
    fn new(all: &'a mut Contents, port: &'a Port, site: &'a Site) -> Self {
        let path = format!("{}/{}/{}", port.service, port.protocol.lowercase(), port.name);
        Self { all, port, site, stem: stem(&path), path }
    }

    fn scope(&self, scope: Scope) -> String {
        format!("{}-{}", if scope == Scope::Local { "local" } else { "service" }, self.stem)
    }

    /// The names of an endpoint's chain and of the set of its recent clients.
    fn endpoint(&self, address: SocketAddr) -> (String, String) {
        let stem = stem(&format!("{}__{}/{}", self.path, address.ip().to_string().replace(':', "."), address.port()));
        (format!("endpoint-{stem}"), format!("affinity-{stem}"))
    }

    fn add_frontend(&mut self, Frontend { address, kind }: Frontend) {
        let (served, unserved, ip) = match kind {
            Kind::NodePort => (SERVICE_NODE_PORTS, UNSERVED_NODE_PORTS, None),
            _ => (SERVICE_IPS, UNSERVED_IPS, Some(address.ip())),
        };
        let fate = self.port.fate(kind);
        let external = format!("external-{}", self.stem);
        let translation = match (kind, fate) {
            (_, Fate::Reject) | (Kind::ClusterIp, Fate::Drop) => None,
            (Kind::ClusterIp, Fate::Forward(scope)) => Some(self.scope(scope)),
            _ => Some(external),
        };
        let refusal = match fate {
            Fate::Forward(_) => None,
            Fate::Drop => Some(Verdict::Drop),
            Fate::Reject => Some(Verdict::Goto(REJECT.into())),
        };
        let firewall = self.port.has_firewall(kind).then(|| Verdict::Goto(self.add_firewall()));
        for (map, verdict) in [(served, translation.map(Verdict::Goto)), (unserved, refusal), (FIREWALL_IPS, firewall)]
        {
            if verdict.is_some() {
                self.all.element(map, key(ip, Some((self.port.protocol.number(), address.port()))), verdict);
            }
        }
        if kind == Kind::ClusterIp {
            self.all.element(CLUSTER_IPS, key(ip, None), None);
        }
    }

    fn add_firewall(&mut self) -> String {
        let name = format!("firewall-{}", self.stem);
        let allowed =
            self.port.allowed_sources().iter().map(|range| vec![Within(Source, *range), Then(Verdict::Return)]);
        self.all.chain(&name, allowed.chain([vec![Then(Verdict::Drop)]]));
        name
    }

    fn add_external(&mut self) {
        let mut rules = Vec::new();
        for route in self.port.external_routes(self.site) {
            let masquerade = route.masquerade.then(|| jump(MARK));
            let actions = masquerade.into_iter().chain([Then(Verdict::Goto(self.scope(route.to)))]);
            rules.extend(actions.map(|action| self.from(route.client).into_iter().chain([action]).collect()));
        }
        if !rules.is_empty() {
            self.all.chain(&format!("external-{}", self.stem), rules);
        }
    }

    fn add_scope(&mut self, scope: Scope) {
        let endpoints = self.port.endpoints_in(scope).iter().map(|address| self.endpoint(*address));
        let (targets, sets): (Vec<_>, Vec<_>) = endpoints.unzip();
        let goto = |chain: &String| Then(Verdict::Goto(chain.clone()));
        let mut rules: Vec<Rule> = Vec::new();
        if let Some((client, to)) = self.port.masqueraded_on_the_way_to(scope, self.site) {
            rules.push(
                [Within(Destination, to.ip().into())]
                    .into_iter()
                    .chain(self.from(client))
                    .chain([jump(MARK)])
                    .collect(),
            );
        }
        if self.port.affinity_seconds.is_some() {
            rules.extend(sets.into_iter().zip(&targets).map(|(set, target)| vec![InSet(Source, set), goto(target)]));
        }
        if targets.len() > ENDPOINTS_WITHOUT_A_MAP {
            rules.push(vec![GotoAnyOf(targets)]);
        } else {
            let chance = |left: u32| (left > 1).then_some(OneIn(left));
            let turns = targets.iter().zip((1..=targets.len() as u32).rev());
            rules.extend(turns.map(|(target, left)| chance(left).into_iter().chain([goto(target)]).collect()));
        }
        self.all.chain(&self.scope(scope), rules);
    }

    fn add_endpoint(&mut self, address: SocketAddr) {
        let (name, set) = self.endpoint(address);
        let mut rules = vec![vec![Within(Source, address.ip().into()), jump(MARK)]];
        if let Some(seconds) = self.port.affinity_seconds {
            self.all.sets.insert(set.clone(), SetKind::Recent(seconds));
            // A rule of its own, since it fails when the set is full.
            rules.push(vec![Remember(set, seconds)]);
        }
        rules.push(vec![Carries(self.port.protocol.number()), Dnat(address)]);
        self.all.chain(&name, rules);
    }

    fn from(&self, client: Client) -> Option<Step> {
        let holds = client == Client::Pod;
        match (client, self.site.pods.clone()) {
            (Client::Node, _) => Some(IsLocal(Source)),
            (Client::Any, _) | (_, None) => None,
            (_, Some(PodTraffic::From(range))) => {
                Some(if holds { Within(Source, range) } else { Outside(Source, range) })
            }
            (_, Some(PodTraffic::Through { interface, is_prefix })) => {
                Some(CameBy { name: interface, is_prefix, holds })
            }
        }
    }
}

/// A name that is unique even when it has to be cut to what the kernel allows.
fn stem(path: &str) -> String {
    let whole = format!("{}-{path}", short_hash(path, 8));
    if whole.len() > 240 { format!("{whole:.237}...") } else { whole }
}
