//! Recognises Fibre Channel volumes that have no record, by the names of their directories.

use std::io;
use std::path::Path;

use keelet_model::{FcVolumeSource, PluginVolumeSource};

use crate::volume::plugins::interface::Reconstructor;
use crate::volume::plugins::node_scan::{GlobalDir, NodeScan, PodDirOwner, children, file_name};
use crate::volume::spec::{FC, PodVolume, VolumeSpec};

impl Reconstructor for FcVolumeSource {
    fn find_global_dirs(scan: &NodeScan) -> io::Result<Vec<GlobalDir>> {
        let mut found = Vec::new();
        for (is_block, mode) in [(false, ""), (true, "volumeDevices")] {
            let dirs = children(&scan.root.join("plugins").join(FC).join(mode))?;
            for dir in dirs.into_iter().filter(|dir| file_name(dir) != "volumeDevices") {
                let storage = PluginVolumeSource::Fc(recognise(file_name(&dir)));
                let spec = VolumeSpec { is_block, is_attachable: true, ..VolumeSpec::new(file_name(&dir), storage) };
                found.push(GlobalDir::Volume(dir, Box::new(spec)));
            }
        }
        Ok(found)
    }

    fn identify_pod_dir(_scan: &NodeScan, plugin: &str, dir: &Path, _pod_volume: &PodVolume) -> Option<PodDirOwner> {
        (plugin == FC).then(|| PodDirOwner::SourceOfBind(dir.into()))
    }
}

/// Parses a name `WWN-WWN-lun-LUN` or `WWID-WWID`.
fn recognise(name: &str) -> FcVolumeSource {
    let list = |ids: &str| ids.split('-').map(String::from).collect();
    match name.rsplit_once("-lun-").and_then(|(wwns, lun)| Some((wwns, lun.parse().ok()?))) {
        Some((wwns, lun)) => FcVolumeSource { target_wwns: list(wwns), lun: Some(lun), ..FcVolumeSource::default() },
        None => FcVolumeSource { wwids: list(name), ..FcVolumeSource::default() },
    }
}
