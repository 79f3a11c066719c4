//! The volume metrics, under upstream's names.

use std::sync::LazyLock;

use prometheus::{HistogramVec, IntGauge, IntGaugeVec, register_histogram_vec, register_int_gauge_vec};
use tokio::time::Instant;

const BUCKETS: [f64; 13] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0];

fn histogram(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    register_histogram_vec!(name, help, labels, BUCKETS.into()).expect("the name is valid, and registered once")
}

pub fn operation(plugin: &str, name: &str, started: Instant, has_succeeded: bool) {
    static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
        let labels = ["volume_plugin", "operation_name", "status", "migrated"];
        histogram("storage_operation_duration_seconds", "How long an operation on a volume took", &labels)
    });
    let status = if has_succeeded { "success" } else { "fail-unknown" };
    DURATIONS.with_label_values(&[plugin, name, status, "false"]).observe(started.elapsed().as_secs_f64());
}

pub fn csi_call(driver: &str, method: &str, started: Instant, code: tonic::Code) {
    static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
        let labels = ["driver_name", "method_name", "grpc_status_code", "migrated"];
        histogram("csi_operations_seconds", "How long a call to a CSI driver took", &labels)
    });
    let code = match code {
        tonic::Code::Ok => "OK".into(),
        tonic::Code::Cancelled => "Canceled".into(),
        other => format!("{other:?}"),
    };
    DURATIONS.with_label_values(&[driver, method, &code, "false"]).observe(started.elapsed().as_secs_f64());
}

/// Counts one volume of one pod in `volume_manager_total_volumes`, until it is dropped.
pub struct VolumeGauge(IntGauge);

impl VolumeGauge {
    pub fn desired(plugin: &str) -> Self {
        Self::new(plugin, "desired_state_of_world")
    }

    pub fn mounted(plugin: &str) -> Self {
        Self::new(plugin, "actual_state_of_world")
    }

    fn new(plugin: &str, state: &str) -> Self {
        static VOLUMES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
            let help = "Volumes of pods that are wanted, and that are mounted";
            register_int_gauge_vec!("volume_manager_total_volumes", help, &["plugin_name", "state"])
                .expect("the name is valid, and registered once")
        });
        let gauge = VOLUMES.with_label_values(&[plugin, state]);
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for VolumeGauge {
    fn drop(&mut self) {
        self.0.dec();
    }
}
