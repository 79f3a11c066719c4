//! Rejects pods that ask for something which this node, its runtime or keelet would otherwise silently ignore.

use keelet_config::{Config, Feature};
use keelet_model::{
    Container, ContainerType, EnvVarSource, Pod, ProcMountType, SecurityProfile, SupplementalGroupsPolicy, VolumeSource,
};

use super::inputs::NodeInfo;
use crate::pod::Failure;

pub fn rejection(pod: &Pod, node: &NodeInfo) -> Option<Failure> {
    let contexts = || pod.containers().map(|(_, container)| pod.effective_security_context(container));
    let wants_apparmor = contexts()
        .any(|context| context.app_armor_profile.is_some_and(|profile| profile != SecurityProfile::Unconfined));
    let wants_selinux = contexts().any(|context| context.se_linux_options.is_some_and(|label| label.confines()));
    let (reason, message) = if pod.meta.labels.get("kubernetes.io/os").is_some_and(|os| os != "linux") {
        (
            "PodOSSelectorNodeLabelDoesNotMatch",
            "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label".into(),
        )
    } else if pod.spec.os.as_ref().is_some_and(|os| os.name != "linux") {
        ("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS".into())
    } else if pod.spec.security_context.supplemental_groups_policy == SupplementalGroupsPolicy::Strict
        && !node.runtime.supports_groups_policy
    {
        ("SupplementalGroupsPolicyNotSupported", "SupplementalGroupsPolicy=Strict is not supported in this node".into())
    } else if wants_apparmor && !node.machine.apparmor {
        ("AppArmor", "Cannot enforce AppArmor: AppArmor is not enabled on the host".into())
    } else if wants_selinux && node.machine.selinux && node.runtime.ignores_selinux {
        (
            "SELinux",
            "Cannot enforce seLinuxOptions: the runtime would ignore them; set enable_selinux in its configuration"
                .into(),
        )
    } else if let Some(feature) = turned_off_feature(pod, node.config) {
        (
            "PodFeatureUnsupported",
            format!("Pod requires the feature gate {feature:?}, which is turned off on this node"),
        )
    } else if let Some(unknown) = pod.unknown.iter().find(|unknown| unknown.prevents_start()) {
        ("UnsupportedPodField", format!("keelet cannot run a pod with the {unknown}"))
    } else {
        ("UnsupportedPodField", format!("keelet does not support {}", unsupported_field(pod)?))
    };
    Some(Failure::new(reason, message))
}

fn unsupported_field(pod: &Pod) -> Option<&'static str> {
    pod.containers().any(|(_, container)| container.lifecycle.stop_signal.is_some()).then_some("lifecycle.stopSignal")
}

/// Returns a feature that the pod uses, and whose gate the operator has turned off.
fn turned_off_feature(pod: &Pod, config: &Config) -> Option<Feature> {
    let in_any_container =
        |uses: &dyn Fn(ContainerType, &Container) -> bool| pod.containers().any(|(role, one)| uses(role, one));
    let has_own_policy = |role, container: &Container| {
        (role != ContainerType::Sidecar && container.restart_policy.is_some())
            || !container.restart_policy_rules.is_empty()
    };
    let reads_env_file = |_, container: &Container| {
        container.env.iter().any(|variable| matches!(variable.value_from.as_deref(), Some(EnvVarSource::FileKey(_))))
    };
    let unmasks_proc = |_, container: &Container| container.security_context.proc_mount == ProcMountType::Unmasked;
    let has_strict_groups = pod.spec.security_context.supplemental_groups_policy == SupplementalGroupsPolicy::Strict;
    let uses = [
        (Feature::ContainerRestartRules, in_any_container(&has_own_policy)),
        (Feature::RestartAllContainersOnContainerExits, pod.can_restart_all_containers()),
        (Feature::EnvFiles, in_any_container(&reads_env_file)),
        (Feature::HostnameOverride, pod.spec.hostname_override.is_some()),
        (Feature::ImageVolume, pod.spec.volumes.iter().any(|volume| matches!(volume.source, VolumeSource::Image(_)))),
        (Feature::ProcMountType, in_any_container(&unmasks_proc)),
        (Feature::SupplementalGroupsPolicy, has_strict_groups),
        (Feature::UserNamespacesSupport, pod.has_user_namespace()),
    ];
    uses.into_iter().find(|(feature, is_used)| *is_used && config.is_turned_off(*feature)).map(|(feature, _)| feature)
}
