//! What the proxier says about itself, on ports 10256 and 10249.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::routing::{any, get};
use axum::{Json, Router};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use jiff::Timestamp;
use keelet_config::proxy::ProxyConfig;
use keelet_host::network::ip_family::IpFamily;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::metrics::METRICS;

#[derive(Clone, Debug, Default)]
pub struct Health {
    /// How long a change may wait.
    pub patience: Duration,
    /// Of the families that the node has an address in.
    pub families: BTreeMap<IpFamily, Progress>,
    /// The Node exists, and is not about to go.
    pub node_is_eligible: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub updated: Option<Timestamp>,
    pub waiting_since: Option<Instant>,
}

impl Health {
    pub fn is_live(&self, now: Instant) -> bool {
        self.families.values().all(|progress| self.keeps_up(progress, now))
    }

    /// Load balancers should send nothing before the first rules are written.
    pub fn takes_traffic(&self, now: Instant) -> bool {
        self.is_live(now) && self.families.values().all(|progress| progress.updated.is_some())
    }

    fn keeps_up(&self, progress: &Progress, now: Instant) -> bool {
        progress.waiting_since.is_none_or(|since| now.saturating_duration_since(since) < self.patience)
    }

    fn report(&self, now: Instant) -> Value {
        let of_family = |(family, progress): (&IpFamily, &Progress)| {
            (
                family.name(),
                json!({"lastUpdated": progress.updated.unwrap_or_default(), "healthy": self.keeps_up(progress, now)}),
            )
        };
        json!({
            "lastUpdated": self.families.values().filter_map(|progress| progress.updated).max().unwrap_or_default(),
            "currentTime": Timestamp::now(),
            "healthy": self.is_live(now),
            "status": self.families.iter().map(of_family).collect::<Value>(),
        })
    }
}

pub fn status_code(is_well: bool) -> StatusCode {
    if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

pub fn routes(health: watch::Receiver<Health>) -> Router {
    let answer = move |is_about_traffic: bool| {
        let health = health.clone();
        any(async move || {
            let health = health.borrow().clone();
            let now = Instant::now();
            let mut report = health.report(now);
            let mut is_well = health.is_live(now);
            let mut answers = &METRICS.livez;
            if is_about_traffic {
                is_well = health.takes_traffic(now) && health.node_is_eligible;
                answers = &METRICS.healthz;
                report["healthy"] = is_well.into();
                report["nodeEligible"] = health.node_is_eligible.into();
            }
            answers.with_label_values(&[status_code(is_well).as_str()]).inc();
            (status_code(is_well), Json(report))
        })
    };
    Router::new().route("/healthz", answer(true)).route("/livez", answer(false))
}

pub fn metrics_routes(config: Arc<ProxyConfig>) -> Router {
    let metrics = async || {
        let text = prometheus::TextEncoder.encode_to_string(&METRICS.registry.gather());
        text.map(|text| ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok"))
        .route("/proxyMode", get(config.mode.name()))
        .route("/configz", get(async move || Json(json!({"kubeproxy.config.k8s.io": *config}))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_may_wait_only_so_long_and_traffic_waits_for_the_first_rules() {
        let start = Instant::now();
        let patience = Duration::from_secs(60);
        let verdicts = |updated, waiting_since, now| {
            let families = [(IpFamily::V4, Progress { updated, waiting_since })].into();
            let health = Health { patience, families, node_is_eligible: true };
            (health.is_live(now), health.takes_traffic(now))
        };
        let synced = Some(Timestamp::UNIX_EPOCH);
        assert_eq!(verdicts(None, Some(start), start), (true, false));
        assert_eq!(verdicts(synced, Some(start), start + patience / 2), (true, true));
        assert_eq!(verdicts(synced, Some(start), start + patience), (false, false));
        assert_eq!(verdicts(synced, None, start + patience * 9), (true, true));
    }
}
