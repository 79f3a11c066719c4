//! What `keelet explain` shows of a pod or the node: its current waits, its recent events, and the steps of its
//! start-up.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use jiff::{SignedDuration, Timestamp};
use keelet_host::lock;
use serde::Serialize;

use super::wait_reason::WaitReason;

const STUCK_AFTER: SignedDuration = SignedDuration::from_secs(5);
const MAX_HISTORY: usize = 16;
const MAX_STEPS: usize = 32;
const MAX_TEXT_BYTES: usize = 1 << 10;

/// The waits and the recent events of one object.
#[derive(Clone, Default)]
pub struct Timeline {
    /// Keyed by an id that grows, so the oldest wait comes first.
    pub waits: BTreeMap<u64, Wait>,
    pub history: VecDeque<Entry>,
    /// This is `None` for a pod that was started before this process.
    pub start_up: Option<StartUp>,
    last_wait_id: u64,
}

/// Something that the object is waiting for.
#[derive(Clone, Serialize)]
pub struct Wait {
    pub reason: WaitReason,
    pub what: String,
    pub since: Timestamp,
    pub cause: Option<String>,
    pub remedy: &'static str,
}

impl Wait {
    /// Whether the wait has a known cause, or has lasted long. Most programs fail their first probes, so that cause alone
    /// does not count.
    pub fn is_stuck(&self, now: Timestamp) -> bool {
        (self.cause.is_some() && self.reason != WaitReason::Probe) || now.duration_since(self.since) >= STUCK_AFTER
    }
}

/// An event, with the number of its occurrences and the time of the last one.
#[derive(Clone, Serialize)]
pub struct Entry {
    pub time: Timestamp,
    pub r#type: &'static str,
    pub reason: String,
    pub message: String,
    pub count: u32,
}

/// The time from a pod's start until it is ready, and the waits in between.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StartUp {
    pub began: Timestamp,
    pub ready_at: Option<Timestamp>,
    pub steps: Vec<Step>,
}

/// A wait that has ended. Repeats of it are added up.
#[derive(Clone, Serialize)]
pub struct Step {
    pub what: String,
    pub began: Timestamp,
    pub seconds: f64,
}

/// A guard that keeps a wait in the timeline until it is dropped.
pub struct WaitGuard {
    timeline: Arc<Mutex<Timeline>>,
    pub(super) id: u64,
    pub reason: WaitReason,
}

impl Timeline {
    pub(super) fn record_event(&mut self, event_type: &'static str, reason: &str, message: &str) {
        let time = Timestamp::now();
        let message = truncated(message);
        let earlier = self.history.iter().position(|entry| entry.reason == reason && entry.message == message);
        let count =
            earlier.and_then(|index| self.history.remove(index)).map_or(1, |previous| previous.count.saturating_add(1));
        if self.history.len() == MAX_HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(Entry { time, r#type: event_type, reason: reason.into(), message, count });
    }

    pub(super) fn set_cause(&mut self, wait: u64, cause: Option<&str>) {
        self.waits.entry(wait).and_modify(|wait| wait.cause = cause.map(truncated));
    }

    /// Removes a wait. During a start-up, its duration is kept as a step.
    fn end(&mut self, wait: u64) {
        let Some(Wait { what, since, .. }) = self.waits.remove(&wait) else { return };
        if self.waits.is_empty() {
            // An emptied B-tree keeps its last node until it is cleared.
            self.waits.clear();
        }
        let starting = self.start_up.as_mut().filter(|start_up| start_up.ready_at.is_none());
        let Some(StartUp { steps, .. }) = starting else { return };
        let seconds = Timestamp::now().duration_since(since).as_secs_f64();
        let has_room = steps.len() < MAX_STEPS;
        match steps.iter_mut().find(|step| step.what == what) {
            Some(step) => step.seconds += seconds,
            None if has_room => steps.push(Step { what, began: since, seconds }),
            None => {}
        }
        steps.sort_by_key(|step| step.began);
    }
}

impl WaitGuard {
    pub(super) fn begin(timeline: Arc<Mutex<Timeline>>, reason: WaitReason, what: String) -> Self {
        let mut open = lock(&timeline);
        open.last_wait_id += 1;
        let id = open.last_wait_id;
        open.waits.insert(id, Wait { reason, what, since: Timestamp::now(), cause: None, remedy: reason.remedy() });
        drop(open);
        Self { timeline, id, reason }
    }

    /// Sets or clears the reason why the wait goes on.
    pub fn set_cause(&self, cause: Option<&str>) {
        lock(&self.timeline).set_cause(self.id, cause);
    }
}

impl Drop for WaitGuard {
    fn drop(&mut self) {
        lock(&self.timeline).end(self.id);
    }
}

fn truncated(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_is_bounded_and_counts_repeats() {
        let mut timeline = Timeline::default();
        for index in 0..100 {
            timeline.record_event("Normal", "Other", &index.to_string());
            timeline.record_event("Warning", "Same", &"é".repeat(MAX_TEXT_BYTES));
        }
        let last = timeline.history.back().unwrap();
        assert_eq!((timeline.history.len(), last.count, last.message.len()), (MAX_HISTORY, 100, MAX_TEXT_BYTES));
    }
}
