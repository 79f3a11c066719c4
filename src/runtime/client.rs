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
use tonic::{Code, Status};

use super::detached_connection::Custody;
use super::labels::POD_UID;
use super::relists::Relists;
use super::wire;
use super::wire::{Nothing, Text};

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
    custody: Arc<Custody>,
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

macro_rules! runtime {
    ($method:literal) => {
        concat!("/runtime.v1.RuntimeService/", $method)
    };
}

macro_rules! images {
    ($method:literal) => {
        concat!("/runtime.v1.ImageService/", $method)
    };
}

/// All other calls can simply be made again.
const MUST_OUTLIVE_US: [&str; 3] = [runtime!("RunPodSandbox"), runtime!("CreateContainer"), runtime!("StartContainer")];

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
        let custody = Arc::new(Custody::new(config.container_runtime_endpoint.trim_start_matches("unix://").into()));
        Ok(Self {
            containers,
            images,
            custody,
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

    async fn call<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: impl Message + 'static,
    ) -> Result<A, Error> {
        self.call_within(self.timeout, path, question).await
    }

    async fn call_within<A: Message + Default + 'static>(
        &self,
        timeout: Duration,
        path: &'static str,
        question: impl Message + 'static,
    ) -> Result<A, Error> {
        let method = path.rsplit('/').next().unwrap_or(path);
        let began = std::time::Instant::now();
        let ask = |channel| unary(channel, path, question, timeout);
        let answer = if MUST_OUTLIVE_US.contains(&path) {
            let answer = self.custody.guard(ask).await;
            if answer.as_ref().is_err_and(|status| status.code() == Code::DeadlineExceeded) {
                self.late_starts.send_modify(|count| *count = count.saturating_add(1));
            }
            answer
        } else {
            ask(if path.starts_with(images!("")) { &self.images } else { &self.containers }.clone()).await
        };
        super::metrics::record(method, began.elapsed(), answer.is_err());
        answer.map_err(|status| Error { method, code: status.code(), message: status.message().to_owned() })
    }

    /// A call that takes only an id, and whose aim is reached if the thing is gone.
    async fn dispose(&self, path: &'static str, id: &str) -> Result<(), Error> {
        unless_gone(self.call::<Nothing>(path, Text { value: id.into() }).await).map(drop)
    }

    pub async fn version(&self) -> Result<wire::Version, Error> {
        self.call_within(self.timeout.min(HEALTH_TIMEOUT), runtime!("Version"), Text { value: "0.1.0".into() }).await
    }

    pub(super) async fn health(&self, verbose: bool) -> Result<wire::Health, Error> {
        self.call_within(HEALTH_TIMEOUT, runtime!("Status"), wire::HealthQuery { verbose }).await
    }

    /// `None` if the runtime is too old to tell.
    pub async fn cgroup_driver(&self) -> Result<Option<CgroupDriver>, Error> {
        let settings: wire::Settings = match self.call(runtime!("RuntimeConfig"), Nothing {}).await {
            Err(error) if error.code == Code::Unimplemented => return Ok(None),
            other => other?,
        };
        Ok(settings.linux.map(|linux| match linux.cgroup_driver() {
            wire::settings::Driver::Systemd => CgroupDriver::Systemd,
            wire::settings::Driver::Cgroupfs => CgroupDriver::Cgroupfs,
        }))
    }

    pub async fn set_pod_cidr(&self, cidrs: &str) -> Result<(), Error> {
        let config = Some(wire::network_update::Config { pod_cidr: Some(Text { value: cidrs.into() }) });
        self.call::<Nothing>(runtime!("UpdateRuntimeConfig"), wire::NetworkUpdate { config }).await.map(drop)
    }

    pub async fn run_sandbox(&self, config: wire::SandboxConfig, handler: String) -> Result<(), Error> {
        let sandbox = wire::NewSandbox { config: Some(config), handler };
        self.call_within::<Nothing>(2 * self.timeout, runtime!("RunPodSandbox"), sandbox).await.map(drop)
    }

    pub async fn stop_sandbox(&self, id: &str) -> Result<(), Error> {
        self.dispose(runtime!("StopPodSandbox"), id).await
    }

    pub async fn remove_sandbox(&self, id: &str) -> Result<(), Error> {
        self.dispose(runtime!("RemovePodSandbox"), id).await
    }

    /// The sandboxes of one pod, or of all.
    pub async fn sandboxes(&self, pod_uid: Option<&str>) -> Result<Vec<wire::Sandbox>, Error> {
        let filter = Some(wire::sandbox_query::Filter { labels: selector(pod_uid) });
        Ok(self.call::<wire::Sandboxes>(runtime!("ListPodSandbox"), wire::SandboxQuery { filter }).await?.all)
    }

    pub async fn sandbox(&self, id: &str, verbose: bool) -> Result<Option<wire::SandboxReport>, Error> {
        unless_gone(self.call(runtime!("PodSandboxStatus"), wire::Lookup { id: id.into(), verbose }).await)
    }

    pub async fn create_container(&self, container: wire::NewContainer) -> Result<String, Error> {
        Ok(self.call::<Text>(runtime!("CreateContainer"), container).await?.value)
    }

    pub async fn start_container(&self, id: &str) -> Result<(), Error> {
        self.call::<Nothing>(runtime!("StartContainer"), Text { value: id.into() }).await.map(drop)
    }

    pub async fn stop_container(&self, id: &str, grace_seconds: u32) -> Result<(), Error> {
        let timeout = self.timeout + Duration::from_secs(grace_seconds.into());
        let stop = wire::Stop { id: id.into(), grace_seconds: grace_seconds.into() };
        unless_gone(self.call_within::<Nothing>(timeout, runtime!("StopContainer"), stop).await).map(drop)
    }

    /// A container that has ended meanwhile is no error.
    pub async fn update_container(&self, id: &str, resources: wire::Resources) -> Result<(), Error> {
        let update = wire::Update { id: id.into(), resources: Some(resources) };
        unless_gone(self.call::<Nothing>(runtime!("UpdateContainerResources"), update).await).map(drop)
    }

    pub async fn reopen_log(&self, id: &str) -> Result<(), Error> {
        self.call::<Nothing>(runtime!("ReopenContainerLog"), Text { value: id.into() }).await.map(drop)
    }

    /// Of the containers of one pod, or of all.
    pub async fn container_usage(&self, pod_uid: Option<&str>) -> Result<Vec<wire::ContainerUsage>, Error> {
        let filter = Some(wire::usage_query::Filter { labels: selector(pod_uid) });
        Ok(self.call::<wire::ContainerUsages>(runtime!("ListContainerStats"), wire::UsageQuery { filter }).await?.all)
    }

    pub async fn remove_container(&self, id: &str) -> Result<(), Error> {
        self.dispose(runtime!("RemoveContainer"), id).await
    }

    /// The containers of one pod, or of all.
    pub async fn containers(&self, pod_uid: Option<&str>) -> Result<Vec<wire::Container>, Error> {
        let filter = Some(wire::container_query::Filter { labels: selector(pod_uid) });
        Ok(self.call::<wire::Containers>(runtime!("ListContainers"), wire::ContainerQuery { filter }).await?.all)
    }

    pub async fn container(&self, id: &str, verbose: bool) -> Result<Option<wire::ContainerReport>, Error> {
        unless_gone(self.call(runtime!("ContainerStatus"), wire::Lookup { id: id.into(), verbose }).await)
    }

    /// Without `timeout_seconds`, the command may run until the caller gives up.
    pub async fn run_command(
        &self,
        id: &str,
        argv: Vec<String>,
        timeout_seconds: Option<u32>,
    ) -> Result<wire::CommandResult, Error> {
        let timeout =
            timeout_seconds.map_or(Duration::MAX, |seconds| self.timeout + Duration::from_secs(seconds.into()));
        let command =
            wire::Command { container_id: id.into(), argv, timeout_seconds: timeout_seconds.unwrap_or(0).into() };
        self.call_within(timeout, runtime!("ExecSync"), command).await
    }

    /// This and the next two return a URL that is good for one stream.
    pub async fn exec(&self, exec: wire::Exec) -> Result<String, Error> {
        Ok(self.call::<Text>(runtime!("Exec"), exec).await?.value)
    }

    pub async fn attach(&self, attach: wire::Attach) -> Result<String, Error> {
        Ok(self.call::<Text>(runtime!("Attach"), attach).await?.value)
    }

    pub async fn port_forward(&self, forward: wire::PortForward) -> Result<String, Error> {
        Ok(self.call::<Text>(runtime!("PortForward"), forward).await?.value)
    }

    pub async fn images(&self) -> Result<Vec<wire::Image>, Error> {
        Ok(self.call::<wire::Images>(images!("ListImages"), Nothing {}).await?.all)
    }

    pub async fn image(&self, name: wire::ImageName) -> Result<Option<wire::Image>, Error> {
        Ok(self.call::<wire::ImageReport>(images!("ImageStatus"), wire::ImageQuery { name: Some(name) }).await?.image)
    }

    /// Returns the image's id.
    pub async fn pull(&self, pull: wire::Pull) -> Result<String, Error> {
        Ok(self.call_within::<Text>(PULL_TIMEOUT, images!("PullImage"), pull).await?.value)
    }

    pub async fn remove_image(&self, id: &str) -> Result<(), Error> {
        let name = Some(wire::ImageName { image: id.into(), ..Default::default() });
        self.call::<Nothing>(images!("RemoveImage"), wire::ImageQuery { name }).await.map(drop)
    }

    pub async fn image_store(&self) -> Result<ImageStore, Error> {
        let found: wire::ImageFilesystems = self.call(images!("ImageFsInfo"), Nothing {}).await?;
        let missing = || Error { method: "ImageFsInfo", code: Code::Unknown, message: "it names no filesystem".into() };
        let images = found.images.first().ok_or_else(missing)?;
        let layers = found.layers.first().unwrap_or(images);
        let path = |disk: &wire::DiskUsage| disk.mount_point.clone().unwrap_or_default().value.into();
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
