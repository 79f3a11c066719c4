//! `/healthz`. It checks only that the process answers, because the supervisor ends the process when a vital task
//! fails.

use std::sync::LazyLock;

use axum::Router;
use axum::routing::get;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{IntCounter, IntGauge, Opts};

struct PingMetrics {
    last_result: IntGauge,
    total: IntCounter,
}

static PINGS: LazyLock<PingMetrics> = LazyLock::new(|| {
    let options = |name, help| Opts::new(name, help).const_label("name", "ping").const_label("type", "healthz");
    let last_result = options("kubernetes_healthcheck", "Whether the last check passed");
    let total = options("kubernetes_healthchecks_total", "Checks").const_label("status", "success");
    PingMetrics {
        last_result: IntGauge::with_opts(last_result).expect("names and labels are constants"),
        total: IntCounter::with_opts(total).expect("names and labels are constants"),
    }
});

/// The paths of the kubelet's health checks, which all give the same answer.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let paths = ["/healthz", "/healthz/ping", "/healthz/log", "/healthz/syncloop"];
    paths.into_iter().fold(Router::new(), |routes, path| routes.route(path, get(ping)))
}

async fn ping() -> &'static str {
    PINGS.last_result.set(1);
    PINGS.total.inc();
    "ok"
}

/// The metrics of `/metrics/slis`. There are none before the first check.
pub fn sli_metrics() -> Vec<MetricFamily> {
    if PINGS.total.get() == 0 { Vec::new() } else { [PINGS.last_result.collect(), PINGS.total.collect()].concat() }
}
