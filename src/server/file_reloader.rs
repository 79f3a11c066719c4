//! A value that is loaded from files, such as a certificate, and loaded again when they change.

use crate::problems::Problem;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;

use keelet_config::Error;
use keelet_host::lock;
use tracing::info;

/// Holds the value of `N` files. It looks for changes whenever the value is read, so it needs no task and no watch.
#[derive(Debug)]
pub struct FileReloader<T, const N: usize> {
    paths: [PathBuf; N],
    load: fn(&[PathBuf; N]) -> Result<T, Error>,
    loaded: Mutex<Loaded<T, N>>,
}

#[derive(Debug)]
struct Loaded<T, const N: usize> {
    /// The files' versions at the last attempt to load them, whether or not it succeeded.
    versions: [Option<FileVersion>; N],
    value: T,
}

/// The metadata that changes when a file is written or replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
struct FileVersion {
    inode: u64,
    size: u64,
    ctime: i64,
    ctime_nsec: i64,
}

impl<T: Clone, const N: usize> FileReloader<T, N> {
    /// Fails if the files cannot be loaded now.
    pub fn new(paths: [PathBuf; N], load: fn(&[PathBuf; N]) -> Result<T, Error>) -> Result<Self, Error> {
        let versions = versions_of(&paths);
        let value = load(&paths)?;
        Ok(Self { paths, load, loaded: Mutex::new(Loaded { versions, value }) })
    }

    /// Returns the current value. Files that are broken, or only half replaced, leave the last good value in use.
    pub fn get(&self) -> T {
        let versions = versions_of(&self.paths);
        let mut loaded = lock(&self.loaded);
        if loaded.versions != versions {
            loaded.versions = versions;
            let files = self.paths.each_ref().map(|path| path.display().to_string()).join(", ");
            match (self.load)(&self.paths) {
                Ok(value) => {
                    info!(files, "reloaded");
                    Problem::FileNotReloaded.clear(&files);
                    loaded.value = value;
                }
                Err(error) => _ = Problem::FileNotReloaded.report(&files, error),
            }
        }
        loaded.value.clone()
    }
}

/// A file that is missing has no version.
fn versions_of<const N: usize>(paths: &[PathBuf; N]) -> [Option<FileVersion>; N] {
    paths.each_ref().map(|path| {
        let file = path.metadata().ok()?;
        Some(FileVersion { inode: file.ino(), size: file.len(), ctime: file.ctime(), ctime_nsec: file.ctime_nsec() })
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::fs;

    use super::*;

    thread_local! {
        static LOADS: Cell<u32> = const { Cell::new(0) };
    }

    /// Like a certificate and its key, the two files are valid only if they match.
    fn load_pair(paths: &[PathBuf; 2]) -> Result<String, Error> {
        LOADS.set(LOADS.get() + 1);
        let [first, second] = paths.each_ref().map(|path| fs::read_to_string(path).ok());
        first.filter(|first| Some(first) == second.as_ref()).ok_or_else(|| Error::new("pair", "they do not match"))
    }

    fn replace(path: &std::path::Path, content: &str) {
        let draft = path.with_extension("draft");
        fs::write(&draft, content).unwrap();
        fs::rename(draft, path).unwrap();
    }

    #[test]
    fn files_are_loaded_once_for_each_change_and_broken_ones_keep_the_last_value() {
        let dir = tempfile::tempdir().unwrap();
        let paths = ["certificate", "key"].map(|name| dir.path().join(name));
        assert!(FileReloader::new(paths.clone(), load_pair).is_err());

        paths.iter().for_each(|path| replace(path, "1"));
        let reloader = FileReloader::new(paths.clone(), load_pair).unwrap();
        let assert_reads = |value: &str, loads: u32| {
            LOADS.set(0);
            assert_eq!([reloader.get(), reloader.get()], [value; 2]);
            assert_eq!(LOADS.get(), loads);
        };
        assert_reads("1", 0);
        replace(&paths[0], "2");
        assert_reads("1", 1);
        replace(&paths[1], "2");
        assert_reads("2", 1);
        fs::remove_file(&paths[1]).unwrap();
        assert_reads("2", 1);
        paths.iter().for_each(|path| fs::write(path, "written in place").unwrap());
        assert_reads("written in place", 1);
    }
}
