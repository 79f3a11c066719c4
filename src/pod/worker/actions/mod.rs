//! Carries out a worker's operations on the runtime and the node. Each file here has one of them.

mod markers;
mod pull_images;
mod remove_container;
mod remove_pod;
mod resize_pod;
mod run_sandbox;
mod start_container;
mod stop_container;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use keelet_config::Feature;
use keelet_model::{Container, Pod};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::effect::{Operation, Termination};
use super::start_latency::PullTime;
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::client::objects::Reader;
use crate::flow_control::{BackOff, ConcurrencyLimiter};
use crate::images::ImageManager;
use crate::images::early_pulls::EarlyPulls;
use crate::pod::WaitingReason;
use crate::pod::probe::handler::HandlerTarget;
use crate::pod::spec::ConfigGenerator;
use crate::runtime::Runtime;
use crate::volume::VolumeManager;

/// What it takes to start and to remove sandboxes and containers.
pub struct PodRuntime {
    cri: Runtime,
    pub(super) generator: Arc<ConfigGenerator>,
    images: Arc<ImageManager>,
    pub(super) volumes: Arc<VolumeManager>,
    /// The runtime gets through a burst sooner if it makes a few sandboxes at a time.
    sandbox_queue: ConcurrencyLimiter,
}

impl PodRuntime {
    pub fn new(
        cri: Runtime,
        generator: Arc<ConfigGenerator>,
        images: Arc<ImageManager>,
        volumes: Arc<VolumeManager>,
    ) -> Self {
        // A pod network that is slow to answer still gets three for each CPU and second, about as many as a CPU can
        // start.
        let cpus = usize::try_from(generator.machine.cpus).unwrap_or(1);
        let sandbox_queue = ConcurrencyLimiter::new(3 * cpus, Duration::from_secs(1));
        Self { cri, generator, images, volumes, sandbox_queue }
    }

    pub(super) fn cri(&self) -> &Runtime {
        &self.cri
    }
}

/// Acts for one pod, as that pod was when the operation began.
pub struct ActionRunner {
    pub runtime: Arc<PodRuntime>,
    pub pod: Arc<Pod>,
    pub events: EventRecorder,
    /// The ConfigMaps and Secrets that the pod refers to.
    pub objects: Arc<Reader>,
    pub pod_ips: Vec<IpAddr>,
    pub early_pulls: Arc<EarlyPulls>,
    pub pull_time: Arc<PullTime>,
    pub termination: watch::Receiver<Termination>,
}

impl ActionRunner {
    /// Each kind of operation is boxed apart, so that none reserves the room of the largest.
    pub fn run(self, operation: Operation, cancel: CancellationToken) -> BoxFuture<'static, Result<(), WaitingReason>> {
        match operation {
            Operation::RunSandbox { attempt, handler } => {
                async move { self.run_sandbox(attempt, handler).await }.boxed()
            }
            Operation::StartContainer(request) => async move { self.start(*request, &cancel).await }.boxed(),
            Operation::Resize(change) => async move { self.resize(*change).await }.boxed(),
            Operation::StopContainer { instance, reason, after } => {
                async move { self.stop(&instance, reason, &after).await }.map(Ok).boxed()
            }
            Operation::Reset { ids } => async move { self.mark_reset(&ids).await }.map(Ok).boxed(),
            Operation::RemoveContainer(instance) => async move { self.remove(&instance).await }.map(Ok).boxed(),
            Operation::StopSandbox { id } => {
                let stop = async move {
                    self.retry_until_done(WaitReason::Teardown, "StopPodSandbox", || self.runtime.cri.stop_sandbox(&id))
                        .await
                };
                stop.map(Ok).boxed()
            }
            Operation::RemoveSandbox { id } => {
                let remove = async move {
                    self.retry_until_done(WaitReason::Teardown, "RemovePodSandbox", || {
                        self.runtime.cri.remove_sandbox(&id)
                    })
                    .await
                };
                remove.map(Ok).boxed()
            }
        }
    }

    /// The container, as probes and hooks reach it.
    pub fn target(&self, id: &str, container: &Container) -> HandlerTarget {
        let config = &self.runtime.generator.config;
        HandlerTarget {
            runtime: self.runtime.cri.clone(),
            objects: self.objects.clone(),
            id: id.into(),
            container: container.clone(),
            pod_ip: self.pod_ips.first().copied(),
            exec_timeout_fails: config.is_enabled(Feature::ExecProbeTimeout),
            release: config.release(),
        }
    }

    /// Repeats a step of a teardown until it succeeds, since there is no way around it. `what` continues "waiting for".
    async fn retry_until_done<E: ToString, F: Future<Output = Result<(), E>>>(
        &self,
        reason: WaitReason,
        what: &str,
        step: impl Fn() -> F,
    ) {
        let mut back_off = BackOff::new(Duration::from_millis(100), Duration::from_secs(10));
        let mut last_problem = None;
        let wait = self.events.waiting_for(reason, what);
        while let Some(problem) = step().await.err().map(|error| error.to_string()) {
            wait.set_cause(Some(&problem));
            if last_problem.as_ref() != Some(&problem) {
                warn!(pod = %self.pod, uid = self.pod.meta.uid, problem, "still waiting for {what}");
                // An orphan that is known only by its UID has no object to record an event on.
                if !self.pod.meta.name.is_empty() {
                    self.events.warning("FailedKillPod", format!("Still waiting for {what}: {problem}"));
                }
            }
            last_problem = Some(problem);
            back_off.wait().await;
        }
    }

    /// The link in `/var/log/containers`. Its name is cut to the 255 bytes that a file's name may have.
    fn log_link(&self, container: &str, id: &str) -> PathBuf {
        let stem = format!("{}_{}_{container}-{id}", self.pod.meta.name, self.pod.meta.namespace).replace('/', "");
        let name = format!("{}.log", &stem[..stem.floor_char_boundary(251)]);
        self.runtime.generator.config.paths.container_logs.join(name)
    }
}
