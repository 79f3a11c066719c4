//! One lock for each claim, so that a pod never prepares a claim that another is just unpreparing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use keelet_host::lock;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::state::ClaimKey;

#[derive(Default)]
pub struct ClaimLocks(Mutex<BTreeMap<ClaimKey, Weak<AsyncMutex<()>>>>);

impl ClaimLocks {
    /// Every caller locks in the order of the keys, so no two wait for each other.
    pub async fn lock_all(&self, keys: BTreeSet<ClaimKey>) -> Vec<OwnedMutexGuard<()>> {
        let mut guards = Vec::new();
        for key in keys {
            guards.push(self.lock_of(key).lock_owned().await);
        }
        guards
    }

    fn lock_of(&self, key: ClaimKey) -> Arc<AsyncMutex<()>> {
        let mut locks = lock(&self.0);
        locks.retain(|_, lock| lock.strong_count() > 0);
        let found = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key, Arc::downgrade(&found));
        found
    }
}
