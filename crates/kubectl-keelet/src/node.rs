//! What the commands need to know of a Node, and of the configuration that its keelet reports there.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::arguments::Nodes;
use crate::cluster::Cluster;

pub const NODES: &str = "/api/v1/nodes";
/// Names the ConfigMap that a node is to run on.
pub const CONFIG_LABEL: &str = "keelet.io/config";
/// Names the ConfigMap that a node had before a roll-out. It is empty for the node's own files.
pub const PREVIOUS_CONFIG_LABEL: &str = "keelet.io/previous-config";
const CONFIG_STATUS_ANNOTATION: &str = "keelet.io/config-status";

/// It keeps little, because a command may hold thousands.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "NodeObject")]
pub struct Node {
    pub name: String,
    pub resource_version: u64,
    pub kubelet_version: String,
    pub ready: Condition,
    pub config_label: Option<String>,
    pub previous_config_label: Option<String>,
    /// This is `None` unless the node runs keelet with `--dynamic-config-dir`.
    pub config: Option<ConfigStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

/// A reference of `None` stands for the node's own files.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigStatus {
    pub assigned: Option<ConfigMapReference>,
    pub active: Option<ConfigMapReference>,
    pub last_known_good: Option<ConfigMapReference>,
    pub warnings: Vec<String>,
    /// The Node's `KubeletConfigOk`.
    #[serde(skip)]
    pub condition: Condition,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigMapReference {
    pub name: String,
    /// It is empty if the node could not read the ConfigMap.
    pub resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub deletion_timestamp: Option<String>,
}

/// Any object, of which only the metadata is read.
#[derive(Deserialize)]
pub struct PartialObject {
    pub metadata: ObjectMeta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeObject {
    metadata: ObjectMeta,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    node_info: NodeSystemInfo,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSystemInfo {
    kubelet_version: String,
}

impl From<NodeObject> for Node {
    fn from(NodeObject { mut metadata, status }: NodeObject) -> Self {
        let condition = |kind| status.conditions.iter().find(|condition| condition.r#type == kind).cloned();
        let annotation = metadata.annotations.get(CONFIG_STATUS_ANNOTATION);
        let config = annotation.and_then(|json| serde_json::from_str(json).ok()).zip(condition("KubeletConfigOk"));
        let mut node = Self {
            resource_version: metadata.resource_version.parse().unwrap_or_default(),
            ready: condition("Ready").unwrap_or_default(),
            config_label: metadata.labels.remove(CONFIG_LABEL),
            previous_config_label: metadata.labels.remove(PREVIOUS_CONFIG_LABEL),
            config: None,
            kubelet_version: status.node_info.kubelet_version,
            name: metadata.name,
        };
        // A kubelet that has returned leaves keelet's last report on the Node.
        node.config =
            config.filter(|_| node.runs_keelet()).map(|(config, condition)| ConfigStatus { condition, ..config });
        node
    }
}

impl Node {
    /// Returns the nodes in the order of their names. Each name must be that of a Node which the selector takes.
    pub async fn select(cluster: &Cluster, Nodes { names, selector }: &Nodes) -> Result<Vec<Self>> {
        let mut nodes = match &names[..] {
            [name] if selector.is_none() => vec![Self::get(cluster, name).await?],
            _ => Self::list(cluster, selector.as_deref()).await?,
        };
        nodes.retain(|node| names.is_empty() || names.contains(&node.name));
        for name in names {
            let among = if selector.is_some() { " with those labels" } else { "" };
            ensure!(nodes.iter().any(|node| node.name == *name), "there is no Node {name}{among}");
        }
        Ok(nodes)
    }

    pub async fn list(cluster: &Cluster, selector: Option<&str>) -> Result<Vec<Self>> {
        let nodes = cluster.list(NODES, &[("labelSelector", selector.unwrap_or_default())]).await?.items;
        ensure!(
            !nodes.is_empty(),
            "there is no Node{}",
            selector.map(|labels| format!(" with {labels}")).unwrap_or_default()
        );
        Ok(nodes)
    }

    pub async fn get(cluster: &Cluster, name: &str) -> Result<Self> {
        cluster.get(&format!("{NODES}/{name}")).await
    }

    pub fn runs_keelet(&self) -> bool {
        self.kubelet_version.contains("+keelet")
    }

    pub fn agent(&self) -> &'static str {
        if self.runs_keelet() { "keelet" } else { "kubelet" }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.status == "True"
    }

    /// Whether its keelet is worth asking. One that has stopped reporting would only make the command wait.
    pub fn can_be_asked(&self) -> bool {
        self.runs_keelet() && ["True", "False"].contains(&self.ready.status.as_str())
    }
}

/// Returns the ConfigMap's name, or `None` for a node's own files.
pub fn name_of(reference: &Option<ConfigMapReference>) -> Option<&str> {
    Some(&reference.as_ref()?.name)
}
