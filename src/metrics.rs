//! Prometheus instruments in the default registry, which `/metrics` serves.

use prometheus::core::Collector;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts};

pub fn counter(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    registered(IntCounterVec::new(Opts::new(name, help), labels))
}

pub fn histogram(name: &str, help: &str, labels: &[&str], buckets: &[f64]) -> HistogramVec {
    registered(HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), labels))
}

fn registered<T: Collector + Clone + 'static>(made: prometheus::Result<T>) -> T {
    let registered =
        made.and_then(|instrument| prometheus::register(Box::new(instrument.clone())).map(|()| instrument));
    registered.expect("names and buckets are constants, and each name is used once")
}
