//! The security contexts of pods and containers.

use serde::Deserialize;

use crate::NameValue;

/// A pod's `securityContext`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSecurityContext {
    pub run_as_user: Option<u32>,
    pub run_as_group: Option<u32>,
    pub run_as_non_root: Option<bool>,
    pub se_linux_options: Option<Box<SelinuxOptions>>,
    pub seccomp_profile: Option<SecurityProfile>,
    pub app_armor_profile: Option<SecurityProfile>,
    pub fs_group: Option<u32>,
    pub fs_group_change_policy: String,
    pub se_linux_change_policy: String,
    pub supplemental_groups: Vec<u32>,
    pub supplemental_groups_policy: SupplementalGroupsPolicy,
    pub sysctls: Vec<NameValue>,
}

/// A container's `securityContext`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<u32>,
    pub run_as_group: Option<u32>,
    pub run_as_non_root: Option<bool>,
    pub se_linux_options: Option<Box<SelinuxOptions>>,
    pub seccomp_profile: Option<SecurityProfile>,
    pub app_armor_profile: Option<SecurityProfile>,
    pub capabilities: Option<Capabilities>,
    pub privileged: bool,
    pub read_only_root_filesystem: bool,
    pub allow_privilege_escalation: Option<bool>,
    pub proc_mount: ProcMountType,
}

/// The four parts of an SELinux label.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SelinuxOptions {
    pub user: String,
    pub role: String,
    pub r#type: String,
    pub level: String,
}

impl SelinuxOptions {
    /// Whether the label restricts a process. If it does not, nothing is lost on a node without SELinux.
    pub fn confines(&self) -> bool {
        *self != Self::default() && !["spc_t", "unconfined_t"].contains(&self.r#type.as_str())
    }
}

/// A seccomp or AppArmor profile.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "type", content = "localhostProfile")]
pub enum SecurityProfile {
    RuntimeDefault,
    Unconfined,
    Localhost(String),
}

/// Changes to the runtime's default set of Linux capabilities.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    pub add: Vec<String>,
    pub drop: Vec<String>,
}

/// Says whether a container also gets the groups that the image's `/etc/group` lists for its user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum SupplementalGroupsPolicy {
    #[default]
    Merge,
    Strict,
}

/// Says whether the runtime masks the sensitive paths in a container's `/proc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum ProcMountType {
    #[default]
    Default,
    Unmasked,
}
