//! The volumes that the reconciler knows, and the handle through which the state of each is changed and awaited.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, watch};

use super::state::VolumeState;
use crate::volume::mounted::MountedVolume;
use crate::volume::plugins::registry::VolumeSpecExt;
use crate::volume::spec::PodVolume;

/// The volumes that have a worker, by [their keys](crate::volume::plugins::interface::VolumePlugin::key).
pub type VolumeTable = Mutex<BTreeMap<String, Arc<TrackedVolume>>>;

/// One volume, as its worker and the pods that want it share it.
pub struct TrackedVolume {
    pub(super) key: String,
    pub(super) state: watch::Sender<VolumeState>,
    pub(super) wake_worker: Notify,
}

impl TrackedVolume {
    pub(super) fn new(state: VolumeState) -> Self {
        Self { key: state.spec.key(), state: watch::Sender::new(state), wake_worker: Notify::new() }
    }

    /// Returns once the volume is mounted for this pod.
    pub async fn wait_for_mount(&self, pod_volume: &PodVolume) -> Option<MountedVolume> {
        self.state
            .subscribe()
            .wait_for(|state| state.mounted(pod_volume).is_some())
            .await
            .ok()?
            .mounted(pod_volume)
            .cloned()
    }

    /// Changes the state, and wakes the worker if `change` returns true.
    pub(super) fn change(&self, change: impl FnOnce(&mut VolumeState) -> bool) {
        let has_changed = self.state.send_if_modified(change);
        if has_changed {
            self.wake_worker.notify_one();
        }
    }
}
