//! The endpoints on `metricsBindAddress`.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use keelet_config::proxy::ProxyConfig;
use serde_json::json;

use super::metrics::METRICS;

pub fn routes(config: Arc<ProxyConfig>) -> Router {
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
