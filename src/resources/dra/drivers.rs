//! The DRA drivers that have registered. During a rolling update, one driver has two plugins at once.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Empty;
use hyper::body::Bytes;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelet_config::{Config, Feature};
use keelet_model::names::is_dns_subdomain;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::error::{Error, RegistrationError};
use super::health;
use super::plugin_client::{PluginClient, Version};
use super::state::DraState;
use crate::plugins::{HandlerError, Plugin, PluginHandler, PluginSocket};
use crate::supervisor;

/// After a start of keelet or of a driver, registration takes a moment. A pod waits this long before it reports that.
const REGISTRATION_WAIT: Duration = Duration::from_secs(3);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// The plugins in the order of their registration.
#[derive(Default)]
pub struct Plugins(Vec<Registered>);

struct Registered {
    socket: PluginSocket,
    client: PluginClient,
    /// A plugin that crashes leaves its sockets behind, so only a connection shows that it is there.
    is_connected: bool,
    _task: AbortOnDropHandle<()>,
}

impl Plugins {
    pub fn connected_drivers(&self) -> BTreeSet<String> {
        self.0.iter().filter(|plugin| plugin.is_connected).map(|plugin| plugin.client.driver.clone()).collect()
    }

    /// Returns the newest plugin that is connected, or else the newest.
    fn best_of(&self, driver: &str) -> Option<&Registered> {
        self.0.iter().filter(|plugin| plugin.client.driver == driver).max_by_key(|plugin| plugin.is_connected)
    }
}

#[derive(Clone)]
pub struct Drivers {
    config: Arc<Config>,
    plugins: watch::Sender<Plugins>,
    /// Takes the health reports.
    state: watch::Sender<DraState>,
}

impl Drivers {
    pub fn new(config: Arc<Config>, state: watch::Sender<DraState>) -> Self {
        Self { config, plugins: watch::Sender::default(), state }
    }

    pub fn watch(&self) -> watch::Receiver<Plugins> {
        self.plugins.subscribe()
    }

    pub async fn client(&self, driver: &str) -> Result<PluginClient, Error> {
        let mut plugins = self.watch();
        timeout(REGISTRATION_WAIT, plugins.wait_for(|plugins| plugins.best_of(driver).is_some())).await.ok();
        let client = plugins.borrow().best_of(driver).map(|plugin| plugin.client.clone());
        client.ok_or_else(|| Error::NotRegistered(driver.into()))
    }

    async fn follow_connection(&self, socket: &PluginSocket, endpoint: &Path) {
        let set_connected = |is_connected| {
            self.plugins.send_modify(|plugins| {
                plugins
                    .0
                    .iter_mut()
                    .filter(|plugin| plugin.socket == *socket)
                    .for_each(|plugin| plugin.is_connected = is_connected);
            });
        };
        loop {
            // A gRPC server that is told to stop waits for a client that has not finished the HTTP/2 handshake.
            if let Ok(stream) = UnixStream::connect(endpoint).await
                && let Ok((_sender, connection)) =
                    http2::handshake::<_, _, Empty<Bytes>>(TokioExecutor::new(), TokioIo::new(stream)).await
            {
                set_connected(true);
                connection.await.ok();
                set_connected(false);
            }
            sleep(RECONNECT_DELAY).await;
        }
    }

    async fn follow_health(&self, socket: &PluginSocket, client: &PluginClient) {
        let publish = |reports| {
            if self.plugins.borrow().best_of(&client.driver).is_some_and(|best| best.socket == *socket) {
                self.state.send_if_modified(|state| {
                    let known = state.health.entry(client.driver.clone()).or_default();
                    let differs = *known != reports;
                    *known = reports;
                    differs
                });
            }
        };
        self.config.emulation.wait_until_known().await;
        if self.config.is_enabled(Feature::ResourceHealthStatus) {
            health::follow(&client.endpoint, self.config.is_enabled(Feature::ResourceHealthStatusMessage), publish)
                .await;
        }
    }
}

#[tonic::async_trait]
impl PluginHandler for Drivers {
    fn plugin_type(&self) -> &'static str {
        "DRAPlugin"
    }

    async fn register(
        &self,
        Plugin { socket, name, endpoint, supported_versions }: Plugin,
    ) -> Result<(), HandlerError> {
        if !is_dns_subdomain(&name.to_ascii_lowercase()) {
            return Err(RegistrationError::InvalidName(name).into());
        }
        let version = supported_versions.iter().find_map(|service| match service.as_str() {
            "v1.DRAPlugin" => Some(Version::V1),
            "v1beta1.DRAPlugin" => Some(Version::V1Beta1),
            _ => None,
        });
        let version = version.ok_or(RegistrationError::UnsupportedVersions(supported_versions))?;
        info!(driver = name, "a DRA driver has registered");
        let client = PluginClient { driver: name, endpoint, version };
        let follow = {
            let drivers = self.clone();
            let socket = socket.clone();
            let client = client.clone();
            async move {
                tokio::join!(
                    drivers.follow_connection(&socket, &client.endpoint),
                    drivers.follow_health(&socket, &client)
                );
            }
        };
        // The task starts under the lock, so that its first change finds the plugin.
        self.plugins.send_modify(|plugins| {
            plugins.0.retain(|plugin| plugin.socket != socket);
            let task = AbortOnDropHandle::new(supervisor::spawn("DRA driver", follow));
            plugins.0.push(Registered { socket, client, is_connected: false, _task: task });
        });
        Ok(())
    }

    async fn deregister(&self, socket: &PluginSocket) {
        if self
            .plugins
            .send_if_modified(|plugins| plugins.0.extract_if(.., |plugin| plugin.socket == *socket).count() > 0)
        {
            let left: Vec<String> = self.plugins.borrow().0.iter().map(|plugin| plugin.client.driver.clone()).collect();
            self.state.send_modify(|state| state.health.retain(|driver, _| left.contains(driver)));
        }
    }
}
