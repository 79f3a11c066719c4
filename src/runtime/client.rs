//! The CRI client. Each call has a deadline, and its errors name the method.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::{CgroupDriver, KubeletConfig};
use keelet_host::files::disk_usage::UsedSpace;
use tokio::sync::watch;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use super::cri;
use super::cri::image_service_client::ImageServiceClient;
use super::cri::runtime_service_client::RuntimeServiceClient;
use super::detached_connection::DetachedConnection;
use super::labels::POD_UID;
use super::pleg_health::PlegHealth;
use crate::transport::grpc_client;
use crate::transport::traces::Span;

/// Only a pull that is stuck should be given up, and large images over slow links take hours.
const PULL_TIMEOUT: Duration = Duration::from_hours(12);
/// The deadline of the calls that tell whether the runtime is there at all.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

/// A CRI call that has failed, with its gRPC status.
#[derive(Debug, thiserror::Error)]
#[error("{method} failed: {message}")]
pub struct Error {
    method: &'static str,
    pub code: Code,
    pub message: String,
}

/// A client of the runtime service and the image service. Clones share the connections.
#[derive(Clone)]
pub struct Runtime {
    containers: Channel,
    images: Channel,
    detached: Arc<DetachedConnection>,
    timeout: Duration,
    timed_out_starts: watch::Sender<u32>,
    /// Relists record their outcome here, and the runtime's health reads it.
    pub pleg_health: Arc<PlegHealth>,
}

/// Where the runtime keeps images and containers' writable layers, and how much space each of them uses.
#[derive(Clone)]
pub struct ImageFsInfo {
    pub images: PathBuf,
    pub layers: PathBuf,
    pub used_by_images: UsedSpace,
    pub used_by_layers: UsedSpace,
}

/// Which connection a call takes.
#[derive(Clone, Copy)]
enum Route {
    Runtime,
    Images,
    /// It carries the calls that must outlive keelet. All others can be made again after a restart.
    Detached,
}

