//! How long pods take, and what their probes say.

use std::sync::LazyLock;
use std::time::Duration;

use keelet_model::Pod;
use prometheus::{DEFAULT_BUCKETS, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry};

use super::probe::ProbeKind;
use crate::metrics::histogram;

const START_BUCKETS: [f64; 25] = [
    0.5, 1., 2., 3., 4., 5., 6., 8., 10., 20., 30., 45., 60., 120., 180., 240., 300., 360., 480., 600., 900., 1200.,
    1800., 2700., 3600.,
];

pub(super) static START: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram("kubelet_pod_start_duration_seconds", "From first seeing a pod until it runs", &[], &START_BUCKETS)
});
pub(super) static PASS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram("kubelet_pod_worker_duration_seconds", "One pass of a pod's worker", &["operation_type"], DEFAULT_BUCKETS)
});
pub(super) static RELIST_DURATION: LazyLock<HistogramVec> =
    LazyLock::new(|| histogram("kubelet_pleg_relist_duration_seconds", "One look at all pods", &[], DEFAULT_BUCKETS));
pub(super) static RELIST_INTERVAL: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram("kubelet_pleg_relist_interval_seconds", "Between two looks at all pods", &[], &START_BUCKETS)
});

const RESULTS: [&str; 3] = ["successful", "failed", "unknown"];

/// They have a registry of their own, for `/metrics/probes`.
struct Probes {
    registry: Registry,
    results: IntCounterVec,
    durations: HistogramVec,
}

static PROBES: LazyLock<Probes> = LazyLock::new(|| {
    let make = || {
        let labels = ["probe_type", "container", "pod", "namespace", "pod_uid", "result"];
        let registry = Registry::new();
        let results = IntCounterVec::new(Opts::new("prober_probe_total", "Probes"), &labels)?;
        let durations =
            HistogramVec::new(HistogramOpts::new("prober_probe_duration_seconds", "Probes' times"), &labels[..4])?;
        registry.register(Box::new(results.clone()))?;
        registry.register(Box::new(durations.clone()))?;
        prometheus::Result::Ok(Probes { registry, results, durations })
    };
    make().expect("names and labels are constants")
});

pub fn of_probes() -> &'static Registry {
    &PROBES.registry
}

/// The labels of one container's probes.
pub struct ProbeLabels([String; 4]);

impl ProbeLabels {
    pub fn new(pod: &Pod, container: &str) -> Self {
        Self([container, &pod.meta.name, &pod.meta.namespace, &pod.meta.uid].map(String::from))
    }

    fn with<'a>(&'a self, kind: &'a str, result: &'a str) -> [&'a str; 6] {
        let [container, pod, namespace, uid] = &self.0;
        [kind, container, pod, namespace, uid, result]
    }

    pub fn record(&self, kind: ProbeKind, passed: Option<bool>, took: Duration) {
        let kind = format!("{kind:?}");
        let labels = self.with(&kind, RESULTS[passed.map_or(2, |passed| usize::from(!passed))]);
        PROBES.results.with_label_values(&labels).inc();
        PROBES.durations.with_label_values(&labels[..4]).observe(took.as_secs_f64());
    }
}

pub(super) fn forget_probes(pod: &Pod) {
    for (_, container) in pod.containers() {
        let own = ProbeLabels::new(pod, &container.name);
        for kind in ProbeKind::ALL.iter().filter(|kind| kind.of(container).is_some()).map(|kind| format!("{kind:?}")) {
            RESULTS.iter().for_each(|result| drop(PROBES.results.remove_label_values(&own.with(&kind, result))));
            drop(PROBES.durations.remove_label_values(&own.with(&kind, "")[..4]));
        }
    }
}
