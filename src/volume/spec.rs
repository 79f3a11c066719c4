//! What a persistent volume is, what it is called and where it lies. Names and paths are upstream's.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_model::{AccessMode, CsiDriver, Iscsi, Pod, Storage};
use serde::{Deserialize, Serialize};

use super::expansion::Growth;
use crate::client::events::EventRecorder;

pub const RBD: &str = "kubernetes.io/rbd";
pub const ISCSI: &str = "kubernetes.io/iscsi";
pub const CSI: &str = "kubernetes.io/csi";
pub const LOCAL: &str = "kubernetes.io/local-volume";
pub const NFS: &str = "kubernetes.io/nfs";

/// Enough to take a volume down, when its pods and its API objects are gone.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// The PersistentVolume's name, or the inline volume's.
    pub name: String,
    pub storage: Storage,
    /// The pod's UID, for a volume of which pods share nothing on the node.
    pub sole_pod: Option<String>,
    pub is_block: bool,
    /// Whether it belongs in the Node's `volumesInUse`.
    pub is_attachable: bool,
    /// The SELinux label that it is mounted with.
    pub label: Option<String>,
    /// Set if it was read from the node's paths, which do not show every field.
    pub is_partial: bool,
}

/// One pod's use of a volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Seat {
    pub pod: String,
    /// As [`Spec::name`]. Two pods may know one disk by different names.
    pub name: String,
}

/// A pod's wish for a volume, with all that setting it up takes.
#[derive(Clone)]
pub struct Request {
    pub spec: Spec,
    pub pod: Arc<Pod>,
    pub events: EventRecorder,
    pub read_only: bool,
    /// Whether the pod itself says so. A CSI driver is told only this, as it is by the kubelet.
    pub is_asked_read_only: bool,
    pub mount_options: Vec<String>,
    /// Empty for an inline volume.
    pub access_modes: Vec<AccessMode>,
    pub csi_driver: CsiDriver,
    pub growth: Option<Growth>,
}

impl Request {
    /// Whether there is work to do at each sync, beside running containers.
    pub fn has_upkeep(&self) -> bool {
        let of_plugin = match &self.spec.storage {
            Storage::Rbd(_) => true,
            Storage::Iscsi(source) => portals(source).len() > 1,
            _ => self.csi_driver.requires_republish,
        };
        of_plugin || self.growth.is_some()
    }

    /// Whether the pod does not say `readOnly`, but has no claim to write either.
    pub fn tolerates_read_only(&self) -> bool {
        !self.read_only && self.access_modes == [AccessMode::ReadOnlyMany]
    }

    pub fn made_read_only(&self) -> Self {
        Self { read_only: true, ..self.clone() }
    }

    pub fn seat(&self) -> Seat {
        Seat { pod: self.pod.meta.uid.clone(), name: self.spec.name.clone() }
    }

    /// The volume's own options, and its SELinux label.
    pub fn labelled_options(&self) -> Vec<String> {
        let label = self.spec.label.iter().map(|label| format!("context=\"{label}\""));
        self.mount_options.iter().cloned().chain(label).collect()
    }
}

impl Spec {
    pub fn new(name: &str, storage: Storage) -> Self {
        let is_attachable = matches!(storage, Storage::Rbd(_) | Storage::Iscsi(_));
        Self {
            name: name.into(),
            storage,
            sole_pod: None,
            is_block: false,
            is_attachable,
            label: None,
            is_partial: false,
        }
    }

    pub fn plugin(&self) -> &str {
        match &self.storage {
            Storage::Rbd(_) => RBD,
            Storage::Iscsi(_) => ISCSI,
            Storage::Flex(flex) => &flex.driver,
            Storage::Csi(_) => CSI,
            Storage::Local(_) => LOCAL,
            Storage::Nfs(_) => NFS,
        }
    }

    /// A plugin that stands for many drivers is told apart by them in metrics.
    pub fn plugin_with_driver(&self) -> String {
        match &self.storage {
            Storage::Csi(csi) => format!("{CSI}:{}", csi.driver),
            _ => self.plugin().into(),
        }
    }

