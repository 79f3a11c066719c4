//! `/checkpoint`, which has the runtime write a running container's memory and files to an archive.

use axum::Json;
use axum::extract::{Path, Query, State};
use http::StatusCode;
use jiff::Timestamp;
use keelet_host::{blocking, files};
use keelet_model::seconds;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::HttpError;
use super::state::ServerState;

#[derive(Deserialize)]
pub struct Options {
    /// In seconds. The runtime gets at least `runtimeRequestTimeout`.
    #[serde(default)]
    timeout: i64,
}

/// The container keeps running. The response names the archive, which stays on the node until someone removes it.
pub async fn create(
    State(server): State<ServerState>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(options): Query<Options>,
) -> Result<Json<Value>, HttpError> {
    let not_found = |what: String| HttpError::new(StatusCode::NOT_FOUND, format!("{what} does not exist"));
    let snapshot = server.pods.find_or_wait(&namespace, &pod).await.ok_or_else(|| not_found("pod".into()))?;
    snapshot.pod.container(&container).ok_or_else(|| not_found(format!("container {container}")))?;
    let failed = |cause: &dyn std::fmt::Display| {
        let message = format!("checkpointing of {namespace}/{pod}/{container} failed ({cause})");
        HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    };
    let running = snapshot.running.containers.iter().find(|running| running.name == container);
    let id = &running.ok_or_else(|| failed(&"it is not running"))?.id;

    // An archive holds the container's memory, with all its secrets.
    let dir = server.config.paths.root.join("checkpoints");
    let archive = dir.join(format!("checkpoint-{pod}_{namespace}-{container}-{:.0}.tar", Timestamp::now()));
    blocking(move || files::make_dirs(&dir, 0o700)).await.map_err(|error| failed(&error))?;
    let location = archive.display().to_string();
    server
        .runtime
        .checkpoint_container(id, &location, seconds(options.timeout))
        .await
        .map_err(|error| failed(&error))?;
    Ok(Json(json!({"items": [location]})))
}
