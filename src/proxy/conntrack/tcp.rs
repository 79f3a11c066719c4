//! Deletes the conntrack entries of TCP handshakes that got no reply because they went to the wrong place.
//!
//! Such an entry keeps its translation for as long as the client retransmits from the same port. It may bypass a
//! Service that has been created since, or lead to an endpoint that has gone.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use keelet_host::netlink::conntrack;
use keelet_host::netlink::conntrack::{Flow, FlowKind};
use keelet_model::Protocol;
use tokio::time::Instant;
use tracing::warn;

use super::node_port_ips;
use crate::flow_control::TokenBucket;
use crate::proxy::metrics::METRICS;
use crate::proxy::model::{NodeFacts, PortPlan};

/// Handshakes that were in progress at a change get this long to finish.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// A dump walks the kernel's whole table, so a steady stream of changes gets one in each such period, after a burst.
const STEADY_DUMP_PERIOD: Duration = Duration::from_secs(10);
const DUMP_BURST: u32 = 3;

/// A frontend, and the address to which a flow to it is sent. The two are equal if the flow is not translated.
type Translation = (SocketAddr, SocketAddr);

/// The translations that have become wrong.
pub struct TcpCleaner {
    /// Each has the time from which its unreplied entries are deleted.
    stale: BTreeMap<Translation, Instant>,
    dumps: TokenBucket,
}

impl Default for TcpCleaner {
    fn default() -> Self {
        Self { stale: BTreeMap::new(), dumps: TokenBucket::new(STEADY_DUMP_PERIOD, DUMP_BURST, Instant::now()) }
    }
}

impl TcpCleaner {
    /// Queues the translations that these changes make wrong, and drops those that they make right again.
    pub fn record_changes(&mut self, old: &[&PortPlan], new: &[&PortPlan]) {
        let old = endpoints_by_frontend(old);
        let new = endpoints_by_frontend(new);
        let due = Instant::now() + GRACE_PERIOD;
        for (&frontend, endpoints) in &old {
            let gone =
                endpoints.iter().filter(|one| new.get(&frontend).is_none_or(|kept| kept.binary_search(one).is_err()));
            self.stale.extend(gone.map(|endpoint| ((frontend, *endpoint), due)));
        }
        self.stale.extend(new.keys().filter(|frontend| !old.contains_key(frontend)).map(|one| ((*one, *one), due)));
        self.stale.retain(|(frontend, to), _| new.get(frontend).is_none_or(|kept| kept.binary_search(to).is_err()));
    }

    /// When the next cleanup is due. It waits a second grace period, so that one dump serves many changes.
    pub fn due(&self) -> Option<Instant> {
        self.stale.values().min().map(|first| self.dumps.next_token(*first + GRACE_PERIOD))
    }

    pub fn delete_stale(&mut self, facts: &NodeFacts) {
        let now = Instant::now();
        if self.due().is_none_or(|due| due > now) {
            return;
        }
        self.dumps.try_take(now);
        let expired = Self { stale: self.stale.extract_if(.., |_, due| *due <= now).collect(), ..Self::default() };
        let delete_flows = |ips: Vec<IpAddr>| {
            conntrack::delete_flows(facts.family, FlowKind::UnrepliedTcp, None, |flow| {
                expired.is_stale(flow, facts, &ips)
            })
        };
        match node_port_ips(facts).and_then(delete_flows) {
            Ok(count) => METRICS.conntrack_deleted.with_label_values(&[facts.family.name()]).inc_by(count as u64),
            Err(error) => warn!(%error, "cannot clear stale TCP connection attempts"),
        }
    }

    fn is_stale(
        &self,
        Flow { original_destination, reply_source }: Flow,
        facts: &NodeFacts,
        node_port_ips: &[IpAddr],
    ) -> bool {
        let node_port = SocketAddr::new(facts.family.unspecified(), original_destination.port());
        let through_node_port =
            (node_port, if reply_source == original_destination { node_port } else { reply_source });
        self.stale.contains_key(&(original_destination, reply_source))
            || (node_port_ips.contains(&original_destination.ip()) && self.stale.contains_key(&through_node_port))
    }
}

/// The sorted endpoints of each TCP frontend. A frontend without endpoints is left out.
fn endpoints_by_frontend(ports: &[&PortPlan]) -> BTreeMap<SocketAddr, Vec<SocketAddr>> {
    let mut all = BTreeMap::new();
    for port in ports.iter().filter(|port| port.protocol == Protocol::Tcp && !port.endpoints.cluster.is_empty()) {
        let mut endpoints = [&*port.endpoints.cluster, &port.endpoints.local].concat();
        endpoints.sort();
        all.extend(port.frontends.iter().map(|frontend| (frontend.address, endpoints.clone())));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::model::samples;
    use crate::proxy::model::samples::plan;

    #[test]
    fn only_handshakes_that_bypass_a_new_frontend_or_go_to_a_former_endpoint_are_stale() {
        let with = |host| {
            plan(
                "spec: {ports: [{port: 80, nodePort: 30080}]}",
                &format!("endpoints: [{{addresses: [10.244.0.{host}]}}]"),
            )
        };
        let stale_translations = |cleaner: &TcpCleaner, frontend: &str| {
            [frontend, "10.244.0.1:8080", "10.244.0.2:8080"].map(|to| {
                let flow = Flow { original_destination: frontend.parse().unwrap(), reply_source: to.parse().unwrap() };
                cleaner.is_stale(flow, &samples::facts(), &[[10, 0, 0, 1].into()])
            })
        };
        let mut cleaner = TcpCleaner::default();
        cleaner.record_changes(&[], &[&with(1)]);
        cleaner.record_changes(&[&with(1)], &[&with(2)]);
        for frontend in ["10.96.0.5:80", "10.0.0.1:30080"] {
            assert_eq!(stale_translations(&cleaner, frontend), [true, true, false]);
        }
        assert_eq!(stale_translations(&cleaner, "192.0.2.1:30080"), [false; 3]);
        cleaner.record_changes(&[&with(2)], &[&with(1)]);
        assert_eq!(stale_translations(&cleaner, "10.96.0.5:80"), [true, false, true]);
    }
}
