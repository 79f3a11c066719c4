//! Giving a group a tree that a running pod may be changing.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Stat, chmod, chownat, fstat, openat};
use rustix::io::Errno;
use tracing::warn;

use crate::IoContext;

const FILE_BITS: u32 = 0o660;
const DIRECTORY_BITS: u32 = 0o2770;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const LISTING: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// Whether [`share`] has been through `root` to its end.
pub fn is_shared(root: &Path, group: u32) -> io::Result<bool> {
    let facts = rustix::fs::stat(root).on("inspect", root)?;
    Ok(facts.st_gid == group && facts.st_mode & DIRECTORY_BITS == DIRECTORY_BITS)
}

/// Lets `group` read and write all of a tree. The root comes last. A file that refuses, as on NFS, is passed over.
pub fn share(root: &Path, group: u32) -> io::Result<()> {
    let top = openat(CWD, root, LISTING, Mode::empty()).on("open", root)?;
    let mut open_dirs = vec![Dir::new(top)?];
    let mut refusal = None;
    while let Some(dir) = open_dirs.last_mut() {
        let outcome = match dir.read() {
            Some(entry) => {
                let entry = entry.on("list a directory in", root)?;
                visit(dir.fd()?, entry.file_name(), group).map(|child| open_dirs.extend(child))
            }
            None => {
                let outcome = fstat(dir.fd()?).and_then(|facts| change(dir.fd()?, &facts, group));
                open_dirs.pop();
                outcome
            }
        };
        refusal = refusal.or(outcome.err().filter(|error| *error != Errno::NOENT));
    }
    if let Some(error) = refusal {
        warn!(volume = %root.display(), %error, "some files did not take the fsGroup");
    }
    Ok(())
}

/// Changes a file, or returns a directory for later.
fn visit(dir: BorrowedFd, name: &CStr, group: u32) -> rustix::io::Result<Option<Dir>> {
    if name == c"." || name == c".." {
        return Ok(None);
    }
    let file: OwnedFd = openat(dir, name, HANDLE, Mode::empty())?;
    let facts = fstat(&file)?;
    match FileType::from_raw_mode(facts.st_mode) {
        FileType::Directory => Dir::new(openat(&file, c".", LISTING, Mode::empty())?).map(Some),
        _ => change(file.as_fd(), &facts, group).map(|()| None),
    }
}

fn change(file: BorrowedFd, facts: &Stat, group: u32) -> rustix::io::Result<()> {
    let is_new_group = facts.st_gid != group;
    if is_new_group {
        chownat(file, c"", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
    }
    let bits = match FileType::from_raw_mode(facts.st_mode) {
        FileType::Symlink => return Ok(()),
        FileType::Directory => DIRECTORY_BITS,
        _ => FILE_BITS,
    };
    // A change of group clears the set-ID bits. The path under /proc leads to the very file that is open.
    if is_new_group || facts.st_mode & bits != bits {
        chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from_raw_mode(facts.st_mode | bits))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;
    use crate::files;

    #[test]
    fn shares_a_tree_but_not_what_its_links_point_at() {
        let scratch = tempfile::tempdir().unwrap();
        let [root, dir, file, outside] = ["v", "v/d", "v/d/f", "outside"].map(|name| scratch.path().join(name));
        files::make_dirs(&dir, 0o700).unwrap();
        files::write(&file, b"", 0o4500).and_then(|_| files::write(&outside, b"", 0o600)).unwrap();
        symlink(&outside, dir.join("link")).unwrap();
        let group = rustix::process::getgid().as_raw();
        assert!(!is_shared(&root, group).unwrap());
        share(&root, group).unwrap();
        let modes = [&root, &dir, &file, &outside].map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
        assert_eq!(modes, [0o2770, 0o2770, 0o4760, 0o600]);
        assert!(is_shared(&root, group).unwrap());
    }
}
