//! Rejects pods that ask for something which this node, its runtime or keelet would otherwise silently ignore.

use keelet_model::{ContainerType, EnvVarSource, Pod, RestartPolicy, SecurityProfile, SupplementalGroupsPolicy};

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
    } else if let Some(unknown) = pod.unknown.iter().find(|unknown| unknown.prevents_start()) {
        ("UnsupportedPodField", format!("keelet cannot run a pod with the {unknown}"))
    } else {
        ("UnsupportedPodField", format!("keelet does not support {}", unsupported_field(pod)?))
    };
    Some(Failure::new(reason, message))
}

fn unsupported_field(pod: &Pod) -> Option<&'static str> {
    let of_pod = [
        (!pod.spec.resource_claims.is_empty(), "spec.resourceClaims"),
        (pod.spec.hostname_override.is_some(), "spec.hostnameOverride"),
    ];
    let of_containers = pod.containers().flat_map(|(role, container)| {
        let own_policy = container
            .restart_policy
            .filter(|policy| role != ContainerType::Sidecar || *policy != RestartPolicy::Always);
        let from_file = container
            .env
            .iter()
            .any(|variable| matches!(variable.value_from.as_deref(), Some(EnvVarSource::FileKey(_))));
        [
            (
                own_policy.is_some() || !container.restart_policy_rules.is_empty(),
                "a container's own restartPolicy or restartPolicyRules",
            ),
            (container.lifecycle.stop_signal.is_some(), "lifecycle.stopSignal"),
            (from_file, "env.valueFrom.fileKeyRef"),
        ]
    });
    of_pod.into_iter().chain(of_containers).find(|(is_used, _)| *is_used).map(|(_, field)| field)
}
