//! Computes a pod's next actions, as a pure function of its spec and of what was observed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use keelet_model::{Container, ContainerType, Pod, RestartPolicy};

use super::resize::ResizeNeeds;
use crate::pod::observed_state::{INSTANCES_KEPT, Instance, InstanceState, Marker, ObservedState, Sandbox};
use crate::pod::probe::{ProbeKind, ProbeStatus};
use crate::pod::restart_policy::{
    SyncPhase, ends_with_its_sandbox, is_restarted, is_restarting_all_containers, matches_restart_all,
    restarts_all_containers,
};
use crate::volume::MountedVolumes;

const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
/// A container that has run for this long starts again with no back-off.
const BACK_OFF_RESET_AFTER: Duration = Duration::from_secs(600);
/// The API server adds a volume with this prefix to each pod, for its service account.
const API_TOKEN_PREFIX: &str = "kube-api-access-";

pub struct PlanInputs<'a> {
    pub pod: &'a Pod,
    pub observed: &'a ObservedState,
    /// The running containers' probes, keyed by container id.
    pub probe_status: &'a BTreeMap<String, ProbeStatus>,
    /// The actions that are under way.
    pub in_flight: &'a BTreeSet<ActionKey>,
    /// The actions that have failed and wait for their next try.
    pub backing_off: &'a BTreeSet<ActionKey>,
    /// The ids of the exited instances whose crash back-off has been imposed already.
    pub backed_off: &'a BTreeSet<String>,
    pub volumes: &'a MountedVolumes,
    pub resize_needs: &'a ResizeNeeds,
    /// The pod has been deleted, refused, preempted or has run out of time.
    pub must_terminate: bool,
    /// False while a sandbox has to wait for the pod network or for other pods.
    pub may_create_sandbox: bool,
    pub max_back_off: Duration,
    pub now: Timestamp,
}

/// At most one action with the same key is under way.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ActionKey {
    Sandbox,
    Resize,
    Reset,
    /// Holds the container's name.
    Start(String),
    /// Holds the container's id.
    Stop(String),
    /// Holds the id of a container or a sandbox.
    Remove(String),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    RunSandbox {
        attempt: u32,
    },
    StopSandbox {
        id: String,
    },
    RemoveSandbox {
        id: String,
    },
    Start(Start),
    Resize,
    /// Ends a restart of all containers. The instance that has called for it comes last.
    Reset {
        ids: Vec<String>,
    },
    BackOff {
        name: String,
        after_instance: String,
        delay: Duration,
        left: Duration,
    },
    /// Its hook runs at once, but the signal waits until the instances in `after` have ended.
    Stop {
        id: String,
        reason: StopReason,
        after: Vec<String>,
    },
    Remove {
        id: String,
    },
}

#[derive(Debug, Default, PartialEq)]
pub struct Start {
    pub name: String,
    /// `None` if no earlier instance is known.
    pub attempt: Option<u32>,
    pub back_off: Duration,
    /// The id of a container that was created but never started, as when keelet was killed in between.
    pub resume: Option<String>,
    /// Set if that container runs, and only its postStart hook is left to do.
    pub is_running: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    PodTerminating,
    SandboxLost,
    SpecChanged,
    Resized,
    /// Another container has exited with a code on which a rule restarts the whole pod.
    RestartAllContainers,
    Probe(ProbeKind),
    StateUnknown,
    /// It is not the latest instance of a container in the spec.
    Stray,
    PostStartFailed,
    /// An earlier keelet process began to stop the container.
    Unfinished,
}

impl Action {
    pub fn key(&self) -> ActionKey {
        match self {
            Self::RunSandbox { .. } | Self::StopSandbox { .. } => ActionKey::Sandbox,
            Self::Start(Start { name, .. }) | Self::BackOff { name, .. } => ActionKey::Start(name.clone()),
            Self::Resize => ActionKey::Resize,
            Self::Reset { .. } => ActionKey::Reset,
            Self::Stop { id, .. } => ActionKey::Stop(id.clone()),
            Self::Remove { id } | Self::RemoveSandbox { id } => ActionKey::Remove(id.clone()),
        }
    }
}

