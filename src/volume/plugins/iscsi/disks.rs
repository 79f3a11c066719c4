//! The SCSI disks of a LUN, one for each session: finding, rescanning and deleting them.

use std::io;
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use keelet_host::block::devices;
use keelet_host::block::devices::MultipathDevice;
use keelet_host::blocking;
use keelet_host::mounts::namespace::on_host;
use keelet_model::IscsiVolumeSource;

use super::portals::{listed_portals, normalized_portals};
use super::sessions::{Session, sessions_of};
use super::{login, sessions};
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::util::multipath::{self, poll};

const DISK_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the sessions on the volume's portals. A reconstructed volume may not know all its portals, and gets all
/// sessions.
pub fn on_portals(context: &VolumeContext, source: &IscsiVolumeSource, sessions: &[Session]) -> Vec<Session> {
    let is_listed =
        |session: &&Session| listed_portals(source).iter().any(|it| sessions::normalize_portal(it) == session.portal);
    sessions.iter().filter(|session| context.record.spec.is_partial || is_listed(session)).cloned().collect()
}

pub fn disks_of_lun(paths: &[Session], lun: u32) -> io::Result<Vec<String>> {
    paths.iter().filter_map(|path| path.disk(lun).transpose()).collect()
}

/// Returns the disks that the node already has of the LUN, without asking the target.
pub async fn present_disks(source: &IscsiVolumeSource) -> io::Result<Vec<String>> {
    let sessions = login::usable(source, &normalized_portals(source)).await?;
    let lun = source.lun;
    blocking(move || disks_of_lun(&sessions, lun)).await
}

/// Scans each session for the LUN, and returns the disks. Adds a message to `problems` for each session that has none.
pub async fn find_disks(sessions: &[Session], lun: u32, problems: &mut Vec<String>) -> Vec<String> {
    let mut disks = Vec::new();
    for (session, disk) in sessions.iter().zip(join_all(sessions.iter().map(|it| find_disk(it, lun))).await) {
        match disk {
            Ok(disk) => disks.push(disk),
            Err(error) => problems.push(format!("portal {}: {error}", session.portal)),
        }
    }
    disks
}

async fn find_disk(session: &Session, lun: u32) -> io::Result<String> {
    let scanned = session.clone();
    // A scan or an open would block until the session is back, or its time is up.
    if !session.is_logged_in {
        let disk = blocking(move || scanned.disk(lun)).await?;
        return disk.ok_or_else(|| io::Error::other("iscsid is trying to log in again"));
    }
    if !blocking(move || scanned.scan(lun)).await? {
        return Err(io::Error::other(format!("the target has no LUN {lun} for this node")));
    }
    let look = || {
        let session = session.clone();
        // The device file appears before the kernel has finished with the disk, so it has to be opened.
        on_host(move || Ok(session.disk(lun)?.filter(|disk| devices::size(&Path::new("/dev").join(disk)).is_ok())))
    };
    poll(DISK_TIMEOUT, look)
        .await?
        .ok_or_else(|| io::Error::other(format!("LUN {lun} is not a disk that can be opened")))
}

pub async fn remove_lun(
    context: &VolumeContext,
    paths: &[Session],
    lun: u32,
    pathless: Option<MultipathDevice>,
) -> io::Result<()> {
    let listed = paths.to_vec();
    let disks = blocking(move || disks_of_lun(&listed, lun)).await?;
    for multipath in multipath::find_over_disks(&disks).await?.iter().chain(&pathless) {
        multipath::flush(&context.tool_lock, multipath).await?;
    }
    let paths = paths.to_vec();
    on_host(move || {
        disks.iter().try_for_each(|disk| devices::ensure_idle(&Path::new("/dev").join(disk)))?;
        paths.iter().try_for_each(|path| path.write_device_attribute(lun, "delete"))
    })
    .await
}

/// Makes the node notice that the LUN has grown.
pub async fn rescan(context: &VolumeContext, source: &IscsiVolumeSource) -> io::Result<()> {
    let paths = on_portals(context, source, &sessions_of(&source.iqn).await?);
    let lun = source.lun;
    let disks = blocking(move || {
        paths.iter().try_for_each(|path| path.write_device_attribute(lun, "rescan"))?;
        disks_of_lun(&paths, lun)
    });
    multipath::resize_over_disks(&context.tool_lock, &disks.await?).await
}
