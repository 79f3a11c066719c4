//! Maps an image on the node, lets further pods use the mapping, and unmaps it.

use std::io;
use std::path::PathBuf;

use keelet_model::RbdVolumeSource;

use super::client::CephClient;
use super::error::RbdError;
use super::fencing::{Holder, ImageHeader};
use super::mappings::Mapping;
use super::{fencing, mappings};
use crate::volume::error::{Conflict, Error};
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::util::mount_util;
use crate::volume::spec::PodVolume;

/// What the plugin keeps in memory for one volume.
#[derive(Default)]
struct RbdState {
    /// The pod whose key has just mapped the image, and so needs no second check.
    mapped_for: Option<PodVolume>,
    /// This is set while Ceph has this node on record as the image's writer.
    holder: Option<Holder>,
}

/// Maps the image, or adopts a mapping, and leaves its device in the context.
pub async fn attach_disk(
    context: &mut VolumeContext,
    source: &RbdVolumeSource,
    request: &MountRequest,
) -> Result<(), Error> {
    context.device = map(context, source, request).await?;
    context.plugin_state::<RbdState>().mapped_for = Some(request.pod_volume());
    Ok(())
}

/// Unmounts the global mount, unmaps the image, and takes this node off record as its writer.
pub async fn detach_disk(context: &mut VolumeContext, source: &RbdVolumeSource) -> Result<(), Error> {
    context.plugin_state::<RbdState>().mapped_for = None;
    unmap(context, source).await
}

/// Checks the key of a pod that is about to get a new mount, unless that key has just mapped the image.
pub async fn authorize_pod(
    context: &mut VolumeContext,
    source: &RbdVolumeSource,
    request: &MountRequest,
    is_new: bool,
) -> Result<(), Error> {
    let mapped_for = context.plugin_state::<RbdState>().mapped_for.take();
    if is_new && mapped_for != Some(request.pod_volume()) {
        check_access(context, source, request).await?;
    }
    Ok(())
}

/// Returns the device. If it is writable, no other client can write to the image.
async fn map(context: &mut VolumeContext, source: &RbdVolumeSource, request: &MountRequest) -> Result<PathBuf, Error> {
    let client = CephClient::new(context, source, request).await?;
    let image_id = client.image_id().await?;
    let header = ImageHeader::new(&client, &image_id);
    let existing = mappings::of_image_name(source).await?;
    let dir = context.global_dir();
    if !mount_util::exists(&dir).await? {
        context
            .update_record(|plugin_data| {
                plugin_data.foreign_mappings = existing.iter().map(Mapping::identity).collect()
            })
            .await?;
    }
    let ended =
        context.record.plugin_data.ceph_client.clone().filter(|last| existing.iter().all(|it| it.client != *last));
    let watchers = if existing.is_empty() { Vec::new() } else { client.watchers().await? };
    let usable = usable(&existing, &image_id, &watchers);
    let mapping = match usable {
        Some(mapping) => {
            mount_util::make_dir(&dir).await?;
            mapping.clone()
        }
        None => {
            let own = own_mappings(context, source).await?;
            if !own.is_empty() {
                return Err(why_unusable(&client, &own, &image_id).into());
            }
            // Fencing comes before mapping, so that the kernel starts with the new blocklist and makes each OSD catch
            // up with it.
            if !request.read_only {
                report_fenced(request, &header.fence_others(None, ended.as_deref()).await?);
            }
            // The directory is the sign that a mapping of keelet's may exist.
            mount_util::make_dir(&dir).await?;
            context.update_record(|plugin_data| plugin_data.ceph_cluster = None).await?;
            client.map(&context.tool_lock, request.read_only).await?;
            let is_new = |mapping: &Mapping| existing.iter().all(|old| old.identity() != mapping.identity());
            let mapping = mappings::of_image_name(source).await?.into_iter().find(is_new);
            mapping.ok_or_else(|| RbdError::NotMapped { image: client.image() })?
        }
    };
    context.update_record(|plugin_data| plugin_data.ceph_cluster = Some(mapping.cluster.clone())).await?;
    if !request.read_only {
        record_as_holder(context, &header, &mapping).await?;
        let blocklisted = header.fence_others(Some(&mapping), ended.as_deref()).await?;
        report_fenced(request, &blocklisted);
        if usable.is_none() && !blocklisted.is_empty() {
            return Err(RbdError::TakenByOtherNode { image: client.image() }.into());
        }
    }
    Ok(mapping.device())
}

/// Fails unless a further pod's own key opens the very image that is mapped, and may write to it if the pod wants to.
async fn check_access(
    context: &mut VolumeContext,
    source: &RbdVolumeSource,
    request: &MountRequest,
) -> Result<(), Error> {
    let client = CephClient::new(context, source, request).await?;
    let mapping_in_use = mapping_in_use(context, source).await?;
    let (image_id, watchers) = tokio::try_join!(client.image_id(), client.watchers())?;
    let mapping = usable(mapping_in_use.as_slice(), &image_id, &watchers);
    let mapping = mapping.ok_or_else(|| why_unusable(&client, mapping_in_use.as_slice(), &image_id))?;
    if !request.read_only {
        record_as_holder(context, &ImageHeader::new(&client, &image_id), mapping).await?;
        fencing::ensure_sole_watcher(&client, &watchers, Some(mapping))?;
    }
    Ok(())
}

