//! What `keelet explain` shows of a pod or the node: what it waits for, what has happened, and where its start went.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use keelet_host::lock;
use serde::Serialize;

const HISTORY: usize = 16;
const STEPS: usize = 32;
const MAX_TEXT: usize = 1 << 10;

#[derive(Clone, Default)]
pub struct Timeline {
    /// Oldest first.
    pub waits: BTreeMap<u64, Wait>,
    pub history: VecDeque<Entry>,
    /// `None` for what was there before this process.
    pub start_up: Option<StartUp>,
    last_wait: u64,
}

#[derive(Clone, Serialize)]
pub struct Wait {
    pub what: String,
    pub since: Timestamp,
    pub cause: Option<String>,
}

/// An event, and how often it has come.
#[derive(Clone, Serialize)]
pub struct Entry {
    pub time: Timestamp,
    pub r#type: &'static str,
    pub reason: String,
    pub message: String,
    pub count: u32,
}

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

/// A wait, which lasts until this is dropped.
pub struct Waiting {
    timeline: Arc<Mutex<Timeline>>,
    pub(super) id: u64,
}

impl Timeline {
    pub(super) fn note(&mut self, severity: &'static str, reason: &str, message: &str) {
        let time = Timestamp::now();
        let message = shortened(message);
        let earlier = self.history.iter().position(|entry| entry.reason == reason && entry.message == message);
        let count = earlier.and_then(|index| self.history.remove(index)).map_or(1, |old| old.count.saturating_add(1));
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(Entry { time, r#type: severity, reason: reason.into(), message, count });
    }

    pub(super) fn blame(&mut self, wait: u64, cause: Option<&str>) {
        self.waits.entry(wait).and_modify(|wait| wait.cause = cause.map(shortened));
    }

    fn end(&mut self, wait: u64) {
        let starting = self.start_up.as_mut().filter(|start_up| start_up.ready_at.is_none());
        let (Some(Wait { what, since, .. }), Some(StartUp { steps, .. })) = (self.waits.remove(&wait), starting) else {
            return;
        };
        let seconds = Timestamp::now().duration_since(since).as_secs_f64();
        let has_room = steps.len() < STEPS;
        match steps.iter_mut().find(|step| step.what == what) {
            Some(step) => step.seconds += seconds,
            None if has_room => steps.push(Step { what, began: since, seconds }),
            None => {}
        }
        steps.sort_by_key(|step| step.began);
    }
}

impl Waiting {
    pub(super) fn begin(timeline: Arc<Mutex<Timeline>>, what: String) -> Self {
        let mut open = lock(&timeline);
        open.last_wait += 1;
        let id = open.last_wait;
        open.waits.insert(id, Wait { what, since: Timestamp::now(), cause: None });
        drop(open);
        Self { timeline, id }
    }

    pub fn because(&self, cause: Option<&str>) {
        lock(&self.timeline).blame(self.id, cause);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        lock(&self.timeline).end(self.id);
    }
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_is_bounded_and_counts_repeats() {
        let mut timeline = Timeline::default();
        for index in 0..100 {
            timeline.note("Normal", "Other", &index.to_string());
            timeline.note("Warning", "Same", &"é".repeat(MAX_TEXT));
        }
        let last = timeline.history.back().unwrap();
        assert_eq!((timeline.history.len(), last.count, last.message.len()), (HISTORY, 100, MAX_TEXT));
    }
}
