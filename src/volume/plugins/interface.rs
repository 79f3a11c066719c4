//! The traits that a kind of volume implements, divided as the kubelet divides them.
//!
//! They are implemented on the volume's source type, such as that of an RBD image, so `self` is the source.

use std::io;
use std::path::{Path, PathBuf};

use keelet_model::PluginVolumeSource;
use tonic::async_trait;

use super::context::VolumeContext;
use super::host::VolumeHost;
use super::node_scan::{GlobalDir, NodeScan, PodDirOwner};
use super::util::{block_device, filesystem, mount_util};
use crate::volume::error::Error;
use crate::volume::expansion::Expansion;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::{MetricsProvider, MountAttributes};
use crate::volume::spec::{PodVolume, VolumeSpec};

/// One kind of volume: its names, its paths, and the parts that act on it.
#[async_trait]
pub trait VolumePlugin: Sync {
    /// The plugin's name, such as `kubernetes.io/rbd`.
    fn name(&self) -> &str;

    /// The plugin's name in metrics, where one that stands for many drivers is told apart by them.
    fn metrics_name(&self) -> String {
        self.name().into()
    }

    fn properties(&self) -> PluginProperties {
        PluginProperties::default()
    }

    /// The name that tells a volume which pods share from the plugin's others.
    fn volume_name(&self, spec: &VolumeSpec) -> String {
        spec.name.clone()
    }

    /// The volume's name in the Node's status.
    fn unique_name(&self, spec: &VolumeSpec) -> String {
        match &spec.exclusive_pod_uid {
            Some(pod) => format!("{}/{pod}-{}", self.name(), spec.name),
            None => format!("{}/{}", self.name(), self.volume_name(spec)),
        }
    }

    /// The unique name, in one spelling if there are several.
    fn key(&self, spec: &VolumeSpec) -> String {
        self.unique_name(spec)
    }

    /// The global mount, which pods bind. For a raw device it is the directory of the pods' bind files.
    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf;

    /// Whether this volume and one with another key would use the same disk or directory.
    fn overlaps(&self, _spec: &VolumeSpec, _other: &VolumeSpec) -> bool {
        false
    }

    /// Whether another source with the same key and global directory means the same storage.
    fn is_same_source(&self, _other: &PluginVolumeSource) -> bool {
        true
    }

