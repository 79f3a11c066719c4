//! The status manager of one pod. It writes the pod's status to the API server, and finishes the pod's deletion there.
//! It is a task of its own, so that a slow API server never holds up a worker.

mod api_status;
mod patch;

use std::time::Duration;

use http::StatusCode;
use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Pod, PodStatusExt};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::warn;

use self::api_status::{ApiStatus, WATCH_LAG};
use self::patch::patch_for;
use super::desired_state::DesiredState;
use super::metrics;
use super::worker_view::{Stage, WorkerView};
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::client::{ApiClient, Error, PartialObjectMetadata};
use crate::flow_control::BackOff;

/// The write of a status that only shows containers being created waits this long. If the pod runs by then, the cluster
/// is spared that write.
const COALESCE_PERIOD: Duration = Duration::from_secs(1);

/// Follows the worker's status and the pod's object, until both channels have closed and nothing is left to write.
pub async fn run(
    api: ApiClient,
    mut desired: watch::Receiver<DesiredState>,
    mut view: watch::Receiver<WorkerView>,
    events: EventRecorder,
) {
    let mut manager = StatusManager {
        api,
        api_status: ApiStatus::default(),
        deletion: None,
        has_written: false,
        woken_at: Instant::now(),
    };
    let mut back_off = BackOff::for_api();
    let mut last_error = None;
    let mut wait = None;
    let mut last_status = None;
    loop {
        if manager.has_written && last_error.is_none() && view.borrow().status != last_status {
            drop(
                timeout(COALESCE_PERIOD, view.wait_for(|view| !view.status.as_deref().is_some_and(is_creating))).await,
            );
        }
        let began = Instant::now();
        let object = desired.borrow_and_update().api_object().cloned();
        let current_view = view.borrow_and_update().clone();
        let mut error = None;
        if let Some(object) = &object {
            error = manager.sync(object, &current_view).await.err();
        }
        match &error {
            None => {
                back_off.reset();
                wait = None;
            }
            Some(problem) if error != last_error => {
                let wait = wait.get_or_insert_with(|| {
                    events.waiting_for(WaitReason::ApiServer, "the API server to take its status")
                });
                wait.set_cause(Some(&problem.to_string()));
                warn!(pod = object.as_ref().map(ToString::to_string), error = %problem, "cannot report a pod's status");
                if matches!(problem, Error::Refused { .. }) {
                    events.warning("FailedStatusUpdate", format!("The API server refused the pod's status: {problem}"));
                }
            }
            Some(_) => {}
        }
        last_error = error;
        last_status = current_view.status;
        drop(object);
        if last_error.is_some() {
            back_off.wait().await;
            continue;
        }
        let deadline = manager.deadline(began);
        tokio::select! {
            () = sleep_until(deadline.unwrap_or(began)), if deadline.is_some() => {}
            Ok(()) = desired.changed() => {}
            Ok(()) = view.changed() => {}
            else => return,
        }
        manager.woken_at = Instant::now();
    }
}

/// Whether the pod is Pending with no container that has started or has failed to start.
fn is_creating(status: &PodStatus) -> bool {
    let mut reasons =
        status.containers().map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    status.phase.as_deref() == Some("Pending")
        && reasons.all(|reason| matches!(reason, Some("ContainerCreating" | "PodInitializing")))
}

struct StatusManager {
    api: ApiClient,
    api_status: ApiStatus,
    deletion: Option<Deletion>,
    has_written: bool,
    /// When the change came that is being written.
    woken_at: Instant,
}

/// A deletion that the API server has accepted. A finalizer may hold the object for long, and a restore of etcd may
/// bring it back, so the deletion is repeated for each other version that the watch goes on showing.
struct Deletion {
    uid: String,
    version: Option<u64>,
    /// Until this time, another version in the watch may be one from before the deletion.
    watch_deadline: Instant,
}

impl StatusManager {
    async fn sync(&mut self, object: &Pod, view: &WorkerView) -> Result<(), Error> {
        let uid = &object.meta.uid;
        let Some(status) = &view.status else { return Ok(()) };
        // A status that is not yet based on the mirror pod's would reset that pod's readiness and its times.
        if view.stage == Stage::Live && view.status_object_uid.as_ref() != Some(uid) {
            return Ok(());
        }
        // The mirror pod from an earlier start of this static pod cannot leave its terminal phase, so it is replaced.
        if object.mirror_of().is_some() && object.status.is_terminal() && status.phase.as_deref() == Some("Pending") {
            return self.api.delete(&object.api_path(), uid).await;
        }
        // The control plane takes a pod's devices for another pod as soon as it sees a terminal phase.
        if status.is_terminal() && object.uses_resource_claims() && !view.has_released_claims {
            return Ok(());
        }
        // The API server accepts some changes only in two steps.
        for _ in 0..2 {
            let Some(step) = self.api_status.next_write(object, status, Instant::now()) else { break };
            let patch = json!({"metadata": {"uid": uid}, "status": patch_for(&step)});
            let PartialObjectMetadata { version } =
                match self.api.patch(&format!("{}/status", object.api_path()), &patch).await {
                    Err(error) if error.is(StatusCode::NOT_FOUND) => return Ok(()),
                    other => other?,
                };
            self.api_status.record_write(object, step, version, Instant::now());
            self.has_written = true;
            metrics::STATUS_SYNC_DURATION.with(&[]).observe(self.woken_at.elapsed().as_secs_f64());
        }
        // The deletion is also sent at a grace period of zero. The API server sets that period first, and leaves the
        // object in place if its caller dies then.
        let version = object.meta.resource_version;
        let is_done =
            |last: &Deletion| last.uid == *uid && (last.version == version || Instant::now() < last.watch_deadline);
        let is_due = object.meta.deletion_timestamp.is_some() && !self.deletion.as_ref().is_some_and(is_done);
        if is_due && view.stage >= Stage::Released {
            self.api.delete(&object.api_path(), uid).await?;
            let mut lag = WATCH_LAG;
            self.deletion = Some(Deletion { uid: uid.clone(), version, watch_deadline: Instant::now() + lag.step() });
        }
        Ok(())
    }

    /// When to sync again even if nothing has changed.
    fn deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines =
            self.api_status.deadline().into_iter().chain(self.deletion.as_ref().map(|last| last.watch_deadline));
        deadlines.filter(|deadline| *deadline > now).min()
    }
}
