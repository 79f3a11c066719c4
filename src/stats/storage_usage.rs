//! The results of measuring storage: what a pod, a volume or a directory uses.

use std::collections::BTreeMap;

use keelet_host::files::disk_usage::UsedSpace;
use keelet_host::machine::FilesystemStats;

use crate::volume::stats::UsageCounts;

/// The usage of containers' writable layers, keyed by container id.
pub type WritableLayers = BTreeMap<String, UsedSpace>;

/// The usage of containers' logs, keyed by pod UID and then by container name.
pub type ContainerLogs = BTreeMap<String, BTreeMap<String, UsedSpace>>;

/// The capacity, availability and usage of bytes and inodes. What could not be measured is `None`.
#[derive(Clone, Copy, Default)]
pub struct FsStats {
    pub bytes: Option<UsageCounts>,
    pub inodes: Option<UsageCounts>,
}

/// The usage of one of a pod's volumes.
pub struct VolumeUsage {
    pub name: String,
    /// The namespace and name of the PersistentVolumeClaim, if there is one.
    pub claim: Option<(String, String)>,
    pub fs_stats: FsStats,
    /// The usage that counts as ephemeral storage, if the volume is on the node's disk.
    pub local: Option<UsedSpace>,
}

/// All the storage that a pod uses.
#[derive(Default)]
pub struct PodStorageUsage {
    /// The writable layers, keyed by container name.
    pub layers: BTreeMap<String, UsedSpace>,
    /// The logs, keyed by container name.
    pub logs: BTreeMap<String, UsedSpace>,
    pub volumes: Vec<VolumeUsage>,
    /// The other files that containers can write: termination messages, and `hosts`, `hostname` and `resolv.conf` in
    /// `/etc`.
    pub files: UsedSpace,
}

impl PodStorageUsage {
    pub fn in_layers(&self) -> UsedSpace {
        self.layers.values().copied().sum()
    }

    /// Returns the ephemeral storage in logs, local volumes and other files.
    pub fn outside_layers(&self) -> UsedSpace {
        let volumes = self.volumes.iter().filter_map(|volume| volume.local);
        self.logs.values().copied().chain(volumes).chain([self.files]).sum()
    }

    pub fn ephemeral(&self) -> UsedSpace {
        [self.in_layers(), self.outside_layers()].into_iter().sum()
    }
}

impl FsStats {
    /// Combines a filesystem's capacity with `used`, or with the whole filesystem's usage if `used` is `None`.
    pub fn on(disk: Option<FilesystemStats>, used: Option<UsedSpace>) -> Self {
        let Some(FilesystemStats { bytes, inodes, used: filesystem_used, .. }) = disk else { return Self::default() };
        let used = used.unwrap_or(filesystem_used);
        Self {
            bytes: Some(UsageCounts { capacity: bytes.capacity, available: bytes.available, used: used.bytes }),
            inodes: Some(UsageCounts { capacity: inodes.capacity, available: inodes.available, used: used.inodes }),
        }
    }
}
