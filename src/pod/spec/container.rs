//! A container.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use keelet_model::{Container, Pod, Role};
use serde_json::json;

use super::{ConfigGenerator, Error, environment, expand, mounts, sandbox, security};
use crate::client::objects::Reader;
use crate::runtime::{Features, labels, wire};
use crate::volume::MountedVolumes;

/// Everything that goes into one container.
pub struct Recipe<'a> {
    pub generator: &'a ConfigGenerator,
    pub pod: &'a Pod,
    pub role: Role,
    pub container: &'a Container,
    pub attempt: u32,
    pub back_off: Duration,
    pub image: &'a wire::Image,
    pub sandbox: &'a wire::PodSandboxConfig,
    pub features: Features,
    pub pod_ips: &'a [IpAddr],
    pub volumes: &'a MountedVolumes,
    pub objects: &'a Reader,
    /// The id of the container whose processes an ephemeral one sees.
    pub target_id: Option<String>,
    /// Ends a wait for a device plugin.
    pub cancel: &'a tokio_util::sync::CancellationToken,
}

impl Recipe<'_> {
    /// Also prepares the files that the container mounts.
    pub async fn build(&self) -> Result<wire::ContainerConfig, Error> {
        let container = self.container;
        let security = security::of_container(self)?;
        let variables = environment::of(self).await?;
        let expanded = |words: &[String]| {
            words.iter().map(|word| expand(word, |name| environment::text(&variables, name))).collect()
        };
        let resources = self.generator.resource_calculator.container(self.pod, self.role, container);
        let mut config = wire::ContainerConfig {
            metadata: Some(wire::ContainerMetadata { name: container.name.clone(), attempt: self.attempt }),
            image: Some(wire::ImageSpec {
                image: self.image.id.clone(),
                user_specified_image: container.image.clone(),
                ..Default::default()
            }),
            command: expanded(&container.command),
            args: expanded(&container.args),
            working_dir: container.working_dir.clone(),
            mounts: mounts::prepare(self, &variables).await?,
            devices: mounts::devices(self)?,
            envs: variables.into_iter().map(|(name, value)| wire::KeyValue { key: name, value }).collect(),
            labels: sandbox::identity(self.pod)
                .into_iter()
                .chain([(labels::CONTAINER_NAME.into(), container.name.clone())])
                .collect(),
            annotations: self.annotations(),
            log_path: format!("{}/{}.log", container.name, self.attempt),
            stdin: container.stdin,
            stdin_once: container.stdin_once,
            tty: container.tty,
            linux: Some(wire::LinuxContainerConfig { resources: Some(resources), security_context: Some(security) }),
            ..Default::default()
        };
        super::devices::add(self, &mut config).await?;
        Ok(config)
    }

    /// The sandbox's namespaces, which its containers have to ask for in the same words.
    pub(super) fn namespaces(&self) -> wire::NamespaceOption {
        self.sandbox
            .linux
            .as_ref()
            .and_then(|linux| linux.security_context.as_ref()?.namespace_options.clone())
            .unwrap_or_default()
    }

    /// They let either agent judge the container and stop it, even when its spec is gone.
    fn annotations(&self) -> BTreeMap<String, String> {
        let container = self.container;
        let annotations = [
            (labels::HASH, Some(labels::container_hash(&container.name, &container.image))),
            (labels::RESTART_COUNT, Some(self.attempt.to_string())),
            (labels::TERMINATION_MESSAGE_PATH, Some(container.termination_message_path().into())),
            (labels::TERMINATION_MESSAGE_POLICY, Some(format!("{:?}", container.termination_message_policy))),
            (labels::TERMINATION_GRACE, Some(self.pod.spec_grace_seconds().to_string())),
            (labels::PRE_STOP, container.lifecycle.pre_stop.as_ref().map(|hook| json!(hook).to_string())),
            (labels::PORTS, (!container.ports.is_empty()).then(|| json!(container.ports).to_string())),
            (labels::BACK_OFF, (!self.back_off.is_zero()).then(|| self.back_off.as_secs().to_string())),
        ];
        annotations.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
    }
}
