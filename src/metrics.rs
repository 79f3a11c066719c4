//! Metrics in Prometheus' default registry, which `/metrics` serves. Each is a `static` that registers itself when it
//! is first used.

use std::sync::OnceLock;

use prometheus::core::Collector;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts};

pub type Counter = Family<IntCounterVec>;
pub type Gauge = Family<GaugeVec>;
pub type Histogram = Family<HistogramVec>;

/// The series of one name.
pub struct Family<T> {
    name: &'static str,
    help: &'static str,
    labels: &'static [&'static str],
    buckets: &'static [f64],
    registered: OnceLock<T>,
}

impl<T: Collector + Clone + 'static> Family<T> {
    pub const fn new(name: &'static str, help: &'static str, labels: &'static [&'static str]) -> Self {
        Self { name, help, labels, buckets: prometheus::DEFAULT_BUCKETS, registered: OnceLock::new() }
    }

    fn get(&self, make: impl FnOnce(Opts) -> prometheus::Result<T>) -> &T {
        self.registered.get_or_init(|| {
            let family = make(Opts::new(self.name, self.help));
            let registered = family.and_then(|family| prometheus::register(Box::new(family.clone())).map(|()| family));
            registered.expect("names and buckets are constants, and each name is used once")
        })
    }
}

impl Counter {
    /// Returns the series with these values of the labels. It is served from then on, at zero to begin with.
    pub fn with(&self, values: &[&str]) -> IntCounter {
        self.get(|options| IntCounterVec::new(options, self.labels)).with_label_values(values)
    }
}

impl Gauge {
    pub fn with(&self, values: &[&str]) -> prometheus::Gauge {
        self.get(|options| GaugeVec::new(options, self.labels)).with_label_values(values)
    }

    /// Stops serving the series of something that has gone.
    pub fn remove(&self, values: &[&str]) {
        self.registered.get().inspect(|family| drop(family.remove_label_values(values)));
    }
}

impl Histogram {
    pub const fn with_buckets(
        name: &'static str,
        help: &'static str,
        labels: &'static [&'static str],
        buckets: &'static [f64],
    ) -> Self {
        Self { name, help, labels, buckets, registered: OnceLock::new() }
    }

    pub fn with(&self, values: &[&str]) -> prometheus::Histogram {
        let make = |options| HistogramVec::new(HistogramOpts::from(options).buckets(self.buckets.into()), self.labels);
        self.get(make).with_label_values(values)
    }
}