    /// Refuses a source whose text would not stay one argument of a tool, or one name in a path.
    fn validate(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Changes the spec of a volume that is written in the pod, and so has no PersistentVolume.
    fn adapt_inline_spec(&self, _spec: &mut VolumeSpec, _pod_uid: &str) {}

    /// Fills in what only the plugin or its driver knows, such as whether the volume is attachable.
    async fn complete_request(&self, _host: &VolumeHost, _request: &mut MountRequest) -> Result<(), Error> {
        Ok(())
    }

    /// Whether the volume can be mounted with `-o context=`. The request has been completed.
    fn supports_selinux_mount(&self, _request: &MountRequest) -> bool {
        false
    }

    /// Returns `None` if a node that attaches its own volumes has nothing to do for this one.
    fn attacher(&self) -> Option<&dyn Attacher> {
        None
    }

    /// Returns `None` if the volume has no global mount.
    fn device_mounter(&self) -> Option<&dyn DeviceMounter> {
        None
    }

    fn mounter(&self) -> &dyn Mounter;

    /// Returns `None` if the plugin has no volumeMode Block.
    fn block_mapper(&self) -> Option<&dyn BlockMapper> {
        None
    }

    /// Runs before the volume is mounted or mapped for a pod, and may refuse it. `is_new` is false if the pod has it
    /// already.
    async fn before_pod_mount(
        &self,
        _context: &mut VolumeContext,
        _request: &MountRequest,
        _is_new: bool,
    ) -> Result<(), Error> {
        Ok(())
    }

    /// Runs after the volume has been mounted or mapped for a pod, and before any container gets it.
    async fn after_pod_mount(&self, _context: &mut VolumeContext) -> Result<(), Error> {
        Ok(())
    }

    /// Returns when the volume has ceased to need attaching, after which the controller will never attach it.
    async fn wait_until_not_attachable(&self, _host: &VolumeHost) {
        std::future::pending().await
    }

    /// Says how far the attach/detach controller has come with the volume, if the plugin can tell.
    async fn attachment_state(&self, _host: &VolumeHost) -> Option<String> {
        None
    }

    /// Whether the volume is still not attached because the node has no room for another.
    async fn has_exhausted_attach_limit(&self, _host: &VolumeHost, _request: &MountRequest) -> bool {
        false
    }

    /// Whether [`Self::refresh`] has to run at each sync of a pod.
    fn needs_refresh(&self) -> bool {
        false
    }

    /// Maintains a volume that containers are using. It reports its failures as events.
    async fn refresh(&self, _context: &mut VolumeContext, _request: &MountRequest) {}

    /// Does the node's part of an expansion. By default, the filesystem on the global mount is made to fill its device.
    async fn node_expand(
        &self,
        context: &VolumeContext,
        _request: &MountRequest,
        _expansion: &Expansion,
    ) -> Result<(), Error> {
        filesystem::resize(context, &context.global_dir()).await
    }
}

/// The ways in which a plugin has to be treated differently from the default.
#[derive(Default)]
pub struct PluginProperties {
    pub rejects_mount_options: bool,
    /// The subdirectory of a pod's volume directory that is the mount point, if that is not the directory itself.
    pub mount_subdir: Option<&'static str>,
    /// Its driver may still be at work after a failure, so a failed mount is not undone while a pod wants the volume.
    pub has_uncertain_failures: bool,
    /// An unmount may run beside other operations, so that one that hangs holds up only its own pod.
    pub unmounts_concurrently: bool,
    /// Its driver may begin or cease to require attaching while the volume is in use.
    pub attachability_may_change: bool,
    /// A refresh follows each mount at once, and does not wait for the next sync.
    pub refreshes_after_mount: bool,
    /// The attach/detach controller never lists its volumes in `volumesAttached`.
    pub is_unknown_to_controller: bool,
    /// Its driver may serve a pod without a mount, so the mount table cannot show that a volume is unused.
    pub may_serve_without_mount: bool,
    /// A volume that has no record can be reconstructed only with the names in the Node's status.
    pub needs_node_status_to_reconstruct: bool,
}

/// Attaches a volume to the node and detaches it, when the attach/detach controller does not.
#[async_trait]
pub trait Attacher: Sync {
    async fn attach(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error>;

    async fn detach(&self, context: &mut VolumeContext) -> Result<(), Error>;
}

/// Makes and removes the global mount. This includes mapping the device or logging in to its target.
#[async_trait]
pub trait DeviceMounter: Sync {
    async fn mount_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error>;

    async fn unmount_device(&self, context: &mut VolumeContext) -> Result<(), Error>;
}

/// Makes and removes one pod's mount. By default, that is a bind of the global mount.
#[async_trait]
pub trait Mounter: Sync {
    async fn set_up(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<MountAttributes, Error> {
        filesystem::bind_for_pod(context, request).await
    }

    async fn tear_down(&self, context: &VolumeContext, pod_volume: &PodVolume) -> Result<(), Error> {
        Ok(mount_util::remove(&context.pod_path(pod_volume)).await?)
    }
}

/// Takes the place of [`DeviceMounter`] and [`Mounter`] for volumeMode Block.
#[async_trait]
pub trait BlockMapper: Sync {
    /// Makes the device appear on the node.
    async fn set_up_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error>;

    /// Gives a pod the device. By default, it is the one that [`Self::set_up_device`] has left in the context.
    async fn map_pod_device(
        &self,
        context: &mut VolumeContext,
        request: &MountRequest,
    ) -> Result<MetricsProvider, Error> {
        block_device::map(context, &context.device, request).await?;
        Ok(MetricsProvider::BlockDevice)
    }

    /// Runs after the pod's link, loop device and bind file have been removed.
    async fn unmap_pod_device(&self, _context: &VolumeContext, _pod_volume: &PodVolume) -> Result<(), Error> {
        Ok(())
    }

    async fn tear_down_device(&self, context: &mut VolumeContext) -> Result<(), Error>;
}

/// Recognises the plugin's volumes by their paths alone, for those that have no record. Its functions block.
pub trait Reconstructor {
    /// Lists the plugin's global directories, with the volume that each belongs to.
    fn find_global_dirs(_scan: &NodeScan) -> io::Result<Vec<GlobalDir>> {
        Ok(Vec::new())
    }

    /// Tells which volume `dir` in a pod's directory belongs to. Returns `None` if `plugin` is not this plugin's name.
    fn identify_pod_dir(scan: &NodeScan, plugin: &str, dir: &Path, pod_volume: &PodVolume) -> Option<PodDirOwner>;
}
