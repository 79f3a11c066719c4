//! Computes the status of one container from its instances in the runtime.

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus,
    ContainerUser, LinuxContainerUser, ResourceRequirements, VolumeMountStatus,
};
use keelet_model::{Container, ContainerType, MEMORY};

use super::api_values::{quantities, time, unless_empty};
use super::inputs::StatusInputs;
use super::transitions::is_final;
use crate::pod::observed_state::{Exit, Instance, InstanceState};
use crate::pod::restart_policy::{SyncPhase, is_restarted};
use crate::pod::spec::is_recursively_read_only;
use crate::runtime::cri;

/// The bytes that all termination messages of a pod share.
const MAX_MESSAGES: usize = 12 << 10;
/// A waiting message quotes the runtime or a hook, and the API server limits the size of a pod.
const MAX_WAITING_MESSAGE: usize = 10 << 10;

pub fn status(inputs: &StatusInputs, role: ContainerType, container: &Container) -> ContainerStatus {
    // A container that was only created has not run, and does not count as a restart.
    let mut instances = inputs.observed.instances_of(&container.name).iter().filter(|instance| instance.has_started());
    let latest = instances.next();
    let earlier = instances.next();
    let waiting_reason =
        inputs.waiting_reasons.get(container.name.as_str()).filter(|_| inputs.sync_phase == SyncPhase::Active);
    let of = |instance: &Instance| state_of(inputs, instance);
    let creating = if inputs.pod.spec.init_containers.is_empty() { "ContainerCreating" } else { "PodInitializing" };
    let (state, last_state) = match (latest, waiting_reason) {
        (Some(instance), None) if instance.is_reset() && has_successor(inputs, instance) => {
            (waiting("RestartingAllContainers", "All containers of the pod are restarting"), Some(of(instance)))
        }
        (Some(instance), Some(waiting_reason)) if has_successor(inputs, instance) => {
            (waiting(waiting_reason.reason, &waiting_reason.message), Some(of(instance)))
        }
        (Some(instance), None) if has_successor(inputs, instance) && would_seem_final(inputs, role, instance) => {
            (waiting(creating, ""), Some(of(instance)))
        }
        (Some(instance), _) => (of(instance), earlier.map(of)),
        (None, Some(waiting_reason)) => (waiting(waiting_reason.reason, &waiting_reason.message), None),
        (None, None) if was_next_to_start(inputs, role, container) => (terminated(inputs, &Exit::unseen(), None), None),
        (None, None) => (waiting(creating, ""), None),
    };
    let probe_status = inputs.probe_status_of(container);
    let actuated_resources = latest
        .filter(|instance| instance.is_alive())
        .and_then(|instance| inputs.actuated_resources.get(&instance.id))
        .unwrap_or(&container.resources);
    let requests = quantities(&actuated_resources.requests);
    let mut limits = actuated_resources.limits.clone();
    // A running container shows the limit that its cgroup has, which is in whole bytes.
    if let Some(memory) = limits.get_mut(MEMORY).filter(|_| latest.is_some_and(Instance::is_alive)) {
        *memory = memory.in_whole_bytes();
    }
    let limits = quantities(&limits);
    let user = latest.and_then(|instance| instance.user.clone()).filter(is_valid_user);
    ContainerStatus {
        name: container.name.clone(),
        state: Some(state),
        last_state: Some(last_state.unwrap_or_default()),
        ready: if role == ContainerType::Init {
            latest.is_some_and(Instance::has_succeeded)
        } else {
            probe_status.ready
        },
        started: (role != ContainerType::Ephemeral).then_some(probe_status.started),
        restart_count: latest.map_or(0, |instance| instance.attempt.try_into().unwrap_or(i32::MAX)),
        image: latest.map_or(&container.image, |instance| &instance.image).clone(),
        image_id: latest.map(|instance| instance.image_ref.clone()).unwrap_or_default(),
        container_id: latest.map(|instance| id_of(inputs, instance)),
        allocated_resources: latest.and(quantities(&container.resources.requests)),
        resources: latest.map(|_| ResourceRequirements { requests, limits, claims: None }),
        allocated_resources_status: inputs.device_health.get(&container.name).cloned(),
        volume_mounts: unless_empty(volume_mounts(inputs, container)),
        user: user.map(|user| ContainerUser {
            linux: Some(LinuxContainerUser {
                uid: user.uid,
                gid: user.gid,
                supplemental_groups: unless_empty(user.supplemental_groups),
            }),
        }),
        ..ContainerStatus::default()
    }
}

