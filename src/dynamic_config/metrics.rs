//! The config controller's metrics, under the names that the kubelet's dynamic configuration had.

use k8s_openapi::api::core::v1 as core_v1;
use prometheus::{IntGauge, IntGaugeVec, register_int_gauge, register_int_gauge_vec};

use super::checkpoint::NAMESPACE;
use super::status::Status;
use crate::client::resource_path;

const LABELS: [&str; 3] = ["node_config_source", "node_config_uid", "node_config_resource_version"];

/// The gauges that mirror the [`Status`].
pub struct Metrics {
    /// The gauges of the assigned, active and last-known-good configuration, in that order.
    sources: [IntGaugeVec; 3],
    error: IntGauge,
    on_trial: IntGauge,
}

impl Metrics {
    /// Adds the gauges to the default registry. A process may call it only once.
    pub fn register() -> Self {
        let source = |(role, help)| {
            register_int_gauge_vec!(format!("kubelet_node_config_{role}"), help, &LABELS)
                .expect("the name is valid and new")
        };
        let boolean_gauge = |name, help| register_int_gauge!(name, help).expect("the name is valid and new");
        let roles = [
            ("assigned", "The configuration that the Node's label asks for."),
            ("active", "The configuration that the node runs on."),
            ("last_known_good", "The configuration that the node would fall back to."),
        ];
        Self {
            sources: roles.map(source),
            error: boolean_gauge("kubelet_node_config_error", "1 if the assigned configuration cannot be used."),
            on_trial: boolean_gauge("kubelet_node_config_on_trial", "1 while the active configuration is on trial."),
        }
    }

    pub fn update(&self, status: &Status) {
        for (gauges, source) in self.sources.iter().zip([&status.assigned, &status.active, &status.last_known_good]) {
            let path = source
                .as_ref()
                .map(|source| resource_path::namespaced_object::<core_v1::ConfigMap>(NAMESPACE, &source.name));
            let source = source.clone().unwrap_or_default();
            gauges.reset();
            gauges
                .with_label_values(&[path.as_deref().unwrap_or("local"), &source.uid, &source.resource_version])
                .set(1);
        }
        self.error.set(status.error.is_some().into());
        self.on_trial.set(status.is_on_trial.into());
    }
}
