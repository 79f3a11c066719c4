//! Gives a volume with several portals its paths back while pods use it.

use std::time::Duration;

use keelet_host::blocking;
use keelet_model::IscsiVolumeSource;
use tokio::time::Instant;

use super::chap::Chap;
use super::disks::{disks_of_lun, find_disks};
use super::login;
use super::portals::normalized_portals;
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::util::multipath;

/// A failed login that took this long has waited for a portal that does not answer.
const SILENT_PORTAL_THRESHOLD: Duration = Duration::from_secs(5);
/// A silent portal is left alone for this long. Otherwise its volumes would wait for it one after another, and hold up
/// new ones.
const SILENT_PORTAL_DELAY: Duration = Duration::from_secs(20);

/// Logs in again where a path is missing. It runs at each sync, and reads only sysfs while all is well. The volume is
/// usable meanwhile, so a failure is only an event.
pub async fn restore(context: &mut VolumeContext, source: &IscsiVolumeSource, request: &MountRequest) {
    if normalized_portals(source).len() > 1 {
        let problems = add_missing(context, source, request).await.unwrap_or_else(|error| vec![error.to_string()]);
        report_degraded(request, &problems);
    }
}

pub fn report_degraded(request: &MountRequest, problems: &[String]) {
    if !problems.is_empty() {
        let message = format!("volume {:?} lacks a path: {}", request.spec.name, problems.join("; "));
        request.events.warning("DegradedVolume", message);
    }
}

/// Adds the missing paths, and returns a message for each problem that remains.
async fn add_missing(
    context: &mut VolumeContext,
    source: &IscsiVolumeSource,
    request: &MountRequest,
) -> Result<Vec<String>, Error> {
    let mut wanted = normalized_portals(source);
    let sessions = login::usable(source, &wanted).await?;
    let mut problems: Vec<String> = sessions
        .iter()
        .filter(|session| !session.is_logged_in)
        .map(|session| format!("portal {}: iscsid is trying to log in again", session.portal))
        .collect();
    let mut present = blocking({
        let sessions = sessions.clone();
        let lun = source.lun;
        move || disks_of_lun(&sessions, lun)
    })
    .await?;
    if let Some(disk) = multipath::disk_used_directly(context, &present).await? {
        return Ok(vec![format!(
            "its pods use {disk} without multipath; that ends when all of them have been deleted"
        )]);
    }

    if present.len() < wanted.len() {
        let chap = Chap::read(context, source, request).await?;
        let host = context.host.clone();
        let mut silent = host.iscsi_locks.silent_portals.lock().await;
        silent.retain(|_, since| since.elapsed() < SILENT_PORTAL_DELAY);
        wanted.retain(|portal| !silent.contains_key(portal));
        let _guard = host.iscsi_locks.lock(&source.iqn).await;
        let started = Instant::now();
        let (mut sessions, failures) = login::log_in_to_portals(context, source, &wanted, &chap).await?;
        if started.elapsed() > SILENT_PORTAL_THRESHOLD {
            wanted.retain(|portal| sessions.iter().all(|session| session.portal != *portal));
            silent.extend(wanted.into_iter().map(|portal| (portal, Instant::now())));
        }
        drop(silent);
        problems.extend(failures);
        sessions.retain(|session| session.is_logged_in);
        present = find_disks(&sessions, source.lun, &mut problems).await;
    }
    for disk in present {
        if let Err(error) = multipath::add_path(&context.tool_lock, &disk).await {
            problems.push(error.to_string());
        }
    }
    Ok(problems)
}
