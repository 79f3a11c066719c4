//! iSCSI LUNs, through open-iscsi.
//!
//! A session that keelet has made has only the LUNs that volumes have asked for, so it ends when its last disk has
//! gone.

mod attach_detach;
mod chap;
mod disks;
mod iscsiadm;
pub mod locks;
mod login;
mod path_repair;
mod portals;
mod reconstruction;
mod sessions;

use std::path::{Path, PathBuf};

use keelet_model::{IscsiVolumeSource, PluginVolumeSource};
use tonic::async_trait;

use self::portals::{base_iface, listed_portals, with_port};
use super::context::VolumeContext;
use super::host::VolumeHost;
use super::interface::{BlockMapper, DeviceMounter, Mounter, PluginProperties, VolumePlugin};
use super::util::validation::{check_address, check_text};
use super::util::{filesystem, mount_util};
use crate::volume::error::Error;
use crate::volume::expansion::Expansion;
use crate::volume::mount_request::MountRequest;
use crate::volume::spec::{ISCSI, VolumeSpec};

#[async_trait]
impl VolumePlugin for IscsiVolumeSource {
    fn name(&self) -> &str {
        ISCSI
    }

    fn properties(&self) -> PluginProperties {
        // Only the Node's status shows whether the volume gave its portal with a port.
        PluginProperties { needs_node_status_to_reconstruct: true, ..PluginProperties::default() }
    }

    fn volume_name(&self, _spec: &VolumeSpec) -> String {
        format!("{}:{}:{}", self.target_portal, self.iqn, self.lun)
    }

    fn key(&self, _spec: &VolumeSpec) -> String {
        format!("{ISCSI}/{}:{}:{}", with_port(&self.target_portal), self.iqn, self.lun)
    }

    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf {
        let mode = if spec.is_block { "volumeDevices" } else { "" };
        let portal = with_port(&self.target_portal);
        let iface =
            if self.initiator_name.is_empty() { base_iface(self).into() } else { format!("{portal}:{}", spec.name) };
        root.join("plugins")
            .join(ISCSI)
            .join(mode)
            .join(format!("iface-{iface}/{portal}-{}-lun-{}", self.iqn, self.lun))
    }

    /// Two volumes can reach one LUN with different first portals.
    fn overlaps(&self, _spec: &VolumeSpec, other: &VolumeSpec) -> bool {
        let PluginVolumeSource::Iscsi(other) = &other.storage else { return false };
        let other_portals = listed_portals(other);
        self.iqn == other.iqn
            && self.lun == other.lun
            && listed_portals(self).iter().any(|portal| other_portals.contains(portal))
    }

    fn is_same_source(&self, other: &PluginVolumeSource) -> bool {
        let PluginVolumeSource::Iscsi(other) = other else { return false };
        self.target_portal == other.target_portal
            && listed_portals(self) == listed_portals(other)
            && self.initiator_name == other.initiator_name
    }

    /// The IQN, the iface and the initiator name also become names of directories in open-iscsi's database.
    fn validate(&self) -> Result<(), Error> {
        listed_portals(self).iter().try_for_each(|portal| check_address("iscsi portal", portal))?;
        let initiator = Some(("iscsi.initiatorName", &*self.initiator_name)).filter(|(_, name)| !name.is_empty());
        for (field, text) in
            [("iscsi.iqn", &*self.iqn), ("iscsi.iscsiInterface", base_iface(self))].into_iter().chain(initiator)
        {
            check_text(field, text, "/, ")?;
            if text.starts_with('.') {
                return Err(Error::Invalid(format!("{field} {text:?} must not start with a dot")));
            }
        }
        Ok(())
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
        Ok(attach_detach::record_use(context, self).await?)
    }

    fn needs_refresh(&self) -> bool {
        listed_portals(self).len() > 1
    }

    async fn refresh(&self, context: &mut VolumeContext, request: &MountRequest) {
        path_repair::restore(context, self, request).await;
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
impl DeviceMounter for IscsiVolumeSource {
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

impl Mounter for IscsiVolumeSource {}

#[async_trait]
impl BlockMapper for IscsiVolumeSource {
    async fn set_up_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        attach_detach::attach_disk(context, self, request).await
    }

    async fn tear_down_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        attach_detach::detach_disk(context, self).await
    }
}
