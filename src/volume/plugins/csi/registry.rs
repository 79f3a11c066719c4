//! The CSI drivers that have a socket in `plugins_registry/`. Each socket has a task that registers its driver.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use inotify::{Inotify, WatchMask, Watches};
use keelet_config::Config;
use keelet_host::{IoContext, blocking, files};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{info, warn};

use super::client::{Client, call, wire};
use super::node_info::NodeInfo;
use crate::client::ApiClient;
use crate::flow_control::BackOff;
use crate::supervisor;
use crate::volume::{DevicePlugins, Error};

/// For a driver that is about to register, as all are just after a start.
const PATIENCE: Duration = Duration::from_secs(5);
const RESCAN: Duration = Duration::from_secs(60);

/// A socket's path, inode and time of birth. A driver that restarts makes a new one.
type Socket = (PathBuf, u64, i64, i64);

pub struct Registry {
    /// The latest last. One driver has two while it is being upgraded.
    drivers: watch::Sender<Vec<(Socket, Client)>>,
    /// Drivers take turns, because they share one annotation.
    node: Mutex<NodeInfo>,
    device_plugins: DevicePlugins,
}

impl Registry {
    pub fn start(config: Arc<Config>, api: ApiClient, device_plugins: DevicePlugins) -> Arc<Self> {
        let dir = config.paths.plugin_registry();
        let is_standalone = api.is_standalone();
        let node = NodeInfo { api, name: config.node_name.clone() };
        let registry = Arc::new(Self { drivers: Default::default(), node: Mutex::new(node.clone()), device_plugins });
        if !is_standalone {
            supervisor::spawn("CSINode creation", async move { node.create_csi_node().await });
            supervisor::spawn("plugin watcher", registry.clone().follow(dir));
        }
        registry
    }

    pub fn changes(&self) -> watch::Receiver<impl Sized + use<>> {
        self.drivers.subscribe()
    }

    pub fn find(&self, driver: &str) -> Option<Client> {
        self.drivers.borrow().iter().map(|(_, client)| client).rfind(|client| client.driver == driver).cloned()
    }

    pub async fn client(&self, driver: &str) -> Result<Client, Error> {
        let mut drivers = self.drivers.subscribe();
        drop(timeout(PATIENCE, drivers.wait_for(|all| all.iter().any(|(_, client)| client.driver == driver))).await);
        self.find(driver).ok_or_else(|| Error::Invalid(format!("CSI driver {driver} has not registered on this node")))
    }

    async fn follow(self: Arc<Self>, dir: PathBuf) {
        let mut tasks = BTreeMap::new();
        while let Err(error) = self.watch(&dir, &mut tasks).await {
            warn!(%error, "cannot watch for CSI drivers");
            sleep(PATIENCE).await;
        }
    }

    async fn watch(self: &Arc<Self>, dir: &Path, tasks: &mut BTreeMap<Socket, DropGuard>) -> io::Result<()> {
        let mut events = Inotify::init().and_then(|it| it.into_event_stream([0; 1024])).on("watch", dir)?;
        loop {
            let dir = dir.to_owned();
            let mut watches = events.watches();
            let found =
                blocking(move || files::make_dirs(&dir, 0o750).and_then(|()| sockets(&dir, &mut watches))).await?;
            tasks.retain(|socket, _| found.contains(socket));
            for socket in found {
                tasks.entry(socket.clone()).or_insert_with(|| {
                    let gone = CancellationToken::new();
                    supervisor::spawn("plugin registration", self.clone().serve(socket, gone.clone()));
                    gone.drop_guard()
                });
            }
            drop(timeout(RESCAN, events.next()).await);
        }
    }

    async fn serve(self: Arc<Self>, socket: Socket, gone: CancellationToken) {
        let mut name = None;
        gone.run_until_cancelled(async {
            let mut back_off = BackOff::new(Duration::from_millis(50), Duration::from_secs(30));
            let mut told = None;
            while let Err(problem) = self.register(&socket, &mut name).await {
                if told.replace(problem.clone()).as_ref() != Some(&problem) {
                    warn!(socket = %socket.0.display(), problem, "cannot register a plugin");
                }
                back_off.wait().await;
            }
        })
        .await;
        gone.cancelled().await;
        self.drivers.send_modify(|all| all.retain(|(other, _)| *other != socket));
        let (Some(driver), mut back_off) = (name, BackOff::for_api()) else { return };
        info!(driver, "a CSI driver has gone");
        while let Err(error) = self.withdraw(&driver).await {
            warn!(driver, %error, "cannot take a CSI driver off the Node");
            back_off.wait().await;
        }
    }

