//! Recognises RBD volumes that have no record, by their directories and the kernel's mappings.

use std::io;
use std::path::Path;

use keelet_host::mounts::Mount;
use keelet_model::{PluginVolumeSource, RbdVolumeSource};

use super::mappings;
use super::mappings::Mapping;
use crate::volume::plugins::interface::Reconstructor;
use crate::volume::plugins::node_scan::{GlobalDir, NodeScan, PodDirOwner, children, file_name};
use crate::volume::spec::{PodVolume, RBD, VolumeSpec};

impl Reconstructor for RbdVolumeSource {
    fn find_global_dirs(scan: &NodeScan) -> io::Result<Vec<GlobalDir>> {
        let mut found = Vec::new();
        for (is_block, mode) in [(false, "mounts"), (true, "volumeDevices")] {
            for dir in children(&scan.root.join("plugins").join(RBD).join(mode))? {
                if let Some(storage) = recognise(&dir, scan.mounts.get(dir.as_path()).copied())? {
                    let spec =
                        VolumeSpec { is_block, is_attachable: true, ..VolumeSpec::new(file_name(&dir), storage) };
                    found.push(GlobalDir::Volume(dir, Box::new(spec)));
                }
            }
        }
        Ok(found)
    }

    fn identify_pod_dir(_scan: &NodeScan, plugin: &str, dir: &Path, _pod_volume: &PodVolume) -> Option<PodDirOwner> {
        (plugin == RBD).then(|| PodDirOwner::SourceOfBind(dir.into()))
    }
}

/// Parses a directory `POOL-image-IMAGE`. Where that is ambiguous, the kernel's mapping decides.
fn recognise(dir: &Path, mount: Option<&Mount>) -> io::Result<Option<PluginVolumeSource>> {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let all = mappings::all()?;
    let is_mounted = |mapping: &Mapping| mount.is_none_or(|mount| mount.device == mapping.number);
    let mapped = all.iter().find(|it| format!("{}-image-{}", it.pool, it.image) == name && is_mounted(it));
    // `rbd unmap -o force` takes the device from under its mount.
    let is_unmapped = mount.is_none_or(|mount| {
        mount.source.to_string_lossy().starts_with("/dev/rbd")
            && !Path::new("/sys/dev/block").join(&mount.device).exists()
    });
    let names = mapped.map(|it| (&*it.pool, &*it.image)).or(name.split_once("-image-").filter(|_| is_unmapped));
    Ok(names.map(|(pool, image)| {
        PluginVolumeSource::Rbd(RbdVolumeSource {
            pool: pool.into(),
            image: image.into(),
            ..RbdVolumeSource::default()
        })
    }))
}
