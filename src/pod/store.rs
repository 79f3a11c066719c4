//! The pod store, through which the rest of keelet looks up the node's pods or evicts one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Pod, PodStatusExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::Failure;
use super::desired_state::DesiredState;
use super::worker_view::{RunningProcesses, Stage, WorkerView};
use crate::client::events::EventRecorder;

/// How long a lookup waits for the sources of pods. It is longer than the longest back-off of a watch.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(15);

/// What the pod manager is told about a worker, with its pod's UID. One queue keeps the three in order.
pub(super) enum WorkerNotice {
    /// Eviction or shutdown has given the pod a failure.
    Evicted(String),
    /// Nothing of the pod runs any more.
    Stopped(String),
    /// Nothing of the pod is left, and its worker has ended.
    Finished(String),
}

/// The channels that connect the store to one pod's worker and to the pod manager.
#[derive(Clone)]
pub(super) struct WorkerChannels {
    pub notices: mpsc::UnboundedSender<WorkerNotice>,
    pub desired: watch::Sender<DesiredState>,
    pub view: watch::Receiver<WorkerView>,
    pub events: EventRecorder,
}

/// The pods that have a worker, keyed by UID. Only the pod manager adds and removes them. Clones share the content.
#[derive(Clone)]
pub struct PodStore {
    pods: watch::Sender<BTreeMap<String, WorkerChannels>>,
    coverage: watch::Sender<Coverage>,
    pub(super) changes: watch::Sender<()>,
    created_at: Instant,
}

impl Default for PodStore {
    fn default() -> Self {
        Self {
            pods: watch::Sender::default(),
            coverage: watch::Sender::new(Coverage::LacksRunningPods),
            changes: watch::Sender::default(),
            created_at: Instant::now(),
        }
    }
}

/// How many of the node's pods the store holds. It grows as the sources of pods are read after a start.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    LacksRunningPods,
    /// A source is still unread, but every pod that runs is here.
    HasRunningPods,
    Complete,
}

/// A list of all pods would lack some that run.
#[derive(Debug, thiserror::Error)]
#[error("some of the node's pods are not known yet, because the runtime or a source of pods has not answered")]
pub struct IncompleteError;

/// A pod as it was when it was looked up.
pub struct PodSnapshot {
    pub pod: Arc<Pod>,
    pub mirror: Option<Arc<Pod>>,
    pub status: Arc<PodStatus>,
    pub stage: Stage,
    pub running: Arc<RunningProcesses>,
    channels: WorkerChannels,
}

/// Whether and where a pod takes connections.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodEndpoint {
    pub is_ready: bool,
    pub ips: Vec<IpAddr>,
}

impl PodStore {
    /// Every pod that a source wants, or that has yet to stop.
    pub fn all(&self) -> Vec<PodSnapshot> {
        let is_current = |WorkerChannels { desired, view, .. }: &&WorkerChannels| {
            !desired.borrow().removed || view.borrow().running.sandbox.is_some()
        };
        self.pods.borrow().values().filter(is_current).map(snapshot).collect()
    }

    /// Every pod, including those that have stopped and only have their clean-up left.
    pub fn all_including_removed(&self) -> Vec<PodSnapshot> {
        self.pods.borrow().values().map(snapshot).collect()
    }

    pub fn get(&self, uid: &str) -> Option<PodSnapshot> {
        self.pods.borrow().get(uid).map(snapshot)
    }

    /// While one pod is being replaced by another of its name, this returns the newer one.
    pub fn find(&self, namespace: &str, name: &str) -> Option<PodSnapshot> {
        let all = self.pods.borrow();
        let named = all.values().filter(|worker| worker.is_named(namespace, name));
        named.min_by_key(|worker| worker.desired.borrow().removed).map(snapshot)
    }

    /// Like `find`, but waits for the sources. Just after a start, a pod may be missing only because its source is
    /// unread.
    pub async fn find_or_wait(&self, namespace: &str, name: &str) -> Option<PodSnapshot> {
        let mut pods = self.pods.subscribe();
        tokio::select! {
            _ = pods.wait_for(|all| all.values().any(|worker| worker.is_named(namespace, name))) => {}
            () = self.wait_for_sources() => {}
            () = sleep(SOURCE_TIMEOUT) => {}
        }
        self.find(namespace, name)
    }

