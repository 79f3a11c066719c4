//! Generates a container's CRI configuration.

use std::collections::BTreeMap;

use serde_json::json;

use super::container_inputs::ContainerInputs;
use super::{Error, environment, expand, mounts, sandbox, security_context};
use crate::resources::ContainerContext;
use crate::runtime::{cri, labels};

impl ContainerInputs<'_> {
    /// Returns the configuration. It also prepares the files that the container mounts, and allocates its devices.
    pub async fn build(&self) -> Result<cri::ContainerConfig, Error> {
        let container = self.container;
        let security_context = security_context::of_container(self)?;
        let variables = environment::of_container(self).await?;
        let expanded = |words: &[String]| {
            words.iter().map(|word| expand(word, |name| environment::lookup(&variables, name))).collect()
        };
        let resources = self.generator.resource_calculator.container(self.pod, self.role, container);
        let mut config = cri::ContainerConfig {
            metadata: Some(cri::ContainerMetadata { name: container.name.clone(), attempt: self.attempt }),
            image: Some(cri::ImageSpec {
                image: self.image.id.clone(),
                user_specified_image: container.image.clone(),
                ..Default::default()
            }),
            command: expanded(&container.command),
            args: expanded(&container.args),
            working_dir: container.working_dir.clone(),
            mounts: mounts::prepare(self, &variables).await?,
            devices: mounts::block_devices(self)?,
            envs: variables.into_iter().map(|(name, value)| cri::KeyValue { key: name, value }).collect(),
            labels: sandbox::pod_labels(self.pod)
                .into_iter()
                .chain([(labels::CONTAINER_NAME.into(), container.name.clone())])
                .collect(),
            annotations: self.annotations(),
            log_path: format!("{}/{}.log", container.name, self.attempt),
            stdin: container.stdin,
            stdin_once: container.stdin_once,
            tty: container.tty,
            linux: Some(cri::LinuxContainerConfig {
                resources: Some(resources),
                security_context: Some(security_context),
            }),
            ..Default::default()
        };
        let context = ContainerContext { pod: self.pod, container, runtime_health: &self.generator.runtime_health };
        let apply = self.generator.resource_managers.apply_to_container(context, &mut config);
        self.cancel.run_until_cancelled(apply).await.ok_or(Error::Cancelled)?.map_err(Error::ResourceManager)?;
        Ok(config)
    }

    /// These annotations let keelet or the kubelet compare the container with its spec, and stop it when the spec is
    /// gone.
    fn annotations(&self) -> BTreeMap<String, String> {
        let container = self.container;
        let annotations = [
            (labels::HASH, Some(labels::container_hash(&container.name, &container.image))),
            (labels::RESTART_COUNT, Some(self.attempt.to_string())),
            (labels::TERMINATION_MESSAGE_PATH, Some(container.termination_message_path().into())),
            (labels::TERMINATION_MESSAGE_POLICY, Some(format!("{:?}", container.termination_message_policy))),
            (labels::TERMINATION_GRACE, Some(self.pod.termination_grace_period_seconds().to_string())),
            (labels::PRE_STOP, container.lifecycle.pre_stop.as_ref().map(|hook| json!(hook).to_string())),
            (labels::PORTS, (!container.ports.is_empty()).then(|| json!(container.ports).to_string())),
            (labels::BACK_OFF, (!self.back_off.is_zero()).then(|| self.back_off.as_secs().to_string())),
        ];
        annotations.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
    }
}
