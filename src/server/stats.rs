//! The routes for monitoring, which the read-only port has too.

use std::sync::Arc;

use axum::Router;
use axum::extract::{RawQuery, State};
use axum::response::IntoResponse;
use axum::routing::get;
use http::header::CONTENT_TYPE;
use prometheus::proto::MetricFamily;

use super::Backend;
use crate::pod;
use crate::stats::Stats;

pub fn routes() -> Router<Backend> {
    Router::new()
        .route("/stats/summary", get(summary).post(summary))
        .route("/metrics", get(own_metrics))
        .route(
            "/metrics/resource",
            get(async |State(backend): State<Backend>| metrics(of_all_pods(&backend).await.resource_metrics().await)),
        )
        .route(
            "/metrics/cadvisor",
            get(async |State(backend): State<Backend>| metrics(of_all_pods(&backend).await.cadvisor_metrics().await)),
        )
        .route("/metrics/probes", get(async || metrics(encoded(&pod::metrics::of_probes().gather()))))
        .route("/metrics/slis", get(async || metrics(encoded(&super::health::indicators()))))
}

/// If a source of pods stays silent, the node's own figures are still worth an answer.
async fn of_all_pods(backend: &Backend) -> Arc<Stats> {
    backend.pods.await_all().await.ok();
    backend.stats.clone()
}

async fn summary(State(backend): State<Backend>, RawQuery(query): RawQuery) -> impl IntoResponse {
    let is_brief = query.unwrap_or_default().split('&').any(|pair| pair == "only_cpu_and_memory=true");
    ([(CONTENT_TYPE, "application/json")], of_all_pods(&backend).await.summary(!is_brief).await)
}

/// All that the parts have put in the default registry, and what is read now.
async fn own_metrics(State(backend): State<Backend>) -> impl IntoResponse {
    metrics(backend.stats.own_metrics().await + &encoded(&prometheus::gather()))
}

/// The encoder refuses only empty families, which a registry never gives.
fn encoded(families: &[MetricFamily]) -> String {
    prometheus::TextEncoder.encode_to_string(families).unwrap_or_default()
}

fn metrics(text: String) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}
