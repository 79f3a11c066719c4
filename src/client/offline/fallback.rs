//! Requests that fall back to the offline cache while the API server is unreachable.

use std::time::Duration;

use keelet_host::{blocking, files};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::client::{ApiClient, Error};

/// How long the API server may be silent before the cached copy is used.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(3);

impl ApiClient {
    /// Runs a pod's `request`. Under `--offline-start`, the response is cached under `key`, and that copy is returned
    /// while the API server is unreachable.
    pub async fn with_offline_fallback<T: Serialize + DeserializeOwned>(
        &self,
        pod_uid: &str,
        key: &str,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let Some(cache) = &self.cache else { return request.await };
        let response = match self.read_offline_copy(pod_uid, key).await {
            None => request.await?,
            Some(copy) => match self.unless_unreachable(request).await {
                None => return Ok(copy),
                Some(response) => response?,
            },
        };
        let path = cache.response_path(pod_uid, key);
        let json = serde_json::to_vec(&response).unwrap_or_default();
        let keep = move || match std::fs::read(&path) {
            Ok(kept) if kept == json => Ok(()),
            _ => files::write_durably(&path, &json, 0o600),
        };
        blocking(keep).await.unwrap_or_else(|error| warn!(%error, "cannot keep a copy for an offline start"));
        Ok(response)
    }

    /// Reads what [`Self::with_offline_fallback`] has cached, without a request.
    pub async fn read_offline_copy<T: DeserializeOwned>(&self, pod_uid: &str, key: &str) -> Option<T> {
        let path = self.cache.as_ref()?.response_path(pod_uid, key);
        serde_json::from_slice(&blocking(|| std::fs::read(path)).await.ok()?).ok()
    }

    /// Runs `request`, but returns `None` if the API server is unreachable or fails transiently. A server that responds
    /// to other requests is only slow, so it is waited for.
    pub(in crate::client) async fn unless_unreachable<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Option<Result<T, Error>> {
        let reachability = self.reachability()?;
        let started = Instant::now();
        let mut request = Box::pin(request);
        if reachability.outage().is_some() {
            return None;
        }
        let response = match timeout(FALLBACK_TIMEOUT, &mut request).await {
            Ok(response) => response,
            Err(_) if reachability.has_responded_since(started) => request.await,
            Err(_) => Err(reachability.record_timeout(FALLBACK_TIMEOUT)),
        };
        Some(response).filter(|response| !response.as_ref().is_err_and(Error::is_transient))
    }
}
