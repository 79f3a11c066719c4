//! Feeds [`PodSync`] with events, and performs its effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use jiff::Timestamp;
use keelet_config::Feature;
use keelet_model::Pod;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, debug_span};

use super::actions::{ActionRunner, PodRuntime};
use super::cleanup::LOG_GRACE_PERIOD;
use super::effect::{Effect, Operation, Termination};
use super::event::{Event, Inputs, Now, ObserveError};
use super::exits;
use super::link::WorkerLink;
use super::observe::{self, observe};
use super::plan::ActionKey;
use super::start_latency::{self, PullTime};
use super::sync::PodSync;
use super::waits::NamedWait;
use super::watchers::Watchers;
use crate::client::events::WaitReason;
use crate::client::events::timeline::WaitGuard;
use crate::client::objects::{ObjectCache, Reader};
use crate::flow_control::RateLimiter;
use crate::images::early_pulls::EarlyPulls;
use crate::pod::desired_state::DesiredState;
use crate::pod::observed_state::Observation;
use crate::pod::{WaitingReason, metrics, probe, spec};
use crate::resources::{CpuManager, DeviceHealth, HealthWatch};
use crate::transport::traces::Span;
use crate::volume::PodVolumesHandle;

/// This is far more than a pod needs. Whatever keeps waking a worker, it cannot take a whole CPU.
const SYNCS_PER_SECOND: u32 = 20;
const SYNC_BURST: u32 = 200;

pub struct SyncTask {
    machine: PodSync,
    runtime: Arc<PodRuntime>,
    link: WorkerLink,
    objects: Arc<Reader>,
    /// The node's addresses, as the machine was last given them.
    node_ips: Vec<std::net::IpAddr>,
    /// For the volumes, which show the pod's labels and annotations.
    pod_for_volumes: watch::Sender<Arc<Pod>>,
    volumes: Option<PodVolumesHandle>,
    devices: HealthWatch,
    /// The health of the pod's devices, as the machine was last given it.
    device_health: DeviceHealth,
    watchers: Watchers,
    early_pulls: Arc<EarlyPulls>,
    pull_time: Arc<PullTime>,
    /// Set from the making of a sandbox with a user namespace until the end of the first start in it.
    awaits_first_start: bool,
    operations: JoinSet<(ActionKey, Result<(), WaitingReason>)>,
    cancellations: BTreeMap<ActionKey, CancellationToken>,
    termination: watch::Sender<Termination>,
    /// Keyed by what is waited for.
    waits: BTreeMap<String, WaitGuard>,
}

impl SyncTask {
    pub fn new(runtime: Arc<PodRuntime>, objects: &ObjectCache, devices: HealthWatch, link: WorkerLink) -> Self {
        let pod = link.desired.borrow().pod.clone();
        let status = link.view.borrow().status.clone().unwrap_or_else(|| Arc::new(pod.status.clone()));
        Self {
            machine: PodSync::new(pod.clone(), status, &runtime.generator.resource_calculator),
            objects: Arc::new(objects.reader(&pod.meta.namespace)),
            node_ips: Vec::new(),
            pod_for_volumes: watch::Sender::new(pod),
            volumes: None,
            devices,
            device_health: DeviceHealth::new(),
            watchers: Watchers::default(),
            early_pulls: Arc::default(),
            pull_time: Arc::default(),
            awaits_first_start: false,
            operations: JoinSet::new(),
            cancellations: BTreeMap::new(),
            termination: watch::Sender::default(),
            waits: BTreeMap::new(),
            runtime,
            link,
        }
    }

    /// Returns once nothing of the pod runs, with what its cleanup needs, and the time until which its logs have to stay.
    pub async fn run(mut self: Box<Self>, cpus: &CpuManager) -> (ActionRunner, Instant) {
        let rate_limiter = RateLimiter::new(SYNCS_PER_SECOND, SYNC_BURST);
        let mut event = Event::InputsChanged;
        loop {
            rate_limiter.wait().await;
            let cpu_changes = cpus.changes();
            let span = Span::of_pod("syncPod", self.machine.pod());
            let timer = span.around(Box::pin(self.sync(event).instrument(debug_span!("sync")))).await;
            if self.machine.is_terminated() {
                break;
            }
            event = self.next_event(timer, cpu_changes).await;
        }
        self.early_pulls.stop();
        probe::metrics::forget_probes(self.machine.pod());
        if let Some(volumes) = self.volumes.take() {
            volumes.stop_syncing().await;
        }
        let last_exit =
            self.machine.observed().all_instances().filter_map(|instance| instance.exit()?.finished_at).max();
        let age = last_exit
            .map_or(LOG_GRACE_PERIOD, |time| Timestamp::now().duration_since(time).try_into().unwrap_or_default());
        (self.runner(), Instant::now() + LOG_GRACE_PERIOD.saturating_sub(age))
    }

