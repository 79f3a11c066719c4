//! Takes one pod's status to the API server, and finishes the pod's deletion there.
//! It is a task of its own, so that a slow API server never holds up a worker.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use k8s_openapi::api::core::v1::{PodCondition, PodStatus};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use super::status::OWNED_CONDITIONS;
use super::worker::{Orders, Stage, View};
use crate::cluster::events::Recorder;
use crate::cluster::model::{Pod, StatusExt};
use crate::cluster::pacing::BackOff;
use crate::cluster::{Api, Error, Receipt};

/// A step on the way to running costs the cluster no write if the pod runs within this time of it.
const QUICK_START: Duration = Duration::from_secs(1);

pub async fn run(api: Api, mut orders: watch::Receiver<Orders>, mut view: watch::Receiver<View>, events: Recorder) {
    let (mut accepted, mut back_off) = (Accepted::default(), BackOff::for_api());
    let (mut reported, mut wait) = (None, None);
    loop {
        if accepted.status.as_ref().is_some_and(|last| view.borrow().status.as_ref() != Some(&last.status)) {
            drop(timeout(QUICK_START, view.wait_for(|view| !view.status.as_deref().is_some_and(is_creating))).await);
        }
        let (object, view_now) = (orders.borrow_and_update().api_object().cloned(), view.borrow_and_update().clone());
        let mut error = None;
        if let Some(object) = &object {
            error = report(&api, object, &view_now, &mut accepted).await.err();
        }
        match &error {
            None => (back_off, wait) = (BackOff::for_api(), None),
            Some(problem) if error != reported => {
                let wait = wait.get_or_insert_with(|| events.waiting_for("the API server to take its status"));
                wait.because(Some(&problem.to_string()));
                warn!(pod = object.as_ref().map(ToString::to_string), error = %problem, "cannot report a pod's status");
            }
            Some(_) => {}
        }
        reported = error;
        drop((object, view_now));
        tokio::select! {
            () = back_off.wait(), if reported.is_some() => {}
            Ok(()) = orders.changed(), if reported.is_none() => {}
            Ok(()) = view.changed(), if reported.is_none() => {}
            else => return,
        }
    }
}

/// No container has started, and none has failed to.
fn is_creating(status: &PodStatus) -> bool {
    let mut reasons =
        status.containers().map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    status.phase.as_deref() == Some("Pending")
        && reasons.all(|reason| matches!(reason, Some("ContainerCreating" | "PodInitializing")))
}

/// What the API server has accepted.
#[derive(Default)]
struct Accepted {
    status: Option<Written>,
    /// The UID of the object that was deleted.
    deletion: Option<String>,
}

struct Written {
    status: Arc<PodStatus>,
    uid: String,
    version: Option<u64>,
}

async fn report(api: &Api, object: &Pod, view: &View, accepted: &mut Accepted) -> Result<(), Error> {
    let (uid, Some(status)) = (&object.meta.uid, &view.status) else { return Ok(()) };
    // A status that does not yet carry on from a mirror pod's would reset its readiness and its times.
    if view.stage == Stage::Live && view.carrier.as_ref() != Some(uid) {
        return Ok(());
    }
    // The mirror pod of an earlier life of this static pod cannot leave its final phase. It gets replaced.
    if object.mirror_of().is_some() && object.status.is_terminal() && status.phase.as_deref() == Some("Pending") {
        return api.delete(&object.api_path(), uid).await;
    }
    let is_current = match &accepted.status {
        Some(last) if last.uid == *uid && object.meta.resource_version <= last.version => last.status == *status,
        // Others write our fields too: the node controller marks the pods of a silent node unready.
        _ => owned(&object.status) == owned(status),
    };
    if !is_current {
        accepted.status = None;
        let patch = json!({"metadata": {"uid": uid}, "status": patch_for(status)});
        let Receipt { version } = match api.patch(&format!("{}/status", object.api_path()), &patch).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => return Ok(()),
            other => other?,
        };
        accepted.status = Some(Written { status: status.clone(), uid: uid.clone(), version });
    }
    // Also at a grace of zero: the API server sets that first, and stops there if its caller dies.
    let is_due = object.meta.deletion_timestamp.is_some() && accepted.deletion.as_ref() != Some(uid);
    if is_due && view.stage >= Stage::Released {
        api.delete(&object.api_path(), uid).await?;
        accepted.deletion = Some(uid.clone());
    }
    Ok(())
}

/// The fields that the node writes, in a form that can be compared.
fn owned(status: &PodStatus) -> PodStatus {
    let mut conditions: Vec<PodCondition> = owned_conditions(status).cloned().collect();
    conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
    let others = PodStatus { nominated_node_name: None, resource_claim_statuses: None, ..status.clone() };
    PodStatus { conditions: Some(conditions), ..others }
}

fn owned_conditions(status: &PodStatus) -> impl Iterator<Item = &PodCondition> {
    status.conditions.iter().flatten().filter(|condition| OWNED_CONDITIONS.contains(&condition.type_.as_str()))
}

/// A strategic merge patch that makes the node's fields equal `status`, and leaves everyone else's.
fn patch_for(status: &PodStatus) -> Value {
    let mut patch = json!(status);
    let clear_missing = |object: &mut Value| {
        for field in ["reason", "message"] {
            object[field] = object[field].take();
        }
    };
    clear_missing(&mut patch);
    for list in ["podIPs", "hostIPs"] {
        if let Some(Value::Array(addresses)) = patch.get_mut(list) {
            addresses.push(json!({"$patch": "replace"}));
        }
    }
    if let Some(Value::Array(conditions)) = patch.get_mut("conditions") {
        conditions.iter_mut().for_each(clear_missing);
        // Whether or not the pod seems to have them, because the watch may lag behind our own last patch.
        let absent = OWNED_CONDITIONS.iter().filter(|kind| owned_conditions(status).all(|ours| ours.type_ != **kind));
        conditions.extend(absent.map(|kind| json!({"type": kind, "$patch": "delete"})));
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_clears_all_of_ours_that_does_not_hold_and_nothing_else() {
        let ours = json!({"podIPs": [{"ip": "10.0.0.2"}], "conditions": [{"type": "Ready", "status": "True"}]});
        let delete = |kind| json!({"type": kind, "$patch": "delete"});
        let wanted = json!({
            "reason": null, "message": null,
            "podIPs": [{"ip": "10.0.0.2"}, {"$patch": "replace"}],
            "conditions": [
                {"type": "Ready", "status": "True", "reason": null, "message": null},
                delete("PodScheduled"), delete("PodReadyToStartContainers"), delete("Initialized"),
                delete("ContainersReady"), delete("PodResizePending"), delete("PodResizeInProgress"),
            ],
        });
        assert_eq!(patch_for(&serde_json::from_value(ours).unwrap()), wanted);
    }
}
