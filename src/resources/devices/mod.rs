//! Device plugins: their devices, and which container has which.
//!
//! Admission only counts devices. They are chosen when a container is made, so a plugin that is slow, or
//! not yet back after a reboot, makes its pods wait instead of fail.

mod ledger;
mod plugin;

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use keelet_host::{files, lock};
use keelet_model::names::is_qualified_name;
use keelet_model::{Container, Pod, is_extended_resource};
use prost::Message;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tracing::{info, warn};

use self::ledger::Stored;
pub use self::ledger::{Count, Grant, Ledger};
use self::plugin::Plugin;
use super::checkpoint::Checkpoint;
use crate::runtime::{Runtime, labels};
use crate::transport::grpc_server;
use crate::{runtime, supervisor};

/// The messages of `proto/device_plugin.proto`.
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/deviceplugin.rs"));
}

/// Plugins have this path built in, whatever `--root-dir` is.
const DIR: &str = "/var/lib/kubelet/device-plugins";
/// How long the devices of a plugin that has gone stay in the Node's capacity.
const GRACE: Duration = Duration::from_secs(300);

pub struct DeviceManager {
    ledger: watch::Sender<Ledger>,
    checkpoint: Checkpoint,
    /// By resource.
    plugins: Mutex<BTreeMap<String, Registered>>,
}

struct Registered {
    /// `None` until it has registered since keelet's start.
    plugin: Option<Plugin>,
    _follower: AbortOnDropHandle<()>,
}

impl DeviceManager {
    pub async fn start(runtime: &Runtime) -> io::Result<Arc<Self>> {
        let dir = Path::new(DIR);
        let checkpoint = Checkpoint::new(Path::new(DIR).join("kubelet_internal_checkpoint"));
        let mut ledger = checkpoint.load(Stored::is_sound)?.map(Ledger::from).unwrap_or_default();
        for container in runtime::with_retries(|| runtime.list_containers(None)).await {
            ledger.adopt(&container.labels, container.annotations.get(labels::DEVICES));
        }
        let awaited: Vec<String> = ledger.counts().into_keys().collect();
        let devices = Arc::new(Self { ledger: watch::Sender::new(ledger), checkpoint, plugins: Mutex::default() });
        awaited.into_iter().for_each(|resource| devices.follow(resource, None));

        let own = devices.clone();
        let mut changes = devices.ledger();
        supervisor::spawn_vital("device checkpoint", async move {
            while changes.changed().await.is_ok() {
                own.save().await.unwrap_or_else(|error| warn!(%error, "cannot record who has which devices"));
            }
        });

        // Plugins take the loss of their socket as the sign to register again.
        let is_socket = |path: &PathBuf| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
        files::names_in(dir)?
            .iter()
            .map(|name| dir.join(name))
            .filter(is_socket)
            .try_for_each(|old| files::remove_file(&old))?;
        let own = devices.clone();
        let register = grpc_server::method(move |request| own.clone().answer_registration(request));
        grpc_server::serve(&dir.join("kubelet.sock"), Router::new().route("/v1beta1.Registration/Register", register))?;
        Ok(devices)
    }

    pub fn ledger(&self) -> watch::Receiver<Ledger> {
        self.ledger.subscribe()
    }

    /// Frees the devices of all other pods. Does no I/O.
    pub fn keep_only(&self, is_kept: impl Fn(&str) -> bool) {
        self.ledger.send_if_modified(|ledger| ledger.keep_only(is_kept));
    }

    async fn answer_registration(self: Arc<Self>, request: wire::Registration) -> Result<wire::Nothing, Status> {
        let outcome = match request.socket.contains('/') {
            true => Err(format!("the endpoint {:?} must be the name of a socket in {DIR}", request.socket)),
            false => {
                self.register(request.resource.clone(), vec![request.version], Path::new(DIR).join(request.socket))
                    .await
            }
        };
        outcome.map(|()| wire::Nothing {}).map_err(|problem| {
            warn!(resource = request.resource, problem, "refused a device plugin");
            Status::unknown(problem)
        })
    }

