//! What keelet stores of a volume, in `keelet/volumes/` under the root directory. None of it is a Secret's content.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use keelet_host::{IoContext, files, if_present};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::spec::{PodVolume, VolumeSpec, sha256_hex};

const VERSION: u32 = 1;

/// A volume's record. It is written before the volume enters `volumesInUse` or is mounted for a pod, and removed after
/// the detach.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Record {
    pub spec: VolumeSpec,
    #[serde(rename = "seats")]
    pub pod_volumes: BTreeSet<PodVolume>,
    #[serde(rename = "notes")]
    pub plugin_data: PluginData,
}

/// What a plugin has to remember of its work, because the node would not show it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PluginData {
    /// What a Flex driver's `attach` returned.
    pub attached_device: Option<String>,
    /// The Ceph cluster that the image is mapped from.
    pub ceph_cluster: Option<String>,
    /// The address and nonce under which this node last held the image for writing.
    pub ceph_client: Option<String>,
    /// The mappings of the same name that were there before keelet's.
    pub foreign_mappings: BTreeSet<String>,
    /// Whether the node had the LUN's disk before this volume came, and no pod has been given it since.
    pub is_foreign_disk: bool,
    /// The UUID by which the LUN's multipath device is found once it has lost every path.
    pub multipath_uuid: Option<String>,
    /// The portals for which a discovery record of keelet's may exist.
    #[serde(rename = "draftDiscoveries")]
    pub pending_discoveries: BTreeSet<String>,
    /// The node records, as portal and iface, that may exist without the settings that mark them as keelet's.
    #[serde(rename = "draftNodes")]
    pub pending_nodes: BTreeSet<(String, String)>,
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

/// Returns the path of one of a volume's files. `json` is its record, `lease` is the lock that its tools hold, and
/// `format` exists while a filesystem is being made on it.
pub fn path(root: &Path, key: &str, extension: &str) -> PathBuf {
    dir(root).join(sha256_hex(key)).with_extension(extension)
}

pub fn save<T: Serialize>(path: &Path, content: &T) -> io::Result<()> {
    save_json(path, &Versioned { version: VERSION, content })
}

/// Writes a file durably, unless it is unchanged. This also serves for the files that the kubelet keeps beside a
/// volume.
pub fn save_json(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let bytes = serde_json::to_vec(content)?;
    if std::fs::read(path).is_ok_and(|stored| stored == bytes) {
        return Ok(());
    }
    files::make_dirs(path.parent().unwrap_or(path), 0o750)?;
    files::write_durably(path, &bytes, 0o600)
}

/// Reads a versioned file. One that is damaged, or from a later keelet, is set aside and counts as missing.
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

/// Removes a file, and also the temporary file that an interrupted write of it has left.
pub fn remove(path: &Path) -> io::Result<()> {
    files::remove_file(&path.with_added_extension("draft"))?;
    files::remove_file(path)
}

/// Removes a file so that it does not come back after a power cut.
pub fn remove_durably(path: &Path) -> io::Result<()> {
    let Some(dir) = path.parent().filter(|_| path.exists()) else { return Ok(()) };
    remove(path)?;
    std::fs::File::open(dir).and_then(|dir| dir.sync_all()).on("sync", dir)
}

#[cfg(test)]
mod tests {
    use keelet_model::PluginVolumeSource;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::volume::fuzz;

