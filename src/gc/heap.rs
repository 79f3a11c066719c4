//! Returns freed memory to the kernel. The allocator would keep what a burst of pods, a list or a scrape has taken.

use std::time::Duration;

use keelet_host::{blocking, process};

const TRIM_PERIOD: Duration = Duration::from_secs(10);

/// The first time, the code that only the start has needed goes too.
pub async fn trim_periodically() {
    tokio::time::sleep(TRIM_PERIOD).await;
    blocking(process::release_startup_code).await;
    loop {
        blocking(process::release_free_memory).await;
        tokio::time::sleep(TRIM_PERIOD).await;
    }
}
