//! The chains and map elements that take one Service port's traffic to its endpoints.

use std::net::SocketAddr;

use keelet_host::netlink::nftables::Field::{Destination, Source};
use keelet_host::netlink::nftables::Statement::*;
use keelet_host::netlink::nftables::{Rule, SetKind, Statement, Verdict, set_key};

use super::desired_table::DesiredTable;
use super::names::*;
use crate::proxy::chain_hash::short_hash;
use crate::proxy::model::{Action, Client, Frontend, FrontendKind, LocalDetector, NodeFacts, PortPlan, TrafficPolicy};

/// Up to this many endpoints get one rule each instead of a map, because the kernel's time to add a map grows with the
/// number of maps.
const MAX_ENDPOINTS_WITHOUT_MAP: usize = 16;

pub fn jump(chain: &str) -> Statement {
    Immediate(Verdict::Jump(chain.into()))
}

/// Adds the chains and elements of one port to a table.
pub struct PortChains<'a> {
    table: &'a mut DesiredTable,
    port: &'a PortPlan,
    facts: &'a NodeFacts,
    path: String,
    base_name: String,
}

impl<'a> PortChains<'a> {
    pub fn new(table: &'a mut DesiredTable, port: &'a PortPlan, facts: &'a NodeFacts) -> Self {
        let path = format!("{}/{}/{}", port.service, port.protocol.lowercase(), port.name);
        Self { table, port, facts, base_name: base_name(&path), path }
    }

    fn policy_chain(&self, policy: TrafficPolicy) -> String {
        format!("{}-{}", if policy == TrafficPolicy::Local { "local" } else { "service" }, self.base_name)
    }

    /// The names of an endpoint's chain and of its affinity set, which holds its recent clients.
    fn endpoint_names(&self, address: SocketAddr) -> (String, String) {
        let base_name =
            base_name(&format!("{}__{}/{}", self.path, address.ip().to_string().replace(':', "."), address.port()));
        (format!("endpoint-{base_name}"), format!("affinity-{base_name}"))
    }

    pub fn add_frontend(&mut self, Frontend { address, kind }: Frontend) {
        let (served, unserved, ip) = match kind {
            FrontendKind::NodePort => (SERVICE_NODE_PORTS, NO_ENDPOINT_NODE_PORTS, None),
            _ => (SERVICE_IPS, NO_ENDPOINT_SERVICES, Some(address.ip())),
        };
        let action = self.port.action(kind);
        let external = format!("external-{}", self.base_name);
        let translation = match (kind, action) {
            (_, Action::Reject) | (FrontendKind::ClusterIp, Action::Drop) => None,
            (FrontendKind::ClusterIp, Action::Forward(policy)) => Some(self.policy_chain(policy)),
            _ => Some(external),
        };
        let refusal = match action {
            Action::Forward(_) => None,
            Action::Drop => Some(Verdict::Drop),
            Action::Reject => Some(Verdict::Goto(REJECT.into())),
        };
        let firewall = self.port.has_firewall(kind).then(|| Verdict::Goto(self.add_firewall()));
        for (map, verdict) in [(served, translation.map(Verdict::Goto)), (unserved, refusal), (FIREWALL_IPS, firewall)]
        {
            if verdict.is_some() {
                self.table.element(map, set_key(ip, Some((self.port.protocol.number(), address.port()))), verdict);
            }
        }
        if kind == FrontendKind::ClusterIp {
            self.table.element(CLUSTER_IPS, set_key(ip, None), None);
        }
    }

    fn add_firewall(&mut self) -> String {
        let name = format!("firewall-{}", self.base_name);
        let allowed =
            self.port.allowed_sources().iter().map(|range| vec![InCidr(Source, *range), Immediate(Verdict::Return)]);
        self.table.chain(&name, allowed.chain([vec![Immediate(Verdict::Drop)]]));
        name
    }

