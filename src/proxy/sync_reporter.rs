//! Turns the sync loop's progress into health and metrics.

use std::time::Duration;

use jiff::Timestamp;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Node;
use tokio::sync::watch;
use tokio::time::Instant;

use super::family_syncer::FamilySyncer;
use super::health::{FamilyHealth, Health};
use super::metrics::METRICS;
use super::model::{Action, Changes, FrontendKind, NodeFacts, PortPlan};

/// The only writer of the proxier's [`Health`].
pub struct SyncReporter {
    health: watch::Sender<Health>,
    /// The trigger times of the EndpointSlice changes that have not been written yet, for the network programming
    /// latency.
    triggers: Vec<(IpFamily, Timestamp)>,
}

impl SyncReporter {
    /// Until the Node's addresses are known, health depends on `first_family` alone.
    pub fn new(health: watch::Sender<Health>, first_family: IpFamily, sync_period: Duration) -> Self {
        let families =
            [(first_family, FamilyHealth { last_updated: None, waiting_since: Some(Instant::now()) })].into();
        health.send_replace(Health { timeout: sync_period * 2, families, node_is_eligible: false });
        METRICS.without_local_endpoints.reset();
        Self { health, triggers: Vec::new() }
    }

    pub fn record_node(&self, node: Option<&Node>) {
        let is_leaving = |node: &Node| {
            let is_tainted = node.spec.taints.iter().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler");
            is_tainted || node.meta.deletion_timestamp.is_some()
        };
        self.health.send_modify(|health| health.node_is_eligible = node.is_some_and(|node| !is_leaving(node)));
    }

    pub fn record_trigger_time(&mut self, family: IpFamily, at: Timestamp) {
        self.triggers.push((family, at));
    }

    /// Starts the time after which the proxier counts as unhealthy, unless it is running already.
    pub fn record_queued(&self) {
        self.health.send_modify(|health| {
            for (family, state) in &mut health.families {
                state.waiting_since.get_or_insert_with(Instant::now);
                METRICS.last_queued.with_label_values(&[family.name()]).set(seconds_since(Timestamp::UNIX_EPOCH));
            }
        });
    }

    /// Updates the metrics once the model's changes have been handed to the syncers.
    pub fn record_changes(&mut self, changes: &Changes, syncers: &[FamilySyncer]) {
        METRICS.service_changes.clear_pending();
        METRICS.endpoint_changes.clear_pending();
        for (ports, step) in [(&changes.old, -1.0), (&changes.new, 1.0)] {
            ports.iter().for_each(|port| count_if_dropping(port, step));
        }
        for (family, last_change_trigger_time) in std::mem::take(&mut self.triggers) {
            if syncers.iter().any(|syncer| syncer.family == family && syncer.failure.is_none()) {
                METRICS
                    .network_programming
                    .with_label_values(&[family.name()])
                    .observe(seconds_since(last_change_trigger_time).max(0.0));
            }
        }
    }

    /// Updates the health after a sync. Returns whether the sync succeeded in every family in which the node has an
    /// address.
    pub fn record_sync(&self, syncers: &[FamilySyncer], node_facts: &[NodeFacts]) -> bool {
        let has_no_address = node_facts.iter().all(|facts| facts.node_ip.is_none());
        let mut families = self.health.borrow().families.clone();
        for (syncer, facts) in syncers.iter().zip(node_facts) {
            let state = families.entry(syncer.family).or_default();
            if syncer.failure.is_some() {
                state.waiting_since.get_or_insert_with(Instant::now);
            } else {
                *state = FamilyHealth { last_updated: Some(Timestamp::now()), waiting_since: None };
                METRICS.last_sync.with_label_values(&[syncer.family.name()]).set(seconds_since(Timestamp::UNIX_EPOCH));
            }
            if facts.node_ip.is_none() && !(has_no_address && facts.family == IpFamily::V4) {
                families.remove(&syncer.family);
            }
        }
        let is_written = families.values().all(|state| state.waiting_since.is_none());
        self.health.send_modify(|health| health.families = families);
        is_written
    }
}

/// Adds `step` to the count of ports whose Local traffic policy has no local endpoint, if this port is one.
fn count_if_dropping(port: &PortPlan, step: f64) {
    for (policy, kind, applies) in
        [("internal", FrontendKind::ClusterIp, true), ("external", FrontendKind::NodePort, port.is_external())]
    {
        let step = if applies && port.action(kind) == Action::Drop { step } else { 0.0 };
        METRICS.without_local_endpoints.with_label_values(&[policy, port.family.name()]).add(step);
    }
}

fn seconds_since(then: Timestamp) -> f64 {
    Timestamp::now().duration_since(then).as_secs_f64()
}
