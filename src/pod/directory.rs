//! The pods that the node knows, for whoever wants to look.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use futures::stream::{FuturesUnordered, StreamExt};
use k8s_openapi::api::core::v1::PodStatus;
use tokio::sync::watch;

use super::worker::{Orders, View};
use crate::cluster::model::Pod;

type Channels = (watch::Receiver<Orders>, watch::Receiver<View>);

#[derive(Clone, Default)]
pub struct Directory(watch::Sender<BTreeMap<String, Channels>>);

pub struct Listing {
    pub pod: Arc<Pod>,
    pub mirror: Option<Arc<Pod>>,
    pub status: Arc<PodStatus>,
}

impl Directory {
    /// Every pod that a source wants.
    pub fn all(&self) -> Vec<Listing> {
        self.0.borrow().values().filter(|(orders, _)| !orders.borrow().removed).map(listing).collect()
    }

    /// While one pod makes way for another of its name, this is the newer.
    pub fn find(&self, namespace: &str, name: &str) -> Option<Listing> {
        let all = self.0.borrow();
        let named = all.values().filter(|(orders, _)| orders.borrow().pod.full_name() == (namespace, name));
        named.min_by_key(|(orders, _)| orders.borrow().removed).map(listing)
    }

    /// Whether each pod is ready, by UID, as soon as that differs from `known`. A pod without a status is left out.
    pub async fn readiness_unlike(&self, known: &BTreeMap<String, bool>) -> BTreeMap<String, bool> {
        let mut members = self.0.subscribe();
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

    pub(super) fn add(&self, uid: &str, channels: Channels) {
        self.0.send_modify(|all| drop(all.insert(uid.to_owned(), channels)));
    }

    pub(super) fn remove(&self, uid: &str) {
        self.0.send_modify(|all| drop(all.remove(uid)));
    }
}

fn listing((orders, view): &Channels) -> Listing {
    let Orders { pod, mirror, .. } = orders.borrow().clone();
    let status = view.borrow().status.clone().unwrap_or_else(|| Arc::new(pod.status.clone()));
    Listing { pod, mirror, status }
}
