//! Takes one pod's status to the API server, and finishes the pod's deletion there.
//! It is a task of its own, so that a slow API server never holds up a worker.

mod stored;

use std::time::Duration;

use http::StatusCode;
use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Pod, StatusExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::warn;

use self::stored::{Stored, WATCH_LAG, owned_conditions};
use super::desired_state::DesiredState;
use super::status::OWNED_CONDITIONS;
use super::worker_view::{Stage, WorkerView};
use crate::client::events::EventRecorder;
use crate::client::{ApiClient, Error, Receipt};
use crate::flow_control::BackOff;

/// A step on the way to running costs the cluster no write if the pod runs within this time of it.
const QUICK_START: Duration = Duration::from_secs(1);

pub async fn run(
    api: ApiClient,
    mut desired: watch::Receiver<DesiredState>,
    mut view: watch::Receiver<WorkerView>,
    events: EventRecorder,
) {
    let mut reporter = Reporter { api, stored: Stored::default(), deletion: None, has_written: false };
    let mut back_off = BackOff::for_api();
    let mut last_error = None;
    let mut wait = None;
    let mut last_status = None;
    loop {
        if reporter.has_written && last_error.is_none() && view.borrow().status != last_status {
            drop(timeout(QUICK_START, view.wait_for(|view| !view.status.as_deref().is_some_and(is_creating))).await);
        }
        let began = Instant::now();
        let object = desired.borrow_and_update().api_object().cloned();
        let view_now = view.borrow_and_update().clone();
        let mut error = None;
        if let Some(object) = &object {
            error = reporter.report(object, &view_now).await.err();
        }
        match &error {
            None => {
                back_off.reset();
                wait = None;
            }
            Some(problem) if error != last_error => {
                let wait = wait.get_or_insert_with(|| events.waiting_for("the API server to take its status"));
                wait.because(Some(&problem.to_string()));
                warn!(pod = object.as_ref().map(ToString::to_string), error = %problem, "cannot report a pod's status");
                if matches!(problem, Error::Refused { .. }) {
                    events.warning("FailedStatusUpdate", format!("The API server refused the pod's status: {problem}"));
                }
            }
            Some(_) => {}
        }
        last_error = error;
        last_status = view_now.status;
        drop(object);
        if last_error.is_some() {
            back_off.wait().await;
            continue;
        }
        let deadline = reporter.deadline(began);
        tokio::select! {
            () = sleep_until(deadline.unwrap_or(began)), if deadline.is_some() => {}
            Ok(()) = desired.changed() => {}
            Ok(()) = view.changed() => {}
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

struct Reporter {
    api: ApiClient,
    stored: Stored,
    deletion: Option<Deletion>,
    has_written: bool,
}

/// A deletion that the API server has accepted. A finalizer may hold the object for long, and a restore of etcd may
/// bring it back, so the deletion is repeated for each other version that the watch goes on showing.
struct Deletion {
    uid: String,
    version: Option<u64>,
    /// Until then, another version may be one from before the deletion.
    settles_at: Instant,
}

impl Reporter {
    async fn report(&mut self, object: &Pod, view: &WorkerView) -> Result<(), Error> {
        let uid = &object.meta.uid;
        let Some(status) = &view.status else { return Ok(()) };
        // A status that does not yet carry on from a mirror pod's would reset its readiness and its times.
        if view.stage == Stage::Live && view.status_object_uid.as_ref() != Some(uid) {
            return Ok(());
        }
        // The mirror pod of an earlier life of this static pod cannot leave its final phase. It gets replaced.
        if object.mirror_of().is_some() && object.status.is_terminal() && status.phase.as_deref() == Some("Pending") {
            return self.api.delete(&object.api_path(), uid).await;
        }
        // The API server accepts some changes only in two steps.
        for _ in 0..2 {
            let Some(step) = self.stored.next_write(object, status, Instant::now()) else { break };
            let patch = json!({"metadata": {"uid": uid}, "status": patch_for(&step)});
            let Receipt { version } = match self.api.patch(&format!("{}/status", object.api_path()), &patch).await {
                Err(error) if error.is(StatusCode::NOT_FOUND) => return Ok(()),
                other => other?,
            };
            self.stored.note_write(object, step, version, Instant::now());
            self.has_written = true;
        }
        // Also at a grace of zero: the API server sets that first, and stops there if its caller dies.
        let version = object.meta.resource_version;
        let is_done =
            |last: &Deletion| last.uid == *uid && (last.version == version || Instant::now() < last.settles_at);
        let is_due = object.meta.deletion_timestamp.is_some() && !self.deletion.as_ref().is_some_and(is_done);
        if is_due && view.stage >= Stage::Released {
            self.api.delete(&object.api_path(), uid).await?;
            let mut lag = WATCH_LAG;
            self.deletion = Some(Deletion { uid: uid.clone(), version, settles_at: Instant::now() + lag.step() });
        }
        Ok(())
    }

    /// When to report again, though nothing has changed.
    fn deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = self.stored.deadline().into_iter().chain(self.deletion.as_ref().map(|last| last.settles_at));
        deadlines.filter(|deadline| *deadline > now).min()
    }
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
    for list in ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"] {
        patch[list] = patch[list].take();
    }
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
            "initContainerStatuses": null, "containerStatuses": null, "ephemeralContainerStatuses": null,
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
