//! Publishes the state of dynamic configuration on the Node, as an annotation and a condition.

use std::io;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_model::Node;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::debug;

use super::checkpoint::ConfigMapReference;
use crate::client::{ApiClient, PartialObjectMetadata, resource_path};
use crate::flow_control::BackOff;

const ANNOTATION: &str = "keelet.io/config-status";
const CONDITION: &str = "KubeletConfigOk";
/// A message can quote the ConfigMap, which may be far larger than an annotation.
const MAX_MESSAGE_BYTES: usize = 1024;

/// Why the node does not run on the assigned configuration.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ConfigError {
    /// The reason of the Node's condition.
    reason: &'static str,
    pub message: String,
}

impl ConfigError {
    /// Cuts `message` to a length that fits the annotation.
    pub fn new(reason: &'static str, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { reason, message }
    }

    /// The configuration is invalid.
    pub fn refused(cause: impl ToString) -> Self {
        Self::new("Refused", cause.to_string())
    }

    /// The configuration has failed its trial.
    pub fn rolled_back(source: &ConfigMapReference, cause: &str) -> Self {
        Self::new("RolledBack", format!("{source} was rolled back until it is edited or reassigned: {cause}"))
    }
}

impl From<io::Error> for ConfigError {
    fn from(error: io::Error) -> Self {
        Self::new("CheckpointFailed", error.to_string())
    }
}

/// What the Node and the metrics show. A reference of `None` stands for the local configuration.
#[derive(Clone, PartialEq)]
pub struct Status {
    pub assigned: Option<ConfigMapReference>,
    pub active: Option<ConfigMapReference>,
    pub last_known_good: Option<ConfigMapReference>,
    pub is_on_trial: bool,
    /// What is questionable in the active ConfigMap, such as a field that has no effect.
    pub warnings: Vec<String>,
    pub error: Option<ConfigError>,
}

impl Status {
    fn annotation(&self) -> String {
        let error = self.error.as_ref().map_or("", |error| &error.message);
        let Self { assigned, active, last_known_good, .. } = self;
        let mut status =
            json!({"assigned": assigned, "active": active, "lastKnownGood": last_known_good, "error": error});
        if !self.warnings.is_empty() {
            status["warnings"] = json!(self.warnings);
        }
        status.to_string()
    }

    /// Returns the condition's status, reason and message.
    fn condition(&self) -> [String; 3] {
        let warnings: String = self.warnings.iter().map(|warning| format!(". {warning}")).collect();
        let (status, reason, message) = match (&self.error, &self.active) {
            (Some(error), _) => ("False", error.reason, error.message.clone()),
            (None, None) => ("True", "Local", "using the local configuration".into()),
            (None, Some(active)) if self.is_on_trial => ("True", "OnTrial", format!("trying {active}{warnings}")),
            (None, Some(active)) => ("True", "LastKnownGood", format!("using {active}{warnings}")),
        };
        [status.into(), reason.into(), message]
    }

    /// Returns the patch that makes the Node show this status, or `None` if it does already.
    fn patch_for(&self, node: &Node, now: Timestamp) -> Option<Value> {
        let annotation = self.annotation();
        let [status, reason, message] = self.condition();
        let shown = node.status.conditions.iter().find(|old| old.r#type == CONDITION && old.status == status);
        if node.meta.annotations.get(ANNOTATION) == Some(&annotation)
            && shown.is_some_and(|old| old.reason == reason && old.message == message)
        {
            return None;
        }
        let since = shown.and_then(|old| old.last_transition_time).unwrap_or(now);
        let condition = json!({
            "type": CONDITION,
            "status": status,
            "reason": reason,
            "message": message,
            "lastHeartbeatTime": format!("{now:.0}"),
            "lastTransitionTime": format!("{since:.0}"),
        });
        Some(patch(annotation.into(), condition))
    }
}

fn patch(annotation: Value, condition: Value) -> Value {
    json!({"metadata": {"annotations": {ANNOTATION: annotation}}, "status": {"conditions": [condition]}})
}

/// Keeps the Node in step with the status. Until there is a status, the Node shows what the last process left.
pub async fn publish(
    api: ApiClient,
    mut node: watch::Receiver<Option<Node>>,
    mut status: watch::Receiver<Option<Status>>,
) {
    loop {
        let desired = status.borrow_and_update().clone();
        tokio::select! {
            () = reconcile_node(&api, &mut node, |node| desired.as_ref()?.patch_for(node, Timestamp::now())) => return,
            Ok(()) = status.changed() => {}
        }
    }
}

/// Removes what was published before dynamic configuration was turned off.
pub async fn remove(api: &ApiClient, node: &mut watch::Receiver<Option<Node>>) {
    reconcile_node(api, node, |node| {
        node.status.conditions.iter().any(|old| old.r#type == CONDITION).then(removal_patch)
    })
    .await;
}

/// The patch of the Node's status that takes the annotation and the condition away.
pub fn removal_patch() -> Value {
    patch(Value::Null, json!({"type": CONDITION, "$patch": "delete"}))
}

/// Patches the Node whenever `patch_for` returns a patch for it. It returns when the watch of the Node ends.
async fn reconcile_node(
    api: &ApiClient,
    node: &mut watch::Receiver<Option<Node>>,
    patch_for: impl Fn(&Node) -> Option<Value>,
) {
    let mut back_off = BackOff::for_api();
    loop {
        let pending_patch = |node: &Option<Node>| {
            let node = node.as_ref()?;
            Some((resource_path::object::<core_v1::Node>(&node.meta.name) + "/status", patch_for(node)?))
        };
        let Ok(Some((path, patch))) =
            node.wait_for(|node| pending_patch(node).is_some()).await.map(|node| pending_patch(&node))
        else {
            return;
        };
        match api.patch::<PartialObjectMetadata>(&path, &patch).await {
            // The Node that was just seen says nothing about the patch. Versions are not compared, because a restore of
            // etcd brings older ones back, and to send the patch twice does no harm.
            Ok(_) => drop(node.changed().await),
            Err(error) => debug!(%error, "cannot publish the configuration's status"),
        }
        // It also waits after a success, in case someone keeps undoing the patch.
        back_off.wait().await;
    }
}
