//! The API server validates a status against the one that it replaces. This module finds a step that it accepts.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, PodStatus};
use keelet_model::{ContainerType, Pod};

use super::api_values::unless_empty;

/// Whether the API server refuses any other state than `terminated`, once it has seen this exit.
pub fn is_final(pod: &Pod, container: &str, exit_code: i32) -> bool {
    match pod.container(container) {
        Some((ContainerType::Ephemeral, _)) => true,
        Some((_, container)) => !pod.can_restart_all_containers() && !pod.restarts_after(container, exit_code),
        None => false,
    }
}

/// Returns the status nearest to `wanted` that may replace `stored`. It is `wanted` itself, unless `stored` shows a
/// container as terminated for good while `wanted` does not:
///
/// - An init container runs again in a new sandbox. Its status goes on showing an instance that has ended.
/// - Any other container was reported wrongly. The API server compares only containers that are in both lists, so it
///   is left out of this step, and the next step has its true state.
pub fn next_step(pod: &Pod, stored: &PodStatus, wanted: &PodStatus) -> PodStatus {
    let step = |stored: &Option<Vec<ContainerStatus>>, wanted: &Option<Vec<ContainerStatus>>| {
        let entries = wanted.iter().flatten().filter_map(|new| {
            let old = stored.iter().flatten().find(|old| old.name == new.name);
            old.map_or_else(|| Some(new.clone()), |old| container_step(pod, old, new))
        });
        unless_empty(entries.collect())
    };
    PodStatus {
        init_container_statuses: step(&stored.init_container_statuses, &wanted.init_container_statuses),
        container_statuses: step(&stored.container_statuses, &wanted.container_statuses),
        ephemeral_container_statuses: step(&stored.ephemeral_container_statuses, &wanted.ephemeral_container_statuses),
        // It cannot change, and a static pod's status may be older than its mirror pod.
        qos_class: stored.qos_class.clone(),
        ..wanted.clone()
    }
}

fn container_step(pod: &Pod, old: &ContainerStatus, new: &ContainerStatus) -> Option<ContainerStatus> {
    let role = pod.container(&new.name).map_or(ContainerType::Main, |(role, _)| role);
    let is_binding = |code| is_final(pod, &new.name, code);
    if exit_code(&new.state).is_some() || !exit_code(&old.state).is_some_and(is_binding) {
        return Some(new.clone());
    }
    // The kubelet finds init containers by their place in the list, so none is ever left out.
    (role == ContainerType::Init).then(|| match exit_code(&new.last_state) {
        // After this failure the API server accepts any state.
        Some(code) if !is_binding(code) => {
            ContainerStatus { state: new.last_state.clone(), last_state: old.state.clone(), ..new.clone() }
        }
        _ => old.clone(),
    })
}

fn exit_code(state: &Option<ContainerState>) -> Option<i32> {
    Some(state.as_ref()?.terminated.as_ref()?.exit_code)
}
