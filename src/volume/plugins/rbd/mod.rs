//! Ceph images, through the kernel's client.

mod client;
mod fencing;
mod mappings;

use std::io;
use std::path::{Path, PathBuf};

use keelet_host::mounts::Mount;
use keelet_model::{Rbd, Storage};

use self::client::Client;
pub(super) use self::fencing::Holder;
use self::fencing::{BLOCKLIST_SECONDS, Header};
use self::mappings::Mapping;
use super::disk::STILL_READ_ONLY;
use super::{Site, check_text, points};
use crate::volume::Error;
use crate::volume::spec::Request;

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("secret {secret:?} must hold what `ceph auth get-key` prints as its key")]
    NoKey { secret: String },
    #[error("cannot open {image}: {cause}{remedy}")]
    Open { image: String, cause: io::Error, remedy: String },
    #[error("an image of this name from another Ceph cluster is mapped on this node, until its pods have gone")]
    OtherCluster,
    #[error("{STILL_READ_ONLY}")]
    ReadOnly,
    #[error("rbd map succeeded, but the kernel does not list {image}")]
    NotMapped { image: String },
    #[error("{image} is still being used by {watcher}, so it is not mounted writable")]
    Watched { image: String, watcher: String },
    #[error(
        "this node's mapping of {image} has lost its watch, and may have been fenced; \
         if that lasts, delete the pods that use it, and it is mapped anew"
    )]
    Lost { image: String },
    #[error("another node took {image} while this one was mapping it")]
    Overtaken { image: String },
    #[error(
        "cannot record this node as the writer of {image}: {cause}; \
         the key of client.{user} must be allowed to write, or the volume must be readOnly"
    )]
    Record { image: String, user: String, cause: io::Error },
    #[error(
        "{address} may still write to {image}, and cannot be blocklisted: {cause}; give client.{user} the capability \
         mon 'profile rbd', or run `ceph osd blocklist add {address} {BLOCKLIST_SECONDS}`"
    )]
    Blocklist { image: String, address: String, user: String, cause: io::Error },
    #[error(
        "node {node} may still write to {image}, and blocklisting it would also fail {other}, which it is using; \
         drain it, or if `rbd device list` there lacks {image}, run `{removal}`"
    )]
    SharedClient { image: String, node: String, other: String, removal: String },
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Invalid(problem.to_string())
    }
}

/// `rbd` would read a slash or an at sign as the start of another name.
pub fn check(source: &Rbd) -> Result<(), Error> {
    check_text("rbd.pool", &source.pool, "/@")?;
    check_text("rbd.image", &source.image, "/@")?;
    check_text("rbd.user", &source.user, ", ")?;
    check_text("rbd.monitors", &source.monitors.join(","), "")
}

/// From a directory `POOL-image-IMAGE`. The kernel settles where such a name divides.
pub fn recognise(dir: &Path, mount: Option<&Mount>) -> io::Result<Option<Storage>> {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let all = mappings::all()?;
    let is_mounted = |mapping: &Mapping| mount.is_none_or(|mount| mount.device == mapping.number);
    let mapped = all.iter().find(|it| format!("{}-image-{}", it.pool, it.image) == name && is_mounted(it));
    // `rbd unmap -o force` takes the device from under its mount.
    let is_unmapped = mount.is_none_or(|mount| {
        mount.source.to_string_lossy().starts_with("/dev/rbd")
            && !Path::new("/sys/dev/block").join(&mount.device).exists()
    });
    let names = mapped.map(|it| (&*it.pool, &*it.image)).or(name.split_once("-image-").filter(|_| is_unmapped));
    Ok(names.map(|(pool, image)| Storage::Rbd(Rbd { pool: pool.into(), image: image.into(), ..Rbd::default() })))
}

/// Returns the device. If it is writable, no other client can write to the image.
pub async fn map(site: &mut Site, source: &Rbd, request: &Request) -> Result<PathBuf, Error> {
    let client = Client::new(site, source, request).await?;
    let image_id = client.image_id().await?;
    let header = Header::new(&client, &image_id);
    let existing = mappings::named(source).await?;
    let dir = site.node_dir();
    if !points::exists(&dir).await? {
        site.note(|notes| notes.foreign_mappings = existing.iter().map(Mapping::identity).collect()).await?;
    }
    let ended = site.record.notes.ceph_client.clone().filter(|last| existing.iter().all(|it| it.client != *last));
    let watchers = if existing.is_empty() { Vec::new() } else { client.watchers().await? };
    let usable = usable(&existing, &image_id, &watchers);
    let mapping = match usable {
        Some(mapping) => {
            points::make(&dir).await?;
            mapping.clone()
        }
        None => {
            let own = own_mappings(site, source).await?;
            if !own.is_empty() {
                return Err(why_unusable(&client, &own, &image_id).into());
            }
            // Before mapping, so that the kernel starts with the new blocklist and makes each OSD catch up with it.
            if !request.read_only {
                announce(request, &header.fence_others(None, ended.as_deref()).await?);
            }
            // The directory is the sign that a mapping of ours may exist.
            points::make(&dir).await?;
            site.note(|notes| notes.ceph_cluster = None).await?;
            client.map(&site.lease, request.read_only).await?;
            let is_new = |mapping: &Mapping| existing.iter().all(|old| old.identity() != mapping.identity());
            let mapping = mappings::named(source).await?.into_iter().find(is_new);
            mapping.ok_or_else(|| Problem::NotMapped { image: client.image() })?
        }
    };
    site.note(|notes| notes.ceph_cluster = Some(mapping.cluster.clone())).await?;
    if !request.read_only {
        hold(site, &header, &mapping).await?;
        let blocklisted = header.fence_others(Some(&mapping), ended.as_deref()).await?;
        announce(request, &blocklisted);
        if usable.is_none() && !blocklisted.is_empty() {
            return Err(Problem::Overtaken { image: client.image() }.into());
        }
    }
    Ok(mapping.device())
}

