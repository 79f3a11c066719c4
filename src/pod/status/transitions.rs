//! The API server judges a status by the one that it replaces. This finds the step that it accepts.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, PodStatus};
use keelet_model::{Pod, RestartPolicy, Role};

/// Whether the API server refuses any other state than `terminated`, once it has seen this exit.
pub fn is_final(policy: RestartPolicy, role: Role, exit_code: i32) -> bool {
    match (role, policy) {
        (Role::Ephemeral, _) => true,
        (Role::Sidecar, _) | (_, RestartPolicy::Always) => false,
        (_, RestartPolicy::OnFailure) => exit_code == 0,
        (_, RestartPolicy::Never) => true,
    }
}

/// The nearest to `wanted` that may replace `stored`. It is `wanted` itself unless `stored` has a container as
/// terminated for good that is not.
///
/// - An init container runs again in a new sandbox. Its status goes on showing a run that has ended.
/// - Any other was reported wrongly. The rule compares only containers that are in both lists, so it is left out of
///   this step, and the next step has it as it is.
pub fn next_step(pod: &Pod, stored: &PodStatus, wanted: &PodStatus) -> PodStatus {
    let step = |stored: &Option<Vec<ContainerStatus>>, wanted: &Option<Vec<ContainerStatus>>| {
        let entries = wanted.iter().flatten().filter_map(|new| {
            let old = stored.iter().flatten().find(|old| old.name == new.name);
            old.map_or_else(|| Some(new.clone()), |old| container_step(pod, old, new))
        });
        super::unless_empty(entries.collect())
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
    let role = pod.container(&new.name).map_or(Role::Main, |(role, _)| role);
    let is_binding = |code| is_final(pod.spec.restart_policy, role, code);
    if exit_code(&new.state).is_some() || !exit_code(&old.state).is_some_and(is_binding) {
        return Some(new.clone());
    }
    // The kubelet finds init containers by their place in the list, so none is ever left out.
    (role == Role::Init).then(|| match exit_code(&new.last_state) {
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
