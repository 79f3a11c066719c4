//! Takes out of the offline cache what no pod needs any more.

use std::time::Duration;

use keelet_host::blocking;
use tokio::time::sleep;
use tracing::warn;

use crate::client::ApiClient;
use crate::pod::PodStore;

/// Also the time that pods get, after the API server's list, to open their watches.
const PERIOD: Duration = Duration::from_secs(15);

pub async fn sweep(api: &ApiClient, pods: &PodStore) {
    let Some((cache, contact)) = api.cache.as_ref().zip(api.contact()) else { return };
    pods.complete().await;
    loop {
        sleep(PERIOD).await;
        // A pod that cannot see the runtime has opened no watch.
        if contact.outage().is_none() && pods.all_have_begun() {
            let cache = cache.clone();
            let pods = pods.clone();
            let swept = blocking(move || cache.sweep(|uid| pods.contains(uid))).await;
            swept.unwrap_or_else(|error| warn!(%error, "cannot tidy the offline cache"));
        }
    }
}
