//! Whether the API server answers.

use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use keelet_host::lock;
use serde::Serialize;
use tokio::time::Instant;

use super::Error;

#[derive(Default)]
pub struct Contact {
    answered_at: Mutex<Option<Instant>>,
    outage: Mutex<Option<Outage>>,
}

#[derive(Clone, Serialize)]
pub struct Outage {
    pub since: Timestamp,
    pub cause: String,
}

impl Contact {
    /// Set from a request that got no answer until one that does.
    pub fn outage(&self) -> Option<Outage> {
        lock(&self.outage).clone()
    }

    pub(super) fn has_answered_since(&self, then: Instant) -> bool {
        *lock(&self.answered_at) >= Some(then)
    }

    /// A server that only asks to wait can be reached, but has answered nobody's question.
    pub(super) fn note_answer(&self, asks_to_wait: bool) {
        if !asks_to_wait {
            *lock(&self.answered_at) = Some(Instant::now());
        }
        *lock(&self.outage) = None;
    }

    pub(super) fn note_failure(&self, cause: String) -> Error {
        let mut outage = lock(&self.outage);
        let since = outage.as_ref().map_or_else(Timestamp::now, |earlier| earlier.since);
        *outage = Some(Outage { since, cause: cause.clone() });
        Error::Unreachable(cause)
    }

    pub(super) fn note_silence(&self, limit: Duration) -> Error {
        self.note_failure(format!("no answer within {limit:?}"))
    }
}
