//! The pods that each source wants on the node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelet_model::{Pod, PodSource};

use crate::pod::relist::RuntimePod;

#[derive(Default)]
pub struct PodsOfSource {
    /// Keyed by UID.
    pub pods: BTreeMap<String, Arc<Pod>>,
    /// The UIDs or manifests that the source has but could not read.
    pub unreadable: BTreeSet<String>,
}

/// A source that has not been read has no entry, and none of its pods is stopped.
#[derive(Default)]
pub struct SourcePods(BTreeMap<PodSource, PodsOfSource>);

impl SourcePods {
    pub fn of(&self, source: PodSource) -> Option<&PodsOfSource> {
        self.0.get(&source)
    }

    /// The source counts as read from now on.
    pub fn of_mut(&mut self, source: PodSource) -> &mut PodsOfSource {
        self.0.entry(source).or_default()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.0.values().flat_map(|source| source.pods.values())
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.0.values().any(|source| source.pods.contains_key(uid))
    }

    pub fn are_all_read(&self) -> bool {
        PodSource::ALL.iter().all(|source| self.0.contains_key(source))
    }

    /// Whether every source that could own this pod has been read, and does not have it.
    pub fn is_orphan(&self, uid: &str, found: &RuntimePod) -> bool {
        let disowns = |source: &PodSource| {
            self.0.get(source).is_some_and(|PodsOfSource { pods, unreadable }| {
                // The kubelet does not record a pod's manifest, so any unreadable one could be it.
                let may_be_unreadable = match &found.manifest {
                    Some(manifest) => unreadable.contains(manifest),
                    None => found.source == Some(PodSource::File) && !unreadable.is_empty(),
                };
                !pods.contains_key(uid) && !unreadable.contains(uid) && !may_be_unreadable
            })
        };
        found.source.as_ref().map_or_else(|| PodSource::ALL.iter().all(disowns), disowns)
    }
}