    /// A plugin takes the place of any earlier one for its resource.
    pub async fn register(
        self: Arc<Self>,
        resource: String,
        versions: Vec<String>,
        socket: PathBuf,
    ) -> Result<(), String> {
        if !versions.iter().any(|version| version == "v1beta1") {
            return Err(format!("keelet speaks v1beta1, not {versions:?}"));
        } else if !is_extended_resource(&resource) || !is_qualified_name(&resource) {
            return Err(format!("{resource:?} is not the name of an extended resource, such as example.com/gpu"));
        }
        self.follow(resource.clone(), Some(Plugin::connect(&socket).await?));
        info!(resource, "a device plugin has registered");
        Ok(())
    }

    fn follow(self: &Arc<Self>, resource: String, plugin: Option<Plugin>) {
        let ledger = self.ledger.clone();
        let name = resource.clone();
        let source = plugin.clone();
        let mut plugins = lock(&self.plugins);
        plugins.remove(&resource);
        let follower = supervisor::spawn("device plugin", async move {
            if let Some(plugin) = source {
                let cause = plugin.watch(|devices| ledger.send_modify(|ledger| ledger.list(&name, devices))).await;
                warn!(resource = name, cause, "lost a device plugin; its devices count as unhealthy");
                ledger.send_modify(|ledger| ledger.mark_unhealthy(&name));
            }
            tokio::time::sleep(GRACE).await;
            ledger.send_modify(|ledger| ledger.list(&name, Vec::new()));
        });
        plugins.insert(resource, Registered { plugin, _follower: AbortOnDropHandle::new(follower) });
    }

    /// The container's devices, each grant with what its plugin wants done. A restart gets the same again.
    pub async fn prepare(&self, pod: &Pod, container: &Container) -> Result<Vec<(Grant, wire::Allocation)>, String> {
        let mut prepared = Vec::new();
        for (resource, count) in container.resources.limited().0.into_iter().filter(|(_, count)| *count > 0) {
            let Some(plugin) = lock(&self.plugins).get(&resource).map(|registered| registered.plugin.clone()) else {
                continue;
            };
            let outcome = match plugin {
                Some(plugin) => self.prepare_one(&plugin, pod, &container.name, &resource, count as usize).await,
                None => Err("its plugin has not registered".into()),
            };
            prepared.push(outcome.map_err(|problem| format!("cannot allocate {resource}: {problem}"))?);
        }
        Ok(prepared)
    }

    async fn prepare_one(
        &self,
        plugin: &Plugin,
        pod: &Pod,
        container: &str,
        resource: &str,
        count: usize,
    ) -> Result<(Grant, wire::Allocation), String> {
        let _turn = plugin.turn.lock().await;
        let earlier = self.ledger.borrow().grant_of(&pod.meta.uid, container, resource);
        let mut grant = match earlier {
            Some(grant) => grant,
            None => {
                let terms = self.ledger.borrow().terms(pod, resource, count)?;
                let ids = ledger::choose(&terms, plugin.preferred(&terms).await?);
                self.ledger.borrow().draft(&pod.meta.uid, container, resource, ids)
            }
        };
        let ids = Vec::from_iter(grant.ids().into_iter().cloned());
        let allocation = match grant.allocation.as_deref().map(wire::Allocation::decode) {
            Some(Ok(known)) => known,
            _ => plugin.allocate(ids.clone()).await?,
        };
        grant.allocation = Some(allocation.encode_to_vec());
        let mut outcome = Ok(());
        self.ledger.send_modify(|ledger| outcome = ledger.record(grant.clone()));
        outcome?;
        self.save().await.map_err(|error| error.to_string())?;
        plugin.pre_start(ids).await?;
        Ok((grant, allocation))
    }

    async fn save(&self) -> io::Result<()> {
        self.checkpoint.save(|| self.ledger.borrow().to_json()).await
    }
}

/// Admission only counts devices. They are chosen and recorded when a container is created.
impl super::ResourceManager for DeviceManager {
    fn allocate(&self, _: &Pod) -> Result<(), super::AllocationError> {
        Ok(())
    }

    fn restore(&self, _: &Pod) {}

    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        self.keep_only(is_kept);
    }

    fn checkpoint(&self) -> futures::future::BoxFuture<'_, io::Result<()>> {
        Box::pin(std::future::ready(Ok(())))
    }
}
