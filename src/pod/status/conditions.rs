//! Assembles the pod conditions that the node owns, and keeps their transition times.

use k8s_openapi::api::core::v1::PodCondition;

use super::api_values::time;
use super::condition_state::{ConditionState, find_condition};
use super::inputs::{Phase, StatusInputs};
use super::probe_conditions::{containers_ready, initialized, readiness_gates};
use crate::pod::restart_policy::{SyncPhase, is_restarting_all_containers};

/// The conditions that the node sets and removes. `DisruptionTarget` is not among them: others set it too, so the node
/// only ever adds it.
pub const OWNED_CONDITIONS: [&str; 8] = [
    "PodScheduled",
    "PodReadyToStartContainers",
    "Initialized",
    "ContainersReady",
    "Ready",
    "PodResizePending",
    "PodResizeInProgress",
    "AllContainersRestarting",
];

pub fn all(inputs: &StatusInputs) -> Vec<PodCondition> {
    let containers_ready = containers_ready(inputs);
    let mut states = vec![
        ("PodReadyToStartContainers", ConditionState::new(inputs.observed.usable_sandbox(inputs.pod).is_some())),
        ("Initialized", initialized(inputs)),
        ("Ready", if containers_ready.is_true { readiness_gates(inputs) } else { containers_ready.clone() }),
        ("ContainersReady", containers_ready),
        ("PodScheduled", ConditionState::new(true)),
    ];
    if let Some(pending) = inputs.pod.pending_resize.as_ref().filter(|_| inputs.terminal_phase().is_none()) {
        let reason = if pending.is_infeasible { "Infeasible" } else { "Deferred" };
        states.push(("PodResizePending", ConditionState::with_reason(true, reason, &pending.message)));
    }
    if let Some(waiting_reason) = inputs.resizing {
        let state = waiting_reason
            .map_or(ConditionState::new(true), |why| ConditionState::with_reason(true, why.reason, &why.message));
        states.push(("PodResizeInProgress", state));
    }
    if inputs.pod.can_restart_all_containers() {
        states.push(("AllContainersRestarting", all_containers_restarting(inputs)));
    }
    if let Some(message) = inputs.failure.and_then(|failure| failure.disruption.as_ref()) {
        states.push(("DisruptionTarget", ConditionState::with_reason(true, "TerminationByKubelet", message)));
    }
    states.into_iter().map(|(kind, state)| condition(inputs, kind, state)).collect()
}

fn all_containers_restarting(inputs: &StatusInputs) -> ConditionState {
    match inputs.terminal_phase() {
        Some(Phase::Succeeded) => ConditionState::with_reason(false, "PodCompleted", ""),
        Some(_) => ConditionState::with_reason(false, "PodFailed", ""),
        None if inputs.sync_phase == SyncPhase::Active && is_restarting_all_containers(inputs.pod, inputs.observed) => {
            ConditionState::with_reason(
                true,
                "RestartAllContainersStarted",
                "container exited with restart policy rule",
            )
        }
        None => ConditionState::new(false),
    }
}

fn condition(inputs: &StatusInputs, kind: &str, state: ConditionState) -> PodCondition {
    let status = if state.is_true { "True" } else { "False" };
    let previous = find_condition(inputs.previous, kind);
    let last_transition = previous.and_then(|previous| previous.last_transition_time.clone());
    let transition = match last_transition {
        Some(unchanged) if previous.is_some_and(|previous| previous.status == status) => unchanged,
        last => time(state.since.filter(|since| last.is_some_and(|last| last.0 <= *since)).unwrap_or(inputs.now)),
    };
    PodCondition {
        type_: kind.into(),
        status: status.into(),
        reason: Some(state.reason.to_owned()).filter(|reason| !reason.is_empty()),
        message: Some(state.message).filter(|message| !message.is_empty()),
        last_transition_time: Some(transition),
        observed_generation: inputs.generation(),
        last_probe_time: None,
    }
}