    #[test]
    fn reads_version_1_and_sets_anything_else_aside() {
        let stored = r#"{"version": 1, "seats": [{"pod": "u", "name": "v"}], "notes": {"cephCluster": "c"}, "spec": {
            "name": "v", "storage": {"rbd": {"pool": "p", "image": "i"}}, "solePod": null, "isBlock": false,
            "isAttachable": true, "label": null, "isPartial": false}}"#;
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("a.json");
        std::fs::write(&path, stored).unwrap();
        let record: Record = load(&path).unwrap().unwrap();
        assert_eq!(record.spec, VolumeSpec::sample("v", "rbd: {pool: p, image: i}"));
        save(&path, &record).unwrap();
        assert_eq!(load(&path).unwrap(), Some(record));
        for damaged in [&stored.replace(": 1", ": 2"), &stored[..40], ""] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(load::<Record>(&path).unwrap(), None);
            assert_eq!(files::names_in(scratch.path()).unwrap(), ["a.json.damaged"]);
        }
    }

    /// The names in this text are the stored format, which every later keelet has to read.
    #[test]
    fn every_field_keeps_its_stored_name() {
        let stored = json!({
            "spec": {
                "name": "v", "storage": {"local": {"path": "/a", "fsType": "xfs"}}, "solePod": "u", "isBlock": true,
                "isAttachable": true, "label": "l", "isPartial": true,
            },
            "seats": [{"pod": "u", "name": "v"}],
            "notes": {
                "attachedDevice": "/dev/a", "cephCluster": "c", "cephClient": "d", "foreignMappings": ["m"],
                "isForeignDisk": true, "multipathUuid": "p", "draftDiscoveries": ["a"], "draftNodes": [["a", "i"]],
            },
        });
        assert_eq!(json!(Record::deserialize(&stored).unwrap()), stored);
    }

    fn any_record() -> impl Strategy<Value = Record> {
        let text = || ".{0,8}";
        let storage = (0..6usize, text(), any::<u32>()).prop_map(|(kind, text, lun)| {
            let sources = [
                json!({"rbd": {"image": text}}),
                json!({"iscsi": {"targetPortal": text, "lun": lun}}),
                json!({"flexVolume": {"driver": text}}),
                json!({"csi": {"volumeHandle": text}}),
                json!({"local": {"path": text}}),
                json!({"nfs": {"server": text}}),
            ];
            PluginVolumeSource::deserialize(&sources[kind]).unwrap()
        });
        let spec =
            (text(), storage, prop::option::of(text()), any::<bool>()).prop_map(|(name, storage, pod, is_block)| {
                VolumeSpec { exclusive_pod_uid: pod, is_block, ..VolumeSpec::new(&name, storage) }
            });
        let pod_volume = (text(), text()).prop_map(|(pod, name)| PodVolume { pod, name });
        let plugin_data = (prop::option::of(text()), prop::collection::btree_set((text(), text()), 0..3)).prop_map(
            |(ceph_client, pending_nodes)| PluginData { ceph_client, pending_nodes, ..PluginData::default() },
        );
        (spec, prop::collection::btree_set(pod_volume, 0..3), plugin_data)
            .prop_map(|(spec, pod_volumes, plugin_data)| Record { spec, pod_volumes, plugin_data })
    }

    fn encode(record: &Record) -> Vec<u8> {
        serde_json::to_vec(&Versioned { version: VERSION, content: record }).unwrap()
    }

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn fuzz_a_record_is_read_as_it_was_written(record in any_record()) {
            let scratch = tempfile::tempdir().unwrap();
            let path = scratch.path().join("a.json");
            std::fs::write(&path, encode(&record)).unwrap();
            prop_assert_eq!(load(&path).unwrap(), Some(record));
        }

        #[test]
        fn fuzz_a_damaged_record_is_read_or_set_aside_but_never_lost(
            bytes in fuzz::damaged(any_record().prop_map(|record| encode(&record))),
        ) {
            let scratch = tempfile::tempdir().unwrap();
            let path = scratch.path().join("a.json");
            std::fs::write(&path, &bytes).unwrap();
            let loaded = load::<Record>(&path).unwrap();
            let name = if loaded.is_some() { "a.json" } else { "a.json.damaged" };
            prop_assert_eq!(files::names_in(scratch.path()).unwrap(), [name]);
            prop_assert_eq!(std::fs::read(scratch.path().join(name)).unwrap(), bytes);
            if let Some(record) = loaded {
                std::fs::write(&path, encode(&record)).unwrap();
                prop_assert_eq!(load(&path).unwrap(), Some(record));
            }
        }
    }
}
