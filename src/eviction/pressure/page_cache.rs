//! Has the kernel drop clean page cache before a lack of memory counts.
//!
//! The working set includes cache that was read twice. So a node whose pods only read files would seem short of memory,
//! and lose pods, although the kernel would have given that memory up at once.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::blocking;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tracing::debug;

use super::observer::Observer;
use super::thresholds::Threshold;
use crate::resources::CgroupManager;

/// An eviction is put off by no more than this.
const TIME_LIMIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct CacheReclaimer {
    /// Held while the kernel works, which may be for longer than the limit.
    is_busy: Arc<Mutex<()>>,
}

impl CacheReclaimer {
    /// `shortfalls` are the memory thresholds that are met, each with the bytes that it lacks. Returns whether anything
    /// was reclaimed. If the cache could not make up for one of them, the shortage is real, and no time is spent.
    pub async fn reclaim(&self, observer: &Arc<Observer>, shortfalls: Vec<(Threshold, i64)>) -> bool {
        let Some(guard) = self.is_busy.clone().try_lock_owned().ok().filter(|_| !shortfalls.is_empty()) else {
            return false;
        };
        let observer = observer.clone();
        let work = blocking(move || {
            let _guard = guard;
            let mut requests = Vec::new();
            for (threshold, lacking) in shortfalls {
                let cgroup = observer.cgroup_of(threshold.signal);
                // Freeing the threshold's value on top makes the next time come later.
                let Some(bytes) = bytes_to_reclaim(&observer.cgroups, &cgroup, lacking, threshold.value) else {
                    return false;
                };
                requests.push((bytes, cgroup));
            }
            // The pods' cgroup is part of the node's, so one request serves both.
            let Some((_, innermost)) = requests.iter().max_by_key(|(_, cgroup)| cgroup.components().count()) else {
                return false;
            };
            let bytes = requests.iter().map(|(bytes, _)| *bytes).max().unwrap_or(0);
            let outcome = observer.cgroups.reclaim_cache(innermost, bytes);
            debug!(cgroup = %innermost.display(), bytes, ?outcome, "reclaimed page cache");
            true
        });
        timeout(TIME_LIMIT, work).await.unwrap_or(true)
    }
}

/// Returns `None` if the cgroup has less active cache than is `lacking`. Mapped files do not count, since they are the
/// programs that run, which would be read again at once.
fn bytes_to_reclaim(cgroups: &CgroupManager, cgroup: &Path, lacking: i64, margin: i64) -> Option<i64> {
    let memory = cgroups.stats(cgroup).memory()?;
    let spare = Some(memory.active_file - memory.mapped_file).filter(|spare| *spare >= lacking)?;
    // The kernel takes the inactive cache first, which does not lower the working set.
    Some(memory.inactive_file + spare.min(lacking.saturating_add(margin)))
}
