//! Rotates the logs of running containers, and removes links to logs that are gone.

use std::collections::BTreeMap;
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
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

use crate::flow_control::time_to_next_tick;
use crate::pod::PodStore;
use crate::problems::Problem;
use crate::runtime::rotated_logs::RotatedLog;
use crate::runtime::{Runtime, rotated_logs};
use crate::supervisor;

/// Logs are checked each second. This is the interval while one grows by more than a hundredth of its limit between two
/// checks.
const FAST_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// A rotated file stays as it is for this long, so that a log shipper finds it. The kubelet rotates no more often.
const SHIPPING_TIME: Duration = Duration::from_secs(10);
const SWEEP_PERIOD: Duration = Duration::from_secs(300);

/// The size of one container's log at the last check, and its rotation if one is running.
#[derive(Default)]
struct LogState {
    size: u64,
    rotation: Option<JoinHandle<()>>,
}

/// Checks the logs' sizes for as long as keelet runs, and rotates each that reaches `containerLogMaxSize` or is
/// missing.
pub async fn rotate(pods: &PodStore, runtime: &Runtime, last_known_good: &watch::Receiver<Arc<Config>>) {
    let compression_permits =
        Arc::new(Semaphore::new(last_known_good.borrow().kubelet.container_log_max_workers as usize));
    let mut states: BTreeMap<String, LogState> = BTreeMap::new();
    loop {
        let config = last_known_good.borrow().clone();
        let max_size =
            config.kubelet.container_log_max_size.0.as_ref().map_or(u64::MAX, |size| size.value().unsigned_abs());
        let runtime_states: Vec<_> = pods.all().into_iter().map(|snapshot| snapshot.running).collect();
        let (runtime_states, sizes) = blocking(move || {
            // Under cri-dockerd a log is a link, which never grows. Docker rotates the file behind it.
            let size =
                |log: &Path| if_present(log.symlink_metadata()).map_or(Some(0), |found| found.map(|file| file.len()));
            let running = runtime_states.iter().flat_map(|running| &running.containers);
            let sizes: Vec<_> = running.map(|container| size(&container.log)).collect();
            (runtime_states, sizes)
        })
        .await;
        let mut previous_states = std::mem::take(&mut states);
        let fast_check = Instant::now() + FAST_CHECK_INTERVAL;
        let mut next_check = fast_check + time_to_next_tick(fast_check);
        for (container, size) in runtime_states.iter().flat_map(|running| &running.containers).zip(sizes) {
            let (id, mut state) = previous_states
                .remove_entry(&container.id)
                .unwrap_or_else(|| (container.id.clone(), LogState::default()));
            let previous_size = state.size;
            state.size = size.unwrap_or(0);
            if previous_size.abs_diff(state.size) > max_size / 100 {
                next_check = fast_check;
            }
            // The size may have been read before the last rotation ended, so the next one starts only after another
            // check.
            if state.rotation.is_none() && size.is_none_or(|size| size >= max_size.max(1)) {
                let rotation = Rotation {
                    runtime: runtime.clone(),
                    id: id.clone(),
                    log: container.log.clone(),
                    compression_permits: compression_permits.clone(),
                };
                state.rotation = Some(supervisor::spawn(
                    "log rotation",
                    rotation.run(config.kubelet.container_log_max_files as usize),
                ));
            } else {
                state.rotation.take_if(|rotation| rotation.is_finished());
            }
            states.insert(id, state);
        }
        drop(runtime_states);
        sleep_until(next_check).await;
    }
}

/// One rotation of one container's log.
struct Rotation {
    runtime: Runtime,
    id: String,
    log: PathBuf,
    compression_permits: Arc<Semaphore>,
}

impl Rotation {
    async fn run(self, max_files: usize) {
        if let Err(error) = self.rename_and_reopen(max_files).await {
            let problem = Problem::LogNotRotated.about(self.log.display());
            problem.report(error);
            return sleep(RETRY_DELAY).await;
        }
        // Compression has its own task, because the next rotation must not wait for it.
        supervisor::spawn("log compression", async move {
            sleep(SHIPPING_TIME).await;
            let _permit = self.compression_permits.acquire().await;
            blocking(move || {
                compress_older(&self.log).unwrap_or_else(|error| debug!(%error, "a log stays uncompressed"))
            })
            .await;
        });
    }

    /// Renames the log and has the runtime reopen it. A missing log, as after a crash between the two steps, is only
    /// reopened.
    async fn rename_and_reopen(&self, max_files: usize) -> io::Result<()> {
        let log = self.log.clone();
        sleep(blocking(move || time_until_room(&log, max_files)).await?).await;
        let log = self.log.clone();
        let renamed = blocking(move || rename_current(&log, max_files)).await?;
        let Err(error) = self.runtime.reopen_log(&self.id).await else { return Ok(()) };
        // The container has probably just ended, and its log has to stay where readers look.
        let log = self.log.clone();
        blocking(move || {
            renamed.filter(|_| !log.exists()).map_or(Ok(()), |renamed| fs::rename(renamed, &log).on("restore", &log))
        })
        .await?;
        Err(io::Error::other(error))
    }
}

