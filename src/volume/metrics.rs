//! The volume metrics, under upstream's names.

use tokio::time::Instant;

use crate::metrics::{Counter, Gauge, Histogram};

const BUCKETS: &[f64] = &[0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0];

/// Counts what the scan at keelet's start has found: volumes of pods, and mounts whose volume it could not tell.
pub fn reconstruction(identified: usize, unidentified: usize) {
    static ALL: Counter = Counter::new("reconstruct_volume_operations_total", "Volumes found at the start", &[]);
    static ERRORS: Counter = Counter::new(
        "reconstruct_volume_operations_errors_total",
        "Mounts found at the start that could not be identified",
        &[],
    );
    ALL.with(&[]).inc_by((identified + unidentified) as u64);
    ERRORS.with(&[]).inc_by(unidentified as u64);
}

pub fn operation(plugin: &str, name: &str, started: Instant, has_succeeded: bool) {
    static DURATIONS: Histogram = Histogram::with_buckets(
        "storage_operation_duration_seconds",
        "How long an operation on a volume took",
        &["volume_plugin", "operation_name", "status", "migrated"],
        BUCKETS,
    );
    let status = if has_succeeded { "success" } else { "fail-unknown" };
    DURATIONS.with(&[plugin, name, status, "false"]).observe(started.elapsed().as_secs_f64());
}

pub fn csi_call(driver: &str, method: &str, started: Instant, code: tonic::Code) {
    static DURATIONS: Histogram = Histogram::with_buckets(
        "csi_operations_seconds",
        "How long a call to a CSI driver took",
        &["driver_name", "method_name", "grpc_status_code", "migrated"],
        BUCKETS,
    );
    let code = match code {
        tonic::Code::Ok => "OK".into(),
        tonic::Code::Cancelled => "Canceled".into(),
        other => format!("{other:?}"),
    };
    DURATIONS.with(&[driver, method, &code, "false"]).observe(started.elapsed().as_secs_f64());
}

/// Counts one volume of one pod in `volume_manager_total_volumes`, until it is dropped.
pub struct VolumeGauge(prometheus::Gauge);

impl VolumeGauge {
    pub fn desired(plugin: &str) -> Self {
        Self::new(plugin, "desired_state_of_world")
    }

    pub fn mounted(plugin: &str) -> Self {
        Self::new(plugin, "actual_state_of_world")
    }

    fn new(plugin: &str, state: &str) -> Self {
        static VOLUMES: Gauge = Gauge::new(
            "volume_manager_total_volumes",
            "Volumes of pods that are wanted, and that are mounted",
            &["plugin_name", "state"],
        );
        let gauge = VOLUMES.with(&[plugin, state]);
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for VolumeGauge {
    fn drop(&mut self) {
        self.0.dec();
    }
}
