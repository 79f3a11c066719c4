//! Measurements that are slow, or may never end. Each runs apart from whoever asks, and only once at a time.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;
use std::time::Duration;

use keelet_host::lock;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::supervisor;

const FORGOTTEN_AFTER: Duration = Duration::from_secs(900);

/// How old an answer may be, and how long to wait for a newer one before making do.
#[derive(Clone, Copy)]
pub struct Freshness {
    pub max_age: Duration,
    pub deadline: Instant,
}

pub struct Cached<K, V>(Mutex<HashMap<K, watch::Sender<Slot<V>>>>);

struct Slot<V> {
    latest: Option<V>,
    /// When the latest measurement began.
    at: Option<Instant>,
    is_underway: bool,
}

impl<K, V> Default for Cached<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone + Send + Sync + 'static> Cached<K, V> {
    pub async fn get(
        &self,
        key: K,
        wanted: Freshness,
        measure: impl Future<Output = Option<V>> + Send + 'static,
    ) -> Option<V> {
        let slot = self.slot(key);
        let now = Instant::now();
        let is_due = slot.send_if_modified(|slot| {
            let is_due = !slot.is_underway && slot.at.is_none_or(|at| now.duration_since(at) >= wanted.max_age);
            if is_due {
                slot.is_underway = true;
                slot.at = Some(now);
            }
            is_due
        });
        let mut result = slot.subscribe();
        if is_due {
            supervisor::spawn("measurement", async move {
                let latest = measure.await;
                slot.send_modify(|slot| (slot.latest, slot.is_underway) = (latest, false));
            });
        }
        drop(timeout_at(wanted.deadline, result.wait_for(|slot| !slot.is_underway)).await);
        result.borrow().latest.clone()
    }

    fn slot(&self, key: K) -> watch::Sender<Slot<V>> {
        let mut slots = lock(&self.0);
        if !slots.contains_key(&key) {
            let is_current =
                |slot: &Slot<V>| slot.is_underway || slot.at.is_none_or(|at| at.elapsed() < FORGOTTEN_AFTER);
            slots.retain(|_, slot| is_current(&slot.borrow()));
        }
        slots
            .entry(key)
            .or_insert_with(|| watch::Sender::new(Slot { latest: None, at: None, is_underway: false }))
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_measurement_that_hangs_leaves_the_last_answer_and_is_not_repeated() {
        let cached = Cached::default();
        let within =
            |millis| Freshness { max_age: Duration::ZERO, deadline: Instant::now() + Duration::from_millis(millis) };
        assert_eq!(cached.get("a", within(60_000), async { Some(1) }).await, Some(1));
        assert_eq!(cached.get("a", within(1), std::future::pending()).await, Some(1));
        assert_eq!(cached.get("a", within(10), async { Some(2) }).await, Some(1));
        assert_eq!(cached.get("b", within(60_000), async { Some(3) }).await, Some(3));
    }
}
