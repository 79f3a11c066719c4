//! The client's metrics, under the names that upstream's client library gives them.

use std::time::Duration;

use http::{Method, StatusCode};

use crate::metrics::{Counter, Histogram};

const SECONDS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
const BYTES: &[f64] = &[64., 256., 512., 1024., 4096., 16384., 65536., 262144., 1048576., 4194304., 16777216.];

/// Counts a request. `code` is `None` if it got no response.
pub fn count_request(host: &str, method: &Method, code: Option<StatusCode>) {
    static REQUESTS: Counter =
        Counter::new("rest_client_requests_total", "Requests to the API server.", &["code", "host", "method"]);
    REQUESTS.with(&[code.as_ref().map_or("<error>", StatusCode::as_str), host, method.as_str()]).inc();
}

pub fn count_retry(host: &str, method: &Method, code: StatusCode) {
    static RETRIES: Counter =
        Counter::new("rest_client_request_retries_total", "Replies that asked for a retry.", &["code", "host", "verb"]);
    RETRIES.with(&[code.as_str(), host, method.as_str()]).inc();
}

/// The durations and body sizes of one attempt at a request.
pub struct Observation {
    /// The time spent waiting for the rate limiter, which `total` includes.
    pub throttled: Duration,
    pub total: Duration,
    pub sent: usize,
    pub received: usize,
}

pub fn observe_request(host: &str, method: &Method, observation: Observation) {
    const LABELS: &[&str] = &["host", "verb"];
    static HISTOGRAMS: [Histogram; 4] = [
        Histogram::with_buckets(
            "rest_client_rate_limiter_duration_seconds",
            "Waits for the rate limit.",
            LABELS,
            SECONDS,
        ),
        Histogram::with_buckets("rest_client_request_duration_seconds", "How long requests took.", LABELS, SECONDS),
        Histogram::with_buckets("rest_client_request_size_bytes", "The size of requests' bodies.", LABELS, BYTES),
        Histogram::with_buckets("rest_client_response_size_bytes", "The size of replies' bodies.", LABELS, BYTES),
    ];
    let Observation { throttled, total, sent, received } = observation;
    let values = [throttled.as_secs_f64(), total.as_secs_f64(), sent as f64, received as f64];
    for (histogram, value) in HISTOGRAMS.iter().zip(values) {
        histogram.with(&[host, method.as_str()]).observe(value);
    }
}
