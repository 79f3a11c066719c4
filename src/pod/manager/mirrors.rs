//! Matches static pods with their mirror pods.

use std::sync::Arc;

use keelet_model::Pod;

use super::workers::Workers;

/// Gives each static pod's worker its mirror pod among `existing`. Returns the static pods that lack one.
pub fn assign(workers: &mut Workers, existing: &[Arc<Pod>]) -> Vec<Arc<Pod>> {
    let mut missing = Vec::new();
    for (uid, worker) in workers.iter_mut().filter(|(_, worker)| worker.desired().pod.is_static()) {
        let pod = worker.desired().pod.clone();
        let own =
            existing.iter().find(|mirror| mirror.mirror_of() == Some(uid) && mirror.full_name() == pod.full_name());
        let own = own.filter(|mirror| mirror.meta.deletion_timestamp.is_none());
        worker.change_desired(|desired| desired.mirror = own.cloned());
        if own.is_none() && !worker.desired().removed && worker.desired().held.is_none() {
            missing.push(pod);
        }
    }
    missing
}

/// The mirror pods to delete: those being deleted, those in the way of a missing one, and those without a static pod.
pub fn stale(existing: &[Arc<Pod>], missing: &[Arc<Pod>], may_exist: impl Fn(&str) -> bool) -> Vec<Arc<Pod>> {
    let is_stale = |mirror: &&Arc<Pod>| {
        mirror.meta.deletion_timestamp.is_some()
            || missing.iter().any(|pod| pod.full_name() == mirror.full_name())
            || mirror.mirror_of().is_some_and(|uid| !may_exist(uid))
    };
    existing.iter().filter(is_stale).cloned().collect()
}
