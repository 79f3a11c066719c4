//! The endpoints on `metricsBindAddress`.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use keelet_config::Config;
use keelet_config::proxy::{Mode, ProxyConfig};
use keelet_host::blocking;
use serde_json::json;

use super::iptables::packet_counters;
use super::metrics::METRICS;
use crate::stats;
use crate::transport::http_server::{gzip, health};

pub fn routes(agent_config: Arc<Config>, config: Arc<ProxyConfig>) -> Router {
    let is_iptables = config.mode == Mode::Iptables;
    let metrics = async move || {
        // The process and its client of the API server are shared with the kubelet's part.
        let shared = prometheus::gather().into_iter().filter(|family| family.name().starts_with("rest_client_"));
        let counted = if is_iptables { blocking(packet_counters::gather).await } else { Vec::new() };
        let families: Vec<_> = METRICS.registry.gather().into_iter().chain(shared).chain(counted).collect();
        let text =
            prometheus::TextEncoder.encode_to_string(&families).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        let process = stats::process_metrics(agent_config.release()).await;
        Ok::<_, StatusCode>(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text + &process))
    };
    Router::new()
        .route("/metrics", get(metrics).layer(gzip()))
        .route("/healthz", get(async |query| health::report(&["ping"], query)))
        .route("/proxyMode", get(config.mode.name()))
        .route("/configz", get(async move || Json(json!({"kubeproxy.config.k8s.io": *config}))))
}
