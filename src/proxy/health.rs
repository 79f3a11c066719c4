//! The proxier's own health, and the `/healthz` and `/livez` endpoints that report it on `healthzBindAddress`.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::routing::any;
use axum::{Json, Router};
use http::StatusCode;
use jiff::Timestamp;
use keelet_host::network::ip_family::IpFamily;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::metrics::METRICS;

/// Whether the proxier keeps up with changes.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// How long a change may wait for its sync before the proxier counts as unhealthy.
    pub timeout: Duration,
    /// Holds only the families in which the node has an address.
    pub families: BTreeMap<IpFamily, FamilyHealth>,
    /// Whether the Node exists, and is neither being deleted nor marked for deletion by the cluster autoscaler.
    pub node_is_eligible: bool,
}

/// The state of one family's syncs.
#[derive(Clone, Copy, Debug, Default)]
pub struct FamilyHealth {
    /// When a sync last succeeded.
    pub last_updated: Option<Timestamp>,
    /// Since when work has been waiting for a sync to succeed.
    pub waiting_since: Option<Instant>,
}

impl Health {
    /// Whether no change has waited too long in any family.
    pub fn is_live(&self, now: Instant) -> bool {
        self.families.values().all(|state| self.is_family_healthy(state, now))
    }

    /// Whether the proxier is live and has written its first rules, before which load balancers should send it nothing.
    pub fn is_ready_for_traffic(&self, now: Instant) -> bool {
        self.is_live(now) && self.families.values().all(|state| state.last_updated.is_some())
    }

    fn is_family_healthy(&self, state: &FamilyHealth, now: Instant) -> bool {
        state.waiting_since.is_none_or(|since| now.saturating_duration_since(since) < self.timeout)
    }

    fn report(&self, now: Instant) -> Value {
        let of_family = |(family, state): (&IpFamily, &FamilyHealth)| {
            (
                family.name(),
                json!({"lastUpdated": state.last_updated.unwrap_or_default(), "healthy": self.is_family_healthy(state, now)}),
            )
        };
        json!({
            "lastUpdated": self.families.values().filter_map(|state| state.last_updated).max().unwrap_or_default(),
            "currentTime": Timestamp::now(),
            "healthy": self.is_live(now),
            "status": self.families.iter().map(of_family).collect::<Value>(),
        })
    }
}

pub fn status_code(is_healthy: bool) -> StatusCode {
    if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// `/livez` tells whether the proxier keeps up. `/healthz` also tells whether load balancers should use this node.
pub fn routes(health: watch::Receiver<Health>) -> Router {
    let handler = move |is_healthz: bool| {
        let health = health.clone();
        any(async move || {
            let health = health.borrow().clone();
            let now = Instant::now();
            let mut report = health.report(now);
            let mut is_healthy = health.is_live(now);
            let mut counter = &METRICS.livez;
            if is_healthz {
                is_healthy = health.is_ready_for_traffic(now) && health.node_is_eligible;
                counter = &METRICS.healthz;
                report["healthy"] = is_healthy.into();
                report["nodeEligible"] = health.node_is_eligible.into();
            }
            counter.with_label_values(&[status_code(is_healthy).as_str()]).inc();
            (status_code(is_healthy), Json(report))
        })
    };
    Router::new().route("/healthz", handler(true)).route("/livez", handler(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_may_wait_only_so_long_and_traffic_waits_for_the_first_rules() {
        let start = Instant::now();
        let timeout = Duration::from_secs(60);
        let verdicts = |last_updated, waiting_since, now| {
            let families = [(IpFamily::V4, FamilyHealth { last_updated, waiting_since })].into();
            let health = Health { timeout, families, node_is_eligible: true };
            (health.is_live(now), health.is_ready_for_traffic(now))
        };
        let synced = Some(Timestamp::UNIX_EPOCH);
        assert_eq!(verdicts(None, Some(start), start), (true, false));
        assert_eq!(verdicts(synced, Some(start), start + timeout / 2), (true, true));
        assert_eq!(verdicts(synced, Some(start), start + timeout), (false, false));
        assert_eq!(verdicts(synced, None, start + timeout * 9), (true, true));
    }
}