    async fn withdraw(&self, driver: &str) -> Result<(), Error> {
        let node = self.node.lock().await;
        if self.find(driver).is_some() { Ok(()) } else { node.set(driver, None).await }
    }

    async fn register(&self, socket: &Socket, name: &mut Option<String>) -> Result<(), String> {
        let path = &socket.0;
        let plugin = call::<wire::Plugin>(path, "/pluginregistration.Registration/GetInfo", wire::Nothing {}).await;
        let plugin = plugin.map_err(|status| format!("GetInfo failed: {}", status.message()))?;
        let outcome = self.accept(socket, plugin, name).await.map_err(|error| error.to_string());
        let verdict = wire::Verdict { accepted: outcome.is_ok(), problem: outcome.clone().err().unwrap_or_default() };
        let told =
            call::<wire::Nothing>(path, "/pluginregistration.Registration/NotifyRegistrationStatus", verdict).await;
        outcome.and(told.map(drop).map_err(|status| format!("NotifyRegistrationStatus failed: {}", status.message())))
    }

    async fn accept(&self, socket: &Socket, plugin: wire::Plugin, name: &mut Option<String>) -> Result<(), Error> {
        let endpoint = plugin.socket.trim_start_matches("unix://");
        let endpoint = if endpoint.is_empty() { socket.0.clone() } else { endpoint.into() };
        match plugin.kind.as_str() {
            "CSIPlugin" => {}
            "DevicePlugin" => {
                return (self.device_plugins)(plugin.name, plugin.versions, endpoint).await.map_err(Error::Invalid);
            }
            other => {
                return Err(Error::Invalid(format!(
                    "keelet registers CSI and device plugins, and this is a {other:?}"
                )));
            }
        }
        if !plugin.versions.iter().any(|version| version.trim_start_matches('v').starts_with("1.")) {
            return Err(Error::Invalid(format!("keelet speaks CSI 1, and the driver {:?}", plugin.versions)));
        }
        super::check_name(&plugin.name)?;
        let client = Client { driver: plugin.name, socket: endpoint };
        let facts: wire::NodeFacts = client.call("/csi.v1.Node/NodeGetInfo", wire::Nothing {}).await?;

        // From here it can unmount, whether or not the API server is there.
        let driver = name.insert(client.driver.clone());
        self.drivers.send_if_modified(|all| {
            let is_new = all.iter().all(|(other, _)| other != socket);
            all.extend(is_new.then(|| (socket.clone(), client)));
            is_new
        });
        let mut back_off = BackOff::for_api();
        loop {
            let outcome = self.node.lock().await.set(driver, Some(&facts)).await;
            match outcome {
                // A driver that is told of a failure restarts, which would not bring the API server back.
                Err(Error::Api(_, error)) if error.is_transient() => back_off.wait().await,
                Ok(()) => break,
                refusal => return refusal,
            }
        }
        info!(driver, "registered a CSI driver");
        Ok(())
    }
}

/// All in and below `dir`, which is watched from now on. Names that start with a dot are drafts.
fn sockets(dir: &Path, watches: &mut Watches) -> io::Result<Vec<Socket>> {
    watches
        .add(dir, WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::DELETE_SELF)
        .on("watch", dir)?;
    let mut found = Vec::new();
    for path in files::names_in(dir)?.iter().filter(|name| !name.starts_with('.')).map(|name| dir.join(name)) {
        match path.metadata() {
            Ok(facts) if facts.file_type().is_socket() => {
                found.push((path, facts.ino(), facts.mtime(), facts.mtime_nsec()))
            }
            Ok(facts) if facts.is_dir() && !path.is_symlink() => found.extend(sockets(&path, watches)?),
            _ => {}
        }
    }
    Ok(found)
}
