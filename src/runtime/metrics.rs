//! Counts and times the calls to the runtime, under upstream's names for them.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus::{HistogramVec, IntCounterVec};

use crate::metrics::{counter, histogram};

const LABELS: &[&str] = &["operation_type"];

static OPERATIONS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("kubelet_runtime_operations_total", "Calls to the runtime", LABELS));
static ERRORS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("kubelet_runtime_operations_errors_total", "Failed calls to the runtime", LABELS));
static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets: Vec<f64> = std::iter::successors(Some(0.005), |bound| Some(bound * 2.5)).take(14).collect();
    histogram("kubelet_runtime_operations_duration_seconds", "The times of calls to the runtime", LABELS, &buckets)
});

pub fn record(method: &str, took: Duration, has_failed: bool) {
    let words = method.replace("PodSandbox", "Podsandbox");
    let snake: String =
        words.chars().flat_map(|c| c.is_uppercase().then_some('_').into_iter().chain(c.to_lowercase())).collect();
    let operation = [snake.trim_start_matches('_')];
    OPERATIONS.with_label_values(&operation).inc();
    ERRORS.with_label_values(&operation).inc_by(has_failed.into());
    DURATIONS.with_label_values(&operation).observe(took.as_secs_f64());
}
