//! Tracks which status of a pod the API server has, from keelet's last write and from the watch.
//!
//! Resource versions are only tested for equality, because a restore of etcd turns them back.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{PodCondition, PodStatus};
use keelet_model::{Pod, PodStatusExt};
use tokio::time::Instant;

use crate::flow_control::BackOff;
use crate::pod::status::{OWNED_CONDITIONS, next_step};

/// How long the watch has to bring our write, before the write counts as overwritten or lost.
pub const WATCH_LAG: BackOff = BackOff::new(Duration::from_secs(5), Duration::from_secs(60));

/// Decides whether a status has to be written.
pub struct ApiStatus {
    last: Option<Write>,
    lag: BackOff,
}

struct Write {
    status: Arc<PodStatus>,
    uid: String,
    version: Option<u64>,
    progress: WatchProgress,
}

/// Whether the watch has shown a write.
enum WatchProgress {
    /// Until this time, what the watch shows may be older than the write.
    Awaited(Instant),
    Seen,
    /// The API server has spelled a quantity in its own way, or dropped a field that it does not know.
    SeenAs(Box<PodStatus>),
}

impl Default for ApiStatus {
    fn default() -> Self {
        Self { last: None, lag: WATCH_LAG }
    }
}

impl ApiStatus {
    /// Returns the status to write next, if any. `object` is the pod as the watch shows it.
    pub fn next_write(&mut self, object: &Pod, wanted: &Arc<PodStatus>, now: Instant) -> Option<Arc<PodStatus>> {
        self.compare(object, now);
        // A terminal phase is never left, whoever has set it.
        if object.status.is_terminal() && object.mirror_of().is_none() {
            return None;
        }
        let api_status = self.last.as_ref().map_or(&object.status, |last| &last.status);
        let step = next_step(object, api_status, wanted);
        if owned(&step) == owned(api_status) {
            return None;
        }
        // The last write is forgotten, because a new write that fails may or may not have been applied.
        self.last = None;
        Some(if step == **wanted { wanted.clone() } else { Arc::new(step) })
    }

    pub fn record_write(&mut self, object: &Pod, status: Arc<PodStatus>, version: Option<u64>, now: Instant) {
        let progress = WatchProgress::Awaited(now + self.lag.clone().step());
        self.last = Some(Write { status, uid: object.meta.uid.clone(), version, progress });
    }

    /// When to compare again even if nothing has changed.
    pub fn deadline(&self) -> Option<Instant> {
        match self.last.as_ref()?.progress {
            WatchProgress::Awaited(until) => Some(until),
            WatchProgress::Seen | WatchProgress::SeenAs(_) => None,
        }
    }

    /// Forgets the last write once the watch contradicts it. Others write these fields too: the node controller marks
    /// the pods of an unreachable node as not ready.
    fn compare(&mut self, object: &Pod, now: Instant) {
        let Some(mut last) = self.last.take().filter(|last| last.uid == object.meta.uid) else { return };
        let shown = owned(&object.status);
        let is_ours = last.version.is_some() && last.version == object.meta.resource_version;
        match &last.progress {
            _ if shown == owned(&last.status) => last.progress = WatchProgress::Seen,
            WatchProgress::Awaited(_) if is_ours => last.progress = WatchProgress::SeenAs(Box::new(shown)),
            WatchProgress::Awaited(until) if now < *until => {}
            WatchProgress::Awaited(_) => {
                self.lag.step();
                return;
            }
            WatchProgress::SeenAs(seen) if **seen == shown => {}
            WatchProgress::Seen | WatchProgress::SeenAs(_) => return,
        }
        if !matches!(last.progress, WatchProgress::Awaited(_)) {
            self.lag.reset();
        }
        self.last = Some(last);
    }
}

/// The fields that the node writes, in a form that can be compared.
fn owned(status: &PodStatus) -> PodStatus {
    let mut conditions: Vec<PodCondition> = owned_conditions(status).cloned().collect();
    conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
    PodStatus {
        conditions: Some(conditions),
        nominated_node_name: None,
        resource_claim_statuses: None,
        extended_resource_claim_status: None,
        node_allocatable_resource_claim_statuses: None,
        ..status.clone()
    }
}

pub fn owned_conditions(status: &PodStatus) -> impl Iterator<Item = &PodCondition> {
    status.conditions.iter().flatten().filter(|condition| OWNED_CONDITIONS.contains(&condition.type_.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tracker of one pod, with statuses that differ only in their message.
    struct Fixture {
        api_status: ApiStatus,
        object: Pod,
        now: Instant,
    }

    fn status(message: &str) -> PodStatus {
        PodStatus { message: Some(message.into()), ..PodStatus::default() }
    }

    impl Fixture {
        /// It has written `new` over `old`, at version 20.
        fn after_a_write() -> Self {
            let mut fixture = Self { api_status: ApiStatus::default(), object: Pod::sample("{}"), now: Instant::now() };
            fixture.watch(10, "old");
            assert!(fixture.writes("new", 20));
            fixture
        }

        fn watch(&mut self, version: u64, message: &str) {
            self.object.meta.resource_version = Some(version);
            self.object.status = status(message);
        }

        fn writes(&mut self, message: &str, version: u64) -> bool {
            let step = self.api_status.next_write(&self.object, &Arc::new(status(message)), self.now);
            step.map(|step| self.api_status.record_write(&self.object, step, Some(version), self.now)).is_some()
        }
    }

    #[test]
    fn a_watch_that_lags_causes_no_write_and_hides_no_change() {
        let mut fixture = Fixture::after_a_write();
        assert!(!fixture.writes("new", 20));
        assert!(fixture.writes("old", 21));
    }

    #[test]
    fn a_status_that_a_restore_has_turned_back_is_written_again_at_once() {
        for version in [10, 20, 999] {
            let mut fixture = Fixture::after_a_write();
            fixture.watch(20, "new");
            assert!(!fixture.writes("new", 20));
            assert_eq!(fixture.api_status.deadline(), None);
            fixture.watch(version, "old");
            assert!(fixture.writes("new", 1000), "{version}");
        }
    }

    #[test]
    fn a_write_that_the_watch_never_brings_is_repeated_ever_more_slowly() {
        let mut fixture = Fixture::after_a_write();
        let waits = [(); 6].map(|()| {
            let wait = fixture.api_status.deadline().unwrap() - fixture.now;
            fixture.now += wait;
            assert!(fixture.writes("new", 20));
            wait.as_secs()
        });
        assert_eq!(waits, [5, 10, 20, 40, 60, 60]);
    }

    #[test]
    fn the_api_servers_own_spelling_is_not_fought() {
        let mut fixture = Fixture::after_a_write();
        for version in [20, 21] {
            fixture.watch(version, "NEW");
            assert!(!fixture.writes("new", 22));
        }
        fixture.watch(22, "another's");
        assert!(fixture.writes("new", 23));
    }

    #[test]
    fn a_final_phase_stays() {
        let mut fixture = Fixture::after_a_write();
        fixture.object.status.phase = Some("Failed".into());
        assert!(!fixture.writes("newer", 21));
    }
}
