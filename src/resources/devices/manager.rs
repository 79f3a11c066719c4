//! Tracks the registered device plugins, and allocates their devices to containers.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::BoxFuture;
use keelet_host::lock;
use keelet_model::names::is_qualified_name;
use keelet_model::{Container, Pod, is_extended_resource};
use prost::Message;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::alignment::requested;
use super::checkpoint::{DeviceAllocation, DeviceCheckpoint};
use super::container_config::add_devices;
use super::error::{AllocateError, ContainerError, RegistrationError};
use super::plugin_client::PluginClient;
use super::state::{DeviceState, choose_devices};
use super::wire::ContainerAllocateResponse;
use crate::metrics::{Counter, Histogram};
use crate::problems::Problem;
use crate::resources::checkpoint::Checkpoint;
use crate::resources::manager::Scope;
use crate::resources::topology::{Affinity, TopologyHints};
use crate::resources::{AllocationError, ApplyError, ContainerContext, ResourceManager};
use crate::runtime::cri::ContainerConfig;
use crate::runtime::{Runtime, labels};
use crate::{runtime, supervisor};

/// How long the devices of a plugin that has gone stay in the Node's capacity.
const PLUGIN_GRACE_PERIOD: Duration = Duration::from_secs(300);

static REGISTRATIONS: Counter =
    Counter::new("kubelet_device_plugin_registration_total", "Registrations of device plugins", &["resource_name"]);
static ALLOCATE_DURATION: Histogram = Histogram::new(
    "kubelet_device_plugin_alloc_duration_seconds",
    "The times of calls to Allocate",
    &["resource_name"],
);

/// Owns the devices' state, its checkpoint and the connections to the plugins.
pub struct DeviceManager {
    state: watch::Sender<DeviceState>,
    checkpoint: Checkpoint,
    /// Keyed by resource name.
    plugins: Mutex<BTreeMap<String, PluginEntry>>,
}

struct PluginEntry {
    /// The client is `None` until the plugin has registered since keelet's start.
    client: Option<PluginClient>,
    _watch_task: AbortOnDropHandle<()>,
}

impl DeviceManager {
    /// Restores the state from the checkpoint in `dir` and from the runtime's containers, and saves each change.
    pub(super) async fn load(dir: &Path, runtime: &Runtime) -> io::Result<Arc<Self>> {
        let checkpoint = Checkpoint::new(dir.join("kubelet_internal_checkpoint"));
        let mut state =
            checkpoint.load(DeviceCheckpoint::has_valid_checksum)?.map(DeviceState::from).unwrap_or_default();
        for container in runtime::with_retries(|| runtime.list_containers(None)).await {
            state.restore_from_container(&container.labels, container.annotations.get(labels::DEVICES));
        }
        let known_resources: Vec<String> = state.counts().into_keys().collect();
        let manager = Arc::new(Self { state: watch::Sender::new(state), checkpoint, plugins: Mutex::default() });
        for resource in known_resources {
            manager.watch_plugin(resource, None);
        }

        let saver = manager.clone();
        let mut changes = manager.state.subscribe();
        supervisor::spawn_vital("device checkpoint", async move {
            while changes.changed().await.is_ok() {
                Problem::StateNotSaved.set("who has which devices", saver.save().await.err());
            }
        });
        Ok(manager)
    }

    /// Gives the current devices and allocations, and notifies of each change.
    pub fn watch_state(&self) -> watch::Receiver<DeviceState> {
        self.state.subscribe()
    }

    /// Connects to a plugin, which replaces any earlier one for its resource.
    pub(super) async fn register_plugin(
        &self,
        resource: String,
        versions: Vec<String>,
        socket: PathBuf,
    ) -> Result<(), RegistrationError> {
        if !versions.iter().any(|version| version == "v1beta1") {
            return Err(RegistrationError::UnsupportedVersions(versions));
        }
        if !is_extended_resource(&resource) || !is_qualified_name(&resource) {
            return Err(RegistrationError::InvalidResourceName(resource));
        }
        REGISTRATIONS.with(&[&resource]).inc();
        let client = PluginClient::connect(&socket).await?;
        self.watch_plugin(resource.clone(), Some(client));
        info!(resource, "a device plugin has registered");
        Ok(())
    }

