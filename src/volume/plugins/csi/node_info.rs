//! Tells the cluster of a node's CSI drivers, through the CSINode, topology labels and the annotation with their IDs.

use std::collections::BTreeMap;

use http::StatusCode;
use k8s_openapi::api::core::v1 as core_v1;
use k8s_openapi::api::storage::v1 as storage_v1;
use keelet_model::{MIGRATED_PLUGINS, Node};
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::debug;

use super::error::CsiError;
use super::proto;
use crate::client;
use crate::client::{ApiClient, PartialObjectMetadata, resource_path};
use crate::flow_control::BackOff;
use crate::volume::error::Error;

const IDS_ANNOTATION: &str = "csi.volume.kubernetes.io/nodeid";
/// The scheduler and the attach/detach controller treat an old cloud volume as a CSI one only where this lists its kind.
const MIGRATED_ANNOTATION: &str = "storage.alpha.kubernetes.io/migrated-plugins";

/// Writes the CSINode and the Node of this name.
#[derive(Clone)]
pub struct NodeInfoManager {
    pub api: ApiClient,
    pub name: String,
}

impl NodeInfoManager {
    /// Returns once the CSINode exists. The scheduler and the attach/detach controller look for one on every node.
    pub async fn create_csi_node(&self, mut watched: watch::Receiver<Option<Node>>) {
        let mut back_off = BackOff::for_api();
        while let Ok(Some(node)) = watched.wait_for(Option::is_some).await.map(|node| node.clone()) {
            let Err(error) = self.csi_node(&node).await else { return };
            debug!(%error, "cannot create the CSINode yet");
            back_off.wait().await;
        }
    }

    /// Publishes a driver, or with `None` removes it. Its labels stay, because the affinities of volumes depend on
    /// them.
    pub async fn set(&self, driver: &str, info: Option<&proto::NodeGetInfoResponse>) -> Result<(), Error> {
        let failed = |error| Error::Api(format!("publish CSI driver {driver}"), error);
        let node = self.node().await.map_err(failed)?;
        let labels = info.and_then(|info| info.accessible_topology.clone()).unwrap_or_default().segments;
        if info.is_some_and(|info| info.node_id.is_empty()) {
            return Err(CsiError::NoNodeId.into());
        }
        if let Some((key, value)) =
            node.meta.labels.iter().find(|(key, value)| labels.get(*key).is_some_and(|it| it != *value))
        {
            return Err(CsiError::TopologyConflict { key: key.clone(), value: value.clone() }.into());
        }
        let entry = info.map(|info| {
            let limit = info.max_volumes_per_node.min(i32::MAX.into());
            let allocatable = (limit > 0).then(|| json!({"count": limit}));
            let keys: Vec<_> = labels.keys().collect();
            json!({"name": driver, "nodeID": info.node_id, "topologyKeys": keys, "allocatable": allocatable})
        });
        self.annotate(&node, driver, info, &labels).await.map_err(failed)?;
        self.update_csi_node(&node, driver, entry).await.map_err(failed)
    }

    async fn annotate(
        &self,
        node: &Node,
        driver: &str,
        info: Option<&proto::NodeGetInfoResponse>,
        labels: &BTreeMap<String, String>,
    ) -> Result<(), client::Error> {
        let stored = node.meta.annotations.get(IDS_ANNOTATION);
        let mut ids: BTreeMap<String, String> =
            stored.and_then(|ids| serde_json::from_str(ids).ok()).unwrap_or_default();
        ids.remove(driver);
        ids.extend(info.map(|info| (driver.into(), info.node_id.clone())));
        let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
        if ids.as_ref() != stored || labels.keys().any(|key| !node.meta.labels.contains_key(key)) {
            let patch = json!({"metadata": {"labels": labels, "annotations": {IDS_ANNOTATION: ids}}});
            self.api
                .patch::<PartialObjectMetadata>(
                    &(resource_path::object::<core_v1::Node>(&self.name) + "/status"),
                    &patch,
                )
                .await?;
        }
        Ok(())
    }

    /// An entry that the API server does not let change is removed first. Since 1.35, its limit of volumes can change.
    async fn update_csi_node(&self, node: &Node, driver: &str, entry: Option<Value>) -> Result<(), client::Error> {
        let csi_node = self.csi_node(node).await?;
        let stored = csi_node["spec"]["drivers"].as_array().into_iter().flatten().find(|it| it["name"] == driver);
        let compared_fields = |entry: &Value| {
            let keys = entry["topologyKeys"].as_array().cloned().unwrap_or_default();
            (entry["nodeID"].clone(), keys, entry["allocatable"]["count"].clone())
        };
        if stored.map(compared_fields) == entry.as_ref().map(compared_fields) {
            return Ok(());
        }
        let path = resource_path::object::<storage_v1::CSINode>(&self.name);
        let apply = async |change: &Value| {
            self.api.patch::<PartialObjectMetadata>(&path, &json!({"spec": {"drivers": [change]}})).await.map(drop)
        };
        let removal = json!({"name": driver, "$patch": "delete"});
        match apply(entry.as_ref().unwrap_or(&removal)).await {
            Err(error) if error.is(StatusCode::UNPROCESSABLE_ENTITY) && stored.is_some() => {
                apply(&removal).await?;
                apply(entry.as_ref().unwrap_or(&removal)).await
            }
            outcome => outcome,
        }
    }

    /// Reads the Node. One that is not registered yet counts as an outage, so that the caller tries again.
    async fn node(&self) -> Result<Node, client::Error> {
        self.api.get(&resource_path::object::<core_v1::Node>(&self.name)).await.map_err(|error| match error {
            _ if error.is(StatusCode::NOT_FOUND) => client::Error::Unreachable(error.to_string()),
            other => other,
        })
    }

    /// Reads or creates the CSINode. One that belongs to an earlier Node of this name is about to be garbage collected,
    /// and so is replaced.
    async fn csi_node(&self, node: &Node) -> Result<Value, client::Error> {
        let path = resource_path::object::<storage_v1::CSINode>(&self.name);
        let annotations = json!({MIGRATED_ANNOTATION: MIGRATED_PLUGINS});
        match self.api.get::<Value>(&path).await {
            Ok(found) if found["metadata"]["ownerReferences"][0]["uid"] == node.meta.uid => {
                if found["metadata"]["annotations"][MIGRATED_ANNOTATION] == MIGRATED_PLUGINS {
                    return Ok(found);
                }
                return self.api.patch(&path, &json!({"metadata": {"annotations": annotations}})).await;
            }
            Ok(found) => self.api.delete(&path, found["metadata"]["uid"].as_str().unwrap_or_default()).await?,
            Err(error) if error.is(StatusCode::NOT_FOUND) => {}
            Err(error) => return Err(error),
        }
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": node.meta.uid});
        let metadata = json!({"name": self.name, "annotations": annotations, "ownerReferences": [owner]});
        let new = json!({"metadata": metadata, "spec": {"drivers": []}});
        match self.api.create(&resource_path::collection::<storage_v1::CSINode>(), &new).await {
            Err(error) if error.is(StatusCode::CONFLICT) => self.api.get(&path).await,
            other => other,
        }
    }
}
