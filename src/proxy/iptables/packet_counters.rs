//! The two metrics that count packets. They tell an operator whether the node depends on what the nftables mode lacks.

use keelet_host::netlink::nfacct;
use prometheus::IntCounter;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;

pub struct PacketCounter {
    /// kube-proxy's name for it in the kernel, so that a count goes on after a takeover.
    name: &'static str,
    metric: &'static str,
    help: &'static str,
}

pub const INVALID_DROPPED: PacketCounter = PacketCounter {
    name: "ct_state_invalid_dropped_pkts",
    metric: "kubeproxy_iptables_ct_state_invalid_dropped_packets_total",
    help: "Packets that were dropped because conntrack found them invalid",
};
pub const LOCALHOST_NODE_PORTS: PacketCounter = PacketCounter {
    name: "localhost_nps_accepted_pkts",
    metric: "kubeproxy_iptables_localhost_nodeports_accepted_packets_total",
    help: "First packets of connections to node ports on localhost",
};
const ALL: [PacketCounter; 2] = [INVALID_DROPPED, LOCALHOST_NODE_PORTS];

impl PacketCounter {
    /// The match that counts the packets which reach it.
    pub fn as_match(&self) -> String {
        format!("-m nfacct --nfacct-name {}", self.name)
    }
}

/// Returns whether the kernel has the counters.
pub fn ensure_all() -> bool {
    ALL.iter().all(|counter| nfacct::ensure(counter.name).is_ok())
}

/// Leaves out the counters that the kernel does not have.
pub fn gather() -> Vec<MetricFamily> {
    let read = |counter: &PacketCounter| {
        let metric = IntCounter::new(counter.metric, counter.help).ok()?;
        metric.inc_by(nfacct::packets(counter.name).ok()?);
        Some(metric.collect())
    };
    ALL.iter().filter_map(read).flatten().collect()
}

/// Some versions of `iptables-save` print two spaces before a counter's name, and the rule would seem to have changed.
pub fn normalize(saved: &mut String) {
    const OPTION: &str = "--nfacct-name  ";
    while let Some(start) = saved.find(OPTION) {
        saved.remove(start + OPTION.len() - 1);
    }
}