    /// Handles the event, and the observation that it may call for. Returns when the next sync is due at the latest.
    async fn sync(&mut self, event: Event) -> Option<Instant> {
        let began = Instant::now();
        let operation = if self.machine.has_observed() { "sync" } else { "create" };
        let desired = self.link.desired.borrow_and_update().clone();
        // The volumes share the latest version even if they need not be woken for it, so that the old one is freed.
        self.pod_for_volumes.send_if_modified(|pod| {
            *pod = desired.pod.clone();
            false
        });
        let mut next_event = Some(event);
        let mut timer = None;
        while let Some(event) = next_event.take() {
            let now = Now { instant: Instant::now(), timestamp: Timestamp::now() };
            let effects = self.handle(event, &desired, now);
            timer = self.machine.next_timer(now);
            for effect in effects {
                match effect {
                    Effect::Observe => next_event = Some(Event::Observed(Box::pin(self.observe()).await)),
                    effect => self.perform(effect),
                }
            }
        }
        metrics::WORKER_DURATION.with(&[operation]).observe(began.elapsed().as_secs_f64());
        timer
    }

    fn handle(&mut self, event: Event, desired: &DesiredState, now: Now) -> Vec<Effect> {
        let generator = &self.runtime.generator;
        self.node_ips.clone_from(&generator.node.borrow().ips);
        let volumes = self.volumes.as_mut().map(|volumes| volumes.mounted.borrow_and_update().clone());
        let volume_rejection = self.volumes.as_mut().and_then(|volumes| volumes.rejection.borrow_and_update().clone());
        self.device_health = self.devices.of(&desired.pod);
        let inputs = Inputs {
            volume_rejection: volume_rejection.as_deref(),
            device_health: &self.device_health,
            reports_pod_resources: generator.config.is_enabled(Feature::InPlacePodLevelResourcesVerticalScaling),
            desired,
            node_ips: &self.node_ips,
            runtime_health: &generator.runtime_health.borrow(),
            volumes: &volumes.unwrap_or_default(),
            probe_results: &self.watchers.probe_results(),
            resource_calculator: &generator.resource_calculator,
            max_crash_back_off: generator.config.kubelet.crash_loop_back_off.max_container_restart_period.0,
        };
        self.machine.handle(event, &inputs, now)
    }

    async fn next_event(&mut self, timer: Option<Instant>, mut cpu_changes: watch::Receiver<impl Sized>) -> Event {
        let generator = &self.runtime.generator;
        let mut runtime_health = generator.runtime_health.clone();
        let network_is_ready =
            async { runtime_health.wait_for(|health| health.network_problem.is_none()).await.is_ok() };
        let volumes_changed = async { self.volumes.as_ref()?.mounted.clone().changed().await.ok() };
        let volume_rejected = async { self.volumes.as_ref()?.rejection.clone().changed().await.ok() };
        let device_health_changed = self.devices.changed_from(self.machine.pod(), &self.device_health);
        let node_ips_changed =
            async { generator.node.clone().wait_for(|node| node.ips != self.node_ips).await.is_ok() };
        tokio::select! {
            Some(finished) = self.operations.join_next() => {
                // No operation is ever aborted, so this is a panic, for which the whole worker is restarted.
                let (key, outcome) = finished.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                self.cancellations.remove(&key);
                self.count_user_namespace_failure(&key, outcome.is_ok());
                Event::OperationFinished(key, outcome)
            }
            () = self.objects.changed() => Event::ObjectsChanged,
            () = self.link.runtime_changed.notified() => Event::RuntimeChanged,
            () = self.watchers.probe_result_changed.notified() => Event::InputsChanged,
            Some(()) = OptionFuture::from(timer.map(sleep_until)) => Event::InputsChanged,
            Ok(()) = self.link.desired.changed() => Event::InputsChanged,
            Ok(()) = cpu_changes.changed() => Event::InputsChanged,
            Some(()) = volumes_changed => Event::InputsChanged,
            Some(()) = volume_rejected => Event::InputsChanged,
            () = device_health_changed => Event::InputsChanged,
            true = node_ips_changed => Event::InputsChanged,
            true = network_is_ready, if self.machine.awaits_network() => Event::InputsChanged,
        }
    }

    /// A runtime may accept a user namespace for the sandbox and fail it for a container. That counts once as a failed start.
    fn count_user_namespace_failure(&mut self, key: &ActionKey, has_succeeded: bool) {
        match key {
            ActionKey::Sandbox => self.awaits_first_start = has_succeeded && self.machine.pod().has_user_namespace(),
            ActionKey::Start(_) if std::mem::take(&mut self.awaits_first_start) && !has_succeeded => {
                metrics::STARTED_USER_NAMESPACED_PODS_ERRORS.with(&[]).inc();
            }
            _ => {}
        }
    }

