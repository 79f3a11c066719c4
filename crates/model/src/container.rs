//! A container of a pod, with its probes and hooks.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::{ContainerSecurity, FieldRef, NameValue, Reference, Requirements, ResourceFieldRef, RestartPolicy};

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
    pub env_from: Vec<EnvFrom>,
    pub ports: Vec<Port>,
    pub resources: Requirements,
    resize_policy: Vec<ResizePolicy>,
    pub volume_mounts: Vec<VolumeMount>,
    pub volume_devices: Vec<VolumeDevice>,
    pub security_context: ContainerSecurity,
    pub startup_probe: Option<Box<Probe>>,
    pub liveness_probe: Option<Box<Probe>>,
    pub readiness_probe: Option<Box<Probe>>,
    pub lifecycle: Lifecycle,
    pub restart_policy: Option<RestartPolicy>,
    termination_message_path: String,
    pub termination_message_policy: MessagePolicy,
    pub stdin: bool,
    pub stdin_once: bool,
    pub tty: bool,
    /// The container whose processes an ephemeral one sees.
    pub target_container_name: String,

    pub restart_policy_rules: Vec<IgnoredAny>,
}

impl Container {
    /// Only init containers can be sidecars.
    pub(super) fn is_sidecar(&self) -> bool {
        self.restart_policy == Some(RestartPolicy::Always)
    }

    pub fn volume_names(&self) -> impl Iterator<Item = &String> {
        self.volume_mounts.iter().map(|mount| &mount.name).chain(self.volume_devices.iter().map(|device| &device.name))
    }

    pub fn restarts_to_resize(&self, resource: &str) -> bool {
        self.resize_policy.iter().any(|one| one.resource_name == resource && one.restart_policy == "RestartContainer")
    }

    pub fn termination_message_path(&self) -> &str {
        if self.termination_message_path.is_empty() { "/dev/termination-log" } else { &self.termination_message_path }
    }

    pub fn port_number(&self, port: &PortRef) -> Result<u16, String> {
        let number = match port {
            PortRef::Number(number) => Some(*number),
            PortRef::Name(name) => {
                self.ports.iter().find(|port| port.name == *name).map(|port| port.container_port).or(name.parse().ok())
            }
        };
        number
            .filter(|number| *number > 0)
            .ok_or_else(|| format!("container {} has no port {}", self.name, serde_json::json!(port)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResizePolicy {
    resource_name: String,
    restart_policy: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum PullPolicy {
    /// `Always` for the tag `latest`, else `IfNotPresent`. Only static pods leave it open.
    #[default]
    #[serde(rename = "")]
    ByTag,
    Always,
    IfNotPresent,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum MessagePolicy {
    #[default]
    #[serde(alias = "")]
    File,
    FallbackToLogsOnError,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    pub container_port: u16,
    pub host_port: u16,
    #[serde(rename = "hostIP")]
    pub host_ip: String,
    pub protocol: Protocol,
}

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

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvVar {
    pub name: String,
    pub value: String,
    pub value_from: Option<Box<EnvSource>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum EnvSource {
    #[serde(rename = "fieldRef")]
    Field(FieldRef),
    #[serde(rename = "resourceFieldRef")]
    Resource(ResourceFieldRef),
    #[serde(rename = "configMapKeyRef")]
    ConfigMapKey(KeyRef),
    #[serde(rename = "secretKeyRef")]
    SecretKey(KeyRef),
    #[serde(rename = "fileKeyRef")]
    FileKey(IgnoredAny),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KeyRef {
    pub name: String,
    pub key: String,
    pub optional: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvFrom {
    pub prefix: String,
    pub config_map_ref: Option<Reference>,
    pub secret_ref: Option<Reference>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub mount_path: String,
    pub sub_path: String,
    pub sub_path_expr: String,
    pub read_only: bool,
    pub recursive_read_only: RecursiveReadOnly,
    pub mount_propagation: Propagation,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeDevice {
    pub name: String,
    pub device_path: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum RecursiveReadOnly {
    #[default]
    Disabled,
    IfPossible,
    Enabled,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Propagation {
    #[default]
    None,
    HostToContainer,
    Bidirectional,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    pub post_start: Option<Box<Handler>>,
    pub pre_stop: Option<Box<Handler>>,
    pub stop_signal: Option<IgnoredAny>,
}

/// In its counts and times, 0 stands for the default.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    #[serde(flatten)]
    pub handler: Handler,
    #[serde(default)]
    pub initial_delay_seconds: u32,
    #[serde(default)]
    timeout_seconds: u32,
    #[serde(default)]
    period_seconds: u32,
    #[serde(default)]
    success_threshold: u32,
    #[serde(default)]
    failure_threshold: u32,
    pub termination_grace_period_seconds: Option<i64>,
}

impl Probe {
    pub fn timeout_seconds(&self) -> u32 {
        self.timeout_seconds.max(1)
    }

    pub fn period_seconds(&self) -> u32 {
        if self.period_seconds == 0 { 10 } else { self.period_seconds }
    }

    /// How many results of this kind in a row make a verdict.
    pub fn threshold(&self, success: bool) -> u32 {
        match (success, self.failure_threshold) {
            (true, _) => self.success_threshold.max(1),
            (false, 0) => 3,
            (false, given) => given,
        }
    }
}

/// What a probe or a hook does.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Handler {
    Exec {
        #[serde(default)]
        command: Vec<String>,
    },
    HttpGet(HttpGet),
    TcpSocket {
        #[serde(default)]
        host: String,
        port: PortRef,
    },
    Grpc {
        port: u16,
        #[serde(default)]
        service: String,
    },
    Sleep {
        #[serde(default)]
        seconds: i64,
    },
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HttpGet {
    #[serde(default)]
    pub scheme: Scheme,
    #[serde(default)]
    pub host: String,
    pub port: PortRef,
    #[serde(default)]
    pub path: String,
    #[serde(default)]
    pub http_headers: Vec<NameValue>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Scheme {
    #[default]
    #[serde(alias = "")]
    Http,
    Https,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged, expecting = "a port's number or name")]
pub enum PortRef {
    Number(u16),
    Name(String),
}
