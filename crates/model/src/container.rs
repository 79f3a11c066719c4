//! A container of a pod, with its ports and mounts.

use serde::{Deserialize, Serialize};

use crate::{
    ContainerRestartRule, EnvFromSource, EnvVar, EnvVarSource, Lifecycle, PortNumberOrName, Probe,
    ResourceRequirements, RestartAction, SecurityContext,
};

/// An init, regular or ephemeral container.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub image_pull_policy: PullPolicy,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_dir: String,
    pub env: Vec<EnvVar>,
    pub env_from: Vec<EnvFromSource>,
    pub ports: Vec<ContainerPort>,
    pub resources: ResourceRequirements,
    resize_policy: Vec<ContainerResizePolicy>,
    pub volume_mounts: Vec<VolumeMount>,
    pub volume_devices: Vec<VolumeDevice>,
    pub security_context: SecurityContext,
    pub startup_probe: Option<Box<Probe>>,
    pub liveness_probe: Option<Box<Probe>>,
    pub readiness_probe: Option<Box<Probe>>,
    pub lifecycle: Lifecycle,
    pub restart_policy: Option<RestartPolicy>,
    pub restart_policy_rules: Vec<ContainerRestartRule>,
    termination_message_path: String,
    pub termination_message_policy: TerminationMessagePolicy,
    pub stdin: bool,
    pub stdin_once: bool,
    pub tty: bool,
    /// An ephemeral container shares the PID namespace of the container with this name.
    pub target_container_name: String,
}

/// A probe or a hook names a port that its container does not have.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("container {container} has no port {}", serde_json::json!(self.port))]
pub struct UnknownPortError {
    container: String,
    port: PortNumberOrName,
}

impl Container {
    /// Call this only for an init container, since no other container can be a sidecar.
    pub(super) fn is_sidecar(&self) -> bool {
        self.restart_policy == Some(RestartPolicy::Always)
    }

    /// Returns the names of the volumes that the container uses: as mounts, as block devices, or for its variables.
    pub fn volume_names(&self) -> impl Iterator<Item = &String> {
        let of_variables = self.env.iter().filter_map(|variable| match variable.value_from.as_deref()? {
            EnvVarSource::FileKey(file) => Some(&file.volume_name),
            _ => None,
        });
        let mounts = self.volume_mounts.iter().map(|mount| &mount.name);
        mounts.chain(self.volume_devices.iter().map(|device| &device.name)).chain(of_variables)
    }

    /// Returns the action of the first restart rule that matches.
    pub fn restart_action(&self, exit_code: i32) -> Option<RestartAction> {
        self.restart_policy_rules.iter().find(|rule| rule.matches(exit_code)).map(|rule| rule.action)
    }

    /// Whether `resizePolicy` requires a restart when this resource changes.
    pub fn restarts_to_resize(&self, resource: &str) -> bool {
        self.resize_policy
            .iter()
            .any(|policy| policy.resource_name == resource && policy.restart_policy == "RestartContainer")
    }

    pub fn termination_message_path(&self) -> &str {
        if self.termination_message_path.is_empty() { "/dev/termination-log" } else { &self.termination_message_path }
    }

    /// Resolves the port of a probe or a hook. A name that no port has may still be a number in quotes.
    pub fn port_number(&self, port: &PortNumberOrName) -> Result<u16, UnknownPortError> {
        let number = match port {
            PortNumberOrName::Number(number) => Some(*number),
            PortNumberOrName::Name(name) => {
                self.ports.iter().find(|port| port.name == *name).map(|port| port.container_port).or(name.parse().ok())
            }
        };
        number
            .filter(|number| *number > 0)
            .ok_or_else(|| UnknownPortError { container: self.name.clone(), port: port.clone() })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerResizePolicy {
    resource_name: String,
    restart_policy: String,
}

/// A container's `imagePullPolicy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum PullPolicy {
    /// No policy is set, which means `Always` for the tag `latest` and `IfNotPresent` otherwise. Only static pods have
    /// this value, because the API server sets a default for all others.
    #[default]
    #[serde(rename = "")]
    ByTag,
    Always,
    IfNotPresent,
    Never,
}

/// Says where a container's termination message is read from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum TerminationMessagePolicy {
    #[default]
    #[serde(alias = "")]
    File,
    FallbackToLogsOnError,
}

/// An entry of a container's `ports`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub container_port: u16,
    pub host_port: u16,
    #[serde(rename = "hostIP")]
    pub host_ip: String,
    pub protocol: Protocol,
}

/// The transport protocol of a container's or a Service's port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    #[serde(alias = "")]
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// Returns the protocol's number in an IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    pub fn lowercase(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

/// Mounts a volume of the pod in a container.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub mount_path: String,
    pub sub_path: String,
    pub sub_path_expr: String,
    pub read_only: bool,
    pub recursive_read_only: RecursiveReadOnly,
    pub mount_propagation: MountPropagationMode,
}

/// Maps a raw block volume of the pod into a container.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeDevice {
    pub name: String,
    pub device_path: String,
}

/// Says whether the mounts below a read-only mount are read-only too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum RecursiveReadOnly {
    #[default]
    Disabled,
    IfPossible,
    Enabled,
}

/// Says in which directions new mounts pass between the host and a container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum MountPropagationMode {
    #[default]
    None,
    HostToContainer,
    Bidirectional,
}

/// The `restartPolicy` of a pod or of a container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum RestartPolicy {
    #[default]
    #[serde(alias = "")]
    Always,
    OnFailure,
    Never,
}

/// The part that a container plays in its pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContainerType {
    Init,
    /// An init container that keeps running.
    Sidecar,
    /// An entry of `spec.containers`.
    Main,
    Ephemeral,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_port_is_named_as_the_spec_writes_it() {
        let container = Container { name: "c".into(), ..Container::default() };
        let error = |port| container.port_number(&port).unwrap_err().to_string();
        assert_eq!(error(PortNumberOrName::Name("web".into())), "container c has no port \"web\"");
        assert_eq!(error(PortNumberOrName::Number(0)), "container c has no port 0");
    }
}
