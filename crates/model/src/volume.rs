//! A pod's volumes.

use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::{FieldRef, Quantity, ResourceFieldRef, Storage};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Volume {
    pub name: String,
    pub source: VolumeSource,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VolumeSource {
    EmptyDir(EmptyDir),
    HostPath(HostPath),
    Files(Files),
    Inline(Box<Storage>),
    Claim(ClaimRef),
    /// A claim that a controller makes for this pod alone.
    Ephemeral,
    /// The field name of a kind that has no plugin.
    Unsupported(String),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimRef {
    pub claim_name: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDir {
    pub medium: String,
    pub size_limit: Option<Quantity>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HostPath {
    pub path: PathBuf,
    pub r#type: HostPathType,
}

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

/// A configMap, secret, downwardAPI or projected volume. The first three are projections with one source.
#[derive(Clone, Debug, PartialEq)]
pub struct Files {
    pub kind: FilesKind,
    pub default_mode: u32,
    pub sources: Vec<Projection>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FilesKind {
    ConfigMap,
    Secret,
    DownwardApi,
    Projected,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Projection {
    ConfigMap(Keys),
    Secret(Keys),
    #[serde(rename = "downwardAPI")]
    DownwardApi(Fields),
    ServiceAccountToken(TokenFile),
    ClusterTrustBundle(IgnoredAny),
    PodCertificate(IgnoredAny),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Keys {
    #[serde(alias = "secretName")]
    pub name: String,
    pub optional: bool,
    /// None stands for every key, each under its own name.
    pub items: Vec<KeyFile>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KeyFile {
    pub key: String,
    pub path: String,
    pub mode: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Fields {
    pub items: Vec<FieldFile>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldFile {
    pub path: String,
    pub mode: Option<u32>,
    pub field_ref: FieldRef,
    pub resource_field_ref: Option<ResourceFieldRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenFile {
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
            return Ok(Self { name, source: VolumeSource::EmptyDir(EmptyDir::default()) });
        };
        let files = |kind, sources| {
            let default_mode = Option::deserialize(&body["defaultMode"])?.unwrap_or(0o644);
            Ok::<_, Self::Error>(VolumeSource::Files(Files { kind, default_mode, sources }))
        };
        let source = match kind.as_str() {
            "emptyDir" => VolumeSource::EmptyDir(EmptyDir::deserialize(body)?),
            "hostPath" => VolumeSource::HostPath(HostPath::deserialize(body)?),
            "configMap" => files(FilesKind::ConfigMap, vec![Projection::ConfigMap(Keys::deserialize(body)?)])?,
            "secret" => files(FilesKind::Secret, vec![Projection::Secret(Keys::deserialize(body)?)])?,
            "downwardAPI" => files(FilesKind::DownwardApi, vec![Projection::DownwardApi(Fields::deserialize(body)?)])?,
            "projected" => {
                // An API server empties a source whose feature gate is off.
                let listed = body["sources"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|source| **source != Value::Object(Map::new()));
                files(FilesKind::Projected, listed.map(Projection::deserialize).collect::<Result<_, _>>()?)?
            }
            "persistentVolumeClaim" => VolumeSource::Claim(ClaimRef::deserialize(body)?),
            "ephemeral" => VolumeSource::Ephemeral,
            other => match Storage::of_kind(other, body).filter(|_| other != "local") {
                Some(storage) => VolumeSource::Inline(Box::new(storage?)),
                None => VolumeSource::Unsupported(other.to_owned()),
            },
        };
        Ok(Self { name, source })
    }
}
