//! Turns the engine's progress into health and metrics.

use std::time::Duration;

use jiff::Timestamp;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Node;
use tokio::sync::watch;
use tokio::time::Instant;

use super::health::{Health, Progress};
use super::lane::Lane;
use super::metrics::METRICS;
use super::model::{Changes, Fate, Kind, Port, Site};

pub struct Reporter {
    health: watch::Sender<Health>,
    /// When the changes that wait for their rules happened.
    triggers: Vec<(IpFamily, Timestamp)>,
}

impl Reporter {
    /// Until the Node is known, health goes by `first_family`.
    pub fn new(health: watch::Sender<Health>, first_family: IpFamily, sync_period: Duration) -> Self {
        let families = [(first_family, Progress { updated: None, waiting_since: Some(Instant::now()) })].into();
        health.send_replace(Health { patience: sync_period * 2, families, node_is_eligible: false });
        METRICS.without_local_endpoints.reset();
        Self { health, triggers: Vec::new() }
    }

    pub fn saw_node(&self, node: Option<&Node>) {
        let is_leaving = |node: &Node| {
            let is_tainted = node.spec.taints.iter().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler");
            is_tainted || node.meta.deletion_timestamp.is_some()
        };
        self.health.send_modify(|health| health.node_is_eligible = node.is_some_and(|node| !is_leaving(node)));
    }

    pub fn saw_trigger(&mut self, family: IpFamily, at: Timestamp) {
        self.triggers.push((family, at));
    }

    pub fn work_is_waiting(&self) {
        self.health.send_modify(|health| {
            for (family, progress) in &mut health.families {
                progress.waiting_since.get_or_insert_with(Instant::now);
                METRICS.last_queued.with_label_values(&[family.name()]).set(seconds_since(Timestamp::UNIX_EPOCH));
            }
        });
    }

    pub fn took(&mut self, changes: &Changes, lanes: &[Lane]) {
        METRICS.service_changes.settle();
        METRICS.endpoint_changes.settle();
        for (ports, step) in [(&changes.old, -1.0), (&changes.new, 1.0)] {
            ports.iter().for_each(|port| count_if_dropping(port, step));
        }
        for (family, triggered) in std::mem::take(&mut self.triggers) {
            if lanes.iter().any(|lane| lane.family == family && lane.failure.is_none()) {
                METRICS.programming.with_label_values(&[family.name()]).observe(seconds_since(triggered).max(0.0));
            }
        }
    }

    /// Returns whether every family that the node has an address in is written.
    pub fn synced(&self, lanes: &[Lane], sites: &[Site]) -> bool {
        let has_no_address = sites.iter().all(|site| site.node_ip.is_none());
        let mut families = self.health.borrow().families.clone();
        for (lane, site) in lanes.iter().zip(sites) {
            let progress = families.entry(lane.family).or_default();
            if lane.failure.is_some() {
                progress.waiting_since.get_or_insert_with(Instant::now);
            } else {
                *progress = Progress { updated: Some(Timestamp::now()), waiting_since: None };
                METRICS.last_sync.with_label_values(&[lane.family.name()]).set(seconds_since(Timestamp::UNIX_EPOCH));
            }
            if site.node_ip.is_none() && !(has_no_address && site.family == IpFamily::V4) {
                families.remove(&lane.family);
            }
        }
        let is_written = families.values().all(|progress| progress.waiting_since.is_none());
        self.health.send_modify(|health| health.families = families);
        is_written
    }
}

fn count_if_dropping(port: &Port, step: f64) {
    for (policy, kind, applies) in
        [("internal", Kind::ClusterIp, true), ("external", Kind::NodePort, port.is_external())]
    {
        let step = if applies && port.fate(kind) == Fate::Drop { step } else { 0.0 };
        METRICS.without_local_endpoints.with_label_values(&[policy, port.family.name()]).add(step);
    }
}

fn seconds_since(then: Timestamp) -> f64 {
    Timestamp::now().duration_since(then).as_secs_f64()
}
