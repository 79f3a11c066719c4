//! Whether a pod's containers may still start, and whether one that has exited starts again.

use keelet_model::{ContainerType, Pod, RestartPolicy};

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
pub fn is_restarted(pod: &Pod, observed: &ObservedState, role: ContainerType, instance: &Instance) -> bool {
    let policy = pod.spec.restart_policy;
    match role {
        ContainerType::Main => {
            let has_failed = instance.exit().is_some_and(|exit| exit.code != 0);
            instance.is_replaced()
                || policy == RestartPolicy::Always
                || (policy == RestartPolicy::OnFailure && has_failed)
        }
        ContainerType::Init => {
            let is_in_use = observed.usable_sandbox(pod).is_some_and(|sandbox| sandbox.id == instance.sandbox_id);
            policy != RestartPolicy::Never && !(instance.has_succeeded() && is_in_use)
        }
        ContainerType::Sidecar => true,
        ContainerType::Ephemeral => false,
    }
}
