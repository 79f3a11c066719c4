//! The link to the Node's status, through which volumes enter `volumesInUse` and are awaited in `volumesAttached`.

use std::collections::BTreeMap;
use std::sync::Mutex;

use keelet_host::lock;
use keelet_model::NodeStatus;
use tokio::sync::watch;

use crate::watch_channel::send_if_different;

/// What `volumesInUse` should be. Each revision needs a patch of its own, even if the names are as before.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumesInUse {
    revision: u64,
    pub names: Vec<String>,
}

/// The volumes in the Node's status, as the API server has stored them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeVolumeStatus {
    /// The revision of the last [`VolumesInUse`] that was patched in.
    revision: u64,
    pub in_use: Vec<String>,
    /// The device paths in `volumesAttached`, keyed by unique name.
    pub attached: BTreeMap<String, String>,
}

/// The end of the link that belongs to the task which writes the Node's status.
pub struct NodeStatusLink {
    /// This is `None` until the node's volumes have been reconstructed. `volumesInUse` must stay as it is until then.
    pub in_use: watch::Receiver<Option<VolumesInUse>>,
    stored_status: watch::Sender<Option<NodeVolumeStatus>>,
}

impl NodeStatusLink {
    /// Reports the status that the API server has stored. It must be no older than the reply to the patch that carried
    /// `sent`.
    pub fn report_stored_status(&self, sent: Option<&VolumesInUse>, status: &NodeStatus) {
        let stored = Some(NodeVolumeStatus {
            revision: sent.map_or(0, |sent| sent.revision),
            in_use: status.volumes_in_use.clone(),
            attached: status.volumes_attached.iter().map(|one| (one.name.clone(), one.device_path.clone())).collect(),
        });
        send_if_different(&self.stored_status, stored);
    }
}

/// The end of the link that belongs to the reconciler.
pub struct InUseReporter {
    /// Each volume's unique name and the revision that added it, keyed by the volume's key.
    names: Mutex<BTreeMap<String, (String, u64)>>,
    in_use: watch::Sender<Option<VolumesInUse>>,
    stored_status: watch::Receiver<Option<NodeVolumeStatus>>,
}

impl InUseReporter {
    pub fn new() -> (Self, NodeStatusLink) {
        let (in_use, wanted) = watch::channel(None);
        let (stored, stored_status) = watch::channel(None);
        (
            Self { names: Default::default(), in_use, stored_status },
            NodeStatusLink { in_use: wanted, stored_status: stored },
        )
    }

    /// Publishes the first list, from pairs of a key and a unique name.
    pub fn publish_initial(&self, found: impl IntoIterator<Item = (String, String)>) {
        self.change(|names, revision| names.extend(found.into_iter().map(|(key, name)| (key, (name, revision)))));
    }

    /// Adds a name, and returns once the API server has stored it.
    pub async fn add(&self, key: &str, name: &str) {
        let known = lock(&self.names).get(key).filter(|(known, _)| known == name).map(|(_, since)| *since);
        let since = known
            .unwrap_or_else(|| self.change(|names, revision| drop(names.insert(key.into(), (name.into(), revision)))));
        self.wait_for(|stored| (stored.revision >= since).then_some(())).await;
    }

    pub fn remove(&self, key: &str) {
        if lock(&self.names).contains_key(key) {
            self.change(|names, _| drop(names.remove(key)));
        }
    }

    /// Returns the device's path once the controller has attached the volume.
    pub async fn wait_for_attach(&self, name: &str) -> String {
        self.wait_for(|stored| stored.attached.get(name).cloned()).await
    }

    pub async fn wait_for_node_status(&self) -> NodeVolumeStatus {
        self.wait_for(|stored| Some(stored.clone())).await
    }

    async fn wait_for<T>(&self, condition: impl Fn(&NodeVolumeStatus) -> Option<T>) -> T {
        let mut stored_status = self.stored_status.clone();
        loop {
            if let Some(found) = stored_status.borrow_and_update().as_ref().and_then(&condition) {
                return found;
            }
            if stored_status.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    fn change(&self, edit: impl FnOnce(&mut BTreeMap<String, (String, u64)>, u64)) -> u64 {
        let mut names = lock(&self.names);
        let revision = self.in_use.borrow().as_ref().map_or(1, |last| last.revision + 1);
        edit(&mut names, revision);
        let mut list: Vec<String> = names.values().map(|(name, _)| name.clone()).collect();
        list.sort();
        list.dedup();
        self.in_use.send_replace(Some(VolumesInUse { revision, names: list }));
        revision
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_name_counts_as_stored_only_after_a_patch_that_came_after_it() {
        let (reporter, link) = InUseReporter::new();
        assert_eq!(*link.in_use.borrow(), None);
        reporter.publish_initial([("a".into(), "a".into())]);
        let is_stored = || reporter.add("a", "a").now_or_never().is_some();
        let report = |sent: Option<VolumesInUse>| link.report_stored_status(sent.as_ref(), &NodeStatus::default());
        report(None);
        assert!(!is_stored());
        let first = link.in_use.borrow().clone();
        report(first.clone());
        assert!(is_stored());

        // The removal may have reached the API server, though its reply has not come back.
        reporter.remove("a");
        assert!(!is_stored());
        report(first);
        assert!(!is_stored());
        report(link.in_use.borrow().clone());
        assert!(is_stored());
    }
}
