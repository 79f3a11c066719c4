//! The capacity and usage of mounted filesystems.

use std::io;
use std::path::Path;

use crate::IoContext;
use crate::files::disk_usage::UsedSpace;

/// The capacity of a resource, and how much of it is available.
#[derive(Clone, Copy, Debug)]
pub struct Availability {
    pub available: i64,
    pub capacity: i64,
}

/// The statistics of one filesystem.
#[derive(Clone)]
pub struct FilesystemStats {
    /// The device number, as `MAJOR:MINOR`.
    pub device: String,
    pub used: UsedSpace,
    pub bytes: Availability,
    pub inodes: Availability,
}

/// Returns the statistics of the filesystem that holds `path`.
pub fn filesystem_stats(path: &Path) -> io::Result<FilesystemStats> {
    let stats = rustix::fs::statvfs(path).on("measure", path)?;
    let scaled = |available: u64, capacity: u64, unit: u64| Availability {
        available: available.saturating_mul(unit).try_into().unwrap_or(i64::MAX),
        capacity: capacity.saturating_mul(unit).try_into().unwrap_or(i64::MAX),
    };
    let device = rustix::fs::stat(path).on("inspect", path)?.st_dev;
    Ok(FilesystemStats {
        device: format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)),
        used: UsedSpace {
            bytes: stats.f_blocks.saturating_sub(stats.f_bfree).saturating_mul(stats.f_frsize).cast_signed(),
            inodes: stats.f_files.saturating_sub(stats.f_ffree).cast_signed(),
        },
        bytes: scaled(stats.f_bavail, stats.f_blocks, stats.f_frsize),
        inodes: scaled(stats.f_ffree, stats.f_files, 1),
    })
}

/// Returns the path of the block device `MAJOR:MINOR`, or the number itself if there is no such block device.
pub fn device_name(number: &str) -> String {
    let link = Path::new("/sys/dev/block").join(number).read_link().ok();
    link.and_then(|link| Some(format!("/dev/{}", link.file_name()?.display()))).unwrap_or_else(|| number.into())
}
