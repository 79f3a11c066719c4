//! `/healthz`. To answer is all that it checks: when a vital task ends, so does the process.

use std::sync::LazyLock;

use axum::Router;
use axum::routing::get;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{IntCounter, IntGauge, Opts};

static PINGS: LazyLock<(IntGauge, IntCounter)> = LazyLock::new(|| {
    let of_ping = |name, help| Opts::new(name, help).const_label("name", "ping").const_label("type", "healthz");
    let last = IntGauge::with_opts(of_ping("kubernetes_healthcheck", "Whether the last check passed"));
    let all =
        IntCounter::with_opts(of_ping("kubernetes_healthchecks_total", "Checks").const_label("status", "success"));
    last.and_then(|last| Ok((last, all?))).expect("names and labels are constants")
});

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let paths = ["/healthz", "/healthz/ping", "/healthz/log", "/healthz/syncloop"];
    paths.into_iter().fold(Router::new(), |routes, path| routes.route(path, get(ping)))
}

async fn ping() -> &'static str {
    PINGS.0.set(1);
    PINGS.1.inc();
    "ok"
}

/// For `/metrics/slis`. There are none before the first check.
pub fn indicators() -> Vec<MetricFamily> {
    if PINGS.1.get() == 0 { Vec::new() } else { [PINGS.0.collect(), PINGS.1.collect()].concat() }
}
