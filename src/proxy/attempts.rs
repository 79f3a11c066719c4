//! A TCP connection attempt that got no answer keeps its way in conntrack for as long as its client tries again from
//! the same port. That way may lead past a Service that has come since, or to an endpoint that has gone.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use keelet_host::netlink::conntrack;
use keelet_host::netlink::conntrack::{Among, Flow};
use keelet_model::Protocol;
use tokio::time::Instant;
use tracing::warn;

use super::flows::node_port_ips;
use super::metrics::METRICS;
use super::model::{Port, Site};

/// Handshakes that were under way at a change get this long to finish. It also spaces out the walks over the table.
const GRACE: Duration = Duration::from_secs(1);

/// A frontend, and where a flow to it goes. If that is the frontend itself, the flow is not translated.
type Way = (SocketAddr, SocketAddr);

/// The ways that have become wrong, each with the time at which attempts on it are cleared.
#[derive(Default)]
pub struct Attempts(BTreeMap<Way, Instant>);

impl Attempts {
    pub fn note(&mut self, old: &[&Port], new: &[&Port]) {
        let old = endpoints_by_frontend(old);
        let new = endpoints_by_frontend(new);
        let due = Instant::now() + GRACE;
        for (&frontend, endpoints) in &old {
            let gone =
                endpoints.iter().filter(|one| new.get(&frontend).is_none_or(|kept| kept.binary_search(one).is_err()));
            self.0.extend(gone.map(|endpoint| ((frontend, *endpoint), due)));
        }
        self.0.extend(new.keys().filter(|frontend| !old.contains_key(frontend)).map(|one| ((*one, *one), due)));
        self.0.retain(|(frontend, to), _| new.get(frontend).is_none_or(|kept| kept.binary_search(to).is_err()));
    }

    pub fn due(&self) -> Option<Instant> {
        self.0.values().min().map(|first| *first + GRACE)
    }

    pub fn clear_stale(&mut self, site: &Site) {
        let now = Instant::now();
        if self.due().is_none_or(|due| due > now) {
            return;
        }
        let ripe = Self(self.0.extract_if(.., |_, due| *due <= now).collect());
        let forget = |ips: Vec<IpAddr>| {
            conntrack::forget(site.family, Among::UnansweredTcp, None, |flow| ripe.is_stale(flow, site, &ips))
        };
        match node_port_ips(site).and_then(forget) {
            Ok(count) => METRICS.conntrack_deleted.with_label_values(&[site.family.name()]).inc_by(count as u64),
            Err(error) => warn!(%error, "cannot clear stale TCP connection attempts"),
        }
    }

    fn is_stale(&self, Flow { aimed_at, answered_by }: Flow, site: &Site, node_port_ips: &[IpAddr]) -> bool {
        let node_port = SocketAddr::new(site.family.unspecified(), aimed_at.port());
        let through_node_port = (node_port, if answered_by == aimed_at { node_port } else { answered_by });
        self.0.contains_key(&(aimed_at, answered_by))
            || (node_port_ips.contains(&aimed_at.ip()) && self.0.contains_key(&through_node_port))
    }
}

/// Each list is sorted. A frontend without endpoints is left out.
fn endpoints_by_frontend(ports: &[&Port]) -> BTreeMap<SocketAddr, Vec<SocketAddr>> {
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
    fn only_attempts_past_a_new_frontend_or_to_a_former_endpoint_are_stale() {
        let with = |host| {
            plan(
                "spec: {ports: [{port: 80, nodePort: 30080}]}",
                &format!("endpoints: [{{addresses: [10.244.0.{host}]}}]"),
            )
        };
        let stale_ways = |attempts: &Attempts, frontend: &str| {
            [frontend, "10.244.0.1:8080", "10.244.0.2:8080"].map(|to| {
                let flow = Flow { aimed_at: frontend.parse().unwrap(), answered_by: to.parse().unwrap() };
                attempts.is_stale(flow, &samples::site(), &[[10, 0, 0, 1].into()])
            })
        };
        let mut attempts = Attempts::default();
        attempts.note(&[], &[&with(1)]);
        attempts.note(&[&with(1)], &[&with(2)]);
        for frontend in ["10.96.0.5:80", "10.0.0.1:30080"] {
            assert_eq!(stale_ways(&attempts, frontend), [true, true, false]);
        }
        assert_eq!(stale_ways(&attempts, "192.0.2.1:30080"), [false; 3]);
        attempts.note(&[&with(2)], &[&with(1)]);
        assert_eq!(stale_ways(&attempts, "10.96.0.5:80"), [true, false, true]);
    }
}
