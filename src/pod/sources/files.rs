//! Watches `staticPodPath`, which is a directory of manifests or a single one.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use inotify::{EventMask, EventStream, Inotify, WatchMask};
use keelet_config::Config;
use keelet_host::{blocking, files, if_present};
use keelet_model::{Pod, document};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;

use super::manifest::StaticPodConfig;
use super::manifest_files::{FileContent, ManifestFiles};
use super::update::Update;
use crate::problems::Problem;

/// A scan waits for this much quiet. Editors save by moving the old file away first, and a scan in between would stop
/// its pod.
const DEBOUNCE: Duration = Duration::from_millis(100);
const POLL_WHILE_UNWATCHED: Duration = Duration::from_secs(1);

/// Sends the static pods after each change, and every `fileCheckFrequency`.
pub async fn run(config: Arc<Config>, mut manifest_files: ManifestFiles, updates: mpsc::Sender<Update>) {
    let path = &config.kubelet.static_pod_path;
    let path = std::path::absolute(path).unwrap_or_else(|_| path.clone());
    let mut watcher = DirectoryWatcher::new();
    let subject = path.display().to_string();
    loop {
        let is_watched = watcher.watch(&path);
        let scanned = path.clone();
        let open = watcher.being_written.clone();
        let outcome;
        (manifest_files, outcome) = blocking(move || {
            let outcome = manifests(&scanned)
                .map(|paths| manifest_files.update(paths.iter().filter_map(|path| content(path, &open))));
            (manifest_files, outcome)
        })
        .await;
        match outcome {
            Ok((update, warnings)) => {
                let unusable = manifest_files.unusable();
                warnings.iter().filter(|warning| !unusable.contains(warning)).for_each(|warning| warn!("{warning}"));
                Problem::StaticPodUnusable.set(&subject, (!unusable.is_empty()).then(|| unusable.join("; ")));
                if updates.send(update).await.is_err() {
                    return;
                }
            }
            Err(error) => _ = Problem::StaticPodUnusable.report(&subject, error),
        }
        watcher.wait(if is_watched { config.kubelet.file_check_frequency.0 } else { POLL_WHILE_UNWATCHED }).await;
    }
}

/// The static pods that the files describe now, and what is wrong with them. It blocks.
pub fn read_once(config: &Config) -> io::Result<(Vec<Arc<Pod>>, Vec<String>)> {
    let path = &config.kubelet.static_pod_path;
    let mut manifest_files = ManifestFiles::new(StaticPodConfig::of(config), &Default::default());
    let paths = if path.as_os_str().is_empty() { Vec::new() } else { manifests(&std::path::absolute(path)?)? };
    let (update, warnings) = manifest_files.update(paths.iter().filter_map(|path| content(path, &BTreeSet::new())));
    Ok((if let Update::All { pods, .. } = update { pods } else { Vec::new() }, warnings))
}

fn manifests(path: &Path) -> io::Result<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(vec![path.to_owned()]);
    }
    Ok(files::names_in(path)?.iter().filter(|name| !name.starts_with('.')).map(|name| path.join(name)).collect())
}

/// Returns `None` for anything that is not a regular file.
fn content(path: &Path, being_written: &BTreeSet<OsString>) -> Option<(String, FileContent)> {
    let content = match if_present(path.metadata()).transpose()? {
        Ok(found) if !found.is_file() => return None,
        Ok(_) if being_written.contains(path.file_name()?) => FileContent::BeingWritten,
        _ => FileContent::Read(if_present(document::read_bytes(path)).transpose()?),
    };
    Some((path.display().to_string(), content))
}

/// Waits for changes through inotify, or by time where inotify is not available.
struct DirectoryWatcher {
    events: Option<EventStream<[u8; 1024]>>,
    /// Half of a manifest can be a valid one, so a file is not read until its writer closes it or a period passes
    /// without events.
    being_written: BTreeSet<OsString>,
}

impl DirectoryWatcher {
    fn new() -> Self {
        let events = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024]));
        let events =
            events.inspect_err(|error| warn!(%error, "cannot use inotify; looking at the static pods every second"));
        Self { events: events.ok(), being_written: BTreeSet::new() }
    }

    /// Adds the watch, and returns whether that worked. It is called before each scan, because the directory may have
    /// been replaced.
    fn watch(&self, path: &Path) -> bool {
        let dir = if path.is_file() { path.parent().unwrap_or(path) } else { path };
        let content = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::ATTRIB;
        let names =
            WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::DELETE_SELF | WatchMask::MOVE_SELF;
        self.events.as_ref().is_some_and(|events| events.watches().add(dir, content | names).is_ok())
    }

    /// Returns once changes have stopped for `DEBOUNCE` or gone on for ten times that, or else after `period`.
    async fn wait(&mut self, period: Duration) {
        let Some(events) = &mut self.events else { return sleep(period).await };
        let mut deadline = Instant::now() + period;
        let mut latest = None;
        while let Ok(Some(Ok(event))) = timeout_at(deadline, events.next()).await {
            let limit = *latest.get_or_insert(Instant::now() + 10 * DEBOUNCE);
            deadline = (Instant::now() + DEBOUNCE).min(limit);
            match event.name {
                Some(name) if event.mask.contains(EventMask::MODIFY) => drop(self.being_written.insert(name)),
                Some(name) if !event.mask.contains(EventMask::ATTRIB) => drop(self.being_written.remove(&name)),
                _ => {}
            }
        }
        if latest.is_none() {
            self.being_written.clear();
        }
    }
}
