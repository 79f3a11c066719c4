//! The metrics of alignment, which the CPU manager adds to as well.

use crate::metrics::{Counter, Histogram};

pub static REQUESTS: Counter =
    Counter::new("kubelet_topology_manager_admission_requests_total", "Pods that were to be given resources", &[]);
pub static ERRORS: Counter =
    Counter::new("kubelet_topology_manager_admission_errors_total", "Pods that were refused their resources", &[]);
pub static DURATION: Histogram = Histogram::with_buckets(
    "kubelet_topology_manager_admission_duration_ms",
    "The times to align and allocate a pod's resources",
    &[],
    &[0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 51.2, 102.4, 204.8, 409.6, 819.2],
);

static ALIGNED: Counter = Counter::new(
    "kubelet_container_aligned_compute_resources_count",
    "Allocations that keep within a boundary",
    &["scope", "boundary"],
);
static UNALIGNED: Counter = Counter::new(
    "kubelet_container_aligned_compute_resources_failure_count",
    "Allocations that failed to keep within a boundary",
    &["scope", "boundary"],
);

/// Serves the series at zero, so that an alert sees the first failure as an increase.
pub fn register() {
    REQUESTS.with(&[]);
    ERRORS.with(&[]);
    DURATION.with(&[]);
    for labels in [["container", "numa_node"], ["pod", "numa_node"], ["container", "physical_cpu"]] {
        ALIGNED.with(&labels);
        UNALIGNED.with(&labels);
    }
}

pub fn count_alignment(scope: &str, boundary: &str, has_succeeded: bool) {
    let counter = if has_succeeded { &ALIGNED } else { &UNALIGNED };
    counter.with(&[scope, boundary]).inc();
}
