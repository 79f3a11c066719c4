//! Security contexts.

use serde::Deserialize;

use crate::{Container, NameValue, Pod};

const APPARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSecurity {
    pub run_as_user: Option<u32>,
    pub run_as_group: Option<u32>,
    pub run_as_non_root: Option<bool>,
    pub se_linux_options: Option<Box<SelinuxOptions>>,
    pub seccomp_profile: Option<Profile>,
    pub app_armor_profile: Option<Profile>,
    pub fs_group: Option<u32>,
    pub fs_group_change_policy: String,
    pub se_linux_change_policy: String,
    pub supplemental_groups: Vec<u32>,
    pub supplemental_groups_policy: GroupsPolicy,
    pub sysctls: Vec<NameValue>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerSecurity {
    pub run_as_user: Option<u32>,
    pub run_as_group: Option<u32>,
    pub run_as_non_root: Option<bool>,
    pub se_linux_options: Option<Box<SelinuxOptions>>,
    pub seccomp_profile: Option<Profile>,
    pub app_armor_profile: Option<Profile>,
    pub capabilities: Option<Capabilities>,
    pub privileged: bool,
    pub read_only_root_filesystem: bool,
    pub allow_privilege_escalation: Option<bool>,
    pub proc_mount: ProcMount,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SelinuxOptions {
    pub user: String,
    pub role: String,
    pub r#type: String,
    pub level: String,
}

impl SelinuxOptions {
    /// False for a label that only lifts confinement, so that nothing is lost where it has no effect.
    pub fn confines(&self) -> bool {
        *self != Self::default() && !["spc_t", "unconfined_t"].contains(&self.r#type.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "type", content = "localhostProfile")]
pub enum Profile {
    RuntimeDefault,
    Unconfined,
    Localhost(String),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    pub add: Vec<String>,
    pub drop: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum GroupsPolicy {
    #[default]
    Merge,
    Strict,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum ProcMount {
    #[default]
    Default,
    Unmasked,
}

impl Pod {
    /// A container's security context, with the pod's where it says nothing.
    pub fn security_of(&self, container: &Container) -> ContainerSecurity {
        let pod = &self.spec.security_context;
        let own = container.security_context.clone();
        let annotated = self.meta.annotations.get(&format!("{APPARMOR_ANNOTATION}{}", container.name));
        let annotated = annotated.and_then(|profile| match profile.as_str() {
            "runtime/default" => Some(Profile::RuntimeDefault),
            "unconfined" => Some(Profile::Unconfined),
            other => other.strip_prefix("localhost/").map(|name| Profile::Localhost(name.into())),
        });
        ContainerSecurity {
            run_as_user: own.run_as_user.or(pod.run_as_user),
            run_as_group: own.run_as_group.or(pod.run_as_group),
            run_as_non_root: own.run_as_non_root.or(pod.run_as_non_root),
            se_linux_options: own.se_linux_options.or_else(|| pod.se_linux_options.clone()),
            seccomp_profile: own.seccomp_profile.or_else(|| pod.seccomp_profile.clone()),
            app_armor_profile: own.app_armor_profile.or(annotated).or_else(|| pod.app_armor_profile.clone()),
            ..own
        }
    }

    /// The user that all its containers run as, if the spec names one.
    pub fn sole_user(&self) -> Option<u32> {
        let users =
            self.spec.init_containers.iter().chain(&self.spec.containers).map(|one| self.security_of(one).run_as_user);
        users.reduce(|a, b| a.filter(|_| a == b))?
    }
}
