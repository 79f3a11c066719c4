//! `/pods` and `/runningpods`, which list the node's pods.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde_json::{Value, json};

use super::error::HttpError;
use super::state::ServerState;
use crate::pod::PodSnapshot;

/// Waits until every pod source has been read, because a caller would take a partial list for the whole.
async fn all_pods(server: &ServerState) -> Result<Vec<PodSnapshot>, HttpError> {
    server.pods.wait_for_all_pods().await.map_err(|error| HttpError::new(StatusCode::SERVICE_UNAVAILABLE, error))?;
    Ok(server.pods.all())
}

/// Lists every pod with the status that this node has for it.
pub async fn list(State(server): State<ServerState>) -> Result<Json<Value>, HttpError> {
    let items = all_pods(&server).await?.into_iter().map(|PodSnapshot { pod, status, .. }| {
        let mut item = pod.to_json();
        item["status"] = json!(*status);
        item
    });
    Ok(pod_list(items.collect()))
}

/// Lists the pods that have a sandbox, with only their names and their running containers.
pub async fn list_running(State(server): State<ServerState>) -> Result<Json<Value>, HttpError> {
    let all = all_pods(&server).await?;
    let items = all.into_iter().filter(|snapshot| snapshot.running.sandbox.is_some()).map(|snapshot| {
        let meta = &snapshot.pod.meta;
        let containers = snapshot
            .running
            .containers
            .iter()
            .map(|container| json!({"name": container.name, "image": container.image, "resources": {}}));
        let metadata = json!({"name": meta.name, "namespace": meta.namespace, "uid": meta.uid});
        json!({"metadata": metadata, "spec": {"containers": containers.collect::<Value>()}, "status": {}})
    });
    Ok(pod_list(items.collect()))
}

fn pod_list(items: Value) -> Json<Value> {
    Json(json!({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}))
}
