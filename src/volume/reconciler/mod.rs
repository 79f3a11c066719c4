//! Brings each volume that a plugin serves to the state that pods want.
//!
//! Each volume has one task, its [`worker`], which performs the [`operation`] that its [`state`] chooses next. When
//! keelet starts, [`reconstruction`] finds the volumes that the node already has.

mod operation;
mod reconstruction;
mod state;
pub mod table;
mod worker;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::mounts::namespace::on_host;
use keelet_host::{lock, mounts};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{Instrument, debug_span, info};

use self::reconstruction::ScanResult;
use self::state::{UnmountProgress, VolumeState};
use self::table::{TrackedVolume, VolumeTable};
use self::worker::VolumeWorker;
use super::error::{Conflict, Error};
use super::mount_request::MountRequest;
use super::plugins::csi::vol_data_recovery;
use super::plugins::host::VolumeHost;
use super::plugins::registry::VolumeSpecExt;
use super::record::PluginData;
use super::volumes_in_use::{InUseReporter, NodeStatusLink, NodeVolumeStatus};
use crate::flow_control::BackOff;
use crate::problems::Problem;
use crate::supervisor;

const UNIDENTIFIED_MOUNT_CHECK_PERIOD: Duration = Duration::from_secs(10);

/// Knows all volumes that plugins serve, and starts a worker for each.
pub struct Reconciler {
    pub host: Arc<VolumeHost>,
    in_use: Arc<InUseReporter>,
    volumes: Arc<VolumeTable>,
    is_reconstructed: watch::Sender<bool>,
}

impl Reconciler {
    pub fn start(host: Arc<VolumeHost>) -> (Arc<Self>, NodeStatusLink) {
        let (in_use, link) = InUseReporter::new();
        let reconciler = Arc::new(Self {
            host,
            in_use: Arc::new(in_use),
            volumes: Arc::default(),
            is_reconstructed: Default::default(),
        });
        supervisor::spawn("volume reconstruction", reconciler.clone().reconstruct());
        supervisor::spawn("CSI driver changes", reconciler.clone().retry_on_csi_driver_changes());
        (reconciler, link)
    }

    pub async fn wait_for_reconstruction(&self) {
        drop(self.is_reconstructed.subscribe().wait_for(|is_reconstructed| *is_reconstructed).await);
    }

    /// Asks for a volume, or renews the request. It stays wanted until [`Self::remove_pod`].
    pub async fn add_pod(&self, request: MountRequest) -> Result<Arc<TrackedVolume>, Error> {
        self.wait_for_reconstruction().await;
        let key = request.spec.key();
        let mut volumes = lock(&self.volumes);
        if !volumes.contains_key(&key)
            && let Some(other) = volumes.values().find(|other| other.state.borrow().spec.overlaps(&request.spec))
        {
            return Err(Conflict::Overlap { other: other.key.clone() }.into());
        }
        let new = || self.start_worker(VolumeState::new(request.spec.clone()), PluginData::default());
        let volume = volumes.entry(key).or_insert_with(new).clone();
        volume.change(|state| state.add_pod(Arc::new(request)));
        Ok(volume)
    }

    /// Unmounts a pod's volumes. After an error the work goes on, and the next call reports how far it has come.
    pub async fn remove_pod(&self, pod: &str) -> io::Result<()> {
        let volumes: Vec<_> = lock(&self.volumes).values().cloned().collect();
        volumes.iter().for_each(|volume| volume.change(|state| state.remove_pod(pod)));
        for volume in volumes {
            let mut state = volume.state.subscribe();
            let settled = state.wait_for(|state| state.unmount_progress(pod) != UnmountProgress::Pending).await;
            if let UnmountProgress::Failed(message) = settled.map_err(io::Error::other)?.unmount_progress(pod) {
                return Err(io::Error::other(message));
            }
        }
        Ok(())
    }

    /// Starts a volume's worker. The caller has to hold the lock on the table until it has put the volume there.
    fn start_worker(&self, state: VolumeState, plugin_data: PluginData) -> Arc<TrackedVolume> {
        let volume = Arc::new(TrackedVolume::new(state));
        let worker = VolumeWorker::new(self.host.clone(), self.in_use.clone(), volume.clone(), plugin_data);
        let span = debug_span!(parent: None, "volume", volume = volume.key);
        supervisor::spawn("volume", worker.run(self.volumes.clone()).instrument(span));
        volume
    }

