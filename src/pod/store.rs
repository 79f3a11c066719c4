//! The pods that the node knows, for whoever wants to look at one or end it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Pod, StatusExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::Failure;
use super::desired_state::DesiredState;
use super::worker_view::{RunningProcesses, Stage, WorkerView};
use crate::client::events::EventRecorder;

/// Longer than the longest back-off of a watch.
const SOURCE_PATIENCE: Duration = Duration::from_secs(15);

/// What the pod manager is told about a worker, with its pod's UID. One queue keeps the three in order.
pub(super) enum WorkerNotice {
    /// Eviction or shutdown has given the pod a failure.
    Evicted(String),
    /// Nothing of the pod runs any more.
    Stopped(String),
    /// Nothing of the pod is left, and its worker has ended.
    Finished(String),
}

/// The ways to one worker.
#[derive(Clone)]
pub(super) struct Channels {
    pub notices: mpsc::UnboundedSender<WorkerNotice>,
    pub desired: watch::Sender<DesiredState>,
    pub view: watch::Receiver<WorkerView>,
    pub events: EventRecorder,
}

#[derive(Clone)]
pub struct PodStore {
    pods: watch::Sender<BTreeMap<String, Channels>>,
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

/// How much of the node the directory holds. It grows as the sources of pods are read after a start.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    LacksRunningPods,
    /// A source is still unread, but every pod that runs is here.
    HasRunningPods,
    Complete,
}

#[derive(Debug, thiserror::Error)]
#[error("some of the node's pods are not known yet, because the runtime or a source of pods has not answered")]
pub struct Incomplete;

/// A pod as it was when it was looked up.
pub struct PodSnapshot {
    pub pod: Arc<Pod>,
    pub mirror: Option<Arc<Pod>>,
    pub status: Arc<PodStatus>,
    pub stage: Stage,
    pub running: Arc<RunningProcesses>,
    channels: Channels,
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
        let is_current = |Channels { desired, view, .. }: &&Channels| {
            !desired.borrow().removed || view.borrow().running.sandbox.is_some()
        };
        self.pods.borrow().values().filter(is_current).map(listing).collect()
    }

    /// Also those that have only their clean-up left.
    pub fn with_leftovers(&self) -> Vec<PodSnapshot> {
        self.pods.borrow().values().map(listing).collect()
    }

    /// While one pod makes way for another of its name, this is the newer.
    pub fn find(&self, namespace: &str, name: &str) -> Option<PodSnapshot> {
        let all = self.pods.borrow();
        let named = all.values().filter(|one| one.is_named(namespace, name));
        named.min_by_key(|one| one.desired.borrow().removed).map(listing)
    }

    /// Just after a start, a pod that is not here may only be unread so far.
    pub async fn find_once_read(&self, namespace: &str, name: &str) -> Option<PodSnapshot> {
        let mut pods = self.pods.subscribe();
        tokio::select! {
            _ = pods.wait_for(|all| all.values().any(|one| one.is_named(namespace, name))) => {}
            () = self.complete() => {}
            () = sleep(SOURCE_PATIENCE) => {}
        }
        self.find(namespace, name)
    }

    /// For those who list all pods, and would take a missing one for a deleted one. It waits only just after a start.
    pub async fn await_all(&self) -> Result<(), Incomplete> {
        let is_observed = |one: &Channels| one.desired.borrow().removed || one.view.borrow().status.is_some();
        let deadline = self.created_at + SOURCE_PATIENCE;
        if Instant::now() < deadline {
            let mut changes = self.changes();
            let all_are_observed = async {
                self.complete().await;
                while !self.pods.borrow().values().all(is_observed) && changes.changed().await.is_ok() {}
            };
            drop(timeout_at(deadline, all_are_observed).await);
        }
        if *self.coverage.borrow() == Coverage::LacksRunningPods { Err(Incomplete) } else { Ok(()) }
    }

    /// By the UID that EndpointSlices know, which for a static pod is its mirror's. A pod without a status is left out.
    pub fn reach(&self) -> BTreeMap<String, PodEndpoint> {
        let of = |Channels { view, .. }: &Channels| {
            let WorkerView { status, status_object_uid, .. } = view.borrow().clone();
            let (status, uid) = status.zip(status_object_uid)?;
            let ips = status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect();
            Some((uid, PodEndpoint { is_ready: status.holds("Ready"), ips }))
        };
        self.pods.borrow().values().filter_map(of).collect()
    }

    /// Told whenever a pod has gone or has a new status.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Whether every worker has seen the runtime.
    pub fn all_have_begun(&self) -> bool {
        self.pods.borrow().values().all(|one| one.view.borrow().status.is_some())
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.pods.borrow().contains_key(uid)
    }

    /// Returns once every source has been read.
    pub async fn complete(&self) {
        drop(self.coverage.subscribe().wait_for(|coverage| *coverage == Coverage::Complete).await);
    }

    pub(super) fn set_coverage(&self, coverage: Coverage) {
        self.coverage.send_replace(coverage);
    }

    pub(super) fn add(&self, uid: &str, channels: Channels) {
        self.pods.send_modify(|all| drop(all.insert(uid.to_owned(), channels)));
    }

    pub(super) fn channels(&self, uid: &str) -> Option<Channels> {
        self.pods.borrow().get(uid).cloned()
    }

    pub(super) fn remove(&self, uid: &str) {
        self.pods.send_modify(|all| drop(all.remove(uid)));
        self.changes.send_replace(());
    }
}

impl Channels {
    fn is_named(&self, namespace: &str, name: &str) -> bool {
        self.desired.borrow().pod.full_name() == (namespace, name)
    }
}

fn listing(channels: &Channels) -> PodSnapshot {
    let DesiredState { pod, mirror, .. } = channels.desired.borrow().clone();
    let WorkerView { status, stage, running, .. } = channels.view.borrow().clone();
    let status = status.unwrap_or_else(|| Arc::new(pod.status.clone()));
    PodSnapshot { pod, mirror, status, stage, running, channels: channels.clone() }
}

impl PodSnapshot {
    pub fn events(&self) -> &EventRecorder {
        &self.channels.events
    }

    /// The pod ends Failed. If it is already ending, only a shorter grace period counts.
    pub fn end(&self, failure: Failure) {
        self.channels.desired.send_modify(|desired| desired.failure = Some(failure));
        self.channels.notices.send(WorkerNotice::Evicted(self.pod.meta.uid.clone())).ok();
    }

    pub fn is_ending(&self) -> bool {
        self.channels.desired.borrow().failure.is_some()
    }

    /// Has the containers and logs removed, if the API server knows that the pod has ended. Says whether it does.
    pub fn discard_if_ended(&self) -> bool {
        let is_due = self.stage < Stage::Removed && self.pod.status.is_terminal();
        self.channels.desired.send_if_modified(|desired| is_due && !std::mem::replace(&mut desired.discarded, true))
    }

    pub async fn reaches(&self, stage: Stage) {
        drop(self.channels.view.clone().wait_for(|view| view.stage >= stage).await);
    }

    pub async fn end_is_reported(&self) {
        drop(self.channels.desired.subscribe().wait_for(DesiredState::is_end_reported).await);
    }
}
