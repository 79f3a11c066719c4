//! Reads many files of one cgroup. A scrape reads thousands, and resolving a whole path for each would cost more than
//! the reading.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, open, openat};
use rustix::io::Errno;

use super::cgroupfs::Cgroupfs;

/// The kernel fills a page at each read, as far as whole lines fit. So a read that leaves room for a line is the last.
const READ_BYTES: usize = 4096;
const MAX_LINE_BYTES: usize = 1024;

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
        let file = openat(&dirs[index].1, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        read_whole(&file)
    }
}

/// Most files hold one number, so this spares them a second read and an allocation of a whole page.
fn read_whole(file: &OwnedFd) -> Option<String> {
    let mut page = [MaybeUninit::uninit(); READ_BYTES];
    let mut text = Vec::new();
    loop {
        let (bytes, room) = match rustix::io::read(file, &mut page) {
            Err(Errno::INTR) => continue,
            other => other.ok()?,
        };
        text.extend_from_slice(bytes);
        if room.len() >= MAX_LINE_BYTES {
            return String::from_utf8(text).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    /// `/proc` hands out its lists as cgroupfs does.
    #[test]
    fn a_list_of_many_pages_is_read_to_its_end() {
        for path in ["/proc/sys/kernel/ostype", "/proc/filesystems", "/proc/kallsyms"] {
            let lines = |text: String| text.lines().filter(|line| !line.ends_with(']')).count();
            let read = read_whole(&File::open(path).unwrap().into()).unwrap();
            assert_eq!(lines(read), lines(std::fs::read_to_string(path).unwrap()), "{path}");
        }
    }
}
