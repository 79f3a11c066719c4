//! The inputs from which one container's CRI configuration is generated.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use keelet_model::{Container, ContainerType, Pod};

use super::ConfigGenerator;
use crate::client::objects::Reader;
use crate::runtime::{Features, cri};
use crate::volume::MountedVolumes;

/// Everything that a container's configuration depends on.
pub struct ContainerInputs<'a> {
    pub generator: &'a ConfigGenerator,
    pub pod: &'a Pod,
    pub role: ContainerType,
    pub container: &'a Container,
    /// The container's restart count.
    pub attempt: u32,
    /// The crash back-off to record in an annotation, so that it outlasts a restart of keelet.
    pub back_off: Duration,
    pub image: &'a cri::Image,
    /// The images of the image volumes that the container mounts, keyed by volume name.
    pub volume_images: &'a BTreeMap<String, cri::ImageSpec>,
    pub sandbox: &'a cri::PodSandboxConfig,
    /// What the pod's runtime handler supports.
    pub features: Features,
    pub pod_ips: &'a [IpAddr],
    pub volumes: &'a MountedVolumes,
    /// Reads the ConfigMaps and Secrets that the pod refers to.
    pub objects: &'a Reader,
    /// For an ephemeral container, the id of the container whose PID namespace it joins.
    pub target_id: Option<String>,
    /// Ends a wait for a device plugin.
    pub cancel: &'a tokio_util::sync::CancellationToken,
}

impl ContainerInputs<'_> {
    /// Returns the sandbox's namespace options, which its containers have to repeat.
    pub(super) fn namespaces(&self) -> cri::NamespaceOption {
        self.sandbox
            .linux
            .as_ref()
            .and_then(|linux| linux.security_context.as_ref()?.namespace_options.clone())
            .unwrap_or_default()
    }
}
