//! The state machine that runs a pod until nothing of it runs any more. It does no I/O and reads no clock.
//!
//! Each event leads to one sync: observe the runtime if it may have changed, plan, begin the planned operations, and
//! publish the status. An idle pod gets no event and asks for no timer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_config::GoDuration;
use keelet_model::{Pod, PodStatusExt, one_of_each_family, seconds};
use tokio::time::Instant;
use tracing::{debug, warn};

use super::effect::{Effect, Operation, StartRequest, Termination};
use super::event::{Event, Inputs, Now, ObserveError};
use super::operations::Operations;
use super::plan::{Action, ActionKey, PlanInputs, Start, is_replaced_after, plan};
use super::probers::Probers;
use super::resize::{ResizeNeeds, ResizeState};
use super::startup::Startup;
use super::waits::{self, NamedWait};
use crate::client::events::WaitReason;
use crate::pod::desired_state::DesiredState;
use crate::pod::observed_state::{Marker, Observation, ObservedState};
use crate::pod::probe::ProbeStatus;
use crate::pod::restart_policy::{SyncPhase, is_restarted, is_restarting_all_containers};
use crate::pod::waiting_reason::CRASH_LOOP_BACK_OFF;
use crate::pod::worker_view::{Stage, WorkerView};
use crate::pod::{Failure, WaitingReason, status};
use crate::resources::ResourceCalculator;

const RUNTIME_RETRY: Duration = Duration::from_millis(500);

/// How far the observed state can be trusted.
#[derive(Clone, Copy, PartialEq)]
enum Freshness {
    /// The runtime has not answered yet, so no status is published.
    NeverObserved,
    /// The runtime may have changed since it answered, so nothing is planned.
    Stale,
    Current,
}

pub struct PodSync {
    phase: SyncPhase,
    /// The version of the pod that the last event came with.
    pod: Arc<Pod>,
    /// Why the pod is failed. It is fixed once the pod terminates.
    failure: Option<Failure>,

    observed: ObservedState,
    freshness: Freshness,
    pod_ips: Vec<IpAddr>,
    /// Why the last attempt to observe failed. It is kept so that each problem is logged once.
    runtime_problem: Option<String>,
    /// Set while a sandbox waits for the pod network.
    network_problem: Option<String>,

    operations: Operations,
    /// The ids of the exited instances whose crash back-off has been imposed.
    backed_off: BTreeSet<String>,
    probers: Probers,
    resize: ResizeState,
    resize_needs: ResizeNeeds,
    has_volumes: bool,
    termination: Termination,

    /// The last status, whose times the next one carries on.
    status: Arc<PodStatus>,
    has_seen_mirror: bool,
    published: WorkerView,
    waits: Vec<NamedWait>,
    startup: Startup,
}

impl PodSync {
    /// `status` is the last that is known: the API server's, or that of a worker which has panicked.
    pub fn new(pod: Arc<Pod>, status: Arc<PodStatus>, resource_calculator: &ResourceCalculator) -> Self {
        Self {
            phase: SyncPhase::Active,
            failure: None,
            observed: ObservedState::from_status(&status),
            freshness: Freshness::NeverObserved,
            pod_ips: status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect(),
            runtime_problem: None,
            network_problem: None,
            operations: Operations::default(),
            backed_off: BTreeSet::new(),
            probers: Probers::default(),
            resize: ResizeState::new(&pod, resource_calculator),
            resize_needs: ResizeNeeds::default(),
            has_volumes: false,
            termination: Termination::default(),
            has_seen_mirror: false,
            published: WorkerView::default(),
            waits: Vec::new(),
            startup: Startup::default(),
            status,
            pod,
        }
    }

    pub fn handle(&mut self, event: Event, inputs: &Inputs, now: Now) -> Vec<Effect> {
        let mut effects = Vec::new();
        let may_observe = !matches!(event, Event::Observed(_));
        match event {
            Event::InputsChanged => {}
            Event::RuntimeChanged => self.mark_stale(),
            Event::ObjectsChanged => self.operations.back_offs.retry_config_errors_now(now.instant),
            Event::Observed(Ok(observation)) => self.take_observation(observation, now, &mut effects),
            Event::Observed(Err(error)) => self.note_runtime_problem(&error),
            Event::OperationFinished(key, outcome) => {
                self.mark_stale();
                if key == ActionKey::Resize {
                    self.resize.finish(outcome.is_ok());
                }
                self.operations.finish(key, outcome, now.instant);
            }
        }
        self.take_desired_state(inputs.desired, &mut effects);
        self.take_volume_rejection(inputs, &mut effects);
        if may_observe && self.freshness != Freshness::Current {
            effects.push(Effect::Observe);
        } else {
            self.sync(inputs, now, &mut effects);
        }
        effects
    }

