//! The mount table, and mounting.

pub mod namespace;

use std::ffi::{CString, OsString};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::io::Errno;
use rustix::mount;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use crate::{IoContext, if_present};

/// The thread's own, since a thread may have moved to the host's namespace.
const TABLE: &str = "/proc/thread-self/mountinfo";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    /// The filesystem's number, as `MAJOR:MINOR`.
    pub device: String,
    /// The directory of that filesystem which is mounted here.
    pub root: PathBuf,
    pub source: PathBuf,
    pub read_only: bool,
    pub shared: bool,
    pub fs_type: String,
    pub fs_options: String,
}

/// Every mount, each after the one that it lies on.
pub fn table() -> io::Result<Vec<Mount>> {
    Ok(fs::read(TABLE).on("read", TABLE)?.split(|&byte| byte == b'\n').filter_map(parse_line).collect())
}

/// Works on bytes, because a pod can mount on a name that is not UTF-8.
fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let dash = fields.iter().position(|field| *field == b"-")?;
    let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
    Some(Mount {
        point: unescape(fields.get(4)?),
        device: text(2)?,
        root: unescape(fields.get(3)?),
        source: unescape(fields.get(dash + 2)?),
        read_only: text(5)?.starts_with("ro") || text(dash + 3)?.starts_with("ro"),
        shared: fields.get(6..dash)?.iter().any(|tag| tag.starts_with(b"shared:")),
        fs_type: text(dash + 1)?,
        fs_options: text(dash + 3)?,
    })
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        field = rest;
    }
}

/// The mounts at or below `dir`, in an order in which they can be unmounted.
pub fn below(dir: &Path) -> io::Result<Vec<Mount>> {
    let Some(dir) = if_present(fs::canonicalize(dir)).on("resolve", dir)? else { return Ok(Vec::new()) };
    Ok(table()?.into_iter().rev().filter(|mount| mount.point.starts_with(&dir)).collect())
}

/// The topmost mount on `path`. It never touches `path` itself, which hangs if that is on a dead server.
pub fn at(path: &Path) -> io::Result<Option<Mount>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
    let Some(parent) = if_present(fs::canonicalize(parent)).on("resolve", parent)? else { return Ok(None) };
    let point = parent.join(name);
    Ok(table()?.into_iter().rfind(|mount| mount.point == point))
}

/// Whether `dir` is on another filesystem than its parent. A bind mount within one filesystem goes unnoticed.
pub fn has_own_filesystem(dir: &Path) -> io::Result<bool> {
    let device = |path: &Path| Ok::<_, io::Error>(fs::metadata(path).on("inspect", path)?.dev());
    Ok(device(dir)? != device(&dir.join(".."))?)
}

/// Mounts a filesystem that has no device, such as tmpfs.
pub fn mount_virtual(fs_type: &str, target: &Path, options: &str) -> io::Result<()> {
    let options = CString::new(options)?;
    mount::mount(fs_type, target, fs_type, MountFlags::empty(), options.as_c_str())
        .on(&format!("mount {fs_type} on"), target)
}

/// Binds the very file that is open, wherever its path leads by now.
pub fn bind_open(source: BorrowedFd, target: &Path) -> io::Result<()> {
    mount::mount_bind(format!("/proc/self/fd/{}", source.as_raw_fd()), target).on("bind a mount on", target)
}

pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    mount::mount_bind(source, target).on(&format!("bind {} on", source.display()), target)
}

/// Fails the requests that a network filesystem is waiting for, and unmounts it if nothing else uses it.
pub fn force_unmount(target: &Path) -> io::Result<()> {
    mount::unmount(target, UnmountFlags::FORCE | UnmountFlags::NOFOLLOW).on("unmount", target)
}

/// Removes every mount that is stacked on `target`.
pub fn unmount(target: &Path) -> io::Result<()> {
    loop {
        match mount::unmount(target, UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error).on("unmount", target),
        }
    }
}

/// Removes the mounts in `dir`, and leaves that of `dir` itself.
pub fn unmount_inside(dir: &Path) -> io::Result<()> {
    let Some(dir) = if_present(fs::canonicalize(dir)).on("resolve", dir)? else { return Ok(()) };
    while let Some(Mount { point, .. }) = below(&dir)?.into_iter().rfind(|mount| mount.point != dir) {
        // It may be a recursive bind of a tree of the host's, which would lose its own mounts along with the copies.
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change(&point, private).on("stop the propagation of", &point)?;
        mount::unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).on("unmount", &point)?;
    }
    Ok(())
}

/// Mount propagation between pods and the node needs `dir` to lie on a shared mount.
pub fn ensure_shared(dir: &Path) -> io::Result<()> {
    let dir = fs::canonicalize(dir).on("resolve", dir)?;
    let holders = table()?.into_iter().filter(|mount| dir.starts_with(&mount.point));
    match holders.max_by_key(|mount| mount.point.components().count()) {
        Some(holder) if holder.shared => return Ok(()),
        Some(holder) if holder.point == dir => {}
        _ => mount::mount_bind_recursive(&dir, &dir).on("bind a mount on", &dir)?,
    }
    mount::mount_change(&dir, MountPropagationFlags::SHARED | MountPropagationFlags::REC).on("share", &dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_escaped_and_binary_mount_points() {
        let mount = parse_line(b"36 35 0:9 / /a\\040b\\134\xff rw shared:1 master:2 - tmpfs none rw,size=1k").unwrap();
        assert_eq!(mount.point.into_os_string().into_vec(), b"/a b\\\xff");
        assert_eq!((mount.shared, &*mount.fs_type, &*mount.fs_options), (true, "tmpfs", "rw,size=1k"));
        assert!(!parse_line(b"36 35 0:9 / /a rw - ext4 /dev/a rw").unwrap().shared);
    }
}
