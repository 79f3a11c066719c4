//! Describes a volume that a plugin serves, and a pod's use of it. Both are stored in the volume's record.

use keelet_model::PluginVolumeSource;
use serde::{Deserialize, Serialize};

// These are the names of the built-in plugins, which no FlexVolume driver may take.
pub const RBD: &str = "kubernetes.io/rbd";
pub const ISCSI: &str = "kubernetes.io/iscsi";
pub const FC: &str = "kubernetes.io/fc";
pub const CSI: &str = "kubernetes.io/csi";
pub const LOCAL: &str = "kubernetes.io/local-volume";
pub const NFS: &str = "kubernetes.io/nfs";

/// Everything that is needed to tear a volume down when its pods and its API objects are gone.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSpec {
    /// The PersistentVolume's name, or the inline volume's.
    pub name: String,
    pub storage: PluginVolumeSource,
    /// The UID of the volume's only pod, if pods share nothing of it on the node. Such a volume has no global mount.
    #[serde(rename = "solePod")]
    pub exclusive_pod_uid: Option<String>,
    pub is_block: bool,
    /// Whether it belongs in the Node's `volumesInUse`.
    pub is_attachable: bool,
    /// The SELinux label that it is mounted with.
    #[serde(rename = "label")]
    pub selinux_label: Option<String>,
    /// Whether the spec was reconstructed from the node's paths, which do not show every field.
    pub is_partial: bool,
}

/// One pod's use of a volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct PodVolume {
    /// The pod's UID.
    pub pod: String,
    /// As [`VolumeSpec::name`]. Two pods may know one disk by different names.
    pub name: String,
}

impl VolumeSpec {
    /// Returns a spec for a filesystem volume, which the plugin has yet to complete.
    pub fn new(name: &str, storage: PluginVolumeSource) -> Self {
        Self {
            name: name.into(),
            storage,
            exclusive_pod_uid: None,
            is_block: false,
            is_attachable: false,
            selinux_label: None,
            is_partial: false,
        }
    }

    /// Returns a spec for a volume of which pods share nothing on the node.
    pub fn for_one_pod(pod_volume: &PodVolume, storage: PluginVolumeSource) -> Self {
        Self { exclusive_pod_uid: Some(pod_volume.pod.clone()), ..Self::new(&pod_volume.name, storage) }
    }

    pub fn is_csi(&self) -> bool {
        matches!(self.storage, PluginVolumeSource::Csi(_))
    }
}

/// Turns a plugin's name into the name of one directory.
pub fn escape_plugin_name(plugin: &str) -> String {
    plugin.replace('/', "~")
}

pub fn sha256_hex(text: &str) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes()))
}

#[cfg(test)]
impl VolumeSpec {
    /// Parses a source in YAML, such as `rbd: {image: a}`.
    pub fn sample(name: &str, source: &str) -> Self {
        let source = keelet_model::document::parse(source.as_bytes()).unwrap();
        let storage = PluginVolumeSource::deserialize(source).unwrap();
        Self {
            is_attachable: matches!(storage, PluginVolumeSource::Rbd(_) | PluginVolumeSource::Iscsi(_)),
            ..Self::new(name, storage)
        }
    }
}
