//! What keelet stores of a volume, in `keelet/volumes/` under the root directory. None of it is a Secret's content.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use keelet_host::{IoContext, files, if_present};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::spec::{Seat, Spec, digest};

const VERSION: u32 = 1;

/// Written before the volume is claimed or a pod's seat is mounted, and removed after the release.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Record {
    pub spec: Spec,
    pub seats: BTreeSet<Seat>,
    pub notes: Notes,
}

/// What the node would not show of a plugin's work.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Notes {
    /// What a Flex driver's `attach` returned.
    pub attached_device: Option<String>,
    /// The Ceph cluster that the image is mapped from.
    pub ceph_cluster: Option<String>,
    /// The address and nonce under which this node last held the image for writing.
    pub ceph_client: Option<String>,
    /// Mappings of the same name that were there before ours.
    pub foreign_mappings: BTreeSet<String>,
    /// The node had the LUN's disk before this volume came, and no pod has been given it since.
    pub is_foreign_disk: bool,
    /// Finds the LUN's multipath device once it has lost every path.
    pub multipath_uuid: Option<String>,
    /// Portals for which a discovery record of ours may exist.
    pub draft_discoveries: BTreeSet<String>,
    /// Node records, by portal and iface, that may exist without the settings that mark them as ours.
    pub draft_nodes: BTreeSet<(String, String)>,
}

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub fn dir(root: &Path) -> PathBuf {
    root.join("keelet/volumes")
}

/// A volume has a `json`, the `lease` of its tools, and a `format` while a filesystem is being made on it.
pub fn path(root: &Path, key: &str, extension: &str) -> PathBuf {
    dir(root).join(digest(key)).with_extension(extension)
}

pub fn save<T: Serialize>(path: &Path, content: &T) -> io::Result<()> {
    save_json(path, &Versioned { version: VERSION, content })
}

/// Also for the files that upstream keeps beside a volume.
pub fn save_json(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let bytes = serde_json::to_vec(content)?;
    if std::fs::read(path).is_ok_and(|stored| stored == bytes) {
        return Ok(());
    }
    files::make_dirs(path.parent().unwrap_or(path), 0o750)?;
    files::write_durably(path, &bytes, 0o600)
}

/// A file that is damaged, or from a later keelet, is set aside and counts as missing.
pub fn load<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(bytes) = if_present(std::fs::read(path)).on("read", path)? else { return Ok(None) };
    let problem = match serde_json::from_slice::<Versioned<T>>(&bytes) {
        Ok(Versioned { version: VERSION, content }) => return Ok(Some(content)),
        Ok(Versioned { version, .. }) => format!("its format is version {version}"),
        Err(error) => error.to_string(),
    };
    warn!(record = %path.display(), problem, "setting a volume's record aside");
    std::fs::rename(path, path.with_added_extension("damaged")).on("set aside", path)?;
    Ok(None)
}

/// Also removes what an interrupted write has left.
pub fn remove(path: &Path) -> io::Result<()> {
    files::remove_file(&path.with_added_extension("draft"))?;
    files::remove_file(path)
}

/// The file does not come back after a power cut.
pub fn remove_durably(path: &Path) -> io::Result<()> {
    let Some(dir) = path.parent().filter(|_| path.exists()) else { return Ok(()) };
    remove(path)?;
    std::fs::File::open(dir).and_then(|dir| dir.sync_all()).on("sync", dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_version_1_and_sets_anything_else_aside() {
        let stored = r#"{"version": 1, "seats": [{"pod": "u", "name": "v"}], "notes": {"cephCluster": "c"}, "spec": {
            "name": "v", "storage": {"rbd": {"pool": "p", "image": "i"}}, "solePod": null, "isBlock": false,
            "isAttachable": true, "label": null, "isPartial": false}}"#;
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("a.json");
        std::fs::write(&path, stored).unwrap();
        let record: Record = load(&path).unwrap().unwrap();
        assert_eq!(record.spec, Spec::sample("v", "rbd: {pool: p, image: i}"));
        save(&path, &record).unwrap();
        assert_eq!(load(&path).unwrap(), Some(record));
        for damaged in [&stored.replace(": 1", ": 2"), &stored[..40], ""] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(load::<Record>(&path).unwrap(), None);
            assert_eq!(files::names_in(scratch.path()).unwrap(), ["a.json.damaged"]);
        }
    }
}
