//! Reads how long a busy API server asks a client to wait.

use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use super::status::Status;
use crate::flow_control::jittered;

/// A wait of zero must not become a tight loop.
const MIN_WAIT: Duration = Duration::from_millis(100);
/// One mistaken reply must not silence the node for good.
const MAX_WAIT: Duration = Duration::from_mins(5);

/// Reads the `Retry-After` header of a 429 or a 5xx, which holds seconds or a date.
pub fn from_headers(code: StatusCode, headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    if code != StatusCode::TOO_MANY_REQUESTS && !code.is_server_error() {
        return None;
    }
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let asked = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(now).try_into().unwrap_or_default(),
    };
    Some(clamp_and_jitter(asked))
}

/// Reads the `Status` object that ends a watch, which has no headers of its own.
pub(super) fn from_status(status: &Status) -> Option<Duration> {
    Some(clamp_and_jitter(Duration::from_secs(status.retry_after_seconds()?.into())))
}

/// The wait is jittered, because all nodes are told the same time and should not return at once.
fn clamp_and_jitter(asked: Duration) -> Duration {
    jittered(asked.clamp(MIN_WAIT, MAX_WAIT), 0.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_and_dates_count_within_bounds_if_the_server_is_busy_or_broken() {
        let now = "2026-03-02T09:00:00Z".parse().unwrap();
        let cases = [
            (429, "30", Some(30_000)),
            (503, " 2 ", Some(2000)),
            (500, "0", Some(100)),
            (429, "18446744073709551615", Some(300_000)),
            (503, "Mon, 02 Mar 2026 09:00:20 GMT", Some(20_000)),
            (503, "Mon, 02 Mar 2026 08:00:00 GMT", Some(100)),
            (429, "-1", None),
            (429, "soon", None),
            (403, "30", None),
        ];
        for (code, text, wanted) in cases {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            let found = from_headers(StatusCode::from_u16(code).unwrap(), &headers, now).map(|wait| wait.as_millis());
            let is_right = match found.zip(wanted) {
                Some((found, wanted)) => (wanted..=wanted * 11 / 10).contains(&found),
                None => found == wanted,
            };
            assert!(is_right, "{code} {text}: {found:?}");
        }
    }
}
