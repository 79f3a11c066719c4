//! Recognises CSI volumes that have no record, by their `vol_data.json` or else by the names in the Node's status.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use keelet_model::{CsiVolumeSource, PluginVolumeSource};

use super::vol_data;
use super::vol_data::LifecycleMode;
use crate::volume::plugins::interface::{Reconstructor, VolumePlugin};
use crate::volume::plugins::node_scan::{GlobalDir, NodeScan, PodDirOwner, children, file_name, grandchildren};
use crate::volume::spec::{CSI, PodVolume, VolumeSpec, sha256_hex};

impl Reconstructor for CsiVolumeSource {
    fn find_global_dirs(scan: &NodeScan) -> io::Result<Vec<GlobalDir>> {
        let mut found = Vec::new();
        for dir in grandchildren(&children(&scan.root.join("plugins").join(CSI))?)? {
            let name = file_name(&dir);
            if dir.parent().is_some_and(|parent| file_name(parent) == "volumeDevices") {
                if let Some((source, _)) = vol_data::read(&dir.join("data")) {
                    let spec = VolumeSpec { is_block: true, ..persistent_spec(scan, name, source) };
                    found.push(GlobalDir::Volume(dir.join("dev"), Box::new(spec)));
                }
            } else if children(&dir)?
                .iter()
                .any(|child| ["globalmount", vol_data::FILE_NAME].contains(&file_name(child)))
            {
                let source =
                    vol_data::read(&dir).map(|(source, _)| source).or_else(|| recognise_staged(&dir, &scan.listed));
                found.push(match source {
                    Some(source) => {
                        GlobalDir::Volume(dir.join("globalmount"), Box::new(persistent_spec(scan, name, source)))
                    }
                    None => GlobalDir::Unnamed,
                });
            }
        }
        Ok(found)
    }

    fn identify_pod_dir(scan: &NodeScan, plugin: &str, dir: &Path, pod_volume: &PodVolume) -> Option<PodDirOwner> {
        (plugin == CSI).then(|| match vol_data::read(dir) {
            Some((source, LifecycleMode::Ephemeral)) => {
                PodDirOwner::Volume(VolumeSpec::for_one_pod(pod_volume, PluginVolumeSource::Csi(source)))
            }
            Some((source, LifecycleMode::Persistent)) => {
                PodDirOwner::Volume(persistent_spec(scan, &pod_volume.name, source))
            }
            None => PodDirOwner::SourceOfBind(dir.join("mount")),
        })
    }
}

/// The volume counts as attachable if the Node's status lists it.
fn persistent_spec(scan: &NodeScan, name: &str, source: CsiVolumeSource) -> VolumeSpec {
    let spec = VolumeSpec::new(name, PluginVolumeSource::Csi(source.clone()));
    VolumeSpec { is_attachable: scan.listed.contains(source.unique_name(&spec).as_str()), ..spec }
}

/// Recognises a directory `DRIVER/HASH` by finding the handle with that hash among the Node's unique names.
fn recognise_staged(dir: &Path, listed: &BTreeSet<&str>) -> Option<CsiVolumeSource> {
    let driver = dir.parent()?.file_name()?.to_str()?;
    let hash = dir.file_name()?.to_str()?;
    let prefix = format!("{CSI}/{driver}^");
    let handle =
        listed.iter().filter_map(|name| name.strip_prefix(&prefix)).find(|handle| sha256_hex(handle) == hash)?;
    Some(CsiVolumeSource { driver: driver.into(), volume_handle: handle.into(), ..CsiVolumeSource::default() })
}
