//! Ceph RBD images, through the kernel's client.

mod attach_detach;
mod client;
mod error;
mod fencing;
mod mappings;
mod reconstruction;

use std::path::{Path, PathBuf};

use keelet_model::{PluginVolumeSource, RbdVolumeSource};
use tonic::async_trait;

use super::context::VolumeContext;
use super::host::VolumeHost;
use super::interface::{BlockMapper, DeviceMounter, Mounter, PluginProperties, VolumePlugin};
use super::util::validation::check_text;
use super::util::{filesystem, mount_util};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::spec::{RBD, VolumeSpec};

#[async_trait]
impl VolumePlugin for RbdVolumeSource {
    fn name(&self) -> &str {
        RBD
    }

    fn properties(&self) -> PluginProperties {
        PluginProperties {
            // The controller of Kubernetes 1.34 knows nothing of RBD, for which attaching does nothing anyway.
            is_unknown_to_controller: true,
            // A mapping from before a restart is mounted as it is, and must not wait long for its record in Ceph.
            refreshes_after_mount: true,
            ..PluginProperties::default()
        }
    }

    fn volume_name(&self, _spec: &VolumeSpec) -> String {
        format!("{}:{}", self.pool, self.image)
    }

    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf {
        let mode = if spec.is_block { "volumeDevices" } else { "mounts" };
        root.join("plugins").join(RBD).join(mode).join(format!("{}-image-{}", self.pool, self.image))
    }

    /// A pool or an image can have `-image-` in its name, and so two images can have one directory.
    fn overlaps(&self, spec: &VolumeSpec, other: &VolumeSpec) -> bool {
        let PluginVolumeSource::Rbd(other_source) = &other.storage else { return false };
        self.global_dir(spec, "".as_ref()) == other_source.global_dir(other, "".as_ref())
    }

    /// `rbd` would read a slash or an at sign as the start of another name.
    fn validate(&self) -> Result<(), Error> {
        check_text("rbd.pool", &self.pool, "/@")?;
        check_text("rbd.image", &self.image, "/@")?;
        check_text("rbd.user", &self.user, ", ")?;
        check_text("rbd.monitors", &self.monitors.join(","), "")
    }

    async fn complete_request(&self, _host: &VolumeHost, request: &mut MountRequest) -> Result<(), Error> {
        request.spec.is_attachable = true;
        Ok(())
    }

    fn supports_selinux_mount(&self, _request: &MountRequest) -> bool {
        true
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

    async fn before_pod_mount(
        &self,
        context: &mut VolumeContext,
        request: &MountRequest,
        is_new: bool,
    ) -> Result<(), Error> {
        attach_detach::authorize_pod(context, self, request, is_new).await
    }

    fn needs_refresh(&self) -> bool {
        true
    }

    async fn refresh(&self, context: &mut VolumeContext, request: &MountRequest) {
        attach_detach::ensure_recorded(context, self, request).await;
    }
}

#[async_trait]
impl DeviceMounter for RbdVolumeSource {
    async fn mount_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        if mount_util::mount_at(&context.global_dir()).await?.is_some() {
            return Ok(());
        }
        attach_detach::attach_disk(context, self, request).await?;
        filesystem::format_and_mount(context, &self.fs_type, request).await
    }

    async fn unmount_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        attach_detach::detach_disk(context, self).await
    }
}

impl Mounter for RbdVolumeSource {}

#[async_trait]
impl BlockMapper for RbdVolumeSource {
    async fn set_up_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        attach_detach::attach_disk(context, self, request).await
    }

    async fn tear_down_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        attach_detach::detach_disk(context, self).await
    }
}
