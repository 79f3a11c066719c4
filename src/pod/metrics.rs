//! The metrics of pods' admission, starts, ends, resizes and workers, under the kubelet's names.

use std::collections::BTreeMap;

use keelet_model::{CPU, ContainerType, MEMORY, PendingResize, Pod, ResourceList};

use crate::metrics::{Counter, Gauge, Histogram};

const START_BUCKETS: &[f64] = &[
    0.5, 1., 2., 3., 4., 5., 6., 8., 10., 20., 30., 45., 60., 120., 180., 240., 300., 360., 480., 600., 900., 1200.,
    1800., 2700., 3600.,
];
const STATUS_BUCKETS: &[f64] = &[0.01, 0.05, 0.1, 0.5, 1., 5., 10., 20., 30., 45., 60.];
const RESIZE_BUCKETS: &[f64] = &[10., 50., 100., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 3e4, 6e4, 12e4, 3e5, 6e5];

pub static ADMISSION_REJECTIONS: Counter =
    Counter::new("kubelet_admission_rejections_total", "Rejected pods", &["reason"]);
pub static PREEMPTIONS: Counter =
    Counter::new("kubelet_preemptions", "Pods stopped for a critical one", &["preemption_signal"]);
pub static ORPHANS: Counter =
    Counter::new("kubelet_orphaned_runtime_pods_total", "Pods found on the node that no source wants", &[]);
pub static RESTARTED_PODS: Counter =
    Counter::new("kubelet_restarted_pods_total", "Pods that were wanted again while they ended", &["static"]);
pub static CONTAINERS_PER_POD: Histogram =
    Histogram::with_buckets("kubelet_containers_per_pod_count", "Containers of each pod", &[], &[1., 2., 4., 8., 16.]);

pub static WORKER_START_DURATION: Histogram =
    Histogram::new("kubelet_pod_worker_start_duration_seconds", "From a pod's admission until its worker runs", &[]);
pub static WORKER_DURATION: Histogram =
    Histogram::new("kubelet_pod_worker_duration_seconds", "One pass of a pod's worker", &["operation_type"]);
pub static STATUS_SYNC_DURATION: Histogram = Histogram::with_buckets(
    "kubelet_pod_status_sync_duration_seconds",
    "From a change of a pod's status until the API server has it",
    &[],
    STATUS_BUCKETS,
);
pub static RELIST_DURATION: Histogram =
    Histogram::new("kubelet_pleg_relist_duration_seconds", "One look at all pods", &[]);
pub static RELIST_INTERVAL: Histogram = Histogram::with_buckets(
    "kubelet_pleg_relist_interval_seconds",
    "Between two looks at all pods",
    &[],
    START_BUCKETS,
);

pub static START_DURATION: Histogram = Histogram::with_buckets(
    "kubelet_pod_start_duration_seconds",
    "From first seeing a pod until it runs",
    &[],
    START_BUCKETS,
);
pub static START_TOTAL_DURATION: Histogram = Histogram::with_buckets(
    "kubelet_pod_start_total_duration_seconds",
    "From a pod's creation until all its containers have started",
    &[],
    START_BUCKETS,
);
pub static START_SLI_DURATION: Histogram = Histogram::with_buckets(
    "kubelet_pod_start_sli_duration_seconds",
    "The same, without image pulls and init containers",
    &[],
    START_BUCKETS,
);
pub static FIRST_NETWORK_POD_START: Gauge = Gauge::new(
    "kubelet_first_network_pod_start_sli_duration_seconds",
    "The same, for the first pod with a network of its own",
    &[],
);

pub static STARTED_PODS: Counter = Counter::new("kubelet_started_pods_total", "Attempts to start a sandbox", &[]);
pub static STARTED_PODS_ERRORS: Counter =
    Counter::new("kubelet_started_pods_errors_total", "Failed attempts to start a sandbox", &[]);
pub static STARTED_USER_NAMESPACED_PODS: Counter =
    Counter::new("kubelet_started_user_namespaced_pods_total", "Attempts to start a sandbox in a user namespace", &[]);
pub static STARTED_USER_NAMESPACED_PODS_ERRORS: Counter = Counter::new(
    "kubelet_started_user_namespaced_pods_errors_total",
    "Failed attempts to start a sandbox in a user namespace",
    &[],
);
pub static RUN_SANDBOX_DURATION: Histogram =
    Histogram::new("kubelet_run_podsandbox_duration_seconds", "The times of RunPodSandbox", &["runtime_handler"]);
pub static RUN_SANDBOX_ERRORS: Counter =
    Counter::new("kubelet_run_podsandbox_errors_total", "Failed calls of RunPodSandbox", &["runtime_handler"]);

pub static STARTED_CONTAINERS: Counter =
    Counter::new("kubelet_started_containers_total", "Attempts to start a container", &["container_type"]);
