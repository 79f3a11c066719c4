//! Raw block volumes. A pod's handle is the device bound on a file, with a loop device that keeps it open.

use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use keelet_host::block::devices;
use keelet_host::mounts::namespace::on_host;
use keelet_host::{IoContext, files, mounts};

use super::disk::STILL_READ_ONLY;
use super::{Site, points};
use crate::volume::Error;
use crate::volume::spec::{Request, Seat};

pub fn handle(site: &Site, seat: &Seat) -> PathBuf {
    site.node_dir().join(&seat.pod)
}

pub async fn map(site: &Site, device: &Path, request: &Request) -> Result<(), Error> {
    let seat = request.seat();
    let read_only = request.read_only;
    let needs_to_write = !read_only && !request.tolerates_read_only();
    let handle = handle(site, &seat);
    let link = site.seat_path(&seat);
    let dir = site.node_dir();
    let device = device.to_owned();
    let is_held = on_host({
        let handle = handle.clone();
        move || {
            let is_new = mounts::at(&handle)?.is_none();
            if is_new && devices::is_read_only(&device)? && needs_to_write {
                return Err(Error::Invalid(STILL_READ_ONLY.into()));
            }
            if is_new {
                files::make_dirs(&dir, 0o750)?;
                files::write(&handle, b"", 0o640)?;
                mounts::bind(&device, &handle)?;
            }
            // It leads to the handle, which stays this very disk even if the device's name passes to another.
            if is_new || !link.exists() {
                files::remove_file(&link)?;
                symlink(&handle, &link).on("link", &link)?;
            }
            Ok(!devices::loops_on(&handle)?.is_empty())
        }
    });
    if !is_held.await? {
        site.lease.tool("losetup").args(read_only.then_some("--read-only")).arg("--find").arg(&handle).run().await?;
    }
    Ok(())
}

pub async fn unmap(site: &Site, seat: &Seat) -> io::Result<()> {
    points::at(&site.seat_path(seat), files::remove_file).await?;
    let handle = handle(site, seat);
    for device in points::at(&handle, devices::loops_on).await? {
        site.lease.tool("losetup").arg("--detach").arg(device).run().await?;
    }
    points::unmount(&handle).await?;
    points::at(&handle, files::remove_file).await
}

/// Removes the empty files that a reboot has made of handles. One that is still bound stops the volume's release.
pub async fn sweep(site: &Site) -> io::Result<()> {
    points::at(&site.node_dir(), |dir| {
        let names = files::names_in(dir)?;
        names.iter().filter(|name| !name.contains(".json")).try_for_each(|name| files::remove_file(&dir.join(name)))
    })
    .await
}
