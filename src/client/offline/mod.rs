//! The offline cache of `--offline-start`: copies of API objects, including Secrets and tokens, for a start without the
//! API server.
//!
//! Each reflector keeps a [`Journal`] named `watch.HASH`. The response to a pod's single request is kept as `UID.HASH`.

mod fallback;
mod journal;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use aws_lc_rs::digest::{SHA256, digest};
use keelet_config::Config;
use keelet_host::files::tree;
use keelet_host::{files, lock};

pub(super) use self::journal::{Journal, Lines};

/// The cache's directory, and the journals that are open in it.
pub struct OfflineCache {
    dir: PathBuf,
    /// Keyed by file name.
    journals: Mutex<HashMap<String, Weak<Journal>>>,
}

impl OfflineCache {
    /// Opens the cache. Without `--offline-start`, it erases the cache and returns `None`.
    pub fn open(config: &Config) -> io::Result<Option<Arc<Self>>> {
        let all_versions = config.paths.keelet_state().join("offline");
        if !config.options.offline_start {
            return tree::remove(&all_versions).map(|()| None);
        }
        let dir = all_versions.join("v1");
        files::make_dirs(&dir, 0o700)?;
        Ok(Some(Arc::new(Self { dir, journals: Mutex::default() })))
    }

    /// The journal for a query. Reflectors with the same query share it.
    pub(super) fn journal(&self, query: &str) -> Arc<Journal> {
        let name = file_name("watch", query);
        let mut journals = lock(&self.journals);
        journals.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let journal = Arc::new(Journal::new(self.dir.join(&name)));
            journals.insert(name, Arc::downgrade(&journal));
            journal
        })
    }

    /// The file that caches the response to one of a pod's requests.
    fn response_path(&self, pod_uid: &str, key: &str) -> PathBuf {
        self.dir.join(file_name(pod_uid, key))
    }

    /// Removes the files that no reflector uses and no pod owns. It blocks.
    pub fn remove_unused(&self, is_pod: impl Fn(&str) -> bool) -> io::Result<()> {
        for name in files::names_in(&self.dir)? {
            let stem = name.trim_end_matches(".draft");
            let mut journals = lock(&self.journals);
            let is_in_use = journals.get(stem).is_some_and(|journal| journal.strong_count() > 0);
            if !is_in_use && !stem.rsplit_once('.').is_some_and(|(owner, _)| is_pod(owner)) {
                journals.remove(stem);
                files::remove_file(&self.dir.join(&name))?;
            }
        }
        Ok(())
    }
}

fn file_name(owner: &str, key: &str) -> String {
    format!("{owner}.{:.32}", hex::encode(digest(&SHA256, key.as_bytes())))
}
