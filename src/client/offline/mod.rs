//! `--offline-start`: copies of what the API server has said, for a start without it. They include Secrets and tokens.
//!
//! A watch keeps a [`Journal`] named `watch.HASH`. A single answer is kept for its pod, as `UID.HASH`.

mod journal;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use keelet_config::Config;
use keelet_host::files::tree;
use keelet_host::{blocking, files, lock};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use tracing::warn;

pub(super) use self::journal::{Journal, Lines};
use super::{ApiClient, Error};

/// How long the API server may be silent before a copy stands in for it.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct OfflineCache {
    dir: PathBuf,
    /// By file name.
    journals: Mutex<HashMap<String, Weak<Journal>>>,
}

impl OfflineCache {
    /// Without the flag, this erases the cache.
    pub fn open(config: &Config) -> io::Result<Option<Arc<Self>>> {
        let all_versions = config.paths.own().join("offline");
        if !config.options.offline_start {
            return tree::remove(&all_versions).map(|()| None);
        }
        let dir = all_versions.join("v1");
        files::make_dirs(&dir, 0o700)?;
        Ok(Some(Arc::new(Self { dir, journals: Mutex::default() })))
    }

    pub(super) fn journal(&self, query: &str) -> Arc<Journal> {
        let name = file_name("watch", query);
        let mut journals = lock(&self.journals);
        journals.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let journal = Arc::new(Journal::new(self.dir.join(&name)));
            journals.insert(name, Arc::downgrade(&journal));
            journal
        })
    }

    /// Removes what no watch follows and no pod owns. It blocks.
    pub fn sweep(&self, is_pod: impl Fn(&str) -> bool) -> io::Result<()> {
        for name in files::names_in(&self.dir)? {
            let stem = name.trim_end_matches(".draft");
            let mut journals = lock(&self.journals);
            let is_followed = journals.get(stem).is_some_and(|journal| journal.strong_count() > 0);
            if !is_followed && !stem.rsplit_once('.').is_some_and(|(owner, _)| is_pod(owner)) {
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

impl ApiClient {
    /// The answer to a pod's `request`. With the cache it is kept under `key`, and stands in while the server is away.
    pub async fn remembered<T: Serialize + DeserializeOwned>(
        &self,
        pod_uid: &str,
        key: &str,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let Some(cache) = &self.cache else { return request.await };
        let answer = match self.recall(pod_uid, key).await {
            None => request.await?,
            Some(copy) => match self.unless_away(request).await {
                None => return Ok(copy),
                Some(answer) => answer?,
            },
        };
        let path = cache.dir.join(file_name(pod_uid, key));
        let json = serde_json::to_vec(&answer).unwrap_or_default();
        let keep = move || match std::fs::read(&path) {
            Ok(kept) if kept == json => Ok(()),
            _ => files::write_durably(&path, &json, 0o600),
        };
        blocking(keep).await.unwrap_or_else(|error| warn!(%error, "cannot keep a copy for an offline start"));
        Ok(answer)
    }

    pub async fn recall<T: DeserializeOwned>(&self, pod_uid: &str, key: &str) -> Option<T> {
        let path = self.cache.as_ref()?.dir.join(file_name(pod_uid, key));
        serde_json::from_slice(&blocking(|| std::fs::read(path)).await.ok()?).ok()
    }

    /// `None` if the API server is away. One that answers others is only slow, and is waited for.
    pub(super) async fn unless_away<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Option<Result<T, Error>> {
        let contact = self.contact()?;
        let began = Instant::now();
        let mut request = Box::pin(request);
        if contact.outage().is_some() {
            return None;
        }
        let answer = match timeout(PATIENCE, &mut request).await {
            Ok(answer) => answer,
            Err(_) if contact.has_answered_since(began) => request.await,
            Err(_) => Err(contact.note_silence(PATIENCE)),
        };
        Some(answer).filter(|answer| !answer.as_ref().is_err_and(Error::is_transient))
    }
}
