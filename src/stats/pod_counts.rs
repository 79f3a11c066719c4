//! The gauges that count the node's pods and containers by their state.

use keelet_model::{ContainerType, PodStatusExt};

use super::exposition::{Exposition, Labels};
use crate::client::events::WaitReason;
use crate::pod::{PodSnapshot, Stage};

/// `pods` includes those that are being cleaned up.
pub fn add(text: &mut Exposition, pods: &[PodSnapshot]) {
    let no_labels = Labels::default();
    let sum = |of_pod: &dyn Fn(&PodSnapshot) -> usize| Some(pods.iter().map(of_pod).sum::<usize>());
    let count = |is_counted: &dyn Fn(&PodSnapshot) -> bool| sum(&|pod| is_counted(pod).into());
    let is_active = |pod: &PodSnapshot| pod.is_wanted() && pod.stage == Stage::Live;

    text.add("kubelet_running_pods", &no_labels, count(&|pod| pod.running.sandbox.is_some()));
    text.add("kubelet_mirror_pods", &no_labels, count(&|pod| pod.is_wanted() && pod.pod.is_static()));
    let in_state = |state| Labels::of([("container_state", state)]);
    text.add("kubelet_running_containers", &in_state("running"), sum(&|pod| pod.running.containers.len()));
    text.add("kubelet_running_containers", &in_state("exited"), sum(&|pod| pod.running.exited));
    let ephemeral =
        |pod: &PodSnapshot| pod.pod.containers().filter(|(role, _)| *role == ContainerType::Ephemeral).count();
    text.add("kubelet_managed_ephemeral_containers", &no_labels, sum(&ephemeral));

    for (is_static, label) in [(false, ""), (true, "true")] {
        let labels = Labels::of([("static", label)]);
        let count = |is_counted: &dyn Fn(&PodSnapshot) -> bool| {
            count(&|pod| pod.pod.is_static() == is_static && is_counted(pod))
        };
        text.add("kubelet_desired_pods", &labels, count(&PodSnapshot::is_wanted));
        text.add("kubelet_active_pods", &labels, count(&is_active));
        for (is_wanted, config) in [(true, "desired"), (false, "orphan")] {
            for lifecycle in ["sync", "terminating", "terminated"] {
                let matching = count(&|pod| pod.is_wanted() == is_wanted && lifecycle_of(pod) == lifecycle);
                text.add("kubelet_working_pods", &labels.and("config", config).and("lifecycle", lifecycle), matching);
            }
        }
    }

    let stuck: Vec<_> = pods.iter().map(|pod| pod.events().stuck_waits()).collect();
    for reason in WaitReason::ALL {
        let count = stuck.iter().filter(|waits| waits.iter().any(|wait| wait.reason == reason)).count();
        text.add("keelet_stuck_pods", &Labels::of([("reason", &reason.name())]), Some(count));
    }

    text.add(
        "kubelet_pod_in_progress_resizes",
        &no_labels,
        count(&|pod| is_active(pod) && pod.status.has_condition("PodResizeInProgress")),
    );
    for (is_infeasible, reason) in [(false, "deferred"), (true, "infeasible")] {
        let is_pending = |pod: &PodSnapshot| {
            pod.pod.pending_resize.as_ref().is_some_and(|resize| resize.is_infeasible == is_infeasible)
        };
        text.add(
            "kubelet_pod_pending_resizes",
            &Labels::of([("reason", reason)]),
            count(&|pod| is_active(pod) && is_pending(pod)),
        );
    }
}

fn lifecycle_of(pod: &PodSnapshot) -> &'static str {
    if pod.stage > Stage::Live {
        "terminated"
    } else if !pod.is_wanted() || pod.has_failure() || pod.pod.meta.deletion_timestamp.is_some() {
        "terminating"
    } else {
        "sync"
    }
}
