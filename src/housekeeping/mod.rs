//! The node looking after itself: [`pressure`] measures it, [`eviction`] relieves it, and [`stats`] tell others.

mod eviction;
mod hand_back;
mod images;
mod logs;
mod offline;
pub mod pressure;
mod shutdown;
pub mod stats;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::config::Config;
use crate::host::{blocking, process};

const TRIM_PERIOD: Duration = Duration::from_secs(10);

/// All that destroys something goes by the `proven` configuration.
pub async fn run(
    stats: Arc<stats::Stats>,
    monitor: pressure::Monitor,
    proven: watch::Receiver<Arc<Config>>,
    is_shutting_down: watch::Sender<bool>,
) {
    let (shared, pods) = (&stats.shared, &stats.pods);
    let images = images::Collector::new(shared.clone(), pods.clone(), proven.clone());
    let evictor = eviction::Evictor { stats: stats.clone(), monitor, images: images.clone(), proven: proven.clone() };
    tokio::join!(
        evictor.run(),
        images.run(),
        logs::rotate(pods, &shared.runtime, &proven),
        logs::sweep_links(&shared.config.paths.container_logs),
        hand_back::keep_checkpoints(&shared.config.paths, pods),
        offline::sweep(&shared.api, pods),
        give_memory_back(),
        shutdown::run(shared, pods, is_shutting_down),
    );
}

/// What a burst of pods, a list or a scrape has taken.
async fn give_memory_back() {
    loop {
        tokio::time::sleep(TRIM_PERIOD).await;
        blocking(process::release_free_memory).await;
    }
}
