//! Every route, and the small ones' handlers.

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::{any, get};
use axum::{Json, Router};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::{Backend, logs, streams};
use crate::cri;
use crate::pod::Listing;

/// An error reply.
pub type Refusal = (StatusCode, String);

pub fn health<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let paths = ["/healthz", "/healthz/ping", "/healthz/log", "/healthz/syncloop"];
    paths.into_iter().fold(Router::new(), |routes, path| routes.route(path, get(async || "ok")))
}

pub fn api(backend: Backend) -> Router {
    let exec = get(streams::exec).post(streams::exec);
    let attach = get(streams::attach).post(streams::attach);
    let forward = get(streams::port_forward).post(streams::port_forward);
    let debugging = [
        ("/configz", get(configz)),
        ("/containerLogs/{namespace}/{pod}/{container}", get(logs::get)),
        ("/exec/{namespace}/{pod}/{container}", exec.clone()),
        ("/exec/{namespace}/{pod}/{uid}/{container}", exec),
        ("/attach/{namespace}/{pod}/{container}", attach.clone()),
        ("/attach/{namespace}/{pod}/{uid}/{container}", attach),
        ("/portForward/{namespace}/{pod}", forward.clone()),
        ("/portForward/{namespace}/{pod}/{uid}", forward),
    ];
    let mut routes = health().route("/pods", get(pods)).route("/pods/", get(pods)).route("/metrics", get(metrics));
    for (path, handler) in debugging {
        routes = match backend.config.kubelet.enable_debugging_handlers {
            true => routes.route(path, handler),
            false => {
                routes.route(path, any(async || (StatusCode::METHOD_NOT_ALLOWED, "Debug endpoints are disabled.")))
            }
        };
    }
    routes.fallback(async || (StatusCode::NOT_FOUND, "404 page not found\n")).with_state(backend)
}

async fn pods(State(backend): State<Backend>) -> Json<Value> {
    let items = backend.pods.all().into_iter().map(|Listing { pod, status, .. }| {
        let mut item = pod.to_json();
        item["status"] = json!(*status);
        item
    });
    Json(json!({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items.collect::<Value>()}))
}

/// All that the parts have put in the default registry.
async fn metrics() -> Result<impl IntoResponse, Refusal> {
    let text = prometheus::TextEncoder.encode_to_string(&prometheus::gather());
    let text = text.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

async fn configz(State(backend): State<Backend>) -> Json<Value> {
    Json(json!({"kubeletconfig": backend.config.kubelet.for_display()}))
}

pub fn runtime_failed(error: cri::Error) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
