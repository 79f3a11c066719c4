//! What a plugin is shown, and what it answers, when volumes are reconstructed from the node's directories.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use keelet_host::files::names_in;
use keelet_host::mounts::Mount;

use crate::volume::spec::VolumeSpec;

/// The node as keelet finds it when it starts.
pub struct NodeScan<'a> {
    pub root: &'a Path,
    /// The directory of FlexVolume drivers.
    pub flex_dir: &'a Path,
    /// The mount table, keyed by mount point.
    pub mounts: BTreeMap<&'a Path, &'a Mount>,
    /// The unique names in the Node's status.
    pub listed: BTreeSet<&'a str>,
}

/// A directory under `plugins/` that a plugin has found.
pub enum GlobalDir {
    Volume(PathBuf, Box<VolumeSpec>),
    /// The volume is unknown, but the Node's status may have its name.
    Unnamed,
}

/// The volume that a directory under a pod's `volumes/` belongs to.
pub enum PodDirOwner {
    Volume(VolumeSpec),
    /// It is whichever volume of the plugin has its global mount bound on this path.
    SourceOfBind(PathBuf),
    /// It is this volume if the node has a global directory for that, and otherwise one that only this pod has.
    SharedIfKnown(VolumeSpec),
}

/// Returns the paths in a directory. A stray file where a directory belongs has none.
pub fn children(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match names_in(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(Vec::new()),
        names => Ok(names?.into_iter().map(|name| dir.join(name)).collect()),
    }
}

pub fn grandchildren<'a>(dirs: impl IntoIterator<Item = &'a PathBuf>) -> io::Result<Vec<PathBuf>> {
    Ok(dirs.into_iter().map(|dir| children(dir)).collect::<io::Result<Vec<_>>>()?.concat())
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
