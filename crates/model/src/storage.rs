//! Storage that outlives a pod: its sources, PersistentVolumes, claims and CSIDrivers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{HostPath, Meta, NodeSelector, ResourceList};

/// What a plugin serves. The same types read a pod's inline volume and a PersistentVolume.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Storage {
    Rbd(Rbd),
    Iscsi(Iscsi),
    #[serde(rename = "flexVolume")]
    Flex(Flex),
    Csi(Csi),
    Local(Local),
    Nfs(Nfs),
}

impl Storage {
    /// `None` for a kind that is none of these.
    pub(super) fn of_kind(kind: &str, body: &Value) -> Option<serde_json::Result<Self>> {
        let is_known = ["rbd", "iscsi", "flexVolume", "csi", "local", "nfs"].contains(&kind);
        is_known.then(|| Self::deserialize(serde_json::json!({kind: body})))
    }

    pub fn is_read_only(&self) -> bool {
        match self {
            Self::Rbd(Rbd { read_only, .. })
            | Self::Iscsi(Iscsi { read_only, .. })
            | Self::Flex(Flex { read_only, .. })
            | Self::Csi(Csi { read_only, .. })
            | Self::Nfs(Nfs { read_only, .. }) => *read_only,
            Self::Local(_) => false,
        }
    }

    pub fn refers_to_the_api(&self) -> bool {
        match self {
            Self::Rbd(Rbd { secret_ref, .. })
            | Self::Iscsi(Iscsi { secret_ref, .. })
            | Self::Flex(Flex { secret_ref, .. }) => secret_ref.is_some(),
            Self::Csi(_) => true,
            Self::Local(_) | Self::Nfs(_) => false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct SecretRef {
    pub name: String,
    /// Empty for the pod's own.
    pub namespace: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rbd {
    pub monitors: Vec<String>,
    pub pool: String,
    pub image: String,
    pub user: String,
    pub keyring: String,
    pub secret_ref: Option<SecretRef>,
    pub fs_type: String,
    pub read_only: bool,
}

impl Default for Rbd {
    fn default() -> Self {
        Self {
            monitors: Vec::new(),
            pool: "rbd".into(),
            image: String::new(),
            user: "admin".into(),
            keyring: "/etc/ceph/keyring".into(),
            secret_ref: None,
            fs_type: String::new(),
            read_only: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Iscsi {
    pub target_portal: String,
    pub portals: Vec<String>,
    pub iqn: String,
    pub lun: u32,
    pub iscsi_interface: String,
    pub initiator_name: String,
    pub chap_auth_discovery: bool,
    pub chap_auth_session: bool,
    pub secret_ref: Option<SecretRef>,
    pub fs_type: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Flex {
    pub driver: String,
    pub options: BTreeMap<String, String>,
    pub secret_ref: Option<SecretRef>,
    pub fs_type: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Csi {
    pub driver: String,
    pub volume_handle: String,
    pub volume_attributes: BTreeMap<String, String>,
    pub node_stage_secret_ref: Option<SecretRef>,
    pub node_publish_secret_ref: Option<SecretRef>,
    pub node_expand_secret_ref: Option<SecretRef>,
    pub fs_type: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Local {
    pub path: PathBuf,
    pub fs_type: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Nfs {
    pub server: String,
    pub path: String,
    pub read_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[expect(clippy::enum_variant_names, reason = "they are the API's")]
pub enum AccessMode {
    ReadWriteOnce,
    ReadWriteOncePod,
    ReadOnlyMany,
    ReadWriteMany,
}

#[derive(Debug, Deserialize)]
pub struct PersistentVolume {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: PersistentVolumeSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeSpec {
    pub access_modes: Vec<AccessMode>,
    pub capacity: ResourceList,
    pub claim_ref: Uid,
    pub mount_options: Vec<String>,
    pub node_affinity: VolumeNodeAffinity,
    pub volume_mode: String,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeNodeAffinity {
    pub required: Option<NodeSelector>,
}

pub enum PersistentSource {
    Storage(Box<Storage>),
    HostPath(HostPath),
    /// The field name of a kind that has no plugin.
    Unsupported(String),
}

impl PersistentVolumeSpec {
    pub fn source(&self) -> serde_json::Result<PersistentSource> {
        let mut sources = self.others.iter().filter(|(_, body)| body.is_object());
        let (kind, body) = sources.next().ok_or_else(|| serde::de::Error::custom("it has no source"))?;
        Ok(match Storage::of_kind(kind, body) {
            Some(storage) => PersistentSource::Storage(Box::new(storage?)),
            None if kind == "hostPath" => PersistentSource::HostPath(HostPath::deserialize(body)?),
            None => PersistentSource::Unsupported(kind.clone()),
        })
    }
}

/// Of a reference to another object, all that matters.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Uid {
    pub uid: String,
    pub controller: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Claim {
    #[serde(rename = "metadata")]
    pub meta: ClaimMeta,
    pub spec: ClaimSpec,
    pub status: ClaimStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimMeta {
    #[serde(flatten)]
    pub common: Meta,
    pub finalizers: Vec<String>,
    pub owner_references: Vec<Uid>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    pub volume_name: String,
    pub resources: crate::Requirements,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    pub phase: String,
    pub capacity: ResourceList,
    pub allocated_resources: ResourceList,
    pub allocated_resource_statuses: BTreeMap<String, String>,
}

/// The spec of a CSIDriver. The default stands for a driver that has no such object.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiDriver {
    pub attach_required: Option<bool>,
    pub pod_info_on_mount: bool,
    pub requires_republish: bool,
    pub se_linux_mount: bool,
    pub fs_group_policy: String,
    pub volume_lifecycle_modes: Vec<String>,
    pub token_requests: Vec<TokenRequest>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenRequest {
    pub audience: String,
    pub expiration_seconds: Option<i64>,
}
