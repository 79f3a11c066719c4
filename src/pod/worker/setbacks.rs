//! Starts that have failed: why, and when to try again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::act::CONFIG_ERROR;
use super::plan::Task;
use crate::flow_control::BackOff;
use crate::images::{PULL_BACK_OFF, PULL_FAILED};
use crate::pod::WaitingReason;

const RETRY: BackOff = BackOff::new(Duration::from_secs(1), Duration::from_secs(10));
const PULL_RETRY: BackOff = BackOff::new(Duration::from_secs(10), Duration::from_secs(300));

struct Setback {
    obstacle: WaitingReason,
    retry_at: Instant,
    pace: BackOff,
    /// Why the last pull failed, and when the next may be tried. Tries in between only look for the image on the node.
    failed_pull: Option<(String, Instant)>,
    pull_pace: BackOff,
}

#[derive(Default)]
pub struct Setbacks(BTreeMap<Task, Setback>);

impl Setbacks {
    /// Without `wait`, the next try comes at the usual pace.
    pub fn record(&mut self, task: Task, obstacle: WaitingReason, wait: Option<Duration>, now: Instant) {
        let first = || Setback {
            obstacle: obstacle.clone(),
            retry_at: now,
            pace: RETRY,
            failed_pull: None,
            pull_pace: PULL_RETRY,
        };
        let setback = self.0.entry(task).or_insert_with(first);
        setback.retry_at = now + wait.unwrap_or_else(|| setback.pace.step());
        if obstacle.reason == PULL_FAILED {
            setback.failed_pull = Some((obstacle.message.clone(), now + setback.pull_pace.step()));
            setback.retry_at = now + Duration::from_secs(2);
        } else if let Some((_, next_pull)) = setback.failed_pull.as_ref().filter(|_| obstacle.reason == PULL_BACK_OFF) {
            setback.retry_at = (now + Duration::from_secs(15)).min(*next_pull);
        }
        setback.obstacle = obstacle;
    }

    pub fn forget(&mut self, task: &Task) {
        self.0.remove(task);
    }

    /// A ConfigMap or Secret has changed, which may be the very thing that was missing.
    pub fn hasten(&mut self, now: Instant) {
        for setback in self
            .0
            .values_mut()
            .filter(|setback| [CONFIG_ERROR, PULL_FAILED, PULL_BACK_OFF].contains(&setback.obstacle.reason))
        {
            setback.retry_at = now;
            setback.failed_pull = None;
        }
    }

    pub fn resting(&self, now: Instant) -> BTreeSet<Task> {
        self.0.iter().filter(|(_, setback)| setback.retry_at > now).map(|(task, _)| task.clone()).collect()
    }

    pub fn next_retry(&self, now: Instant) -> Option<Instant> {
        self.0.values().map(|setback| setback.retry_at).filter(|at| *at > now).min()
    }

    pub fn pull_backing_off_from(&self, task: &Task, now: Instant) -> Option<String> {
        self.0.get(task)?.failed_pull.as_ref().filter(|(_, next_pull)| *next_pull > now).map(|(cause, _)| cause.clone())
    }

    pub fn obstacle(&self, task: &Task) -> Option<&WaitingReason> {
        Some(&self.0.get(task)?.obstacle)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Task, &WaitingReason)> {
        self.0.iter().map(|(task, setback)| (task, &setback.obstacle))
    }

    /// By container name.
    pub fn obstacles(&self) -> BTreeMap<&str, &WaitingReason> {
        let of_container = self.all().filter_map(|(task, obstacle)| match task {
            Task::Start(name) => Some((name.as_str(), obstacle)),
            _ => None,
        });
        of_container.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pulls_back_off_from_ten_seconds_to_five_minutes() {
        let mut setbacks = Setbacks::default();
        let task = Task::Start("c".into());
        let start = Instant::now();
        let mut now = start;
        let mut pulls = Vec::new();
        while pulls.len() < 8 {
            let is_backing_off = setbacks.pull_backing_off_from(&task, now).is_some();
            pulls.extend((!is_backing_off).then(|| (now - start).as_secs()));
            setbacks.record(
                task.clone(),
                WaitingReason::new(if is_backing_off { PULL_BACK_OFF } else { PULL_FAILED }, ""),
                None,
                now,
            );
            now = setbacks.next_retry(now).unwrap();
        }
        assert_eq!(pulls, [0, 10, 30, 70, 150, 310, 610, 910]);
    }
}
