//! subPath mounts. The runtime would follow any symlink that a pod plants in its volume, so it is given
//! a bind mount of the very file that was checked.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use keelet_host::files::tree;
use keelet_host::{IoContext, files, if_present, mounts};
use keelet_model::names::is_descending_path;

use super::atomic_writer;
use super::mounted::MountedVolume;

const SUB_PATHS_DIR: &str = "volume-subpaths";
/// Holds the empty directories that stand in for keys which a ConfigMap or a Secret lacks.
const PLACEHOLDERS_DIR: &str = "missing-keys";

/// The paths for the subPath of one of a container's volume mounts.
pub struct SubPathMount {
    pub mount_point: PathBuf,
    placeholder: PathBuf,
}

impl SubPathMount {
    pub fn new(pod_dir: &Path, volume: &str, container: &str, mount_index: usize) -> Self {
        let under = |dir| pod_dir.join(dir).join(volume).join(container).join(mount_index.to_string());
        Self { mount_point: under(SUB_PATHS_DIR), placeholder: under(PLACEHOLDERS_DIR) }
    }

    /// Binds `sub_path` of a volume on the mount point. Missing directories are made with the volume's own mode. This
    /// blocks.
    pub fn bind(&self, volume: &MountedVolume, sub_path: &str) -> io::Result<()> {
        if !is_descending_path(sub_path) {
            return Err(io::Error::other(format!("{sub_path:?} must be relative and must not contain '..'")));
        }
        let mode = fs::metadata(&volume.path).on("inspect", &volume.path)?.mode() & 0o7777;
        let sub_path: PathBuf = Path::new(sub_path).components().filter(|part| *part != Component::CurDir).collect();
        if !volume.is_projected || sub_path.as_os_str().is_empty() {
            return bind(tree::open_inside(&volume.path, &sub_path, mode)?, &self.mount_point);
        }
        let key = sub_path.strip_prefix(atomic_writer::DATA_LINK).unwrap_or(&sub_path);
        loop {
            let generation = atomic_writer::generation(&volume.path)?;
            let outcome = self.bind_key(&volume.path.join(&generation), key, mode);
            // The atomic writer keeps what is bound, but may have looked just before this bind. If it has swapped
            // since, the bind is repeated.
            if atomic_writer::generation(&volume.path)? == generation {
                return outcome;
            }
        }
    }

    /// Binds a key, or a placeholder if the key is missing. A directory made for it in the volume would be in the way
    /// if the key came later.
    fn bind_key(&self, generation: &Path, key: &Path, mode: u32) -> io::Result<()> {
        let source = if generation.join(key).exists() {
            tree::open_inside(generation, key, mode)?
        } else {
            files::make_dirs(&self.placeholder, 0o750)?;
            files::set_mode(&self.placeholder, mode)?;
            fs::File::open(&self.placeholder).on("open", &self.placeholder)?.into()
        };
        bind(source, &self.mount_point)
    }
}

fn bind(source: OwnedFd, mount_point: &Path) -> io::Result<()> {
    let source = fs::File::from(source);
    let wanted = source.metadata()?;
    if fs::metadata(mount_point).is_ok_and(|bound| (bound.dev(), bound.ino()) == (wanted.dev(), wanted.ino())) {
        return Ok(());
    }
    unmount_and_remove(mount_point)?;
    files::make_dirs(if wanted.is_dir() { mount_point } else { mount_point.parent().unwrap_or(mount_point) }, 0o750)?;
    if !wanted.is_dir() {
        files::write(mount_point, b"", 0o640)?;
    }
    mounts::bind_open(source.as_fd(), mount_point)
}

pub(super) fn unmount_all(pod_dir: &Path) -> io::Result<()> {
    let children =
        |dir: &PathBuf| Ok::<Vec<_>, io::Error>(files::names_in(dir)?.iter().map(|name| dir.join(name)).collect());
    for volume in children(&pod_dir.join(SUB_PATHS_DIR))? {
        for container in children(&volume)? {
            children(&container)?.iter().try_for_each(|mount_point| unmount_and_remove(mount_point))?;
        }
    }
    Ok(())
}

/// Removes only an empty directory or a file that is no mount, so it cannot reach the volume's data.
fn unmount_and_remove(mount_point: &Path) -> io::Result<()> {
    mounts::unmount(mount_point)?;
    if mount_point.is_dir() {
        if_present(fs::remove_dir(mount_point)).map(drop).on("remove", mount_point)
    } else {
        files::remove_file(mount_point)
    }
}
