//! The metrics of a certificate that keelet renews, under upstream's names.

use jiff::Timestamp;
use prometheus::core::Collector;
use prometheus::{Histogram, IntCounter, PullingGauge, histogram_opts};
use tokio::sync::watch;

use crate::client::credentials::Identity;

/// Registers the gauge of the time that is left, and returns the counter of failures.
pub fn register_expiry(role: &str, failures: &str, certificate: watch::Receiver<Option<Identity>>) -> IntCounter {
    let seconds_left = move || {
        let expiry = certificate.borrow().as_ref().map(|identity| identity.not_after);
        expiry.map_or(f64::INFINITY, |expiry| expiry.duration_since(Timestamp::now()).as_secs() as f64)
    };
    let name = format!("kubelet_certificate_manager_{role}_ttl_seconds");
    register(PullingGauge::new(name, "Time until the certificate expires. +Inf without one.", Box::new(seconds_left)));
    register(IntCounter::new(failures, "Failed attempts to get a certificate."))
}

/// Registers the histogram of the ages at which serving certificates were replaced.
pub fn register_rotation_ages() -> Histogram {
    const DAY: f64 = 86400.0;
    let buckets =
        vec![60.0, 3600.0, 14400.0, DAY, 7.0 * DAY, 30.0 * DAY, 90.0 * DAY, 180.0 * DAY, 360.0 * DAY, 1440.0 * DAY];
    let help = "The age at which serving certificates were replaced.";
    register(Histogram::with_opts(histogram_opts!(
        "kubelet_certificate_manager_server_rotation_seconds",
        help,
        buckets
    )))
}

fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let registered = metric.and_then(|metric| prometheus::register(Box::new(metric.clone())).map(|()| metric));
    registered.expect("the name is valid and new")
}
