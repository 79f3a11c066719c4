//! Mounts a volume for one pod, refreshes it, and unmounts it. A raw device is mapped and unmapped instead.

use super::{expand, fs_group};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::MountedVolume;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::registry::VolumeSpecExt;
use crate::volume::plugins::util::{block_device, mount_util};
use crate::volume::spec::PodVolume;

pub async fn mount(context: &mut VolumeContext, request: &MountRequest) -> Result<MountedVolume, Error> {
    let must_be_read_only = request.tolerates_read_only()
        && mount_util::mount_at(&context.global_dir()).await?.is_some_and(|mount| mount.read_only);
    let request = if must_be_read_only { &request.made_read_only() } else { request };
    let mounted = set_up(context, request, false).await?;
    request.spec.plugin().after_pod_mount(context).await?;
    expand::expand_if_pending(context, request).await;
    Ok(mounted)
}

/// Whether [`refresh`] has work to do at each sync of the pod.
pub fn needs_refresh(request: &MountRequest) -> bool {
    request.spec.plugin().needs_refresh() || request.csi_driver.requires_republish || request.expansion.is_some()
}

/// Expands, repairs or publishes again a volume that running containers are using.
pub async fn refresh(context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
    expand::expand_if_pending(context, request).await;
    request.spec.plugin().refresh(context, request).await;
    if request.csi_driver.requires_republish && !request.spec.is_block {
        set_up(context, request, true).await?;
    }
    Ok(())
}

pub async fn unmount(context: &VolumeContext, pod_volume: &PodVolume) -> Result<(), Error> {
    let spec = &context.record.spec;
    if spec.is_block {
        block_device::unmap(context, pod_volume).await?;
    }
    match spec.block_mapper() {
        Some(mapper) => mapper.unmap_pod_device(context, pod_volume).await,
        None => spec.plugin().mounter().tear_down(context, pod_volume).await,
    }
}

async fn set_up(context: &mut VolumeContext, request: &MountRequest, is_remount: bool) -> Result<MountedVolume, Error> {
    let plugin = request.spec.plugin();
    let pod_volume = request.pod_volume();
    let read_only = request.read_only;
    let path = context.pod_path(&pod_volume);
    let mount_point = if request.spec.is_block { block_device::bind_file(context, &pod_volume) } else { path.clone() };
    let is_new = mount_util::mount_at(&mount_point).await?.is_none();
    plugin.before_pod_mount(context, request, is_new).await?;
    if let Some(mapper) = request.spec.block_mapper() {
        let metrics_provider = mapper.map_pod_device(context, request).await?;
        return Ok(MountedVolume { path, read_only, metrics_provider, ..MountedVolume::default() });
    }

    let marker = fs_group::marker_path(context.root(), &pod_volume);
    let group = request.pod.spec.security_context.fs_group.filter(|_| !read_only);
    if group.is_some() && (is_new || is_remount) {
        fs_group::mark_pending(marker.clone()).await?;
    }
    let attributes = plugin.mounter().set_up(context, request).await?;
    if group.is_some() {
        let group = group.filter(|_| attributes.applies_fs_group);
        fs_group::apply_if_pending(request, path.clone(), group, marker).await?;
    }
    let relabel = attributes.allows_relabel && !read_only && request.spec.selinux_label.is_none();
    Ok(MountedVolume {
        path,
        read_only,
        relabel,
        metrics_provider: attributes.metrics_provider,
        ..MountedVolume::default()
    })
}
