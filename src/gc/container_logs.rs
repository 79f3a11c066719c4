//! Rotates the logs of running containers, and removes links to logs that are gone.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use flate2::Compression;
use flate2::write::GzEncoder;
use keelet_config::Config;
use keelet_host::{IoContext, blocking, files, if_present};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::pod::PodStore;
use crate::runtime::rotated::Rotated;
use crate::runtime::{Runtime, rotated};
use crate::supervisor;

const USUAL_PACE: Duration = Duration::from_secs(1);
/// While some log grows by more than a hundredth of its limit between two looks.
const QUICK_PACE: Duration = Duration::from_millis(100);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);
const SWEEP_PERIOD: Duration = Duration::from_secs(300);

/// What is known of one container's log.
#[derive(Default)]
struct Tended {
    size: u64,
    rotation: Option<JoinHandle<()>>,
}

pub async fn rotate(pods: &PodStore, runtime: &Runtime, last_known_good: &watch::Receiver<Arc<Config>>) {
    let compressors = Arc::new(Semaphore::new(last_known_good.borrow().kubelet.container_log_max_workers as usize));
    let mut known: HashMap<String, Tended> = HashMap::new();
    loop {
        let config = last_known_good.borrow().clone();
        let max_size =
            config.kubelet.container_log_max_size.0.as_ref().map_or(u64::MAX, |size| size.value().unsigned_abs());
        let presences: Vec<_> = pods.all().into_iter().map(|listing| listing.running).collect();
        let logs = blocking(move || {
            let size = |log: &Path| if_present(log.metadata()).map_or(Some(0), |found| found.map(|file| file.len()));
            let running = presences.iter().flat_map(|running| &running.containers);
            running.map(|one| (one.id.clone(), one.log.clone(), size(&one.log))).collect::<Vec<_>>()
        });
        let logs = logs.await;
        let mut before = std::mem::take(&mut known);
        let mut pace = USUAL_PACE;
        for (id, log, size) in logs {
            let mut tended = before.remove(&id).unwrap_or_default();
            if std::mem::replace(&mut tended.size, size.unwrap_or(0)).abs_diff(tended.size) > max_size / 100 {
                pace = QUICK_PACE;
            }
            // The size may be from before the last rotation's end, so that one is followed by another look.
            if tended.rotation.is_none() && size.is_none_or(|size| size >= max_size.max(1)) {
                let rotation =
                    Rotation { runtime: runtime.clone(), id: id.clone(), log, compressors: compressors.clone() };
                tended.rotation = Some(supervisor::spawn(
                    "log rotation",
                    rotation.run(config.kubelet.container_log_max_files as usize),
                ));
            } else {
                tended.rotation.take_if(|rotation| rotation.is_finished());
            }
            known.insert(id, tended);
        }
        sleep(pace).await;
    }
}

struct Rotation {
    runtime: Runtime,
    id: String,
    log: PathBuf,
    compressors: Arc<Semaphore>,
}

impl Rotation {
    async fn run(self, max_files: usize) {
        if let Err(error) = self.turn_over(max_files).await {
            warn!(log = %self.log.display(), %error, "cannot rotate a log");
            return sleep(REST_AFTER_FAILURE).await;
        }
        // Apart, because the next rotation must not wait for it.
        supervisor::spawn("log compression", async move {
            let _turn = self.compressors.acquire().await;
            blocking(move || {
                compress_older(&self.log).unwrap_or_else(|error| debug!(%error, "a log stays uncompressed"))
            })
            .await;
        });
    }

    /// A log that is missing, as after a crash between the two steps, is only opened anew.
    async fn turn_over(&self, max_files: usize) -> io::Result<()> {
        let log = self.log.clone();
        let moved = blocking(move || move_aside(&log, max_files)).await?;
        let Err(error) = self.runtime.reopen_log(&self.id).await else { return Ok(()) };
        // The container has probably just ended, and its log has to stay where readers look.
        let log = self.log.clone();
        blocking(move || {
            moved.filter(|_| !log.exists()).map_or(Ok(()), |moved| fs::rename(moved, &log).on("restore", &log))
        })
        .await?;
        Err(io::Error::other(error))
    }
}

fn move_aside(log: &Path, max_files: usize) -> io::Result<Option<PathBuf>> {
    if !log.exists() {
        return Ok(None);
    }
    let older = rotated::of(log)?;
    // Two more files are about to count: this one and its successor.
    older.iter().rev().skip(max_files.saturating_sub(2)).try_for_each(Rotated::remove)?;
    let name = rotated::next_name(log, &older, jiff::Timestamp::now());
    fs::rename(log, &name).on("rename", log)?;
    Ok(Some(name))
}

/// The newest stays as it is, since log collectors may still be reading it.
fn compress_older(log: &Path) -> io::Result<()> {
    for Rotated { plain } in rotated::of(log)?.iter().rev().skip(1).filter(|one| one.plain.exists()) {
        let draft = plain.with_added_extension("tmp");
        // A pod that mounts the node's logs may have left a link or a FIFO by that name.
        files::remove_file(&draft)?;
        let mut packed = GzEncoder::new(files::write(&draft, b"", 0o640)?, Compression::fast());
        let outcome = files::open_regular(plain)
            .and_then(|mut text| io::copy(&mut text, &mut packed))
            .and_then(|_| packed.finish());
        // If the original has been removed as too old meanwhile, so is this.
        if outcome.is_err() || !plain.exists() {
            files::remove_file(&draft)?;
            return outcome.map(drop).on("compress", plain);
        }
        fs::rename(&draft, plain.with_added_extension("gz")).on("rename", &draft)?;
        files::remove_file(plain)?;
    }
    Ok(())
}

/// A link is only removed when two sweeps have found it dangling, since it does so for a moment in each rotation.
pub async fn sweep_links(dir: &Path) {
    let mut suspects = Vec::new();
    loop {
        let dir = dir.to_owned();
        suspects = blocking(move || {
            let links = files::names_in(&dir).unwrap_or_default().into_iter().filter(|name| name.ends_with(".log"));
            let dangling = links
                .map(|name| dir.join(name))
                .filter(|link| link.is_symlink() && matches!(link.try_exists(), Ok(false)));
            dangling.filter(|link| !suspects.contains(link) || files::remove_file(link).is_err()).collect()
        })
        .await;
        sleep(SWEEP_PERIOD).await;
    }
}
