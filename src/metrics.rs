//! Creates metrics in Prometheus' default registry, which `/metrics` serves.

use prometheus::core::Collector;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts};

/// Registers a counter. Call it once for each name.
pub fn counter(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), labels))
}

/// Registers a histogram. Call it once for each name.
pub fn histogram(name: &str, help: &str, labels: &[&str], buckets: &[f64]) -> HistogramVec {
    register(HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), labels))
}

fn register<T: Collector + Clone + 'static>(metric: prometheus::Result<T>) -> T {
    let registered = metric.and_then(|metric| prometheus::register(Box::new(metric.clone())).map(|()| metric));
    registered.expect("names and buckets are constants, and each name is used once")
}
