//! The chains that the iptables and IPVS modes share, and what counts as ours. The names are upstream's.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::ruleset::Table::{Filter, Nat};
use super::ruleset::{Ruleset, Table};
use crate::proxy::model::{Client, PodTraffic, Port, Scope, Site, short_hash};

pub const SERVICES: &str = "KUBE-SERVICES";
pub const POSTROUTING: &str = "KUBE-POSTROUTING";
pub const MARK_MASQ: &str = "KUBE-MARK-MASQ";
pub const FORWARD: &str = "KUBE-FORWARD";
pub const FIREWALL: &str = "KUBE-PROXY-FIREWALL";
pub const EXTERNAL_SERVICES: &str = "KUBE-EXTERNAL-SERVICES";
pub const NODE_PORTS: &str = "KUBE-NODEPORTS";
pub const IPVS_NODE_PORT: &str = "KUBE-NODE-PORT";
pub const IPVS_LOAD_BALANCER: &str = "KUBE-LOAD-BALANCER";
pub const IPVS_SOURCE_RANGES: &str = "KUBE-SOURCE-RANGES-FIREWALL";
pub const IPVS_FILTER: &str = "KUBE-IPVS-FILTER";
pub const IPVS_OUT_FILTER: &str = "KUBE-IPVS-OUT-FILTER";

pub const IF_NEW: &str = "-m conntrack --ctstate NEW ";

/// With this prefix, kube-proxy removes such a chain when it takes over.
pub const BUCKET: &str = "KUBE-SVC-BUCKET-";

pub fn is_our_chain(name: &str) -> bool {
    let prefixes = ["KUBE-SVC-", "KUBE-SVL-", "KUBE-SEP-", "KUBE-EXT-", "KUBE-FW-"];
    prefixes.iter().any(|prefix| name.starts_with(prefix)) || is_shared_chain(name)
}

/// One with a fixed name, which others may know.
pub fn is_shared_chain(name: &str) -> bool {
    let common =
        [SERVICES, POSTROUTING, MARK_MASQ, FORWARD, FIREWALL, EXTERNAL_SERVICES, NODE_PORTS, "KUBE-PROXY-CANARY"];
    let of_ipvs = [IPVS_NODE_PORT, IPVS_LOAD_BALANCER, IPVS_SOURCE_RANGES, IPVS_FILTER, IPVS_OUT_FILTER];
    common.contains(&name) || of_ipvs.contains(&name)
}

/// One that sorts packets by their frontend.
pub fn is_portal_chain(name: &str) -> bool {
    [SERVICES, NODE_PORTS].contains(&name) || name.starts_with(BUCKET)
}

/// Others jump to our chains too, as the CNI's portmap may, but not with kube-proxy's comments.
pub fn is_our_jump(rule: &str) -> bool {
    let comment = rule.trim_start_matches(IF_NEW).strip_prefix("-m comment --comment \"");
    comment.and_then(|rest| rest.split_once("\" -j ")).is_some_and(|(comment, target)| {
        is_our_chain(target) && (comment.starts_with("kubernetes ") || comment.starts_with("kube-proxy "))
    })
}

/// kube-proxy knows its jumps by their comments, so it can take over only if ours are the same.
pub fn enter(rules: &mut Ruleset, table: Table, from: &[&str], test: &str, comment: &str, chain: &str) {
    for from in from {
        rules.jump(table, from, format!("{test}-m comment --comment \"{comment}\" -j {chain}"));
    }
}

/// `first` stands before the usual rules of `KUBE-POSTROUTING` and of `KUBE-FORWARD`.
pub fn add_masquerade_and_forwarding(rules: &mut Ruleset, site: &Site, first: [Option<String>; 2]) {
    let mark = format!("{:#x}", site.masquerade_mark);
    let [before_masquerade, before_forwarding] = first;
    enter(rules, Nat, &["OUTPUT", "PREROUTING"], "", "kubernetes service portals", SERVICES);
    enter(rules, Nat, &["POSTROUTING"], "", "kubernetes postrouting rules", POSTROUTING);
    enter(rules, Filter, &["FORWARD"], "", "kubernetes forwarding rules", FORWARD);
    rules.chain(Nat, MARK_MASQ, [format!("-j MARK --set-xmark {mark}/{mark}")]);
    let masquerade = [
        format!("-m mark ! --mark {mark}/{mark} -j RETURN"),
        // A tunnel's outer packet inherits the mark, and must not be masqueraded as well.
        format!("-j MARK --set-xmark {mark}/0x0"),
        "-j MASQUERADE --random-fully".into(),
    ];
    rules.chain(Nat, POSTROUTING, before_masquerade.into_iter().chain(masquerade));
    let forward = [
        format!("-m mark --mark {mark}/{mark} -j ACCEPT"),
        "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".into(),
    ];
    rules.chain(Filter, FORWARD, before_forwarding.into_iter().chain(forward));
}

pub fn reject(site: &Site) -> &'static str {
    site.family.pick("REJECT --reject-with icmp-port-unreachable", "REJECT --reject-with icmp6-port-unreachable")
}