    /// Finds the volumes that the node already has, publishes the first `volumesInUse`, and starts their workers.
    async fn reconstruct(self: Arc<Self>) {
        let mut node = NodeVolumeStatus::default();
        let mut scanned = self.scan_with_retries(&node).await;
        if scanned.needs_node_status() && !self.host.api.is_standalone() {
            info!("some volumes have no record; waiting for the Node, which has their names");
            node = self.in_use.wait_for_node_status().await;
            scanned = self.scan_with_retries(&node).await;
            let has_restored = vol_data_recovery::restore(&self.host, &scanned.unidentified_mounts).await;
            if has_restored {
                scanned = self.scan_with_retries(&node).await;
            }
        }
        let attachable = scanned.volumes.values().map(|found| &found.spec).filter(|spec| spec.is_attachable);
        let mut names: BTreeMap<_, _> = attachable.map(|spec| (spec.key(), spec.unique_name())).collect();
        // A name in `volumesInUse` that no volume accounts for may be that of an unidentified mount, so it stays while
        // there is one.
        node.in_use
            .retain(|name| !scanned.unidentified_mounts.is_empty() && !names.values().any(|known| known == name));
        let placeholder_key = |name: &String| format!("held/{name}");
        names.extend(node.in_use.iter().map(|name| (placeholder_key(name), name.clone())));
        self.in_use.publish_initial(names);
        lock(&self.volumes).extend(scanned.volumes.into_iter().map(|(key, found)| {
            info!(volume = found.spec.unique_name(), pods = found.pod_volumes.len(), "found a volume on the node");
            (key, self.start_worker(VolumeState::reconstructed(found.spec, found.pod_volumes), found.plugin_data))
        }));
        self.is_reconstructed.send_replace(true);

        for unidentified in &scanned.unidentified_mounts {
            let cause = format!("it has no record, so the Node keeps these volumes in use: {:?}", node.in_use);
            Problem::VolumeUnidentified.report(&unidentified.to_string_lossy(), cause);
        }
        for unidentified in scanned.unidentified_mounts {
            let find_mount = || {
                let unidentified = unidentified.clone();
                on_host(move || mounts::at(&unidentified))
            };
            while !matches!(find_mount().await, Ok(None)) {
                sleep(UNIDENTIFIED_MOUNT_CHECK_PERIOD).await;
            }
            Problem::VolumeUnidentified.clear(&unidentified.to_string_lossy());
        }
        node.in_use.iter().for_each(|name| self.in_use.remove(&placeholder_key(name)));
    }

    /// Scans the node, and tries again until it can be read in full.
    async fn scan_with_retries(&self, node: &NodeVolumeStatus) -> ScanResult {
        let mut back_off = BackOff::new(Duration::from_millis(500), Duration::from_secs(30));
        let problem = Problem::VolumesUnreadable.about("");
        loop {
            let config = self.host.config.clone();
            let node = node.clone();
            let scan = move || reconstruction::scan_node(&config.paths.root, &config.kubelet.volume_plugin_dir, &node);
            match on_host(scan).await {
                Ok(scanned) => {
                    let pod_volumes = scanned.volumes.values().map(|volume| volume.pod_volumes.len()).sum();
                    crate::volume::metrics::reconstruction(pod_volumes, scanned.unidentified_mounts.len());
                    return scanned;
                }
                Err(error) => problem.report(error),
            }
            back_off.wait().await;
        }
    }

    /// Ends the back-offs of CSI volumes whenever a driver registers or leaves.
    async fn retry_on_csi_driver_changes(self: Arc<Self>) {
        let mut drivers = self.host.csi_drivers.changes();
        while drivers.changed().await.is_ok() {
            for volume in lock(&self.volumes).values().filter(|volume| volume.state.borrow().spec.is_csi()) {
                volume.change(|state| {
                    state.clear_back_offs();
                    true
                });
            }
        }
    }
}
