//! Tells of the containers that have ended: in the log, in a metric, and for an OOM kill in an event.

use keelet_model::{Container, MEMORY, Pod};
use tracing::info;

use crate::client::events::EventRecorder;
use crate::pod::metrics;
use crate::pod::observed_state::{Observation, ObservedState};

/// The reason that CRI gives a container which the kernel has killed for lack of memory.
pub const OOM_KILLED: &str = "OOMKilled";

/// Reports the containers that have ended since `known` was observed. What had ended before keelet started is left out.
pub fn report(observation: &Observation, known: &ObservedState, pod: &Pod, events: &EventRecorder) {
    if known.sandboxes.is_empty() {
        return;
    }
    let was_ended = |id: &str| known.all_instances().any(|instance| instance.id == id && instance.exit().is_some());
    for instance in observation.instances.iter().filter(|instance| !was_ended(&instance.id)) {
        let Some((exit, (role, container))) = instance.exit().zip(pod.container(&instance.name)) else { continue };
        metrics::TERMINATED_CONTAINERS
            .with(&[metrics::container_type(role), &exit.code.to_string(), &exit.reason])
            .inc();
        info!(%pod, container = container.name, exit_code = exit.code, reason = exit.reason, "a container has exited");
        if exit.reason == OOM_KILLED {
            let message = format!("Container {} was {}", container.name, describe_oom_kill(pod, container));
            events.about_container(role, &container.name).warning(OOM_KILLED, message);
        }
    }
}

/// The kernel does not say which limit was reached, so this names the nearest one.
pub fn describe_oom_kill(pod: &Pod, container: &Container) -> String {
    match (container.resources.limits.get(MEMORY), pod.spec.resources.limits.get(MEMORY)) {
        (Some(limit), _) => format!("{OOM_KILLED}, with a memory limit of {limit}"),
        (None, Some(limit)) => format!("{OOM_KILLED}, with a memory limit of {limit} for its pod"),
        (None, None) => format!("{OOM_KILLED} without a memory limit, so the node itself ran short"),
    }
}