    /// Its name in the Node's status.
    pub fn unique_name(&self) -> String {
        let own = match (&self.sole_pod, &self.storage) {
            (Some(pod), _) => format!("{pod}-{}", self.name),
            (_, Storage::Rbd(rbd)) => format!("{}:{}", rbd.pool, rbd.image),
            (_, Storage::Iscsi(iscsi)) => format!("{}:{}:{}", iscsi.target_portal, iscsi.iqn, iscsi.lun),
            (_, Storage::Csi(csi)) => format!("{}^{}", csi.driver, csi.volume_handle),
            _ => self.name.clone(),
        };
        format!("{}/{own}", self.plugin())
    }

    /// The unique name, with one spelling for a portal.
    pub fn key(&self) -> String {
        match &self.storage {
            Storage::Iscsi(iscsi) => lun_key(&with_port(&iscsi.target_portal), iscsi),
            _ => self.unique_name(),
        }
    }

    /// The one mount on the node that pods bind, or for a raw device the directory of their handles.
    pub fn node_dir(&self, root: &Path) -> PathBuf {
        let plugins = root.join("plugins");
        let own = plugins.join(self.plugin());
        let name = &self.name;
        let by_mode = |for_mount: &str| own.join(if self.is_block { "volumeDevices" } else { for_mount });
        match &self.storage {
            Storage::Rbd(rbd) => by_mode("mounts").join(format!("{}-image-{}", rbd.pool, rbd.image)),
            Storage::Iscsi(iscsi) => {
                let portal = with_port(&iscsi.target_portal);
                let iface =
                    if iscsi.initiator_name.is_empty() { iface(iscsi).into() } else { format!("{portal}:{name}") };
                by_mode("").join(format!("iface-{iface}/{portal}-{}-lun-{}", iscsi.iqn, iscsi.lun))
            }
            Storage::Flex(flex) => {
                plugins.join("kubernetes.io/flexvolume").join(&flex.driver).join("mounts").join(name)
            }
            Storage::Csi(_) if self.is_block => own.join("volumeDevices").join(name).join("dev"),
            Storage::Csi(csi) => own.join(&csi.driver).join(digest(&csi.volume_handle)).join("globalmount"),
            Storage::Local(_) if self.is_block => plugins.join(escaped(LOCAL)).join("volumeDevices").join(name),
            Storage::Local(_) | Storage::Nfs(_) => own.join("mounts").join(name),
        }
    }

    /// The pod's directory for all its volumes of this plugin and mode.
    pub fn plugin_dir(&self, root: &Path, pod: &str) -> PathBuf {
        let mode = if self.is_block { "volumeDevices" } else { "volumes" };
        root.join("pods").join(pod).join(mode).join(escaped(self.plugin()))
    }

    /// What containers get: a mount, or a link to the device.
    pub fn seat_path(&self, root: &Path, seat: &Seat) -> PathBuf {
        let path = self.plugin_dir(root, &seat.pod).join(&seat.name);
        if self.is_csi() && !self.is_block { path.join("mount") } else { path }
    }

    /// Where the mount table shows a pod's use of it. A raw device is bound on a file that has the pod's UID.
    pub fn mount_point(&self, root: &Path, seat: &Seat) -> PathBuf {
        if self.is_block { self.node_dir(root).join(&seat.pod) } else { self.seat_path(root, seat) }
    }

    pub fn is_csi(&self) -> bool {
        matches!(self.storage, Storage::Csi(_))
    }

