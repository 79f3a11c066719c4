//! The CSI drivers that are registered on this node.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::client::{CsiClient, NodeCapability};
use super::error::CsiError;
use crate::plugins::PluginSocket;
use crate::volume::error::Error;

/// How long a volume waits for a driver that is about to register, as all are just after a start.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct CsiDrivers {
    /// The registered drivers, with the latest last. One driver has two sockets while it is being upgraded.
    registered: watch::Sender<Vec<(PluginSocket, CsiClient)>>,
    /// Changes when an attachment has run into a driver's limit of volumes.
    pub(super) exhausted: watch::Sender<()>,
}

impl CsiDrivers {
    /// Returns a receiver that is notified when a driver registers or leaves.
    pub fn changes(&self) -> watch::Receiver<impl Sized + use<>> {
        self.registered.subscribe()
    }

    pub fn find(&self, driver: &str) -> Option<CsiClient> {
        self.registered.borrow().iter().map(|(_, client)| client).rfind(|client| client.driver == driver).cloned()
    }

    /// Like [`Self::find`], but waits a moment for the driver to register.
    pub async fn client(&self, driver: &str) -> Result<CsiClient, Error> {
        let mut drivers = self.registered.subscribe();
        let registered = drivers.wait_for(|all| all.iter().any(|(_, client)| client.driver == driver));
        drop(timeout(REGISTRATION_TIMEOUT, registered).await);
        self.find(driver).ok_or_else(|| CsiError::NotRegistered(driver.into()).into())
    }

    /// Returns a client for the driver, and the capabilities that the driver reports now.
    pub async fn connect(&self, driver: &str) -> Result<(CsiClient, Vec<NodeCapability>), Error> {
        let client = self.client(driver).await?;
        let capabilities = client.capabilities().await?;
        Ok((client, capabilities))
    }

    pub(super) fn add(&self, socket: PluginSocket, client: CsiClient) {
        self.registered.send_if_modified(|all| {
            let is_new = all.iter().all(|(other, _)| *other != socket);
            all.extend(is_new.then_some((socket, client)));
            is_new
        });
    }

    /// Returns the name of the driver that had this socket.
    pub(super) fn remove(&self, socket: &PluginSocket) -> Option<String> {
        let mut driver = None;
        self.registered.send_modify(|all| {
            let index = all.iter().position(|(other, _)| other == socket);
            driver = index.map(|index| all.remove(index).1.driver);
        });
        driver
    }
}
