//! The fixed rules and the matches that the iptables and IPVS modes share.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::chain_names::{FORWARD, MARK_MASQ, POSTROUTING, SERVICES};
use super::ruleset::Ruleset;
use super::table::Table;
use super::table::Table::{Filter, Nat};
use crate::proxy::model::{Client, LocalDetector, NodeFacts};

/// Adds a jump to `chain` from each built-in chain in `from`. kube-proxy recognises its jumps by their comments, so it
/// can take over only if `comment` is the one that it uses.
pub fn add_jumps(rules: &mut Ruleset, table: Table, from: &[&str], condition: &str, comment: &str, chain: &str) {
    for from in from {
        rules.jump(table, from, format!("{condition}-m comment --comment \"{comment}\" -j {chain}"));
    }
}

/// Adds the chains that both modes have. `before_masquerade` becomes the first rule of `KUBE-POSTROUTING`, and
/// `before_forwarding` that of `KUBE-FORWARD`.
pub fn add_masquerade_and_forwarding(
    rules: &mut Ruleset,
    facts: &NodeFacts,
    before_masquerade: Option<String>,
    before_forwarding: Option<String>,
) {
    let mark = format!("{:#x}", facts.masquerade_mark);
    add_jumps(rules, Nat, &["OUTPUT", "PREROUTING"], "", "kubernetes service portals", SERVICES);
    add_jumps(rules, Nat, &["POSTROUTING"], "", "kubernetes postrouting rules", POSTROUTING);
    add_jumps(rules, Filter, &["FORWARD"], "", "kubernetes forwarding rules", FORWARD);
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

/// The target that refuses a connection, as `iptables-save` prints it.
pub fn reject_target(facts: &NodeFacts) -> &'static str {
    facts.family.pick("REJECT --reject-with icmp-port-unreachable", "REJECT --reject-with icmp6-port-unreachable")
}

/// The matches for a class of clients and an optional destination. They are built together because `iptables-save`
/// prints a destination after a source, but before an interface.
pub fn match_client(client: Client, facts: &NodeFacts, to: Option<SocketAddr>) -> String {
    let to = to.map(|address| format!("-d {} ", IpNet::from(address.ip()))).unwrap_or_default();
    let not = if client == Client::NotPod { "! " } else { "" };
    match (client, &facts.local_detector) {
        (Client::Node, _) => format!("{to}-m addrtype --src-type LOCAL "),
        (Client::Any, _) | (_, None) => to,
        (_, Some(LocalDetector::Cidr(range))) => format!("{not}-s {range} {to}"),
        (_, Some(LocalDetector::Interface { interface, is_prefix })) => {
            format!("{to}{not}-i {interface}{} ", if *is_prefix { "+" } else { "" })
        }
    }
}
