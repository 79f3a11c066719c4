//! The conditions that the node owns.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodCondition, PodStatus};
use keelet_model::Role;

use super::{Facts, Phase, time};

/// `DisruptionTarget` is not among them: others set it too, so the node only ever adds it.
pub const OWNED_CONDITIONS: [&str; 7] = [
    "PodScheduled",
    "PodReadyToStartContainers",
    "Initialized",
    "ContainersReady",
    "Ready",
    "PodResizePending",
    "PodResizeInProgress",
];

#[derive(Clone, Default)]
struct Finding {
    holds: bool,
    reason: &'static str,
    message: String,
    /// When it came about, where the runtime tells. Else it is now.
    since: Option<Timestamp>,
}

impl Finding {
    fn plain(holds: bool) -> Self {
        Self { holds, ..Self::default() }
    }

    fn because(holds: bool, reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds, reason, message: message.into(), since: None }
    }
}

pub fn all(facts: &Facts) -> Vec<PodCondition> {
    let containers_ready = containers_ready(facts);
    let mut findings = vec![
        ("PodReadyToStartContainers", Finding::plain(facts.observed.usable_sandbox(facts.pod).is_some())),
        ("Initialized", initialized(facts)),
        ("Ready", if containers_ready.holds { gates(facts) } else { containers_ready.clone() }),
        ("ContainersReady", containers_ready),
        ("PodScheduled", Finding::plain(true)),
    ];
    if let Some(pending) = facts.pod.pending_resize.as_ref().filter(|_| facts.outcome().is_none()) {
        let reason = if pending.is_infeasible { "Infeasible" } else { "Deferred" };
        findings.push(("PodResizePending", Finding::because(true, reason, &pending.message)));
    }
    if let Some(waiting_reason) = facts.resizing {
        let finding =
            waiting_reason.map_or(Finding::plain(true), |why| Finding::because(true, why.reason, &why.message));
        findings.push(("PodResizeInProgress", finding));
    }
    if let Some(message) = facts.failure.and_then(|failure| failure.disruption.as_ref()) {
        findings.push(("DisruptionTarget", Finding::because(true, "TerminationByKubelet", message)));
    }
    findings.into_iter().map(|(kind, finding)| condition(facts, kind, finding)).collect()
}

fn find<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

fn condition(facts: &Facts, kind: &str, finding: Finding) -> PodCondition {
    let status = if finding.holds { "True" } else { "False" };
    let previous = find(facts.previous, kind);
    let last_transition = previous.and_then(|previous| previous.last_transition_time.clone());
    let transition = match last_transition {
        Some(unchanged) if previous.is_some_and(|previous| previous.status == status) => unchanged,
        last => time(finding.since.filter(|since| last.is_some_and(|last| last.0 <= *since)).unwrap_or(facts.now)),
    };
    PodCondition {
        type_: kind.into(),
        status: status.into(),
        reason: Some(finding.reason.to_owned()).filter(|reason| !reason.is_empty()),
        message: Some(finding.message).filter(|message| !message.is_empty()),
        last_transition_time: Some(transition),
        observed_generation: facts.generation(),
        last_probe_time: None,
    }
}

fn initialized(facts: &Facts) -> Finding {
    match facts.incomplete_init().join(" ") {
        _ if facts.outcome() == Some(Phase::Succeeded) => Finding::because(true, "PodCompleted", ""),
        names if names.is_empty() => Finding::plain(true),
        names => {
            Finding::because(false, "ContainersNotInitialized", format!("containers with incomplete status: [{names}]"))
        }
    }
}

fn containers_ready(facts: &Facts) -> Finding {
    let lasting = facts.pod.containers().filter(|(role, _)| matches!(role, Role::Sidecar | Role::Main));
    let unready: Vec<&str> =
        lasting.filter(|(_, one)| !facts.probe_status_of(one).ready).map(|(_, one)| one.name.as_str()).collect();
    let finding = match facts.outcome() {
        Some(Phase::Succeeded) => Finding::because(false, "PodCompleted", ""),
        Some(_) => Finding::because(false, "PodFailed", ""),
        None if unready.is_empty() => return Finding::plain(true),
        None => Finding::because(
            false,
            "ContainersNotReady",
            format!("containers with unready status: [{}]", unready.join(" ")),
        ),
    };
    Finding {
        since: unready.iter().filter_map(|name| facts.observed.latest(name)?.exit()?.finished_at).min(),
        ..finding
    }
}

fn gates(facts: &Facts) -> Finding {
    let closed = facts.pod.spec.readiness_gates.iter().filter_map(|gate| {
        let gate = &gate.condition_type;
        match find(facts.reported, gate).map(|condition| condition.status.as_str()) {
            Some("True") => None,
            Some(other) => Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {other}")),
            None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
        }
    });
    match closed.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => Finding::plain(true),
        message => Finding::because(false, "ReadinessGatesNotReady", message),
    }
}