/// Matches a client, and perhaps a destination, which `iptables-save` prints between a source and an interface.
pub fn from(client: Client, site: &Site, to: Option<SocketAddr>) -> String {
    let to = to.map(|address| format!("-d {} ", IpNet::from(address.ip()))).unwrap_or_default();
    let not = if client == Client::NotPod { "! " } else { "" };
    match (client, &site.pods) {
        (Client::Node, _) => format!("{to}-m addrtype --src-type LOCAL "),
        (Client::Any, _) | (_, None) => to,
        (_, Some(PodTraffic::From(range))) => format!("{not}-s {range} {to}"),
        (_, Some(PodTraffic::Through { interface, is_prefix })) => {
            format!("{to}{not}-i {interface}{} ", if *is_prefix { "+" } else { "" })
        }
    }
}

/// The chains of one port.
pub struct Chains<'a> {
    pub port: &'a Port,
    site: &'a Site,
    identity: String,
    hash: String,
}

impl<'a> Chains<'a> {
    pub fn of(port: &'a Port, site: &'a Site) -> Self {
        let identity = format!("{}{}", port.label(), port.protocol.lowercase());
        Self { port, site, hash: short_hash(&identity, 16), identity }
    }

    pub fn scope(&self, scope: Scope) -> String {
        format!("KUBE-{}-{}", if scope == Scope::Local { "SVL" } else { "SVC" }, self.hash)
    }

    pub fn external(&self) -> String {
        format!("KUBE-EXT-{}", self.hash)
    }

    pub fn firewall(&self) -> String {
        format!("KUBE-FW-{}", self.hash)
    }

    /// Matches an address and port of this Service. The unspecified address stands for any.
    pub fn aimed_at(&self, address: SocketAddr) -> String {
        let protocol = self.port.protocol.lowercase();
        let label = self.port.label();
        let ip = from(Client::Any, self.site, Some(address).filter(|address| !address.ip().is_unspecified()));
        format!("{ip}-p {protocol} -m comment --comment \"{label}\" -m {protocol} --dport {}", address.port())
    }

    /// Serves the external frontends, for the clients that `is_served` lets through.
    pub fn add_external(&self, rules: &mut Ruleset, is_served: fn(Client) -> bool) {
        let mut chain = Vec::new();
        for route in self.port.external_routes(self.site).into_iter().filter(|route| is_served(route.client)) {
            let client = from(route.client, self.site, None);
            chain.extend(route.masquerade.then(|| format!("{client}-j {MARK_MASQ}")));
            chain.push(format!("{client}-j {}", self.scope(route.to)));
        }
        rules.chain(Nat, &self.external(), chain);
    }

    /// A chain of the filter table that drops all but the allowed sources.
    pub fn add_source_filter(&self, rules: &mut Ruleset) {
        let allowed = self.port.allowed_sources().iter().map(|range| format!("-s {range} -j RETURN"));
        rules.chain(Filter, &self.firewall(), allowed.chain(["-j DROP".into()]));
    }

    /// The chain that picks an endpoint of `scope`, and one for each endpoint.
    pub fn add_scope(&self, rules: &mut Ruleset, scope: Scope) {
        let targets: Vec<_> = self.port.endpoints_in(scope).iter().map(|one| self.add_endpoint(rules, *one)).collect();
        let masqueraded = self.port.masqueraded_on_the_way_to(scope, self.site);
        let mut chain = Vec::from_iter(
            masqueraded.map(|(client, to)| format!("{}-j {MARK_MASQ}", from(client, self.site, Some(to)))),
        );
        if let Some(seconds) = self.port.affinity_seconds {
            let remembered =
                |target| format!("-m recent --rcheck --seconds {seconds} --reap {} -j {target}", self.list(target));
            chain.extend(targets.iter().map(|target| remembered(target.as_str())));
        }
        chain.extend(targets.iter().zip((1..=targets.len()).rev()).map(|(target, left)| match left {
            1 => format!("-j {target}"),
            _ => format!("-m statistic --mode random --probability {:.11} -j {target}", one_in(left)),
        }));
        rules.chain(Nat, &self.scope(scope), chain);
    }

    fn add_endpoint(&self, rules: &mut Ruleset, endpoint: SocketAddr) -> String {
        let name = format!("KUBE-SEP-{}", short_hash(&format!("{}{endpoint}", self.identity), 16));
        let remember = self.port.affinity_seconds.map(|_| format!("-m recent --set {} ", self.list(&name)));
        let hairpin = format!("-s {} -j {MARK_MASQ}", IpNet::from(endpoint.ip()));
        let protocol = self.port.protocol.lowercase();
        let remember = remember.unwrap_or_default();
        rules.chain(Nat, &name, [hairpin, format!("-p {protocol} {remember}-j DNAT --to-destination {endpoint}")]);
        name
    }

    /// Names the list of an endpoint's recent clients.
    fn list(&self, endpoint_chain: &str) -> String {
        format!("--name {endpoint_chain} --mask {} --rsource", IpNet::from(self.site.family.unspecified()).netmask())
    }
}

/// Rounded as the kernel holds it.
fn one_in(count: usize) -> f64 {
    let whole = f64::from(1u32 << 31);
    (whole / count as f64).round() / whole
}