/// The files that the next rotation removes. Two more count against the limit: the one that is renamed, and the new log.
fn surplus(older: &[RotatedLog], max_files: usize) -> &[RotatedLog] {
    &older[..older.len().saturating_sub(max_files.saturating_sub(2))]
}

/// How long a rotation has to wait, so that it removes no file which a log shipper may not have found yet.
fn time_until_room(log: &Path, max_files: usize) -> io::Result<Duration> {
    let older = if log.exists() { rotated_logs::list(log)? } else { Vec::new() };
    Ok(surplus(&older, max_files).iter().map(|file| time_until_shipped(&file.plain)).max().unwrap_or_default())
}

fn time_until_shipped(file: &Path) -> Duration {
    let age = file.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    age.map_or(Duration::ZERO, |age| SHIPPING_TIME.saturating_sub(age))
}

/// Removes the oldest rotated files and renames the log. Returns its new name, or `None` if it is missing.
fn rename_current(log: &Path, max_files: usize) -> io::Result<Option<PathBuf>> {
    if !log.exists() {
        return Ok(None);
    }
    let older = rotated_logs::list(log)?;
    surplus(&older, max_files).iter().try_for_each(RotatedLog::remove)?;
    let name = rotated_logs::next_name(log, &older, jiff::Timestamp::now());
    fs::rename(log, &name).on("rename", log)?;
    Ok(Some(name))
}

/// Compresses the rotated files except the newest and the young, which log shippers may still be reading.
fn compress_older(log: &Path) -> io::Result<()> {
    let is_due = |file: &&RotatedLog| file.plain.exists() && time_until_shipped(&file.plain).is_zero();
    for RotatedLog { plain } in rotated_logs::list(log)?.iter().rev().skip(1).filter(is_due) {
        let temporary = plain.with_added_extension("tmp");
        // A pod that mounts the node's logs may have left a link or a FIFO by that name.
        files::remove_file(&temporary)?;
        let mut encoder = GzEncoder::new(files::write(&temporary, b"", 0o640)?, Compression::fast());
        let outcome = files::open_regular(plain)
            .and_then(|mut text| io::copy(&mut text, &mut encoder))
            .and_then(|_| encoder.finish());
        // If a rotation has removed the original meanwhile, its compressed copy is not kept either.
        if outcome.is_err() || !plain.exists() {
            files::remove_file(&temporary)?;
            return outcome.map(drop).on("compress", plain);
        }
        fs::rename(&temporary, plain.with_added_extension("gz")).on("rename", &temporary)?;
        files::remove_file(plain)?;
    }
    Ok(())
}

/// Removes dangling links from `dir`. A link has to dangle in two sweeps, because each rotation leaves it dangling for
/// a moment.
pub async fn sweep_links(dir: &Path) {
    let mut dangling_before = Vec::new();
    loop {
        let dir = dir.to_owned();
        dangling_before = blocking(move || {
            let links = files::names_in(&dir).unwrap_or_default().into_iter().filter(|name| name.ends_with(".log"));
            let dangling = links
                .map(|name| dir.join(name))
                .filter(|link| link.is_symlink() && matches!(link.try_exists(), Ok(false)));
            let mut remaining = Vec::new();
            for link in dangling {
                if !dangling_before.contains(&link) {
                    remaining.push(link);
                    continue;
                }
                let removal = files::remove_file(&link);
                if removal.is_err() {
                    remaining.push(link);
                }
            }
            remaining
        })
        .await;
        sleep(SWEEP_PERIOD).await;
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_young_rotated_file_is_neither_compressed_nor_removed() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("0.log");
        fs::write(&log, "").unwrap();
        for (time, age) in [
            ("20260101-000001", SHIPPING_TIME),
            ("20260101-000002", Duration::ZERO),
            ("20260101-000003", Duration::ZERO),
        ] {
            fs::File::create(log.with_added_extension(time)).unwrap().set_modified(SystemTime::now() - age).unwrap();
        }
        assert_eq!([4, 3].map(|max_files| time_until_room(&log, max_files).unwrap().is_zero()), [true, false]);
        compress_older(&log).unwrap();
        let names = ["0.log", "0.log.20260101-000001.gz", "0.log.20260101-000002", "0.log.20260101-000003"];
        assert_eq!(files::names_in(dir.path()).unwrap(), names);
    }
}
