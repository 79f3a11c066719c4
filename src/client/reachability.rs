//! Tracks whether the API server is reachable, for the offline cache and for `keelet explain`.

use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use keelet_host::lock;
use serde::Serialize;
use tokio::time::Instant;

use super::Error;

/// The outcome of the latest requests on one connection.
#[derive(Default)]
pub struct Reachability {
    responded_at: Mutex<Option<Instant>>,
    outage: Mutex<Option<Outage>>,
}

/// A period in which requests get no response.
#[derive(Clone, Serialize)]
pub struct Outage {
    pub since: Timestamp,
    pub cause: String,
}

impl Reachability {
    /// The current outage, which lasts from a request that got no response until one that gets any.
    pub fn outage(&self) -> Option<Outage> {
        lock(&self.outage).clone()
    }

    pub(super) fn has_responded_since(&self, then: Instant) -> bool {
        *lock(&self.responded_at) >= Some(then)
    }

    /// A response with `Retry-After` ends an outage. It does not count for [`Self::has_responded_since`], because it
    /// serves no request.
    pub(super) fn record_response(&self, asks_to_wait: bool) {
        if !asks_to_wait {
            *lock(&self.responded_at) = Some(Instant::now());
        }
        *lock(&self.outage) = None;
    }

    /// Starts or continues an outage, and returns the error for the request that failed.
    pub(super) fn record_failure(&self, cause: String) -> Error {
        let mut outage = lock(&self.outage);
        let since = outage.as_ref().map_or_else(Timestamp::now, |earlier| earlier.since);
        *outage = Some(Outage { since, cause: cause.clone() });
        Error::Unreachable(cause)
    }

    pub(super) fn record_timeout(&self, limit: Duration) -> Error {
        self.record_failure(format!("no answer within {limit:?}"))
    }
}
