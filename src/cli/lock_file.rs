//! `--lock-file`, with which two node agents take turns.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use futures::StreamExt;
use inotify::{Inotify, WatchMask};
use keelet_host::IoContext;

/// An exclusive `flock`, which is held until this is dropped.
pub struct LockFile {
    path: PathBuf,
    _file: File,
}

impl LockFile {
    /// Blocks until the lock is free.
    pub fn acquire(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path).on("open", path)?;
        if file.try_lock().is_err() {
            eprintln!("keelet: waiting for the lock on {}", path.display());
            file.lock().on("lock", path)?;
        }
        Ok(Self { path: path.into(), _file: file })
    }

    /// Returns a future that completes when another process opens the file, or the file is deleted.
    pub fn contention(&self) -> io::Result<impl Future<Output = ()>> {
        let inotify = Inotify::init()?;
        inotify.watches().add(&self.path, WatchMask::OPEN | WatchMask::DELETE_SELF).on("watch", &self.path)?;
        let mut events = inotify.into_event_stream([0; 64])?;
        Ok(async move { drop(events.next().await) })
    }
}
