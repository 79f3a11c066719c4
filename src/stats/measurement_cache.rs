//! Caches measurements that are slow or may hang, such as those of an unreachable NFS server. Each runs in a task of
//! its own, and only one runs at a time for each key.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;
use std::time::Duration;

use keelet_host::lock;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::supervisor;

/// An entry that has not been measured for this long is dropped when another is added.
const ENTRY_LIFETIME: Duration = Duration::from_secs(900);

/// How old a cached value may be, and until when to wait for a newer one before settling for the old.
#[derive(Clone, Copy)]
pub struct Freshness {
    pub max_age: Duration,
    pub deadline: Instant,
}

/// The latest measurement for each key.
pub struct MeasurementCache<K, V>(Mutex<HashMap<K, watch::Sender<Entry<V>>>>);

struct Entry<V> {
    latest: Option<V>,
    /// The time at which the measurement of `latest` began.
    started_at: Option<Instant>,
    is_running: bool,
}

impl<K, V> Default for MeasurementCache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone + Send + Sync + 'static> MeasurementCache<K, V> {
    /// Returns the cached value if it is young enough. Otherwise it starts `measure`, unless a measurement is running,
    /// and returns the latest value once that has ended or the deadline has passed.
    pub async fn get(
        &self,
        key: K,
        freshness: Freshness,
        measure: impl Future<Output = Option<V>> + Send + 'static,
    ) -> Option<V> {
        let entry = self.entry(key);
        let now = Instant::now();
        if entry.borrow().started_at.is_some_and(|started_at| now.duration_since(started_at) < freshness.max_age) {
            return entry.borrow().latest.clone();
        }
        let mut result = entry.subscribe();
        if entry.send_if_modified(|entry| !std::mem::replace(&mut entry.is_running, true)) {
            supervisor::spawn("measurement", async move {
                entry.send_replace(Entry { latest: measure.await, started_at: Some(now), is_running: false });
            });
        }
        drop(timeout_at(freshness.deadline, result.wait_for(|entry| !entry.is_running)).await);
        result.borrow().latest.clone()
    }

    fn entry(&self, key: K) -> watch::Sender<Entry<V>> {
        let mut entries = lock(&self.0);
        if !entries.contains_key(&key) {
            let is_current = |entry: &Entry<V>| {
                entry.is_running || entry.started_at.is_none_or(|started_at| started_at.elapsed() < ENTRY_LIFETIME)
            };
            entries.retain(|_, entry| is_current(&entry.borrow()));
        }
        entries
            .entry(key)
            .or_insert_with(|| watch::Sender::new(Entry { latest: None, started_at: None, is_running: false }))
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_measurement_that_hangs_leaves_the_last_answer_and_is_not_repeated() {
        let cache = MeasurementCache::default();
        let within =
            |millis| Freshness { max_age: Duration::ZERO, deadline: Instant::now() + Duration::from_millis(millis) };
        assert_eq!(cache.get("a", within(60_000), async { Some(1) }).await, Some(1));
        assert_eq!(cache.get("a", within(1), std::future::pending()).await, Some(1));
        assert_eq!(cache.get("a", within(10), async { Some(2) }).await, Some(1));
        let young_enough = Freshness { max_age: Duration::MAX, ..within(3_600_000) };
        assert_eq!(cache.get("a", young_enough, async { Some(2) }).await, Some(1));
        assert_eq!(cache.get("b", within(60_000), async { Some(3) }).await, Some(3));
    }
}
