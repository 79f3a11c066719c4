//! The locks that keep iSCSI volumes from working on one target or portal at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use keelet_host::lock;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

/// Lets one volume at a time work on a target's sessions, or on a portal's discovery record.
#[derive(Default)]
pub struct IscsiLocks {
    by_name: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// When each portal last failed to answer. Its lock lets one volume at a time log in again.
    pub silent_portals: tokio::sync::Mutex<HashMap<String, Instant>>,
}

impl IscsiLocks {
    /// `name` is an IQN or a portal.
    pub async fn lock(&self, name: &str) -> OwnedMutexGuard<()> {
        let mutex = {
            let mut mutexes = lock(&self.by_name);
            mutexes.retain(|_, mutex| mutex.strong_count() > 0);
            let known = mutexes.entry(name.to_lowercase()).or_default();
            let mutex: Arc<_> = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&mutex);
            mutex
        };
        mutex.lock_owned().await
    }
}
