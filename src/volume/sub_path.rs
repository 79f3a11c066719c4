//! subPath mounts. The runtime would follow any symlink that a pod plants in its volume, so it is given
//! a bind mount of the very file that was checked.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::config::names::is_descending_path;
use crate::host::{IoContext, files, if_present, mounts, tree};

const DIR: &str = "volume-subpaths";

pub fn place(pod_dir: &Path, volume: &str, container: &str, mount_index: usize) -> PathBuf {
    pod_dir.join(DIR).join(volume).join(container).join(mount_index.to_string())
}

/// Binds `sub_path` of a volume on `place`. Missing directories get the volume's own mode. Blocks.
pub fn bind(volume: &Path, sub_path: &str, place: &Path) -> io::Result<()> {
    if !is_descending_path(sub_path) {
        return Err(io::Error::other(format!("{sub_path:?} must be relative and must not contain '..'")));
    }
    let mode = fs::metadata(volume).on("inspect", volume)?.mode() & 0o7777;
    let source = fs::File::from(tree::open_inside(volume, Path::new(sub_path), mode)?);
    let wanted = source.metadata()?;
    if fs::metadata(place).is_ok_and(|bound| (bound.dev(), bound.ino()) == (wanted.dev(), wanted.ino())) {
        return Ok(());
    }
    release(place)?;
    files::make_dirs(if wanted.is_dir() { place } else { place.parent().unwrap_or(place) }, 0o750)?;
    if !wanted.is_dir() {
        files::write(place, b"", 0o640)?;
    }
    mounts::bind_open(source.as_fd(), place)
}

pub(super) fn release_all(pod_dir: &Path) -> io::Result<()> {
    let children =
        |dir: &PathBuf| Ok::<Vec<_>, io::Error>(files::names_in(dir)?.iter().map(|name| dir.join(name)).collect());
    for volume in children(&pod_dir.join(DIR))? {
        for container in children(&volume)? {
            children(&container)?.iter().try_for_each(|place| release(place))?;
        }
    }
    Ok(())
}

/// Removes only an empty directory or a file that is no mount, so it cannot reach the volume's data.
fn release(place: &Path) -> io::Result<()> {
    mounts::unmount(place)?;
    if place.is_dir() {
        if_present(fs::remove_dir(place)).map(drop).on("remove", place)
    } else {
        files::remove_file(place)
    }
}