pub fn plan(inputs: &PlanInputs) -> (SyncPhase, Vec<Action>) {
    let (sync_phase, mut actions) = if inputs.must_terminate || inputs.is_finished() {
        let (has_stopped, actions) = inputs.stop_everything(StopReason::PodTerminating);
        (if has_stopped { SyncPhase::Terminated } else { SyncPhase::Terminating }, actions)
    } else if let Some(sandbox) = inputs.observed.usable_sandbox(inputs.pod) {
        let actions = if is_restarting_all_containers(inputs.pod, inputs.observed) {
            inputs.restart_all_containers()
        } else {
            inputs
                .stops(sandbox)
                .chain(inputs.resize_or_starts(sandbox))
                .chain(inputs.garbage_collection(sandbox))
                .collect()
        };
        (SyncPhase::Active, actions)
    } else {
        (SyncPhase::Active, inputs.replace_sandbox())
    };
    actions.retain(|action| !inputs.in_flight.contains(&action.key()));
    (sync_phase, actions)
}

impl PlanInputs<'_> {
    /// Whether the restart policy leaves nothing more to do.
    fn is_finished(&self) -> bool {
        let latest = |container: &Container| self.observed.latest(&container.name);
        let has_failed = |instance: &Instance| {
            instance.exit().is_some() && !instance.has_succeeded() && !self.restarts_after(instance)
        };
        let init_failed = self
            .pod
            .containers()
            .any(|(role, container)| role == ContainerType::Init && latest(container).is_some_and(has_failed));
        let lost_sandbox = self.observed.usable_sandbox(self.pod).is_none()
            && self.observed.all_instances().any(|instance| instance.state != InstanceState::Created);
        let is_done = |container: &Container| {
            latest(container).is_some_and(|instance| instance.exit().is_some() && !self.restarts_after(instance))
        };
        init_failed || (lost_sandbox && ends_with_its_sandbox(self.pod)) || self.pod.spec.containers.iter().all(is_done)
    }

    fn restarts_after(&self, instance: &Instance) -> bool {
        is_restarted(self.pod, self.observed, instance)
    }

    /// Stops all but the ephemeral containers at once, and then resets them. The sandbox and the volumes stay.
    fn restart_all_containers(&self) -> Vec<Action> {
        let is_affected =
            |name: &String| self.pod.container(name).is_none_or(|(role, _)| role != ContainerType::Ephemeral);
        let affected = || self.observed.all_instances().filter(|instance| is_affected(&instance.name));
        let ending = affected().filter_map(|instance| {
            let id = instance.id.clone();
            match instance.state {
                InstanceState::Exited(_) => None,
                InstanceState::Created => Some(Action::Remove { id }),
                _ => Some(Action::Stop { id, reason: StopReason::RestartAllContainers, after: Vec::new() }),
            }
        });
        let actions: Vec<Action> = ending.collect();
        let is_starting = self.in_flight.iter().any(|key| matches!(key, ActionKey::Start(name) if is_affected(name)));
        if !actions.is_empty() || is_starting {
            return actions;
        }
        let mut instances: Vec<&Instance> = affected().collect();
        instances.sort_by_key(|instance| restarts_all_containers(self.pod, instance));
        vec![Action::Reset { ids: instances.iter().map(|instance| instance.id.clone()).collect() }]
    }

    /// Stops the containers, and then the sandboxes. The flag is set once all of them have stopped.
    fn stop_everything(&self, reason: StopReason) -> (bool, Vec<Action>) {
        let alive: Vec<&Instance> = self.observed.all_instances().filter(|instance| instance.is_alive()).collect();
        // A sidecar outlasts the main containers, and the sidecars that started after it. It does not wait for
        // ephemeral containers.
        let is_ephemeral = |instance: &Instance| {
            self.pod.container(&instance.name).is_some_and(|(role, _)| role == ContainerType::Ephemeral)
        };
        let sidecar_index = |instance: &Instance| {
            self.pod
                .containers()
                .position(|(role, container)| role == ContainerType::Sidecar && container.name == instance.name)
        };
        let stopped_before = |instance: &Instance| {
            let earlier = alive.iter().filter(|other| {
                sidecar_index(instance).is_some_and(|own| sidecar_index(other).is_none_or(|theirs| theirs > own))
            });
            earlier.filter(|other| !is_ephemeral(other)).map(|other| other.id.clone()).collect()
        };
        if !alive.is_empty() || self.in_flight.iter().any(|key| !matches!(key, ActionKey::Remove(_))) {
            return (
                false,
                alive
                    .iter()
                    .map(|instance| Action::Stop { id: instance.id.clone(), reason, after: stopped_before(instance) })
                    .collect(),
            );
        }
        // An earlier keelet process may have left a start under way. The runtime removes no container that is starting.
        let unstarted = self.observed.all_instances().filter(|instance| instance.state == InstanceState::Created);
        let removals: Vec<_> = unstarted.map(|instance| Action::Remove { id: instance.id.clone() }).collect();
        if !removals.is_empty() {
            return (false, removals);
        }
        let open = self.observed.sandboxes.iter().find(|sandbox| !sandbox.stopped);
        (open.is_none(), open.map(|sandbox| Action::StopSandbox { id: sandbox.id.clone() }).into_iter().collect())
    }

    fn replace_sandbox(&self) -> Vec<Action> {
        let (has_stopped, mut actions) = self.stop_everything(StopReason::SandboxLost);
        if has_stopped
            && self.may_create_sandbox
            && self.has_storage()
            && !self.backing_off.contains(&ActionKey::Sandbox)
        {
            actions.push(Action::RunSandbox {
                attempt: self.observed.sandboxes.first().map_or(0, |last| last.attempt.saturating_add(1)),
            });
        }
        actions.extend(self.empty_sandboxes());
        actions
    }

    /// A pod that cannot have its volumes should hold no address. Only its API token is not waited for, as that takes
    /// one request.
    fn has_storage(&self) -> bool {
        let containers = self.pod.containers().filter(|(role, _)| *role != ContainerType::Ephemeral);
        let mut names = containers.flat_map(|(_, container)| container.volume_names());
        names.all(|name| name.starts_with(API_TOKEN_PREFIX) || self.volumes.contains_key(name))
    }

    fn has_volumes(&self, container: &Container) -> bool {
        container.volume_names().all(|name| self.volumes.contains_key(name))
    }

    fn stops(&self, sandbox: &Sandbox) -> impl Iterator<Item = Action> {
        self.observed.all_instances().filter(|instance| instance.is_alive()).filter_map(|instance| {
            Some(Action::Stop {
                id: instance.id.clone(),
                reason: self.reason_to_stop(instance, sandbox)?,
                after: Vec::new(),
            })
        })
    }

    fn reason_to_stop(&self, instance: &Instance, sandbox: &Sandbox) -> Option<StopReason> {
        let is_current = instance.sandbox_id == sandbox.id
            && self.observed.latest(&instance.name).is_some_and(|latest| latest.id == instance.id);
        let failed_probe = self.probe_status.get(&instance.id).and_then(|probe_status| probe_status.failed);
        // A start whose hook has failed stops its container itself.
        let is_starting = self.in_flight.contains(&ActionKey::Start(instance.name.clone()));
        match self.pod.container(&instance.name).filter(|_| is_current) {
            None => Some(StopReason::Stray),
            Some(_) if instance.state == InstanceState::Unknown => Some(StopReason::StateUnknown),
            Some((ContainerType::Main | ContainerType::Sidecar, container)) if instance.is_outdated(container) => {
                Some(StopReason::SpecChanged)
            }
            Some(_) if self.resize_needs.restarts.contains(&instance.id) => Some(StopReason::Resized),
            Some(_) if instance.marker >= Some(Marker::Stop) && !is_starting => Some(StopReason::Unfinished),
            Some(_) => failed_probe.map(StopReason::Probe),
        }
    }

    /// The pod's cgroup changes after the containers that restart for it have stopped, and before any starts.
    /// A resize that has failed does not keep containers from starting.
    fn resize_or_starts(&self, sandbox: &Sandbox) -> Vec<Action> {
        let change = self.resize_needs.change.as_ref().filter(|_| !self.backing_off.contains(&ActionKey::Resize));
        let is_stopping = self
            .observed
            .all_instances()
            .any(|instance| instance.is_alive() && self.resize_needs.restarts.contains(&instance.id));
        let mut actions =
            if change.is_some_and(|change| change.pod_limits.is_some()) { Vec::new() } else { self.starts(sandbox) };
        actions.extend(change.filter(|_| !is_stopping).map(|_| Action::Resize));
        actions
    }

    /// Containers start one at a time and in order, since pods use a postStart hook to hold back the next.
    /// A container that cannot start does not hold back the others, and ephemeral containers wait for none.
    fn starts(&self, sandbox: &Sandbox) -> Vec<Action> {
        let is_starting = |container: &Container| self.in_flight.contains(&ActionKey::Start(container.name.clone()));
        let mut may_start = !self.in_flight.contains(&ActionKey::Reset)
            && !self
                .pod
                .containers()
                .any(|(role, container)| role != ContainerType::Ephemeral && is_starting(container));
        let mut actions = Vec::new();
        for (role, container) in self.containers_to_start(sandbox) {
            if self.backing_off.contains(&ActionKey::Start(container.name.clone())) || !self.has_volumes(container) {
                continue;
            }
            match self.start(container, sandbox) {
                Some(start @ Action::Start(_)) if role != ContainerType::Ephemeral => {
                    actions.extend(may_start.then_some(start));
                    may_start = false;
                }
                other => actions.extend(other),
            }
        }
        actions
    }

    /// The containers that should be running and are not, in the order of the spec.
    fn containers_to_start(&self, sandbox: &Sandbox) -> Vec<(ContainerType, &Container)> {
        let in_this_sandbox = |container: &Container| {
            self.observed
                .latest(&container.name)
                .filter(|instance| instance.sandbox_id == sandbox.id && !instance.is_reset())
        };
        // Once a container exists in this sandbox, the init containers before it count as done, even if the runtime has
        // lost them.
        let containers: Vec<(ContainerType, &Container)> = self.pod.containers().collect();
        let reached = containers
            .iter()
            .rposition(|(role, container)| *role != ContainerType::Ephemeral && in_this_sandbox(container).is_some())
            .unwrap_or(0);
        let mut containers_to_start = Vec::new();
        let mut is_blocked = false;
        for (index, (role, container)) in containers.into_iter().enumerate() {
            let latest = self.observed.latest(&container.name);
            let has_ended = latest.filter(|instance| instance.exit().is_some());
            let (is_wanted, unblocks_next) = match role {
                ContainerType::Init => {
                    let is_done = index < reached || in_this_sandbox(container).is_some_and(Instance::has_succeeded);
                    (!is_done, is_done)
                }
                ContainerType::Sidecar => (
                    true,
                    index < reached
                        || in_this_sandbox(container)
                            .and_then(|instance| self.probe_status.get(&instance.id))
                            .is_some_and(|probe_status| probe_status.started),
                ),
                ContainerType::Main => (has_ended.is_none_or(|instance| self.restarts_after(instance)), true),
                ContainerType::Ephemeral => (has_ended.is_none(), true),
            };
            let needs_hook =
                |instance: &Instance| instance.awaits_post_start() && self.reason_to_stop(instance, sandbox).is_none();
            let needs_start = latest.is_none_or(|instance| !instance.is_alive() || needs_hook(instance));
            if is_wanted && (!is_blocked || role == ContainerType::Ephemeral) && needs_start {
                containers_to_start.push((role, container));
            }
            is_blocked |= !unblocks_next;
        }
        containers_to_start
    }

    /// The first restart comes at once. Each further one waits twice as long as the last, counted from the exit.
    fn start(&self, container: &Container, sandbox: &Sandbox) -> Option<Action> {
        let name = container.name.clone();
        let Some(last) = self.observed.latest(&name) else {
            return Some(Action::Start(Start { name, ..Start::default() }));
        };
        let Some(exit) = last.exit() else {
            let resume = Start {
                name,
                attempt: Some(last.attempt),
                back_off: last.back_off,
                resume: Some(last.id.clone()),
                is_running: last.is_alive(),
            };
            return self.can_resume(last, sandbox).then_some(Action::Start(resume));
        };
        let span = |from: Timestamp, to: Timestamp| Duration::try_from(to.duration_since(from)).unwrap_or_default();
        let finished = exit.finished_at.unwrap_or_default();
        let resets_back_off = last.is_outdated(container)
            || (last.is_reset() && !matches_restart_all(self.pod, last))
            || self.resize_needs.restarts.contains(&last.id)
            || span(last.created_at, finished) > BACK_OFF_RESET_AFTER;
        let delay = if resets_back_off { Duration::ZERO } else { last.back_off.min(self.max_back_off) };
        let left = delay.saturating_sub(span(finished, self.now));
        Some(if left.is_zero() || self.backed_off.contains(&last.id) {
            let back_off = (2 * delay).max(FIRST_BACK_OFF).min(self.max_back_off);
            Action::Start(Start { name, attempt: Some(last.attempt.saturating_add(1)), back_off, ..Start::default() })
        } else {
            Action::BackOff { name, after_instance: last.id.clone(), delay, left }
        })
    }

    fn can_resume(&self, instance: &Instance, sandbox: &Sandbox) -> bool {
        let is_latest = self.observed.latest(&instance.name).is_some_and(|latest| latest.id == instance.id);
        is_latest
            && !instance.start_was_aborted
            && instance.sandbox_id == sandbox.id
            && self.pod.container(&instance.name).is_some_and(|(_, container)| !instance.is_outdated(container))
    }

    fn garbage_collection(&self, sandbox: &Sandbox) -> impl Iterator<Item = Action> {
        let instances = self.observed.instances.values().flat_map(|instances| instances.iter().enumerate());
        let removable = instances.filter(|(age, instance)| match instance.state {
            InstanceState::Exited(_) => *age >= INSTANCES_KEPT && !instance.removed,
            InstanceState::Created => !self.can_resume(instance, sandbox),
            InstanceState::Running(_) | InstanceState::Unknown => false,
        });
        removable.map(|(_, instance)| Action::Remove { id: instance.id.clone() }).chain(self.empty_sandboxes())
    }

    /// The newest sandbox stays, because it carries the count of attempts.
    fn empty_sandboxes(&self) -> impl Iterator<Item = Action> {
        let is_empty = |sandbox: &&Sandbox| {
            !sandbox.ready
                && self.observed.all_instances().all(|instance| instance.removed || instance.sandbox_id != sandbox.id)
        };
        self.observed
            .sandboxes
            .iter()
            .skip(1)
            .filter(is_empty)
            .map(|sandbox| Action::RemoveSandbox { id: sandbox.id.clone() })
    }
}

/// Whether a container that is stopped for this reason starts again, however it exits.
pub fn is_replaced_after(pod: &Pod, name: &str, reason: StopReason) -> bool {
    let policy = pod.container(name).map_or(pod.spec.restart_policy, |(_, container)| pod.restart_policy_of(container));
    let may_restart = policy != RestartPolicy::Never;
    matches!(reason, StopReason::SpecChanged | StopReason::Resized | StopReason::RestartAllContainers)
        || (may_restart && !matches!(reason, StopReason::PodTerminating | StopReason::Unfinished))
}
