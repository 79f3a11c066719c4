//! `/exec`, `/attach`, `/portForward` and `/run`.
//!
//! Each asks the runtime for the URL of a stream. Most requests are then passed on as they are, by [`relay`]. The two
//! WebSocket protocols that runtimes may not speak are translated to SPDY, by [`remote_command`] and [`tunnel`].

mod relay;
mod remote_command;
mod spdy;
mod tunnel;
mod websocket;

use axum::extract::{Path, RawQuery, Request, State};
use axum::response::Response;
use http::StatusCode;
use serde::Deserialize;
use url::form_urlencoded;

use super::error::HttpError;
use super::state::ServerState;
use crate::pod::PodSnapshot;
use crate::runtime::cri;
use crate::runtime::cri::{ContainerState, PodSandboxState};
use crate::transport::http_server::long_query;

/// The pod or container that a request's path names.
#[derive(Deserialize)]
pub struct Target {
    namespace: String,
    pod: String,
    uid: Option<String>,
    #[serde(default)]
    container: String,
}

/// Serves `kubectl exec`.
pub async fn exec(
    State(server): State<ServerState>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, HttpError> {
    let options = stream_options(&server, &target, &request).await?;
    let cri::AttachRequest { container_id, stdin, tty, stdout, stderr } = options.clone();
    let exec = cri::ExecRequest { container_id, cmd: query_values(&request, "command"), tty, stdin, stdout, stderr };
    remote_command::serve("exec", &server.runtime.exec(exec).await?, options, request).await
}

/// Serves `kubectl attach`.
pub async fn attach(
    State(server): State<ServerState>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, HttpError> {
    let mut attach = stream_options(&server, &target, &request).await?;
    // The container's spec decides whether it has a terminal, whatever the client asks for.
    attach.tty =
        target.find(&server).await?.pod.container(&target.container).is_some_and(|(_, container)| container.tty);
    attach.stderr &= !attach.tty;
    remote_command::serve("attach", &server.runtime.attach(attach.clone()).await?, attach, request).await
}

/// Runs the words of `cmd`, which is in the query or in a form, and returns their output.
pub async fn run(
    State(server): State<ServerState>,
    Path(target): Path<Target>,
    RawQuery(query): RawQuery,
    form: String,
) -> Result<Vec<u8>, HttpError> {
    let fields = format!("{form}&{}", query.unwrap_or_default());
    let (_, line) = form_urlencoded::parse(fields.as_bytes()).find(|(name, _)| name == "cmd").unwrap_or_default();
    let id = target.running_container(&server).await?;
    let argv = line.split(' ').map(Into::into).collect();
    let result = server.runtime.exec_sync(&id, argv, None).await?;
    let output = [result.stdout, result.stderr].concat();
    match result.exit_code {
        0 => Ok(output),
        code => Err(HttpError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("command '{line}' exited with {code}: {}", String::from_utf8_lossy(&output)),
        )),
    }
}

/// Serves `kubectl port-forward`.
pub async fn port_forward(
    State(server): State<ServerState>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, HttpError> {
    let port = |text: &str| match text.parse::<u16>() {
        Ok(port @ 1..) => Ok(port.into()),
        _ => Err(HttpError::new(StatusCode::BAD_REQUEST, format!("{text:?} is not a port"))),
    };
    let ports =
        query_values(&request, "port").iter().flat_map(|list| list.split(',')).map(port).collect::<Result<_, _>>()?;
    let uid = &target.find(&server).await?.pod.meta.uid;
    let sandboxes = server.runtime.list_sandboxes(Some(uid)).await?;
    let sandbox = sandboxes.into_iter().find(|sandbox| sandbox.state() == PodSandboxState::SandboxReady);
    let sandbox_id = sandbox
        .ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, format!("pod {:?} is not running", target.pod)))?
        .id;
    let forward = cri::PortForwardRequest { pod_sandbox_id: sandbox_id, port: ports };
    tunnel::serve(&server.runtime.port_forward(forward).await?, request).await
}

impl Target {
    /// Returns the container's ID. It asks the runtime and not the pod's status, so that a user can enter a container
    /// whose postStart hook hangs.
    async fn running_container(&self, server: &ServerState) -> Result<String, HttpError> {
        let containers = server.runtime.list_containers(Some(&self.find(server).await?.pod.meta.uid)).await?;
        let running = containers.into_iter().find(|container| {
            container.state() == ContainerState::ContainerRunning
                && container.metadata.as_ref().is_some_and(|name| name.name == self.container)
        });
        running.map(|container| container.id).ok_or_else(|| {
            HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("container not found ({:?})", self.container))
        })
    }

    /// Finds the pod. A static pod is also found by the UID of its mirror pod.
    async fn find(&self, server: &ServerState) -> Result<PodSnapshot, HttpError> {
        let has_uid = |snapshot: &PodSnapshot| {
            self.uid
                .as_ref()
                .is_none_or(|uid| snapshot.mirror.iter().chain([&snapshot.pod]).any(|pod| pod.meta.uid == *uid))
        };
        let snapshot = server.pods.find_or_wait(&self.namespace, &self.pod).await.filter(has_uid);
        snapshot.ok_or_else(|| HttpError::new(StatusCode::NOT_FOUND, "pod does not exist"))
    }
}

/// Returns every value of the query parameter `name`.
fn query_values(request: &Request, name: &str) -> Vec<String> {
    let pairs = form_urlencoded::parse(long_query::of(request));
    pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into_owned()).collect()
}

/// Resolves the container and the streams that a request asks for.
///
/// This is not an `async fn`, because a future that borrows the request could not be sent between threads.
fn stream_options<'a>(
    server: &'a ServerState,
    target: &'a Target,
    request: &Request,
) -> impl Future<Output = Result<cri::AttachRequest, HttpError>> + use<'a> {
    let [stdin, stdout, stderr, tty] =
        ["input", "output", "error", "tty"].map(|name| query_values(request, name) == ["1"]);
    async move {
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err(HttpError::new(
                StatusCode::BAD_REQUEST,
                "you must specify at least 1 of stdin, stdout, stderr",
            ));
        }
        Ok(cri::AttachRequest { container_id: target.running_container(server).await?, stdin, tty, stdout, stderr })
    }
}
