//! Reads many files of one cgroup. A scrape reads thousands, and resolving a whole path for each would cost more than
//! the reading.

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, open, openat};

use super::cgroupfs::Cgroupfs;

/// Enough for every file but a long list of processes.
const USUAL_FILE_BYTES: usize = 4096;

/// One cgroup, with its directory in each hierarchy that has been read from.
pub struct CgroupReader<'a> {
    fs: &'a Cgroupfs,
    cgroup: &'a Path,
    /// Keyed by the hierarchy's mount point.
    dirs: RefCell<Vec<(&'a Path, OwnedFd)>>,
}

impl<'a> CgroupReader<'a> {
    pub fn new(fs: &'a Cgroupfs, cgroup: &'a Path) -> Self {
        Self { fs, cgroup, dirs: RefCell::default() }
    }

    /// Reads a control file such as `memory.stat`. Returns `None` if it or the cgroup does not exist.
    pub fn read(&self, name: &str) -> Option<String> {
        self.read_in(self.fs.hierarchy_of(name)?, name)
    }

    /// Reads `cgroup.procs` in the hierarchy of the memory controller.
    pub fn read_processes(&self) -> Option<String> {
        self.read_in(self.fs.hierarchy_of("memory.stat")?, "cgroup.procs")
    }

    fn read_in(&self, hierarchy: &'a Path, name: &str) -> Option<String> {
        let mut dirs = self.dirs.borrow_mut();
        let known = dirs.iter().position(|(root, _)| root.as_os_str() == hierarchy.as_os_str());
        let index = known.unwrap_or(dirs.len());
        if known.is_none() {
            let dir = open(hierarchy.join(self.cgroup), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            dirs.push((hierarchy, dir));
        }
        let file = File::from(openat(&dirs[index].1, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?);
        let mut text = String::with_capacity(USUAL_FILE_BYTES);
        // A plain `File` would first ask for the size and the position, which these files do not have.
        file.take(u64::MAX).read_to_string(&mut text).ok()?;
        Some(text)
    }
}
