//! A Pod.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{
    Affinity, Container, Meta, PodSecurity, Requirements, ResourceList, Toleration, Unknown, Volume, document, seconds,
};

pub const SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";
pub const SEEN_ANNOTATION: &str = "kubernetes.io/config.seen";
/// Holds a static pod's UID.
pub const HASH_ANNOTATION: &str = "kubernetes.io/config.hash";
/// Marks a mirror pod, and repeats its static pod's UID.
pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

pub const CRITICAL_PRIORITY: i32 = 2_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    #[default]
    Api,
    File,
    Http,
}

impl Source {
    pub const ALL: [Self; 3] = [Self::Api, Self::File, Self::Http];

    pub fn name(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::File => "file",
            Self::Http => "http",
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: PodSpec,
    /// As the API server has it.
    pub status: PodStatus,
    #[serde(skip)]
    pub source: Source,
    /// Set for a static pod whose manifest has no `metadata.uid`.
    #[serde(skip)]
    pub has_derived_uid: bool,
    /// Set if `spec` holds the sizes that its containers were given, and the API server has others.
    #[serde(skip)]
    pub pending_resize: Option<PendingResize>,
    /// What a later API server has admitted, and keelet does not know.
    #[serde(skip)]
    pub unknown: Vec<Unknown>,
    /// The whole of `metadata` and `spec`, for `/pods` and for mirror pods.
    #[serde(skip)]
    json: Option<Arc<RawValue>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
    pub ephemeral_containers: Vec<Container>,
    pub volumes: Vec<Volume>,
    pub restart_policy: RestartPolicy,
    pub termination_grace_period_seconds: Option<i64>,
    pub active_deadline_seconds: Option<i64>,
    pub readiness_gates: Vec<ReadinessGate>,
    pub runtime_class_name: String,
    pub service_account_name: String,
    pub image_pull_secrets: Vec<Reference>,
    pub enable_service_links: Option<bool>,

    pub host_network: bool,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    pub host_users: Option<bool>,
    pub share_process_namespace: bool,
    pub security_context: PodSecurity,

    pub hostname: String,
    pub subdomain: String,
    #[serde(rename = "setHostnameAsFQDN")]
    pub set_hostname_as_fqdn: bool,
    pub host_aliases: Vec<HostAlias>,
    pub dns_policy: DnsPolicy,
    pub dns_config: DnsConfig,

    pub node_name: String,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Affinity,
    pub tolerations: Vec<Toleration>,
    pub priority: i32,
    pub priority_class_name: String,
    pub os: Option<Reference>,
    pub resources: Requirements,
    pub overhead: ResourceList,

    pub resource_claims: Vec<IgnoredAny>,
    pub hostname_override: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum RestartPolicy {
    #[default]
    #[serde(alias = "")]
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum DnsPolicy {
    #[default]
    #[serde(alias = "")]
    ClusterFirst,
    ClusterFirstWithHostNet,
    Default,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DnsConfig {
    pub nameservers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<NameValue>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, serde::Serialize)]
#[serde(default)]
pub struct NameValue {
    pub name: String,
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HostAlias {
    pub ip: String,
    pub hostnames: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReadinessGate {
    pub condition_type: String,
}

/// Why a pod does not get the sizes that it asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingResize {
    /// Else it is only deferred.
    pub is_infeasible: bool,
    pub message: String,
}

/// Names another object in the pod's namespace.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub name: String,
    pub optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Init,
    /// An init container that keeps running.
    Sidecar,
    Main,
    Ephemeral,
}

impl Pod {
    pub fn from_json(mut json: Value, source: Source) -> Result<Self, document::Error> {
        document::drop_nulls(&mut json);
        let (pod, _) = document::interpret::<Self>(&json)?;
        if let Some(metadata) = json.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        json.as_object_mut().map(|fields| fields.remove("status"));
        // A clone's lists have no spare capacity, which would be most of a small pod.
        Ok(Self { source, json: serde_json::value::to_raw_value(&json).ok().map(Arc::from), ..pod.clone() })
    }

    /// The object as its source gave it, without a status.
    pub fn to_json(&self) -> Value {
        self.json.as_ref().and_then(|raw| raw.get().parse().ok()).unwrap_or_default()
    }

    pub fn api_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.meta.namespace, self.meta.name)
    }

    /// Unique among running pods, while the UID is unique for ever.
    pub fn full_name(&self) -> (&str, &str) {
        (&self.meta.namespace, &self.meta.name)
    }

    pub fn is_static(&self) -> bool {
        self.source != Source::Api
    }

    /// The UID of the static pod that this one stands for in the API.
    pub fn mirror_of(&self) -> Option<&str> {
        self.meta.annotations.get(MIRROR_ANNOTATION).map(String::as_str)
    }

    pub fn is_critical(&self) -> bool {
        self.is_static() || self.spec.priority >= CRITICAL_PRIORITY
    }

    pub fn has_own_users(&self) -> bool {
        self.spec.host_users == Some(false)
    }

    /// Every container, in the order in which they start.
    pub fn containers(&self) -> impl DoubleEndedIterator<Item = (Role, &Container)> {
        let init = self
            .spec
            .init_containers
            .iter()
            .map(|one| (if one.is_sidecar() { Role::Sidecar } else { Role::Init }, one));
        let main = self.spec.containers.iter().map(|one| (Role::Main, one));
        init.chain(main).chain(self.spec.ephemeral_containers.iter().map(|one| (Role::Ephemeral, one)))
    }

    pub fn container(&self, name: &str) -> Option<(Role, &Container)> {
        self.containers().find(|(_, container)| container.name == name)
    }

    pub fn spec_grace_seconds(&self) -> i64 {
        self.spec.termination_grace_period_seconds.unwrap_or(30)
    }

    /// How long its containers have to end.
    pub fn grace(&self) -> Duration {
        seconds(self.meta.deletion_grace_period_seconds.unwrap_or(self.spec_grace_seconds()).max(1))
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.meta.namespace, self.meta.name)
    }
}

/// Questions to a pod's status.
pub trait StatusExt {
    fn is_terminal(&self) -> bool;
    fn holds(&self, condition: &str) -> bool;
    fn containers(&self) -> impl Iterator<Item = &ContainerStatus>;

    fn container(&self, name: &str) -> Option<&ContainerStatus> {
        self.containers().find(|status| status.name == name)
    }
}

impl StatusExt for PodStatus {
    fn is_terminal(&self) -> bool {
        matches!(self.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    fn holds(&self, condition: &str) -> bool {
        self.conditions.iter().flatten().any(|found| found.type_ == condition && found.status == "True")
    }

    fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        [&self.init_container_statuses, &self.container_statuses, &self.ephemeral_container_statuses]
            .into_iter()
            .flatten()
            .flatten()
    }
}

#[cfg(any(test, feature = "samples"))]
impl Pod {
    /// A pod whose spec is this YAML.
    pub fn sample(spec: &str) -> Self {
        let spec = document::parse(spec.as_bytes()).unwrap();
        let metadata = serde_json::json!({"name": "p", "namespace": "ns", "uid": "u"});
        Self::from_json(serde_json::json!({"metadata": metadata, "spec": spec}), Source::Api).unwrap()
    }
}
