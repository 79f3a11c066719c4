//! The Pod object and its spec.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::PodStatus;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{
    Affinity, Container, ContainerType, ImageVolumeSource, LocalObjectReference, NameValue, ObjectMeta,
    PodSecurityContext, ResourceList, ResourceRequirements, RestartAction, RestartPolicy, Taint, Toleration,
    UnknownContent, Volume, VolumeSource, document, seconds,
};

/// Holds the [`PodSource`] of a pod.
pub const CONFIG_SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";
/// Holds the time when the node first saw the pod.
pub const CONFIG_SEEN_ANNOTATION: &str = "kubernetes.io/config.seen";
/// Holds a static pod's UID.
pub const CONFIG_HASH_ANNOTATION: &str = "kubernetes.io/config.hash";
/// Marks a mirror pod, and repeats its static pod's UID.
pub const CONFIG_MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// The priority of `system-cluster-critical`. A pod with this priority or a higher one is critical.
pub const SYSTEM_CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// Where a pod comes from: the API server, `staticPodPath` or `staticPodURL`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodSource {
    #[default]
    Api,
    File,
    Http,
}

impl PodSource {
    pub const ALL: [Self; 3] = [Self::Api, Self::File, Self::Http];

    pub fn name(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::File => "file",
            Self::Http => "http",
        }
    }
}

/// A pod as its source gave it, with what keelet noted while reading and admitting it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    #[serde(rename = "metadata")]
    pub meta: ObjectMeta,
    pub spec: PodSpec,
    /// The status as the API server has it, which may be older than the node's.
    pub status: PodStatus,
    #[serde(skip)]
    pub source: PodSource,
    /// This is set for a static pod whose manifest has no `metadata.uid`.
    #[serde(skip)]
    pub has_derived_uid: bool,
    /// This is set while `spec` holds the allocated resources, and the API server's spec asks for others.
    #[serde(skip)]
    pub pending_resize: Option<PendingResize>,
    /// Lists what a newer API server has admitted and keelet does not know.
    #[serde(skip)]
    pub unknown: Vec<UnknownContent>,
    /// Keeps all of `metadata` and `spec`, for `/pods` and for mirror pods.
    #[serde(skip)]
    json: Option<Arc<RawValue>>,
}

/// The fields of a pod's spec that a node acts on, or has to reject.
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
    pub readiness_gates: Vec<PodReadinessGate>,
    pub runtime_class_name: String,
    pub service_account_name: String,
    pub image_pull_secrets: Vec<LocalObjectReference>,
    pub enable_service_links: Option<bool>,

    pub host_network: bool,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    pub host_users: Option<bool>,
    pub share_process_namespace: bool,
    pub security_context: PodSecurityContext,

    pub hostname: String,
    pub hostname_override: Option<String>,
    pub subdomain: String,
    #[serde(rename = "setHostnameAsFQDN")]
    pub set_hostname_as_fqdn: bool,
    pub host_aliases: Vec<HostAlias>,
    pub dns_policy: DnsPolicy,
    pub dns_config: PodDnsConfig,

    pub node_name: String,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Affinity,
    pub tolerations: Vec<Toleration>,
    pub priority: i32,
    pub priority_class_name: String,
    pub os: Option<LocalObjectReference>,
    pub resources: ResourceRequirements,
    pub overhead: ResourceList,
    pub resource_claims: Vec<PodResourceClaim>,
}

/// An entry of a pod's `spec.resourceClaims`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodResourceClaim {
    pub name: String,
    pub resource_claim_name: Option<String>,
    pub resource_claim_template_name: Option<String>,
}

/// Says where the base of a pod's `resolv.conf` comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum DnsPolicy {
    #[default]
    #[serde(alias = "")]
    ClusterFirst,
    ClusterFirstWithHostNet,
    Default,
    None,
}

/// Additions to the `resolv.conf` that the DNS policy gives.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodDnsConfig {
    pub nameservers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<NameValue>,
}

/// An extra line for a pod's `/etc/hosts`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HostAlias {
    pub ip: String,
    pub hostnames: Vec<String>,
}

/// Names a condition that has to be true before the pod is ready.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodReadinessGate {
    pub condition_type: String,
}

/// The reason why a pod does not get the resources that a resize asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingResize {
    /// If this is false, the resize is only deferred.
    pub is_infeasible: bool,
    /// The cause as a metric's label. A status does not record it.
    pub infeasible_reason: Option<&'static str>,
    pub message: String,
}

impl Pod {
    /// Reads a pod, and ignores fields that the model does not have. [`Self::from_api`] also records those.
    pub fn from_json(mut json: Value, source: PodSource) -> Result<Self, document::Error> {
        document::drop_nulls(&mut json);
        let pod = document::deserialize::<Self>(&json)?;
        if let Some(metadata) = json.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        if let Some(fields) = json.as_object_mut() {
            fields.remove("status");
        }
        // Cloning drops the spare capacity of the lists, which would be most of a small pod's memory.
        Ok(Self { source, json: serde_json::value::to_raw_value(&json).ok().map(Arc::from), ..pod.clone() })
    }

