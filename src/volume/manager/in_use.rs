//! The link to the Node's status: claims go into `volumesInUse`, and `volumesAttached` comes back.

use std::collections::BTreeMap;
use std::sync::Mutex;

use keelet_host::lock;
use keelet_model::NodeStatus;
use tokio::sync::watch;

/// What `volumesInUse` should be. Each revision needs a patch of its own, even if the names are as before.
#[derive(Clone, Debug, PartialEq)]
pub struct InUse {
    revision: u64,
    pub names: Vec<String>,
}

/// What the API server has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// Of the last [`InUse`] that was patched in.
    revision: u64,
    pub in_use: Vec<String>,
    /// Device paths by unique name.
    pub attached: BTreeMap<String, String>,
}

/// The end for the task that owns the Node's status.
pub struct NodeLink {
    /// `None` until the node's volumes have been rebuilt. The field must stay as it is until then.
    pub in_use: watch::Receiver<Option<InUse>>,
    answers: watch::Sender<Option<Answer>>,
}

impl NodeLink {
    /// `status` must be no older than the reply to the patch that carried `sent`.
    pub fn answer(&self, sent: Option<&InUse>, status: &NodeStatus) {
        let answer = Some(Answer {
            revision: sent.map_or(0, |sent| sent.revision),
            in_use: status.volumes_in_use.clone(),
            attached: status.volumes_attached.iter().map(|one| (one.name.clone(), one.device_path.clone())).collect(),
        });
        self.answers.send_if_modified(|old| std::mem::replace(old, answer.clone()) != answer);
    }
}

pub struct Claims {
    /// Each volume's unique name and the revision that added it, by the volume's key.
    names: Mutex<BTreeMap<String, (String, u64)>>,
    in_use: watch::Sender<Option<InUse>>,
    answers: watch::Receiver<Option<Answer>>,
}

impl Claims {
    pub fn new() -> (Self, NodeLink) {
        let (in_use, wanted) = watch::channel(None);
        let (answer, answers) = watch::channel(None);
        (Self { names: Default::default(), in_use, answers }, NodeLink { in_use: wanted, answers: answer })
    }

    /// Publishes the first list, from keys and names.
    pub fn open(&self, found: impl IntoIterator<Item = (String, String)>) {
        self.change(|names, revision| names.extend(found.into_iter().map(|(key, name)| (key, (name, revision)))));
    }

    /// Returns once the API server has stored the name.
    pub async fn claim(&self, key: &str, name: &str) {
        let known = lock(&self.names).get(key).filter(|(known, _)| known == name).map(|(_, since)| *since);
        let since = known
            .unwrap_or_else(|| self.change(|names, revision| drop(names.insert(key.into(), (name.into(), revision)))));
        self.wait_for(|answer| (answer.revision >= since).then_some(())).await;
    }

    pub fn release(&self, key: &str) {
        if lock(&self.names).contains_key(key) {
            self.change(|names, _| drop(names.remove(key)));
        }
    }

    /// Returns the device's path once the controller has attached the volume.
    pub async fn attachment(&self, name: &str) -> String {
        self.wait_for(|answer| answer.attached.get(name).cloned()).await
    }

    pub async fn first_answer(&self) -> Answer {
        self.wait_for(|answer| Some(answer.clone())).await
    }

    async fn wait_for<T>(&self, look: impl Fn(&Answer) -> Option<T>) -> T {
        let mut answers = self.answers.clone();
        loop {
            if let Some(found) = answers.borrow_and_update().as_ref().and_then(&look) {
                return found;
            }
            if answers.changed().await.is_err() {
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
        self.in_use.send_replace(Some(InUse { revision, names: list }));
        revision
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_claim_is_answered_only_by_a_patch_that_came_after_it() {
        let (claims, link) = Claims::new();
        assert_eq!(*link.in_use.borrow(), None);
        claims.open([("a".into(), "a".into())]);
        let is_granted = || claims.claim("a", "a").now_or_never().is_some();
        let report = |sent: Option<InUse>| link.answer(sent.as_ref(), &NodeStatus::default());
        report(None);
        assert!(!is_granted());
        let first = link.in_use.borrow().clone();
        report(first.clone());
        assert!(is_granted());

        // The release may have reached the API server, though its reply has not reached us.
        claims.release("a");
        assert!(!is_granted());
        report(first);
        assert!(!is_granted());
        report(link.in_use.borrow().clone());
        assert!(is_granted());
    }
}
