//! One task for each pod, from its admission until nothing of it is left.

mod act;
mod life;
mod markers;
pub mod observe;
pub mod plan;
mod repeats;
mod resize;
mod setbacks;
mod stop;
mod waits;
mod watchers;
mod wipe;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Pod, StatusExt};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use self::act::Job;
use self::life::PodWorker;
use super::store::{Channels, Presence};
use super::{Failure, Shared, report};
use crate::client::events::EventRecorder;
use crate::supervisor;

/// A wipe that hangs keeps a deleted pod's object for no longer.
const EARLY_WIPE_PATIENCE: Duration = Duration::from_secs(20);

/// What the manager wants of a worker.
#[derive(Clone)]
pub struct DesiredState {
    pub pod: Arc<Pod>,
    pub mirror: Option<Arc<Pod>>,
    /// Its source no longer has it.
    pub removed: bool,
    /// What has to come before it may start.
    pub held: Option<Hold>,
    /// Once it has stopped, its containers and logs are to go.
    pub discarded: bool,
    pub failure: Option<Failure>,
}

#[derive(Clone, PartialEq)]
pub enum Hold {
    /// Until the pods with these UIDs have stopped.
    After(Vec<String>),
    /// It is known only from the offline cache, and for this reason waits for the API server.
    Unconfirmed(String),
}

impl DesiredState {
    pub fn new(pod: Arc<Pod>) -> Self {
        Self { pod, mirror: None, removed: false, held: None, discarded: false, failure: None }
    }

    /// The object in the API that carries the pod's status.
    pub fn api_object(&self) -> Option<&Arc<Pod>> {
        if self.pod.is_static() { self.mirror.as_ref() } else { Some(&self.pod).filter(|_| !self.removed) }
    }

    pub fn is_end_reported(&self) -> bool {
        self.api_object().is_none_or(|object| object.status.is_terminal())
    }

    fn is_same(&self, other: &Self) -> bool {
        let identity =
            |desired: &Self| (Arc::as_ptr(&desired.pod), desired.mirror.as_ref().map(Arc::as_ptr), desired.removed);
        identity(self) == identity(other) && (&self.failure, &self.held) == (&other.failure, &other.held)
    }
}

/// What a worker shows of its pod.
#[derive(Clone, Default)]
pub struct View {
    /// `None` until the runtime has been asked.
    pub status: Option<Arc<PodStatus>>,
    /// The UID of the object in the API that the status carries on from.
    pub carrier: Option<String>,
    pub stage: Stage,
    pub presence: Arc<Presence>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Live,
    /// Nothing of it runs, or ever will again.
    Stopped,
    /// Its volumes and its cgroup are gone too, so its object may go.
    Released,
    /// So are its containers, logs and directory.
    Wiped,
}

/// The manager's end of a worker.
pub struct Handle {
    desired: watch::Sender<DesiredState>,
    link: Link,
}

/// The worker's end.
#[derive(Clone)]
struct Link {
    desired: watch::Receiver<DesiredState>,
    view: watch::Sender<View>,
    events: EventRecorder,
    runtime_changed: Arc<Notify>,
    audience: Audience,
}

/// Those whom all workers tell.
#[derive(Clone)]
pub struct Audience {
    /// When nothing of a pod runs any more.
    pub pod_stopped: Arc<Notify>,
    pub view_changed: watch::Sender<()>,
}

impl Handle {
    pub fn desired(&self) -> DesiredState {
        self.desired.borrow().clone()
    }

    /// Wakes the worker only if `change` changed something.
    pub fn instruct(&self, change: impl FnOnce(&mut DesiredState)) {
        self.desired.send_if_modified(|desired| {
            let before = desired.clone();
            change(desired);
            !desired.is_same(&before)
        });
    }

    pub fn look_again(&self) {
        self.link.runtime_changed.notify_one();
    }

    pub fn has_stopped(&self) -> bool {
        self.link.view.borrow().stage >= Stage::Stopped
    }

    pub fn channels(&self) -> Channels {
        Channels { desired: self.desired.clone(), view: self.link.view.subscribe(), events: self.events().clone() }
    }

    pub fn events(&self) -> &EventRecorder {
        &self.link.events
    }
}

/// Returns the handle, and the task, which ends with the pod's UID.
pub fn new(
    shared: Arc<Shared>,
    desired: DesiredState,
    audience: Audience,
) -> (Handle, impl Future<Output = String> + use<>) {
    let uid = desired.pod.meta.uid.clone();
    let events = shared.events.about_pod(&desired.pod);
    let (desired, receiver) = watch::channel(desired);
    let link =
        Link { desired: receiver, view: watch::Sender::default(), events, runtime_changed: Arc::default(), audience };
    let handle = Handle { desired, link: link.clone() };
    let task = async move {
        // All that a worker knows it can observe again, so a panic costs a second.
        supervisor::restart_on_panic("pod worker", || work(shared.clone(), link.clone())).await;
        uid
    };
    (handle, task)
}

async fn work(shared: Arc<Shared>, mut link: Link) {
    let _reporter = AbortOnDropHandle::new(supervisor::spawn(
        "pod status",
        report::run(shared.api.clone(), link.desired.clone(), link.view.subscribe(), link.events.clone()),
    ));
    let job = Box::pin(PodWorker::new(shared.clone(), link.clone()).live()).await;
    job.release().await;
    let late_wipe = job.pod.meta.deletion_timestamp.map(|_| shared.late_wipes.try_acquire());
    if matches!(late_wipe, Some(Err(_))) {
        drop(timeout(EARLY_WIPE_PATIENCE, wipe_once_reported(&job, &mut link)).await);
    }
    link.view.send_modify(|view| view.stage = Stage::Released);
    // The containers and their logs stay for as long as someone can ask for them.
    let is_unwanted = |desired: &DesiredState| {
        desired.removed || desired.discarded || desired.failure.as_ref().is_some_and(|why| why.discards)
    };
    if link.desired.wait_for(is_unwanted).await.is_ok() {
        job.wipe().await;
        link.view.send_modify(|view| (view.stage, view.presence) = (Stage::Wiped, Arc::default()));
        drop(link.desired.wait_for(|desired| desired.removed).await);
    }
}

/// Until the API server has the final status, the containers are the only record of it.
async fn wipe_once_reported(job: &Job, link: &mut Link) {
    if link.desired.wait_for(DesiredState::is_end_reported).await.is_ok() {
        job.wipe().await;
    }
}

#[cfg(test)]
mod tests;