    /// Whether two volumes with different keys would get in each other's way.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (&self.storage, &other.storage) {
            (Storage::Rbd(_), Storage::Rbd(_)) => self.node_dir("".as_ref()) == other.node_dir("".as_ref()),
            (Storage::Iscsi(one), Storage::Iscsi(two)) => {
                (&one.iqn, one.lun) == (&two.iqn, two.lun) && portals(one).iter().any(|at| portals(two).contains(at))
            }
            _ => false,
        }
    }

    /// Why a pod cannot share this volume as it is set up, although it asks for the same key.
    pub fn mismatch(&self, wanted: &Self) -> Option<&'static str> {
        let is_same_source = match (&self.storage, &wanted.storage) {
            (Storage::Iscsi(one), Storage::Iscsi(two)) => {
                (&one.target_portal, portals(one), &one.initiator_name)
                    == (&two.target_portal, portals(two), &two.initiator_name)
            }
            // An attachable inline volume goes by its bare name, which pods choose as they like.
            (Storage::Flex(one), Storage::Flex(two)) => one.options == two.options,
            (Storage::Local(one), Storage::Local(two)) => one.path == two.path,
            _ => true,
        };
        if self.is_block != wanted.is_block {
            Some("another volumeMode")
        } else if self.node_dir("".as_ref()) != wanted.node_dir("".as_ref()) || !(is_same_source || self.is_partial) {
            Some("other settings")
        } else {
            (self.label != wanted.label).then_some("another SELinux label")
        }
    }
}

/// A plugin's name as the name of one directory.
pub fn escaped(plugin: &str) -> String {
    plugin.replace('/', "~")
}

pub fn digest(text: &str) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes()))
}

fn lun_key(portal: &str, iscsi: &Iscsi) -> String {
    format!("{ISCSI}/{portal}:{}:{}", iscsi.iqn, iscsi.lun)
}

/// Like upstream, this leaves a bare IPv6 address as it is.
pub fn with_port(portal: &str) -> String {
    if portal.contains(':') { portal.into() } else { format!("{portal}:3260") }
}

pub fn portals(iscsi: &Iscsi) -> Vec<String> {
    let mut portals = vec![with_port(&iscsi.target_portal)];
    for portal in iscsi.portals.iter().map(|portal| with_port(portal)) {
        if !portals.contains(&portal) {
            portals.push(portal);
        }
    }
    portals
}

pub fn iface(iscsi: &Iscsi) -> &str {
    if iscsi.iscsi_interface.is_empty() { "default" } else { &iscsi.iscsi_interface }
}

#[cfg(test)]
impl Spec {
    /// From a source in YAML, as in `rbd: {image: a}`.
    pub fn sample(name: &str, source: &str) -> Self {
        let source = keelet_model::document::parse(source.as_bytes()).unwrap();
        Self::new(name, Storage::deserialize(source).unwrap())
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
            let spec = Spec::sample("v", source);
            assert_eq!(spec.unique_name(), name);
            assert_eq!(spec.node_dir("/k".as_ref()), Path::new("/k/plugins/kubernetes.io").join(dir));
        }
    }

    #[test]
    fn look_alikes_are_kept_apart() {
        let rbd = |pool: &str, image: &str| Spec::sample("v", &format!("rbd: {{pool: '{pool}', image: '{image}'}}"));
        assert!(rbd("a-image", "b").overlaps(&rbd("a", "image-b")) && !rbd("a", "b").overlaps(&rbd("a", "c")));
        assert_eq!(rbd("a:b", "c").mismatch(&rbd("a", "b:c")), Some("other settings"));
        let lun = |rest: &str| Spec::sample("v", &format!("iscsi: {{iqn: iqn.x, {rest}}}"));
        assert!(lun("targetPortal: a, portals: [b]").overlaps(&lun("targetPortal: 'b:3260'")));
        assert!(!lun("targetPortal: a").overlaps(&lun("targetPortal: a, lun: 1")));
        let flex =
            |share: &str| Spec::sample("data", &format!("flexVolume: {{driver: a/b, options: {{share: {share}}}}}"));
        assert_eq!(flex("mine").mismatch(&flex("theirs")), Some("other settings"));
        let labelled = Spec { label: Some("s0:c1".into()), ..rbd("a", "b") };
        assert_eq!(labelled.mismatch(&rbd("a", "b")), Some("another SELinux label"));
    }
}
