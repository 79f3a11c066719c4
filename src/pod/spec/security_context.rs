//! Converts security contexts to CRI: the users, namespaces, capabilities and profiles of sandboxes and containers.

use std::path::Path;

use keelet_model::{Pod, ProcMountType, SecurityContext, SecurityProfile, SelinuxOptions, SupplementalGroupsPolicy};

use super::container_inputs::ContainerInputs;
use super::error::NonRootViolation;
use super::{Error, mounts};
use crate::runtime::cri;
use crate::runtime::cri::security_profile::ProfileType;
use crate::runtime::cri::{Int64Value, NamespaceMode, UserNamespace};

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

/// `id_mappings` map the pod's users and groups to the node's IDs, if the pod has a user namespace.
pub fn of_sandbox(pod: &Pod, id_mappings: Option<Vec<cri::IdMapping>>) -> cri::LinuxSandboxSecurityContext {
    let spec = &pod.spec;
    let context = &pod.spec.security_context;
    let mode =
        |uses_host: bool, otherwise: NamespaceMode| if uses_host { NamespaceMode::Node } else { otherwise }.into();
    let ids = id_mappings.clone().unwrap_or_default();
    let namespaces = cri::NamespaceOption {
        network: mode(spec.host_network, NamespaceMode::Pod),
        ipc: mode(spec.host_ipc, NamespaceMode::Pod),
        pid: mode(
            spec.host_pid,
            if spec.share_process_namespace { NamespaceMode::Pod } else { NamespaceMode::Container },
        ),
        userns_options: Some(UserNamespace {
            mode: mode(id_mappings.is_none(), NamespaceMode::Pod),
            uids: ids.clone(),
            gids: ids,
        }),
        target_id: String::new(),
    };
    cri::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces),
        selinux_options: context.se_linux_options.as_deref().map(selinux_label),
        run_as_user: context.run_as_user.map(int64_value),
        // The runtime rejects a group without a user. The containers get the group all the same.
        run_as_group: context.run_as_group.filter(|_| context.run_as_user.is_some()).map(int64_value),
        supplemental_groups: groups(pod),
        supplemental_groups_policy: groups_policy(pod).into(),
        privileged: pod.containers().any(|(_, container)| container.security_context.privileged),
        seccomp: Some(profile(&SecurityProfile::RuntimeDefault, Path::new(""))),
    }
}

/// Fails if the container has `runAsNonRoot` and might run as root.
pub fn of_container(inputs: &ContainerInputs) -> Result<cri::LinuxContainerSecurityContext, Error> {
    let ContainerInputs { generator, pod, container, image, .. } = inputs;
    let context = pod.effective_security_context(container);
    if let Some(cause) = non_root_violation(&context, image) {
        return Err(Error::RunAsNonRoot { cause, pod: pod.to_string(), container: container.name.clone() });
    }
    let mut namespaces = inputs.namespaces();
    if let Some(target) = inputs.target_id.clone().filter(|_| namespaces.pid() == NamespaceMode::Container) {
        namespaces.pid = NamespaceMode::Target.into();
        namespaces.target_id = target;
    }
    let (run_as_user, run_as_username) = match context.run_as_user.map(int64_value).or(image.uid) {
        None if !image.username.is_empty() => (None, image.username.clone()),
        user => (Some(user.unwrap_or_default()), String::new()),
    };
    let default_seccomp = if generator.config.kubelet.seccomp_default {
        SecurityProfile::RuntimeDefault
    } else {
        SecurityProfile::Unconfined
    };
    let (masked_paths, read_only_paths) = match context.proc_mount {
        ProcMountType::Default => (
            [&MASKED_PATHS.map(String::from)[..], &generator.machine.thermal_paths].concat(),
            READ_ONLY_PATHS.map(String::from).into(),
        ),
        ProcMountType::Unmasked => Default::default(),
    };
    Ok(cri::LinuxContainerSecurityContext {
        capabilities: context
            .capabilities
            .map(|given| cri::Capability { add_capabilities: given.add, drop_capabilities: given.drop }),
        privileged: context.privileged,
        namespace_options: Some(namespaces),
        selinux_options: context.se_linux_options.as_deref().map(selinux_label),
        run_as_user,
        run_as_username,
        run_as_group: context.run_as_group.map(int64_value),
        supplemental_groups: groups(pod).into_iter().chain(mounts::volume_groups(inputs)).collect(),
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
            Some(SecurityProfile::RuntimeDefault) => "runtime/default".into(),
            Some(SecurityProfile::Unconfined) => "unconfined".into(),
            Some(SecurityProfile::Localhost(name)) => format!("localhost/{name}"),
        },
    })
}

fn non_root_violation(context: &SecurityContext, image: &cri::Image) -> Option<NonRootViolation> {
    match (context.run_as_user, image.uid.map(|uid| uid.value)) {
        _ if context.run_as_non_root != Some(true) => None,
        (Some(0), _) => Some(NonRootViolation::RunAsUserIsRoot),
        (Some(_), _) | (None, Some(1..=0x7fff_ffff)) => None,
        (None, None) if !image.username.is_empty() => {
            Some(NonRootViolation::NonNumericImageUser(image.username.clone()))
        }
        // A UID outside the valid range counts as root, because it could wrap around to 0.
        (None, _) => Some(NonRootViolation::ImageUserIsRoot),
    }
}

fn int64_value(id: u32) -> Int64Value {
    Int64Value { value: id.into() }
}

fn groups(pod: &Pod) -> Vec<i64> {
    let context = &pod.spec.security_context;
    context.fs_group.iter().chain(&context.supplemental_groups).map(|group| i64::from(*group)).collect()
}

fn groups_policy(pod: &Pod) -> cri::SupplementalGroupsPolicy {
    match pod.spec.security_context.supplemental_groups_policy {
        SupplementalGroupsPolicy::Merge => cri::SupplementalGroupsPolicy::Merge,
        SupplementalGroupsPolicy::Strict => cri::SupplementalGroupsPolicy::Strict,
    }
}

fn selinux_label(options: &SelinuxOptions) -> cri::SeLinuxOption {
    let SelinuxOptions { user, role, r#type, level } = options.clone();
    cri::SeLinuxOption { user, role, r#type, level }
}

/// Converts a seccomp or AppArmor profile. The name of a `Localhost` profile is relative to `dir`.
fn profile(profile: &SecurityProfile, dir: &Path) -> cri::SecurityProfile {
    let (kind, localhost_ref) = match profile {
        SecurityProfile::RuntimeDefault => (ProfileType::RuntimeDefault, String::new()),
        SecurityProfile::Unconfined => (ProfileType::Unconfined, String::new()),
        SecurityProfile::Localhost(name) => (ProfileType::Localhost, dir.join(name).display().to_string()),
    };
    cri::SecurityProfile { profile_type: kind.into(), localhost_ref }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_as_non_root_needs_proof() {
        let passes = |run_as_user, uid: Option<i64>, username: &str| {
            let context = SecurityContext { run_as_non_root: Some(true), run_as_user, ..Default::default() };
            let image = cri::Image {
                uid: uid.map(|value| Int64Value { value }),
                username: username.into(),
                ..Default::default()
            };
            non_root_violation(&context, &image).is_none()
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
