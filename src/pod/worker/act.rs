//! The actions of a plan that make or remove things. Each runs as a task of its own.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use keelet_host::{IoContext, blocking, files};
use keelet_model::{Container, Pod};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::markers::Marker;
use super::observe::{Run, RunState, Sandbox};
use super::plan::{Cause, Start};
use super::stop::WindDown;
use crate::client::events::EventRecorder;
use crate::client::objects::Reader;
use crate::flow_control::BackOff;
use crate::pod::probe::handler::Target;
use crate::pod::spec::container::Recipe;
use crate::pod::spec::sandbox;
use crate::pod::{Shared, WaitingReason, spec};
use crate::runtime::rotated;
use crate::volume::MountedVolumes;
use crate::{images, runtime};

pub const CONFIG_ERROR: &str = "CreateContainerConfigError";

/// What every action needs: the pod as it was when the action began.
pub struct Job {
    pub shared: Arc<Shared>,
    pub pod: Arc<Pod>,
    pub events: EventRecorder,
    pub objects: Arc<Reader>,
    pub pod_ips: Vec<IpAddr>,
    pub wind_down: watch::Receiver<WindDown>,
}

/// What only the start of a container needs.
pub struct Launch {
    pub start: Start,
    pub sandbox: Sandbox,
    pub volumes: MountedVolumes,
    pub target_id: Option<String>,
    pub pull_backing_off_from: Option<String>,
    /// Ends a wait for an image or a hook. The calls that change the runtime are always seen through.
    pub cancel: CancellationToken,
}

impl Job {
    /// A pod that has had a sandbox keeps its `handler`, so that a new one needs no API server.
    pub async fn run_sandbox(&self, attempt: u32, handler: Option<String>) -> Result<(), WaitingReason> {
        if attempt > 0 {
            self.events.normal("SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
        }
        self.try_run_sandbox(attempt, handler).await.map_err(|error| {
            self.events.warning("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {error}"));
            WaitingReason::new("CreatePodSandboxError", error)
        })
    }

    async fn try_run_sandbox(&self, attempt: u32, handler: Option<String>) -> Result<(), spec::Error> {
        let Self { shared, pod, events, .. } = self;
        // The pod's directory comes first and goes last, so that it leads to whatever a crash leaves behind.
        let pod_dir = shared.config.paths.pod(&pod.meta.uid);
        let log_dir = sandbox::log_dir(&shared.config.paths, pod);
        blocking(move || {
            ["volumes", "plugins"].iter().try_for_each(|name| files::make_dirs(&pod_dir.join(name), 0o750))?;
            files::make_dirs(&log_dir, 0o755)
        })
        .await?;
        let handler = match handler {
            Some(handler) => handler,
            None => sandbox::handler(shared, pod).await?,
        };
        let sandbox = sandbox::build(shared, pod, attempt, &handler).await?;
        sandbox.warnings.iter().for_each(|(reason, message)| self.events.warning(reason, message));
        shared.cpus.save().await?;
        events.during("its cgroup", shared.cgroups.create_for(pod, shared.resource_calculator.pod(pod))).await?;
        let call = shared.new_sandboxes.clone().join(shared.runtime.run_sandbox(sandbox.config, handler));
        events.during("RunPodSandbox", call).await.map_err(|error| spec::Error::Invalid(error.message))
    }

