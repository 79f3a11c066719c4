//! subPath mounts. The runtime would follow any symlink that a pod plants in its volume, so it is given
//! a bind mount of the very file that was checked.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use keelet_host::files::tree;
use keelet_host::{IoContext, files, if_present, mounts};
use keelet_model::names::is_descending_path;

use super::{Mounted, atomic_writer};

const DIR: &str = "volume-subpaths";
/// Holds the empty directories that stand in for keys which a ConfigMap or a Secret lacks.
const STAND_INS: &str = "missing-keys";

/// One of a container's volume mounts.
pub struct Place {
    pub point: PathBuf,
    stand_in: PathBuf,
}

impl Place {
    pub fn new(pod_dir: &Path, volume: &str, container: &str, mount_index: usize) -> Self {
        let under = |dir| pod_dir.join(dir).join(volume).join(container).join(mount_index.to_string());
        Self { point: under(DIR), stand_in: under(STAND_INS) }
    }

    /// Binds `sub_path` of a volume here. Missing directories get the volume's own mode. Blocks.
    pub fn bind(&self, volume: &Mounted, sub_path: &str) -> io::Result<()> {
        if !is_descending_path(sub_path) {
            return Err(io::Error::other(format!("{sub_path:?} must be relative and must not contain '..'")));
        }
        let mode = fs::metadata(&volume.path).on("inspect", &volume.path)?.mode() & 0o7777;
        let sub_path: PathBuf = Path::new(sub_path).components().filter(|part| *part != Component::CurDir).collect();
        if !volume.is_projected || sub_path.as_os_str().is_empty() {
            return bind(tree::open_inside(&volume.path, &sub_path, mode)?, &self.point);
        }
        let key = sub_path.strip_prefix(atomic_writer::CURRENT).unwrap_or(&sub_path);
        loop {
            let generation = atomic_writer::generation(&volume.path)?;
            let outcome = self.bind_key(&volume.path.join(&generation), key, mode);
            // The writer spares what is bound, but may have looked just before this bind.
            if atomic_writer::generation(&volume.path)? == generation {
                return outcome;
            }
        }
    }

    /// A directory made in the volume for a missing key would be in the way of that key, should it come.
    fn bind_key(&self, generation: &Path, key: &Path, mode: u32) -> io::Result<()> {
        let source = if generation.join(key).exists() {
            tree::open_inside(generation, key, mode)?
        } else {
            files::make_dirs(&self.stand_in, 0o750)?;
            files::set_mode(&self.stand_in, mode)?;
            fs::File::open(&self.stand_in).on("open", &self.stand_in)?.into()
        };
        bind(source, &self.point)
    }
}

fn bind(source: OwnedFd, place: &Path) -> io::Result<()> {
    let source = fs::File::from(source);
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
