//! A pod's status, as a pure function of what its worker knows.

mod api_values;
mod condition_state;
mod conditions;
mod containers;
mod inputs;
mod probe_conditions;
mod transitions;
#[cfg(test)]
pub mod validation;

use k8s_openapi::api::core::v1::{HostIP, PodIP, PodStatus, ResourceRequirements};
use keelet_model::ContainerType;

use self::api_values::{quantities, time, unless_empty, valid_ips};
pub use self::conditions::OWNED_CONDITIONS;
pub use self::inputs::StatusInputs;
pub use self::transitions::next_step;
use super::restart_policy::SyncPhase;

/// Returns the status to publish. A pod that was rejected at admission gets no conditions and no container statuses.
pub fn compute(inputs: &StatusInputs) -> PodStatus {
    let is_terminated = inputs.sync_phase == SyncPhase::Terminated;
    // A terminal phase frees the pod's resources for the scheduler, so it waits until nothing runs.
    let phase = inputs.terminal_phase().filter(|_| is_terminated).unwrap_or_else(|| inputs.active_phase());
    let failure = inputs.failure.filter(|_| is_terminated);
    let status = PodStatus {
        phase: Some(format!("{phase:?}")),
        reason: failure.map(|failure| failure.reason.clone()),
        message: failure.map(|failure| failure.message.clone()),
        start_time: inputs.previous.start_time.clone().or(Some(time(inputs.now))),
        // The API server sets the QoS class itself, and forbids a change of it.
        qos_class: inputs.reported.qos_class.clone().or_else(|| Some(format!("{:?}", inputs.pod.qos()))),
        observed_generation: inputs.generation(),
        ..PodStatus::default()
    };
    let was_rejected =
        failure.is_some() && inputs.previous.start_time.is_none() && inputs.observed.all_instances().next().is_none();
    if was_rejected {
        return status;
    }
    let listed = |wanted: fn(ContainerType) -> bool| {
        inputs
            .pod
            .containers()
            .filter(|(role, _)| wanted(*role))
            .map(|(role, container)| containers::status(inputs, role, container))
            .collect()
    };
    let by_name = |mut list: Vec<k8s_openapi::api::core::v1::ContainerStatus>| {
        list.sort_by(|a, b| a.name.cmp(&b.name));
        list
    };
    let node_ips = valid_ips(inputs.node_ips);
    let pod_ips = valid_ips(inputs.pod_ips);
    PodStatus {
        init_container_statuses: unless_empty(listed(|role| {
            matches!(role, ContainerType::Init | ContainerType::Sidecar)
        })),
        container_statuses: unless_empty(by_name(listed(|role| role == ContainerType::Main))),
        ephemeral_container_statuses: unless_empty(by_name(listed(|role| role == ContainerType::Ephemeral))),
        conditions: Some(conditions::all(inputs)),
        allocated_resources: inputs.actuated_pod.and_then(|_| quantities(&inputs.pod.exact_requests())),
        resources: inputs.actuated_pod.map(|actuated| ResourceRequirements {
            requests: quantities(&actuated.exact_requests()),
            limits: quantities(&actuated.limits().to_list()),
            claims: None,
        }),
        host_ip: node_ips.first().map(ToString::to_string),
        host_ips: unless_empty(node_ips.iter().map(|ip| HostIP { ip: ip.to_string() }).collect()),
        pod_ip: pod_ips.first().map(ToString::to_string),
        pod_ips: unless_empty(pod_ips.iter().map(|ip| PodIP { ip: ip.to_string() }).collect()),
        ..status
    }
}
