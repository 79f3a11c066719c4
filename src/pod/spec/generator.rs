//! What the node contributes to the CRI configuration of each sandbox and container.

use std::sync::Arc;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::NodeFacts;
use tokio::sync::watch;

use super::user_namespaces::UserNamespaceManager;
use crate::client::ApiClient;
use crate::client::services::Services;
use crate::resources::{CgroupManager, ResourceCalculator, ResourceManagers};
use crate::runtime;

/// The node's inputs to every configuration. All pod workers share one.
pub struct ConfigGenerator {
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    pub node: watch::Receiver<NodeFacts>,
    /// Reads RuntimeClasses.
    pub api: ApiClient,
    /// Gives the environment variables of Services.
    pub services: Services,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub cgroups: Arc<CgroupManager>,
    /// Adds what has been allocated to a container, such as its devices.
    pub resource_managers: ResourceManagers,
    pub resource_calculator: ResourceCalculator,
    pub user_namespaces: UserNamespaceManager,
}
