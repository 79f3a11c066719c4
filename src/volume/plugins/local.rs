//! local volumes, which are a directory of the node or one of its devices.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelet_host::IoContext;
use keelet_model::{LocalVolumeSource, PluginVolumeSource};
use tonic::async_trait;

use super::context::VolumeContext;
use super::interface::{BlockMapper, DeviceMounter, Mounter, Reconstructor, VolumePlugin};
use super::node_scan::{GlobalDir, NodeScan, PodDirOwner, children, file_name};
use super::util::{filesystem, mount_util};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::{MetricsProvider, MountAttributes};
use crate::volume::spec::{LOCAL, PodVolume, VolumeSpec, escape_plugin_name};

impl VolumePlugin for LocalVolumeSource {
    fn name(&self) -> &str {
        LOCAL
    }

    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf {
        global_dirs(root, spec.is_block).join(&spec.name)
    }

    fn is_same_source(&self, other: &PluginVolumeSource) -> bool {
        matches!(other, PluginVolumeSource::Local(other) if self.path == other.path)
    }

    fn device_mounter(&self) -> Option<&dyn DeviceMounter> {
        Some(self)
    }

    fn mounter(&self) -> &dyn Mounter {
        self
    }

    fn block_mapper(&self) -> Option<&dyn BlockMapper> {
        Some(self)
    }
}

#[async_trait]
impl DeviceMounter for LocalVolumeSource {
    /// A directory needs no global mount, because each pod binds it directly.
    async fn mount_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        if mount_util::mount_at(&context.global_dir()).await?.is_some() || is_directory(self).await? {
            return Ok(());
        }
        context.device = self.path.clone();
        filesystem::format_and_mount(context, &self.fs_type, request).await
    }

    async fn unmount_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        Ok(mount_util::remove(&context.global_dir()).await?)
    }
}

#[async_trait]
impl Mounter for LocalVolumeSource {
    async fn set_up(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<MountAttributes, Error> {
        let dir = context.pod_path(&request.pod_volume());
        let is_new = mount_util::mount_at(&dir).await?.is_none();
        if mount_util::mount_at(&context.global_dir()).await?.is_none() && is_directory(self).await? {
            let options = mount_util::with_read_only(request.mount_options.clone(), request.read_only);
            mount_util::bind(&context.tool_lock, &self.path, &dir, &options).await?;
        } else {
            filesystem::bind_for_pod(context, request).await?;
        }

        // Only the first pod applies its fsGroup, so that a second pod does not take the files from it.
        let is_first = !has_other_pod(context, request).await?;
        if let Some(wanted) = request.pod.spec.security_context.fs_group.filter(|_| is_new && !is_first) {
            let found = mount_util::with_path(&dir, |dir| Ok(dir.metadata().on("inspect", dir)?.gid())).await?;
            if found != wanted {
                let name = &request.spec.name;
                let message = format!("The fsGroup is {wanted}, but volume {name} is in use with group {found}");
                request.events.warning("AlreadyMountedVolume", message);
            }
        }
        Ok(MountAttributes {
            applies_fs_group: is_first,
            allows_relabel: true,
            metrics_provider: MetricsProvider::StatFs,
        })
    }
}

#[async_trait]
impl BlockMapper for LocalVolumeSource {
    async fn set_up_device(&self, context: &mut VolumeContext, _request: &MountRequest) -> Result<(), Error> {
        context.device = self.path.clone();
        Ok(())
    }

    async fn tear_down_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        Ok(mount_util::remove(&context.global_dir()).await?)
    }
}

impl Reconstructor for LocalVolumeSource {
    fn find_global_dirs(scan: &NodeScan) -> io::Result<Vec<GlobalDir>> {
        let mut found = Vec::new();
        for is_block in [false, true] {
            for dir in children(&global_dirs(scan.root, is_block))? {
                let spec = VolumeSpec {
                    is_block,
                    ..VolumeSpec::new(file_name(&dir), PluginVolumeSource::Local(LocalVolumeSource::default()))
                };
                found.push(GlobalDir::Volume(dir, Box::new(spec)));
            }
        }
        Ok(found)
    }

    fn identify_pod_dir(_scan: &NodeScan, plugin: &str, _dir: &Path, pod_volume: &PodVolume) -> Option<PodDirOwner> {
        (plugin == LOCAL).then(|| {
            PodDirOwner::Volume(VolumeSpec::new(
                &pod_volume.name,
                PluginVolumeSource::Local(LocalVolumeSource::default()),
            ))
        })
    }
}

/// The parent of all global directories of one mode. The kubelet escapes the plugin's name only for raw devices.
fn global_dirs(root: &Path, is_block: bool) -> PathBuf {
    let plugins = root.join("plugins");
    if is_block {
        plugins.join(escape_plugin_name(LOCAL)).join("volumeDevices")
    } else {
        plugins.join(LOCAL).join("mounts")
    }
}

async fn is_directory(source: &LocalVolumeSource) -> Result<bool, Error> {
    if !source.path.is_absolute() {
        return Err(Error::Invalid(format!("local.path {} must be absolute", source.path.display())));
    }
    Ok(mount_util::with_path(&source.path, |path| Ok(path.metadata().on("inspect", path)?.is_dir())).await?)
}

async fn has_other_pod(context: &VolumeContext, request: &MountRequest) -> io::Result<bool> {
    for pod_volume in context.record.pod_volumes.iter().filter(|pod_volume| pod_volume.pod != request.pod.meta.uid) {
        if mount_util::mount_at(&context.pod_path(pod_volume)).await?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
