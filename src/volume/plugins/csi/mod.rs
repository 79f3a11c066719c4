//! CSI volumes. A call whose outcome is uncertain keeps its files, so that it is repeated or undone later.

mod arguments;
mod attach_limit;
pub mod client;
mod driver_object;
pub mod drivers;
mod error;
mod names;
mod node_info;
pub mod proto;
mod publish_unpublish;
mod reconstruction;
pub mod registration;
mod stage_unstage;
mod target_paths;
mod vol_data;
pub mod vol_data_recovery;

use std::path::{Path, PathBuf};

use k8s_openapi::api::storage::v1::VolumeAttachment;
use keelet_model::{CsiVolumeSource, PluginVolumeSource};
use serde_json::Value;
use tonic::async_trait;

use self::client::NodeCapability;
use self::driver_object::CsiDriverWatch;
use self::error::CsiError;
use self::names::{check_driver_name, inline_handle};
use self::target_paths::{TargetPaths, staging_path};
use super::context::VolumeContext;
use super::host::VolumeHost;
use super::interface::{Attacher, BlockMapper, DeviceMounter, Mounter, PluginProperties, VolumePlugin};
use crate::client::resource_path;
use crate::volume::error::Error;
use crate::volume::expansion::Expansion;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::{MetricsProvider, MountAttributes};
use crate::volume::spec::{CSI, PodVolume, VolumeSpec, sha256_hex};

#[async_trait]
impl VolumePlugin for CsiVolumeSource {
    fn name(&self) -> &str {
        CSI
    }

    fn metrics_name(&self) -> String {
        format!("{CSI}:{}", self.driver)
    }

    fn properties(&self) -> PluginProperties {
        PluginProperties {
            mount_subdir: Some("mount"),
            has_uncertain_failures: true,
            unmounts_concurrently: true,
            attachability_may_change: true,
            may_serve_without_mount: true,
            // Only the Node's status shows whether the volume is attached.
            needs_node_status_to_reconstruct: true,
            ..PluginProperties::default()
        }
    }

    fn volume_name(&self, _spec: &VolumeSpec) -> String {
        format!("{}^{}", self.driver, self.volume_handle)
    }

    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf {
        let plugin_dir = root.join("plugins").join(CSI);
        match spec.is_block {
            true => plugin_dir.join("volumeDevices").join(&spec.name).join("dev"),
            false => plugin_dir.join(&self.driver).join(sha256_hex(&self.volume_handle)).join("globalmount"),
        }
    }

    fn validate(&self) -> Result<(), Error> {
        check_driver_name(&self.driver)
    }

    fn adapt_inline_spec(&self, spec: &mut VolumeSpec, pod_uid: &str) {
        spec.storage = PluginVolumeSource::Csi(CsiVolumeSource {
            volume_handle: inline_handle(pod_uid, &spec.name),
            ..self.clone()
        });
        spec.exclusive_pod_uid = Some(pod_uid.into());
    }

    async fn complete_request(&self, host: &VolumeHost, request: &mut MountRequest) -> Result<(), Error> {
        let is_inline = request.spec.exclusive_pod_uid.is_some();
        request.csi_driver = driver_object::read(&host.api, &request.pod, &self.driver, is_inline).await?;
        request.spec.is_attachable = !is_inline && request.csi_driver.attach_required != Some(false);
        Ok(())
    }

    async fn wait_until_not_attachable(&self, host: &VolumeHost) {
        let mut driver = CsiDriverWatch::new(host.api.clone(), &self.driver);
        while driver.next().await.is_none_or(|spec| spec.attach_required != Some(false)) {}
    }

    async fn attachment_state(&self, host: &VolumeHost) -> Option<String> {
        let name = names::attachment_name(self, &host.config.node_name);
        let attachment = host.api.get::<Value>(&resource_path::object::<VolumeAttachment>(&name)).await;
        // A node is refused the VolumeAttachments that do not exist, so the error says little.
        let Ok(attachment) = attachment else { return Some(format!("there is no VolumeAttachment {name} to be read")) };
        Some(match attachment["status"]["attachError"]["message"].as_str() {
            Some(error) => format!("the VolumeAttachment {name} has failed: {error}"),
            None => format!("the VolumeAttachment {name} waits for the attacher of {}", self.driver),
        })
    }

    async fn has_exhausted_attach_limit(&self, host: &VolumeHost, request: &MountRequest) -> bool {
        request.spec.is_attachable && attach_limit::is_exhausted(host, self, &request.csi_driver).await
    }

    fn supports_selinux_mount(&self, request: &MountRequest) -> bool {
        request.csi_driver.se_linux_mount
    }

    fn attacher(&self) -> Option<&dyn Attacher> {
        Some(self)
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

    /// A driver that does not expand on the node has nothing left to do.
    async fn node_expand(
        &self,
        context: &VolumeContext,
        request: &MountRequest,
        expansion: &Expansion,
    ) -> Result<(), Error> {
        let (client, capabilities) = context.host.csi_drivers.connect(&self.driver).await?;
        if capabilities.contains(&NodeCapability::ExpandVolume) {
            let message = proto::NodeExpandVolumeRequest {
                volume_id: self.volume_handle.clone(),
                volume_path: TargetPaths::for_publishing(context, &request.pod_volume()).text(),
                capacity_range: Some(proto::CapacityRange { required_bytes: expansion.to.value() }),
                staging_target_path: staging_path(context, &capabilities),
                volume_capability: Some(arguments::volume_capability(self, request, &capabilities)),
                secrets: arguments::secrets(context, &self.node_expand_secret_ref, request).await?,
            };
            client.node_expand_volume(message).await?;
        }
        Ok(())
    }
}

/// Only the attach/detach controller can attach a CSI volume.
#[async_trait]
impl Attacher for CsiVolumeSource {
    async fn attach(&self, _context: &mut VolumeContext, _request: &MountRequest) -> Result<(), Error> {
        Err(CsiError::CannotAttach.into())
    }

    async fn detach(&self, _context: &mut VolumeContext) -> Result<(), Error> {
        Ok(())
    }
}

#[async_trait]
impl DeviceMounter for CsiVolumeSource {
    async fn mount_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        stage_unstage::stage(context, self, request).await
    }

    async fn unmount_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        stage_unstage::unstage(context, self).await
    }
}

#[async_trait]
impl Mounter for CsiVolumeSource {
    async fn set_up(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<MountAttributes, Error> {
        publish_unpublish::publish(context, self, request).await
    }

    async fn tear_down(&self, context: &VolumeContext, pod_volume: &PodVolume) -> Result<(), Error> {
        publish_unpublish::unpublish(context, self, pod_volume).await
    }
}

#[async_trait]
impl BlockMapper for CsiVolumeSource {
    async fn set_up_device(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        stage_unstage::stage(context, self, request).await
    }

    async fn map_pod_device(
        &self,
        context: &mut VolumeContext,
        request: &MountRequest,
    ) -> Result<MetricsProvider, Error> {
        publish_unpublish::publish_block(context, self, request).await
    }

    async fn unmap_pod_device(&self, context: &VolumeContext, pod_volume: &PodVolume) -> Result<(), Error> {
        publish_unpublish::unpublish(context, self, pod_volume).await
    }

    async fn tear_down_device(&self, context: &mut VolumeContext) -> Result<(), Error> {
        stage_unstage::unstage(context, self).await
    }
}
