//! The directories `volumes/PLUGIN/NAME` of a pod, and their removal.

use std::path::{Path, PathBuf};
use std::{fs, io};

use keelet_host::files::tree;
use keelet_host::{IoContext, files, if_present, mounts};
use keelet_model::{ProjectedVolumeKind, VolumeSource};

use super::spec::{CSI, escape_plugin_name};

const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
const CONFIG_MAP: &str = "kubernetes.io~configmap";
const SECRET: &str = "kubernetes.io~secret";
const DOWNWARD_API: &str = "kubernetes.io~downward-api";
const PROJECTED: &str = "kubernetes.io~projected";

/// Whether a plugin, by the name of its directory, holds nothing that outlives the pod.
pub fn is_ephemeral(plugin_dir: &str) -> bool {
    [EMPTY_DIR, CONFIG_MAP, SECRET, DOWNWARD_API, PROJECTED].contains(&plugin_dir)
}

pub fn has_persistent(pod_dir: &Path) -> io::Result<bool> {
    let plugins = [files::names_in(&pod_dir.join("volumes"))?, files::names_in(&pod_dir.join("volumeDevices"))?];
    Ok(plugins.iter().flatten().any(|plugin| !is_ephemeral(plugin)))
}

/// Unmounts what Bidirectional propagation has left in a pod's emptyDirs, such as the mount of a termination message
/// file.
pub fn clear_empty_dirs(pod_dir: &Path) -> io::Result<()> {
    let volume_dirs = PodVolumeDir::all_in(pod_dir)?;
    volume_dirs
        .iter()
        .filter(|volume_dir| volume_dir.plugin == EMPTY_DIR)
        .try_for_each(|volume_dir| mounts::unmount_inside(&volume_dir.dir()))
}

/// Returns the plugin's name for metrics, or `None` for a volume that goes to the reconciler.
pub fn plugin_of(source: &VolumeSource) -> Option<String> {
    let dir = match source {
        VolumeSource::EmptyDir(_) => EMPTY_DIR,
        VolumeSource::Projected(files) => dir_of(files.kind),
        VolumeSource::HostPath(_) => "kubernetes.io~host-path",
        VolumeSource::Image(_) => "kubernetes.io~image",
        VolumeSource::Unsupported(_) => "N~A",
        VolumeSource::Inline(_) | VolumeSource::InTree(_) | VolumeSource::Claim(_) | VolumeSource::Ephemeral => {
            return None;
        }
    };
    Some(dir.replace('~', "/"))
}

fn dir_of(kind: ProjectedVolumeKind) -> &'static str {
    match kind {
        ProjectedVolumeKind::ConfigMap => CONFIG_MAP,
        ProjectedVolumeKind::Secret => SECRET,
        ProjectedVolumeKind::DownwardApi => DOWNWARD_API,
        ProjectedVolumeKind::Projected => PROJECTED,
    }
}

/// The directory of one volume of a pod.
pub struct PodVolumeDir {
    pod_dir: PathBuf,
    plugin: String,
    name: String,
}

impl PodVolumeDir {
    fn new(pod_dir: &Path, plugin: &str, name: &str) -> Self {
        Self { pod_dir: pod_dir.into(), plugin: plugin.into(), name: name.into() }
    }

    pub fn of_empty_dir(pod_dir: &Path, name: &str) -> Self {
        Self::new(pod_dir, EMPTY_DIR, name)
    }

    pub fn of_files(pod_dir: &Path, kind: ProjectedVolumeKind, name: &str) -> Self {
        Self::new(pod_dir, dir_of(kind), name)
    }

    pub fn all_in(pod_dir: &Path) -> io::Result<Vec<Self>> {
        let mut volume_dirs = Vec::new();
        for plugin in files::names_in(&pod_dir.join("volumes"))? {
            let names = files::names_in(&pod_dir.join("volumes").join(&plugin))?;
            volume_dirs.extend(names.iter().map(|name| Self::new(pod_dir, &plugin, name)));
        }
        Ok(volume_dirs)
    }

    pub fn dir(&self) -> PathBuf {
        self.pod_dir.join("volumes").join(&self.plugin).join(&self.name)
    }

    /// Returns the directory that holds the file `ready` once the volume's directory has its mode and owner.
    pub fn marker_dir(&self) -> PathBuf {
        let prefix = if self.plugin == EMPTY_DIR { "" } else { "wrapped_" };
        self.pod_dir.join("plugins").join(EMPTY_DIR).join(format!("{prefix}{}", self.name))
    }

    pub fn remove(&self) -> io::Result<()> {
        let dir = self.dir();
        if !is_ephemeral(&self.plugin) {
            // The reconciler does not know this volume, and whatever is in here may be the only copy of someone's data.
            let remove_empty = |dir: &Path| {
                if_present(fs::remove_dir(dir)).map(drop).on("release an unknown volume; empty or unmount", dir)
            };
            if self.plugin == escape_plugin_name(CSI) {
                remove_empty(&dir.join("mount"))?;
                files::remove_file(&dir.join("vol_data.json"))?;
            }
            return remove_empty(&dir);
        }
        files::remove_file(&self.marker_dir().join("ready"))?;
        mounts::unmount(&dir)?;
        tree::remove(&dir)
    }
}
