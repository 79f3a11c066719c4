//! Recognises FlexVolume volumes that have no record, by their directories.

use std::io;
use std::path::{Path, PathBuf};

use keelet_model::{FlexVolumeSource, PluginVolumeSource};

use crate::volume::plugins::interface::Reconstructor;
use crate::volume::plugins::node_scan::{GlobalDir, NodeScan, PodDirOwner, children, file_name};
use crate::volume::spec::{PodVolume, VolumeSpec, escape_plugin_name};

impl Reconstructor for FlexVolumeSource {
    fn find_global_dirs(scan: &NodeScan) -> io::Result<Vec<GlobalDir>> {
        let dirs = flex_dirs(&scan.root.join("plugins/kubernetes.io/flexvolume"), "")?;
        let found = dirs.into_iter().map(|(driver, dir)| {
            let storage = PluginVolumeSource::Flex(FlexVolumeSource { driver, ..FlexVolumeSource::default() });
            let spec = VolumeSpec { is_attachable: true, ..VolumeSpec::new(file_name(&dir), storage) };
            GlobalDir::Volume(dir, Box::new(spec))
        });
        Ok(found.collect())
    }

    fn identify_pod_dir(scan: &NodeScan, plugin: &str, _dir: &Path, pod_volume: &PodVolume) -> Option<PodDirOwner> {
        // Such a name is that of one of the kubelet's own plugins, unless a driver has taken it.
        if plugin.starts_with("kubernetes.io/") && !scan.flex_dir.join(escape_plugin_name(plugin)).exists() {
            return None;
        }
        let storage =
            PluginVolumeSource::Flex(FlexVolumeSource { driver: plugin.into(), ..FlexVolumeSource::default() });
        Some(PodDirOwner::SharedIfKnown(VolumeSpec::new(&pod_volume.name, storage)))
    }
}

/// Returns each directory `DRIVER/mounts/VOLUME` with the name of its driver, which may or may not have a vendor.
fn flex_dirs(dir: &Path, vendor: &str) -> io::Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for child in children(dir)? {
        let driver = format!("{vendor}{}", file_name(&child));
        found.extend(children(&child.join("mounts"))?.into_iter().map(|volume| (driver.clone(), volume)));
        if vendor.is_empty() && !child.join("mounts").exists() {
            found.extend(flex_dirs(&child, &format!("{driver}/"))?);
        }
    }
    Ok(found)
}
