//! Names what a pod waits for between its actions, for `keelet explain`. An action under way names its own waits.

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{ContainerType, PodStatusExt};

use super::back_off::BackOffs;
use super::plan::ActionKey;
use crate::pod::desired_state::{DesiredState, Hold};

/// What is waited for, and why.
pub type NamedWait = (String, Option<String>);

pub fn of_active_pod(desired: &DesiredState, back_offs: &BackOffs, status: &PodStatus) -> Vec<NamedWait> {
    let pod = &desired.pod;
    let mut waits = Vec::new();
    waits.extend(desired.held.as_ref().map(|hold| match hold {
        Hold::After(uids) => ("other pods to stop".into(), Some(format!("their UIDs: {}", uids.join(", ")))),
        Hold::Unconfirmed(why) => ("the API server to confirm it".into(), Some(why.clone())),
    }));
    waits.extend(pod.pending_resize.as_ref().map(|resize| ("room to resize".into(), Some(resize.message.clone()))));
    waits.extend(back_offs.all().map(|(key, waiting_reason)| {
        let what = match key {
            ActionKey::Start(name) => format!("container {name}"),
            ActionKey::Resize => "its resize".into(),
            _ => "its sandbox".into(),
        };
        (format!("the next try at {what}"), Some(format!("{}: {}", waiting_reason.reason, waiting_reason.message)))
    }));
    for (role, container) in pod.containers() {
        let found = status.container(&container.name);
        let Some(found) = found.filter(|it| it.state.as_ref().is_some_and(|state| state.running.is_some())) else {
            continue;
        };
        let what = match role {
            ContainerType::Init => "the end of init container",
            ContainerType::Main | ContainerType::Sidecar if found.started != Some(true) => "the startup probe of",
            ContainerType::Main | ContainerType::Sidecar if !found.ready => "the readiness probe of",
            _ => continue,
        };
        waits.push((format!("{what} {}", container.name), None));
    }
    let reported = &desired.api_object().unwrap_or(pod).status;
    let closed = pod.spec.readiness_gates.iter().filter(|gate| !reported.has_condition(&gate.condition_type));
    waits.extend(closed.map(|gate| (format!("the readiness gate {}", gate.condition_type), None)));
    waits
}
