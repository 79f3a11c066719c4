//! `/healthz`. A check passes whenever the process answers, because the supervisor ends the process when a vital task
//! fails, and systemd's watchdog when the pod manager is stuck.

use std::sync::LazyLock;

use axum::Router;
use axum::extract::RawQuery;
use axum::routing::get;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{IntCounterVec, IntGaugeVec, Opts};

use crate::transport::http_server::health;

/// The kubelet's checks, which monitoring agents look for by name.
const CHECKS: [&str; 4] = ["ping", "log", "syncloop", "device-plugin"];

struct CheckMetrics {
    last_result: IntGaugeVec,
    total: IntCounterVec,
}

static METRICS: LazyLock<CheckMetrics> = LazyLock::new(|| {
    let options = |name, help| Opts::new(name, help).const_label("type", "healthz");
    let last_result = options("kubernetes_healthcheck", "Whether the last check passed");
    let total = options("kubernetes_healthchecks_total", "Checks").const_label("status", "success");
    CheckMetrics {
        last_result: IntGaugeVec::new(last_result, &["name"]).expect("names and labels are constants"),
        total: IntCounterVec::new(total, &["name"]).expect("names and labels are constants"),
    }
});

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let all = Router::new().route("/healthz", get(async |query| pass(&CHECKS, query)));
    CHECKS.into_iter().fold(all, |routes, check| {
        routes.route(&format!("/healthz/{check}"), get(async move || pass(&[check], RawQuery(None))))
    })
}

fn pass(checks: &[&str], query: RawQuery) -> String {
    for check in checks {
        METRICS.last_result.with_label_values(&[check]).set(1);
        METRICS.total.with_label_values(&[check]).inc();
    }
    health::report(checks, query)
}

/// The metrics of `/metrics/slis`. There are none before the first check.
pub fn sli_metrics() -> Vec<MetricFamily> {
    let all = [METRICS.last_result.collect(), METRICS.total.collect()].concat();
    all.into_iter().filter(|family| !family.get_metric().is_empty()).collect()
}