    /// Waits until every pod is here with its status, for callers that would take a missing pod for a deleted one. It
    /// waits only just after a start.
    pub async fn wait_for_all_pods(&self) -> Result<(), IncompleteError> {
        let is_observed =
            |worker: &WorkerChannels| worker.desired.borrow().removed || worker.view.borrow().status.is_some();
        let deadline = self.created_at + SOURCE_TIMEOUT;
        if Instant::now() < deadline {
            let mut changes = self.changes();
            let all_are_observed = async {
                self.wait_for_sources().await;
                while !self.pods.borrow().values().all(is_observed) && changes.changed().await.is_ok() {}
            };
            drop(timeout_at(deadline, all_are_observed).await);
        }
        if *self.coverage.borrow() == Coverage::LacksRunningPods { Err(IncompleteError) } else { Ok(()) }
    }

    /// The pods' endpoints, keyed by the UID that EndpointSlices know, which for a static pod is its mirror pod's. A
    /// pod without a status is left out.
    pub fn endpoints(&self) -> BTreeMap<String, PodEndpoint> {
        let endpoint_of = |WorkerChannels { view, .. }: &WorkerChannels| {
            let WorkerView { status, status_object_uid, .. } = view.borrow().clone();
            let (status, uid) = status.zip(status_object_uid)?;
            let ips = status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect();
            Some((uid, PodEndpoint { is_ready: status.has_condition("Ready"), ips }))
        };
        self.pods.borrow().values().filter_map(endpoint_of).collect()
    }

    /// The receiver is notified whenever a pod has gone or has a new status.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Whether every worker has observed the runtime and published a status.
    pub fn all_have_status(&self) -> bool {
        self.pods.borrow().values().all(|worker| worker.view.borrow().status.is_some())
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.pods.borrow().contains_key(uid)
    }

    /// Returns once every source has been read.
    pub async fn wait_for_sources(&self) {
        drop(self.coverage.subscribe().wait_for(|coverage| *coverage == Coverage::Complete).await);
    }

    pub(super) fn set_coverage(&self, coverage: Coverage) {
        self.coverage.send_replace(coverage);
    }

    pub(super) fn add(&self, uid: &str, channels: WorkerChannels) {
        self.pods.send_modify(|all| drop(all.insert(uid.to_owned(), channels)));
    }

    pub(super) fn channels(&self, uid: &str) -> Option<WorkerChannels> {
        self.pods.borrow().get(uid).cloned()
    }

    pub(super) fn remove(&self, uid: &str) {
        self.pods.send_modify(|all| drop(all.remove(uid)));
        self.changes.send_replace(());
    }
}

impl WorkerChannels {
    fn is_named(&self, namespace: &str, name: &str) -> bool {
        self.desired.borrow().pod.full_name() == (namespace, name)
    }
}

fn snapshot(channels: &WorkerChannels) -> PodSnapshot {
    let DesiredState { pod, mirror, .. } = channels.desired.borrow().clone();
    let WorkerView { status, stage, running, .. } = channels.view.borrow().clone();
    let status = status.unwrap_or_else(|| Arc::new(pod.status.clone()));
    PodSnapshot { pod, mirror, status, stage, running, channels: channels.clone() }
}

impl PodSnapshot {
    pub fn events(&self) -> &EventRecorder {
        &self.channels.events
    }

    /// Stops the pod, which becomes Failed. If it is already terminating, only a shorter grace period has an effect.
    pub fn evict(&self, failure: Failure) {
        self.channels.desired.send_modify(|desired| desired.failure = Some(failure));
        self.channels.notices.send(WorkerNotice::Evicted(self.pod.meta.uid.clone())).ok();
    }

    /// Whether a source still has the pod.
    pub fn is_wanted(&self) -> bool {
        !self.channels.desired.borrow().removed
    }

    /// Whether the node has rejected, evicted or preempted the pod.
    pub fn has_failure(&self) -> bool {
        self.channels.desired.borrow().failure.is_some()
    }

    /// Has the pod's containers and logs removed, if the API server has its terminal phase. Returns whether this call
    /// began that.
    pub fn discard_if_terminal(&self) -> bool {
        let is_due = self.stage < Stage::Removed && self.pod.status.is_terminal();
        self.channels.desired.send_if_modified(|desired| {
            let is_new = is_due && !desired.discarded;
            desired.discarded |= is_new;
            is_new
        })
    }

    /// Returns once the pod's removal has come as far as `stage`, or its worker has ended.
    pub async fn wait_for_stage(&self, stage: Stage) {
        drop(self.channels.view.clone().wait_for(|view| view.stage >= stage).await);
    }

    /// Returns once the API server has the pod's terminal status, or has no object to take one.
    pub async fn wait_for_terminal_status_in_api(&self) {
        drop(self.channels.desired.subscribe().wait_for(DesiredState::is_end_reported).await);
    }
}
