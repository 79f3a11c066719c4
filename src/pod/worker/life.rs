//! The loop that runs a pod: observe, plan, act, publish, wait. It ends when nothing of the pod runs any more.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use keelet_config::GoDuration;
use keelet_model::{Pod, StatusExt, one_of_each_family, seconds};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::act::{Job, Launch};
use super::markers::Marker;
use super::observe::{Observed, Run};
use super::plan::{Action, Health, Progress, Situation, Start, Task, is_restarted, plan};
use super::repeats::Repeats;
use super::resize::{Needs, Sizes};
use super::setbacks::Setbacks;
use super::stop::WindDown;
use super::waits::Waits;
use super::watchers::Watchers;
use super::{DesiredState, Link, Stage, View, waits};
use crate::client::events::EventRecorder;
use crate::client::objects::Reader;
use crate::flow_control::RateLimiter;
use crate::pod::{Failure, Shared, WaitingReason, metrics, spec, status};
use crate::volume::{MountedVolumes, PodVolumes};

const RUNTIME_RETRY: Duration = Duration::from_millis(500);
/// Far more than a pod needs. Whatever keeps waking a worker, it cannot take a CPU.
const PASSES_PER_SECOND: u32 = 20;
const PASSES_AT_ONCE: u32 = 200;

#[derive(Debug, thiserror::Error)]
enum ObserveError {
    #[error(transparent)]
    Runtime(#[from] crate::runtime::Error),
    #[error(transparent)]
    Markers(#[from] std::io::Error),
}

pub struct PodWorker {
    shared: Arc<Shared>,
    link: Link,
    desired: DesiredState,
    events: EventRecorder,
    objects: Arc<Reader>,
    /// For the volumes, which show the pod's labels and annotations.
    current_pod: watch::Sender<Arc<Pod>>,
    volumes: Option<PodVolumes>,

    observed: Observed,
    /// Set while `observed` may be behind the runtime. Nothing is planned then.
    is_stale: bool,
    has_observed: bool,
    watchers: Watchers,
    pod_ips: Vec<IpAddr>,
    node_ips: Vec<IpAddr>,

    sizes: Sizes,
    needs: Needs,

    progress: Progress,
    failure: Option<Failure>,
    actions: JoinSet<(Task, Result<(), WaitingReason>)>,
    busy: BTreeMap<Task, CancellationToken>,
    setbacks: Setbacks,
    repeats: Repeats,
    backed_off: BTreeSet<String>,
    wind_down: watch::Sender<WindDown>,
    /// Why the last attempt to observe failed. This and the next are kept so that each is told once.
    runtime_problem: Option<String>,
    /// Set while a sandbox waits for the pod network.
    network_problem: Option<String>,
    waits: Waits,

    /// The last status, whose times the next one carries on.
    status: Arc<PodStatus>,
    has_met_mirror: bool,
    /// When a pod that has yet to run was first seen.
    seen_at: Option<Instant>,
}

impl PodWorker {
    pub fn new(shared: Arc<Shared>, link: Link) -> Self {
        let desired = link.desired.borrow().clone();
        let pod = desired.pod.clone();
        let status = link.view.borrow().status.clone().unwrap_or_else(|| Arc::new(pod.status.clone()));
        Self {
            sizes: Sizes::new(&pod, &shared.resource_calculator),
            needs: Needs::default(),
            seen_at: None,
            events: link.events.clone(),
            objects: Arc::new(shared.objects.reader(&pod.meta.namespace)),
            current_pod: watch::Sender::new(pod),
            volumes: None,
            observed: Observed::from_status(&status),
            is_stale: true,
            has_observed: false,
            watchers: Watchers::new(link.runtime_changed.clone()),
            pod_ips: status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect(),
            node_ips: Vec::new(),
            progress: Progress::Active,
            failure: None,
            actions: JoinSet::new(),
            busy: BTreeMap::new(),
            setbacks: Setbacks::default(),
            repeats: Repeats::default(),
            backed_off: BTreeSet::new(),
            wind_down: watch::Sender::default(),
            runtime_problem: None,
            network_problem: None,
            waits: Waits::default(),
            status,
            has_met_mirror: false,
            shared,
            link,
            desired,
        }
    }

    pub async fn live(mut self) -> Job {
        let passes = RateLimiter::new(PASSES_PER_SECOND, PASSES_AT_ONCE);
        loop {
            passes.pass().await;
            let now = Instant::now();
            let cpus = self.shared.cpus.changes();
            let operation = if self.has_observed { "sync" } else { "create" };
            self.take_orders();
            self.observe().await;
            self.note_addresses();
            let reported = self.desired.api_object().unwrap_or(&self.desired.pod).clone();
            let health = self.watchers.health(&self.job(), &self.observed, &reported.status);
            if !self.is_stale {
                self.note_sizes(&reported.status);
                self.plan_and_act(&health, now);
            }
            if self.has_observed {
                self.publish(&health, &reported.status);
            }
            self.name_waits();
            metrics::PASS.with_label_values(&[operation]).observe(now.elapsed().as_secs_f64());
            if self.progress == Progress::Stopped {
                break;
            }
            drop(reported);
            self.wait(now, cpus).await;
        }
        metrics::forget_probes(&self.desired.pod);
        if let Some(volumes) = self.volumes.take() {
            volumes.let_go().await;
        }
        // A pod that has ended watches nothing.
        Job { objects: Arc::new(self.shared.objects.reader("")), ..self.job() }
    }

    fn job(&self) -> Job {
        let shared = self.shared.clone();
        let pod = self.desired.pod.clone();
        let events = self.events.clone();
        let objects = self.objects.clone();
        let wind_down = self.wind_down.subscribe();
        Job { shared, pod, events, objects, pod_ips: self.pod_ips.clone(), wind_down }
    }

    fn take_orders(&mut self) {
        let old = std::mem::replace(&mut self.desired, self.link.desired.borrow_and_update().clone()).pod;
        let pod = self.desired.pod.clone();
        for (_, container) in
            pod.containers().filter(|(_, new)| old.container(&new.name).is_some_and(|(_, old)| old.image != new.image))
        {
            let task = Task::Start(container.name.clone());
            self.setbacks.forget(&task);
            self.busy.get(&task).map(CancellationToken::cancel);
        }
        self.current_pod.send_if_modified(|current| {
            let before = std::mem::replace(current, pod.clone());
            (&before.meta.labels, &before.meta.annotations, &before.spec)
                != (&pod.meta.labels, &pod.meta.annotations, &pod.spec)
        });
        // A static pod's times are kept by its mirror pod while keelet is away.
        if let Some(mirror) = &self.desired.mirror
            && !std::mem::replace(&mut self.has_met_mirror, true)
            && mirror.status.start_time.is_some()
            && mirror.status.is_terminal() == self.status.is_terminal()
        {
            self.status = Arc::new(mirror.status.clone());
        }
        // A pod that has already come to its end keeps that outcome.
        if self.progress == Progress::Active {
            self.failure = self.failure.take().or(self.desired.failure.clone());
        }
    }

    async fn observe(&mut self) {
        if !self.is_stale {
            return;
        }
        let starting: Vec<&str> = self
            .busy
            .keys()
            .filter_map(|task| if let Task::Start(name) = task { Some(name.as_str()) } else { None })
            .collect();
        let job = self.job();
        let refresh = async {
            let markers = job.markers().await?;
            self.observed.refresh(&job.shared.runtime, &job.pod.meta.uid, &starting, &markers).await?;
            Ok::<_, ObserveError>(())
        };
        let problem = self.events.during("the runtime's report", refresh).await.err().map(|error| error.to_string());
        if problem.is_some() && problem != self.runtime_problem {
            warn!(pod = %self.desired.pod, error = problem, "cannot observe a pod");
        }
        self.runtime_problem = problem;
        if self.runtime_problem.is_some() {
            return;
        }
        if !self.has_observed && self.observed.sandboxes.is_empty() {
            self.seen_at = Some(Instant::now());
            self.events.note_start();
        }
        self.is_stale = false;
        self.has_observed = true;
        self.watchers.watch_exits(&job, &self.observed);
        self.backed_off.retain(|id| self.observed.all_runs().any(|run| run.id == *id));
        self.forget_outdated_setbacks();
    }

    /// A start that failed may get no retry, and one that timed out may have succeeded.
    fn forget_outdated_setbacks(&mut self) {
        let pod = &self.desired.pod;
        for (role, container) in pod.containers() {
            let Some(run) = self.observed.latest(&container.name).filter(|run| run.has_started()) else { continue };
            if run.is_alive() || !is_restarted(pod, &self.observed, role, run) {
                self.setbacks.forget(&Task::Start(container.name.clone()));
            }
        }
    }

    fn note_addresses(&mut self) {
        self.node_ips.clone_from(&self.shared.node.borrow().ips);
        if self.desired.pod.spec.host_network {
            self.pod_ips.clone_from(&self.node_ips);
        } else if let Some(sandbox) = self.observed.usable_sandbox(&self.desired.pod) {
            self.pod_ips = one_of_each_family(&sandbox.ips, self.node_ips.first());
        }
    }

    fn note_sizes(&mut self, reported: &PodStatus) {
        let needs = self.sizes.needs(&self.desired.pod, &self.observed, reported, &self.shared.resource_calculator);
        if needs.change.is_none() {
            self.setbacks.forget(&Task::Resize);
        }
        if std::mem::replace(&mut self.needs, needs).is_resize
            && !self.needs.is_resize
            && self.progress == Progress::Active
        {
            self.events.normal("ResizeCompleted", "Pod resize completed");
        }
    }

    fn plan_and_act(&mut self, health: &BTreeMap<String, Health>, now: Instant) {
        let pod = self.desired.pod.clone();
        if self.progress == Progress::Active
            && self.failure.is_none()
            && !pod.status.is_terminal()
            && self.time_left() == Some(Duration::ZERO)
        {
            let message = "Pod was active on the node longer than the specified deadline";
            self.events.normal("DeadlineExceeded", message);
            self.failure = Some(Failure::new("DeadlineExceeded", message));
        }
        let is_unwanted = self.desired.removed
            || pod.meta.deletion_timestamp.is_some()
            || pod.status.is_terminal()
            || self.failure.is_some();
        let must_end = is_unwanted || self.progress > Progress::Active;
        let volumes = self.volumes.as_mut().map(|held| held.mounted.borrow_and_update().clone()).unwrap_or_default();
        let wants_sandbox = !must_end && self.desired.held.is_none();
        self.note_network(wants_sandbox);
        let (progress, actions) = plan(&Situation {
            pod: &pod,
            may_begin: wants_sandbox && self.network_problem.is_none(),
            observed: &self.observed,
            health,
            busy: &self.busy.keys().cloned().collect(),
            resting: &self.setbacks.resting(now),
            backed_off: &self.backed_off,
            volumes: &volumes,
            sizes: &self.needs,
            must_end,
            max_back_off: self.shared.config.kubelet.crash_loop_back_off.max_container_restart_period.0,
            now: Timestamp::now(),
        });

        self.progress = progress;
        let mut news = WindDown {
            ended: self.observed.all_runs().filter(|run| !run.is_alive()).map(|run| run.id.clone()).collect(),
            deadline: None,
        };
        if progress > Progress::Active {
            let imposed = self.desired.failure.as_ref().and_then(|failure| failure.grace);
            let graces = imposed.into_iter().chain([pod.grace()]).map(|grace| Instant::now() + grace);
            news.deadline = graces.chain(self.wind_down.borrow().deadline).min();
            self.watchers.ending.cancel();
            self.busy.values().for_each(CancellationToken::cancel);
        } else if self.volumes.is_none() && self.desired.held.is_none() {
            spec::follow_references(&pod, &self.objects);
            self.volumes = Some(self.shared.volumes.hold(self.current_pod.subscribe(), self.events.clone()));
        }
        self.wind_down.send_if_modified(|old| std::mem::replace(old, news.clone()) != news);
        for action in actions {
            debug!(%pod, ?action, "acting");
            self.act(action, &volumes, now);
        }
    }

    /// Until `activeDeadlineSeconds` is over.
    fn time_left(&self) -> Option<Duration> {
        let allowed = seconds(self.desired.pod.spec.active_deadline_seconds?);
        let used = self
            .status
            .start_time
            .as_ref()
            .and_then(|start| Duration::try_from(Timestamp::now().duration_since(start.0)).ok());
        Some(allowed.saturating_sub(used.unwrap_or_default()))
    }

    fn note_network(&mut self, wants_sandbox: bool) {
        let pod = &self.desired.pod;
        let needs_network = wants_sandbox && !pod.spec.host_network && self.observed.usable_sandbox(pod).is_none();
        let problem = self.shared.runtime_health.borrow().network_problem.clone().filter(|_| needs_network);
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.network_problem) {
            self.events.warning("NetworkNotReady", format!("network is not ready: {problem}"));
        }
        self.network_problem = problem;
    }

    fn act(&mut self, action: Action, volumes: &MountedVolumes, now: Instant) {
        let job = self.job();
        let task = action.task();
        let cancel = CancellationToken::new();
        let delay = match action {
            Action::RunSandbox { .. } | Action::Stop { .. } | Action::Remove { .. } | Action::RemoveSandbox { .. } => {
                self.repeats.delay(&task, now)
            }
            _ => None,
        };
        let run = |id: &str| self.observed.all_runs().find(|run| run.id == id).cloned().unwrap_or_default();
        let work: futures::future::BoxFuture<Result<(), WaitingReason>> = match action {
            Action::BackOff { name, after_run, delay, left } => return self.back_off(&name, after_run, delay, left),
            Action::RunSandbox { attempt } => {
                let handler = self.observed.sandboxes.first().map(|last| last.handler.clone());
                Box::pin(async move { job.run_sandbox(attempt, handler).await })
            }
            Action::Start(start) => {
                let launch = self.launch(start, volumes, cancel.clone(), now);
                Box::pin(async move { job.start(launch).await })
            }
            Action::Resize => {
                let Some(change) = self.needs.change.clone() else { return };
                self.sizes.begin(&change);
                Box::pin(async move { job.resize(change).await })
            }
            Action::Stop { id, cause, after } => {
                let run = run(&id);
                if job.replaces(&run.name, cause) {
                    let runs = self.observed.runs.values_mut().flatten();
                    runs.filter(|run| run.id == id).for_each(|run| run.marker = Some(Marker::Restart));
                }
                infallible(async move { job.stop(&run, cause, &after).await })
            }
            Action::StopSandbox { id } => {
                self.observed
                    .sandboxes
                    .iter_mut()
                    .filter(|sandbox| sandbox.id == id)
                    .for_each(|sandbox| sandbox.stopped = true);
                infallible(async move { job.persist("StopPodSandbox", || job.shared.runtime.stop_sandbox(&id)).await })
            }
            Action::Remove { id } => {
                let run = run(&id);
                infallible(async move { job.remove(&run).await })
            }
            Action::RemoveSandbox { id } => {
                infallible(
                    async move { job.persist("RemovePodSandbox", || job.shared.runtime.remove_sandbox(&id)).await },
                )
            }
        };
        self.busy.insert(task.clone(), cancel.clone());
        self.actions.spawn(async move {
            match delay {
                // A pod that ends meanwhile needs no sandbox any more.
                Some(delay) if task == Task::Sandbox && cancel.run_until_cancelled(sleep(delay)).await.is_none() => {
                    return (task, Ok(()));
                }
                Some(delay) => sleep(delay).await,
                None => {}
            }
            (task, work.await)
        });
    }

    fn launch(&self, start: Start, volumes: &MountedVolumes, cancel: CancellationToken, now: Instant) -> Launch {
        let target = self
            .desired
            .pod
            .container(&start.name)
            .and_then(|(_, container)| self.observed.latest(&container.target_container_name));
        Launch {
            sandbox: self.observed.sandboxes.first().cloned().unwrap_or_default(),
            volumes: volumes.clone(),
            target_id: target.filter(|run| Run::is_alive(run)).map(|run| run.id.clone()),
            pull_backing_off_from: self.setbacks.pull_backing_off_from(&Task::Start(start.name.clone()), now),
            cancel,
            start,
        }
    }

    fn back_off(&mut self, name: &str, after_run: String, delay: Duration, left: Duration) {
        let pod = &self.desired.pod;
        let title = format!("{}_{}({})", pod.meta.name, pod.meta.namespace, pod.meta.uid);
        if let Some((role, _)) = pod.container(name) {
            self.events
                .about_container(role, name)
                .warning("BackOff", format!("Back-off restarting failed container {name} in pod {title}"));
        }
        let message = format!("back-off {} restarting failed container={name} pod={title}", GoDuration(delay));
        self.setbacks.record(
            Task::Start(name.into()),
            WaitingReason::new("CrashLoopBackOff", message),
            Some(left),
            Instant::now(),
        );
        self.backed_off.insert(after_run);
    }

    fn publish(&mut self, health: &BTreeMap<String, Health>, reported: &PodStatus) {
        let pod = &self.desired.pod;
        // A final status that the API server already has stays as it is.
        if pod.status.is_terminal() && !self.status.is_terminal() {
            self.status = Arc::new(pod.status.clone());
        } else if !pod.status.is_terminal() {
            let status = status::compute(&status::Facts {
                pod,
                observed: &self.observed,
                health,
                obstacles: &self.setbacks.obstacles(),
                given: &self.sizes.given,
                resizing: (self.needs.is_resize && self.progress == Progress::Active)
                    .then(|| self.setbacks.obstacle(&Task::Resize)),
                progress: self.progress,
                is_removed: self.desired.removed,
                failure: self.failure.as_ref(),
                pod_ips: &self.pod_ips,
                node_ips: &self.node_ips,
                runtime: &self.shared.runtime_health.borrow(),
                previous: &self.status,
                reported,
                now: Timestamp::now(),
            });
            // Its readers go on sharing an equal one. A clone's lists have no spare capacity.
            if status != *self.status {
                self.status = Arc::new(status.clone());
            }
        }
        let stage = if self.progress == Progress::Stopped { Stage::Stopped } else { Stage::Live };
        let presence =
            self.observed.presence(self.shared.runtime_health.borrow().sandbox_image.as_deref().unwrap_or("pause"));
        let carrier = self.desired.api_object().map(|object| object.meta.uid.clone());
        let is_new = self.link.view.send_if_modified(|view| {
            let is_new = view.status.as_ref() != Some(&self.status) || view.stage < stage || view.carrier != carrier;
            *view = View { status: Some(self.status.clone()), carrier, stage, presence: Arc::new(presence) };
            is_new
        });
        if is_new {
            self.link.audience.view_changed.send_replace(());
        }
        if let Some(seen_at) = self.seen_at.take_if(|_| self.status.phase.as_deref() == Some("Running")) {
            metrics::START.with_label_values::<&str>(&[]).observe(seen_at.elapsed().as_secs_f64());
        }
        if stage == Stage::Stopped {
            self.link.audience.pod_stopped.notify_one();
        }
    }

    fn name_waits(&mut self) {
        let mut current = Vec::new();
        if self.progress == Progress::Active {
            current = waits::of_active_pod(&self.desired, &self.setbacks, &self.status);
        }
        if self.runtime_problem.is_some() {
            current.push(("the container runtime".into(), self.runtime_problem.clone()));
        } else if self.network_problem.is_some() && self.progress == Progress::Active {
            current.push(("the pod network".into(), self.network_problem.clone()));
        }
        self.waits.replace(current, &self.events);
        if self.status.holds("Ready") || self.progress > Progress::Active {
            self.events.note_ready();
        }
    }

    /// `planned_at` is the time by which the last plan judged what is still resting.
    async fn wait(&mut self, planned_at: Instant, mut cpus: watch::Receiver<impl Sized>) {
        let retry = self.setbacks.next_retry(planned_at).map(|at| at.saturating_duration_since(Instant::now()));
        let deadline = self.time_left().filter(|_| self.progress == Progress::Active && !self.is_stale);
        let timer = [retry, deadline, self.is_stale.then_some(RUNTIME_RETRY)].into_iter().flatten().min();
        let mut runtime_health = self.shared.runtime_health.clone();
        let network_returns =
            async { runtime_health.wait_for(|health| health.network_problem.is_none()).await.is_ok() };
        let volume_changes = async { self.volumes.as_ref()?.mounted.clone().changed().await.ok() };
        let node_moves = async { self.shared.node.clone().wait_for(|node| node.ips != self.node_ips).await.is_ok() };
        let (finished, objects_changed) = tokio::select! {
            Some(finished) = self.actions.join_next() => (Some(finished), false),
            () = self.objects.changed() => (None, true),
            () = self.link.runtime_changed.notified() => return self.is_stale = true,
            () = self.watchers.verdict_changed.notified() => return,
            () = sleep(timer.unwrap_or(Duration::MAX)) => return,
            Ok(()) = self.link.desired.changed() => return,
            true = node_moves => return,
            Ok(()) = cpus.changed() => return,
            Some(()) = volume_changes, if !self.is_stale => return,
            true = network_returns, if self.network_problem.is_some() && !self.is_stale => return,
        };
        if objects_changed {
            self.setbacks.hasten(Instant::now());
        }
        match finished {
            Some(Ok((task, outcome))) => self.finish(task, outcome),
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => {}
        }
    }

    fn finish(&mut self, task: Task, outcome: Result<(), WaitingReason>) {
        self.is_stale = true;
        if task == Task::Resize {
            self.sizes.finish(outcome.is_ok());
        }
        let was_cancelled = self.busy.remove(&task).is_some_and(|cancel| cancel.is_cancelled());
        if outcome.is_err() {
            self.repeats.forget(&task);
        }
        match outcome {
            Err(obstacle) if !was_cancelled => self.setbacks.record(task, obstacle, None, Instant::now()),
            _ => self.setbacks.forget(&task),
        }
    }
}

fn infallible(
    work: impl Future<Output = ()> + Send + 'static,
) -> futures::future::BoxFuture<'static, Result<(), WaitingReason>> {
    Box::pin(futures::FutureExt::map(work, Ok))
}