/// Whether this instance has exited, and another is to follow or has been created.
fn has_successor(inputs: &StatusInputs, instance: &Instance) -> bool {
    let is_created = inputs.observed.latest(&instance.name).is_some_and(|newest| newest.id != instance.id);
    // When a pod begins to terminate, the start that replaces an instance may be under way already.
    let may_start = inputs.sync_phase == SyncPhase::Active
        || (inputs.sync_phase == SyncPhase::Terminating && instance.is_replaced());
    may_start && instance.exit().is_some() && (is_created || is_restarted(inputs.pod, inputs.observed, instance))
}

/// Whether the API server would let no other state follow `terminated`. An init container that has succeeded is still
/// shown as terminated, though a new sandbox runs it again.
fn would_seem_final(inputs: &StatusInputs, role: ContainerType, instance: &Instance) -> bool {
    let has_initialized = role == ContainerType::Init && instance.has_succeeded();
    !has_initialized && instance.exit().is_some_and(|exit| is_final(inputs.pod, &instance.name, exit.code))
}

/// An image may name ids up to 2^32 - 1, and the API server takes only those below 2^31.
fn is_valid_user(user: &cri::LinuxContainerUser) -> bool {
    let mut ids = [&user.uid, &user.gid].into_iter().chain(&user.supplemental_groups);
    ids.all(|id| (0..=i64::from(i32::MAX)).contains(id))
}

/// Whether the pod has ended while this container was next to start. Those further back keep waiting.
fn was_next_to_start(inputs: &StatusInputs, role: ContainerType, container: &Container) -> bool {
    let next_init = inputs.incomplete_init().first().copied();
    inputs.sync_phase == SyncPhase::Terminated
        && next_init.map_or(role == ContainerType::Main, |name| name == container.name)
}

fn id_of(inputs: &StatusInputs, instance: &Instance) -> String {
    format!("{}://{}", inputs.runtime.name, instance.id)
}

fn state_of(inputs: &StatusInputs, instance: &Instance) -> ContainerState {
    match &instance.state {
        InstanceState::Running(since) => ContainerState {
            running: Some(ContainerStateRunning { started_at: Some(time(*since)) }),
            ..ContainerState::default()
        },
        InstanceState::Exited(exit) => terminated(inputs, exit, Some(id_of(inputs, instance))),
        InstanceState::Created | InstanceState::Unknown => {
            waiting("ContainerStatusUnknown", "the runtime has lost track of the container")
        }
    }
}

fn waiting(reason: &str, message: &str) -> ContainerState {
    let message = &message[..message.floor_char_boundary(MAX_WAITING_MESSAGE)];
    ContainerState {
        waiting: Some(ContainerStateWaiting { reason: text(reason), message: text(message) }),
        ..ContainerState::default()
    }
}

fn terminated(inputs: &StatusInputs, exit: &Exit, container_id: Option<String>) -> ContainerState {
    let share = MAX_MESSAGES / inputs.pod.containers().count().max(1);
    let ended = ContainerStateTerminated {
        exit_code: exit.code,
        reason: text(&exit.reason),
        message: text(&exit.message[..exit.message.floor_char_boundary(share)]),
        started_at: exit.started_at.map(time),
        finished_at: exit.finished_at.map(time),
        container_id,
        signal: None,
    };
    ContainerState { terminated: Some(ended), ..ContainerState::default() }
}

fn volume_mounts(inputs: &StatusInputs, container: &Container) -> Vec<VolumeMountStatus> {
    let features = inputs.runtime.features_of(inputs.observed.sandboxes.first().map_or("", |sandbox| &sandbox.handler));
    let statuses = container.volume_mounts.iter().map(|mount| VolumeMountStatus {
        name: mount.name.clone(),
        mount_path: mount.mount_path.clone(),
        read_only: mount.read_only.then_some(true),
        recursive_read_only: mount
            .read_only
            .then(|| if is_recursively_read_only(mount, features) { "Enabled" } else { "Disabled" }.into()),
        volume_status: None,
    });
    statuses.collect()
}

fn text(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}
