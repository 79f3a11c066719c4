//! The waits that no action stands for, named for `keelet explain`. Actions name their own.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Role, StatusExt};

use super::plan::Task;
use super::setbacks::Setbacks;
use super::{DesiredState, Hold};
use crate::client::events::EventRecorder;
use crate::client::events::timeline::Waiting;

/// What is waited for, and why.
pub type Named = (String, Option<String>);

#[derive(Default)]
pub struct Waits(BTreeMap<String, Waiting>);

impl Waits {
    /// A wait that goes on keeps its age.
    pub fn replace(&mut self, current: Vec<Named>, events: &EventRecorder) {
        let mut old = std::mem::take(&mut self.0);
        for (what, cause) in current {
            let wait = old.remove(&what).unwrap_or_else(|| events.waiting_for(&what));
            wait.because(cause.as_deref());
            self.0.insert(what, wait);
        }
    }
}

pub fn of_active_pod(desired: &DesiredState, setbacks: &Setbacks, status: &PodStatus) -> Vec<Named> {
    let pod = &desired.pod;
    let mut waits = Vec::new();
    waits.extend(desired.held.as_ref().map(|hold| match hold {
        Hold::After(uids) => ("other pods to stop".into(), Some(format!("their UIDs: {}", uids.join(", ")))),
        Hold::Unconfirmed(why) => ("the API server to confirm it".into(), Some(why.clone())),
    }));
    waits.extend(pod.pending_resize.as_ref().map(|resize| ("room to resize".into(), Some(resize.message.clone()))));
    waits.extend(setbacks.all().map(|(task, obstacle)| {
        let what = match task {
            Task::Start(name) => format!("container {name}"),
            Task::Resize => "its resize".into(),
            _ => "its sandbox".into(),
        };
        (format!("the next try at {what}"), Some(format!("{}: {}", obstacle.reason, obstacle.message)))
    }));
    for (role, container) in pod.containers() {
        let found = status.container(&container.name);
        let Some(found) = found.filter(|it| it.state.as_ref().is_some_and(|state| state.running.is_some())) else {
            continue;
        };
        let what = match role {
            Role::Init => "the end of init container",
            Role::Main | Role::Sidecar if found.started != Some(true) => "the startup probe of",
            Role::Main | Role::Sidecar if !found.ready => "the readiness probe of",
            _ => continue,
        };
        waits.push((format!("{what} {}", container.name), None));
    }
    let reported = &desired.api_object().unwrap_or(pod).status;
    let closed = pod.spec.readiness_gates.iter().filter(|gate| !reported.holds(&gate.condition_type));
    waits.extend(closed.map(|gate| (format!("the readiness gate {}", gate.condition_type), None)));
    waits
}