    /// Returns the object as its source gave it, without a status.
    pub fn to_json(&self) -> Value {
        self.json.as_ref().and_then(|raw| raw.get().parse().ok()).unwrap_or_default()
    }

    pub fn api_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.meta.namespace, self.meta.name)
    }

    /// Returns the namespace and the name. Unlike the UID, a later pod may reuse them.
    pub fn full_name(&self) -> (&str, &str) {
        (&self.meta.namespace, &self.meta.name)
    }

    pub fn is_static(&self) -> bool {
        self.source != PodSource::Api
    }

    /// For a mirror pod, returns the UID of its static pod.
    pub fn mirror_of(&self) -> Option<&str> {
        self.meta.annotations.get(CONFIG_MIRROR_ANNOTATION).map(String::as_str)
    }

    /// Whether the pod is static or has a system-critical priority.
    pub fn is_critical(&self) -> bool {
        self.is_static() || self.spec.priority >= SYSTEM_CRITICAL_PRIORITY
    }

    /// Whether the pod runs in a user namespace of its own.
    pub fn has_user_namespace(&self) -> bool {
        self.spec.host_users == Some(false)
    }

    /// Returns every container, in the order in which they start.
    pub fn containers(&self) -> impl DoubleEndedIterator<Item = (ContainerType, &Container)> {
        let init = self.spec.init_containers.iter().map(|container| {
            (if container.is_sidecar() { ContainerType::Sidecar } else { ContainerType::Init }, container)
        });
        let main = self.spec.containers.iter().map(|container| (ContainerType::Main, container));
        init.chain(main)
            .chain(self.spec.ephemeral_containers.iter().map(|container| (ContainerType::Ephemeral, container)))
    }

    pub fn container(&self, name: &str) -> Option<(ContainerType, &Container)> {
        self.containers().find(|(_, container)| container.name == name)
    }

    /// Returns the container's own restart policy, or else the pod's.
    pub fn restart_policy_of(&self, container: &Container) -> RestartPolicy {
        container.restart_policy.unwrap_or(self.spec.restart_policy)
    }

    /// Whether a rule or the restart policy starts the container again after this exit.
    pub fn restarts_after(&self, container: &Container, exit_code: i32) -> bool {
        let by_policy = match self.restart_policy_of(container) {
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => exit_code != 0,
            RestartPolicy::Never => false,
        };
        by_policy || container.restart_action(exit_code).is_some()
    }

    /// Whether any container has a rule that restarts the whole pod.
    pub fn can_restart_all_containers(&self) -> bool {
        let mut rules = self.containers().flat_map(|(_, container)| &container.restart_policy_rules);
        rules.any(|rule| rule.action == RestartAction::RestartAllContainers)
    }

    /// Returns the source of the volume with this name, if that is an image.
    pub fn image_volume(&self, name: &str) -> Option<&ImageVolumeSource> {
        match &self.spec.volumes.iter().find(|volume| volume.name == name)?.source {
            VolumeSource::Image(image) => Some(image),
            _ => None,
        }
    }

    /// Returns the images of the containers and of the volumes.
    pub fn images(&self) -> impl Iterator<Item = &String> {
        let of_volumes =
            self.spec.volumes.iter().filter_map(|volume| Some(&self.image_volume(&volume.name)?.reference));
        self.containers().map(|(_, container)| &container.image).chain(of_volumes)
    }

    /// Returns `terminationGracePeriodSeconds`, or its default.
    pub fn termination_grace_period_seconds(&self) -> i64 {
        self.spec.termination_grace_period_seconds.unwrap_or(30)
    }

    /// Returns how long the containers have to stop, at least a second. A deletion's grace period overrides the spec's.
    pub fn grace_period(&self) -> Duration {
        seconds(self.meta.deletion_grace_period_seconds.unwrap_or(self.termination_grace_period_seconds()).max(1))
    }

    /// Whether both `nodeSelector` and the required node affinity match this node.
    pub fn matches_node(&self, node_name: &str, labels: &BTreeMap<String, String>) -> bool {
        self.spec.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.spec.affinity.matches(node_name, labels)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.spec.tolerations.iter().any(|toleration| toleration.tolerates(taint))
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.meta.namespace, self.meta.name)
    }
}

#[cfg(any(test, feature = "samples"))]
impl Pod {
    /// Builds a pod for a test from the YAML of its spec.
    pub fn sample(spec: &str) -> Self {
        let spec = document::parse(spec.as_bytes()).unwrap();
        let metadata = serde_json::json!({"name": "p", "namespace": "ns", "uid": "u"});
        Self::from_json(serde_json::json!({"metadata": metadata, "spec": spec}), PodSource::Api).unwrap()
    }
}
