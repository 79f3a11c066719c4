//! Sets up and tears down what the pods of a volume share on the node: its device and its global mount.

use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::registry::VolumeSpecExt;
use crate::volume::plugins::util::block_device;

pub async fn mount_device(context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
    let spec = &request.spec;
    if spec.exclusive_pod_uid.is_some() {
        Ok(())
    } else if let Some(mapper) = spec.block_mapper() {
        mapper.set_up_device(context, request).await
    } else if let Some(mounter) = spec.plugin().device_mounter() {
        mounter.mount_device(context, request).await
    } else {
        Ok(())
    }
}

/// No pod may have the volume mounted any more.
pub async fn unmount_device(context: &mut VolumeContext) -> Result<(), Error> {
    let spec = context.record.spec.clone();
    if spec.is_block {
        block_device::remove_stale_bind_files(context).await?;
    }
    if spec.exclusive_pod_uid.is_some() {
        Ok(())
    } else if let Some(mapper) = spec.block_mapper() {
        mapper.tear_down_device(context).await
    } else if let Some(mounter) = spec.plugin().device_mounter() {
        mounter.unmount_device(context).await
    } else {
        Ok(())
    }
}
