//! exec, attach and port-forward. The runtime speaks SPDY and WebSocket, so we only pass the upgrade and the bytes on.

use axum::body::Body;
use axum::extract::{Path, RawQuery, Request, State};
use axum::response::Response;
use http::StatusCode;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tracing::debug;
use url::form_urlencoded;

use super::Backend;
use super::routes::{Refusal, runtime_failed};
use crate::pod::PodSnapshot;
use crate::runtime::wire;
use crate::runtime::wire::{ContainerState, PodSandboxState};
use crate::supervisor;
use crate::transport::http_client::Client;
use crate::transport::http_server::long_query;

#[derive(Deserialize)]
pub struct Target {
    namespace: String,
    pod: String,
    uid: Option<String>,
    #[serde(default)]
    container: String,
}

pub async fn exec(
    State(backend): State<Backend>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, Refusal> {
    let wire::AttachRequest { container_id, stdin, tty, stdout, stderr } = streams(&backend, &target, &request).await?;
    let exec = wire::ExecRequest { container_id, cmd: values(&request, "command"), tty, stdin, stdout, stderr };
    relay(&backend.runtime.exec(exec).await.map_err(runtime_failed)?, request).await
}

pub async fn attach(
    State(backend): State<Backend>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, Refusal> {
    let mut attach = streams(&backend, &target, &request).await?;
    // Whether there is a terminal was settled when the container was made.
    attach.tty =
        target.find(&backend).await?.pod.container(&target.container).is_some_and(|(_, container)| container.tty);
    attach.stderr &= !attach.tty;
    relay(&backend.runtime.attach(attach).await.map_err(runtime_failed)?, request).await
}

/// Runs the words of `cmd`, which is in the query or in a form, and returns their output.
pub async fn run(
    State(backend): State<Backend>,
    Path(target): Path<Target>,
    RawQuery(query): RawQuery,
    form: String,
) -> Result<Vec<u8>, Refusal> {
    let fields = format!("{form}&{}", query.unwrap_or_default());
    let (_, line) = form_urlencoded::parse(fields.as_bytes()).find(|(name, _)| name == "cmd").unwrap_or_default();
    let id = target.running_container(&backend).await?;
    let argv = line.split(' ').map(Into::into).collect();
    let result = backend.runtime.exec_sync(&id, argv, None).await.map_err(runtime_failed)?;
    let output = [result.stdout, result.stderr].concat();
    match result.exit_code {
        0 => Ok(output),
        code => Err((
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("command '{line}' exited with {code}: {}", String::from_utf8_lossy(&output)),
        )),
    }
}

pub async fn port_forward(
    State(backend): State<Backend>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, Refusal> {
    let port = |text: &str| match text.parse::<u16>() {
        Ok(port @ 1..) => Ok(port.into()),
        _ => Err((StatusCode::BAD_REQUEST, format!("{text:?} is not a port"))),
    };
    let ports = values(&request, "port").iter().flat_map(|list| list.split(',')).map(port).collect::<Result<_, _>>()?;
    let uid = &target.find(&backend).await?.pod.meta.uid;
    let sandboxes = backend.runtime.list_sandboxes(Some(uid)).await.map_err(runtime_failed)?;
    let sandbox = sandboxes.into_iter().find(|sandbox| sandbox.state() == PodSandboxState::SandboxReady);
    let sandbox_id = sandbox.ok_or_else(|| (StatusCode::NOT_FOUND, format!("pod {:?} is not running", target.pod)))?.id;
    relay(
        &backend
            .runtime
            .port_forward(wire::PortForwardRequest { pod_sandbox_id: sandbox_id, port: ports })
            .await
            .map_err(runtime_failed)?,
        request,
    )
    .await
}

impl Target {
    /// The runtime is asked, not the pod's status, so that a container whose postStart hook hangs can be looked into.
    async fn running_container(&self, backend: &Backend) -> Result<String, Refusal> {
        let containers = backend
            .runtime
            .list_containers(Some(&self.find(backend).await?.pod.meta.uid))
            .await
            .map_err(runtime_failed)?;
        let running = containers.into_iter().find(|one| {
            one.state() == ContainerState::ContainerRunning
                && one.metadata.as_ref().is_some_and(|name| name.name == self.container)
        });
        running
            .map(|one| one.id)
            .ok_or_else(|| (StatusCode::INTERNAL_SERVER_ERROR, format!("container not found ({:?})", self.container)))
    }

    /// A static pod also answers to the UID of its mirror pod.
    async fn find(&self, backend: &Backend) -> Result<PodSnapshot, Refusal> {
        let has_uid = |found: &PodSnapshot| {
            self.uid.as_ref().is_none_or(|uid| found.mirror.iter().chain([&found.pod]).any(|pod| pod.meta.uid == *uid))
        };
        let found = backend.pods.find_once_read(&self.namespace, &self.pod).await.filter(has_uid);
        found.ok_or_else(|| (StatusCode::NOT_FOUND, "pod does not exist".into()))
    }
}

fn values(request: &Request, name: &str) -> Vec<String> {
    let pairs = form_urlencoded::parse(long_query::of(request));
    pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into_owned()).collect()
}

/// The container and the streams that are asked for.
fn streams<'a>(
    backend: &'a Backend,
    target: &'a Target,
    request: &Request,
) -> impl Future<Output = Result<wire::AttachRequest, Refusal>> + use<'a> {
    let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|name| values(request, name) == ["1"]);
    async move {
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err((StatusCode::BAD_REQUEST, "you must specify at least 1 of stdin, stdout, stderr".into()));
        }
        Ok(wire::AttachRequest { container_id: target.running_container(backend).await?, stdin, tty, stdout, stderr })
    }
}

async fn relay(url: &str, mut request: Request) -> Result<Response, Refusal> {
    let failed = |cause: String| (StatusCode::BAD_GATEWAY, format!("cannot reach the runtime's stream: {cause}"));
    let url = url.parse::<http::Uri>().map_err(|error| failed(error.to_string()))?;
    let mut headers = request.headers().clone();
    for own in [HOST, AUTHORIZATION, CONTENT_LENGTH, TRANSFER_ENCODING] {
        headers.remove(own);
    }
    let reply = Client::local().send(request.method().clone(), url, headers).await;
    let mut reply = reply.map_err(|error| failed(error.to_string()))?;
    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        let upgrades = futures::future::try_join(hyper::upgrade::on(&mut request), hyper::upgrade::on(&mut reply));
        supervisor::spawn_isolated("stream", async move {
            let Ok((client, runtime)) = upgrades.await else { return };
            let outcome = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(runtime)).await;
            debug!(?outcome, "a stream ended");
        });
    }
    Ok(reply.map(Body::new))
}
