//! Starts a container: ensures its image, creates it, starts it and runs its postStart hook.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keelet_host::{IoContext, blocking, files};
use keelet_model::Container;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::ActionRunner;
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::flow_control::BackOff;
use crate::pod::metrics;
use crate::pod::observed_state::{Instance, InstanceState, Marker, Sandbox};
use crate::pod::probe::handler::HandlerError;
use crate::pod::spec::{self, ContainerInputs, sandbox};
use crate::pod::waiting_reason::{CONFIG_ERROR, WaitingReason};
use crate::pod::worker::effect::StartRequest;
use crate::pod::worker::plan::StopReason;
use crate::{images, runtime};

impl ActionRunner {
    /// `cancel` ends a wait for an image or a hook, which is no error. Calls that change the runtime are seen through.
    pub async fn start(&self, request: StartRequest, cancel: &CancellationToken) -> Result<(), WaitingReason> {
        let Some((role, container)) = self.pod.container(&request.start.name) else { return Ok(()) };
        let events = self.events.about_container(role, &container.name);
        let container_type = metrics::container_type(role);
        let image_volumes = container.volume_mounts.iter().filter(|mount| self.pod.image_volume(&mount.name).is_some());
        let image_volumes = image_volumes.count() as u64;
        metrics::STARTED_CONTAINERS.with(&[container_type]).inc();
        metrics::IMAGE_VOLUMES_REQUESTED.with(&[]).inc_by(image_volumes);
        let outcome = self.try_start(request, container, events, cancel).await;
        match &outcome {
            Ok(()) => metrics::IMAGE_VOLUMES_MOUNTED.with(&[]).inc_by(image_volumes),
            Err(failure) => {
                metrics::STARTED_CONTAINERS_ERRORS.with(&[container_type, failure.reason]).inc();
                metrics::IMAGE_VOLUMES_ERRORS.with(&[]).inc_by(image_volumes);
            }
        }
        outcome
    }

    async fn try_start(
        &self,
        request: StartRequest,
        container: &Container,
        events: EventRecorder,
        cancel: &CancellationToken,
    ) -> Result<(), WaitingReason> {
        let Some((id, attempt)) =
            self.create(&request, &events, cancel).await.map_err(|why| self.record_failure(&events, why))?
        else {
            return Ok(());
        };

        if !request.start.is_running {
            if container.lifecycle.post_start.is_some() {
                self.mark(&id, Marker::PostStart).await;
            }
            let log_dir = sandbox::log_dir(&self.runtime.generator.config.paths, &self.pod);
            let log = log_dir.join(format!("{}/{attempt}.log", container.name));
            let link = self.log_link(&container.name, &id);
            let call = self.start_container(&id, request.start.resume.is_some());
            let call =
                events.during(WaitReason::ContainerRuntime, format!("StartContainer for {}", container.name), call);
            let (started, linked) = tokio::join!(call, blocking(move || relink(&log, &link)));
            if let Err(error) = linked {
                warn!(pod = %self.pod, %error, "log collectors may miss this container");
            }
            started.map_err(|error| {
                self.record_failure(&events, WaitingReason::new("RunContainerError", error.message))
            })?;
            events.normal("Started", format!("Started container {}", container.name));
        }
        if container.lifecycle.post_start.is_none() && !request.start.is_running {
            return Ok(());
        }
        self.post_start(id, container, &events, cancel).await
    }

