//! What the Node's tasks share: the client, and the state from which the Node's status is computed.

use std::sync::Arc;

use k8s_openapi::api::core::v1;
use keelet_config::Config;
use keelet_host::machine::Machine;
use tokio::sync::watch;

use crate::client::events::EventRecorder;
use crate::client::{ApiClient, resource_path};
use crate::eviction::pressure::Pressure;
use crate::resources::Capacity;
use crate::resources::devices::DeviceState;
use crate::runtime;
use crate::volume::VolumesInUse;

/// Holds only values and channels, so that a test needs neither a runtime nor a volume manager.
pub struct NodeContext {
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    pub is_cgroup_v2: bool,
    pub capacity: Capacity,
    pub api: ApiClient,
    pub events: EventRecorder,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub pressure: watch::Receiver<Pressure>,
    pub is_shutting_down: watch::Receiver<bool>,
    pub devices: watch::Receiver<DeviceState>,
    /// `None` until the node's volumes have been reconstructed.
    pub volumes_in_use: watch::Receiver<Option<VolumesInUse>>,
}

impl NodeContext {
    pub fn node_path(&self) -> String {
        resource_path::object::<v1::Node>(&self.config.node_name)
    }
}

pub fn record_status_event(events: &EventRecorder, node_name: &str, reason: &str) {
    events.normal(reason, format!("Node {node_name} status is now: {reason}"));
}
