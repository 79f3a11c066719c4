//! Where one volume lies under the root directory. The paths are the kubelet's, so either can take over from the other.

use std::path::PathBuf;

use crate::volume::spec::PodVolume;

/// The paths of one volume, for the node and for each pod.
pub struct VolumePaths {
    pub(super) root: PathBuf,
    /// The global mount, which pods bind. For a raw device it is the directory of the pods' bind files.
    pub global_dir: PathBuf,
    /// The plugin's name, escaped.
    pub(super) plugin_dir_name: String,
    pub(super) mount_subdir: Option<&'static str>,
    pub(super) is_block: bool,
}

impl VolumePaths {
    /// The pod's directory for all its volumes of this plugin and mode.
    pub fn pod_plugin_dir(&self, pod: &str) -> PathBuf {
        let mode = if self.is_block { "volumeDevices" } else { "volumes" };
        self.root.join("pods").join(pod).join(mode).join(&self.plugin_dir_name)
    }

    /// The path that containers are given, which is a mount or a link to the device.
    pub fn pod_path(&self, pod_volume: &PodVolume) -> PathBuf {
        let path = self.pod_plugin_dir(&pod_volume.pod).join(&pod_volume.name);
        match self.mount_subdir {
            Some(subdir) if !self.is_block => path.join(subdir),
            _ => path,
        }
    }

    /// Where the mount table shows a pod's use of the volume. A raw device is bound on a file named by the pod's UID.
    pub fn mount_point(&self, pod_volume: &PodVolume) -> PathBuf {
        if self.is_block { self.global_dir.join(&pod_volume.pod) } else { self.pod_path(pod_volume) }
    }
}
