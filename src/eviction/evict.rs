//! Evicts one pod: records the event and the metric, and tells the pod's worker to stop it.

use std::time::Duration;

use crate::metrics::Counter;
use crate::pod::{Failure, PodSnapshot};

/// The grace period of every eviction, except that a soft threshold may allow a longer one.
pub const HARD_EVICTION_GRACE_PERIOD: Duration = Duration::from_secs(1);

static EVICTIONS: Counter = Counter::new("kubelet_evictions", "Evicted pods", &["eviction_signal"]);

/// Starts the eviction, and does not wait for the pod to stop. `signal` is the label of the metric.
pub fn evict(snapshot: &PodSnapshot, signal: &str, failure: Failure) {
    snapshot.events().warning(&failure.reason, &failure.message);
    EVICTIONS.with(&[signal]).inc();
    snapshot.evict(failure);
}

/// Returns the failure with which an evicted pod ends. Its containers and logs are removed, to free their storage.
pub fn eviction_failure(message: String) -> Failure {
    Failure { grace: Some(HARD_EVICTION_GRACE_PERIOD), discards: true, ..Failure::new("Evicted", message) }
}
