//! local volumes: a directory of the node, or one of its devices.

use std::io;
use std::os::unix::fs::MetadataExt;

use keelet_host::IoContext;
use keelet_model::Local;

use super::site::{Site, Traits};
use super::{disk, points};
use crate::volume::Error;
use crate::volume::spec::Request;
use crate::volume::stats::Meter;

pub async fn is_directory(source: &Local) -> Result<bool, Error> {
    if !source.path.is_absolute() {
        return Err(Error::Invalid(format!("local.path {} must be absolute", source.path.display())));
    }
    Ok(points::at(&source.path, |path| Ok(path.metadata().on("inspect", path)?.is_dir())).await?)
}

pub(super) async fn publish(site: &Site, source: &Local, request: &Request) -> Result<Traits, Error> {
    let dir = site.seat_path(&request.seat());
    let is_new = points::mount_at(&dir).await?.is_none();
    if points::mount_at(&site.node_dir()).await?.is_none() && is_directory(source).await? {
        let options = points::with_mode(request.mount_options.clone(), request.read_only);
        points::bind(&site.lease, &source.path, &dir, &options).await?;
    } else {
        disk::bind(site, request).await?;
    }

    // A second pod must not take the files from the first.
    let is_first = !has_other_pod(site, request).await?;
    if let Some(wanted) = request.pod.spec.security_context.fs_group.filter(|_| is_new && !is_first) {
        let found = points::at(&dir, |dir| Ok(dir.metadata().on("inspect", dir)?.gid())).await?;
        if found != wanted {
            let name = &request.spec.name;
            let message = format!("The fsGroup is {wanted}, but volume {name} is in use with group {found}");
            request.events.warning("AlreadyMountedVolume", message);
        }
    }
    Ok(Traits { takes_group: is_first, takes_label: true, meter: Meter::Filesystem })
}

async fn has_other_pod(site: &Site, request: &Request) -> io::Result<bool> {
    for seat in site.record.seats.iter().filter(|seat| seat.pod != request.pod.meta.uid) {
        if points::mount_at(&site.seat_path(seat)).await?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
