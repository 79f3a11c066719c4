//! Registers the CSI drivers that the plugin watcher finds, and publishes them in the CSINode and the Node.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelet_config::{Config, Feature};
use keelet_host::lock;
use keelet_model::Node;
use tokio::sync::{Mutex, watch};
use tokio_util::task::AbortOnDropHandle;
use tonic::async_trait;
use tracing::info;

use super::client::CsiClient;
use super::drivers::CsiDrivers;
use super::error::CsiError;
use super::names::check_driver_name;
use super::node_info::NodeInfoManager;
use super::{attach_limit, proto};
use crate::client::ApiClient;
use crate::flow_control::BackOff;
use crate::plugins::{HandlerError, Plugin, PluginHandler, PluginSocket};
use crate::problems::Problem;
use crate::supervisor;
use crate::volume::error::Error;

/// Handles plugins of the type `CSIPlugin`.
pub struct CsiRegistrationHandler {
    config: Arc<Config>,
    api: ApiClient,
    drivers: Arc<CsiDrivers>,
    /// The tasks that follow the drivers' limits of volumes, keyed by driver name.
    limit_followers: std::sync::Mutex<BTreeMap<String, AbortOnDropHandle<()>>>,
    /// The lock publishes one driver at a time, because they all share one annotation.
    node_info: Arc<Mutex<NodeInfoManager>>,
}

impl CsiRegistrationHandler {
    /// Also starts to create the node's CSINode.
    pub fn start(
        config: Arc<Config>,
        api: ApiClient,
        drivers: Arc<CsiDrivers>,
        node: watch::Receiver<Option<Node>>,
    ) -> Self {
        let node_info = NodeInfoManager { api: api.clone(), name: config.node_name.clone() };
        let handler = Self {
            config,
            api,
            drivers,
            limit_followers: Default::default(),
            node_info: Arc::new(Mutex::new(node_info.clone())),
        };
        supervisor::spawn("CSINode creation", async move { node_info.create_csi_node(node).await });
        handler
    }

    async fn register_driver(&self, plugin: Plugin) -> Result<(), Error> {
        if !plugin.supported_versions.iter().any(|version| version.trim_start_matches('v').starts_with("1.")) {
            return Err(CsiError::UnsupportedVersions(plugin.supported_versions).into());
        }
        check_driver_name(&plugin.name)?;
        let driver = plugin.name;
        let client = CsiClient { driver: driver.clone(), socket: plugin.endpoint };
        let node = client.node_get_info(proto::NodeGetInfoRequest {}).await?;

        // From here on the driver can unmount volumes, whether or not the API server is there.
        self.drivers.add(plugin.socket, client);
        let mut back_off = BackOff::for_api();
        loop {
            let outcome = self.node_info.lock().await.set(&driver, Some(&node)).await;
            match outcome {
                // A driver that is told of a failure restarts, which would not bring the API server back.
                Err(Error::Api(_, error)) if error.is_transient() => back_off.wait().await,
                Ok(()) => break,
                refusal => return refusal,
            }
        }
        info!(driver, "registered a CSI driver");
        self.config.emulation.wait_until_known().await;
        if self.config.is_enabled(Feature::MutableCSINodeAllocatableCount) {
            let follow =
                attach_limit::follow(self.api.clone(), driver.clone(), self.drivers.clone(), self.node_info.clone());
            lock(&self.limit_followers)
                .insert(driver, AbortOnDropHandle::new(supervisor::spawn("CSI volume limit", follow)));
        }
        Ok(())
    }

    /// Takes a driver off the Node, unless it is registered through another socket.
    async fn unpublish_driver(&self, driver: &str) -> Result<(), Error> {
        let node_info = self.node_info.lock().await;
        if self.drivers.find(driver).is_some() {
            return Ok(());
        }
        lock(&self.limit_followers).remove(driver);
        node_info.set(driver, None).await
    }
}

#[async_trait]
impl PluginHandler for CsiRegistrationHandler {
    fn plugin_type(&self) -> &'static str {
        "CSIPlugin"
    }

    async fn register(&self, plugin: Plugin) -> Result<(), HandlerError> {
        Ok(self.register_driver(plugin).await?)
    }

    async fn deregister(&self, socket: &PluginSocket) {
        let Some(driver) = self.drivers.remove(socket) else { return };
        info!(driver, "a CSI driver has gone");
        let mut back_off = BackOff::for_api();
        let problem = Problem::DriverNotPublished.about(&driver);
        while let Err(error) = self.unpublish_driver(&driver).await {
            problem.report(format!("cannot take it off the Node: {error}"));
            back_off.wait().await;
        }
    }
}
