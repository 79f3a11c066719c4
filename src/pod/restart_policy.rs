//! Whether a pod's containers may still start, and whether one that has exited starts again.

use keelet_model::{ContainerType, Pod, RestartAction, RestartPolicy};

use super::observed_state::{Instance, ObservedState};

/// The states of a pod's worker. It passes through them in this order, and never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum SyncPhase {
    #[default]
    Active,
    /// Nothing will start again.
    Terminating,
    /// Nothing runs.
    Terminated,
}

/// Whether a container starts again after this instance has ended, for as long as its pod goes on.
pub fn is_restarted(pod: &Pod, observed: &ObservedState, instance: &Instance) -> bool {
    let Some((role, container)) = pod.container(&instance.name) else { return false };
    let code = instance.exit().map(|exit| exit.code);
    match role {
        ContainerType::Ephemeral => false,
        ContainerType::Sidecar => true,
        _ if instance.is_replaced() || restarts_all_containers(pod, instance) => true,
        ContainerType::Main => code.is_some_and(|code| pod.restarts_after(container, code)),
        ContainerType::Init if instance.has_succeeded() => {
            let is_in_use = observed.usable_sandbox(pod).is_some_and(|sandbox| sandbox.id == instance.sandbox_id);
            !is_in_use && !ends_with_its_sandbox(pod)
        }
        // An init container has also failed if the kernel killed one of its processes, though its code is then 0.
        ContainerType::Init => {
            pod.restart_policy_of(container) != RestartPolicy::Never
                || code.is_some_and(|code| pod.restarts_after(container, code))
        }
    }
}

/// Whether this instance has exited by itself with a code on which a rule restarts the whole pod.
pub fn restarts_all_containers(pod: &Pod, instance: &Instance) -> bool {
    !instance.is_replaced() && matches_restart_all(pod, instance)
}

/// Whether the instance's exit code matches a rule with the action `RestartAllContainers`.
pub fn matches_restart_all(pod: &Pod, instance: &Instance) -> bool {
    let action = || pod.container(&instance.name)?.1.restart_action(instance.exit()?.code);
    action() == Some(RestartAction::RestartAllContainers)
}

/// Whether a restart of all containers has been called for, and they have yet to be stopped and reset.
pub fn is_restarting_all_containers(pod: &Pod, observed: &ObservedState) -> bool {
    let mut latest = observed.instances.values().filter_map(|instances| instances.first());
    latest.any(|instance| restarts_all_containers(pod, instance))
}

/// Whether the pod gets no second sandbox, because that would run containers again which must run only once.
pub fn ends_with_its_sandbox(pod: &Pod) -> bool {
    let is_never = |policy| policy == RestartPolicy::Never;
    is_never(pod.spec.restart_policy) && pod.spec.containers.iter().all(|main| is_never(pod.restart_policy_of(main)))
}
