//! The list of volume plugins, and the way from a volume's spec to its plugin.

use std::io;
use std::path::{Path, PathBuf};

use keelet_model::{
    CsiVolumeSource, FcVolumeSource, FlexVolumeSource, IscsiVolumeSource, LocalVolumeSource, NfsVolumeSource,
    PluginVolumeSource, RbdVolumeSource,
};

use super::interface::{BlockMapper, Reconstructor, VolumePlugin};
use super::node_scan::{GlobalDir, NodeScan, PodDirOwner};
use super::paths::VolumePaths;
use crate::volume::error::Mismatch;
use crate::volume::spec::{PodVolume, VolumeSpec, escape_plugin_name};

/// Holds one plugin's [`Reconstructor`], which works before there is a source to call it on.
pub struct ReconstructorFunctions {
    pub find_global_dirs: fn(&NodeScan) -> io::Result<Vec<GlobalDir>>,
    pub identify_pod_dir: fn(&NodeScan, &str, &Path, &PodVolume) -> Option<PodDirOwner>,
}

/// Takes each variant of [`PluginVolumeSource`] with the source type in it, which implements the traits.
macro_rules! register_plugins {
    ($($variant:path => $source:ty,)*) => {
        /// Returns the plugin that serves this source.
        pub fn find_plugin(storage: &PluginVolumeSource) -> &dyn VolumePlugin {
            match storage {
                $($variant(source) => source,)*
            }
        }

        /// Every plugin's reconstructor, in the order in which they are asked.
        pub const RECONSTRUCTORS: &[ReconstructorFunctions] = &[$(ReconstructorFunctions {
            find_global_dirs: <$source as Reconstructor>::find_global_dirs,
            identify_pod_dir: <$source as Reconstructor>::identify_pod_dir,
        }),*];
    };
}

// FlexVolume has to come last, because it takes any other plugin name in a pod's directory for that of a driver.
register_plugins! {
    PluginVolumeSource::Rbd => RbdVolumeSource,
    PluginVolumeSource::Iscsi => IscsiVolumeSource,
    PluginVolumeSource::Fc => FcVolumeSource,
    PluginVolumeSource::Local => LocalVolumeSource,
    PluginVolumeSource::Csi => CsiVolumeSource,
    PluginVolumeSource::Nfs => NfsVolumeSource,
    PluginVolumeSource::Flex => FlexVolumeSource,
}

/// What a volume's plugin says about its spec.
pub trait VolumeSpecExt {
    fn plugin(&self) -> &dyn VolumePlugin;

    /// Returns the plugin's block mapper if the volume has volumeMode Block.
    fn block_mapper(&self) -> Option<&dyn BlockMapper>;

    /// See [`VolumePlugin::unique_name`].
    fn unique_name(&self) -> String;

    /// See [`VolumePlugin::key`].
    fn key(&self) -> String;

    /// See [`VolumePlugin::global_dir`].
    fn global_dir(&self, root: &Path) -> PathBuf;

    fn paths(&self, root: &Path) -> VolumePaths;

    /// See [`VolumePlugin::overlaps`].
    fn overlaps(&self, other: &Self) -> bool;

    /// Tells why a pod cannot share this volume as it is set up, although it asks for the same key.
    fn mismatch(&self, wanted: &Self) -> Option<Mismatch>;
}

impl VolumeSpecExt for VolumeSpec {
    fn plugin(&self) -> &dyn VolumePlugin {
        find_plugin(&self.storage)
    }

    fn block_mapper(&self) -> Option<&dyn BlockMapper> {
        self.plugin().block_mapper().filter(|_| self.is_block)
    }

    fn unique_name(&self) -> String {
        self.plugin().unique_name(self)
    }

    fn key(&self) -> String {
        self.plugin().key(self)
    }

    fn global_dir(&self, root: &Path) -> PathBuf {
        self.plugin().global_dir(self, root)
    }

    fn paths(&self, root: &Path) -> VolumePaths {
        VolumePaths {
            root: root.into(),
            global_dir: self.global_dir(root),
            plugin_dir_name: escape_plugin_name(self.plugin().name()),
            mount_subdir: self.plugin().properties().mount_subdir,
            is_block: self.is_block,
        }
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.plugin().overlaps(self, other)
    }

