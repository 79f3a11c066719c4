//! `/stats/summary` and `/metrics`, which both the HTTPS API and the read-only port serve.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::response::IntoResponse;
use axum::routing::get;
use http::header::CONTENT_TYPE;
use prometheus::proto::MetricFamily;

use super::healthz;
use super::state::ServerState;
use crate::pod;
use crate::stats::{self, StatsProvider};
use crate::transport::http_server;

/// The routes that monitoring systems scrape.
pub fn routes() -> Router<ServerState> {
    Router::new()
        .route("/metrics", get(kubelet_metrics))
        .route("/metrics/resource", get(resource_metrics))
        .route("/metrics/cadvisor", get(cadvisor_metrics))
        .route("/metrics/probes", get(async || metrics_response(encode(&pod::probe_registry().gather()))))
        .route("/metrics/slis", get(sli_metrics))
        .layer(http_server::gzip())
        .route("/stats/summary", get(summary).post(summary))
}

/// Waits until every pod source has been read. If one stays silent, the node's own statistics are still served.
async fn stats_after_pod_sync(server: &ServerState) -> Arc<StatsProvider> {
    server.pods.wait_for_all_pods().await.ok();
    server.stats.clone()
}

async fn summary(State(server): State<ServerState>, Query(query): Query<HashMap<String, String>>) -> impl IntoResponse {
    let only_cpu_and_memory = query.get("only_cpu_and_memory").is_some_and(|value| value == "true");
    ([(CONTENT_TYPE, "application/json")], stats_after_pod_sync(&server).await.summary(!only_cpu_and_memory).await)
}

async fn resource_metrics(State(server): State<ServerState>) -> impl IntoResponse {
    metrics_response(stats_after_pod_sync(&server).await.resource_metrics().await)
}

async fn cadvisor_metrics(State(server): State<ServerState>) -> impl IntoResponse {
    let parts = stats_after_pod_sync(&server).await.cadvisor_metrics().await;
    metrics_response(Body::from_stream(futures::stream::iter(parts.map(Ok::<_, Infallible>))))
}

/// Serves the metrics that are collected for each scrape, and those in the default registry.
async fn kubelet_metrics(State(server): State<ServerState>) -> impl IntoResponse {
    metrics_response(server.stats.kubelet_metrics().await + &encode(&prometheus::gather()))
}

async fn sli_metrics() -> impl IntoResponse {
    metrics_response(encode(&healthz::sli_metrics()) + &stats::process_start_metric().await)
}

/// The encoder refuses only empty families, which a registry never gives.
fn encode(families: &[MetricFamily]) -> String {
    prometheus::TextEncoder.encode_to_string(families).unwrap_or_default()
}

fn metrics_response(text: impl IntoResponse) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}
