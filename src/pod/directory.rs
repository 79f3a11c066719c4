//! The pods that the node knows, for whoever wants to look at one or end it.

use std::collections::BTreeMap;
use std::future::ready;
use std::path::PathBuf;
use std::sync::Arc;

use futures::stream::{FuturesUnordered, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use tokio::sync::watch;

use super::Failure;
use super::worker::{Orders, Stage, View};
use crate::cluster::model::{Pod, StatusExt};

pub(super) type Channels = (watch::Sender<Orders>, watch::Receiver<View>);

#[derive(Clone, Default)]
pub struct Directory {
    pods: watch::Sender<BTreeMap<String, Channels>>,
    is_complete: watch::Sender<bool>,
}

/// A pod as it was when it was looked up.
pub struct Listing {
    pub pod: Arc<Pod>,
    pub mirror: Option<Arc<Pod>>,
    pub status: Arc<PodStatus>,
    pub stage: Stage,
    pub presence: Arc<Presence>,
    channels: Channels,
}

/// What runs of a pod.
#[derive(Default, PartialEq)]
pub struct Presence {
    pub sandbox: Option<Process>,
    pub containers: Vec<Process>,
    /// How many containers that have ended the runtime still has.
    pub exited: usize,
}

/// A running container, or without a name a sandbox.
#[derive(Default, PartialEq)]
pub struct Process {
    pub name: String,
    pub id: String,
    pub image: String,
    pub started_at: Timestamp,
    /// This and the next are unknown for what runs in a virtual machine.
    pub pid: Option<i32>,
    pub cgroup: Option<PathBuf>,
    pub log: PathBuf,
}

impl Directory {
    /// Every pod that a source wants, or that has yet to stop.
    pub fn all(&self) -> Vec<Listing> {
        let is_current =
            |(orders, view): &&Channels| !orders.borrow().removed || view.borrow().presence.sandbox.is_some();
        self.pods.borrow().values().filter(is_current).map(listing).collect()
    }

    /// While one pod makes way for another of its name, this is the newer.
    pub fn find(&self, namespace: &str, name: &str) -> Option<Listing> {
        let all = self.pods.borrow();
        let named = all.values().filter(|(orders, _)| orders.borrow().pod.full_name() == (namespace, name));
        named.min_by_key(|(orders, _)| orders.borrow().removed).map(listing)
    }

    /// Whether each pod is ready, by UID, as soon as that differs from `known`. A pod without a status is left out.
    pub async fn readiness_unlike(&self, known: &BTreeMap<String, bool>) -> BTreeMap<String, bool> {
        let mut members = self.pods.subscribe();
        loop {
            let mut views: Vec<_> =
                members.borrow_and_update().iter().map(|(uid, (_, view))| (uid.clone(), view.clone())).collect();
            let read = |(uid, view): &mut (String, watch::Receiver<View>)| {
                let status = view.borrow_and_update().status.clone()?;
                let is_ready =
                    status.conditions.iter().flatten().any(|one| one.type_ == "Ready" && one.status == "True");
                Some((uid.clone(), is_ready))
            };
            let readiness = views.iter_mut().filter_map(read).collect();
            if readiness != *known {
                return readiness;
            }
            let changes: FuturesUnordered<_> = views.iter_mut().map(|(_, view)| view.changed()).collect();
            tokio::select! {
                _ = members.changed() => {}
                true = changes.any(|change| ready(change.is_ok())) => {}
            }
        }
    }

    /// Returns once every source has been read.
    pub async fn complete(&self) {
        drop(self.is_complete.subscribe().wait_for(|is_complete| *is_complete).await);
    }

    pub(super) fn mark_complete(&self) {
        self.is_complete.send_replace(true);
    }

    pub(super) fn add(&self, uid: &str, channels: Channels) {
        self.pods.send_modify(|all| drop(all.insert(uid.to_owned(), channels)));
    }

    pub(super) fn remove(&self, uid: &str) {
        self.pods.send_modify(|all| drop(all.remove(uid)));
    }
}

fn listing(channels: &Channels) -> Listing {
    let (Orders { pod, mirror, .. }, View { status, stage, presence }) =
        (channels.0.borrow().clone(), channels.1.borrow().clone());
    let status = status.unwrap_or_else(|| Arc::new(pod.status.clone()));
    Listing { pod, mirror, status, stage, presence, channels: channels.clone() }
}

impl Listing {
    /// The pod ends Failed. If it is already ending, only a shorter grace period counts.
    pub fn end(&self, failure: Failure) {
        self.channels.0.send_modify(|orders| orders.failure = Some(failure));
    }

    pub fn is_ending(&self) -> bool {
        self.channels.0.borrow().failure.is_some()
    }

    /// Has the containers and logs removed, if the API server knows that the pod has ended. Says whether it does.
    pub fn discard_if_ended(&self) -> bool {
        let is_due = self.stage < Stage::Wiped && self.pod.status.is_terminal();
        self.channels.0.send_if_modified(|orders| is_due && !std::mem::replace(&mut orders.discarded, true))
    }

    pub async fn reaches(&self, stage: Stage) {
        drop(self.channels.1.clone().wait_for(|view| view.stage >= stage).await);
    }

    pub async fn end_is_reported(&self) {
        let is_reported = |orders: &Orders| orders.api_object().is_none_or(|object| object.status.is_terminal());
        drop(self.channels.0.subscribe().wait_for(is_reported).await);
    }
}
