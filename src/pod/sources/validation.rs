//! No API server checks a static pod, so the rules that running it safely depends on are checked here.

use std::collections::BTreeSet;
use std::net::IpAddr;

use keelet_model::names::{is_descending_path, is_dns_label, is_dns_subdomain, is_label_value, is_qualified_name};
use keelet_model::{
    Container, ContainerType, DnsPolicy, EnvVarSource, MountPropagationMode, Pod, SecurityProfile, VolumeProjection,
    VolumeSource,
};

use crate::runtime::labels::is_usable_uid;

/// A field that breaks a rule.
#[derive(Debug, thiserror::Error)]
#[error("{field}: {rule}")]
pub struct FieldError {
    field: &'static str,
    rule: &'static str,
}

/// Why a static pod is invalid.
#[derive(Debug, thiserror::Error)]
pub enum ValidationError {
    #[error(transparent)]
    Pod(#[from] FieldError),
    #[error("container {name:?}: {cause}")]
    Container { name: String, cause: FieldError },
    #[error("static pods may not reference {0}")]
    ApiReference(&'static str),
}

/// Kubernetes still takes an IPv4 address with leading zeros in its older fields.
fn is_legacy_ip(text: &str) -> bool {
    let is_octet = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()) && part.parse::<u8>().is_ok();
    text.parse::<IpAddr>().is_ok() || (text.split('.').count() == 4 && text.split('.').all(is_octet))
}

/// Each rule is a field, whether the field is valid, and what to say if it is not.
fn first_broken<const N: usize>(rules: [(&'static str, bool, &'static str); N]) -> Result<(), FieldError> {
    let broken = rules.into_iter().find(|(_, is_valid, _)| !is_valid);
    broken.map_or(Ok(()), |(field, _, rule)| Err(FieldError { field, rule }))
}

fn are_distinct<'a>(names: impl IntoIterator<Item = &'a String>) -> bool {
    let mut seen = BTreeSet::new();
    names.into_iter().all(|name| seen.insert(name))
}

/// Returns the first rule that a static pod breaks.
pub fn validate(pod: &Pod, allows_api_references: bool) -> Result<(), ValidationError> {
    let meta = &pod.meta;
    let spec = &pod.spec;
    let dns_label = "must be a DNS label: at most 63 lower-case letters, digits and dashes";
    let is_alias = |ip: &str, names: &[String]| is_legacy_ip(ip) && names.iter().all(|name| is_dns_subdomain(name));
    let is_word = |text: &String| !text.contains(char::is_whitespace);
    let dns = &spec.dns_config;
    let mut dns_words =
        dns.nameservers.iter().chain(&dns.searches).chain(dns.options.iter().flat_map(|one| [&one.name, &one.value]));
    let is_host_path = |source: &VolumeSource| match source {
        VolumeSource::HostPath(host) => {
            host.path.to_str().is_some_and(|path| !path.is_empty() && is_descending_path(path.trim_start_matches('/')))
        }
        _ => true,
    };
    #[rustfmt::skip]
    first_broken([
        ("metadata.name", is_dns_subdomain(&meta.name), "must be a DNS name: lower-case letters, digits, dashes and dots"),
        ("metadata.namespace", is_dns_label(&meta.namespace), dns_label),
        ("metadata.uid", is_usable_uid(&meta.uid), "may hold only letters, digits, dashes, dots and underscores"),
        ("metadata.labels", meta.labels.iter().all(|(key, value)| is_qualified_name(key) && is_label_value(value)), "holds an invalid label"),
        ("spec.containers", !spec.containers.is_empty(), "must not be empty"),
        ("spec.containers", are_distinct(pod.containers().map(|(_, container)| &container.name)), "a name is used twice"),
        ("spec.ephemeralContainers", spec.ephemeral_containers.is_empty(), "cannot be set in a manifest"),
        ("spec.volumes", are_distinct(spec.volumes.iter().map(|volume| &volume.name)), "a name is used twice"),
        ("spec.volumes.name", spec.volumes.iter().all(|volume| is_dns_label(&volume.name)), dns_label),
        ("spec.volumes.hostPath.path", spec.volumes.iter().all(|volume| is_host_path(&volume.source)), "must be given, without '..'"),
        ("spec.hostname", spec.hostname.is_empty() || is_dns_label(&spec.hostname), dns_label),
        ("spec.hostnameOverride", spec.hostname_override.as_ref().is_none_or(|name| name.len() <= 64 && is_dns_subdomain(name)), "must be a DNS name of at most 64 characters"),
        ("spec.hostnameOverride", spec.hostname_override.is_none() || !(spec.host_network || spec.set_hostname_as_fqdn), "cannot be set together with hostNetwork or setHostnameAsFQDN"),
        ("spec.subdomain", spec.subdomain.is_empty() || is_dns_label(&spec.subdomain), dns_label),
        ("spec.hostAliases", spec.host_aliases.iter().all(|alias| is_alias(&alias.ip, &alias.hostnames)), "needs an IP address and DNS names"),
        ("spec.dnsConfig", dns_words.all(is_word), "must not hold white space"),
        ("spec.dnsConfig.nameservers", spec.dns_policy != DnsPolicy::None || !dns.nameservers.is_empty(), "must be given when dnsPolicy is None"),
        ("spec.runtimeClassName", spec.runtime_class_name.is_empty() || is_dns_subdomain(&spec.runtime_class_name), "must be a DNS name"),
        ("spec.activeDeadlineSeconds", spec.active_deadline_seconds.is_none_or(|seconds| seconds > 0), "must be more than 0"),
        ("spec.shareProcessNamespace", !(spec.share_process_namespace && spec.host_pid), "cannot be set together with hostPID"),
        ("spec.hostUsers", !(pod.has_user_namespace() && (spec.host_network || spec.host_pid || spec.host_ipc)), "cannot be false while a namespace is the host's"),
    ])?;
    for (role, container) in pod.containers() {
        validate_container(pod, role, container)
            .map_err(|cause| ValidationError::Container { name: container.name.clone(), cause })?;
    }
    let forbidden = api_reference(pod).filter(|_| !allows_api_references);
    forbidden.map_or(Ok(()), |what| Err(ValidationError::ApiReference(what)))
}

