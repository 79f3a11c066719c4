//! Keeps the number of events down: repeats are counted, similar events are aggregated, and each object has a rate
//! limit.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::event::Event;
use crate::flow_control::TokenBucket;

/// Each object may send this many events of one type at once, and then one for each [`REFILL`].
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(300);
/// Once a reason has had this many different messages, they share one event. That ends when the reason has not occurred
/// for [`AGGREGATE_INTERVAL`].
const AGGREGATE_THRESHOLD: usize = 10;
const AGGREGATE_INTERVAL: Duration = Duration::from_secs(600);
const GENERATION_SIZE: usize = 2048;

/// The occurrences that one Event object stands for.
#[derive(Clone, Debug)]
pub struct Series {
    pub first: Timestamp,
    pub count: u32,
}

/// Remembers recent events. It keeps hashes in place of their texts, to save memory.
#[derive(Default)]
pub struct Correlator {
    hasher: RandomState,
    /// For each object and reason, the hashes of its recent messages and the time of the last one.
    messages: LruCache<(Vec<u64>, Instant)>,
    series: LruCache<Series>,
    limits: LruCache<TokenBucket>,
}

impl Correlator {
    /// Returns the event as it should be sent, or `None` if its object is over the rate limit.
    pub(super) fn correlate(&mut self, mut event: Event, now: Instant) -> Option<(Event, Series)> {
        let object_key = self.key((event.component, &event.involved_object.uid, event.event_type));
        let reason_key = self.key((object_key, &event.reason));
        let mut series_key = self.key((reason_key, &event.involved_object.field_path, &event.message));

        let message = self.key(&event.message);
        let (messages, last) = self.messages.entry(reason_key, || (Vec::new(), now));
        let idle = now.duration_since(*last);
        *last = now;
        if idle > AGGREGATE_INTERVAL {
            messages.clear();
        }
        if !messages.contains(&message) {
            messages.push(message);
        }
        if messages.len() >= AGGREGATE_THRESHOLD {
            messages.remove(0);
            series_key = reason_key;
            event.message.insert_str(0, "(combined from similar events): ");
        }

        let series = self.series.entry(series_key, || Series { first: event.time, count: 0 });
        series.count = series.count.saturating_add(1);
        let bucket = self.limits.entry(object_key, || TokenBucket::new(REFILL, BURST, now));
        let is_allowed = bucket.try_take(now);
        is_allowed.then(|| (event, series.clone()))
    }

    fn key(&self, parts: impl Hash) -> u64 {
        self.hasher.hash_one(parts)
    }
}

/// Approximates an LRU cache with two generations. A key is dropped if it goes unused while [`GENERATION_SIZE`] others
/// are used.
struct LruCache<V> {
    current: HashMap<u64, V>,
    previous: HashMap<u64, V>,
}

impl<V> Default for LruCache<V> {
    fn default() -> Self {
        Self { current: HashMap::new(), previous: HashMap::new() }
    }
}

impl<V> LruCache<V> {
    fn entry(&mut self, key: u64, new: impl FnOnce() -> V) -> &mut V {
        if self.current.len() >= GENERATION_SIZE {
            self.previous = std::mem::take(&mut self.current);
        }
        self.current.entry(key).or_insert_with(|| self.previous.remove(&key).unwrap_or_else(new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(event_type: &'static str, message: impl ToString) -> Event {
        Event {
            component: "kubelet",
            involved_object: Default::default(),
            event_type,
            reason: "R".into(),
            message: message.to_string(),
            time: Timestamp::now(),
        }
    }

    #[test]
    fn repeats_are_counted_and_limited_by_severity() {
        let mut correlator = Correlator::default();
        let start = Instant::now();
        let mut count =
            |event_type, at| correlator.correlate(event(event_type, "same"), at).map(|(_, series)| series.count);
        assert_eq!((0..30).filter_map(|_| count("Warning", start)).collect::<Vec<_>>(), Vec::from_iter(1..=25));
        assert_eq!(count("Normal", start), Some(1));
        assert_eq!([count("Warning", start + REFILL), count("Warning", start + REFILL)], [Some(31), None]);
    }

    #[test]
    fn many_similar_events_are_combined_for_a_while() {
        let mut correlator = Correlator::default();
        let start = Instant::now();
        let mut correlate =
            |n, at| correlator.correlate(event("Normal", n), at).map(|(event, series)| (event.message, series.count));
        let sent: Vec<_> = (1..=11).filter_map(|n| correlate(n, start)).collect();
        assert_eq!(sent[8], ("9".into(), 1));
        assert_eq!(sent[10], ("(combined from similar events): 11".into(), 2));
        assert_eq!(correlate(12, start + 2 * AGGREGATE_INTERVAL), Some(("12".into(), 1)));
    }
}