    /// `Ok` also if it was cancelled.
    pub async fn start(&self, launch: Launch) -> Result<(), WaitingReason> {
        let Some((role, container)) = self.pod.container(&launch.start.name) else { return Ok(()) };
        let events = self.events.about_container(role, &container.name);
        let Some((id, attempt)) = self.create(&launch, &events).await.map_err(|why| self.tell(&events, why))? else {
            return Ok(());
        };

        if !launch.start.is_running {
            if container.lifecycle.post_start.is_some() {
                self.mark(&id, Marker::PostStart).await;
            }
            let log_dir = sandbox::log_dir(&self.shared.config.paths, &self.pod);
            let log = log_dir.join(format!("{}/{attempt}.log", container.name));
            let link = self.log_link(&container.name, &id);
            let call = self.start_container(&id, launch.start.resume.is_some());
            let call = events.during(format!("StartContainer for {}", container.name), call);
            let (started, linked) = tokio::join!(call, blocking(move || relink(&log, &link)));
            if let Err(error) = linked {
                warn!(pod = %self.pod, %error, "log collectors may miss this container");
            }
            started.map_err(|error| self.tell(&events, WaitingReason::new("RunContainerError", error.message)))?;
            events.normal("Started", format!("Started container {}", container.name));
        }
        if container.lifecycle.post_start.is_none() && !launch.start.is_running {
            return Ok(());
        }
        self.post_start(id, container, &events, &launch.cancel).await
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
                events.during(format!("the postStart hook of {}", container.name), target.hook(hook)).await?;
            }
            let what = format!("the record that the postStart hook of {} has run", container.name);
            self.persist(&what, || self.unmark(&id, Marker::PostStart)).await;
            Ok(())
        };
        let Some(Err(problem)) = cancel.run_until_cancelled(hook).await else { return Ok(()) };
        // A hook's output may hold secrets, and events are more widely readable than the pod.
        events.warning("FailedPostStartHook", "PostStartHook failed");
        let run = Run {
            id,
            name: container.name.clone(),
            state: RunState::Running(jiff::Timestamp::now()),
            ..Run::default()
        };
        self.stop(&run, Cause::PostStartFailed, &[]).await;
        Err(WaitingReason::new("PostStartHookError", self.objects.conceal(problem)))
    }

    /// A container that is resumed may be starting already, at the word of the process before this one.
    async fn start_container(&self, id: &str, is_resumed: bool) -> Result<(), runtime::Error> {
        let runtime = &self.shared.runtime;
        let mut pace = BackOff::new(Duration::from_millis(20), Duration::from_secs(1));
        loop {
            let Err(error) = runtime.start_container(id).await else { return Ok(()) };
            if !is_resumed {
                return Err(error);
            }
            match runtime.container(id, false).await?.and_then(|report| report.status) {
                Some(status) if status.started_at > 0 => return Ok(()),
                Some(_) if error.message.contains("already in starting state") => pace.wait().await,
                _ => return Err(error),
            }
        }
    }

    /// Makes an event of it. The runtime's words may quote a command that holds a Secret's value.
    fn tell(&self, events: &EventRecorder, obstacle: WaitingReason) -> WaitingReason {
        let reason = obstacle.reason;
        let message = self.objects.conceal(obstacle.message);
        // The image's own events have given the details.
        events.warning("Failed", format!("Error: {}", if reason.contains("Image") { reason } else { &message }));
        WaitingReason { reason, message }
    }

    /// The container's id and attempt, unless cancelled.
    async fn create(&self, launch: &Launch, events: &EventRecorder) -> Result<Option<(String, u32)>, WaitingReason> {
        let Self { shared, pod, pod_ips, .. } = self;
        let start = &launch.start;
        let Some((role, container)) = pod.container(&start.name) else { return Ok(None) };
        let config_error = |error: spec::Error| WaitingReason::new(CONFIG_ERROR, error);
        let log_dir = sandbox::log_dir(&shared.config.paths, pod).join(&container.name);
        let first_free =
            blocking(move || files::make_dirs(&log_dir, 0o755).and_then(|()| first_free_attempt(&log_dir))).await;
        let attempt = start.attempt.unwrap_or(first_free.map_err(|error| config_error(error.into()))?);
        if let Some(id) = &start.resume {
            return Ok(Some((id.clone(), attempt)));
        }

        let Sandbox { id: sandbox_id, handler, .. } = &launch.sandbox;
        let sandbox = &sandbox::build(shared, pod, launch.sandbox.attempt, handler).await.map_err(config_error)?.config;
        let objects = &*self.objects;
        let backing_off_from = launch.pull_backing_off_from.as_deref();
        let image = async {
            if !pod.is_static() {
                events.during("the list of Services", shared.services.listed()).await;
            }
            let request = images::Request { pod, container, sandbox, secrets: objects, events, backing_off_from };
            events.during(format!("image {}", container.image), shared.images.ensure(request)).await
        };
        let Some(image) = launch.cancel.run_until_cancelled(image).await.transpose()? else { return Ok(None) };
        if !container.target_container_name.is_empty() && launch.target_id.is_none() {
            return Err(WaitingReason::new(
                CONFIG_ERROR,
                format!("the target container {} is not running", container.target_container_name),
            ));
        }
        let features = shared.runtime_health.borrow().features_of(handler);
        let back_off = start.back_off;
        let volumes = &launch.volumes;
        let target_id = launch.target_id.clone();
        let recipe = Recipe {
            shared,
            pod,
            role,
            container,
            attempt,
            back_off,
            image: &image,
            sandbox,
            features,
            pod_ips,
            volumes,
            objects,
            target_id,
            cancel: &launch.cancel,
        };
        let config = match events.during(format!("the environment and devices of {}", start.name), recipe.build()).await
        {
            _ if launch.cancel.is_cancelled() => return Ok(None),
            built => built.map_err(config_error)?,
        };

        let message_file = config.mounts.last().map(|mount| PathBuf::from(&mount.host_path));
        let request = runtime::wire::NewContainer {
            sandbox_id: sandbox_id.clone(),
            config: Some(config),
            sandbox_config: Some(sandbox.clone()),
        };
        match events
            .during(format!("CreateContainer for {}", start.name), shared.runtime.create_container(request))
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

    /// Removes a container that has ended, with its log, its message and its markers.
    pub async fn remove(&self, run: &Run) {
        let paths = &self.shared.config.paths;
        let own_dirs = [paths.pod(&self.pod.meta.uid).join("containers"), sandbox::log_dir(paths, &self.pod)];
        let mut own: Vec<PathBuf> =
            run.files.iter().filter(|file| own_dirs.iter().any(|dir| file.starts_with(dir))).cloned().collect();
        own.push(self.log_link(&run.name, &run.id));
        own.extend(self.marker_files(&run.id));
        self.persist(&format!("RemoveContainer for {}", run.name), || self.shared.runtime.remove_container(&run.id))
            .await;
        if let Err(error) = blocking(move || own.iter().try_for_each(|file| remove_with_rotated(file))).await {
            warn!(pod = %self.pod, %error, "cannot remove a container's files");
        }
    }

    /// Repeats a step of tearing down until it succeeds. There is no other way on. `what` continues "waiting for".
    pub async fn persist<E: ToString, F: Future<Output = Result<(), E>>>(&self, what: &str, step: impl Fn() -> F) {
        let mut back_off = BackOff::new(Duration::from_millis(100), Duration::from_secs(10));
        let mut told = None;
        let wait = self.events.waiting_for(what);
        while let Err(problem) = step().await.map_err(|error| error.to_string()) {
            wait.because(Some(&problem));
            match told.replace(problem.clone()) {
                Some(before) if before == problem => {}
                _ if self.pod.meta.name.is_empty() => {
                    warn!(uid = self.pod.meta.uid, problem, "still waiting for {what}")
                }
                _ => self.events.warning("FailedKillPod", format!("Still waiting for {what}: {problem}")),
            }
            back_off.wait().await;
        }
    }

    pub fn target(&self, id: &str, container: &Container) -> Target {
        Target {
            runtime: self.shared.runtime.clone(),
            objects: self.objects.clone(),
            id: id.into(),
            container: container.clone(),
            pod_ip: self.pod_ips.first().copied(),
            slow_commands_fail: self.shared.config.kubelet.feature_gates.get("ExecProbeTimeout") != Some(&false),
        }
    }

    fn log_link(&self, container: &str, id: &str) -> PathBuf {
        let stem = format!("{}_{}_{container}-{id}", self.pod.meta.name, self.pod.meta.namespace).replace('/', "");
        self.shared.config.paths.container_logs.join(format!("{}.log", &stem[..stem.floor_char_boundary(251)]))
    }
}

fn remove_with_rotated(file: &Path) -> io::Result<()> {
    if file.extension().is_some_and(|ending| ending == "log") && !file.is_symlink() {
        rotated::of(file)?.iter().try_for_each(rotated::Rotated::remove)?;
    }
    files::remove_file(file)
}

fn relink(log: &Path, link: &Path) -> io::Result<()> {
    files::remove_file(link)?;
    std::os::unix::fs::symlink(log, link).on("link", link)
}

/// Logs outlive a runtime that has lost its state, and a new run must not write into an old one's.
fn first_free_attempt(log_dir: &Path) -> io::Result<u32> {
    let attempts =
        files::names_in(log_dir)?.into_iter().filter_map(|name| name.split_once(".log")?.0.parse::<u32>().ok());
    Ok(attempts.max().map_or(0, |last| last.saturating_add(1)))
}