fn validate_container(pod: &Pod, role: ContainerType, container: &Container) -> Result<(), FieldError> {
    let mounts = &container.volume_mounts;
    let security = pod.effective_security_context(container);
    let resources = &container.resources;
    let is_local = |profile: &SecurityProfile| !matches!(profile, SecurityProfile::Localhost(path) if path.is_empty() || !is_descending_path(path));
    let is_file_in_empty_dir = |source: &EnvVarSource| {
        let EnvVarSource::FileKey(file) = source else { return true };
        let volume = pod.spec.volumes.iter().find(|volume| volume.name == file.volume_name);
        is_descending_path(&file.path)
            && volume.is_some_and(|volume| matches!(volume.source, VolumeSource::EmptyDir(_)))
    };
    let is_plain = [&container.startup_probe, &container.liveness_probe, &container.readiness_probe]
        .iter()
        .all(|probe| probe.is_none())
        && container.lifecycle == Default::default();
    #[rustfmt::skip]
    let rules = [
        ("name", is_dns_label(&container.name), "must be a DNS label"),
        ("image", !container.image.trim().is_empty(), "must be given"),
        ("env", container.env.iter().all(|variable| !variable.name.is_empty() && !variable.name.contains('=')), "each needs a name without '='"),
        ("env.valueFrom.fileKeyRef", container.env.iter().filter_map(|variable| variable.value_from.as_deref()).all(is_file_in_empty_dir), "needs an emptyDir, and a relative path without '..'"),
        ("restartPolicyRules", container.restart_policy_rules.is_empty() || container.restart_policy.is_some(), "needs the container's own restartPolicy"),
        ("ports", container.ports.iter().all(|port| port.container_port > 0), "each needs a containerPort"),
        ("ports", !pod.spec.host_network || role != ContainerType::Main || container.ports.iter().all(|port| port.host_port == port.container_port), "hostPort must equal containerPort with hostNetwork"),
        ("resources", resources.limited().0.iter().all(|(name, limit)| resources.requested().get(name) <= *limit), "a request exceeds its limit"),
        ("volumeMounts", mounts.iter().all(|mount| pod.spec.volumes.iter().any(|volume| volume.name == mount.name)), "names a volume that the pod does not have"),
        ("volumeMounts", mounts.iter().all(|mount| !mount.mount_path.is_empty()) && are_distinct(mounts.iter().map(|mount| &mount.mount_path)), "each needs a mountPath of its own"),
        ("volumeMounts.subPath", mounts.iter().all(|mount| is_descending_path(&mount.sub_path)), "must be relative, without '..'"),
        ("volumeMounts.mountPropagation", security.privileged || mounts.iter().all(|mount| mount.mount_propagation != MountPropagationMode::Bidirectional), "Bidirectional needs a privileged container"),
        ("securityContext.seccompProfile", security.seccomp_profile.as_ref().is_none_or(is_local), "localhostProfile must be relative, without '..'"),
        ("securityContext", !security.privileged || security.allow_privilege_escalation != Some(false), "privileged contradicts allowPrivilegeEscalation: false"),
        ("restartPolicy", role != ContainerType::Init || is_plain, "an init container with probes or hooks needs Always"),
    ];
    first_broken(rules)
}

/// Names a kind of API object that the pod refers to. The node may read those only for pods that the API server knows.
fn api_reference(pod: &Pod) -> Option<&'static str> {
    let from_object =
        |source: &EnvVarSource| matches!(source, EnvVarSource::ConfigMapKey(_) | EnvVarSource::SecretKey(_));
    let in_environment = pod.containers().any(|(_, container)| {
        !container.env_from.is_empty()
            || container.env.iter().filter_map(|variable| variable.value_from.as_deref()).any(from_object)
    });
    let in_volume = pod.spec.volumes.iter().any(|volume| match &volume.source {
        VolumeSource::Projected(files) => {
            files.sources.iter().any(|source| !matches!(source, VolumeProjection::DownwardApi(_)))
        }
        VolumeSource::Inline(storage) => storage.needs_api_objects(),
        VolumeSource::InTree(_) | VolumeSource::Claim(_) | VolumeSource::Ephemeral => true,
        VolumeSource::EmptyDir(_)
        | VolumeSource::HostPath(_)
        | VolumeSource::Image(_)
        | VolumeSource::Unsupported(_) => false,
    });
    let references = [
        (!pod.spec.service_account_name.is_empty(), "a service account"),
        (pod.spec.image_pull_secrets.iter().any(|secret| !secret.name.is_empty()), "Secrets in imagePullSecrets"),
        (!pod.spec.resource_claims.is_empty(), "resource claims"),
        (in_environment, "ConfigMaps or Secrets in their environment"),
        (in_volume, "API objects in their volumes"),
    ];
    references.into_iter().find(|(is_used, _)| *is_used).map(|(_, what)| what)
}
