//! Generates the CRI configuration of a pod's sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;

use k8s_openapi::api::node::v1 as node_v1;
use keelet_config::Paths;
use keelet_model::{ContainerType, Pod, Protocol};
use serde::Deserialize;

use super::{ConfigGenerator, Error, dns, hosts, security_context};
use crate::client::resource_path;
use crate::runtime::cri;
use crate::runtime::labels::{POD_NAME, POD_NAMESPACE, POD_UID};

/// A sandbox's configuration, and the warnings that came up while it was generated.
pub struct Sandbox {
    pub config: cri::PodSandboxConfig,
    /// The reasons and messages of events, which the caller records if it runs the sandbox.
    pub warnings: Vec<(&'static str, String)>,
}

/// Returns the runtime handler of the pod's RuntimeClass. The default handler's name is empty.
pub async fn handler(generator: &ConfigGenerator, pod: &Pod) -> Result<String, Error> {
    #[derive(Deserialize)]
    struct RuntimeClass {
        handler: String,
    }
    let name = &pod.spec.runtime_class_name;
    if name.is_empty() {
        return Ok(String::new());
    }
    let class = generator.api.get::<RuntimeClass>(&resource_path::object::<node_v1::RuntimeClass>(name)).await;
    Ok(class.map_err(|cause| Error::RuntimeClass { name: name.clone(), cause })?.handler)
}

/// Generates the configuration. A pod with a user namespace is also allocated its range of IDs.
pub async fn build(generator: &ConfigGenerator, pod: &Pod, attempt: u32, handler: &str) -> Result<Sandbox, Error> {
    let id_mappings = match pod.has_user_namespace() {
        true if !generator.runtime_health.borrow().features_of(handler).user_namespaces => {
            return Err(Error::UserNamespacesUnsupported);
        }
        true => Some(generator.user_namespaces.mappings_for(&pod.meta.uid).await?),
        false => None,
    };
    build_with(generator, pod, attempt, id_mappings).await
}

/// Generates what the runtime is told with a pull that comes before the sandbox. It allocates nothing.
pub async fn build_for_pull(generator: &ConfigGenerator, pod: &Pod) -> Result<cri::PodSandboxConfig, Error> {
    Ok(build_with(generator, pod, 0, None).await?.config)
}

async fn build_with(
    generator: &ConfigGenerator,
    pod: &Pod,
    attempt: u32,
    id_mappings: Option<Vec<cri::IdMapping>>,
) -> Result<Sandbox, Error> {
    let meta = &pod.meta;
    let kubelet = &generator.config.kubelet;
    let host_dns = dns::of_host(&kubelet.resolv_conf).await?;
    let (dns, mut warnings) = dns::of_pod(pod, kubelet, host_dns, &generator.node.borrow().ips);
    let has_selinux_label = |(_, container)| {
        pod.effective_security_context(container).se_linux_options.is_some_and(|label| label.confines())
    };
    if !generator.machine.selinux && pod.containers().any(has_selinux_label) {
        warnings
            .push(("SELinuxNotEnabled", "seLinuxOptions have no effect, because the node does not run SELinux".into()));
    }
    let (resources, overhead) = generator.resource_calculator.sandbox(pod);
    let sysctls = pod.spec.security_context.sysctls.iter();
    let linux = cri::LinuxPodSandboxConfig {
        cgroup_parent: generator.cgroups.cgroup_parent(pod),
        security_context: Some(security_context::of_sandbox(pod, id_mappings)),
        sysctls: sysctls
            .map(|sysctl| (keelet_model::names::dotted_sysctl(&sysctl.name), sysctl.value.clone()))
            .collect(),
        overhead: Some(overhead),
        resources: Some(resources),
    };
    let config = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            namespace: meta.namespace.clone(),
            attempt,
        }),
        hostname: hosts::kernel_hostname(pod, &kubelet.cluster_domain)?,
        log_directory: log_dir(&generator.config.paths, pod).display().to_string(),
        dns_config: Some(dns),
        port_mappings: port_mappings(pod),
        labels: meta.labels.clone().into_iter().chain(pod_labels(pod)).collect(),
        annotations: meta.annotations.clone(),
        linux: Some(linux),
    };
    Ok(Sandbox { config, warnings })
}

/// Returns the directory of the logs of a pod's containers.
pub fn log_dir(paths: &Paths, pod: &Pod) -> PathBuf {
    paths.pod_logs.join(format!("{}_{}_{}", pod.meta.namespace, pod.meta.name, pod.meta.uid))
}

/// Returns the labels that tie a sandbox or a container to its pod.
pub(super) fn pod_labels(pod: &Pod) -> BTreeMap<String, String> {
    let labels = [(POD_NAME, &pod.meta.name), (POD_NAMESPACE, &pod.meta.namespace), (POD_UID, &pod.meta.uid)];
    labels.into_iter().map(|(key, value)| (key.to_owned(), value.clone())).collect()
}

fn port_mappings(pod: &Pod) -> Vec<cri::PortMapping> {
    let mut mappings = Vec::new();
    for port in pod
        .containers()
        .filter(|(role, _)| matches!(role, ContainerType::Main | ContainerType::Sidecar))
        .flat_map(|(_, container)| &container.ports)
    {
        let protocol = match port.protocol {
            Protocol::Tcp => cri::Protocol::Tcp,
            Protocol::Udp => cri::Protocol::Udp,
            Protocol::Sctp => cri::Protocol::Sctp,
        };
        let container_port = port.container_port.into();
        let host_port = port.host_port.into();
        let mapping =
            cri::PortMapping { protocol: protocol.into(), container_port, host_port, host_ip: port.host_ip.clone() };
        if !mappings.contains(&mapping) {
            mappings.push(mapping);
        }
    }
    mappings
}
