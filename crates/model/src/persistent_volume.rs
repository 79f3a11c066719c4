//! The PersistentVolume object.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{HostPathVolumeSource, NodeSelector, ObjectMeta, ObjectReference, PluginVolumeSource, ResourceList};

/// Says how many nodes or pods may use a volume at once, and whether they may write.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum AccessMode {
    ReadWriteOnce,
    ReadWriteOncePod,
    ReadOnlyMany,
    ReadWriteMany,
}

/// The fields of a PersistentVolume that a node needs in order to mount it.
#[derive(Debug, Deserialize)]
pub struct PersistentVolume {
    #[serde(rename = "metadata")]
    pub meta: ObjectMeta,
    pub spec: PersistentVolumeSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeSpec {
    pub access_modes: Vec<AccessMode>,
    pub capacity: ResourceList,
    pub claim_ref: ObjectReference,
    pub mount_options: Vec<String>,
    pub node_affinity: VolumeNodeAffinity,
    pub volume_mode: String,
    /// The source is among these fields, under the name of its kind.
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

/// Limits the nodes that can reach a volume.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeNodeAffinity {
    pub required: Option<NodeSelector>,
}

/// The storage behind a PersistentVolume.
pub enum PersistentVolumeSource {
    Plugin(Box<PluginVolumeSource>),
    HostPath(HostPathVolumeSource),
    /// No plugin serves this kind. The text is the name of its field.
    Unsupported(String),
}

impl PersistentVolumeSpec {
    /// Reads the source, which is the only mapping among the fields that the model does not name.
    pub fn source(&self) -> serde_json::Result<PersistentVolumeSource> {
        let mut sources = self.other_fields.iter().filter(|(_, body)| body.is_object());
        let (kind, body) = sources.next().ok_or_else(|| serde::de::Error::custom("it has no source"))?;
        Ok(match PluginVolumeSource::from_kind(kind, body) {
            Some(storage) => PersistentVolumeSource::Plugin(Box::new(storage?)),
            None if kind == "hostPath" => PersistentVolumeSource::HostPath(HostPathVolumeSource::deserialize(body)?),
            None => PersistentVolumeSource::Unsupported(kind.clone()),
        })
    }
}
