//! Deletes the conntrack entries of stale UDP flows.
//!
//! A UDP flow lasts for as long as its client sends. So it would stay with an endpoint that has gone, or stay
//! untranslated if it began before the Service had rules.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use keelet_host::netlink::conntrack;
use keelet_host::netlink::conntrack::{Flow, FlowKind};
use keelet_model::Protocol;
use tracing::warn;

use super::node_port_ips;
use crate::proxy::metrics::METRICS;
use crate::proxy::model::{NodeFacts, PortPlan};

/// The frontends whose flows have to be checked, each with its serving endpoints, or with `None` if the frontend is
/// gone.
#[derive(Default)]
pub struct UdpCleaner(BTreeMap<SocketAddr, Option<Box<[SocketAddr]>>>);

impl UdpCleaner {
    /// Queues the UDP frontends of changed ports for the next cleanup.
    pub fn record_changes(&mut self, old: &[&PortPlan], new: &[&PortPlan]) {
        for (ports, exists) in [(old, false), (new, true)] {
            for port in ports.iter().filter(|port| port.protocol == Protocol::Udp) {
                let serving = exists.then(|| port.endpoints.serving.clone());
                self.0.extend(port.frontends.iter().map(|frontend| (frontend.address, serving.clone())));
            }
        }
    }

    /// Queues frontends that the kernel had rules for as gone. A later [`Self::record_changes`] corrects that for those
    /// which still exist.
    pub fn record_former_frontends(&mut self, frontends: Vec<SocketAddr>) {
        self.0.extend(frontends.into_iter().map(|frontend| (frontend, None)));
    }

    /// Until the rules are written, a deleted flow may be translated by the old rules again. So the frontends stay
    /// queued until then.
    pub fn delete_stale(&mut self, facts: &NodeFacts, rules_are_written: bool) {
        if self.0.is_empty() {
            return;
        }
        let family = [facts.family.name()];
        let _timer = METRICS.conntrack_sync.with_label_values(&family).start_timer();
        match self.delete_flows(facts) {
            Ok(count) => {
                METRICS.conntrack_deleted.with_label_values(&family).inc_by(count as u64);
                if rules_are_written {
                    self.0.clear();
                }
            }
            Err(error) => warn!(%error, "cannot clear stale UDP flows"),
        }
    }

    fn delete_flows(&self, facts: &NodeFacts) -> io::Result<usize> {
        let node_port_ips = node_port_ips(facts)?;
        let ports: BTreeSet<u16> = self.0.keys().map(SocketAddr::port).collect();
        let only_port = ports.first().copied().filter(|_| ports.len() == 1);
        conntrack::delete_flows(facts.family, FlowKind::Udp, only_port, |flow| {
            self.is_stale(flow, facts, &node_port_ips)
        })
    }

    fn is_stale(
        &self,
        Flow { original_destination, reply_source }: Flow,
        facts: &NodeFacts,
        node_port_ips: &[IpAddr],
    ) -> bool {
        let node_port = SocketAddr::new(facts.family.unspecified(), original_destination.port());
        match self
            .0
            .get(&original_destination)
            .or_else(|| self.0.get(&node_port).filter(|_| node_port_ips.contains(&original_destination.ip())))
        {
            None => false,
            Some(None) => reply_source != original_destination,
            Some(Some(serving)) => serving.binary_search(&reply_source).is_err(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::model::samples;
    use crate::proxy::model::samples::plan;

    #[test]
    fn only_flows_that_no_serving_endpoint_answers_are_stale() {
        let service = "spec: {ports: [{port: 53, nodePort: 30053, protocol: UDP}]}";
        let slice = "{ports: [{port: 5353, protocol: UDP}], endpoints: [{addresses: [10.244.0.2]},
            {addresses: [10.244.0.3], conditions: {ready: false, serving: true, terminating: true}},
            {addresses: [10.244.0.4], conditions: {ready: false, serving: false}}]}";
        let port = plan(service, slice);
        let mut cleaner = UdpCleaner::default();
        let is_stale = |cleaner: &UdpCleaner, original_destination: &str, reply_source: &str| {
            let flow = Flow {
                original_destination: original_destination.parse().unwrap(),
                reply_source: reply_source.parse().unwrap(),
            };
            cleaner.is_stale(flow, &samples::facts(), &[[10, 0, 0, 1].into()])
        };

        cleaner.record_changes(&[], &[&port]);
        for frontend in ["10.96.0.5:53", "10.0.0.1:30053"] {
            let answers = ["10.244.0.2:5353", "10.244.0.3:5353", "10.244.0.4:5353", "10.244.0.2:53", frontend];
            assert_eq!(answers.map(|by| is_stale(&cleaner, frontend, by)), [false, false, true, true, true]);
        }
        assert!(!is_stale(&cleaner, "192.0.2.1:30053", "192.0.2.1:30053"), "another machine's port of the same number");

        cleaner.record_changes(&[&port], &[]);
        assert!(is_stale(&cleaner, "10.96.0.5:53", "10.244.0.2:5353"));
        assert!(!is_stale(&cleaner, "10.0.0.1:30053", "10.0.0.1:30053"), "a daemon that has the port now");
    }
}
