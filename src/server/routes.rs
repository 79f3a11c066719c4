//! Every route, and the small ones' handlers.

use axum::extract::State;
use axum::routing::{any, get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Value, json};

use super::{Backend, health, logs, node_logs, stats, streams};
use crate::pod::PodSnapshot;
use crate::runtime;

/// An error reply.
pub type Refusal = (StatusCode, String);

pub fn read_only() -> Router<Backend> {
    health::routes().merge(stats::routes()).route("/pods", get(pods)).route("/pods/", get(pods))
}

pub fn api(backend: Backend) -> Router {
    let exec = get(streams::exec).post(streams::exec);
    let attach = get(streams::attach).post(streams::attach);
    let forward = get(streams::port_forward).post(streams::port_forward);
    let node_logs = match backend.config.kubelet.enable_system_log_handler {
        true => get(node_logs::get),
        false => any(async || (StatusCode::METHOD_NOT_ALLOWED, "logs endpoint is disabled.")),
    };
    let debugging = [
        ("/logs/", node_logs.clone()),
        ("/logs/{*path}", node_logs),
        ("/runningpods", get(running_pods)),
        ("/runningpods/", get(running_pods)),
        ("/run/{namespace}/{pod}/{container}", post(streams::run)),
        ("/run/{namespace}/{pod}/{uid}/{container}", post(streams::run)),
        (
            "/checkpoint/{*container}",
            any(async || (StatusCode::NOT_IMPLEMENTED, "keelet does not support checkpoints of containers")),
        ),
        ("/configz", get(configz)),
        ("/containerLogs/{namespace}/{pod}/{container}", get(logs::get)),
        ("/exec/{namespace}/{pod}/{container}", exec.clone()),
        ("/exec/{namespace}/{pod}/{uid}/{container}", exec),
        ("/attach/{namespace}/{pod}/{container}", attach.clone()),
        ("/attach/{namespace}/{pod}/{uid}/{container}", attach),
        ("/portForward/{namespace}/{pod}", forward.clone()),
        ("/portForward/{namespace}/{pod}/{uid}", forward),
    ];
    let mut routes = read_only();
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

async fn all_pods(backend: &Backend) -> Result<Vec<PodSnapshot>, Refusal> {
    backend.pods.await_all().await.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    Ok(backend.pods.all())
}

async fn pods(State(backend): State<Backend>) -> Result<Json<Value>, Refusal> {
    let items = all_pods(&backend).await?.into_iter().map(|PodSnapshot { pod, status, .. }| {
        let mut item = pod.to_json();
        item["status"] = json!(*status);
        item
    });
    Ok(pod_list(items.collect()))
}

/// Only names and containers, as they run.
async fn running_pods(State(backend): State<Backend>) -> Result<Json<Value>, Refusal> {
    let all = all_pods(&backend).await?;
    let items = all.into_iter().filter(|listing| listing.running.sandbox.is_some()).map(|listing| {
        let meta = &listing.pod.meta;
        let containers =
            listing.running.containers.iter().map(|one| json!({"name": one.name, "image": one.image, "resources": {}}));
        let metadata = json!({"name": meta.name, "namespace": meta.namespace, "uid": meta.uid});
        json!({"metadata": metadata, "spec": {"containers": containers.collect::<Value>()}, "status": {}})
    });
    Ok(pod_list(items.collect()))
}

fn pod_list(items: Value) -> Json<Value> {
    Json(json!({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}))
}

async fn configz(State(backend): State<Backend>) -> Json<Value> {
    Json(json!({"kubeletconfig": backend.config.kubelet.for_display()}))
}

pub fn runtime_failed(error: runtime::Error) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