    fn mismatch(&self, wanted: &Self) -> Option<Mismatch> {
        let is_same_source = self.plugin().is_same_source(&wanted.storage);
        if self.is_block != wanted.is_block {
            Some(Mismatch::VolumeMode)
        } else if self.global_dir("".as_ref()) != wanted.global_dir("".as_ref()) || !(is_same_source || self.is_partial)
        {
            Some(Mismatch::Settings)
        } else {
            (self.selinux_label != wanted.selinux_label).then_some(Mismatch::SelinuxLabel)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_paths_are_upstreams() {
        let hash = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb";
        let lun = "iscsi: {targetPortal: san, iqn: 'iqn.x:y', lun: 2";
        #[rustfmt::skip]
        let cases = [
            ("rbd: {image: a}", "kubernetes.io/rbd/rbd:a", "rbd/mounts/rbd-image-a"),
            (&format!("{lun}}}"), "kubernetes.io/iscsi/san:iqn.x:y:2", "iscsi/iface-default/san:3260-iqn.x:y-lun-2"),
            (&format!("{lun}, initiatorName: me}}"), "kubernetes.io/iscsi/san:iqn.x:y:2", "iscsi/iface-san:3260:v/san:3260-iqn.x:y-lun-2"),
            ("flexVolume: {driver: acme/nas}", "acme/nas/v", "flexvolume/acme/nas/mounts/v"),
            ("csi: {driver: d, volumeHandle: a}", "kubernetes.io/csi/d^a", &format!("csi/d/{hash}/globalmount")),
            ("local: {path: /dev/a}", "kubernetes.io/local-volume/v", "local-volume/mounts/v"),
        ];
        for (source, name, dir) in cases {
            let spec = VolumeSpec::sample("v", source);
            assert_eq!(spec.unique_name(), name);
            assert_eq!(spec.global_dir("/k".as_ref()), Path::new("/k/plugins/kubernetes.io").join(dir));
        }
    }

    #[test]
    fn look_alikes_are_kept_apart() {
        let rbd =
            |pool: &str, image: &str| VolumeSpec::sample("v", &format!("rbd: {{pool: '{pool}', image: '{image}'}}"));
        assert!(rbd("a-image", "b").overlaps(&rbd("a", "image-b")) && !rbd("a", "b").overlaps(&rbd("a", "c")));
        assert_eq!(rbd("a:b", "c").mismatch(&rbd("a", "b:c")), Some(Mismatch::Settings));
        let lun = |rest: &str| VolumeSpec::sample("v", &format!("iscsi: {{iqn: iqn.x, {rest}}}"));
        assert!(lun("targetPortal: a, portals: [b]").overlaps(&lun("targetPortal: 'b:3260'")));
        assert!(!lun("targetPortal: a").overlaps(&lun("targetPortal: a, lun: 1")));
        let flex = |share: &str| {
            VolumeSpec::sample("data", &format!("flexVolume: {{driver: a/b, options: {{share: {share}}}}}"))
        };
        assert_eq!(flex("mine").mismatch(&flex("theirs")), Some(Mismatch::Settings));
        let labelled = VolumeSpec { selinux_label: Some("s0:c1".into()), ..rbd("a", "b") };
        assert_eq!(labelled.mismatch(&rbd("a", "b")), Some(Mismatch::SelinuxLabel));
    }

    #[test]
    fn paths_of_raw_devices_and_of_pods_are_upstreams() {
        let pod_volume = PodVolume { pod: "u".into(), name: "v".into() };
        #[rustfmt::skip]
        let cases = [
            ("rbd: {image: a}", "kubernetes.io/rbd/volumeDevices/rbd-image-a", "rbd/v", "rbd/v"),
            ("iscsi: {targetPortal: s, iqn: q}", "kubernetes.io/iscsi/volumeDevices/iface-default/s:3260-q-lun-0", "iscsi/v", "iscsi/v"),
            ("csi: {driver: d}", "kubernetes.io/csi/volumeDevices/v/dev", "csi/v", "csi/v/mount"),
            ("local: {path: /dev/a}", "kubernetes.io~local-volume/volumeDevices/v", "local-volume/v", "local-volume/v"),
        ];
        for (source, global_dir, link, mount) in cases {
            let spec = VolumeSpec::sample("v", source);
            let filesystem = spec.paths("/k".as_ref());
            let block = VolumeSpec { is_block: true, ..spec }.paths("/k".as_ref());
            assert_eq!(
                filesystem.mount_point(&pod_volume),
                Path::new(&format!("/k/pods/u/volumes/kubernetes.io~{mount}"))
            );
            assert_eq!(
                block.pod_path(&pod_volume),
                Path::new(&format!("/k/pods/u/volumeDevices/kubernetes.io~{link}"))
            );
            assert_eq!(block.mount_point(&pod_volume), Path::new(&format!("/k/plugins/{global_dir}/u")));
        }
    }
}