/// Lets a further pod have the mapping, if its own key opens that very image, and may write if the pod wants to.
pub async fn admit(site: &mut Site, source: &Rbd, request: &Request) -> Result<(), Error> {
    let client = Client::new(site, source, request).await?;
    let staged = staged(site, source).await?;
    let (image_id, watchers) = tokio::try_join!(client.image_id(), client.watchers())?;
    let mapping = usable(staged.as_slice(), &image_id, &watchers);
    let mapping = mapping.ok_or_else(|| why_unusable(&client, staged.as_slice(), &image_id))?;
    if !request.read_only {
        hold(site, &Header::new(&client, &image_id), mapping).await?;
        fencing::ensure_alone(&client, &watchers, Some(mapping))?;
    }
    Ok(())
}

/// Records a writable mapping that keelet found in use when it started, which may never have had a record.
/// Its pods are running, so a failure is only an event. It is tried again at the next sync.
pub async fn ensure_recorded(site: &mut Site, source: &Rbd, request: &Request) {
    if site.rbd_holder.is_some() {
        return;
    }
    let attempt = async {
        let Some(mapping) = staged(site, source).await?.filter(|mapping| !mapping.read_only) else { return Ok(()) };
        let client = Client::new(site, source, request).await?;
        if !client.watchers().await?.contains(&mapping.client) {
            return Err(Problem::Lost { image: client.image() }.into());
        }
        hold(site, &Header::new(&client, &mapping.image_id), &mapping).await
    };
    // A reader's key need not be able to write.
    if let Err(error) = attempt.await
        && !request.read_only
    {
        request.events.warning("DegradedVolume", format!("volume {:?}: {error}", request.spec.name));
    }
}

pub async fn unmap(site: &mut Site, source: &Rbd) -> Result<(), Error> {
    let dir = site.node_dir();
    if !points::exists(&dir).await? {
        return Ok(());
    }
    if points::mount_at(&dir).await?.is_some() {
        // Once it is unmounted, nothing else would tell this mapping from another cluster's.
        if let Some(mapping) = staged(site, source).await? {
            site.note(|notes| notes.ceph_cluster = Some(mapping.cluster)).await?;
        }
        points::unmount(&dir).await?;
    }
    for mapping in own_mappings(site, source).await? {
        if let Err(error) = mapping.unmap(&site.lease).await {
            points::end_copies(&dir).await?;
            return Err(error.into());
        }
    }
    if let Some(holder) = site.rbd_holder.take() {
        holder.remove().await;
    }
    Ok(points::remove_empty(&dir).await?)
}

/// Records the mapping as the image's holder: first here, so that the node knows its own record after a reboot.
async fn hold(site: &mut Site, header: &Header, mapping: &Mapping) -> Result<(), Error> {
    if mapping.read_only {
        return Err(Problem::ReadOnly.into());
    }
    site.note(|notes| notes.ceph_client = Some(mapping.client.clone())).await?;
    site.rbd_holder = Some(header.record(mapping, &site.plugins.config.node_name).await?);
    Ok(())
}

fn announce(request: &Request, blocklisted: &[String]) {
    for address in blocklisted {
        let message = format!("volume {:?}: its last writer, {address}, is blocklisted", request.spec.name);
        request.events.normal("FencedVolume", message);
    }
}

/// A read-only mapping does not watch. A writable one that does not may have been fenced, and is then dead for good.
fn usable<'a>(mappings: &'a [Mapping], image_id: &str, watchers: &[String]) -> Option<&'a Mapping> {
    let of_image = || mappings.iter().filter(|mapping| mapping.image_id == image_id);
    let watching = of_image().find(|mapping| watchers.contains(&mapping.client));
    watching.or_else(|| of_image().find(|mapping| mapping.read_only && !image_id.is_empty()))
}

fn why_unusable(client: &Client, mappings: &[Mapping], image_id: &str) -> Problem {
    match mappings.iter().any(|mapping| mapping.image_id != image_id) {
        true => Problem::OtherCluster,
        false => Problem::Lost { image: client.image() },
    }
}

/// The mapping that the volume's pods have.
async fn staged(site: &Site, source: &Rbd) -> io::Result<Option<Mapping>> {
    let mount = points::mount_at(&site.node_dir()).await?;
    let is_staged = |it: &Mapping| mount.as_ref().map_or(it.device() == site.device, |mount| mount.device == it.number);
    Ok(mappings::named(source).await?.into_iter().find(is_staged))
}

async fn own_mappings(site: &Site, source: &Rbd) -> io::Result<Vec<Mapping>> {
    let notes = &site.record.notes;
    let mut own = mappings::named(source).await?;
    own.retain(|mapping| {
        !notes.foreign_mappings.contains(&mapping.identity())
            && notes.ceph_cluster.as_ref().is_none_or(|cluster| *cluster == mapping.cluster)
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
