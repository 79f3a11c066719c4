//! Whether the runtime still lists its sandboxes and containers, which the kubelet calls the health of its PLEG.
//! A runtime can answer `Status` while it cannot list, and then no pod starts or stops.

use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use keelet_host::lock;
use tokio::time::Instant;

use crate::metrics::Gauge;

/// The node is not Ready once no relist has succeeded for this long.
pub const RELIST_THRESHOLD: Duration = Duration::from_mins(3);
/// The kubelet is not Ready before its first relist. keelet allows this long, so that a restart changes no condition.
const FIRST_THRESHOLD: Duration = Duration::from_secs(30);

static LAST_SEEN: Gauge =
    Gauge::new("kubelet_pleg_last_seen_seconds", "When the last relist succeeded, in Unix time", &[]);

/// The times and the outcome of the latest relists.
#[derive(Default)]
pub struct PlegHealth(Mutex<State>);

#[derive(Default)]
struct State {
    first_began: Option<Instant>,
    last_success: Option<Instant>,
    /// Why the latest relist failed, if it did.
    failure: Option<String>,
}

impl PlegHealth {
    pub fn record_start(&self) {
        lock(&self.0).first_began.get_or_insert_with(Instant::now);
    }

    pub fn record_success(&self) {
        let mut state = lock(&self.0);
        state.last_success = Some(Instant::now());
        state.failure = None;
        LAST_SEEN.with(&[]).set(Timestamp::now().as_second() as f64);
    }

    pub fn record_failure(&self, cause: &str) {
        lock(&self.0).failure = Some(cause.into());
    }

    /// Returns why the node is not Ready. The message names no elapsed time, because each new text would cost a write
    /// of the Node.
    pub(super) fn problem(&self) -> Option<String> {
        let state = lock(&self.0);
        let what = match state.last_success {
            Some(at) if at.elapsed() > RELIST_THRESHOLD => "pleg was last seen active more than 3m0s ago",
            None if state.first_began?.elapsed() > FIRST_THRESHOLD => "pleg has yet to be successful",
            _ => return None,
        };
        let cause = state.failure.as_deref().unwrap_or("the list of sandboxes and containers has not come");
        Some(format!("PLEG is not healthy: {what}: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn three_minutes_without_a_relist_are_a_problem_until_the_next_one() {
        for (failure, cause) in [(Some("ListContainers failed"), "ListContainers failed"), (None, "has not come")] {
            let pleg_health = PlegHealth::default();
            pleg_health.record_start();
            pleg_health.record_success();
            advance(179 * SECOND).await;
            pleg_health.record_start();
            failure.inspect(|cause| pleg_health.record_failure(cause));
            assert_eq!(pleg_health.problem(), None);
            advance(2 * SECOND).await;
            let problem = pleg_health.problem().unwrap();
            assert!(problem.starts_with("PLEG is not healthy") && problem.ends_with(cause), "{problem}");
            pleg_health.record_success();
            assert_eq!(pleg_health.problem(), None);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_relist_has_30_seconds_from_its_start() {
        let pleg_health = PlegHealth::default();
        advance(600 * SECOND).await;
        assert_eq!(pleg_health.problem(), None);
        pleg_health.record_start();
        advance(29 * SECOND).await;
        pleg_health.record_start();
        assert_eq!(pleg_health.problem(), None);
        advance(2 * SECOND).await;
        assert!(pleg_health.problem().unwrap().contains("has yet to be successful"));
    }
}