    pub fn add_external(&mut self) {
        let mut rules = Vec::new();
        for route in self.port.external_routes(self.facts) {
            let masquerade = route.masquerade.then(|| jump(MARK_FOR_MASQUERADE));
            let actions = masquerade.into_iter().chain([Immediate(Verdict::Goto(self.policy_chain(route.to)))]);
            rules.extend(actions.map(|action| self.match_client(route.client).into_iter().chain([action]).collect()));
        }
        if !rules.is_empty() {
            self.table.chain(&format!("external-{}", self.base_name), rules);
        }
    }

    pub fn add_policy_chain(&mut self, policy: TrafficPolicy) {
        let mut rules: Vec<Rule> = Vec::new();
        if let Some((client, to)) = self.port.cluster_ip_masquerade(policy, self.facts) {
            rules.push(
                [InCidr(Destination, to.ip().into())]
                    .into_iter()
                    .chain(self.match_client(client))
                    .chain([jump(MARK_FOR_MASQUERADE)])
                    .collect(),
            );
        }
        let endpoints = self.port.endpoints_in(policy);
        // The kernel validates every chain at every commit, so endpoints get their own only where they need one.
        if self.port.affinity_seconds.is_some() {
            let goto = |chain: &String| Immediate(Verdict::Goto(chain.clone()));
            let (targets, sets): (Vec<_>, Vec<_>) =
                endpoints.iter().map(|address| self.endpoint_names(*address)).unzip();
            rules.extend(sets.into_iter().zip(&targets).map(|(set, target)| vec![InSet(Source, set), goto(target)]));
            rules.extend(choose_at_random(&targets, goto, GotoRandom));
        } else {
            let choices = choose_at_random(endpoints, |address| Dnat(*address), DnatRandom);
            rules.extend(choices.into_iter().map(|choice| [vec![self.match_protocol()], choice].concat()));
        }
        self.table.chain(&self.policy_chain(policy), rules);
    }

    /// Adds the chain and the set of an endpoint whose clients stay with it for `seconds`.
    pub fn add_endpoint(&mut self, address: SocketAddr, seconds: u32) {
        let (name, set) = self.endpoint_names(address);
        self.table.sets.insert(set.clone(), SetKind::Recent(seconds));
        // The update is a rule of its own, because it fails when the set is full and would then skip the DNAT.
        let rules = [vec![UpdateSet(set, seconds)], vec![self.match_protocol(), Dnat(address)]];
        self.table.chain(&name, rules);
    }

    /// Without this match, `nft` cannot load again what it has listed.
    fn match_protocol(&self) -> Statement {
        IsProtocol(self.port.protocol.number())
    }

    /// The match for a class of clients, or `None` if the rule applies to all.
    fn match_client(&self, client: Client) -> Option<Statement> {
        let is_equal = client == Client::Pod;
        match (client, self.facts.local_detector.clone()) {
            (Client::Node, _) => Some(IsLocal(Source)),
            (Client::Any, _) | (_, None) => None,
            (_, Some(LocalDetector::Cidr(range))) => {
                Some(if is_equal { InCidr(Source, range) } else { NotInCidr(Source, range) })
            }
            (_, Some(LocalDetector::Interface { interface, is_prefix })) => {
                Some(InputInterface { name: interface, is_prefix, is_equal })
            }
        }
    }
}

/// The rules that take each of `targets` with the same chance: one for each with `to_one`, or one for all with `to_any`.
fn choose_at_random<T: Clone>(
    targets: &[T],
    to_one: impl Fn(&T) -> Statement,
    to_any: fn(Vec<T>) -> Statement,
) -> Vec<Rule> {
    if targets.len() > MAX_ENDPOINTS_WITHOUT_MAP {
        return vec![vec![to_any(targets.to_vec())]];
    }
    let chance = |remaining: u32| (remaining > 1).then_some(RandomOneIn(remaining));
    let with_remaining = targets.iter().zip((1..=targets.len() as u32).rev());
    with_remaining.map(|(target, remaining)| chance(remaining).into_iter().chain([to_one(target)]).collect()).collect()
}

/// The part that a port's or an endpoint's names share. Its hash keeps it unique when it has to be cut to the kernel's
/// limit.
fn base_name(path: &str) -> String {
    let name = format!("{}-{path}", short_hash(path, 8));
    if name.len() > 240 { format!("{name:.237}...") } else { name }
}
