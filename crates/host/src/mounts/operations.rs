//! Mounts, unmounts, and changes mount propagation.

use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;
use rustix::mount;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use super::mountinfo::{Mount, below, table};
use crate::{IoContext, if_present};

/// Mounts a filesystem that has no device, such as tmpfs.
pub fn mount_virtual(fs_type: &str, target: &Path, options: &str) -> io::Result<()> {
    let options = CString::new(options)?;
    mount::mount(fs_type, target, fs_type, MountFlags::empty(), options.as_c_str())
        .on(&format!("mount {fs_type} on"), target)
}

/// Bind-mounts the file that is open, even if its path leads elsewhere by now.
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

/// Removes the mounts below `dir`, and leaves any mount on `dir` itself.
pub fn unmount_inside(dir: &Path) -> io::Result<()> {
    let Some(dir) = if_present(fs::canonicalize(dir)).on("resolve", dir)? else { return Ok(()) };
    while let Some(Mount { point, .. }) = below(&dir)?.into_iter().rfind(|mount| mount.point != dir) {
        // The mount may be a recursive bind of a host directory. Unless it is made private, unmounting it would
        // propagate, and remove the host's own mounts too.
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change(&point, private).on("stop the propagation of", &point)?;
        mount::unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).on("unmount", &point)?;
    }
    Ok(())
}

/// Makes `dir` lie on a shared mount, which mount propagation between pods and the node needs.
pub fn ensure_shared(dir: &Path) -> io::Result<()> {
    let dir = fs::canonicalize(dir).on("resolve", dir)?;
    let enclosing = table()?.into_iter().filter(|mount| dir.starts_with(&mount.point));
    match enclosing.max_by_key(|mount| mount.point.components().count()) {
        Some(enclosing) if enclosing.shared => return Ok(()),
        Some(enclosing) if enclosing.point == dir => {}
        _ => mount::mount_bind_recursive(&dir, &dir).on("bind a mount on", &dir)?,
    }
    mount::mount_change(&dir, MountPropagationFlags::SHARED | MountPropagationFlags::REC).on("share", &dir)
}
