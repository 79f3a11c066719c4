//! Something made from files, which is made again when they are replaced.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;

use keelet_config::Error;
use keelet_host::lock;
use tracing::{info, warn};

type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Debug)]
pub struct Reloaded<T, const N: usize> {
    paths: [PathBuf; N],
    load: fn(&[PathBuf; N]) -> Result<T, Error>,
    current: Mutex<([Stamp; N], T)>,
}

impl<T: Clone, const N: usize> Reloaded<T, N> {
    pub fn new(paths: [PathBuf; N], load: fn(&[PathBuf; N]) -> Result<T, Error>) -> Result<Self, Error> {
        let current = Mutex::new((stamps(&paths), load(&paths)?));
        Ok(Self { paths, load, current })
    }

    /// Files that are broken, or only half replaced, leave the last good value in use.
    pub fn get(&self) -> T {
        let now = stamps(&self.paths);
        let mut current = lock(&self.current);
        if std::mem::replace(&mut current.0, now) != now {
            match (self.load)(&self.paths) {
                Ok(value) => {
                    info!(files = ?self.paths, "reloaded");
                    current.1 = value;
                }
                Err(error) => warn!(%error, "cannot reload; the earlier content stays in use"),
            }
        }
        current.1.clone()
    }
}

fn stamps<const N: usize>(paths: &[PathBuf; N]) -> [Stamp; N] {
    paths
        .each_ref()
        .map(|path| path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
}
