//! Recognises iSCSI volumes that have no record, by the names of their directories.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use keelet_model::{IscsiVolumeSource, PluginVolumeSource};

use crate::volume::plugins::interface::Reconstructor;
use crate::volume::plugins::node_scan::{GlobalDir, NodeScan, PodDirOwner, children, file_name, grandchildren};
use crate::volume::spec::{ISCSI, PodVolume, VolumeSpec};

impl Reconstructor for IscsiVolumeSource {
    fn find_global_dirs(scan: &NodeScan) -> io::Result<Vec<GlobalDir>> {
        let mut found = Vec::new();
        for (is_block, mode) in [(false, ""), (true, "volumeDevices")] {
            let ifaces = children(&scan.root.join("plugins").join(ISCSI).join(mode))?;
            for dir in grandchildren(ifaces.iter().filter(|dir| file_name(dir).starts_with("iface-")))? {
                if let Some(storage) = recognise(&dir, &scan.listed) {
                    let spec =
                        VolumeSpec { is_block, is_attachable: true, ..VolumeSpec::new(file_name(&dir), storage) };
                    found.push(GlobalDir::Volume(dir, Box::new(spec)));
                }
            }
        }
        Ok(found)
    }

    fn identify_pod_dir(_scan: &NodeScan, plugin: &str, dir: &Path, _pod_volume: &PodVolume) -> Option<PodDirOwner> {
        (plugin == ISCSI).then(|| PodDirOwner::SourceOfBind(dir.into()))
    }
}

/// Parses a directory `iface-IFACE/PORTAL-IQN-lun-LUN`. `listed` tells whether the volume left out the portal's port.
fn recognise(dir: &Path, listed: &BTreeSet<&str>) -> Option<PluginVolumeSource> {
    let iface = dir.parent()?.file_name()?.to_str()?.strip_prefix("iface-")?;
    let (rest, lun) = dir.file_name()?.to_str()?.rsplit_once("-lun-")?;
    // A host's name may have dashes, but none follows the first colon.
    let colon = rest.find(':')?;
    let (portal, iqn) = rest.split_at(colon + rest[colon..].find('-')?);
    let iqn = &iqn[1..];
    let lun = lun.parse().ok()?;
    let bare =
        portal.strip_suffix(":3260").filter(|bare| listed.contains(format!("{ISCSI}/{bare}:{iqn}:{lun}").as_str()));
    let target_portal = bare.unwrap_or(portal).into();
    let iqn = iqn.into();
    let iscsi_interface = iface.into();
    Some(PluginVolumeSource::Iscsi(IscsiVolumeSource {
        target_portal,
        iqn,
        lun,
        iscsi_interface,
        ..IscsiVolumeSource::default()
    }))
}
