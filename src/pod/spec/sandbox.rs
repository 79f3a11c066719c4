//! A pod's sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;

use keelet_config::Paths;
use keelet_model::{Pod, Protocol, Role};
use serde::Deserialize;

use super::{ConfigGenerator, Error, dns, hosts, security};
use crate::runtime::labels::{POD_NAME, POD_NAMESPACE, POD_UID};
use crate::runtime::wire;

pub struct Sandbox {
    pub config: wire::PodSandboxConfig,
    /// Event reasons and messages, for whoever runs the sandbox to record.
    pub warnings: Vec<(&'static str, String)>,
}

/// The runtime's handler for the pod's RuntimeClass. The default one has no name.
pub async fn handler(generator: &ConfigGenerator, pod: &Pod) -> Result<String, Error> {
    #[derive(Deserialize)]
    struct RuntimeClass {
        handler: String,
    }
    let name = &pod.spec.runtime_class_name;
    if name.is_empty() {
        return Ok(String::new());
    }
    let class = generator.api.get::<RuntimeClass>(&format!("/apis/node.k8s.io/v1/runtimeclasses/{name}")).await;
    Ok(class.map_err(|error| Error::Invalid(format!("cannot read RuntimeClass {name:?}: {error}")))?.handler)
}

pub async fn build(generator: &ConfigGenerator, pod: &Pod, attempt: u32, handler: &str) -> Result<Sandbox, Error> {
    let meta = &pod.meta;
    let kubelet = &generator.config.kubelet;
    let own_ids = match pod.has_own_users() {
        true if !generator.runtime_health.borrow().features_of(handler).user_namespaces => {
            return Err(Error::Invalid(
                "hostUsers: false needs a runtime that supports user namespaces, such as containerd 2".into(),
            ));
        }
        true => Some(generator.user_ids.of(&meta.uid).await?),
        false => None,
    };
    let host_dns = dns::of_host(&kubelet.resolv_conf).await?;
    let (dns, mut warnings) = dns::of_pod(pod, kubelet, host_dns, &generator.node.borrow().ips);
    let is_labelled =
        |(_, container)| pod.security_of(container).se_linux_options.is_some_and(|label| label.confines());
    if !generator.machine.selinux && pod.containers().any(is_labelled) {
        warnings
            .push(("SELinuxNotEnabled", "seLinuxOptions have no effect, because the node does not run SELinux".into()));
    }
    let (resources, overhead) = generator.resource_calculator.sandbox(pod);
    let sysctls = pod.spec.security_context.sysctls.iter();
    let linux = wire::LinuxPodSandboxConfig {
        cgroup_parent: generator.cgroups.parent_for(pod),
        security_context: Some(security::of_sandbox(pod, own_ids)),
        sysctls: sysctls
            .map(|sysctl| (keelet_model::names::dotted_sysctl(&sysctl.name), sysctl.value.clone()))
            .collect(),
        overhead: Some(overhead),
        resources: Some(resources),
    };
    let config = wire::PodSandboxConfig {
        metadata: Some(wire::PodSandboxMetadata {
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            namespace: meta.namespace.clone(),
            attempt,
        }),
        hostname: hosts::kernel_hostname(pod, &kubelet.cluster_domain)?,
        log_directory: log_dir(&generator.config.paths, pod).display().to_string(),
        dns_config: Some(dns),
        port_mappings: port_mappings(pod),
        labels: meta.labels.clone().into_iter().chain(identity(pod)).collect(),
        annotations: meta.annotations.clone(),
        linux: Some(linux),
    };
    Ok(Sandbox { config, warnings })
}

pub fn log_dir(paths: &Paths, pod: &Pod) -> PathBuf {
    paths.pod_logs.join(format!("{}_{}_{}", pod.meta.namespace, pod.meta.name, pod.meta.uid))
}

/// The labels that tie a sandbox or a container to its pod.
pub(super) fn identity(pod: &Pod) -> BTreeMap<String, String> {
    let labels = [(POD_NAME, &pod.meta.name), (POD_NAMESPACE, &pod.meta.namespace), (POD_UID, &pod.meta.uid)];
    labels.into_iter().map(|(key, value)| (key.to_owned(), value.clone())).collect()
}

fn port_mappings(pod: &Pod) -> Vec<wire::PortMapping> {
    let mut mappings = Vec::new();
    for port in pod
        .containers()
        .filter(|(role, _)| matches!(role, Role::Main | Role::Sidecar))
        .flat_map(|(_, container)| &container.ports)
    {
        let protocol = match port.protocol {
            Protocol::Tcp => wire::Protocol::Tcp,
            Protocol::Udp => wire::Protocol::Udp,
            Protocol::Sctp => wire::Protocol::Sctp,
        };
        let container_port = port.container_port.into();
        let host_port = port.host_port.into();
        let mapping =
            wire::PortMapping { protocol: protocol.into(), container_port, host_port, host_ip: port.host_ip.clone() };
        if !mappings.contains(&mapping) {
            mappings.push(mapping);
        }
    }
    mappings
}