pub static STARTED_CONTAINERS_ERRORS: Counter = Counter::new(
    "kubelet_started_containers_errors_total",
    "Failed attempts to start a container",
    &["container_type", "code"],
);
pub static TERMINATED_CONTAINERS: Counter = Counter::new(
    "kubelet_terminated_containers_total",
    "Containers that were seen to end",
    &["container_type", "exit_code", "reason"],
);
pub static IMAGE_VOLUMES_REQUESTED: Counter =
    Counter::new("kubelet_image_volume_requested_total", "Image volumes of containers that were to start", &[]);
pub static IMAGE_VOLUMES_MOUNTED: Counter =
    Counter::new("kubelet_image_volume_mounted_succeed_total", "Image volumes of containers that started", &[]);
pub static IMAGE_VOLUMES_ERRORS: Counter =
    Counter::new("kubelet_image_volume_mounted_errors_total", "Image volumes of containers that failed to start", &[]);
pub static HOOK_HTTP_FALLBACKS: Counter =
    Counter::new("kubelet_lifecycle_handler_http_fallbacks_total", "Hooks that fell back from HTTPS to HTTP", &[]);
pub static SLEEPS_CUT_SHORT: Counter =
    Counter::new("kubelet_sleep_action_terminated_early_total", "Sleep hooks that were cut short", &[]);

pub static RESIZE_DURATION: Histogram = Histogram::with_buckets(
    "kubelet_pod_resize_duration_milliseconds",
    "The time to apply a resize",
    &["success"],
    RESIZE_BUCKETS,
);
static REQUESTED_RESIZES: Counter = Counter::new(
    "kubelet_container_requested_resizes_total",
    "Changes to a container's request or limit",
    &["resource", "requirement", "operation"],
);
static INFEASIBLE_RESIZES: Counter =
    Counter::new("kubelet_pod_infeasible_resizes_total", "Resizes that cannot be done", &["reason_detail"]);
static DEFERRED_ACCEPTED_RESIZES: Counter = Counter::new(
    "kubelet_pod_deferred_accepted_resizes_total",
    "Resizes that were admitted after a wait",
    &["retry_trigger"],
);

/// Serves the counters at zero, so that a rate over them shows their first step.
pub fn expose_counters() {
    let unlabelled = [
        &ORPHANS,
        &STARTED_PODS,
        &STARTED_PODS_ERRORS,
        &STARTED_USER_NAMESPACED_PODS,
        &STARTED_USER_NAMESPACED_PODS_ERRORS,
        &IMAGE_VOLUMES_REQUESTED,
        &IMAGE_VOLUMES_MOUNTED,
        &IMAGE_VOLUMES_ERRORS,
        &HOOK_HTTP_FALLBACKS,
        &SLEEPS_CUT_SHORT,
    ];
    for counter in unlabelled {
        counter.with(&[]);
    }
    for is_static in ["", "true"] {
        RESTARTED_PODS.with(&[is_static]);
    }
    FIRST_NETWORK_POD_START.with(&[]);
}

/// Returns the value of the label `container_type`.
pub fn container_type(role: ContainerType) -> &'static str {
    match role {
        ContainerType::Main => "container",
        ContainerType::Init | ContainerType::Sidecar => "init_container",
        ContainerType::Ephemeral => "ephemeral_container",
    }
}

/// Returns the value of the label `reason`. Each extended resource would otherwise make a series of its own.
pub fn rejection_reason(reason: &str) -> &str {
    let is_extended = reason.starts_with("OutOf") && (reason.contains('/') || reason.contains("hugepages-"));
    if is_extended { "OutOfExtendedResources" } else { reason }
}

/// Counts what differs between two versions of a pod, and what has become of its pending resize.
pub fn count_resize(before: &Pod, after: &Pod, was_pending: Option<&PendingResize>, pending: Option<&PendingResize>) {
    let old_containers: BTreeMap<_, _> = before.containers().map(|(_, old)| (&old.name, &old.resources)).collect();
    let mut is_changed = before.spec.resources != after.spec.resources;
    for (_, container) in after.containers() {
        let Some(old) = old_containers.get(&container.name) else { continue };
        is_changed |= **old != container.resources;
        count_changes("requests", &old.requests, &container.resources.requests);
        count_changes("limits", &old.limits, &container.resources.limits);
    }
    match (was_pending, pending) {
        (_, Some(PendingResize { infeasible_reason: Some(detail), .. })) if is_changed => {
            INFEASIBLE_RESIZES.with(&[detail]).inc()
        }
        (Some(PendingResize { is_infeasible: false, .. }), None) => {
            DEFERRED_ACCEPTED_RESIZES.with(&[if is_changed { "pod_resized" } else { "pods_removed" }]).inc();
        }
        _ => {}
    }
}

fn count_changes(requirement: &str, old: &ResourceList, new: &ResourceList) {
    for resource in [CPU, MEMORY] {
        let amount_in =
            |list: &ResourceList| list.get(resource).map(|quantity| keelet_model::amount(resource, quantity));
        let operation = match (amount_in(old), amount_in(new)) {
            (None, Some(_)) => "add",
            (Some(_), None) => "remove",
            (Some(old), Some(new)) if new > old => "increase",
            (Some(old), Some(new)) if new < old => "decrease",
            _ => continue,
        };
        REQUESTED_RESIZES.with(&[resource, requirement, operation]).inc();
    }
}
