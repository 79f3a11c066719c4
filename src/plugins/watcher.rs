//! Follows the sockets in a directory with inotify, and keeps one registration task for each.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use inotify::{Inotify, WatchMask, Watches};
use keelet_host::{IoContext, blocking, files};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::handler::{PluginHandler, PluginSocket};
use super::registration;
use super::registration::Handlers;
use crate::supervisor;

const RETRY_DELAY: Duration = Duration::from_secs(5);
/// The directory is read this often even without an event, in case one was missed.
const RESCAN_PERIOD: Duration = Duration::from_secs(60);

/// Dropping a guard tells the socket's task that the socket has disappeared.
type Tasks = BTreeMap<PluginSocket, DropGuard>;

/// Starts to register the plugins that have a socket in or below `dir`, now or later.
pub fn start_watcher(dir: PathBuf, handlers: Vec<Arc<dyn PluginHandler>>) {
    supervisor::spawn("plugin watcher", watch_with_retries(dir, handlers.into()));
}

async fn watch_with_retries(dir: PathBuf, handlers: Handlers) {
    let mut tasks = Tasks::new();
    while let Err(error) = watch(&dir, &handlers, &mut tasks).await {
        warn!(%error, "cannot watch for CSI drivers");
        sleep(RETRY_DELAY).await;
    }
}

async fn watch(dir: &Path, handlers: &Handlers, tasks: &mut Tasks) -> io::Result<()> {
    let mut events = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024])).on("watch", dir)?;
    loop {
        let dir = dir.to_owned();
        let mut watches = events.watches();
        let scan = move || files::make_dirs(&dir, 0o750).and_then(|()| find_sockets(&dir, &mut watches));
        let sockets = blocking(scan).await?;
        tasks.retain(|socket, _| sockets.contains(socket));
        for socket in sockets {
            tasks.entry(socket.clone()).or_insert_with(|| {
                let removed = CancellationToken::new();
                supervisor::spawn("plugin registration", registration::run(handlers.clone(), socket, removed.clone()));
                removed.drop_guard()
            });
        }
        drop(timeout(RESCAN_PERIOD, events.next()).await);
    }
}

/// Returns the sockets in and below `dir`, and watches each directory from now on. A name that starts with a dot is
/// skipped, because it is temporary.
fn find_sockets(dir: &Path, watches: &mut Watches) -> io::Result<Vec<PluginSocket>> {
    let changes = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::DELETE_SELF;
    watches.add(dir, changes).on("watch", dir)?;
    let mut sockets = Vec::new();
    for path in files::names_in(dir)?.iter().filter(|name| !name.starts_with('.')).map(|name| dir.join(name)) {
        match path.metadata() {
            Ok(metadata) if metadata.file_type().is_socket() => {
                let modified = (metadata.mtime(), metadata.mtime_nsec());
                sockets.push(PluginSocket { path, inode: metadata.ino(), modified });
            }
            Ok(metadata) if metadata.is_dir() && !path.is_symlink() => sockets.extend(find_sockets(&path, watches)?),
            _ => {}
        }
    }
    Ok(sockets)
}
