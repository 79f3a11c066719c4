//! The metrics of probes.

use std::sync::LazyLock;
use std::time::Duration;

use keelet_model::Pod;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry};

use super::results::ProbeKind;

const RESULTS: [&str; 3] = ["successful", "failed", "unknown"];

/// The probes' metrics have a registry of their own, which is served at `/metrics/probes`.
struct ProbeMetrics {
    registry: Registry,
    results: IntCounterVec,
    durations: HistogramVec,
}

static PROBE_METRICS: LazyLock<ProbeMetrics> = LazyLock::new(|| {
    let make = || {
        let labels = ["probe_type", "container", "pod", "namespace", "pod_uid", "result"];
        let registry = Registry::new();
        let results = IntCounterVec::new(Opts::new("prober_probe_total", "Probes"), &labels)?;
        let durations =
            HistogramVec::new(HistogramOpts::new("prober_probe_duration_seconds", "Probes' times"), &labels[..4])?;
        registry.register(Box::new(results.clone()))?;
        registry.register(Box::new(durations.clone()))?;
        prometheus::Result::Ok(ProbeMetrics { registry, results, durations })
    };
    make().expect("names and labels are constants")
});

pub fn probe_registry() -> &'static Registry {
    &PROBE_METRICS.registry
}

/// The labels of one container's probes.
pub struct ProbeLabels([String; 4]);

impl ProbeLabels {
    pub fn new(pod: &Pod, container: &str) -> Self {
        Self([container, &pod.meta.name, &pod.meta.namespace, &pod.meta.uid].map(String::from))
    }

    fn values<'a>(&'a self, kind: &'a str, result: &'a str) -> [&'a str; 6] {
        let [container, pod, namespace, uid] = &self.0;
        [kind, container, pod, namespace, uid, result]
    }

    pub fn record(&self, kind: ProbeKind, passed: Option<bool>, took: Duration) {
        let kind = format!("{kind:?}");
        let labels = self.values(&kind, RESULTS[passed.map_or(2, |passed| usize::from(!passed))]);
        PROBE_METRICS.results.with_label_values(&labels).inc();
        PROBE_METRICS.durations.with_label_values(&labels[..4]).observe(took.as_secs_f64());
    }
}

/// Removes the series of a pod that has ended, so that they do not pile up.
pub fn forget_probes(pod: &Pod) {
    for (_, container) in pod.containers() {
        let labels = ProbeLabels::new(pod, &container.name);
        for kind in ProbeKind::ALL.iter().filter(|kind| kind.of(container).is_some()).map(|kind| format!("{kind:?}")) {
            RESULTS
                .iter()
                .for_each(|result| drop(PROBE_METRICS.results.remove_label_values(&labels.values(&kind, result))));
            drop(PROBE_METRICS.durations.remove_label_values(&labels.values(&kind, "")[..4]));
        }
    }
}
