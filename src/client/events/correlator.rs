//! Keeps events few: repeats are counted, many similar ones are combined, and each object has a rate limit.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::Event;
use crate::flow_control::TokenBucket;

const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(300);
/// From this many different messages for one reason on, they share one event, until the reason rests for `SIMILAR_FOR`.
const SIMILAR: usize = 10;
const SIMILAR_FOR: Duration = Duration::from_secs(600);
const REMEMBERED: usize = 2048;

/// The occurrences that one Event object stands for.
#[derive(Clone, Debug)]
pub struct Series {
    pub first: Timestamp,
    pub count: u32,
}

#[derive(Default)]
pub struct Correlator {
    hasher: RandomState,
    messages: Recent<(Vec<u64>, Instant)>,
    series: Recent<Series>,
    limits: Recent<TokenBucket>,
}

impl Correlator {
    /// The event as it should be sent, unless its object is over the rate limit.
    pub(super) fn admit(&mut self, mut event: Event, now: Instant) -> Option<(Event, Series)> {
        let object = self.key((event.component, &event.subject.uid, event.severity));
        let kind = self.key((object, &event.reason));
        let mut identity = self.key((kind, &event.subject.field_path, &event.message));

        let message = self.key(&event.message);
        let (messages, last) = self.messages.entry(kind, || (Vec::new(), now));
        if now.duration_since(std::mem::replace(last, now)) > SIMILAR_FOR {
            messages.clear();
        }
        if !messages.contains(&message) {
            messages.push(message);
        }
        if messages.len() >= SIMILAR {
            messages.remove(0);
            identity = kind;
            event.message.insert_str(0, "(combined from similar events): ");
        }

        let series = self.series.entry(identity, || Series { first: event.time, count: 0 });
        series.count = series.count.saturating_add(1);
        self.limits
            .entry(object, || TokenBucket::new(REFILL, BURST, now))
            .try_take(now)
            .then(|| (event, series.clone()))
    }

    fn key(&self, parts: impl Hash) -> u64 {
        self.hasher.hash_one(parts)
    }
}

/// A map that forgets what has not been used for a generation of [`REMEMBERED`] keys.
struct Recent<V> {
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self { young: HashMap::new(), old: HashMap::new() }
    }
}

impl<V> Recent<V> {
    fn entry(&mut self, key: u64, new: impl FnOnce() -> V) -> &mut V {
        if self.young.len() >= REMEMBERED {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.entry(key).or_insert_with(|| self.old.remove(&key).unwrap_or_else(new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(severity: &'static str, message: impl ToString) -> Event {
        Event {
            component: "kubelet",
            subject: Default::default(),
            severity,
            reason: "R".into(),
            message: message.to_string(),
            time: Timestamp::now(),
        }
    }

    #[test]
    fn repeats_are_counted_and_limited_by_severity() {
        let mut correlator = Correlator::default();
        let start = Instant::now();
        let mut count = |severity, at| correlator.admit(event(severity, "same"), at).map(|(_, series)| series.count);
        assert_eq!((0..30).filter_map(|_| count("Warning", start)).collect::<Vec<_>>(), Vec::from_iter(1..=25));
        assert_eq!(count("Normal", start), Some(1));
        assert_eq!([count("Warning", start + REFILL), count("Warning", start + REFILL)], [Some(31), None]);
    }

    #[test]
    fn many_similar_events_are_combined_for_a_while() {
        let mut correlator = Correlator::default();
        let start = Instant::now();
        let mut admit =
            |n, at| correlator.admit(event("Normal", n), at).map(|(event, series)| (event.message, series.count));
        let sent: Vec<_> = (1..=11).filter_map(|n| admit(n, start)).collect();
        assert_eq!(sent[8], ("9".into(), 1));
        assert_eq!(sent[10], ("(combined from similar events): 11".into(), 2));
        assert_eq!(admit(12, start + 2 * SIMILAR_FOR), Some(("12".into(), 1)));
    }
}
