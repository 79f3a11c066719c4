//! Publishes a volume for one pod, and unpublishes it.

use keelet_model::{AccessMode, CsiVolumeSource};

use super::client::NodeCapability;
use super::target_paths::{TargetPaths, staging_path};
use super::{arguments, proto, vol_data};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::{MetricsProvider, MountAttributes};
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::util::{block_device, mount_util};
use crate::volume::spec::PodVolume;

pub async fn publish(
    context: &mut VolumeContext,
    source: &CsiVolumeSource,
    request: &MountRequest,
) -> Result<MountAttributes, Error> {
    let (target, capabilities) = call_publish(context, source, request).await?;
    let is_on_one_node = request.access_modes.is_empty()
        || request
            .access_modes
            .iter()
            .any(|mode| matches!(mode, AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod));
    let applies_fs_group = match request.csi_driver.fs_group_policy.as_str() {
        _ if capabilities.contains(&NodeCapability::VolumeMountGroup) => false,
        "None" => false,
        "File" => true,
        _ => is_on_one_node && !source.fs_type.is_empty(),
    };
    let mount = mount_util::mount_at(&target.path).await?;
    let allows_relabel = mount.is_none_or(|mount| mount.fs_options.split(',').any(|option| option == "seclabel"));
    Ok(MountAttributes {
        applies_fs_group,
        allows_relabel,
        metrics_provider: choose_metrics_provider(source, target, &capabilities),
    })
}

pub async fn publish_block(
    context: &mut VolumeContext,
    source: &CsiVolumeSource,
    request: &MountRequest,
) -> Result<MetricsProvider, Error> {
    let (target, capabilities) = call_publish(context, source, request).await?;
    block_device::map(context, &target.path, request).await?;
    Ok(choose_metrics_provider(source, target, &capabilities))
}

async fn call_publish(
    context: &mut VolumeContext,
    source: &CsiVolumeSource,
    request: &MountRequest,
) -> Result<(TargetPaths, Vec<NodeCapability>), Error> {
    let (client, capabilities) = context.host.csi_drivers.connect(&source.driver).await?;
    let target = TargetPaths::for_publishing(context, &request.pod_volume());
    let mut message = proto::NodePublishVolumeRequest {
        volume_id: source.volume_handle.clone(),
        publish_context: arguments::publish_context(context, source, request).await?,
        staging_target_path: staging_path(context, &capabilities),
        target_path: target.text(),
        volume_capability: Some(arguments::volume_capability(source, request, &capabilities)),
        readonly: request.is_read_only_in_pod,
        secrets: arguments::secrets(context, &source.node_publish_secret_ref, request).await?,
        volume_context: arguments::volume_context(source, request),
    };
    arguments::add_tokens(&mut message, &request.csi_driver, arguments::tokens(context, request).await?);
    let is_first_try = !request.spec.is_block && !mount_util::exists(&target.data_dir).await?;
    vol_data::write(&target.data_dir, &request.spec, source, &context.host.config.node_name).await?;
    mount_util::make_dir(&target.path.with_file_name("")).await?;
    let outcome = client.node_publish_volume(message).await;
    if is_first_try && outcome.as_ref().is_err_and(|error| !error.is_uncertain()) {
        drop(vol_data::remove(&target.data_dir, &target.path).await);
    }
    match outcome {
        // The volume is already published for the pod, with arguments that have changed since.
        Err(error) if error.is_already_exists() && mount_util::mount_at(&target.path).await?.is_some() => {}
        outcome => drop(outcome?),
    }
    Ok((target, capabilities))
}

pub async fn unpublish(context: &VolumeContext, source: &CsiVolumeSource, pod_volume: &PodVolume) -> Result<(), Error> {
    let target = TargetPaths::for_publishing(context, pod_volume);
    if !mount_util::exists(&target.path.with_file_name("")).await? {
        return Ok(());
    }
    let message =
        proto::NodeUnpublishVolumeRequest { volume_id: source.volume_handle.clone(), target_path: target.text() };
    let client = context.host.csi_drivers.client(&source.driver).await?;
    client.node_unpublish_volume(message).await?;
    match context.record.spec.is_block {
        true => Ok(mount_util::with_path(&target.path, keelet_host::files::remove_file).await?),
        false => Ok(vol_data::remove(&target.data_dir, &target.path).await?),
    }
}

fn choose_metrics_provider(
    source: &CsiVolumeSource,
    target: TargetPaths,
    capabilities: &[NodeCapability],
) -> MetricsProvider {
    match capabilities.contains(&NodeCapability::GetVolumeStats) {
        true => MetricsProvider::Csi {
            driver: source.driver.clone(),
            handle: source.volume_handle.clone(),
            path: target.path,
        },
        false => MetricsProvider::None,
    }
}
