//! Stages a volume on the node, and unstages it.

use keelet_model::CsiVolumeSource;

use super::client::NodeCapability;
use super::target_paths::{TargetPaths, block_dir};
use super::{arguments, proto, vol_data};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::util::mount_util;

/// If the driver refuses the first attempt outright, the files are removed, so that it is not asked to unstage later.
pub async fn stage(context: &VolumeContext, source: &CsiVolumeSource, request: &MountRequest) -> Result<(), Error> {
    let (client, capabilities) = context.host.csi_drivers.connect(&source.driver).await?;
    let target = TargetPaths::for_staging(context);
    if !capabilities.contains(&NodeCapability::StageUnstageVolume) {
        return Ok(());
    }
    let message = proto::NodeStageVolumeRequest {
        volume_id: source.volume_handle.clone(),
        publish_context: arguments::publish_context(context, source, request).await?,
        staging_target_path: target.text(),
        volume_capability: Some(arguments::volume_capability(source, request, &capabilities)),
        secrets: arguments::secrets(context, &source.node_stage_secret_ref, request).await?,
        volume_context: source.volume_attributes.clone(),
    };
    let is_first_try = !mount_util::exists(&target.path).await?;
    vol_data::write(&target.data_dir, &request.spec, source, &context.host.config.node_name).await?;
    if is_first_try {
        mount_util::make_dir(&target.path).await?;
    }
    let outcome = client.node_stage_volume(message).await;
    if is_first_try && outcome.as_ref().is_err_and(|error| !error.is_uncertain()) {
        drop(vol_data::remove(&target.data_dir, &target.path).await);
    }
    Ok(outcome.map(drop)?)
}

pub async fn unstage(context: &VolumeContext, source: &CsiVolumeSource) -> Result<(), Error> {
    let target = TargetPaths::for_staging(context);
    // A driver may remove the staging directory and then fail, so only keelet's own file shows that it is done.
    if mount_util::exists(&target.path).await? || vol_data::exists(&target.data_dir).await? {
        mount_util::ensure_sole_mount(context.root(), &target.path).await?;
        let (client, capabilities) = context.host.csi_drivers.connect(&source.driver).await?;
        if capabilities.contains(&NodeCapability::StageUnstageVolume) {
            let message = proto::NodeUnstageVolumeRequest {
                volume_id: source.volume_handle.clone(),
                staging_target_path: target.text(),
            };
            client.node_unstage_volume(message).await?;
        }
    }
    vol_data::remove(&target.data_dir, &target.path).await?;
    if context.record.spec.is_block {
        for dir in [block_dir(context, "publish"), context.global_dir(), context.global_dir().with_file_name("")] {
            mount_util::remove_empty(&dir).await?;
        }
    }
    Ok(())
}
