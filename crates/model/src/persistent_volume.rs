//! The PersistentVolume object.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    AccessMode, CsiVolumeSource, HostPathVolumeSource, InTreeVolume, NodeSelector, ObjectMeta, ObjectReference,
    PluginVolumeSource, ResourceList, TranslationError,
};

/// The fields of a PersistentVolume that a node needs in order to mount it. One of the old cloud kinds reads as the CSI
/// volume that it is served as.
#[derive(Debug, Deserialize)]
#[serde(from = "Untranslated")]
pub struct PersistentVolume {
    pub meta: ObjectMeta,
    pub spec: PersistentVolumeSpec,
}

#[derive(Deserialize)]
struct Untranslated {
    metadata: ObjectMeta,
    spec: PersistentVolumeSpec,
}

impl From<Untranslated> for PersistentVolume {
    fn from(Untranslated { metadata, mut spec }: Untranslated) -> Self {
        if let Some(volume) = spec.other_fields.iter().find_map(|(kind, fields)| InTreeVolume::from_kind(kind, fields))
        {
            spec.translated = Some(volume.translate(&metadata, &spec.claim_ref.namespace));
            spec.access_modes = volume.access_modes(&spec.access_modes);
            spec.node_affinity
                .required
                .iter_mut()
                .for_each(|selector| selector.rename_labels(|label| volume.topology_label(label)));
        }
        Self { meta: metadata, spec }
    }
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
    #[serde(skip)]
    translated: Option<Result<CsiVolumeSource, TranslationError>>,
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
        if let Some(translated) = self.translated.clone() {
            let source = translated.map_err(serde::de::Error::custom)?;
            return Ok(PersistentVolumeSource::Plugin(Box::new(PluginVolumeSource::Csi(source))));
        }
        let mut sources = self.other_fields.iter().filter(|(_, body)| body.is_object());
        let (kind, body) = sources.next().ok_or_else(|| serde::de::Error::custom("it has no source"))?;
        Ok(match PluginVolumeSource::from_kind(kind, body) {
            Some(storage) => PersistentVolumeSource::Plugin(Box::new(storage?)),
            None if kind == "hostPath" => PersistentVolumeSource::HostPath(HostPathVolumeSource::deserialize(body)?),
            None => PersistentVolumeSource::Unsupported(kind.clone()),
        })
    }
}
