//! Tells everything that keeps a copy of API objects that etcd has been restored from a snapshot.
//!
//! A restore undoes changes without a watch event. Unless the operator bumps the revision, it also hands out resource
//! versions a second time, so a watch that resumes is neither refused nor told what it has missed.

use tokio::sync::watch;
use tracing::warn;

/// A broadcast channel for signs of a restore. Its clones share the channel.
#[derive(Clone, Default)]
pub struct RestoreNotifier(watch::Sender<()>);

impl RestoreNotifier {
    /// Makes every reflector relist. A false alarm costs those lists, and does no other harm.
    pub fn announce(&self, evidence: &str) {
        warn!(evidence, "etcd may have been restored from a snapshot; listing everything again");
        self.0.send_replace(());
    }

    /// The receiver changes with each later announcement.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }
}
