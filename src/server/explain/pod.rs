//! The report on one pod: its state, what it waits for, its history, and the steps of its start-up.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, ContainerStatus};
use keelet_model::PodStatusExt;
use serde::Serialize;

use super::{start_up, text};
use crate::client::events::timeline::{Entry, StartUp, Wait};
use crate::pod::PodSnapshot;

/// The field names are the keys of `keelet explain -o json`, which scripts read.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodReport {
    pod: String,
    uid: String,
    source: &'static str,
    phase: String,
    /// Why the node has evicted, stopped or rejected the pod.
    failure: Option<String>,
    is_ready: bool,
    containers: Vec<ContainerReport>,
    waiting_for: Vec<Wait>,
    history: Vec<Entry>,
    start_up: Option<StartUp>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ContainerReport {
    name: String,
    state: String,
    restarts: i32,
    /// How the instance before this one has ended.
    last_state: Option<String>,
}

impl PodReport {
    pub fn new(snapshot: &PodSnapshot) -> Self {
        let PodSnapshot { pod, status, .. } = snapshot;
        let timeline = snapshot.events().timeline();
        Self {
            pod: pod.to_string(),
            uid: pod.meta.uid.clone(),
            source: pod.source.name(),
            phase: status.phase.clone().unwrap_or("Pending".into()),
            failure: status.reason.as_ref().zip(status.message.as_ref()).map(|(why, text)| format!("{why}: {text}")),
            is_ready: status.has_condition("Ready"),
            containers: status.containers().map(ContainerReport::new).collect(),
            waiting_for: timeline.waits.into_values().collect(),
            history: timeline.history.into(),
            start_up: timeline.start_up,
        }
    }
}

impl ContainerReport {
    /// Leaves out the termination message, because that is the container's own text.
    fn new(status: &ContainerStatus) -> Self {
        let describe = |end: ContainerStateTerminated| {
            format!("exited with {} ({})", end.exit_code, end.reason.unwrap_or_default())
        };
        let state = match status.state.clone().unwrap_or_default() {
            ContainerState { running: Some(_), .. } => "running".into(),
            ContainerState { terminated: Some(end), .. } => describe(end),
            ContainerState { waiting, .. } => {
                format!("waiting ({})", waiting.and_then(|it| it.reason).unwrap_or_default())
            }
        };
        let last_state = status.last_state.clone().and_then(|state| state.terminated).map(describe);
        Self { name: status.name.clone(), state, restarts: status.restart_count, last_state }
    }
}

impl fmt::Display for PodReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { pod, uid, source, phase, .. } = self;
        let readiness = if self.is_ready { "ready" } else { "not ready" };
        writeln!(out, "Pod {pod} is {phase} and {readiness} (UID {uid}, source {source})")?;
        self.failure.iter().try_for_each(|failure| writeln!(out, "  {}", text::sanitize(failure)))?;
        for ContainerReport { name, state, restarts, last_state } in &self.containers {
            let before = last_state.as_ref().map(|state| format!("; before, it {state}")).unwrap_or_default();
            writeln!(out, "  {name}: {}", text::sanitize(&format!("{state}, restarts: {restarts}{before}")))?;
        }
        writeln!(out, "\nWaiting for{}", if self.waiting_for.is_empty() { " nothing" } else { "" })?;
        text::write_waits(out, &self.waiting_for)?;
        text::write_history(out, &self.history)?;
        self.start_up.iter().try_for_each(|start| start_up::write(out, start, &self.waiting_for, Timestamp::now()))
    }
}
