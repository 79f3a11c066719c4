//! Users, namespaces, capabilities and profiles, for sandboxes and containers.

use std::path::Path;

use keelet_model::{ContainerSecurity, GroupsPolicy, Pod, ProcMount, Profile, SelinuxOptions};

use super::container::Recipe;
use super::{Error, mounts};
use crate::runtime::wire;
use crate::runtime::wire::security_profile::ProfileType;
use crate::runtime::wire::{Int64Value, NamespaceMode, UserNamespace};

const MASKED_PATHS: [&str; 12] = [
    "/proc/asound",
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// `own_ids` are the node's IDs that stand for the pod's users and groups, if it has a user namespace.
pub fn of_sandbox(pod: &Pod, own_ids: Option<Vec<wire::IdMapping>>) -> wire::LinuxSandboxSecurityContext {
    let spec = &pod.spec;
    let context = &pod.spec.security_context;
    let mode = |of_node: bool, otherwise: NamespaceMode| if of_node { NamespaceMode::Node } else { otherwise }.into();
    let ids = own_ids.clone().unwrap_or_default();
    let namespaces = wire::NamespaceOption {
        network: mode(spec.host_network, NamespaceMode::Pod),
        ipc: mode(spec.host_ipc, NamespaceMode::Pod),
        pid: mode(
            spec.host_pid,
            if spec.share_process_namespace { NamespaceMode::Pod } else { NamespaceMode::Container },
        ),
        userns_options: Some(UserNamespace {
            mode: mode(own_ids.is_none(), NamespaceMode::Pod),
            uids: ids.clone(),
            gids: ids,
        }),
        target_id: String::new(),
    };
    wire::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces),
        selinux_options: context.se_linux_options.as_deref().map(selinux_label),
        run_as_user: context.run_as_user.map(number),
        // The runtime rejects a group without a user. The containers get the group all the same.
        run_as_group: context.run_as_group.filter(|_| context.run_as_user.is_some()).map(number),
        supplemental_groups: groups(pod),
        supplemental_groups_policy: groups_policy(pod).into(),
        privileged: pod.containers().any(|(_, container)| container.security_context.privileged),
        seccomp: Some(profile(&Profile::RuntimeDefault, Path::new(""))),
    }
}

pub fn of_container(recipe: &Recipe) -> Result<wire::LinuxContainerSecurityContext, Error> {
    let Recipe { generator, pod, container, image, .. } = recipe;
    let context = pod.security_of(container);
    if let Some(problem) = root_objection(&context, image) {
        return Err(Error::Invalid(format!("{problem} (pod: \"{pod}\", container: {})", container.name)));
    }
    let mut namespaces = recipe.namespaces();
    if let Some(target) = recipe.target_id.clone().filter(|_| namespaces.pid() == NamespaceMode::Container) {
        namespaces.pid = NamespaceMode::Target.into();
        namespaces.target_id = target;
    }
    let (run_as_user, run_as_username) = match context.run_as_user.map(number).or(image.uid) {
        None if !image.username.is_empty() => (None, image.username.clone()),
        user => (Some(user.unwrap_or_default()), String::new()),
    };
    let default_seccomp =
        if generator.config.kubelet.seccomp_default { Profile::RuntimeDefault } else { Profile::Unconfined };
    let (masked_paths, read_only_paths) = match context.proc_mount {
        ProcMount::Default => (
            [&MASKED_PATHS.map(String::from)[..], &generator.machine.thermal_paths].concat(),
            READ_ONLY_PATHS.map(String::from).into(),
        ),
        ProcMount::Unmasked => Default::default(),
    };
    Ok(wire::LinuxContainerSecurityContext {
        capabilities: context
            .capabilities
            .map(|given| wire::Capability { add_capabilities: given.add, drop_capabilities: given.drop }),
        privileged: context.privileged,
        namespace_options: Some(namespaces),
        selinux_options: context.se_linux_options.as_deref().map(selinux_label),
        run_as_user,
        run_as_username,
        run_as_group: context.run_as_group.map(number),
        supplemental_groups: groups(pod).into_iter().chain(mounts::groups(recipe)).collect(),
        supplemental_groups_policy: groups_policy(pod).into(),
        readonly_rootfs: context.read_only_root_filesystem,
        no_new_privs: context.allow_privilege_escalation == Some(false),
        masked_paths,
        readonly_paths: read_only_paths,
        seccomp: Some(profile(
            &context.seccomp_profile.unwrap_or(default_seccomp),
            &generator.config.paths.seccomp_profiles(),
        )),
        apparmor: context.app_armor_profile.as_ref().map(|given| profile(given, Path::new(""))),
        apparmor_profile: match context.app_armor_profile {
            None => String::new(),
            Some(Profile::RuntimeDefault) => "runtime/default".into(),
            Some(Profile::Unconfined) => "unconfined".into(),
            Some(Profile::Localhost(name)) => format!("localhost/{name}"),
        },
    })
}