    /// A hook that is cut short keeps its marker, so the container does not count as started.
    async fn post_start(
        &self,
        id: String,
        container: &Container,
        events: &EventRecorder,
        cancel: &CancellationToken,
    ) -> Result<(), WaitingReason> {
        let hook = async {
            if let Some(hook) = &container.lifecycle.post_start {
                let target = self.target(&id, container);
                events
                    .during(
                        WaitReason::Hook,
                        format!("the postStart hook of {}", container.name),
                        target.run_hook(hook),
                    )
                    .await?;
            }
            let what = format!("the record that the postStart hook of {} has run", container.name);
            self.retry_until_done(WaitReason::Hook, &what, || self.unmark(&id, Marker::PostStart)).await;
            Ok::<_, HandlerError>(())
        };
        let Some(Err(problem)) = cancel.run_until_cancelled(hook).await else { return Ok(()) };
        // A hook's output may hold secrets, and events are more widely readable than the pod.
        events.warning("FailedPostStartHook", "PostStartHook failed");
        let instance = Instance {
            id,
            name: container.name.clone(),
            state: InstanceState::Running(jiff::Timestamp::now()),
            ..Instance::default()
        };
        self.stop(&instance, StopReason::PostStartFailed, &[]).await;
        Err(WaitingReason::new("PostStartHookError", self.objects.redact(problem.to_string())))
    }

    /// A container that is resumed may be starting already, because the previous keelet process asked for that.
    async fn start_container(&self, id: &str, is_resumed: bool) -> Result<(), runtime::Error> {
        let cri = &self.runtime.cri;
        let mut back_off = BackOff::new(Duration::from_millis(20), Duration::from_secs(1));
        loop {
            let Err(error) = cri.start_container(id).await else { return Ok(()) };
            if !is_resumed {
                return Err(error);
            }
            match cri.container_status(id, false).await?.and_then(|report| report.status) {
                Some(status) if status.started_at > 0 => return Ok(()),
                Some(_) if error.message.contains("already in starting state") => back_off.wait().await,
                _ => return Err(error),
            }
        }
    }

    /// Records the event. Secrets' values are hidden first, since the runtime's message may quote a command.
    fn record_failure(&self, events: &EventRecorder, waiting_reason: WaitingReason) -> WaitingReason {
        let reason = waiting_reason.reason;
        let is_about_image = waiting_reason.is_about_image();
        let message = self.objects.redact(waiting_reason.message);
        // The image's own events have given the details.
        events.warning("Failed", format!("Error: {}", if is_about_image { reason } else { &message }));
        WaitingReason { reason, message }
    }

    /// Pulls the images that the container mounts as `pull` would its own, and returns them by volume name.
    async fn ensure_volume_images(
        &self,
        container: &Container,
        pull: images::ImageRequest<'_>,
    ) -> Result<BTreeMap<String, runtime::cri::ImageSpec>, images::ImageError> {
        let mut specs = BTreeMap::new();
        for mount in &container.volume_mounts {
            let Some(volume) = self.pod.image_volume(&mount.name).filter(|_| !specs.contains_key(&mount.name)) else {
                continue;
            };
            let pull = images::ImageRequest { image: &volume.reference, pull_policy: volume.pull_policy, ..pull };
            let ensure = Box::pin(self.runtime.images.ensure_exists(pull));
            let image = pull.events.during(WaitReason::Image, format!("image {}", volume.reference), ensure).await?;
            let user_specified_image = volume.reference.clone();
            specs.insert(
                mount.name.clone(),
                runtime::cri::ImageSpec { user_specified_image, ..pull.image_spec(image.id) },
            );
        }
        Ok(specs)
    }

