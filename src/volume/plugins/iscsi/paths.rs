//! Gives a volume with several portals its paths back while pods use it.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use keelet_host::block::devices;
use keelet_host::mounts::namespace::on_host;
use keelet_host::{blocking, files, mounts};
use keelet_model::Iscsi;
use tokio::time::Instant;

use super::chap::Chap;
use super::{Site, disks, find_disks, login, multipath, portals};
use crate::volume::Error;
use crate::volume::spec::Request;

/// A failed login that took this long has waited for a portal that does not answer.
const SLOW: Duration = Duration::from_secs(5);
/// Such a portal is left alone for this long. Else its volumes would take turns at waiting, and hold up new ones.
const PAUSE: Duration = Duration::from_secs(20);

/// When each portal last failed to answer. Its lock lets one volume at a time log in again.
pub type SilentPortals = tokio::sync::Mutex<HashMap<String, Instant>>;

/// Runs at each sync, and reads only sysfs while all is well. The volume is of use meanwhile, so a failure is an event.
pub async fn restore(site: &mut Site, source: &Iscsi, request: &Request) {
    if portals(source).len() > 1 {
        let problems = add_missing(site, source, request).await.unwrap_or_else(|error| vec![error.to_string()]);
        report(request, &problems);
    }
}

pub fn report(request: &Request, problems: &[String]) {
    if !problems.is_empty() {
        let message = format!("volume {:?} lacks a path: {}", request.spec.name, problems.join("; "));
        request.events.warning("DegradedVolume", message);
    }
}

/// Returns what is still wrong.
async fn add_missing(site: &mut Site, source: &Iscsi, request: &Request) -> Result<Vec<String>, Error> {
    let mut wanted = portals(source);
    let sessions = login::usable(source, &wanted).await?;
    let mut problems: Vec<String> = sessions
        .iter()
        .filter(|session| !session.is_logged_in)
        .map(|session| format!("portal {}: iscsid is trying to log in again", session.portal))
        .collect();
    let mut present = blocking({
        let sessions = sessions.clone();
        let lun = source.lun;
        move || disks(&sessions, lun)
    })
    .await?;
    if let Some(disk) = used_bare(site, &present).await? {
        return Ok(vec![format!(
            "its pods use {disk} without multipath; that ends when all of them have been deleted"
        )]);
    }

    if present.len() < wanted.len() {
        let chap = Chap::read(site, source, request).await?;
        let plugins = site.plugins.clone();
        let mut silent = plugins.iscsi.silent_portals.lock().await;
        silent.retain(|_, since| since.elapsed() < PAUSE);
        wanted.retain(|portal| !silent.contains_key(portal));
        let _turn = plugins.iscsi.take(&source.iqn).await;
        let started = Instant::now();
        let (mut sessions, failures) = login::everywhere(site, source, &wanted, &chap).await?;
        if started.elapsed() > SLOW {
            wanted.retain(|portal| sessions.iter().all(|session| session.portal != *portal));
            silent.extend(wanted.into_iter().map(|portal| (portal, Instant::now())));
        }
        drop(silent);
        problems.extend(failures);
        sessions.retain(|session| session.is_logged_in);
        present = find_disks(&sessions, source.lun, &mut problems).await;
    }
    for disk in present {
        if let Err(error) = multipath::add_path(&site.lease, &disk).await {
            problems.push(error.to_string());
        }
    }
    Ok(problems)
}

/// The one of these disks that pods have in place of a multipath device. It cannot be exchanged under them.
pub async fn used_bare(site: &Site, disks: &[String]) -> io::Result<Option<String>> {
    let dir = site.node_dir();
    let is_block = site.record.spec.is_block;
    let disks = disks.to_vec();
    on_host(move || {
        let used: Vec<_> = match is_block {
            true => files::names_in(&dir)?.iter().map(|handle| dir.join(handle)).collect(),
            false => mounts::at(&dir)?.map(|mount| mount.source).into_iter().collect(),
        };
        let numbers: Vec<_> = used.iter().flat_map(|device| devices::number(device)).collect();
        let is_used =
            |disk: &String| devices::number(&Path::new("/dev").join(disk)).is_ok_and(|it| numbers.contains(&it));
        Ok(disks.into_iter().find(is_used))
    })
    .await
}
