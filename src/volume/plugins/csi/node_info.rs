//! What the cluster is told of a node's CSI drivers: the CSINode, topology labels and the annotation with their IDs.

use std::collections::BTreeMap;

use http::StatusCode;
use keelet_model::Node;
use serde_json::{Value, json};
use tracing::debug;

use super::client::wire::NodeFacts;
use crate::client;
use crate::client::{ApiClient, Receipt};
use crate::flow_control::BackOff;
use crate::volume::Error;

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";
const IDS_ANNOTATION: &str = "csi.volume.kubernetes.io/nodeid";

#[derive(Clone)]
pub struct NodeInfo {
    pub api: ApiClient,
    pub name: String,
}

impl NodeInfo {
    /// Returns once it exists. The scheduler and the attach/detach controller look for it on every node.
    pub async fn create_csi_node(&self) {
        let mut back_off = BackOff::for_api();
        while let Err(error) = async { self.csi_node(&self.node().await?).await }.await {
            debug!(%error, "cannot create the CSINode yet");
            back_off.wait().await;
        }
    }

    /// Enters a driver, or with `None` removes it. Its labels stay, since volumes' affinities rest on them.
    pub async fn set(&self, driver: &str, facts: Option<&NodeFacts>) -> Result<(), Error> {
        let failed = |error| Error::Api(format!("publish CSI driver {driver}"), error);
        let node = self.node().await.map_err(failed)?;
        let labels = facts.and_then(|facts| facts.topology.clone()).unwrap_or_default().labels;
        if facts.is_some_and(|facts| facts.id.is_empty()) {
            return Err(Error::Invalid("NodeGetInfo returned no node ID".into()));
        }
        if let Some((key, own)) =
            node.meta.labels.iter().find(|(key, own)| labels.get(*key).is_some_and(|it| it != *own))
        {
            return Err(Error::Invalid(format!("the driver's topology contradicts the Node's label {key}={own}")));
        }
        let entry = facts.map(|facts| {
            let mut entry =
                json!({"name": driver, "nodeID": facts.id, "topologyKeys": labels.keys().collect::<Vec<_>>()});
            if facts.max_volumes > 0 {
                entry["allocatable"] = json!({"count": facts.max_volumes.min(i32::MAX.into())});
            }
            entry
        });
        self.annotate(&node, driver, facts, &labels).await.map_err(failed)?;
        self.list(&node, driver, entry).await.map_err(failed)
    }

    async fn annotate(
        &self,
        node: &Node,
        driver: &str,
        facts: Option<&NodeFacts>,
        labels: &BTreeMap<String, String>,
    ) -> Result<(), client::Error> {
        let stored = node.meta.annotations.get(IDS_ANNOTATION);
        let mut ids: BTreeMap<String, String> =
            stored.and_then(|ids| serde_json::from_str(ids).ok()).unwrap_or_default();
        ids.remove(driver);
        ids.extend(facts.map(|facts| (driver.into(), facts.id.clone())));
        let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
        if ids.as_ref() != stored || labels.keys().any(|key| !node.meta.labels.contains_key(key)) {
            let patch = json!({"metadata": {"labels": labels, "annotations": {IDS_ANNOTATION: ids}}});
            self.api.patch::<Receipt>(&format!("/api/v1/nodes/{}/status", self.name), &patch).await?;
        }
        Ok(())
    }

    /// An entry is immutable, so one that differs is removed first.
    async fn list(&self, node: &Node, driver: &str, entry: Option<Value>) -> Result<(), client::Error> {
        let csi_node = self.csi_node(node).await?;
        let stored = csi_node["spec"]["drivers"].as_array().into_iter().flatten().find(|it| it["name"] == driver);
        let essence = |entry: &Value| {
            let keys = entry["topologyKeys"].as_array().cloned().unwrap_or_default();
            (entry["nodeID"].clone(), keys, entry["allocatable"]["count"].clone())
        };
        if stored.map(essence) != entry.as_ref().map(essence) {
            for change in stored.map(|_| json!({"name": driver, "$patch": "delete"})).into_iter().chain(entry) {
                let patch = json!({"spec": {"drivers": [change]}});
                self.api.patch::<Receipt>(&format!("{CSI_NODES}/{}", self.name), &patch).await?;
            }
        }
        Ok(())
    }

    /// A Node that is not there yet counts as an outage.
    async fn node(&self) -> Result<Node, client::Error> {
        self.api.get(&format!("/api/v1/nodes/{}", self.name)).await.map_err(|error| match error {
            _ if error.is(StatusCode::NOT_FOUND) => client::Error::Unreachable(error.to_string()),
            other => other,
        })
    }

    /// One that belongs to an earlier Node of this name is about to be collected, and is made anew.
    async fn csi_node(&self, node: &Node) -> Result<Value, client::Error> {
        let path = format!("{CSI_NODES}/{}", self.name);
        match self.api.get::<Value>(&path).await {
            Ok(found) if found["metadata"]["ownerReferences"][0]["uid"] == node.meta.uid => return Ok(found),
            Ok(found) => self.api.delete(&path, found["metadata"]["uid"].as_str().unwrap_or_default()).await?,
            Err(error) if error.is(StatusCode::NOT_FOUND) => {}
            Err(error) => return Err(error),
        }
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": node.meta.uid});
        let new = json!({"metadata": {"name": self.name, "ownerReferences": [owner]}, "spec": {"drivers": []}});
        match self.api.create(CSI_NODES, &new).await {
            Err(error) if error.is(StatusCode::CONFLICT) => self.api.get(&path).await,
            other => other,
        }
    }
}
