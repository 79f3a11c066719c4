//! A UDP flow never ends, so it would stay with an endpoint that has gone, or stay untranslated if it began early.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use keelet_host::netlink::conntrack;
use keelet_host::netlink::conntrack::{Among, Flow};
use keelet_host::network::addresses;
use keelet_model::Protocol;
use tracing::warn;

use super::metrics::METRICS;
use super::model::{Port, Site};

/// The frontends whose flows are in doubt, each with the endpoints that may go on serving. `None` if it is gone.
#[derive(Default)]
pub struct Flows(BTreeMap<SocketAddr, Option<Box<[SocketAddr]>>>);

impl Flows {
    pub fn note(&mut self, old: &[&Port], new: &[&Port]) {
        for (ports, exists) in [(old, false), (new, true)] {
            for port in ports.iter().filter(|port| port.protocol == Protocol::Udp) {
                let serving = exists.then(|| port.endpoints.serving.clone());
                self.0.extend(port.frontends.iter().map(|frontend| (frontend.address, serving.clone())));
            }
        }
    }

    /// For frontends that the kernel knew. A later [`Self::note`] takes back those that still exist.
    pub fn note_former(&mut self, frontends: Vec<SocketAddr>) {
        self.0.extend(frontends.into_iter().map(|frontend| (frontend, None)));
    }

    /// Until the rules are written, a cleared flow may take the old way again, so the doubt remains.
    pub fn clear_stale(&mut self, site: &Site, rules_are_written: bool) {
        if self.0.is_empty() {
            return;
        }
        let family = [site.family.name()];
        let _timer = METRICS.conntrack_sync.with_label_values(&family).start_timer();
        match self.forget(site) {
            Ok(count) => {
                METRICS.conntrack_deleted.with_label_values(&family).inc_by(count as u64);
                self.0.retain(|_, _| !rules_are_written);
            }
            Err(error) => warn!(%error, "cannot clear stale UDP flows"),
        }
    }

    fn forget(&self, site: &Site) -> io::Result<usize> {
        let node_port_ips = node_port_ips(site)?;
        let ports: BTreeSet<u16> = self.0.keys().map(SocketAddr::port).collect();
        let only_port = ports.first().copied().filter(|_| ports.len() == 1);
        conntrack::forget(site.family, Among::Udp, only_port, |flow| self.is_stale(flow, site, &node_port_ips))
    }

    fn is_stale(&self, Flow { aimed_at, answered_by }: Flow, site: &Site, node_port_ips: &[IpAddr]) -> bool {
        let node_port = SocketAddr::new(site.family.unspecified(), aimed_at.port());
        match self
            .0
            .get(&aimed_at)
            .or_else(|| self.0.get(&node_port).filter(|_| node_port_ips.contains(&aimed_at.ip())))
        {
            None => false,
            Some(None) => answered_by != aimed_at,
            Some(Some(serving)) => serving.binary_search(&answered_by).is_err(),
        }
    }
}

pub fn node_port_ips(site: &Site) -> io::Result<Vec<IpAddr>> {
    site.node_port_ips.clone().map_or_else(|| addresses::except_on(super::ipvs::DEVICE), Ok)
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
        let mut flows = Flows::default();
        let is_stale = |flows: &Flows, aimed_at: &str, answered_by: &str| {
            let flow = Flow { aimed_at: aimed_at.parse().unwrap(), answered_by: answered_by.parse().unwrap() };
            flows.is_stale(flow, &samples::site(), &[[10, 0, 0, 1].into()])
        };

        flows.note(&[], &[&port]);
        for frontend in ["10.96.0.5:53", "10.0.0.1:30053"] {
            let answers = ["10.244.0.2:5353", "10.244.0.3:5353", "10.244.0.4:5353", "10.244.0.2:53", frontend];
            assert_eq!(answers.map(|by| is_stale(&flows, frontend, by)), [false, false, true, true, true]);
        }
        assert!(!is_stale(&flows, "192.0.2.1:30053", "192.0.2.1:30053"), "another machine's port of the same number");

        flows.note(&[&port], &[]);
        assert!(is_stale(&flows, "10.96.0.5:53", "10.244.0.2:5353"));
        assert!(!is_stale(&flows, "10.0.0.1:30053", "10.0.0.1:30053"), "a daemon that has the port now");
    }
}