    async fn observe(&self) -> Result<Observation, ObserveError> {
        let runner = self.runner();
        let starting = self.machine.starting();
        let read = async {
            let markers = runner.markers().await?;
            let known = self.machine.observed();
            let mut observation = observe(self.runtime.cri(), &runner.pod.meta.uid, known, &starting, markers).await?;
            observe::find_cgroups(&mut observation, &self.runtime.generator.cgroups, &runner.pod);
            exits::report(&observation, known, &runner.pod, &self.link.events);
            Ok(observation)
        };
        self.link.events.during(WaitReason::ContainerRuntime, "the runtime's report", read).await
    }

    fn perform(&mut self, effect: Effect) {
        let events = &self.link.events;
        match effect {
            // The caller awaits this one.
            Effect::Observe => {}
            Effect::WatchExits => {
                self.watchers.watch_exits(self.runtime.cri(), self.machine.observed(), &self.link.runtime_changed);
            }
            Effect::Run { key, operation, delay } => self.spawn_operation(key, operation, delay),
            Effect::Cancel(key) => self.cancellations.get(&key).into_iter().for_each(CancellationToken::cancel),
            Effect::StartProber { id, name, started_at, initial } => {
                let runner = self.runner();
                self.watchers.start_prober(&runner, id, &name, started_at, initial);
            }
            Effect::StopProber { id } => self.watchers.stop_prober(&id),
            Effect::SetUpVolumes => {
                spec::follow_references(self.machine.pod(), &self.objects);
                self.volumes =
                    Some(self.runtime.volumes.start_syncing(self.pod_for_volumes.subscribe(), events.clone()));
            }
            Effect::PullImages { containers } => {
                let named = containers.iter().filter_map(|name| self.machine.pod().container(name));
                self.runner().begin_early_pulls(named.map(|(_, container)| container));
            }
            Effect::UpdateVolumes => self.pod_for_volumes.send_modify(|_| {}),
            Effect::UpdateTermination(termination) => {
                if termination.deadline.is_some() {
                    self.watchers.terminating.cancel();
                    self.early_pulls.stop();
                }
                self.termination.send_replace(termination);
            }
            Effect::Publish(view) => self.link.publish(view),
            Effect::ShowWaits(waits) => self.show_waits(waits),
            Effect::Record { container, is_warning, reason, message } => {
                let container = container.and_then(|name| self.machine.pod().container(&name));
                let about_container = container.map(|(role, container)| events.about_container(role, &container.name));
                let events = about_container.as_ref().unwrap_or(events);
                if is_warning { events.warning(reason, message) } else { events.normal(reason, message) }
            }
            Effect::StartupBegan => events.note_start(),
            Effect::StartupTook(time) => metrics::START_DURATION.with(&[]).observe(time.as_secs_f64()),
            Effect::ContainersStarted(status) => start_latency::record(self.machine.pod(), &status, &self.pull_time),
            Effect::StartupEnded => events.note_ready(),
        }
    }

    fn spawn_operation(&mut self, key: ActionKey, operation: Operation, delay: Option<Duration>) {
        let cancel = CancellationToken::new();
        self.cancellations.insert(key.clone(), cancel.clone());
        let span = Span::of_pod(operation.name(), self.machine.pod());
        let work = span.around(self.runner().run(operation, cancel.clone()));
        let delayed_work = async move {
            if let Some(delay) = delay {
                if key != ActionKey::Sandbox {
                    sleep(delay).await;
                } else if cancel.run_until_cancelled(sleep(delay)).await.is_none() {
                    // A pod that has begun to terminate meanwhile needs no sandbox any more.
                    return (key, Ok(()));
                }
            }
            (key, work.await)
        };
        self.operations.spawn(delayed_work.in_current_span());
    }

    /// A wait that goes on keeps its age.
    fn show_waits(&mut self, waits: Vec<NamedWait>) {
        let mut previous = std::mem::take(&mut self.waits);
        for NamedWait { reason, what, cause } in waits {
            let known = previous.remove(&what).filter(|wait| wait.reason == reason);
            let wait = known.unwrap_or_else(|| self.link.events.waiting_for(reason, &what));
            wait.set_cause(cause.as_deref());
            self.waits.insert(what, wait);
        }
    }

    fn runner(&self) -> ActionRunner {
        ActionRunner {
            runtime: self.runtime.clone(),
            pod: self.machine.pod().clone(),
            events: self.link.events.clone(),
            objects: self.objects.clone(),
            pod_ips: self.machine.pod_ips().to_vec(),
            early_pulls: self.early_pulls.clone(),
            pull_time: self.pull_time.clone(),
            termination: self.termination.subscribe(),
        }
    }
}
