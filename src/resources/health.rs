//! The health of pods' devices, as device plugins and DRA drivers report it.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ResourceStatus;
use keelet_config::{Config, Feature};
use keelet_model::Pod;
use tokio::sync::watch;

use super::devices::DeviceState;
use super::dra::DraState;

/// The `allocatedResourcesStatus` of each container that has devices, keyed by container name.
pub type DeviceHealth = BTreeMap<String, Vec<ResourceStatus>>;

#[derive(Clone)]
pub struct HealthWatch {
    pub config: Arc<Config>,
    pub devices: watch::Receiver<DeviceState>,
    pub claims: watch::Receiver<DraState>,
}

impl HealthWatch {
    /// This is asked each time, since the release may not be known yet when the watch is made.
    fn is_enabled(&self) -> bool {
        self.config.is_enabled(Feature::ResourceHealthStatus)
    }

    pub fn of(&self, pod: &Pod) -> DeviceHealth {
        let is_enabled = self.is_enabled();
        let mut health = DeviceHealth::new();
        for (_, container) in pod.containers().filter(|_| is_enabled) {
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
        let is_enabled = self.is_enabled();
        while self.of(pod) == *known {
            tokio::select! {
                Ok(()) = self.devices.changed(), if is_enabled => {}
                Ok(()) = self.claims.changed(), if is_enabled => {}
                else => std::future::pending().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use keelet_config::Release;

    use super::*;

    #[test]
    fn at_a_first_start_it_follows_the_release_that_is_settled_later() {
        let root = tempfile::tempdir().unwrap();
        let config = Arc::new(Config::sample(&format!("--root-dir={}", root.path().display())));
        let devices = watch::channel(DeviceState::default()).1;
        let health = HealthWatch { config: config.clone(), devices, claims: watch::channel(DraState::default()).1 };
        let is_known = || config.emulation.wait_until_known().now_or_never().is_some();
        assert!(!health.is_enabled() && !is_known());
        config.emulation.settle(Release::NEWEST);
        assert!(health.is_enabled() && is_known());
    }
}
