//! Fibre Channel LUNs, which the fabric has already shown to the node. They are found by udev's links.

mod disks;
mod reconstruction;

use std::path::{Path, PathBuf};

use keelet_model::{FcVolumeSource, PluginVolumeSource};
use tonic::async_trait;

use super::context::VolumeContext;
use super::host::VolumeHost;
use super::interface::{BlockMapper, DeviceMounter, Mounter, VolumePlugin};
use super::util::validation::check_text;
use super::util::{filesystem, mount_util};
use crate::volume::error::Error;
use crate::volume::expansion::Expansion;
use crate::volume::mount_request::MountRequest;
use crate::volume::spec::{FC, VolumeSpec};

#[async_trait]
impl VolumePlugin for FcVolumeSource {
    fn name(&self) -> &str {
        FC
    }

    fn volume_name(&self, _spec: &VolumeSpec) -> String {
        match self.lun_of_targets() {
            Some(lun) => format!("[{}]:{lun}", self.target_wwns.join(" ")),
            None => format!("[{}]", self.wwids.join(" ")),
        }
    }

    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf {
        let name = match self.lun_of_targets() {
            Some(lun) => format!("{}-lun-{lun}", self.target_wwns.join("-")),
            None => self.wwids.join("-").replace(' ', "_"),
        };
        root.join("plugins").join(FC).join(if spec.is_block { "volumeDevices" } else { "" }).join(name)
    }

    /// Two volumes can list one LUN's ports in another order, or list only some of them.
    fn overlaps(&self, _spec: &VolumeSpec, other: &VolumeSpec) -> bool {
        let PluginVolumeSource::Fc(other) = &other.storage else { return false };
        let share = |one: &[String], other: &[String]| {
            one.iter().any(|id| other.iter().any(|same| id.eq_ignore_ascii_case(same)))
        };
        (self.lun == other.lun && share(&self.target_wwns, &other.target_wwns)) || share(&self.wwids, &other.wwids)
    }

    fn validate(&self) -> Result<(), Error> {
        let (field, ids) = if self.lun_of_targets().is_some() {
            ("fc.targetWWNs", &self.target_wwns)
        } else {
            ("fc.wwids", &self.wwids)
        };
        ids.iter().try_for_each(|id| check_text(field, id, "/"))?;
        match ids.first() {
            None => Err(Error::Invalid("fc needs targetWWNs and a lun, or wwids".into())),
            Some(id) if id.starts_with('.') || id == "volumeDevices" => {
                Err(Error::Invalid(format!("{field} {id:?} is no identifier of a disk")))
            }
            Some(_) => Ok(()),
        }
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

    async fn after_pod_mount(&self, context: &mut VolumeContext) -> Result<(), Error> {
        Ok(disks::record_use(context, self).await?)
    }

    async fn node_expand(
        &self,
        context: &VolumeContext,
        _request: &MountRequest,
        _expansion: &Expansion,
    ) -> Result<(), Error> {
        disks::rescan(context, self).await?;
        filesystem::resize(context, &context.global_dir()).await
    }
}

#[async_trait]
impl DeviceMounter for FcVolumeSource {
    async fn mount_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        if mount_util::mount_at(&context.global_dir()).await?.is_some() {
            return Ok(());
        }
        context.device = disks::find_device(context, self).await?;
        filesystem::format_and_mount(context, &self.fs_type, request).await
    }

    async fn unmount_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        Ok(disks::detach(context, self).await?)
    }
}

impl Mounter for FcVolumeSource {}

#[async_trait]
impl BlockMapper for FcVolumeSource {
    async fn set_up_device(&self, context: &mut VolumeContext, _request: &MountRequest) -> Result<(), Error> {
        context.device = disks::find_device(context, self).await?;
        Ok(())
    }

    async fn tear_down_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        Ok(disks::detach(context, self).await?)
    }
}
