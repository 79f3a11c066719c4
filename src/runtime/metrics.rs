//! Counts and times the calls to the runtime, under upstream's names for them.

use std::time::Duration;

use crate::metrics::{Counter, Histogram};

const LABELS: &[&str] = &["operation_type"];

static OPERATIONS: Counter = Counter::new("kubelet_runtime_operations_total", "Calls to the runtime", LABELS);
static ERRORS: Counter = Counter::new("kubelet_runtime_operations_errors_total", "Failed calls to the runtime", LABELS);
/// Each is 2.5 times the one before.
const BUCKETS: &[f64] = &[
    0.005,
    0.0125,
    0.03125,
    0.078125,
    0.1953125,
    0.48828125,
    1.220703125,
    3.0517578125,
    7.62939453125,
    19.073486328125,
    47.6837158203125,
    119.20928955078125,
    298.0232238769531,
    745.0580596923828,
];
static DURATIONS: Histogram = Histogram::with_buckets(
    "kubelet_runtime_operations_duration_seconds",
    "The times of calls to the runtime",
    LABELS,
    BUCKETS,
);

pub fn record(method: &str, took: Duration, has_failed: bool) {
    let words = method.replace("PodSandbox", "Podsandbox");
    let snake: String =
        words.chars().flat_map(|c| c.is_uppercase().then_some('_').into_iter().chain(c.to_lowercase())).collect();
    let operation = [snake.trim_start_matches('_')];
    OPERATIONS.with(&operation).inc();
    ERRORS.with(&operation).inc_by(has_failed.into());
    DURATIONS.with(&operation).observe(took.as_secs_f64());
}
