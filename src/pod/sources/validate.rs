//! No API server checks a static pod, so the rules that running it safely depends on are checked here.

use std::collections::BTreeSet;
use std::net::IpAddr;

use keelet_model::names::{is_descending_path, is_dns_label, is_dns_subdomain, is_label_value, is_qualified_name};
use keelet_model::{Container, DnsPolicy, EnvSource, Pod, Profile, Projection, Propagation, Role, VolumeSource};

/// A UID becomes part of the names of directories and cgroups.
pub fn is_usable_uid(uid: &str) -> bool {
    uid.len() <= 128
        && uid.starts_with(|c: char| c.is_ascii_alphanumeric())
        && uid.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

/// Kubernetes still takes an IPv4 address with leading zeros in its older fields.
fn is_legacy_ip(text: &str) -> bool {
    let is_octet = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()) && part.parse::<u8>().is_ok();
    text.parse::<IpAddr>().is_ok() || (text.split('.').count() == 4 && text.split('.').all(is_octet))
}

fn first_broken<const N: usize>(rules: [(&str, bool, &str); N]) -> Result<(), String> {
    rules.iter().find(|(_, holds, _)| !holds).map_or(Ok(()), |(field, _, problem)| Err(format!("{field}: {problem}")))
}

fn are_distinct<'a>(names: impl IntoIterator<Item = &'a String>) -> bool {
    let mut seen = BTreeSet::new();
    names.into_iter().all(|name| seen.insert(name))
}

pub fn check(pod: &Pod, allows_api_references: bool) -> Result<(), String> {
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
        ("spec.subdomain", spec.subdomain.is_empty() || is_dns_label(&spec.subdomain), dns_label),
        ("spec.hostAliases", spec.host_aliases.iter().all(|alias| is_alias(&alias.ip, &alias.hostnames)), "needs an IP address and DNS names"),
        ("spec.dnsConfig", dns_words.all(is_word), "must not hold white space"),
        ("spec.dnsConfig.nameservers", spec.dns_policy != DnsPolicy::None || !dns.nameservers.is_empty(), "must be given when dnsPolicy is None"),
        ("spec.runtimeClassName", spec.runtime_class_name.is_empty() || is_dns_subdomain(&spec.runtime_class_name), "must be a DNS name"),
        ("spec.activeDeadlineSeconds", spec.active_deadline_seconds.is_none_or(|seconds| seconds > 0), "must be more than 0"),
        ("spec.shareProcessNamespace", !(spec.share_process_namespace && spec.host_pid), "cannot be set together with hostPID"),
        ("spec.hostUsers", !(pod.has_own_users() && (spec.host_network || spec.host_pid || spec.host_ipc)), "cannot be false while a namespace is the host's"),
    ])?;
    for (role, container) in pod.containers() {
        check_container(pod, role, container)
            .map_err(|problem| format!("container {:?}: {problem}", container.name))?;
    }
    let forbidden = api_reference(pod).filter(|_| !allows_api_references);
    forbidden.map_or(Ok(()), |what| Err(format!("static pods may not reference {what}")))
}

fn check_container(pod: &Pod, role: Role, container: &Container) -> Result<(), String> {
    let mounts = &container.volume_mounts;
    let security = pod.security_of(container);
    let resources = &container.resources;
    let is_local = |profile: &Profile| !matches!(profile, Profile::Localhost(path) if path.is_empty() || !is_descending_path(path));
    let is_plain = [&container.startup_probe, &container.liveness_probe, &container.readiness_probe]
        .iter()
        .all(|probe| probe.is_none())
        && container.lifecycle == Default::default();
    #[rustfmt::skip]
    let rules = [
        ("name", is_dns_label(&container.name), "must be a DNS label"),
        ("image", !container.image.trim().is_empty(), "must be given"),
        ("env", container.env.iter().all(|variable| !variable.name.is_empty() && !variable.name.contains('=')), "each needs a name without '='"),
        ("ports", container.ports.iter().all(|port| port.container_port > 0), "each needs a containerPort"),
        ("ports", !pod.spec.host_network || role != Role::Main || container.ports.iter().all(|port| port.host_port == port.container_port), "hostPort must equal containerPort with hostNetwork"),
        ("resources", resources.limited().0.iter().all(|(name, limit)| resources.requested().get(name) <= *limit), "a request exceeds its limit"),
        ("volumeMounts", mounts.iter().all(|mount| pod.spec.volumes.iter().any(|volume| volume.name == mount.name)), "names a volume that the pod does not have"),
        ("volumeMounts", mounts.iter().all(|mount| !mount.mount_path.is_empty()) && are_distinct(mounts.iter().map(|mount| &mount.mount_path)), "each needs a mountPath of its own"),
        ("volumeMounts.subPath", mounts.iter().all(|mount| is_descending_path(&mount.sub_path)), "must be relative, without '..'"),
        ("volumeMounts.mountPropagation", security.privileged || mounts.iter().all(|mount| mount.mount_propagation != Propagation::Bidirectional), "Bidirectional needs a privileged container"),
        ("securityContext.seccompProfile", security.seccomp_profile.as_ref().is_none_or(is_local), "localhostProfile must be relative, without '..'"),
        ("securityContext", !security.privileged || security.allow_privilege_escalation != Some(false), "privileged contradicts allowPrivilegeEscalation: false"),
        ("restartPolicy", role != Role::Init || is_plain, "an init container with probes or hooks needs Always"),
    ];
    first_broken(rules)
}

/// The node may read such objects only for pods that the API server knows.
fn api_reference(pod: &Pod) -> Option<&'static str> {
    let from_object = |source: &EnvSource| matches!(source, EnvSource::ConfigMapKey(_) | EnvSource::SecretKey(_));
    let in_environment = pod.containers().any(|(_, container)| {
        !container.env_from.is_empty()
            || container.env.iter().filter_map(|variable| variable.value_from.as_deref()).any(from_object)
    });
    let in_volume = pod.spec.volumes.iter().any(|volume| match &volume.source {
        VolumeSource::Files(files) => files.sources.iter().any(|source| !matches!(source, Projection::DownwardApi(_))),
        VolumeSource::Inline(storage) => storage.refers_to_the_api(),
        VolumeSource::Claim(_) | VolumeSource::Ephemeral => true,
        VolumeSource::EmptyDir(_) | VolumeSource::HostPath(_) | VolumeSource::Unsupported(_) => false,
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
