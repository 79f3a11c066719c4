//! The pods that the node knows, for whoever wants to look.

use std::collections::BTreeMap;
use std::sync::Arc;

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
