//! The client's metrics, under the names that upstream's client library gives them.

use std::sync::LazyLock;
use std::time::Duration;

use http::{Method, StatusCode};
use prometheus::{HistogramVec, IntCounterVec, register_histogram_vec, register_int_counter_vec};

use crate::metrics::counter;

const SECONDS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
const BYTES: &[f64] = &[64., 256., 512., 1024., 4096., 16384., 65536., 262144., 1048576., 4194304., 16777216.];

/// `None` stands for a request that got no reply.
pub fn count_request(host: &str, method: &Method, code: Option<StatusCode>) {
    static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
        register_int_counter_vec!(
            "rest_client_requests_total",
            "Requests to the API server.",
            &["code", "host", "method"]
        )
        .expect("the name is valid and new")
    });
    REQUESTS.with_label_values(&[code.as_ref().map_or("<error>", StatusCode::as_str), host, method.as_str()]).inc();
}

pub fn count_retry(host: &str, method: &Method, code: StatusCode) {
    static RETRIES: LazyLock<IntCounterVec> = LazyLock::new(|| {
        counter("rest_client_request_retries_total", "Replies that asked for a retry.", &["code", "host", "verb"])
    });
    RETRIES.with_label_values(&[code.as_str(), host, method.as_str()]).inc();
}

pub fn measure_exchange(host: &str, method: &Method, [throttled, whole]: [Duration; 2], [sent, received]: [usize; 2]) {
    static HISTOGRAMS: LazyLock<[HistogramVec; 4]> = LazyLock::new(|| {
        [
            ("rest_client_rate_limiter_duration_seconds", "How long requests waited for the rate limit.", SECONDS),
            ("rest_client_request_duration_seconds", "How long requests took.", SECONDS),
            ("rest_client_request_size_bytes", "The size of requests' bodies.", BYTES),
            ("rest_client_response_size_bytes", "The size of replies' bodies.", BYTES),
        ]
        .map(|(name, help, buckets)| {
            register_histogram_vec!(name, help, &["host", "verb"], buckets.into()).expect("the name is valid and new")
        })
    });
    let values = [throttled.as_secs_f64(), whole.as_secs_f64(), sent as f64, received as f64];
    for (histogram, value) in HISTOGRAMS.iter().zip(values) {
        histogram.with_label_values(&[host, method.as_str()]).observe(value);
    }
}