/// `call!(runtime, Route, "Method", method, timeout, request)` calls a method of the generated client for that route.
macro_rules! call {
    ($runtime:expr, Images, $($rest:tt)*) => { call!(@ ImageServiceClient, $runtime, Images, $($rest)*) };
    ($runtime:expr, $route:ident, $($rest:tt)*) => { call!(@ RuntimeServiceClient, $runtime, $route, $($rest)*) };
    (@ $client:ident, $runtime:expr, $route:ident, $name:literal, $method:ident, $timeout:expr, $request:expr) => {
        $runtime.call(Route::$route, $name, $timeout, $request, |channel, request| async move {
            $client::new(channel).max_decoding_message_size(grpc_client::MAX_RESPONSE_BYTES).$method(request).await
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
            pleg_health: Arc::default(),
            timed_out_starts: watch::Sender::default(),
        })
    }

    /// Returns a client on the same connections. Its calls are not counted in [`Self::timed_out_starts`].
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, timed_out_starts: watch::Sender::default(), ..self.clone() }
    }

    /// How many calls that start a sandbox or a container have run out of time.
    pub fn timed_out_starts(&self) -> watch::Receiver<u32> {
        self.timed_out_starts.subscribe()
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
        let service =
            if matches!(route, Route::Images) { "runtime.v1.ImageService" } else { "runtime.v1.RuntimeService" };
        let mut span = Span::of_grpc_call(service, method);
        let call_on =
            |channel| grpc_client::call_within(timeout, request, |request| send(channel, span.propagate(request)));
        let response = match route {
            Route::Runtime => call_on(self.containers.clone()).await,
            Route::Images => call_on(self.images.clone()).await,
            Route::Detached => {
                let response = self.detached.call(call_on).await;
                if response.as_ref().is_err_and(|status| status.code() == Code::DeadlineExceeded) {
                    self.timed_out_starts.send_modify(|count| *count = count.saturating_add(1));
                }
                response
            }
        };
        if response.is_err() {
            span.mark_failed();
        }
        super::metrics::record(method, began.elapsed(), response.is_err());
        response.map_err(|status| Error { method, code: status.code(), message: status.message().to_owned() })
    }

    pub async fn version(&self) -> Result<cri::VersionResponse, Error> {
        let request = cri::VersionRequest { version: "0.1.0".into() };
        call!(self, Runtime, "Version", version, self.timeout.min(HEALTH_TIMEOUT), request).await
    }

    pub(super) async fn status(&self, verbose: bool) -> Result<cri::StatusResponse, Error> {
        call!(self, Runtime, "Status", status, HEALTH_TIMEOUT, cri::StatusRequest { verbose }).await
    }

    /// Returns `None` if the runtime is too old to report its driver.
    pub async fn cgroup_driver(&self) -> Result<Option<CgroupDriver>, Error> {
        let request = cri::RuntimeConfigRequest {};
        let response = match call!(self, Runtime, "RuntimeConfig", runtime_config, self.timeout, request).await {
            Err(error) if error.code == Code::Unimplemented => return Ok(None),
            other => other?,
        };
        Ok(response.linux.map(|linux| match linux.cgroup_driver() {
            cri::CgroupDriver::Systemd => CgroupDriver::Systemd,
            cri::CgroupDriver::Cgroupfs => CgroupDriver::Cgroupfs,
        }))
    }

    pub async fn set_pod_cidr(&self, cidrs: &str) -> Result<(), Error> {
        let network_config = Some(cri::NetworkConfig { pod_cidr: cidrs.into() });
        let request = cri::UpdateRuntimeConfigRequest { runtime_config: Some(cri::RuntimeConfig { network_config }) };
        call!(self, Runtime, "UpdateRuntimeConfig", update_runtime_config, self.timeout, request).await.map(drop)
    }

    pub async fn run_sandbox(&self, config: cri::PodSandboxConfig, runtime_handler: String) -> Result<(), Error> {
        let request = cri::RunPodSandboxRequest { config: Some(config), runtime_handler };
        call!(self, Detached, "RunPodSandbox", run_pod_sandbox, 2 * self.timeout, request).await.map(drop)
    }

    /// A sandbox that is gone is no error.
    pub async fn stop_sandbox(&self, id: &str) -> Result<(), Error> {
        let request = cri::StopPodSandboxRequest { pod_sandbox_id: id.into() };
        unless_not_found(call!(self, Runtime, "StopPodSandbox", stop_pod_sandbox, self.timeout, request).await)
            .map(drop)
    }

    /// A sandbox that is gone is no error.
    pub async fn remove_sandbox(&self, id: &str) -> Result<(), Error> {
        let request = cri::RemovePodSandboxRequest { pod_sandbox_id: id.into() };
        unless_not_found(call!(self, Runtime, "RemovePodSandbox", remove_pod_sandbox, self.timeout, request).await)
            .map(drop)
    }

    /// The sandboxes of one pod, or of all.
    pub async fn list_sandboxes(&self, pod_uid: Option<&str>) -> Result<Vec<cri::PodSandbox>, Error> {
        let filter = Some(cri::PodSandboxFilter { label_selector: selector(pod_uid) });
        let request = cri::ListPodSandboxRequest { filter };
        Ok(call!(self, Runtime, "ListPodSandbox", list_pod_sandbox, self.timeout, request).await?.items)
    }

    /// Returns `None` if the sandbox is gone.
    pub async fn sandbox_status(
        &self,
        id: &str,
        verbose: bool,
    ) -> Result<Option<cri::PodSandboxStatusResponse>, Error> {
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose };
        unless_not_found(call!(self, Runtime, "PodSandboxStatus", pod_sandbox_status, self.timeout, request).await)
    }

    /// Returns the container's id.
    pub async fn create_container(&self, request: cri::CreateContainerRequest) -> Result<String, Error> {
        Ok(call!(self, Detached, "CreateContainer", create_container, self.timeout, request).await?.container_id)
    }

    pub async fn start_container(&self, id: &str) -> Result<(), Error> {
        let request = cri::StartContainerRequest { container_id: id.into() };
        call!(self, Detached, "StartContainer", start_container, self.timeout, request).await.map(drop)
    }

    /// The call gets `timeout`, or the usual time if that is longer.
    pub async fn checkpoint_container(&self, id: &str, location: &str, timeout: Duration) -> Result<(), Error> {
        let timeout = timeout.max(self.timeout);
        let request = cri::CheckpointContainerRequest {
            container_id: id.into(),
            location: location.into(),
            timeout: timeout.as_secs().cast_signed(),
        };
        call!(self, Runtime, "CheckpointContainer", checkpoint_container, timeout, request).await.map(drop)
    }

    /// A container that is gone is no error.
    pub async fn stop_container(&self, id: &str, grace_seconds: u32) -> Result<(), Error> {
        let timeout = self.timeout + Duration::from_secs(grace_seconds.into());
        let request = cri::StopContainerRequest { container_id: id.into(), timeout: grace_seconds.into() };
        unless_not_found(call!(self, Runtime, "StopContainer", stop_container, timeout, request).await).map(drop)
    }

    /// A container that has ended meanwhile is no error.
    pub async fn update_container(&self, id: &str, resources: cri::LinuxContainerResources) -> Result<(), Error> {
        let request = cri::UpdateContainerResourcesRequest { container_id: id.into(), linux: Some(resources) };
        let update =
            call!(self, Runtime, "UpdateContainerResources", update_container_resources, self.timeout, request);
        unless_not_found(update.await).map(drop)
    }

    pub async fn reopen_log(&self, id: &str) -> Result<(), Error> {
        let request = cri::ReopenContainerLogRequest { container_id: id.into() };
        call!(self, Runtime, "ReopenContainerLog", reopen_container_log, self.timeout, request).await.map(drop)
    }

    /// The statistics of the containers of one pod, or of all.
    pub async fn list_container_stats(&self, pod_uid: Option<&str>) -> Result<Vec<cri::ContainerStats>, Error> {
        let filter = Some(cri::ContainerStatsFilter { label_selector: selector(pod_uid) });
        let request = cri::ListContainerStatsRequest { filter };
        Ok(call!(self, Runtime, "ListContainerStats", list_container_stats, self.timeout, request).await?.stats)
    }

    /// A container that is gone is no error.
    pub async fn remove_container(&self, id: &str) -> Result<(), Error> {
        let request = cri::RemoveContainerRequest { container_id: id.into() };
        unless_not_found(call!(self, Runtime, "RemoveContainer", remove_container, self.timeout, request).await)
            .map(drop)
    }

    /// The containers of one pod, or of all.
    pub async fn list_containers(&self, pod_uid: Option<&str>) -> Result<Vec<cri::Container>, Error> {
        let filter = Some(cri::ContainerFilter { label_selector: selector(pod_uid) });
        let request = cri::ListContainersRequest { filter };
        Ok(call!(self, Runtime, "ListContainers", list_containers, self.timeout, request).await?.containers)
    }

    /// Returns `None` if the container is gone.
    pub async fn container_status(
        &self,
        id: &str,
        verbose: bool,
    ) -> Result<Option<cri::ContainerStatusResponse>, Error> {
        let request = cri::ContainerStatusRequest { container_id: id.into(), verbose };
        unless_not_found(call!(self, Runtime, "ContainerStatus", container_status, self.timeout, request).await)
    }

    /// Without `timeout_seconds`, the command may run until the caller gives up.
    pub async fn exec_sync(
        &self,
        id: &str,
        cmd: Vec<String>,
        timeout_seconds: Option<u32>,
    ) -> Result<cri::ExecSyncResponse, Error> {
        let timeout =
            timeout_seconds.map_or(Duration::MAX, |seconds| self.timeout + Duration::from_secs(seconds.into()));
        let request =
            cri::ExecSyncRequest { container_id: id.into(), cmd, timeout: timeout_seconds.unwrap_or(0).into() };
        call!(self, Runtime, "ExecSync", exec_sync, timeout, request).await
    }

    /// Returns a URL that is good for one stream.
    pub async fn exec(&self, request: cri::ExecRequest) -> Result<String, Error> {
        Ok(call!(self, Runtime, "Exec", exec, self.timeout, request).await?.url)
    }

    /// Returns a URL that is good for one stream.
    pub async fn attach(&self, request: cri::AttachRequest) -> Result<String, Error> {
        Ok(call!(self, Runtime, "Attach", attach, self.timeout, request).await?.url)
    }

    /// Returns a URL that is good for one stream.
    pub async fn port_forward(&self, request: cri::PortForwardRequest) -> Result<String, Error> {
        Ok(call!(self, Runtime, "PortForward", port_forward, self.timeout, request).await?.url)
    }

    pub async fn images(&self) -> Result<Vec<cri::Image>, Error> {
        Ok(call!(self, Images, "ListImages", list_images, self.timeout, cri::ListImagesRequest {}).await?.images)
    }

    /// Returns `None` if the node does not have the image.
    pub async fn image_status(&self, image: cri::ImageSpec) -> Result<Option<cri::Image>, Error> {
        let request = cri::ImageStatusRequest { image: Some(image) };
        Ok(call!(self, Images, "ImageStatus", image_status, self.timeout, request).await?.image)
    }

    /// Returns the image's id.
    pub async fn pull_image(&self, request: cri::PullImageRequest) -> Result<String, Error> {
        Ok(call!(self, Images, "PullImage", pull_image, PULL_TIMEOUT, request).await?.image_ref)
    }

    pub async fn remove_image(&self, id: &str) -> Result<(), Error> {
        let request =
            cri::RemoveImageRequest { image: Some(cri::ImageSpec { image: id.into(), ..Default::default() }) };
        call!(self, Images, "RemoveImage", remove_image, self.timeout, request).await.map(drop)
    }

    pub async fn image_fs_info(&self) -> Result<ImageFsInfo, Error> {
        let found = call!(self, Images, "ImageFsInfo", image_fs_info, self.timeout, cri::ImageFsInfoRequest {}).await?;
        let missing = || Error { method: "ImageFsInfo", code: Code::Unknown, message: "it names no filesystem".into() };
        let images = found.image_filesystems.first().ok_or_else(missing)?;
        let layers = found.container_filesystems.first().unwrap_or(images);
        let path = |usage: &cri::FilesystemUsage| usage.fs_id.clone().unwrap_or_default().mountpoint.into();
        Ok(ImageFsInfo {
            images: path(images),
            layers: path(layers),
            used_by_images: images.used(),
            used_by_layers: layers.used(),
        })
    }
}

/// Repeats a call until it succeeds. It is for calls that keelet cannot start without, while the runtime restarts.
pub async fn with_retries<T, F: Future<Output = Result<T, Error>>>(call: impl Fn() -> F) -> T {
    loop {
        match call().await {
            Ok(response) => return response,
            Err(error) => tracing::warn!(%error, "waiting for the container runtime"),
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

fn selector(pod_uid: Option<&str>) -> BTreeMap<String, String> {
    pod_uid.map(|uid| (POD_UID.to_owned(), uid.to_owned())).into_iter().collect()
}

fn unless_not_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code == Code::NotFound => Ok(None),
        other => other.map(Some),
    }
}