    /// Keeps a resource's devices as its plugin lists them. Without a plugin, they go after the grace period.
    fn watch_plugin(&self, resource: String, client: Option<PluginClient>) {
        let state = self.state.clone();
        let name = resource.clone();
        let watched_client = client.clone();
        let mut plugins = lock(&self.plugins);
        // This aborts the earlier plugin's task before the new one starts.
        plugins.remove(&resource);
        Problem::DevicePluginLost.clear(&resource);
        let watch_task = supervisor::spawn("device plugin", async move {
            if let Some(client) = watched_client {
                let on_list = |devices| state.send_modify(|state| state.set_devices(&name, devices));
                let cause = match client.list_and_watch(on_list).await {
                    Ok(()) => "it ended its list".to_owned(),
                    Err(status) => status.message().to_owned(),
                };
                Problem::DevicePluginLost.report(&name, cause);
                state.send_modify(|state| state.mark_unhealthy(&name));
            }
            tokio::time::sleep(PLUGIN_GRACE_PERIOD).await;
            state.send_modify(|state| state.set_devices(&name, Vec::new()));
        });
        plugins.insert(resource, PluginEntry { client, _watch_task: AbortOnDropHandle::new(watch_task) });
    }

    /// Allocates each resource in a container's limits that belongs to a device plugin.
    async fn allocate_container(
        &self,
        pod: &Pod,
        container: &Container,
    ) -> Result<Vec<(DeviceAllocation, ContainerAllocateResponse)>, ContainerError> {
        let mut allocated = Vec::new();
        for (resource, count) in
            container.resources.limited().0.into_iter().filter(|(resource, _)| requested(pod, container, resource) > 0)
        {
            let Some(client) = lock(&self.plugins).get(&resource).map(|entry| entry.client.clone()) else {
                continue;
            };
            let outcome = match client {
                Some(client) => self.allocate_resource(&client, pod, &container.name, &resource, count as usize).await,
                None => Err(AllocateError::NotRegistered),
            };
            allocated.push(outcome.map_err(|cause| ContainerError::Allocate { resource, cause })?);
        }
        Ok(allocated)
    }

    /// A container that restarts gets the same devices again, with the plugin's stored response.
    async fn allocate_resource(
        &self,
        client: &PluginClient,
        pod: &Pod,
        container: &str,
        resource: &str,
        count: usize,
    ) -> Result<(DeviceAllocation, ContainerAllocateResponse), AllocateError> {
        let _guard = client.allocation_lock.lock().await;
        let existing = self.state.borrow().find_allocation(&pod.meta.uid, container, resource);
        let mut allocation = match existing {
            Some(allocation) => allocation,
            None => {
                let candidates = self.state.borrow().candidates(pod, container, resource, count)?;
                let preferred = client.get_preferred_allocation(&candidates).await?;
                let ids = choose_devices(&candidates, preferred);
                self.state.borrow().new_allocation(&pod.meta.uid, container, resource, ids)
            }
        };
        let ids = Vec::from_iter(allocation.ids().into_iter().cloned());
        let response = match allocation.encoded_response.as_deref().map(ContainerAllocateResponse::decode) {
            Some(Ok(stored)) => stored,
            _ => {
                let _timer = ALLOCATE_DURATION.with(&[resource]).start_timer();
                client.allocate(ids.clone()).await?
            }
        };
        allocation.encoded_response = Some(response.encode_to_vec());
        let mut outcome = Ok(());
        self.state.send_modify(|state| outcome = state.record(allocation.clone()));
        outcome?;
        self.save().await?;
        client.pre_start_container(ids).await?;
        Ok((allocation, response))
    }

    async fn save(&self) -> io::Result<()> {
        self.checkpoint.save(|| self.state.borrow().to_json()).await
    }
}

/// Devices are chosen and checkpointed when a container is created.
impl ResourceManager for DeviceManager {
    fn topology_hints(&self, pod: &Pod, scope: Scope) -> Vec<TopologyHints> {
        self.state.borrow().topology_hints(pod, scope)
    }

    fn allocate(&self, pod: &Pod, container: &Container, affinity: Affinity) -> Result<(), AllocationError> {
        if !affinity.nodes.is_empty() && container.resources.limits.keys().any(|name| is_extended_resource(name)) {
            // Nobody who watches the state cares for reservations.
            self.state.send_if_modified(|state| {
                state.reserve(pod, container, affinity);
                false
            });
        }
        Ok(())
    }

    fn has_allocations(&self, uid: &str) -> bool {
        self.state.borrow().allocations.iter().any(|allocation| allocation.uid == uid)
    }

    fn release_except(&self, is_kept: &dyn Fn(&str) -> bool) {
        self.state.send_if_modified(|state| state.release_except(is_kept));
    }

    fn apply_to_container<'a>(
        &'a self,
        context: ContainerContext<'a>,
        config: &'a mut ContainerConfig,
    ) -> BoxFuture<'a, Result<(), ApplyError>> {
        Box::pin(async move {
            let allocated = self.allocate_container(context.pod, context.container).await?;
            let runtime_ignores_cdi = context.runtime_health.borrow().ignores_cdi;
            Ok(add_devices(config, allocated, runtime_ignores_cdi)?)
        })
    }
}
