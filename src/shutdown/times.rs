//! When the last graceful shutdown began and ended. The kubelet's file keeps the two for the metrics of the next boot.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use keelet_host::{blocking, files};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::metrics::Gauge;

static START: Gauge =
    Gauge::new("kubelet_graceful_shutdown_start_time_seconds", "When the last graceful shutdown began", &[]);
static END: Gauge =
    Gauge::new("kubelet_graceful_shutdown_end_time_seconds", "When the last graceful shutdown ended", &[]);

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShutdownTimes {
    pub start_time: Timestamp,
    pub end_time: Timestamp,
}

impl ShutdownTimes {
    /// The metrics are zero if there is no readable file.
    pub fn publish_stored(root_dir: &Path) {
        let stored = std::fs::read(path(root_dir)).ok().and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        stored.unwrap_or_default().publish();
    }

    pub async fn store(self, root_dir: &Path) {
        self.publish();
        let path = path(root_dir);
        let outcome: io::Result<()> =
            blocking(move || files::write_durably(&path, &serde_json::to_vec(&self)?, 0o644)).await;
        outcome.unwrap_or_else(|error| warn!(%error, "cannot record the times of the shutdown"));
    }

    fn publish(self) {
        // The kubelet writes a time that is not set as the year 1.
        START.with(&[]).set(self.start_time.as_second().max(0) as f64);
        END.with(&[]).set(self.end_time.as_second().max(0) as f64);
    }
}

fn path(root_dir: &Path) -> PathBuf {
    root_dir.join("graceful_node_shutdown_state")
}
