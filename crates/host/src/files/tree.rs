//! Removes and opens paths in trees that a pod controls, where any symlink, mount or depth may be hostile.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, fchmod, fstat, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;

use crate::{IoContext, files, if_present, mounts};

const DIRECTORY_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// Deeper directories are moved to the top first, which bounds the stack and the open descriptors.
const MAX_DEPTH: usize = 32;

/// Removes a directory with all that it holds, unless something is mounted in it.
pub fn remove(dir: &Path) -> io::Result<()> {
    if let Some(mount) = mounts::below(dir)?.first() {
        let cause = format!("{} is still mounted; unmount it", mount.point.display());
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, cause)).on("remove", dir);
    }
    remove_unmounted(dir)
}

/// Does what [`remove`] does without reading the mount table, for a directory in which no pod can mount. It still stops
/// at any mount.
pub fn remove_unmounted(dir: &Path) -> io::Result<()> {
    let opened = openat(CWD, dir, DIRECTORY_FLAGS, Mode::empty()).on("open", dir);
    let Some(top) = if_present(opened)? else { return Ok(()) };
    let mount = mount_id(&openat(&top, "..", DIRECTORY_FLAGS, Mode::empty()).on("open the parent of", dir)?)?;
    let mut needs_pass = true;
    while needs_pass {
        needs_pass = remove_entries(top.as_fd(), &mount, &top, 0).on("empty", dir)?;
    }
    fs::remove_dir(dir).on("remove", dir)
}

/// Empties `dir`. Returns whether it moved a directory to `top`, which then needs another pass.
fn remove_entries(top: BorrowedFd, mount: &str, dir: &OwnedFd, depth: usize) -> io::Result<bool> {
    if mount_id(dir)? != mount {
        return Err(io::Error::new(io::ErrorKind::CrossesDevices, "something is mounted in it; unmount that"));
    }
    let mut moved = false;
    for entry in Dir::read_from(dir)? {
        let entry = entry?;
        let name: &CStr = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlinkat(dir, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::ISDIR) if depth == MAX_DEPTH => {
                renameat(dir, name, top, format!("deep-{:x}", fastrand::u64(..)))?;
                moved = true;
            }
            Err(Errno::ISDIR) => {
                let child = openat(dir, name, DIRECTORY_FLAGS, Mode::empty())?;
                moved |= remove_entries(top, mount, &child, depth + 1)?;
                unlinkat(dir, name, AtFlags::REMOVEDIR)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(moved)
}

/// Returns the ID of the mount that a directory is on. Unlike the device number, it tells a bind mount from its
/// surroundings. `statx` gives it only from Linux 5.8 on.
fn mount_id(dir: &OwnedFd) -> io::Result<String> {
    let info = files::read_text(format!("/proc/thread-self/fdinfo/{}", dir.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    id.map(Into::into).ok_or_else(|| io::Error::other("the kernel does not tell which mount a directory is on"))
}

/// Opens `relative` inside `root`, creating missing directories with `mode`.
/// Symlinks are followed only as long as they stay inside.
pub fn open_inside(root: &Path, relative: &Path, mode: u32) -> io::Result<OwnedFd> {
    walk_inside(root, relative, Some(mode))
}

/// Opens a regular file inside `root` for reading. Symlinks are followed only as long as they stay inside.
pub fn open_file_inside(root: &Path, relative: &Path) -> io::Result<fs::File> {
    let found = walk_inside(root, relative, None)?;
    // A pipe would block, and merely opening a device can have effects, so the type is checked first.
    if FileType::from_raw_mode(fstat(&found)?.st_mode) != FileType::RegularFile {
        return Err(io::Error::other("it is not a regular file"));
    }
    fs::File::open(format!("/proc/thread-self/fd/{}", found.as_raw_fd())).on("open", relative)
}

/// Returns a descriptor that only names the file. Missing directories are created if there is a `mode` for them.
fn walk_inside(root: &Path, relative: &Path, mode: Option<u32>) -> io::Result<OwnedFd> {
    let root = fs::canonicalize(root).on("resolve", root)?;
    let wanted = root.join(relative);
    let existing = wanted.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&root);
    let missing = wanted.strip_prefix(existing).map_err(io::Error::other)?;
    let resolved = fs::canonicalize(existing).on("resolve", existing)?.join(missing);
    let escape_error = || io::Error::other(format!("{} leads out of its volume", relative.display()));

    // The pod may swap a directory for a symlink at any moment, so the resolved path is walked without following any.
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut current = openat(CWD, &root, flags, Mode::empty()).on("open", &root)?;
    for component in resolved.strip_prefix(&root).map_err(|_| escape_error())?.components() {
        let Component::Normal(name) = component else { return Err(escape_error()) };
        current = match (openat(&current, name, flags, Mode::empty()), mode) {
            (Err(Errno::NOENT), Some(mode)) => create_dir(&current, name.as_ref(), Mode::from_raw_mode(mode)),
            (opened, _) => opened,
        }
        .on("open", &resolved)?;
        if FileType::from_raw_mode(fstat(&current)?.st_mode) == FileType::Symlink {
            return Err(escape_error());
        }
    }
    Ok(current)
}

fn create_dir(parent: &OwnedFd, name: &Path, mode: Mode) -> rustix::io::Result<OwnedFd> {
    mkdirat(parent, name, mode)?;
    let dir = openat(parent, name, DIRECTORY_FLAGS, Mode::empty())?;
    fchmod(&dir, mode)?;
    Ok(dir)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn removes_a_very_deep_tree_and_spares_what_links_point_at() {
        let scratch = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        fs::write(outside.path().join("data"), "kept").unwrap();
        let top = scratch.path().join("top");
        fs::create_dir(&top).unwrap();
        symlink(outside.path(), top.join("link")).unwrap();
        let mut dir = openat(CWD, &top, DIRECTORY_FLAGS, Mode::empty()).unwrap();
        for _ in 0..5000 {
            dir = create_dir(&dir, "d".as_ref(), Mode::RWXU).unwrap();
        }
        drop(dir);
        remove(&top).unwrap();
        assert!(!top.exists() && outside.path().join("data").exists());
    }

    #[test]
    fn opens_and_creates_only_inside() {
        let root = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("real")).unwrap();
        symlink("real", root.path().join("inner")).unwrap();
        symlink(outside.path(), root.path().join("out")).unwrap();
        symlink(outside.path().join("absent"), root.path().join("dangling")).unwrap();

        open_inside(root.path(), "inner/a/b".as_ref(), 0o2777).unwrap();
        assert_eq!(root.path().join("real/a/b").metadata().unwrap().mode() & 0o7777, 0o2777);
        for path in ["out", "out/new", "dangling", "dangling/new", "..", "new/../..", "/etc"] {
            assert!(open_inside(root.path(), path.as_ref(), 0o755).is_err(), "{path}");
        }
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
