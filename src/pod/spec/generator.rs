//! What the node contributes to the CRI configuration of each sandbox and container.

use std::sync::Arc;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::NodeFacts;
use tokio::sync::watch;

use super::user_ids::UserIds;
use crate::client::ApiClient;
use crate::client::services::Services;
use crate::resources::devices::DeviceManager;
use crate::resources::{CgroupManager, ResourceCalculator};
use crate::runtime;

pub struct ConfigGenerator {
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    pub node: watch::Receiver<NodeFacts>,
    /// For RuntimeClasses.
    pub api: ApiClient,
    pub services: Services,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub cgroups: Arc<CgroupManager>,
    pub devices: Arc<DeviceManager>,
    pub resource_calculator: ResourceCalculator,
    pub user_ids: UserIds,
}
