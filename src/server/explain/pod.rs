//! The report on one pod: its state, what it waits for, its history, and the steps of its start-up.

use std::fmt;

use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus};
use keelet_model::PodStatusExt;
use serde::Serialize;

use super::text;
use crate::client::events::timeline::{Entry, StartUp, Step, Wait};
use crate::pod::PodSnapshot;

/// Start-up steps that are shorter than this are left out of the text.
const MIN_STEP_SECONDS: f64 = 0.001;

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
struct ContainerReport {
    name: String,
    state: String,
    restarts: i32,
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
        let state = match status.state.clone().unwrap_or_default() {
            ContainerState { running: Some(_), .. } => "running".into(),
            ContainerState { terminated: Some(end), .. } => {
                format!("exited with {} ({})", end.exit_code, end.reason.unwrap_or_default())
            }
            ContainerState { waiting, .. } => {
                format!("waiting ({})", waiting.and_then(|it| it.reason).unwrap_or_default())
            }
        };
        Self { name: status.name.clone(), state, restarts: status.restart_count }
    }
}

impl fmt::Display for PodReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { pod, uid, source, phase, .. } = self;
        let readiness = if self.is_ready { "ready" } else { "not ready" };
        writeln!(out, "Pod {pod} is {phase} and {readiness} (UID {uid}, source {source})")?;
        self.failure.iter().try_for_each(|failure| writeln!(out, "  {}", text::sanitize(failure)))?;
        for ContainerReport { name, state, restarts } in &self.containers {
            writeln!(out, "  {name}: {state}, restarts: {restarts}")?;
        }
        text::write_waits_and_history(out, &self.waiting_for, &self.history)?;

        let Some(StartUp { began, ready_at, steps }) = &self.start_up else { return Ok(()) };
        let after = |time: &jiff::Timestamp| time.duration_since(*began).as_secs_f64();
        match ready_at {
            Some(end) => writeln!(out, "\nStart-up took {:.3} s", after(end))?,
            None => writeln!(out, "\nStart-up so far")?,
        }
        for Step { what, began, seconds } in steps.iter().filter(|step| step.seconds >= MIN_STEP_SECONDS) {
            writeln!(out, "  at {:8.3} s {seconds:8.3} s  {}", after(began), text::sanitize(what))?;
        }
        Ok(())
    }
}