    /// When the machine needs an event even if nothing changes. `now` is the time of the last event.
    pub fn next_timer(&self, now: Now) -> Option<Instant> {
        let wait = match self.freshness {
            Freshness::Current => self.time_until_active_deadline(now).filter(|_| self.phase == SyncPhase::Active),
            Freshness::NeverObserved | Freshness::Stale => Some(RUNTIME_RETRY),
        };
        wait.map(|wait| now.instant + wait).into_iter().chain(self.operations.back_offs.next_retry(now.instant)).min()
    }

    pub fn is_terminated(&self) -> bool {
        self.phase == SyncPhase::Terminated
    }

    /// Whether the runtime's health matters now. It changes too often to wake every pod for it.
    pub fn awaits_network(&self) -> bool {
        self.network_problem.is_some() && self.freshness == Freshness::Current
    }

    pub fn has_observed(&self) -> bool {
        self.freshness != Freshness::NeverObserved
    }

    pub fn pod(&self) -> &Arc<Pod> {
        &self.pod
    }

    pub fn pod_ips(&self) -> &[IpAddr] {
        &self.pod_ips
    }

    pub fn observed(&self) -> &ObservedState {
        &self.observed
    }

    /// The names of the containers that an observation leaves out, because their start is under way.
    pub fn starting(&self) -> Vec<String> {
        self.operations.starting()
    }

    fn mark_stale(&mut self) {
        if self.freshness == Freshness::Current {
            self.freshness = Freshness::Stale;
        }
    }

    fn take_desired_state(&mut self, desired: &DesiredState, effects: &mut Vec<Effect>) {
        let old = std::mem::replace(&mut self.pod, desired.pod.clone());
        let new = &desired.pod;
        if !Arc::ptr_eq(&old, new) {
            for (_, container) in new.containers() {
                // A corrected image is tried at once.
                if old.container(&container.name).is_some_and(|(_, old)| old.image != container.image) {
                    let key = ActionKey::Start(container.name.clone());
                    self.operations.back_offs.forget(&key);
                    effects.extend(self.operations.cancel(key));
                }
            }
            if old.meta.labels != new.meta.labels
                || old.meta.annotations != new.meta.annotations
                || old.spec != new.spec
            {
                effects.push(Effect::UpdateVolumes);
            }
        }
        // A static pod's times are kept by its mirror pod while keelet is away.
        if let Some(mirror) = desired.mirror.as_ref().filter(|_| !self.has_seen_mirror) {
            self.has_seen_mirror = true;
            if mirror.status.start_time.is_some() && mirror.status.is_terminal() == self.status.is_terminal() {
                self.status = Arc::new(mirror.status.clone());
            }
        }
        // A pod that has already come to its end keeps that outcome.
        if self.phase == SyncPhase::Active && self.failure.is_none() {
            self.failure = desired.failure.clone();
        }
    }

    /// The pod fails, so that its controller makes another for a node with room for its volumes.
    fn take_volume_rejection(&mut self, inputs: &Inputs, effects: &mut Vec<Effect>) {
        if let Some(message) =
            inputs.volume_rejection.filter(|_| self.phase == SyncPhase::Active && self.failure.is_none())
        {
            let reason = "VolumeAttachmentLimitExceeded";
            effects.push(Effect::Record { container: None, is_warning: true, reason, message: message.into() });
            self.failure = Some(Failure::new(reason, format!("Pod was rejected: {message}")));
        }
    }

    fn note_runtime_problem(&mut self, error: &ObserveError) {
        let problem = Some(error.to_string());
        if problem != self.runtime_problem {
            warn!(pod = %self.pod, error = problem, "cannot observe a pod");
        }
        self.runtime_problem = problem;
    }

