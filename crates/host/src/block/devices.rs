//! Block devices, as sysfs shows them.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags, major, minor};
use rustix::io::Errno;

use crate::files::{names_in, read_text};
use crate::{IoContext, if_present};

const SYS_BLOCK: &str = "/sys/block";

/// Reads one sysfs attribute, without its final newline.
pub fn attribute(dir: &Path, name: &str) -> io::Result<String> {
    Ok(read_text(dir.join(name))?.trim_end_matches('\n').to_owned())
}

/// Returns the number of a block device as `MAJOR:MINOR`, the form that the mount table uses.
pub fn number(device: &Path) -> io::Result<String> {
    let metadata = fs::metadata(device).on("inspect", device)?;
    match metadata.file_type().is_block_device() {
        true => Ok(format!("{}:{}", major(metadata.rdev()), minor(metadata.rdev()))),
        false => Err(io::Error::other(format!("{} is not a block device", device.display()))),
    }
}

pub fn is_read_only(device: &Path) -> io::Result<bool> {
    Ok(attribute(&Path::new("/sys/dev/block").join(number(device)?), "ro")? == "1")
}

/// Returns the size in bytes.
pub fn size(device: &Path) -> io::Result<u64> {
    File::open(device).and_then(|mut file| file.seek(SeekFrom::End(0))).on("measure", device)
}

/// Fails if the device is mounted in any namespace, or is part of another device.
pub fn ensure_idle(device: &Path) -> io::Result<()> {
    match rustix::fs::open(device, OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::BUSY) => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            format!("{} is busy: it is mounted elsewhere, or part of another device", device.display()),
        )),
        // Any other failure shows when the device is used, and must not keep a dead one from being removed.
        _ => Ok(()),
    }
}

/// Lists the loop devices that this file backs.
pub fn loop_devices_of(file: &Path) -> io::Result<Vec<PathBuf>> {
    let Some(file) = if_present(fs::canonicalize(file)).on("resolve", file)? else { return Ok(Vec::new()) };
    let is_backed_by_file = |name: &String| {
        // The kernel adds this mark when `file` is a bind mount of a device node that has since been removed.
        attribute(&Path::new(SYS_BLOCK).join(name), "loop/backing_file")
            .is_ok_and(|backing| file == Path::new(backing.trim_end_matches(" (deleted)")))
    };
    Ok(names_in(SYS_BLOCK.as_ref())?
        .into_iter()
        .filter(is_backed_by_file)
        .map(|name| Path::new("/dev").join(name))
        .collect())
}

/// A device-mapper multipath device.
#[derive(Clone, Debug, PartialEq)]
pub struct MultipathDevice {
    pub name: String,
    pub device: PathBuf,
}

/// Finds the multipath device that has a disk such as `sda` as one of its paths.
pub fn multipath_device_of(disk: &str) -> io::Result<Option<MultipathDevice>> {
    for holder in names_in(&Path::new(SYS_BLOCK).join(disk).join("holders"))? {
        let dir = Path::new(SYS_BLOCK).join(&holder);
        if if_present(attribute(&dir, "dm/uuid"))?.is_some_and(|uuid| uuid.starts_with("mpath-")) {
            return Ok(Some(MultipathDevice {
                name: attribute(&dir, "dm/name")?,
                device: Path::new("/dev").join(holder),
            }));
        }
    }
    Ok(None)
}
