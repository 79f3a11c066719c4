//! Applies a pod's `fsGroup` to a volume, safely even while a running pod changes the files.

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
const PATH_FLAGS: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const DIRECTORY_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// Whether the root has the group and the mode, which shows that [`apply_fs_group`] has finished before.
pub fn has_fs_group(root: &Path, group: u32) -> io::Result<bool> {
    let stat = rustix::fs::stat(root).on("inspect", root)?;
    Ok(stat.st_gid == group && stat.st_mode & DIRECTORY_BITS == DIRECTORY_BITS)
}

/// Lets `group` read and write all of a tree. The root is changed last, so that it marks a finished run. A file that
/// cannot be changed, as on NFS, is skipped.
pub fn apply_fs_group(root: &Path, group: u32) -> io::Result<()> {
    let top = openat(CWD, root, DIRECTORY_FLAGS, Mode::empty()).on("open", root)?;
    let mut open_dirs = vec![Dir::new(top)?];
    let mut first_error = None;
    while let Some(dir) = open_dirs.last_mut() {
        let outcome = match dir.read() {
            Some(entry) => {
                let entry = entry.on("list a directory in", root)?;
                visit(dir.fd()?, entry.file_name(), group).map(|child| open_dirs.extend(child))
            }
            None => {
                let outcome = fstat(dir.fd()?).and_then(|stat| set_group_and_mode(dir.fd()?, &stat, group));
                open_dirs.pop();
                outcome
            }
        };
        first_error = first_error.or(outcome.err().filter(|error| *error != Errno::NOENT));
    }
    if let Some(error) = first_error {
        warn!(volume = %root.display(), %error, "some files did not take the fsGroup");
    }
    Ok(())
}

/// Changes a file at once. A directory is opened and returned instead, to be changed after its entries.
fn visit(dir: BorrowedFd, name: &CStr, group: u32) -> rustix::io::Result<Option<Dir>> {
    if name == c"." || name == c".." {
        return Ok(None);
    }
    let file: OwnedFd = openat(dir, name, PATH_FLAGS, Mode::empty())?;
    let stat = fstat(&file)?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Dir::new(openat(&file, c".", DIRECTORY_FLAGS, Mode::empty())?).map(Some),
        _ => set_group_and_mode(file.as_fd(), &stat, group).map(|()| None),
    }
}

fn set_group_and_mode(file: BorrowedFd, stat: &Stat, group: u32) -> rustix::io::Result<()> {
    let is_new_group = stat.st_gid != group;
    if is_new_group {
        chownat(file, c"", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
    }
    let bits = match FileType::from_raw_mode(stat.st_mode) {
        FileType::Symlink => return Ok(()),
        FileType::Directory => DIRECTORY_BITS,
        _ => FILE_BITS,
    };
    // A change of group clears the set-ID bits. The path under /proc leads to the very file that is open.
    if is_new_group || stat.st_mode & bits != bits {
        chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from_raw_mode(stat.st_mode | bits))?;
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
        assert!(!has_fs_group(&root, group).unwrap());
        apply_fs_group(&root, group).unwrap();
        let modes = [&root, &dir, &file, &outside].map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
        assert_eq!(modes, [0o2770, 0o2770, 0o4760, 0o600]);
        assert!(has_fs_group(&root, group).unwrap());
    }
}