    fn take_observation(&mut self, observation: Observation, now: Now, effects: &mut Vec<Effect>) {
        self.observed.update(observation, &self.operations.starting());
        if !self.has_observed() && self.observed.sandboxes.is_empty() {
            effects.push(self.startup.begin(now.instant));
        }
        self.freshness = Freshness::Current;
        self.runtime_problem = None;
        effects.push(Effect::WatchExits);
        self.backed_off.retain(|id| self.observed.all_instances().any(|instance| instance.id == *id));

        // A start that failed may get no retry, and one that timed out may have succeeded.
        for (_, container) in self.pod.containers() {
            let Some(instance) = self.observed.latest(&container.name).filter(|instance| instance.has_started()) else {
                continue;
            };
            if instance.is_alive() || !is_restarted(&self.pod, &self.observed, instance) {
                self.operations.back_offs.forget(&ActionKey::Start(container.name.clone()));
            }
        }
    }

    fn sync(&mut self, inputs: &Inputs, now: Now, effects: &mut Vec<Effect>) {
        if self.pod.spec.host_network {
            self.pod_ips = inputs.node_ips.to_vec();
        } else if let Some(sandbox) = self.observed.usable_sandbox(&self.pod) {
            self.pod_ips = one_of_each_family(&sandbox.ips, inputs.node_ips.first());
        }
        let reported = &inputs.desired.api_object().unwrap_or(&inputs.desired.pod).status;
        let probe_status =
            self.probers.update(inputs, &self.observed, self.pod_ips.first().copied(), reported, effects);
        if self.freshness == Freshness::Current {
            self.update_resize_needs(inputs, reported, effects);
            self.enforce_active_deadline(now, effects);
            self.plan_and_act(inputs, &probe_status, now, effects);
        }
        if self.has_observed() {
            self.update_status(inputs, &probe_status, reported, now);
            self.publish(inputs, effects);
            self.startup.update(&self.status, self.phase, now.instant, effects);
        }
        self.show_waits(inputs.desired, effects);
    }

    fn update_resize_needs(&mut self, inputs: &Inputs, reported: &PodStatus, effects: &mut Vec<Effect>) {
        let was_resizing = self.resize_needs.is_resize;
        self.resize_needs = self.resize.needs(&self.pod, &self.observed, reported, inputs.resource_calculator);
        if self.resize_needs.change.is_none() {
            self.operations.back_offs.forget(&ActionKey::Resize);
        }
        if was_resizing && !self.resize_needs.is_resize && self.phase == SyncPhase::Active {
            effects.push(normal_event("ResizeCompleted", "Pod resize completed"));
        }
    }

    /// `None` for a pod without `activeDeadlineSeconds`.
    fn time_until_active_deadline(&self, now: Now) -> Option<Duration> {
        let allowed = seconds(self.pod.spec.active_deadline_seconds?);
        let start = self.status.start_time.as_ref();
        let used = start.and_then(|start| Duration::try_from(now.timestamp.duration_since(start.0)).ok());
        Some(allowed.saturating_sub(used.unwrap_or_default()))
    }

    fn enforce_active_deadline(&mut self, now: Now, effects: &mut Vec<Effect>) {
        let is_active = self.phase == SyncPhase::Active && self.failure.is_none() && !self.pod.status.is_terminal();
        if is_active && self.time_until_active_deadline(now) == Some(Duration::ZERO) {
            let message = "Pod was active on the node longer than the specified deadline";
            effects.push(normal_event("DeadlineExceeded", message));
            self.failure = Some(Failure::new("DeadlineExceeded", message));
        }
    }

    fn plan_and_act(
        &mut self,
        inputs: &Inputs,
        probe_status: &BTreeMap<String, ProbeStatus>,
        now: Now,
        effects: &mut Vec<Effect>,
    ) {
        let desired = inputs.desired;
        let must_terminate = desired.removed
            || self.pod.meta.deletion_timestamp.is_some()
            || self.pod.status.is_terminal()
            || self.failure.is_some()
            || self.phase > SyncPhase::Active;
        let wants_sandbox = !must_terminate && desired.held.is_none();
        self.note_network_problem(inputs, wants_sandbox, effects);
        let (phase, actions) = plan(&PlanInputs {
            pod: &self.pod,
            may_create_sandbox: wants_sandbox && self.network_problem.is_none(),
            observed: &self.observed,
            probe_status,
            in_flight: &self.operations.in_flight(),
            backing_off: &self.operations.back_offs.backing_off(now.instant),
            backed_off: &self.backed_off,
            volumes: inputs.volumes,
            resize_needs: &self.resize_needs,
            must_terminate,
            max_back_off: inputs.max_crash_back_off,
            now: now.timestamp,
        });

        self.phase = phase;
        if phase > SyncPhase::Active {
            effects.extend(self.operations.cancel_all());
        } else if !self.has_volumes && desired.held.is_none() {
            self.has_volumes = true;
            effects.push(Effect::SetUpVolumes);
            let names = self.pod.containers().map(|(_, container)| &container.name);
            let containers = names.filter(|name| self.observed.latest(name).is_none()).cloned().collect();
            effects.push(Effect::PullImages { containers });
        }
        if is_restarting_all_containers(&self.pod, &self.observed) {
            // A start that waits for its image or its hook would hold up the restart.
            let starting = self.operations.starting().into_iter();
            effects.extend(starting.filter_map(|name| self.operations.cancel(ActionKey::Start(name))));
        }
        self.update_termination(desired, now, effects);
        for action in actions {
            debug!(pod = %self.pod, ?action, "acting");
            let key = action.key();
            if let Some(operation) = self.prepare(action, inputs, now, effects) {
                effects.push(self.operations.begin(key, operation, now.instant));
            }
        }
    }

