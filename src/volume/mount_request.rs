//! A pod's request for a volume that a plugin serves.

use std::sync::Arc;

use keelet_model::{AccessMode, CsiDriverSpec, Pod};

use super::expansion::Expansion;
use super::spec::{PodVolume, VolumeSpec};
use crate::client::events::EventRecorder;

/// A pod's request for a volume, with everything that is needed to set it up.
#[derive(Clone)]
pub struct MountRequest {
    pub spec: VolumeSpec,
    pub pod: Arc<Pod>,
    pub events: EventRecorder,
    pub read_only: bool,
    /// Whether the pod itself says `readOnly`. A CSI driver is told only this, as it is by the kubelet.
    pub is_read_only_in_pod: bool,
    pub mount_options: Vec<String>,
    /// The PersistentVolume's access modes. An inline volume has none.
    pub access_modes: Vec<AccessMode>,
    pub csi_driver: CsiDriverSpec,
    pub expansion: Option<Expansion>,
}

impl MountRequest {
    /// Whether the pod does not say `readOnly`, but cannot expect to write either, because the volume is only
    /// ReadOnlyMany.
    pub fn tolerates_read_only(&self) -> bool {
        !self.read_only && self.access_modes == [AccessMode::ReadOnlyMany]
    }

    pub fn made_read_only(&self) -> Self {
        Self { read_only: true, ..self.clone() }
    }

    pub fn pod_volume(&self) -> PodVolume {
        PodVolume { pod: self.pod.meta.uid.clone(), name: self.spec.name.clone() }
    }

    /// Returns the volume's own mount options, followed by its SELinux label.
    pub fn mount_options_with_label(&self) -> Vec<String> {
        let label = self.spec.selinux_label.iter().map(|label| format!("context=\"{label}\""));
        self.mount_options.iter().cloned().chain(label).collect()
    }
}
