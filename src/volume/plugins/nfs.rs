//! NFS volumes. Each pod has a mount of its own.

use std::io;
use std::net::Ipv6Addr;
use std::path::Path;
use std::time::Duration;

use keelet_host::mounts;
use keelet_model::Nfs;
use tokio::time::timeout;

use super::site::{Site, Traits};
use super::{check_address, check_text, points};
use crate::volume::Error;
use crate::volume::spec::Request;
use crate::volume::stats::Meter;

/// After this, the server is taken for dead.
const UNMOUNT_PATIENCE: Duration = Duration::from_secs(60);

pub fn check(source: &Nfs) -> Result<(), Error> {
    check_address("nfs.server", &source.server)?;
    check_text("nfs.path", &source.path, "")
}

pub(super) async fn publish(site: &Site, Nfs { server, path, .. }: &Nfs, request: &Request) -> io::Result<Traits> {
    let dir = site.seat_path(&request.seat());
    if points::mount_at(&dir).await?.is_none() {
        let export =
            if server.parse::<Ipv6Addr>().is_ok() { format!("[{server}]:{path}") } else { format!("{server}:{path}") };
        // mount.nfs would try for two minutes in silence. Our own back-off tells the pod each cause.
        let options = [vec!["retry=0".into()], points::with_mode(request.mount_options.clone(), request.read_only)];
        points::mount(&site.lease, export.as_ref(), &dir, "nfs", &options.concat()).await?;
    }
    Ok(Traits { takes_group: false, takes_label: false, meter: Meter::Filesystem })
}

pub async fn unpublish(dir: &Path) -> io::Result<()> {
    let mut unmount = std::pin::pin!(points::unmount(dir));
    loop {
        match timeout(UNMOUNT_PATIENCE, &mut unmount).await {
            Ok(outcome) => break outcome?,
            // It may fail itself, and yet free the first call.
            Err(_) => drop(points::at(dir, mounts::force_unmount).await),
        }
    }
    points::remove_empty(dir).await
}