    fn note_network_problem(&mut self, inputs: &Inputs, wants_sandbox: bool, effects: &mut Vec<Effect>) {
        let pod = &self.pod;
        let needs_network = wants_sandbox && !pod.spec.host_network && self.observed.usable_sandbox(pod).is_none();
        let problem = inputs.runtime_health.network_problem.clone().filter(|_| needs_network);
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.network_problem) {
            let message = format!("network is not ready: {problem}");
            effects.push(Effect::Record { container: None, is_warning: true, reason: "NetworkNotReady", message });
        }
        self.network_problem = problem;
    }

    fn update_termination(&mut self, desired: &DesiredState, now: Now, effects: &mut Vec<Effect>) {
        let ended = self.observed.all_instances().filter(|instance| !instance.is_alive());
        let mut termination =
            Termination { ended: ended.map(|instance| instance.id.clone()).collect(), deadline: None };
        if self.phase > SyncPhase::Active {
            let imposed_grace = desired.failure.as_ref().and_then(|failure| failure.grace);
            let deadlines = imposed_grace.into_iter().chain([self.pod.grace_period()]).map(|grace| now.instant + grace);
            termination.deadline = deadlines.chain(self.termination.deadline).min();
        }
        if termination != self.termination {
            self.termination = termination.clone();
            effects.push(Effect::UpdateTermination(termination));
        }
    }

    /// Notes what an action changes that the runtime will not tell. `None` if there is nothing to carry out.
    fn prepare(&mut self, action: Action, inputs: &Inputs, now: Now, effects: &mut Vec<Effect>) -> Option<Operation> {
        Some(match action {
            Action::BackOff { name, after_instance, delay, left } => {
                self.backed_off.insert(after_instance);
                effects.push(self.impose_crash_back_off(name, delay, left, now));
                return None;
            }
            Action::RunSandbox { attempt } => {
                let handler = self.observed.sandboxes.first().map(|last| last.handler.clone());
                Operation::RunSandbox { attempt, handler }
            }
            Action::Start(start) => Operation::StartContainer(Box::new(self.start_request(start, inputs, now))),
            Action::Resize => {
                let change = self.resize_needs.change.clone()?;
                self.resize.begin(&change);
                Operation::Resize(Box::new(change))
            }
            Action::Stop { id, reason, after } => {
                let known = self.observed.instances.values_mut().flatten().find(|instance| instance.id == id)?;
                let instance = Box::new(known.clone());
                if is_replaced_after(&self.pod, &known.name, reason) {
                    known.marker = Some(Marker::Restart);
                }
                Operation::StopContainer { instance, reason, after }
            }
            Action::Reset { ids } => {
                for instance in self.observed.instances.values_mut().flatten().filter(|one| ids.contains(&one.id)) {
                    instance.marker = Some(Marker::Reset);
                    self.operations.back_offs.forget(&ActionKey::Start(instance.name.clone()));
                    self.backed_off.remove(&instance.id);
                }
                Operation::Reset { ids }
            }
            Action::StopSandbox { id } => {
                self.observed.sandboxes.iter_mut().find(|sandbox| sandbox.id == id)?.stopped = true;
                Operation::StopSandbox { id }
            }
            Action::Remove { id } => {
                let instance = self.observed.all_instances().find(|instance| instance.id == id)?;
                Operation::RemoveContainer(Box::new(instance.clone()))
            }
            Action::RemoveSandbox { id } => Operation::RemoveSandbox { id },
        })
    }

    fn start_request(&self, start: Start, inputs: &Inputs, now: Now) -> StartRequest {
        let container = self.pod.container(&start.name);
        let target = container.and_then(|(_, container)| self.observed.latest(&container.target_container_name));
        let key = ActionKey::Start(start.name.clone());
        StartRequest {
            sandbox: self.observed.sandboxes.first().cloned().unwrap_or_default(),
            volumes: inputs.volumes.clone(),
            target_id: target.filter(|instance| instance.is_alive()).map(|instance| instance.id.clone()),
            pull_backing_off_from: self.operations.back_offs.pull_backing_off_from(&key, now.instant),
            start,
        }
    }

    /// Returns the event that tells of it.
    fn impose_crash_back_off(&mut self, name: String, delay: Duration, left: Duration, now: Now) -> Effect {
        let meta = &self.pod.meta;
        let title = format!("{}_{}({})", meta.name, meta.namespace, meta.uid);
        let message = format!("back-off {} restarting failed container={name} pod={title}", GoDuration(delay));
        let reason = WaitingReason::new(CRASH_LOOP_BACK_OFF, message);
        self.operations.back_offs.record(ActionKey::Start(name.clone()), reason, Some(left), now.instant);
        let message = format!("Back-off restarting failed container {name} in pod {title}");
        Effect::Record { container: Some(name), is_warning: true, reason: "BackOff", message }
    }

    fn update_status(
        &mut self,
        inputs: &Inputs,
        probe_status: &BTreeMap<String, ProbeStatus>,
        reported: &PodStatus,
        now: Now,
    ) {
        // A final status that the API server already has stays as it is.
        if self.pod.status.is_terminal() {
            if !self.status.is_terminal() {
                self.status = Arc::new(self.pod.status.clone());
            }
            return;
        }
        let back_offs = &self.operations.back_offs;
        let is_resizing = self.resize_needs.is_resize && self.phase == SyncPhase::Active;
        let status = status::compute(&status::StatusInputs {
            pod: &self.pod,
            observed: &self.observed,
            probe_status,
            waiting_reasons: &back_offs.waiting_reasons(),
            actuated_resources: &self.resize.actuated,
            actuated_pod: inputs.reports_pod_resources.then_some(&self.resize.actuated_pod),
            device_health: inputs.device_health,
            resizing: is_resizing.then(|| back_offs.waiting_reason(&ActionKey::Resize)),
            sync_phase: self.phase,
            is_removed: inputs.desired.removed,
            failure: self.failure.as_ref(),
            pod_ips: &self.pod_ips,
            node_ips: inputs.node_ips,
            runtime: inputs.runtime_health,
            previous: &self.status,
            reported,
            now: now.timestamp,
        });
        // Readers go on sharing an equal status. A new one is cloned, because a clone's lists have no spare capacity.
        if status != *self.status {
            self.status = Arc::new(status.clone());
        }
    }

    fn publish(&mut self, inputs: &Inputs, effects: &mut Vec<Effect>) {
        let sandbox_image = inputs.runtime_health.sandbox_image.as_deref().unwrap_or("pause");
        let view = WorkerView {
            status: Some(self.status.clone()),
            status_object_uid: inputs.desired.api_object().map(|object| object.meta.uid.clone()),
            stage: if self.is_terminated() { Stage::Stopped } else { Stage::Live },
            has_released_claims: false,
            running: Arc::new(self.observed.running_processes(sandbox_image)),
        };
        if view != self.published {
            self.published = view.clone();
            effects.push(Effect::Publish(view));
        }
    }

    fn show_waits(&mut self, desired: &DesiredState, effects: &mut Vec<Effect>) {
        let is_active = self.phase == SyncPhase::Active;
        let mut waits = Vec::new();
        if is_active {
            waits = waits::of_active_pod(desired, &self.operations.back_offs, &self.status);
        }
        if self.runtime_problem.is_some() {
            waits.push(NamedWait::new(
                WaitReason::ContainerRuntime,
                "the container runtime",
                self.runtime_problem.clone(),
            ));
        } else if self.network_problem.is_some() && is_active {
            waits.push(NamedWait::new(WaitReason::PodNetwork, "the pod network", self.network_problem.clone()));
        }
        if waits != self.waits {
            self.waits = waits.clone();
            effects.push(Effect::ShowWaits(waits));
        }
    }
}

fn normal_event(reason: &'static str, message: &str) -> Effect {
    Effect::Record { container: None, is_warning: false, reason, message: message.into() }
}
