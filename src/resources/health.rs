//! The health of pods' devices, as device plugins and DRA drivers report it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ResourceStatus;
use keelet_model::Pod;
use tokio::sync::watch;

use super::devices::DeviceState;
use super::dra::DraState;

/// The `allocatedResourcesStatus` of each container that has devices, keyed by container name.
pub type DeviceHealth = BTreeMap<String, Vec<ResourceStatus>>;

#[derive(Clone)]
pub struct HealthWatch {
    /// Whether the gate `ResourceHealthStatus` is on.
    pub is_enabled: bool,
    pub devices: watch::Receiver<DeviceState>,
    pub claims: watch::Receiver<DraState>,
}

impl HealthWatch {
    pub fn of(&self, pod: &Pod) -> DeviceHealth {
        let mut health = DeviceHealth::new();
        for (_, container) in pod.containers().filter(|_| self.is_enabled) {
            let mut statuses = self.devices.borrow().health_of(&pod.meta.uid, &container.name);
            statuses.extend(self.claims.borrow().health_of(pod, container));
            if !statuses.is_empty() {
                health.insert(container.name.clone(), statuses);
            }
        }
        health
    }

    /// Returns once the pod's health differs from `known`.
    pub async fn changed_from(&mut self, pod: &Pod, known: &DeviceHealth) {
        while self.of(pod) == *known {
            tokio::select! {
                Ok(()) = self.devices.changed(), if self.is_enabled => {}
                Ok(()) = self.claims.changed(), if self.is_enabled => {}
                else => std::future::pending().await,
            }
        }
    }
}
