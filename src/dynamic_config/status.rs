//! What the Node shows of its configuration: an annotation and a condition.

use std::io;

use jiff::Timestamp;
use keelet_model::Node;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::debug;

use super::checkpoint::Reference;
use crate::client::{ApiClient, Receipt};
use crate::flow_control::BackOff;

const ANNOTATION: &str = "keelet.io/config-status";
const CONDITION: &str = "KubeletConfigOk";
/// A message can quote the ConfigMap, which may be far larger than an annotation.
const MAX_MESSAGE: usize = 1024;

/// Why the node does not run on what is assigned.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    reason: &'static str,
    pub message: String,
}

impl Problem {
    pub fn new(reason: &'static str, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        Self { reason, message }
    }

    pub fn refused(cause: impl ToString) -> Self {
        Self::new("Refused", cause.to_string())
    }

    pub fn rolled_back(source: &Reference, cause: &str) -> Self {
        Self::new("RolledBack", format!("{source} was rolled back until it is edited or reassigned: {cause}"))
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::new("CheckpointFailed", error.to_string())
    }
}

/// `None` stands for the local configuration.
#[derive(Clone, PartialEq)]
pub struct Status {
    pub assigned: Option<Reference>,
    pub active: Option<Reference>,
    pub last_known_good: Option<Reference>,
    pub is_on_trial: bool,
    pub problem: Option<Problem>,
}

impl Status {
    fn annotation(&self) -> String {
        let error = self.problem.as_ref().map_or("", |problem| &problem.message);
        let Self { assigned, active, last_known_good, .. } = self;
        json!({"assigned": assigned, "active": active, "lastKnownGood": last_known_good, "error": error}).to_string()
    }

    /// Its status, reason and message.
    fn condition(&self) -> [String; 3] {
        let (status, reason, message) = match (&self.problem, &self.active) {
            (Some(problem), _) => ("False", problem.reason, problem.message.clone()),
            (None, None) => ("True", "Local", "using the local configuration".into()),
            (None, Some(active)) if self.is_on_trial => ("True", "OnTrial", format!("trying {active}")),
            (None, Some(active)) => ("True", "LastKnownGood", format!("using {active}")),
        };
        [status.into(), reason.into(), message]
    }

    /// The patch that makes the Node show this, unless it does.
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

/// Keeps the Node in step with the status, once there is one. Until then, it shows what the last process left.
pub async fn publish(
    api: ApiClient,
    mut node: watch::Receiver<Option<Node>>,
    mut status: watch::Receiver<Option<Status>>,
) {
    loop {
        let wanted = status.borrow_and_update().clone();
        tokio::select! {
            () = enforce(&api, &mut node, |node| wanted.as_ref()?.patch_for(node, Timestamp::now())) => return,
            Ok(()) = status.changed() => {}
        }
    }
}

/// Takes away what was published before dynamic configuration was turned off.
pub async fn retract(api: &ApiClient, node: &mut watch::Receiver<Option<Node>>) {
    let removal = || patch(Value::Null, json!({"type": CONDITION, "$patch": "delete"}));
    enforce(api, node, |node| node.status.conditions.iter().any(|old| old.r#type == CONDITION).then(removal)).await;
}

async fn enforce(
    api: &ApiClient,
    node: &mut watch::Receiver<Option<Node>>,
    patch_for: impl Fn(&Node) -> Option<Value>,
) {
    let mut back_off = BackOff::for_api();
    loop {
        let due = |node: &Option<Node>| {
            let node = node.as_ref()?;
            Some((format!("/api/v1/nodes/{}/status", node.meta.name), patch_for(node)?))
        };
        let Ok(Some((path, patch))) = node.wait_for(|node| due(node).is_some()).await.map(|node| due(&node)) else {
            return;
        };
        match api.patch::<Receipt>(&path, &patch).await {
            // The Node that was just seen says nothing about the patch. Versions are not compared, because a restore of
            // etcd brings older ones back, and to send the patch twice does no harm.
            Ok(_) => drop(node.changed().await),
            Err(error) => debug!(%error, "cannot publish the configuration's status"),
        }
        // Also after a success, in case someone keeps undoing it.
        back_off.wait().await;
    }
}
