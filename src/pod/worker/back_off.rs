//! A pod's actions that have failed: why, and when to try each again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::plan::ActionKey;
use crate::flow_control::BackOff;
use crate::images::{ERR_IMAGE_PULL, IMAGE_PULL_BACK_OFF};
use crate::pod::waiting_reason::{CONFIG_ERROR, WaitingReason};

const RETRY: BackOff = BackOff::new(Duration::from_secs(1), Duration::from_secs(10));
const PULL_RETRY: BackOff = BackOff::new(Duration::from_secs(10), Duration::from_secs(300));

struct Entry {
    waiting_reason: WaitingReason,
    retry_at: Instant,
    back_off: BackOff,
    /// Why the last pull failed, and when the next may be tried. Tries in between only look for the image on the node.
    failed_pull: Option<(String, Instant)>,
    pull_back_off: BackOff,
}

#[derive(Default)]
pub struct BackOffs(BTreeMap<ActionKey, Entry>);

impl BackOffs {
    /// Without `wait`, the next try comes after the usual back-off.
    pub fn record(&mut self, key: ActionKey, waiting_reason: WaitingReason, wait: Option<Duration>, now: Instant) {
        let first = || Entry {
            waiting_reason: waiting_reason.clone(),
            retry_at: now,
            back_off: RETRY,
            failed_pull: None,
            pull_back_off: PULL_RETRY,
        };
        let entry = self.0.entry(key).or_insert_with(first);
        entry.retry_at = now + wait.unwrap_or_else(|| entry.back_off.step());
        if waiting_reason.reason == ERR_IMAGE_PULL {
            entry.failed_pull = Some((waiting_reason.message.clone(), now + entry.pull_back_off.step()));
            entry.retry_at = now + Duration::from_secs(2);
        } else if let Some((_, next_pull)) =
            entry.failed_pull.as_ref().filter(|_| waiting_reason.reason == IMAGE_PULL_BACK_OFF)
        {
            entry.retry_at = (now + Duration::from_secs(15)).min(*next_pull);
        }
        entry.waiting_reason = waiting_reason;
    }

    pub fn forget(&mut self, key: &ActionKey) {
        self.0.remove(key);
    }

    /// A ConfigMap or Secret has changed, which may be the very thing that was missing.
    pub fn retry_config_errors_now(&mut self, now: Instant) {
        for entry in self
            .0
            .values_mut()
            .filter(|entry| [CONFIG_ERROR, ERR_IMAGE_PULL, IMAGE_PULL_BACK_OFF].contains(&entry.waiting_reason.reason))
        {
            entry.retry_at = now;
            entry.failed_pull = None;
        }
    }

    pub fn backing_off(&self, now: Instant) -> BTreeSet<ActionKey> {
        self.0.iter().filter(|(_, entry)| entry.retry_at > now).map(|(key, _)| key.clone()).collect()
    }

    pub fn next_retry(&self, now: Instant) -> Option<Instant> {
        self.0.values().map(|entry| entry.retry_at).filter(|at| *at > now).min()
    }

    pub fn pull_backing_off_from(&self, key: &ActionKey, now: Instant) -> Option<String> {
        self.0.get(key)?.failed_pull.as_ref().filter(|(_, next_pull)| *next_pull > now).map(|(cause, _)| cause.clone())
    }

    pub fn waiting_reason(&self, key: &ActionKey) -> Option<&WaitingReason> {
        Some(&self.0.get(key)?.waiting_reason)
    }

    pub fn all(&self) -> impl Iterator<Item = (&ActionKey, &WaitingReason)> {
        self.0.iter().map(|(key, entry)| (key, &entry.waiting_reason))
    }

    /// The reasons of containers that wait, keyed by their names.
    pub fn waiting_reasons(&self) -> BTreeMap<&str, &WaitingReason> {
        let of_container = self.all().filter_map(|(key, waiting_reason)| match key {
            ActionKey::Start(name) => Some((name.as_str(), waiting_reason)),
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
        let mut back_offs = BackOffs::default();
        let key = ActionKey::Start("c".into());
        let start = Instant::now();
        let mut now = start;
        let mut pulls = Vec::new();
        while pulls.len() < 8 {
            let is_backing_off = back_offs.pull_backing_off_from(&key, now).is_some();
            pulls.extend((!is_backing_off).then(|| (now - start).as_secs()));
            back_offs.record(
                key.clone(),
                WaitingReason::new(if is_backing_off { IMAGE_PULL_BACK_OFF } else { ERR_IMAGE_PULL }, ""),
                None,
                now,
            );
            now = back_offs.next_retry(now).unwrap();
        }
        assert_eq!(pulls, [0, 10, 30, 70, 150, 310, 610, 910]);
    }
}
