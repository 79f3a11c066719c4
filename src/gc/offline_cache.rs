//! Removes from the offline cache what no pod needs any more.

use std::time::Duration;

use keelet_host::blocking;
use tokio::time::sleep;
use tracing::warn;

use crate::client::ApiClient;
use crate::pod::PodStore;

/// This is also the time that pods get to open their watches after the API server has listed them.
const PERIOD: Duration = Duration::from_secs(15);

/// Sweeps periodically while the API server is reachable. It returns at once if there is no cache.
pub async fn sweep(api: &ApiClient, pods: &PodStore) {
    let Some((cache, reachability)) = api.cache.as_ref().zip(api.reachability()) else { return };
    pods.wait_for_sources().await;
    loop {
        sleep(PERIOD).await;
        // A pod whose worker still waits for the runtime has opened no watch, so its entries would look unused.
        if reachability.outage().is_none() && pods.all_have_status() {
            let cache = cache.clone();
            let pods = pods.clone();
            let swept = blocking(move || cache.remove_unused(|uid| pods.contains(uid))).await;
            swept.unwrap_or_else(|error| warn!(%error, "cannot tidy the offline cache"));
        }
    }
}
