//! kube-proxy's metrics. They have a registry of their own, because they are served on their own port.

use std::sync::LazyLock;
use std::time::Instant;

use prometheus::core::Collector;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// The metrics that `metricsBindAddress` serves.
pub struct Metrics {
    pub registry: Registry,
    sync: HistogramVec,
    pub full_sync: HistogramVec,
    pub partial_sync: HistogramVec,
    pub network_programming: HistogramVec,
    pub last_sync: GaugeVec,
    pub last_queued: GaugeVec,
    pub service_changes: ChangeCount,
    pub endpoint_changes: ChangeCount,
    pub without_local_endpoints: GaugeVec,
    pub iptables_rules: GaugeVec,
    pub iptables_written: GaugeVec,
    pub iptables_failures: IntCounterVec,
    pub iptables_partial_failures: IntCounterVec,
    pub nftables_failures: IntCounterVec,
    pub nftables_cleanup_failures: IntCounterVec,
    pub conntrack_sync: HistogramVec,
    pub conntrack_deleted: IntCounterVec,
    pub healthz: IntCounterVec,
    pub livez: IntCounterVec,
}

/// Counts the changes of one kind of object: all so far, and those that wait for a sync.
pub struct ChangeCount {
    total: prometheus::IntCounter,
    pending: prometheus::IntGauge,
}

impl ChangeCount {
    pub fn add(&self, count: usize) {
        self.total.inc_by(count as u64);
        self.pending.add(count as i64);
    }

    pub fn clear_pending(&self) {
        self.pending.set(0);
    }
}

impl Metrics {
    #[rustfmt::skip]
    fn new() -> Self {
        let registry = Registry::new();
        let options = |name: &str, help: &str| Opts::new(format!("kubeproxy_{name}"), help);
        let gauge = |name, labels: &[&str], help| add(&registry, GaugeVec::new(options(name, help), labels));
        let counter = |name, label, help| add(&registry, IntCounterVec::new(options(name, help), &[label]));
        let histogram = |name, buckets: &[f64], help| {
            add(&registry, HistogramVec::new(HistogramOpts::from(options(name, help)).buckets(buckets.into()), &["ip_family"]))
        };
        let changes = |kind| ChangeCount {
            total: add(&registry, prometheus::IntCounter::with_opts(options(&format!("sync_proxy_rules_{kind}_changes_total"), "Changes received"))),
            pending: add(&registry, prometheus::IntGauge::with_opts(options(&format!("sync_proxy_rules_{kind}_changes_pending"), "Changes that wait for a sync"))),
        };
        let sync_buckets: Vec<f64> = (0..15).map(|power| 0.001 * f64::from(1 << power)).collect();
        let whole_seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
        let programming_buckets: Vec<f64> = [0.25, 0.5].into_iter().chain(whole_seconds.map(f64::from)).collect();
        Self {
            sync: histogram("sync_proxy_rules_duration_seconds", &sync_buckets, "Time to write the rules"),
            full_sync: histogram("sync_full_proxy_rules_duration_seconds", &sync_buckets, "Time to compare all rules with the kernel and mend them"),
            partial_sync: histogram("sync_partial_proxy_rules_duration_seconds", &sync_buckets, "Time to write the rules of changed Services"),
            network_programming: histogram("network_programming_duration_seconds", &programming_buckets, "Time from a pod's or Service's change to its rules"),
            last_sync: gauge("sync_proxy_rules_last_timestamp_seconds", &["ip_family"], "When the rules were last known to be right"),
            last_queued: gauge("sync_proxy_rules_last_queued_timestamp_seconds", &["ip_family"], "When a change last asked for a sync"),
            service_changes: changes("service"),
            endpoint_changes: changes("endpoint"),
            without_local_endpoints: gauge("sync_proxy_rules_no_local_endpoints_total", &["traffic_policy", "ip_family"], "Ports whose Local policy drops traffic"),
            iptables_rules: gauge("sync_proxy_rules_iptables_total", &["table", "ip_family"], "Rules in the proxier's chains"),
            iptables_written: gauge("sync_proxy_rules_iptables_last", &["table", "ip_family"], "Rules in the last write"),
            iptables_failures: counter("sync_proxy_rules_iptables_restore_failures_total", "ip_family", "Failed runs of iptables-restore"),
            iptables_partial_failures: counter("sync_proxy_rules_iptables_partial_restore_failures_total", "ip_family", "Failed runs of iptables-restore for single changes"),
            nftables_failures: counter("sync_proxy_rules_nftables_sync_failures_total", "ip_family", "Refused nftables transactions"),
            nftables_cleanup_failures: counter("sync_proxy_rules_nftables_cleanup_failures_total", "ip_family", "Deletions of nftables chains that had to wait"),
            conntrack_sync: histogram("conntrack_reconciler_sync_duration_seconds", &sync_buckets, "Time to clear stale UDP flows"),
            conntrack_deleted: counter("conntrack_reconciler_deleted_entries_total", "ip_family", "Stale UDP flows cleared"),
            healthz: counter("proxy_healthz_total", "code", "Answers of /healthz"),
            livez: counter("proxy_livez_total", "code", "Answers of /livez"),
            registry,
        }
    }

    /// Records a sync's duration in the histogram of all syncs, and in that of full or of partial syncs.
    pub fn observe_sync(&self, full_or_partial: &HistogramVec, family: &str, started: Instant) {
        for histogram in [&self.sync, full_or_partial] {
            histogram.with_label_values(&[family]).observe(started.elapsed().as_secs_f64());
        }
    }
}

fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> T {
    metric
        .and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        .expect("the names are valid and distinct")
}
