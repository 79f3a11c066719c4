//! The names of the proxier's chains, and how its chains and jumps are told from other programs'. The names are
//! kube-proxy's.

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

/// Matches only the first packet of a connection.
pub const IF_NEW: &str = "-m conntrack --ctstate NEW ";

/// The prefix of the chains that spread out a long `KUBE-SERVICES`. It starts with `KUBE-SVC-`, so that kube-proxy
/// removes these chains when it takes over.
pub const BUCKET_PREFIX: &str = "KUBE-SVC-BUCKET-";

/// Whether a proxier in the iptables or IPVS mode owns this chain.
pub fn is_our_chain(name: &str) -> bool {
    let prefixes = ["KUBE-SVC-", "KUBE-SVL-", "KUBE-SEP-", "KUBE-EXT-", "KUBE-FW-"];
    prefixes.iter().any(|prefix| name.starts_with(prefix)) || is_shared_chain(name)
}

/// Whether this is one of the proxier's chains with a fixed name, to which other programs may jump.
pub fn is_shared_chain(name: &str) -> bool {
    let common =
        [SERVICES, POSTROUTING, MARK_MASQ, FORWARD, FIREWALL, EXTERNAL_SERVICES, NODE_PORTS, "KUBE-PROXY-CANARY"];
    let of_ipvs = [IPVS_NODE_PORT, IPVS_LOAD_BALANCER, IPVS_SOURCE_RANGES, IPVS_FILTER, IPVS_OUT_FILTER];
    common.contains(&name) || of_ipvs.contains(&name)
}

/// Whether this chain sends packets to a Service's chains by their frontend.
pub fn is_dispatch_chain(name: &str) -> bool {
    [SERVICES, NODE_PORTS].contains(&name) || name.starts_with(BUCKET_PREFIX)
}

/// Whether a rule in a built-in chain is the proxier's. Others, such as the CNI's portmap plugin, jump to its chains
/// too, but not with kube-proxy's comments.
pub fn is_our_jump(rule: &str) -> bool {
    let comment = rule.trim_start_matches(IF_NEW).strip_prefix("-m comment --comment \"");
    comment.and_then(|rest| rest.split_once("\" -j ")).is_some_and(|(comment, target)| {
        is_our_chain(target) && (comment.starts_with("kubernetes ") || comment.starts_with("kube-proxy "))
    })
}
