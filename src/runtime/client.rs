//! CRI calls. Each has a deadline, and its errors name the method.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::uri::PathAndQuery;
use keelet_config::{CgroupDriver, KubeletConfig};
use keelet_host::files::disk_usage::Used;
use prost::Message;
use tokio::sync::watch;
use tokio::time::Instant;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use super::detached_connection::DetachedConnection;
use super::labels::POD_UID;
use super::relists::Relists;
use super::wire;
use super::wire::image_service_client::ImageServiceClient;
use super::wire::runtime_service_client::RuntimeServiceClient;
use crate::transport::grpc_client;

/// gRPC has only eight digits for a deadline.
const LONGEST_DEADLINE: Duration = Duration::from_secs(99_999_999);
/// A busy node's list of containers outgrows gRPC's usual 4 MiB.
const MAX_MESSAGE: usize = 16 << 20;
/// Only a pull that is truly stuck should be given up: large images over slow links take hours.
const PULL_TIMEOUT: Duration = Duration::from_hours(12);
/// For the calls that tell whether the runtime is there at all.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("{method} failed: {message}")]
pub struct Error {
    method: &'static str,
    pub code: Code,
    pub message: String,
}

#[derive(Clone)]
pub struct Runtime {
    containers: Channel,
    images: Channel,
    detached: Arc<DetachedConnection>,
    timeout: Duration,
    late_starts: watch::Sender<u32>,
    pub relists: Arc<Relists>,
}

/// Where the runtime keeps images and containers' writable layers, and what they take there.
#[derive(Clone)]
pub struct ImageStore {
    pub images: PathBuf,
    pub layers: PathBuf,
    pub in_images: Used,
    pub in_layers: Used,
}

/// One gRPC call on any channel.
pub async fn unary<Q, A>(channel: Channel, path: &'static str, question: Q, timeout: Duration) -> Result<A, Status>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE);
    let mut request = tonic::Request::new(question);
    request.set_timeout(timeout.min(LONGEST_DEADLINE));
    let started = Instant::now();
    let call = async {
        client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        client.unary(request, PathAndQuery::from_static(path), tonic_prost::ProstCodec::default()).await
    };
    // Boxed, because every pod's worker would otherwise reserve room for each kind of call.
    match Box::pin(tokio::time::timeout(timeout, call)).await {
        Ok(Ok(reply)) => Ok(reply.into_inner()),
        // The channel also watches the deadline, and reports its end as a cancellation.
        Ok(Err(status)) if started.elapsed() < timeout => Err(status),
        _ => Err(Status::deadline_exceeded(format!("no answer within {timeout:?}"))),
    }
}

/// Which connection a call takes.
#[derive(Clone, Copy)]
enum Route {
    Runtime,
    Images,
    /// For the calls that must outlive keelet. All others can simply be made again.
    Detached,
}

/// `call!(runtime, Route, "Method", method, timeout, request)` calls a method of the generated client for that route.
macro_rules! call {
    ($runtime:expr, Images, $($rest:tt)*) => { call!(@ ImageServiceClient, $runtime, Images, $($rest)*) };
    ($runtime:expr, $route:ident, $($rest:tt)*) => { call!(@ RuntimeServiceClient, $runtime, $route, $($rest)*) };
    (@ $client:ident, $runtime:expr, $route:ident, $name:literal, $method:ident, $timeout:expr, $request:expr) => {
        $runtime.call(Route::$route, $name, $timeout, $request, |channel, request| async move {
            $client::new(channel).max_decoding_message_size(MAX_MESSAGE).$method(request).await
        })
    };
}

impl Runtime {
    /// Connects on first use, and again after the runtime has restarted.
    pub fn new(config: &KubeletConfig) -> Result<Self, tonic::transport::Error> {
        let channel = |endpoint: &str| {
            let socket = endpoint.trim_start_matches("unix://");
            Ok(Endpoint::from_shared(format!("unix://{socket}"))?.connect_lazy())
        };
        let containers = channel(&config.container_runtime_endpoint)?;
        let images = match config.image_service_endpoint.as_str() {
            "" => containers.clone(),
            endpoint => channel(endpoint)?,
        };
        let detached =
            Arc::new(DetachedConnection::new(config.container_runtime_endpoint.trim_start_matches("unix://").into()));
        Ok(Self {
            containers,
            images,
            detached,
            timeout: config.runtime_request_timeout.0,
            relists: Arc::default(),
            late_starts: watch::Sender::default(),
        })
    }

