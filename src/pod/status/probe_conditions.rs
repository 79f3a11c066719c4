//! Turns the results of probes into the conditions `Initialized`, `ContainersReady` and `Ready`.
//!
//! Readiness probes decide `ContainersReady`, which together with the readiness gates decides `Ready`. The startup
//! probes of sidecars count towards `Initialized`.

use keelet_model::ContainerType;

use super::condition_state::{ConditionState, find_condition};
use super::inputs::{Phase, StatusInputs};

pub fn initialized(inputs: &StatusInputs) -> ConditionState {
    match inputs.incomplete_init().join(" ") {
        _ if inputs.terminal_phase() == Some(Phase::Succeeded) => ConditionState::with_reason(true, "PodCompleted", ""),
        names if names.is_empty() => ConditionState::new(true),
        names => ConditionState::with_reason(
            false,
            "ContainersNotInitialized",
            format!("containers with incomplete status: [{names}]"),
        ),
    }
}

pub fn containers_ready(inputs: &StatusInputs) -> ConditionState {
    let long_running =
        inputs.pod.containers().filter(|(role, _)| matches!(role, ContainerType::Sidecar | ContainerType::Main));
    let unready: Vec<&str> = long_running
        .filter(|(_, container)| !inputs.probe_status_of(container).ready)
        .map(|(_, container)| container.name.as_str())
        .collect();
    let state = match inputs.terminal_phase() {
        Some(Phase::Succeeded) => ConditionState::with_reason(false, "PodCompleted", ""),
        Some(_) => ConditionState::with_reason(false, "PodFailed", ""),
        None if unready.is_empty() => return ConditionState::new(true),
        None => ConditionState::with_reason(
            false,
            "ContainersNotReady",
            format!("containers with unready status: [{}]", unready.join(" ")),
        ),
    };
    ConditionState {
        since: unready.iter().filter_map(|name| inputs.observed.latest(name)?.exit()?.finished_at).min(),
        ..state
    }
}

pub fn readiness_gates(inputs: &StatusInputs) -> ConditionState {
    let unmet = inputs.pod.spec.readiness_gates.iter().filter_map(|gate| {
        let gate = &gate.condition_type;
        match find_condition(inputs.reported, gate).map(|condition| condition.status.as_str()) {
            Some("True") => None,
            Some(other) => Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {other}")),
            None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
        }
    });
    match unmet.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => ConditionState::new(true),
        message => ConditionState::with_reason(false, "ReadinessGatesNotReady", message),
    }
}