/// Records a writable mapping that keelet found in use when it started, which may never have had a record.
/// Its pods are running, so a failure is only an event. It is tried again at the next sync.
pub async fn ensure_recorded(context: &mut VolumeContext, source: &RbdVolumeSource, request: &MountRequest) {
    if context.plugin_state::<RbdState>().holder.is_some() {
        return;
    }
    let attempt = async {
        let Some(mapping) = mapping_in_use(context, source).await?.filter(|mapping| !mapping.read_only) else {
            return Ok(());
        };
        let client = CephClient::new(context, source, request).await?;
        if !client.watchers().await?.contains(&mapping.client) {
            return Err(RbdError::WatchLost { image: client.image() }.into());
        }
        record_as_holder(context, &ImageHeader::new(&client, &mapping.image_id), &mapping).await
    };
    // A reader's key need not be able to write.
    if let Err(error) = attempt.await
        && !request.read_only
    {
        request.events.warning("DegradedVolume", format!("volume {:?}: {error}", request.spec.name));
    }
}

async fn unmap(context: &mut VolumeContext, source: &RbdVolumeSource) -> Result<(), Error> {
    let dir = context.global_dir();
    if !mount_util::exists(&dir).await? {
        return Ok(());
    }
    if mount_util::mount_at(&dir).await?.is_some() {
        // Once it is unmounted, nothing else would tell this mapping from another cluster's.
        if let Some(mapping) = mapping_in_use(context, source).await? {
            context.update_record(|plugin_data| plugin_data.ceph_cluster = Some(mapping.cluster)).await?;
        }
        mount_util::unmount(&dir).await?;
    }
    for mapping in own_mappings(context, source).await? {
        if let Err(error) = mapping.unmap(&context.tool_lock).await {
            mount_util::unmount_in_other_namespaces(&dir).await?;
            return Err(error.into());
        }
    }
    let holder = context.plugin_state::<RbdState>().holder.take();
    if let Some(holder) = holder {
        holder.remove().await;
    }
    Ok(mount_util::remove_empty(&dir).await?)
}

/// Records the mapping as the image's holder. The node's record is written before Ceph's, so that the node recognises
/// its own entry after a reboot.
async fn record_as_holder(context: &mut VolumeContext, header: &ImageHeader, mapping: &Mapping) -> Result<(), Error> {
    if mapping.read_only {
        return Err(Conflict::ReadOnly.into());
    }
    context.update_record(|plugin_data| plugin_data.ceph_client = Some(mapping.client.clone())).await?;
    let holder = header.record(mapping, &context.host.config.node_name).await?;
    context.plugin_state::<RbdState>().holder = Some(holder);
    Ok(())
}

fn report_fenced(request: &MountRequest, blocklisted: &[String]) {
    for address in blocklisted {
        let message = format!("volume {:?}: its last writer, {address}, is blocklisted", request.spec.name);
        request.events.normal("FencedVolume", message);
    }
}

/// Chooses a mapping that can be adopted. A read-only mapping never watches its image. A writable one that does not
/// watch may have been fenced, and is then dead for good.
fn usable<'a>(mappings: &'a [Mapping], image_id: &str, watchers: &[String]) -> Option<&'a Mapping> {
    let of_image = || mappings.iter().filter(|mapping| mapping.image_id == image_id);
    let watching = of_image().find(|mapping| watchers.contains(&mapping.client));
    watching.or_else(|| of_image().find(|mapping| mapping.read_only && !image_id.is_empty()))
}

fn why_unusable(client: &CephClient, mappings: &[Mapping], image_id: &str) -> RbdError {
    match mappings.iter().any(|mapping| mapping.image_id != image_id) {
        true => RbdError::OtherCluster,
        false => RbdError::WatchLost { image: client.image() },
    }
}

/// Returns the mapping that the volume's pods have.
async fn mapping_in_use(context: &VolumeContext, source: &RbdVolumeSource) -> io::Result<Option<Mapping>> {
    let mount = mount_util::mount_at(&context.global_dir()).await?;
    let is_in_use =
        |it: &Mapping| mount.as_ref().map_or(it.device() == context.device, |mount| mount.device == it.number);
    Ok(mappings::of_image_name(source).await?.into_iter().find(is_in_use))
}

async fn own_mappings(context: &VolumeContext, source: &RbdVolumeSource) -> io::Result<Vec<Mapping>> {
    let plugin_data = &context.record.plugin_data;
    let mut own = mappings::of_image_name(source).await?;
    own.retain(|mapping| {
        !plugin_data.foreign_mappings.contains(&mapping.identity())
            && plugin_data.ceph_cluster.as_ref().is_none_or(|cluster| *cluster == mapping.cluster)
    });
    Ok(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writable_mapping_is_used_only_while_it_watches() {
        let mapping = |image_id: &str, client: &str, read_only| Mapping {
            image_id: image_id.into(),
            client: client.into(),
            read_only,
            ..Mapping::default()
        };
        let all = [mapping("a", "fenced", false), mapping("a", "reader", true), mapping("a", "writer", false)];
        let watchers = ["writer".to_owned()];
        assert_eq!(usable(&all, "a", &watchers), Some(&all[2]));
        assert_eq!(usable(&all, "a", &[]), Some(&all[1]));
        assert_eq!(usable(&all[..1], "a", &watchers), None);
        assert_eq!(usable(&all, "of another cluster", &watchers), None);
    }
}