    /// The same connections. Its calls are not counted among [`Self::late_starts`].
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, late_starts: watch::Sender::default(), ..self.clone() }
    }

    /// How many calls that start a sandbox or a container have run out of time.
    pub fn late_starts(&self) -> watch::Receiver<u32> {
        self.late_starts.subscribe()
    }

    async fn call<Q, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        route: Route,
        method: &'static str,
        timeout: Duration,
        request: Q,
        send: impl FnOnce(Channel, Request<Q>) -> F,
    ) -> Result<A, Error> {
        let began = std::time::Instant::now();
        let call_on = |channel| grpc_client::call_within(timeout, request, |request| send(channel, request));
        let response = match route {
            Route::Runtime => call_on(self.containers.clone()).await,
            Route::Images => call_on(self.images.clone()).await,
            Route::Detached => {
                let response = self.detached.call(call_on).await;
                if response.as_ref().is_err_and(|status| status.code() == Code::DeadlineExceeded) {
                    self.late_starts.send_modify(|count| *count = count.saturating_add(1));
                }
                response
            }
        };
        super::metrics::record(method, began.elapsed(), response.is_err());
        response.map_err(|status| Error { method, code: status.code(), message: status.message().to_owned() })
    }

    pub async fn version(&self) -> Result<wire::VersionResponse, Error> {
        let request = wire::VersionRequest { version: "0.1.0".into() };
        call!(self, Runtime, "Version", version, self.timeout.min(HEALTH_TIMEOUT), request).await
    }

    pub(super) async fn status(&self, verbose: bool) -> Result<wire::StatusResponse, Error> {
        call!(self, Runtime, "Status", status, HEALTH_TIMEOUT, wire::StatusRequest { verbose }).await
    }

    /// `None` if the runtime is too old to tell.
    pub async fn cgroup_driver(&self) -> Result<Option<CgroupDriver>, Error> {
        let request = wire::RuntimeConfigRequest {};
        let response = match call!(self, Runtime, "RuntimeConfig", runtime_config, self.timeout, request).await {
            Err(error) if error.code == Code::Unimplemented => return Ok(None),
            other => other?,
        };
        Ok(response.linux.map(|linux| match linux.cgroup_driver() {
            wire::CgroupDriver::Systemd => CgroupDriver::Systemd,
            wire::CgroupDriver::Cgroupfs => CgroupDriver::Cgroupfs,
        }))
    }

    pub async fn set_pod_cidr(&self, cidrs: &str) -> Result<(), Error> {
        let network_config = Some(wire::NetworkConfig { pod_cidr: cidrs.into() });
        let request = wire::UpdateRuntimeConfigRequest { runtime_config: Some(wire::RuntimeConfig { network_config }) };
        call!(self, Runtime, "UpdateRuntimeConfig", update_runtime_config, self.timeout, request).await.map(drop)
    }

    pub async fn run_sandbox(&self, config: wire::PodSandboxConfig, runtime_handler: String) -> Result<(), Error> {
        let request = wire::RunPodSandboxRequest { config: Some(config), runtime_handler };
        call!(self, Detached, "RunPodSandbox", run_pod_sandbox, 2 * self.timeout, request).await.map(drop)
    }

    /// A sandbox that is gone is no error.
    pub async fn stop_sandbox(&self, id: &str) -> Result<(), Error> {
        let request = wire::StopPodSandboxRequest { pod_sandbox_id: id.into() };
        unless_gone(call!(self, Runtime, "StopPodSandbox", stop_pod_sandbox, self.timeout, request).await).map(drop)
    }

    /// A sandbox that is gone is no error.
    pub async fn remove_sandbox(&self, id: &str) -> Result<(), Error> {
        let request = wire::RemovePodSandboxRequest { pod_sandbox_id: id.into() };
        unless_gone(call!(self, Runtime, "RemovePodSandbox", remove_pod_sandbox, self.timeout, request).await).map(drop)
    }

    /// The sandboxes of one pod, or of all.
    pub async fn list_sandboxes(&self, pod_uid: Option<&str>) -> Result<Vec<wire::PodSandbox>, Error> {
        let filter = Some(wire::PodSandboxFilter { label_selector: selector(pod_uid) });
        let request = wire::ListPodSandboxRequest { filter };
        Ok(call!(self, Runtime, "ListPodSandbox", list_pod_sandbox, self.timeout, request).await?.items)
    }

    /// `None` if the sandbox is gone.
    pub async fn sandbox_status(
        &self,
        id: &str,
        verbose: bool,
    ) -> Result<Option<wire::PodSandboxStatusResponse>, Error> {
        let request = wire::PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose };
        unless_gone(call!(self, Runtime, "PodSandboxStatus", pod_sandbox_status, self.timeout, request).await)
    }

    /// Returns the container's id.
    pub async fn create_container(&self, request: wire::CreateContainerRequest) -> Result<String, Error> {
        Ok(call!(self, Detached, "CreateContainer", create_container, self.timeout, request).await?.container_id)
    }

    pub async fn start_container(&self, id: &str) -> Result<(), Error> {
        let request = wire::StartContainerRequest { container_id: id.into() };
        call!(self, Detached, "StartContainer", start_container, self.timeout, request).await.map(drop)
    }

    /// A container that is gone is no error.
    pub async fn stop_container(&self, id: &str, grace_seconds: u32) -> Result<(), Error> {
        let timeout = self.timeout + Duration::from_secs(grace_seconds.into());
        let request = wire::StopContainerRequest { container_id: id.into(), timeout: grace_seconds.into() };
        unless_gone(call!(self, Runtime, "StopContainer", stop_container, timeout, request).await).map(drop)
    }

    /// A container that has ended meanwhile is no error.
    pub async fn update_container(&self, id: &str, resources: wire::LinuxContainerResources) -> Result<(), Error> {
        let request = wire::UpdateContainerResourcesRequest { container_id: id.into(), linux: Some(resources) };
        let update =
            call!(self, Runtime, "UpdateContainerResources", update_container_resources, self.timeout, request);
        unless_gone(update.await).map(drop)
    }

    pub async fn reopen_log(&self, id: &str) -> Result<(), Error> {
        let request = wire::ReopenContainerLogRequest { container_id: id.into() };
        call!(self, Runtime, "ReopenContainerLog", reopen_container_log, self.timeout, request).await.map(drop)
    }

    /// The statistics of the containers of one pod, or of all.
    pub async fn list_container_stats(&self, pod_uid: Option<&str>) -> Result<Vec<wire::ContainerStats>, Error> {
        let filter = Some(wire::ContainerStatsFilter { label_selector: selector(pod_uid) });
        let request = wire::ListContainerStatsRequest { filter };
        Ok(call!(self, Runtime, "ListContainerStats", list_container_stats, self.timeout, request).await?.stats)
    }

    /// A container that is gone is no error.
    pub async fn remove_container(&self, id: &str) -> Result<(), Error> {
        let request = wire::RemoveContainerRequest { container_id: id.into() };
        unless_gone(call!(self, Runtime, "RemoveContainer", remove_container, self.timeout, request).await).map(drop)
    }

    /// The containers of one pod, or of all.
    pub async fn list_containers(&self, pod_uid: Option<&str>) -> Result<Vec<wire::Container>, Error> {
        let filter = Some(wire::ContainerFilter { label_selector: selector(pod_uid) });
        let request = wire::ListContainersRequest { filter };
        Ok(call!(self, Runtime, "ListContainers", list_containers, self.timeout, request).await?.containers)
    }

    /// `None` if the container is gone.
    pub async fn container_status(
        &self,
        id: &str,
        verbose: bool,
    ) -> Result<Option<wire::ContainerStatusResponse>, Error> {
        let request = wire::ContainerStatusRequest { container_id: id.into(), verbose };
        unless_gone(call!(self, Runtime, "ContainerStatus", container_status, self.timeout, request).await)
    }

    /// Without `timeout_seconds`, the command may run until the caller gives up.
    pub async fn exec_sync(
        &self,
        id: &str,
        cmd: Vec<String>,
        timeout_seconds: Option<u32>,
    ) -> Result<wire::ExecSyncResponse, Error> {
        let timeout =
            timeout_seconds.map_or(Duration::MAX, |seconds| self.timeout + Duration::from_secs(seconds.into()));
        let request =
            wire::ExecSyncRequest { container_id: id.into(), cmd, timeout: timeout_seconds.unwrap_or(0).into() };
        call!(self, Runtime, "ExecSync", exec_sync, timeout, request).await
    }

    /// Returns a URL that is good for one stream.
    pub async fn exec(&self, request: wire::ExecRequest) -> Result<String, Error> {
        Ok(call!(self, Runtime, "Exec", exec, self.timeout, request).await?.url)
    }

    /// Returns a URL that is good for one stream.
    pub async fn attach(&self, request: wire::AttachRequest) -> Result<String, Error> {
        Ok(call!(self, Runtime, "Attach", attach, self.timeout, request).await?.url)
    }

    /// Returns a URL that is good for one stream.
    pub async fn port_forward(&self, request: wire::PortForwardRequest) -> Result<String, Error> {
        Ok(call!(self, Runtime, "PortForward", port_forward, self.timeout, request).await?.url)
    }

    pub async fn images(&self) -> Result<Vec<wire::Image>, Error> {
        Ok(call!(self, Images, "ListImages", list_images, self.timeout, wire::ListImagesRequest {}).await?.images)
    }

    /// `None` if the node does not have the image.
    pub async fn image_status(&self, image: wire::ImageSpec) -> Result<Option<wire::Image>, Error> {
        let request = wire::ImageStatusRequest { image: Some(image) };
        Ok(call!(self, Images, "ImageStatus", image_status, self.timeout, request).await?.image)
    }

    /// Returns the image's id.
    pub async fn pull_image(&self, request: wire::PullImageRequest) -> Result<String, Error> {
        Ok(call!(self, Images, "PullImage", pull_image, PULL_TIMEOUT, request).await?.image_ref)
    }

    pub async fn remove_image(&self, id: &str) -> Result<(), Error> {
        let request =
            wire::RemoveImageRequest { image: Some(wire::ImageSpec { image: id.into(), ..Default::default() }) };
        call!(self, Images, "RemoveImage", remove_image, self.timeout, request).await.map(drop)
    }

    pub async fn image_store(&self) -> Result<ImageStore, Error> {
        let found =
            call!(self, Images, "ImageFsInfo", image_fs_info, self.timeout, wire::ImageFsInfoRequest {}).await?;
        let missing = || Error { method: "ImageFsInfo", code: Code::Unknown, message: "it names no filesystem".into() };
        let images = found.image_filesystems.first().ok_or_else(missing)?;
        let layers = found.container_filesystems.first().unwrap_or(images);
        let path = |usage: &wire::FilesystemUsage| usage.fs_id.clone().unwrap_or_default().mountpoint.into();
        Ok(ImageStore {
            images: path(images),
            layers: path(layers),
            in_images: images.used(),
            in_layers: layers.used(),
        })
    }
}

/// For what the start cannot do without. A runtime that is restarting is waited for.
pub async fn with_retries<T, F: Future<Output = Result<T, Error>>>(call: impl Fn() -> F) -> T {
    loop {
        match call().await {
            Ok(answer) => return answer,
            Err(error) => tracing::warn!(%error, "waiting for the container runtime"),
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

fn selector(pod_uid: Option<&str>) -> BTreeMap<String, String> {
    pod_uid.map(|uid| (POD_UID.to_owned(), uid.to_owned())).into_iter().collect()
}

fn unless_gone<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code == Code::NotFound => Ok(None),
        other => other.map(Some),
    }
}
