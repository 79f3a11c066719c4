//! The volumes in a pod's spec.

use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::{InTreeVolume, ObjectFieldSelector, PluginVolumeSource, PullPolicy, Quantity, ResourceFieldSelector};

/// An entry of `spec.volumes`. One without a source is an emptyDir.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Volume {
    pub name: String,
    pub source: VolumeSource,
}

/// Says where a volume's content comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum VolumeSource {
    EmptyDir(EmptyDirVolumeSource),
    HostPath(HostPathVolumeSource),
    Projected(ProjectedVolumeSource),
    Image(ImageVolumeSource),
    /// The pod's spec itself describes a volume that a plugin mounts.
    Inline(Box<PluginVolumeSource>),
    /// One of the old cloud kinds, which a CSI driver serves.
    InTree(Box<InTreeVolume>),
    Claim(PersistentVolumeClaimVolumeSource),
    /// A generic ephemeral volume, whose claim a controller creates for this pod alone.
    Ephemeral,
    /// No plugin serves this kind. The text is the name of its field.
    Unsupported(String),
}

/// Names a claim in the pod's namespace.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeClaimVolumeSource {
    pub claim_name: String,
    pub read_only: bool,
}

/// A directory that starts empty and is deleted with its pod.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDirVolumeSource {
    pub medium: String,
    pub size_limit: Option<Quantity>,
}

/// An image, whose files the runtime mounts read-only.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageVolumeSource {
    pub reference: String,
    pub pull_policy: PullPolicy,
}

/// A file or directory of the node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HostPathVolumeSource {
    pub path: PathBuf,
    pub r#type: HostPathType,
}

/// Says what has to be at a host path, and whether it is created if it is missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum HostPathType {
    #[default]
    #[serde(rename = "")]
    Unchecked,
    DirectoryOrCreate,
    Directory,
    FileOrCreate,
    File,
    Socket,
    CharDevice,
    BlockDevice,
}

/// A configMap, secret, downwardAPI or projected volume. The first three are treated as projections with one source.
#[derive(Clone, Debug, PartialEq)]
pub struct ProjectedVolumeSource {
    pub kind: ProjectedVolumeKind,
    pub default_mode: u32,
    pub sources: Vec<VolumeProjection>,
}

/// The field of the API that a [`ProjectedVolumeSource`] was read from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProjectedVolumeKind {
    ConfigMap,
    Secret,
    DownwardApi,
    Projected,
}

/// One source of a projected volume's files.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum VolumeProjection {
    ConfigMap(KeyProjection),
    Secret(KeyProjection),
    #[serde(rename = "downwardAPI")]
    DownwardApi(DownwardApiProjection),
    ServiceAccountToken(ServiceAccountTokenProjection),
    ClusterTrustBundle(IgnoredAny),
    PodCertificate(IgnoredAny),
}

/// Projects the keys of a ConfigMap or a Secret into files.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KeyProjection {
    #[serde(alias = "secretName")]
    pub name: String,
    pub optional: bool,
    /// An empty list projects every key, each under its own name.
    pub items: Vec<KeyToPath>,
}

/// Gives the path and mode of the file for one key.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KeyToPath {
    pub key: String,
    pub path: String,
    pub mode: Option<u32>,
}

/// Projects fields of the pod into files.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DownwardApiProjection {
    pub items: Vec<DownwardApiVolumeFile>,
}

/// One file of the downward API. If `resource_field_ref` is set, `field_ref` is ignored.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DownwardApiVolumeFile {
    pub path: String,
    pub mode: Option<u32>,
    pub field_ref: ObjectFieldSelector,
    pub resource_field_ref: Option<ResourceFieldSelector>,
}

/// Projects a service account token into a file.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceAccountTokenProjection {
    pub path: String,
    pub audience: String,
    pub expiration_seconds: Option<i64>,
}

impl TryFrom<Map<String, Value>> for Volume {
    type Error = serde_json::Error;

    fn try_from(mut fields: Map<String, Value>) -> Result<Self, Self::Error> {
        let name = String::deserialize(fields.remove("name").unwrap_or_default())?;
        if fields.len() > 1 {
            let kinds: Vec<_> = fields.keys().collect();
            return Err(serde::de::Error::custom(format!("volume {name:?} has more than one source: {kinds:?}")));
        }
        let Some((kind, body)) = fields.iter().next() else {
            return Ok(Self { name, source: VolumeSource::EmptyDir(EmptyDirVolumeSource::default()) });
        };
        let files = |kind, sources| {
            let default_mode = Option::deserialize(&body["defaultMode"])?.unwrap_or(0o644);
            Ok::<_, Self::Error>(VolumeSource::Projected(ProjectedVolumeSource { kind, default_mode, sources }))
        };
        let source = match kind.as_str() {
            "emptyDir" => VolumeSource::EmptyDir(EmptyDirVolumeSource::deserialize(body)?),
            "hostPath" => VolumeSource::HostPath(HostPathVolumeSource::deserialize(body)?),
            "image" => VolumeSource::Image(ImageVolumeSource::deserialize(body)?),
            "configMap" => files(
                ProjectedVolumeKind::ConfigMap,
                vec![VolumeProjection::ConfigMap(KeyProjection::deserialize(body)?)],
            )?,
            "secret" => {
                files(ProjectedVolumeKind::Secret, vec![VolumeProjection::Secret(KeyProjection::deserialize(body)?)])?
            }
            "downwardAPI" => files(
                ProjectedVolumeKind::DownwardApi,
                vec![VolumeProjection::DownwardApi(DownwardApiProjection::deserialize(body)?)],
            )?,
            "projected" => {
                // An API server empties a source whose feature gate is off.
                let listed = body["sources"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|source| **source != Value::Object(Map::new()));
                files(
                    ProjectedVolumeKind::Projected,
                    listed.map(VolumeProjection::deserialize).collect::<Result<_, _>>()?,
                )?
            }
            "persistentVolumeClaim" => VolumeSource::Claim(PersistentVolumeClaimVolumeSource::deserialize(body)?),
            "ephemeral" => VolumeSource::Ephemeral,
            other => match PluginVolumeSource::from_kind(other, body).filter(|_| other != "local") {
                Some(storage) => VolumeSource::Inline(Box::new(storage?)),
                None => match InTreeVolume::from_kind(other, body) {
                    Some(volume) => VolumeSource::InTree(Box::new(volume)),
                    None => VolumeSource::Unsupported(other.to_owned()),
                },
            },
        };
        Ok(Self { name, source })
    }
}
