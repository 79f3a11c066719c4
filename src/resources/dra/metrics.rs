//! The metrics of dynamic resource allocation.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::metrics::{Gauge, Histogram};

const BUCKETS: &[f64] = &[0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 51.2];

static OPERATIONS: Histogram = Histogram::with_buckets(
    "dra_operations_duration_seconds",
    "The times to prepare or unprepare all claims of a pod",
    &["operation_name", "is_error"],
    BUCKETS,
);
pub static CALLS: Histogram = Histogram::with_buckets(
    "dra_grpc_operations_duration_seconds",
    "The times of calls to DRA drivers",
    &["driver_name", "method_name", "grpc_status_code"],
    BUCKETS,
);
static IN_USE: Gauge = Gauge::new("dra_resource_claims_in_use", "The claims that are prepared", &["driver_name"]);

/// Serves the family before any pod has a claim, as the kubelet does.
pub fn register() {
    for operation in ["PrepareResources", "UnprepareResources"] {
        OPERATIONS.with(&[operation, "false"]);
    }
}

pub async fn timed<E>(operation: &str, work: impl Future<Output = Result<(), E>>) -> Result<(), E> {
    let began = Instant::now();
    let outcome = work.await;
    OPERATIONS.with(&[operation, &outcome.is_err().to_string()]).observe(began.elapsed().as_secs_f64());
    outcome
}

/// Both counts are keyed by driver name.
pub fn update_claims_in_use(before: &BTreeMap<String, u32>, now: &BTreeMap<String, u32>) {
    before.keys().filter(|driver| !now.contains_key(*driver)).for_each(|driver| IN_USE.remove(&[driver]));
    now.iter().for_each(|(driver, count)| IN_USE.with(&[driver]).set((*count).into()));
}
