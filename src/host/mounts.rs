//! The mount table, and mounting.

use std::ffi::{CString, OsString};
use std::fs;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use super::{IoContext, if_present};

const TABLE: &str = "/proc/self/mountinfo";

#[derive(Debug, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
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
