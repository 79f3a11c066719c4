//! The chains that take one Service port's traffic to its endpoints.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::base_rules::match_client;
use super::chain_names::MARK_MASQ;
use super::ruleset::Ruleset;
use super::table::Table::{Filter, Nat};
use crate::proxy::chain_hash::short_hash;
use crate::proxy::model::{Client, NodeFacts, PortPlan, TrafficPolicy};

/// Names and builds the chains of one port.
pub struct PortChains<'a> {
    pub port: &'a PortPlan,
    facts: &'a NodeFacts,
    identity: String,
    hash: String,
}

impl<'a> PortChains<'a> {
    pub fn of(port: &'a PortPlan, facts: &'a NodeFacts) -> Self {
        let identity = format!("{}{}", port.label(), port.protocol.lowercase());
        Self { port, facts, hash: short_hash(&identity, 16), identity }
    }

    pub fn policy_chain(&self, policy: TrafficPolicy) -> String {
        format!("KUBE-{}-{}", if policy == TrafficPolicy::Local { "SVL" } else { "SVC" }, self.hash)
    }

    pub fn external(&self) -> String {
        format!("KUBE-EXT-{}", self.hash)
    }

    pub fn firewall(&self) -> String {
        format!("KUBE-FW-{}", self.hash)
    }

    /// The matches for one frontend of this port. The unspecified address matches any address.
    pub fn match_frontend(&self, address: SocketAddr) -> String {
        let protocol = self.port.protocol.lowercase();
        let label = self.port.label();
        let ip = match_client(Client::Any, self.facts, Some(address).filter(|address| !address.ip().is_unspecified()));
        format!("{ip}-p {protocol} -m comment --comment \"{label}\" -m {protocol} --dport {}", address.port())
    }

    /// Adds the chain of the external frontends, with rules only for the clients that `is_served` accepts.
    pub fn add_external(&self, rules: &mut Ruleset, is_served: fn(Client) -> bool) {
        let mut chain = Vec::new();
        for route in self.port.external_routes(self.facts).into_iter().filter(|route| is_served(route.client)) {
            let client = match_client(route.client, self.facts, None);
            chain.extend(route.masquerade.then(|| format!("{client}-j {MARK_MASQ}")));
            chain.push(format!("{client}-j {}", self.policy_chain(route.to)));
        }
        rules.chain(Nat, &self.external(), chain);
    }

    /// Adds a chain to the filter table that drops all but the allowed sources.
    pub fn add_source_filter(&self, rules: &mut Ruleset) {
        let allowed = self.port.allowed_sources().iter().map(|range| format!("-s {range} -j RETURN"));
        rules.chain(Filter, &self.firewall(), allowed.chain(["-j DROP".into()]));
    }

    /// Adds the chain that picks an endpoint under `policy`, and a chain for each such endpoint.
    pub fn add_policy_chain(&self, rules: &mut Ruleset, policy: TrafficPolicy) {
        let targets: Vec<_> = self.port.endpoints_in(policy).iter().map(|one| self.add_endpoint(rules, *one)).collect();
        let masqueraded = self.port.cluster_ip_masquerade(policy, self.facts);
        let mut chain = Vec::from_iter(
            masqueraded.map(|(client, to)| format!("{}-j {MARK_MASQ}", match_client(client, self.facts, Some(to)))),
        );
        if let Some(seconds) = self.port.affinity_seconds {
            let affinity_rule = |target| {
                format!("-m recent --rcheck --seconds {seconds} --reap {} -j {target}", self.recent_list(target))
            };
            chain.extend(targets.iter().map(|target| affinity_rule(target.as_str())));
        }
        chain.extend(targets.iter().zip((1..=targets.len()).rev()).map(|(target, remaining)| match remaining {
            1 => format!("-j {target}"),
            _ => format!("-m statistic --mode random --probability {:.11} -j {target}", one_in(remaining)),
        }));
        rules.chain(Nat, &self.policy_chain(policy), chain);
    }

    fn add_endpoint(&self, rules: &mut Ruleset, endpoint: SocketAddr) -> String {
        let name = format!("KUBE-SEP-{}", short_hash(&format!("{}{endpoint}", self.identity), 16));
        let record_client = self.port.affinity_seconds.map(|_| format!("-m recent --set {} ", self.recent_list(&name)));
        let hairpin = format!("-s {} -j {MARK_MASQ}", IpNet::from(endpoint.ip()));
        let protocol = self.port.protocol.lowercase();
        let record_client = record_client.unwrap_or_default();
        rules.chain(Nat, &name, [hairpin, format!("-p {protocol} {record_client}-j DNAT --to-destination {endpoint}")]);
        name
    }

    /// The options that name an endpoint's list of recent clients.
    fn recent_list(&self, endpoint_chain: &str) -> String {
        format!("--name {endpoint_chain} --mask {} --rsource", IpNet::from(self.facts.family.unspecified()).netmask())
    }
}

/// The probability 1/`count`, rounded as the kernel stores it, so that the rule reads back as it was written.
fn one_in(count: usize) -> f64 {
    let scale = f64::from(1u32 << 31);
    (scale / count as f64).round() / scale
}
