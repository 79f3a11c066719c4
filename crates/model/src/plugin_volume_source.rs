//! The sources of the volumes that a volume plugin mounts. They are also stored in a volume's record on the node.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::SecretReference;

/// Says how many nodes or pods may use a volume at once, and whether they may write.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum AccessMode {
    ReadWriteOnce,
    ReadWriteOncePod,
    ReadOnlyMany,
    ReadWriteMany,
}

/// The source of a volume that a plugin mounts. A pod's inline volume and a PersistentVolume both use this type.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum PluginVolumeSource {
    Rbd(RbdVolumeSource),
    Iscsi(IscsiVolumeSource),
    Fc(FcVolumeSource),
    #[serde(rename = "flexVolume")]
    Flex(FlexVolumeSource),
    Csi(CsiVolumeSource),
    Local(LocalVolumeSource),
    Nfs(NfsVolumeSource),
}

impl PluginVolumeSource {
    /// Reads the source that the API's field `kind` holds. Returns `None` if no plugin serves that kind.
    pub(super) fn from_kind(kind: &str, body: &Value) -> Option<serde_json::Result<Self>> {
        let is_known = ["rbd", "iscsi", "fc", "flexVolume", "csi", "local", "nfs"].contains(&kind);
        is_known.then(|| Self::deserialize(serde_json::json!({kind: body})))
    }

    pub fn is_read_only(&self) -> bool {
        match self {
            Self::Rbd(RbdVolumeSource { read_only, .. })
            | Self::Iscsi(IscsiVolumeSource { read_only, .. })
            | Self::Fc(FcVolumeSource { read_only, .. })
            | Self::Flex(FlexVolumeSource { read_only, .. })
            | Self::Csi(CsiVolumeSource { read_only, .. })
            | Self::Nfs(NfsVolumeSource { read_only, .. }) => *read_only,
            Self::Local(_) => false,
        }
    }

    /// Whether mounting it needs another API object, such as a Secret or a CSIDriver.
    pub fn needs_api_objects(&self) -> bool {
        match self {
            Self::Rbd(RbdVolumeSource { secret_ref, .. })
            | Self::Iscsi(IscsiVolumeSource { secret_ref, .. })
            | Self::Flex(FlexVolumeSource { secret_ref, .. }) => secret_ref.is_some(),
            Self::Csi(_) => true,
            Self::Fc(_) | Self::Local(_) | Self::Nfs(_) => false,
        }
    }
}

/// An image of a Ceph RADOS Block Device pool.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RbdVolumeSource {
    pub monitors: Vec<String>,
    pub pool: String,
    pub image: String,
    pub user: String,
    pub keyring: String,
    pub secret_ref: Option<SecretReference>,
    pub fs_type: String,
    pub read_only: bool,
}

impl Default for RbdVolumeSource {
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

/// A LUN of an iSCSI target.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IscsiVolumeSource {
    pub target_portal: String,
    pub portals: Vec<String>,
    pub iqn: String,
    pub lun: u32,
    pub iscsi_interface: String,
    pub initiator_name: String,
    pub chap_auth_discovery: bool,
    pub chap_auth_session: bool,
    pub secret_ref: Option<SecretReference>,
    pub fs_type: String,
    pub read_only: bool,
}

/// A Fibre Channel LUN, named either by its targets' ports and its number, or by its own identifiers.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FcVolumeSource {
    #[serde(rename = "targetWWNs")]
    pub target_wwns: Vec<String>,
    pub lun: Option<u32>,
    pub wwids: Vec<String>,
    pub fs_type: String,
    pub read_only: bool,
}

impl FcVolumeSource {
    /// Returns `None` if the LUN is named by its identifiers.
    pub fn lun_of_targets(&self) -> Option<u32> {
        self.lun.filter(|_| !self.target_wwns.is_empty())
    }
}

/// A volume that a FlexVolume executable mounts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FlexVolumeSource {
    pub driver: String,
    pub options: BTreeMap<String, String>,
    pub secret_ref: Option<SecretReference>,
    pub fs_type: String,
    pub read_only: bool,
}

/// A volume that a CSI driver mounts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiVolumeSource {
    pub driver: String,
    pub volume_handle: String,
    pub volume_attributes: BTreeMap<String, String>,
    pub node_stage_secret_ref: Option<SecretReference>,
    pub node_publish_secret_ref: Option<SecretReference>,
    pub node_expand_secret_ref: Option<SecretReference>,
    pub fs_type: String,
    pub read_only: bool,
}

/// A directory or a block device of the node, used as a PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalVolumeSource {
    pub path: PathBuf,
    pub fs_type: String,
}

/// An export of an NFS server.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NfsVolumeSource {
    pub server: String,
    pub path: String,
    pub read_only: bool,
}
