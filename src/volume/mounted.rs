//! What the rest of keelet learns of a volume once it is mounted for a pod.

use std::collections::HashMap;
use std::path::PathBuf;

/// A volume that containers can use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MountedVolume {
    /// The volume's directory, or the device of a raw block volume.
    pub path: PathBuf,
    pub read_only: bool,
    /// Whether the runtime may give its files the pod's SELinux label.
    pub relabel: bool,
    /// A supplemental group that the PersistentVolume adds to the pod's.
    pub group: Option<u32>,
    /// Whether keelet writes its files, and replaces them when their sources change.
    pub(super) is_projected: bool,
    /// The namespace and name of its claim.
    pub(super) claim: Option<(String, String)>,
    pub(super) metrics_provider: MetricsProvider,
}

impl MountedVolume {
    /// Combines these settings, which belong to one of a pod's volumes, with the mount that serves it.
    pub(super) fn merge_into(self, mount: Self) -> Self {
        Self { read_only: self.read_only || mount.read_only, group: self.group, claim: self.claim, ..mount }
    }
}

/// A pod's usable volumes, keyed by their names in the pod's spec. A B-tree would take room for eleven of them
/// in every pod.
pub type MountedVolumes = HashMap<String, MountedVolume>;

/// How the usage of a mounted volume is measured.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum MetricsProvider {
    #[default]
    None,
    /// Its files are added up.
    DiskUsage,
    /// It has a filesystem of its own.
    StatFs,
    /// It is a raw device, of which only the size is known.
    BlockDevice,
    /// Its driver is asked with `NodeGetVolumeStats`.
    Csi { driver: String, handle: String, path: PathBuf },
}

/// How a plugin wants the mount that it has made for a pod to be treated.
pub struct MountAttributes {
    /// Whether keelet applies the pod's fsGroup to the files.
    pub applies_fs_group: bool,
    /// Whether the runtime may give the files the pod's SELinux label.
    pub allows_relabel: bool,
    pub metrics_provider: MetricsProvider,
}
