//! The interface through which a pod's worker has its volumes set up and torn down.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use keelet_config::Config;
use keelet_host::lock;
use keelet_host::machine::Machine;
use keelet_host::mounts::namespace::on_host;
use keelet_model::{Node, Pod, ResourceAmounts};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::mounted::MountedVolumes;
use super::plugins::csi::registration::CsiRegistrationHandler;
use super::plugins::host::VolumeHost;
use super::pod_dirs::PodVolumeDir;
use super::pod_sync::PodVolumeSync;
use super::reconciler::Reconciler;
use super::stats::VolumeStats;
use super::volumes_in_use::NodeStatusLink;
use super::{pod_dirs, stats, sub_path};
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::objects::ObjectCache;
use crate::plugins::PluginHandler;
use crate::supervisor;

/// Sets up and tears down the volumes of all pods.
pub struct VolumeManager {
    reconciler: Arc<Reconciler>,
    /// The mounted volumes of each pod, keyed by its UID.
    mounted_by_pod: Mutex<BTreeMap<String, watch::Receiver<MountedVolumes>>>,
}

/// A handle on the tasks that sync one pod's volumes while it runs.
pub struct PodVolumesHandle {
    pub mounted: watch::Receiver<MountedVolumes>,
    /// Gets the reason if a volume can never be attached to this node.
    pub rejection: watch::Receiver<Option<String>>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl PodVolumesHandle {
    /// Stops the syncing, and waits for what is in progress. The volumes stay mounted.
    pub async fn stop_syncing(self) {
        self.stop.cancel();
        drop(self.task.await);
    }
}

impl VolumeManager {
    /// Begins to reconstruct the volumes that the node already has.
    pub fn start(
        config: Arc<Config>,
        machine: &Machine,
        allocatable: ResourceAmounts,
        api: ApiClient,
        objects: ObjectCache,
        node_events: EventRecorder,
    ) -> (Arc<Self>, NodeStatusLink) {
        let host = VolumeHost::new(config, machine, allocatable, api, objects, node_events);
        let (reconciler, link) = Reconciler::start(Arc::new(host));
        (Arc::new(Self { reconciler, mounted_by_pod: Mutex::default() }), link)
    }

    /// Creates the node's CSINode, and returns the handler that registers CSI drivers. It needs an API server.
    pub fn start_csi_registration(&self, node: watch::Receiver<Option<Node>>) -> Arc<dyn PluginHandler> {
        let host = &self.reconciler.host;
        Arc::new(CsiRegistrationHandler::start(host.config.clone(), host.api.clone(), host.csi_drivers.clone(), node))
    }

    /// Sets up every volume that a container of the pod uses, now or later, and keeps it current.
    pub fn start_syncing(&self, pod: watch::Receiver<Arc<Pod>>, events: EventRecorder) -> PodVolumesHandle {
        let (sender, mounted) = watch::channel(MountedVolumes::new());
        lock(&self.mounted_by_pod).insert(pod.borrow().meta.uid.clone(), mounted.clone());
        let stop = CancellationToken::new();
        let (reject, rejection) = watch::channel(None);
        let sync = PodVolumeSync {
            reconciler: self.reconciler.clone(),
            pod,
            events,
            mounted: sender,
            rejection: reject,
            stop: stop.clone(),
        };
        let task = AbortOnDropHandle::new(supervisor::spawn("pod volumes", sync.run()));
        PodVolumesHandle { mounted, rejection, stop, task }
    }

    /// Removes whatever volumes the node shows for a pod. Its containers must have ended.
    pub async fn tear_down(&self, uid: &str) -> io::Result<()> {
        lock(&self.mounted_by_pod).remove(uid);
        let pod_dir = self.reconciler.host.config.paths.pod(uid);
        // These mounts may be binds of a persistent volume, which cannot be unmounted while they last.
        let unmount_binds = {
            let pod_dir = pod_dir.clone();
            move || {
                sub_path::unmount_all(&pod_dir)?;
                pod_dirs::clear_empty_dirs(&pod_dir)?;
                pod_dirs::has_persistent(&pod_dir)
            }
        };
        let has_persistent_volumes = on_host(unmount_binds).await?;
        if has_persistent_volumes {
            self.reconciler.wait_for_reconstruction().await;
        }
        self.reconciler.remove_pod(uid).await?;
        on_host(move || PodVolumeDir::all_in(&pod_dir)?.iter().try_for_each(PodVolumeDir::remove)).await
    }

    /// Returns a pod's mounted volumes, without those that cannot be measured.
    pub async fn stats(&self, uid: &str) -> Vec<VolumeStats> {
        let mounted = lock(&self.mounted_by_pod).get(uid).map(|mounted| mounted.borrow().clone()).unwrap_or_default();
        stats::collect(&self.reconciler.host, mounted).await
    }
}
