//! The CSIDriver object, which says how a node has to call a driver.

use serde::Deserialize;

/// The spec of a CSIDriver. The default value applies to a driver that has no such object.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiDriverSpec {
    pub attach_required: Option<bool>,
    pub pod_info_on_mount: bool,
    pub requires_republish: bool,
    pub se_linux_mount: bool,
    pub fs_group_policy: String,
    pub volume_lifecycle_modes: Vec<String>,
    /// How often the node asks the driver for its limit of volumes again. It is 0 if the limit never changes.
    pub node_allocatable_update_period_seconds: i64,
    pub token_requests: Vec<TokenRequest>,
    pub service_account_token_in_secrets: bool,
}

/// A service account token that the driver wants with each NodePublishVolume call.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenRequest {
    pub audience: String,
    pub expiration_seconds: Option<i64>,
}
