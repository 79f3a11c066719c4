//! Names what a pod waits for between its actions, for `keelet explain`. An action or a probe names its own waits.

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{ContainerType, Pod, PodStatusExt};

use super::back_off::BackOffs;
use super::exits::{OOM_KILLED, describe_oom_kill};
use super::plan::ActionKey;
use crate::client::events::WaitReason;
use crate::pod::desired_state::{DesiredState, Hold};
use crate::pod::waiting_reason::{CONFIG_ERROR, CRASH_LOOP_BACK_OFF, WaitingReason};

#[derive(Clone, Debug, PartialEq)]
pub struct NamedWait {
    pub reason: WaitReason,
    /// Completes the phrase "waiting for".
    pub what: String,
    pub cause: Option<String>,
}

impl NamedWait {
    pub fn new(reason: WaitReason, what: impl Into<String>, cause: Option<String>) -> Self {
        Self { reason, what: what.into(), cause }
    }
}

pub fn of_active_pod(desired: &DesiredState, back_offs: &BackOffs, status: &PodStatus) -> Vec<NamedWait> {
    let pod = &desired.pod;
    let mut waits = Vec::new();
    waits.extend(desired.held.as_ref().map(|hold| match hold {
        Hold::After(uids) => NamedWait::new(
            WaitReason::OtherPods,
            "other pods to stop",
            Some(format!("their UIDs: {}", uids.join(", "))),
        ),
        Hold::Unconfirmed(why) => {
            NamedWait::new(WaitReason::ApiServer, "the API server to confirm it", Some(why.clone()))
        }
    }));
    if let Some(resize) = &pod.pending_resize {
        waits.push(NamedWait::new(WaitReason::Resize, "room to resize", Some(resize.message.clone())));
    }
    waits.extend(back_offs.all().map(|(key, failure)| next_try(pod, status, key, failure)));
    for (_, container) in pod.containers().filter(|(role, _)| *role == ContainerType::Init) {
        let state = status.container(&container.name).and_then(|found| found.state.as_ref());
        if state.is_some_and(|state| state.running.is_some()) {
            let what = format!("the end of init container {}", container.name);
            waits.push(NamedWait::new(WaitReason::InitContainer, what, None));
        }
    }
    let reported = &desired.api_object().unwrap_or(pod).status;
    for gate in pod.spec.readiness_gates.iter().filter(|gate| !reported.has_condition(&gate.condition_type)) {
        let what = format!("the readiness gate {}", gate.condition_type);
        waits.push(NamedWait::new(WaitReason::ReadinessGate, what, None));
    }
    waits
}

fn next_try(pod: &Pod, status: &PodStatus, key: &ActionKey, failure: &WaitingReason) -> NamedWait {
    let mut reason = match failure.reason {
        CRASH_LOOP_BACK_OFF => WaitReason::CrashLoop,
        CONFIG_ERROR => WaitReason::ContainerConfig,
        "PostStartHookError" => WaitReason::Hook,
        "FailedPrepareDynamicResources" => WaitReason::Devices,
        _ if failure.is_about_image() => WaitReason::Image,
        _ if *key == ActionKey::Resize => WaitReason::Resize,
        _ => WaitReason::ContainerRuntime,
    };
    let mut cause = format!("{}: {}", failure.reason, failure.message);
    let what = match key {
        ActionKey::Start(name) => {
            let last_exit = status.container(name).and_then(|found| found.last_state.as_ref()?.terminated.as_ref());
            if let Some((exit, (_, container))) =
                last_exit.filter(|_| reason == WaitReason::CrashLoop).zip(pod.container(name))
            {
                let mut how = exit.reason.clone().unwrap_or_default();
                if how == OOM_KILLED {
                    reason = WaitReason::OomKilled;
                    how = describe_oom_kill(pod, container);
                }
                cause = format!("it exited with {} ({how}). {cause}", exit.exit_code);
            }
            format!("container {name}")
        }
        ActionKey::Resize => "its resize".into(),
        _ => "its sandbox".into(),
    };
    NamedWait::new(reason, format!("the next try at {what}"), Some(cause))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_crash_loop_is_explained_by_the_last_exit() {
        let limited = "containers: [{name: c, resources: {limits: {memory: 24Mi}}}]";
        for (spec, exit_reason, reason, how) in [
            (limited, "Error", WaitReason::CrashLoop, "Error"),
            (limited, OOM_KILLED, WaitReason::OomKilled, "OOMKilled, with a memory limit of 24Mi"),
            ("containers: [{name: c}]", OOM_KILLED, WaitReason::OomKilled, "OOMKilled without a memory limit"),
        ] {
            let last_state = json!({"terminated": {"exitCode": 137, "reason": exit_reason}});
            let status = serde_json::from_value(json!({"containerStatuses": [{"name": "c", "lastState": last_state}]}));
            let failure = WaitingReason::new(CRASH_LOOP_BACK_OFF, "back-off 10s");
            let wait = next_try(&Pod::sample(spec), &status.unwrap(), &ActionKey::Start("c".into()), &failure);
            assert_eq!(wait.reason, reason);
            assert!(wait.cause.as_ref().unwrap().starts_with(&format!("it exited with 137 ({how}")), "{wait:?}");
        }
    }
}