fn root_objection(context: &ContainerSecurity, image: &wire::Image) -> Option<String> {
    match (context.run_as_user, image.uid.map(|uid| uid.value)) {
        _ if context.run_as_non_root != Some(true) => None,
        (Some(0), _) => Some("container's runAsUser breaks non-root policy".into()),
        (Some(_), _) | (None, Some(1..=0x7fff_ffff)) => None,
        (None, None) if !image.username.is_empty() => Some(format!(
            "container has runAsNonRoot and image has non-numeric user ({}), cannot verify user is non-root",
            image.username
        )),
        // A number past 32 bits could wrap around to root.
        (None, _) => Some("container has runAsNonRoot and image will run as root".into()),
    }
}

fn number(id: u32) -> Int64Value {
    Int64Value { value: id.into() }
}

fn groups(pod: &Pod) -> Vec<i64> {
    let context = &pod.spec.security_context;
    context.fs_group.iter().chain(&context.supplemental_groups).map(|group| i64::from(*group)).collect()
}

fn groups_policy(pod: &Pod) -> wire::SupplementalGroupsPolicy {
    match pod.spec.security_context.supplemental_groups_policy {
        GroupsPolicy::Merge => wire::SupplementalGroupsPolicy::Merge,
        GroupsPolicy::Strict => wire::SupplementalGroupsPolicy::Strict,
    }
}

fn selinux_label(options: &SelinuxOptions) -> wire::SeLinuxOption {
    let SelinuxOptions { user, role, r#type, level } = options.clone();
    wire::SeLinuxOption { user, role, r#type, level }
}

/// A profile of the node's own is looked for in `dir`.
fn profile(profile: &Profile, dir: &Path) -> wire::SecurityProfile {
    let (kind, localhost_ref) = match profile {
        Profile::RuntimeDefault => (ProfileType::RuntimeDefault, String::new()),
        Profile::Unconfined => (ProfileType::Unconfined, String::new()),
        Profile::Localhost(name) => (ProfileType::Localhost, dir.join(name).display().to_string()),
    };
    wire::SecurityProfile { profile_type: kind.into(), localhost_ref }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_as_non_root_needs_proof() {
        let passes = |run_as_user, uid: Option<i64>, username: &str| {
            let context = ContainerSecurity { run_as_non_root: Some(true), run_as_user, ..Default::default() };
            let image = wire::Image {
                uid: uid.map(|value| Int64Value { value }),
                username: username.into(),
                ..Default::default()
            };
            root_objection(&context, &image).is_none()
        };
        assert!(passes(Some(1), Some(0), "") && passes(None, Some(1000), ""));
        assert!(
            !passes(Some(0), Some(1000), "")
                && !passes(None, None, "")
                && !passes(None, None, "app")
                && !passes(None, Some(1 << 32), "")
        );
    }
}