    /// Returns the container's id and attempt, or `None` if it was cancelled.
    async fn create(
        &self,
        request: &StartRequest,
        events: &EventRecorder,
        cancel: &CancellationToken,
    ) -> Result<Option<(String, u32)>, WaitingReason> {
        let Self { runtime, pod, pod_ips, .. } = self;
        let start = &request.start;
        let Some((role, container)) = pod.container(&start.name) else { return Ok(None) };
        let config_error = |error: spec::Error| WaitingReason::new(CONFIG_ERROR, error);
        let log_dir = sandbox::log_dir(&runtime.generator.config.paths, pod).join(&container.name);
        let first_free =
            blocking(move || files::make_dirs(&log_dir, 0o755).and_then(|()| first_free_attempt(&log_dir))).await;
        let attempt = start.attempt.unwrap_or(first_free.map_err(|error| config_error(error.into()))?);
        if let Some(id) = &start.resume {
            return Ok(Some((id.clone(), attempt)));
        }

        let Sandbox { id: sandbox_id, handler, .. } = &request.sandbox;
        let sandbox = &sandbox::build(&runtime.generator, pod, request.sandbox.attempt, handler)
            .await
            .map_err(config_error)?
            .config;
        let objects = &*self.objects;
        let backing_off_from = request.pull_backing_off_from.as_deref();
        let image = async {
            if !pod.is_static() {
                events.during(WaitReason::ApiServer, "the list of Services", runtime.generator.services.listed()).await;
            }
            let image = &container.image;
            let pull_policy = container.image_pull_policy;
            let pull = images::ImageRequest {
                pod,
                image,
                pull_policy,
                sandbox,
                secrets: objects,
                events,
                early_pulls: &self.early_pulls,
                backing_off_from,
            };
            let _pulling = self.pull_time.measure();
            let volume_images = self.ensure_volume_images(container, pull).await?;
            let image =
                events.during(WaitReason::Image, format!("image {image}"), runtime.images.ensure_exists(pull)).await?;
            Ok::<_, images::ImageError>((image, volume_images))
        };
        let Some((image, volume_images)) = cancel.run_until_cancelled(image).await.transpose()? else {
            return Ok(None);
        };
        if !container.target_container_name.is_empty() && request.target_id.is_none() {
            return Err(WaitingReason::new(
                CONFIG_ERROR,
                format!("the target container {} is not running", container.target_container_name),
            ));
        }
        let features = runtime.generator.runtime_health.borrow().features_of(handler);
        let back_off = start.back_off;
        let volumes = &request.volumes;
        let target_id = request.target_id.clone();
        let inputs = ContainerInputs {
            generator: &runtime.generator,
            pod,
            role,
            container,
            attempt,
            back_off,
            image: &image,
            volume_images: &volume_images,
            sandbox,
            features,
            pod_ips,
            volumes,
            objects,
            target_id,
            cancel,
        };
        let config = match events
            .during(
                WaitReason::ContainerConfig,
                format!("the environment and devices of {}", start.name),
                inputs.build(),
            )
            .await
        {
            _ if cancel.is_cancelled() => return Ok(None),
            built => built.map_err(config_error)?,
        };

        let message_file = config.mounts.last().map(|mount| PathBuf::from(&mount.host_path));
        let request = runtime::cri::CreateContainerRequest {
            pod_sandbox_id: sandbox_id.clone(),
            config: Some(config),
            sandbox_config: Some(sandbox.clone()),
        };
        match events
            .during(
                WaitReason::ContainerRuntime,
                format!("CreateContainer for {}", start.name),
                runtime.cri.create_container(request),
            )
            .await
        {
            Ok(id) => {
                events.normal("Created", format!("Created container: {}", container.name));
                Ok(Some((id, attempt)))
            }
            // After a timeout the container may exist, and need the file.
            Err(error) if error.code != tonic::Code::Unknown => {
                Err(WaitingReason::new("CreateContainerError", error.message))
            }
            Err(error) => {
                drop(blocking(move || message_file.map(|file| files::remove_file(&file))).await);
                Err(WaitingReason::new("CreateContainerError", error.message))
            }
        }
    }
}

fn relink(log: &Path, link: &Path) -> io::Result<()> {
    files::remove_file(link)?;
    std::os::unix::fs::symlink(log, link).on("link", link)
}

/// Logs outlive a runtime that has lost its state, and a new instance must not write into an old one's.
fn first_free_attempt(log_dir: &Path) -> io::Result<u32> {
    let attempts =
        files::names_in(log_dir)?.into_iter().filter_map(|name| name.split_once(".log")?.0.parse::<u32>().ok());
    Ok(attempts.max().map_or(0, |last| last.saturating_add(1)))
}
