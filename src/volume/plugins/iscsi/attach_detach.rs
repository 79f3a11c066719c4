//! Logs in to a target and finds a LUN's device, and later deletes the device and logs out.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use keelet_host::blocking;
use keelet_host::mounts::namespace::on_host;
use keelet_model::IscsiVolumeSource;
use serde_json::json;

use super::chap::Chap;
use super::disks::{find_disks, on_portals, present_disks, remove_lun};
use super::iscsiadm::{Iscsiadm, NodeRecord};
use super::portals::{base_iface, listed_portals, normalized_portals, own_iface, with_port};
use super::sessions::{Session, sessions_of};
use super::{login, path_repair};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::util::{mount_util, multipath};
use crate::volume::record;

/// The kubelet's record, which lies beneath the mount. keelet writes it so that the kubelet can take the node back.
const KUBELET_RECORD: &str = "iscsi.json";

#[derive(Debug, thiserror::Error)]
enum IscsiError {
    #[error("no path to {iqn}: {}", problems.join("; "))]
    NoPath { iqn: String, problems: Vec<String> },
    #[error(
        "a volume with several portals needs a multipath device: {0}; \
         run multipathd and keep the LUN off its blacklist, or give the volume one portal"
    )]
    NoMultipath(io::Error),
}

impl From<IscsiError> for Error {
    fn from(error: IscsiError) -> Self {
        Self::Plugin(Box::new(error))
    }
}

/// Logs in on each portal, and leaves the LUN's device in the context.
pub async fn attach_disk(
    context: &mut VolumeContext,
    source: &IscsiVolumeSource,
    request: &MountRequest,
) -> Result<(), Error> {
    context.device = connect(context, source, request).await?;
    Ok(())
}

/// Returns the device. For several portals, that is a multipath device, even if only one of them works.
async fn connect(
    context: &mut VolumeContext,
    source: &IscsiVolumeSource,
    request: &MountRequest,
) -> Result<PathBuf, Error> {
    let chap = Chap::read(context, source, request).await?;
    let portals = normalized_portals(source);
    if !mount_util::exists(&context.global_dir()).await? {
        let is_foreign = !present_disks(source).await?.is_empty();
        context.update_record(|plugin_data| plugin_data.is_foreign_disk = is_foreign).await?;
    }
    write_kubelet_record(context, source, base_iface(source)).await?;
    let guard = context.host.iscsi_locks.lock(&source.iqn).await;
    let (sessions, mut problems) = login::log_in_to_portals(context, source, &portals, &chap).await?;
    let disks = find_disks(&sessions, source.lun, &mut problems).await;
    drop(guard);
    let Some(first) = disks.first() else {
        return Err(IscsiError::NoPath { iqn: source.iqn.clone(), problems }.into());
    };
    path_repair::report_degraded(request, &problems);
    write_kubelet_record(context, source, sessions.first().map_or("", |session| &session.iface)).await?;

    if let Some(disk) = multipath::disk_used_directly(context, &disks).await? {
        return Ok(Path::new("/dev").join(disk));
    }
    match multipath::await_over_disks(&disks).await?.pop() {
        Some(multipath) => Ok(multipath.device),
        None if portals.len() == 1 => Ok(Path::new("/dev").join(first)),
        None => Ok(multipath::add_path(&context.tool_lock, first).await.map_err(IscsiError::NoMultipath)?.device),
    }
}

/// Records what the detach will have to remove. It is called when a pod has been given the LUN.
pub async fn record_use(context: &mut VolumeContext, source: &IscsiVolumeSource) -> io::Result<()> {
    let uuid = match multipath::find_over_disks(&present_disks(source).await?).await?.first() {
        Some(multipath) => Some(multipath::uuid(multipath).await?),
        None => context.record.plugin_data.multipath_uuid.clone(),
    };
    context
        .update_record(|plugin_data| {
            plugin_data.multipath_uuid = uuid;
            plugin_data.is_foreign_disk = false;
        })
        .await
}

/// Unmounts the global mount, deletes the LUN's disks, and ends those of keelet's sessions that have no disk left.
pub async fn detach_disk(context: &mut VolumeContext, source: &IscsiVolumeSource) -> Result<(), Error> {
    let dir = context.global_dir();
    if !mount_util::exists(&dir).await? {
        return Ok(());
    }
    let pathless = multipath::stop_waiting_for_paths(context).await?;
    mount_util::unmount(&dir).await?;
    mount_util::with_path(&dir.join(KUBELET_RECORD), record::remove).await?;
    let _guard = context.host.iscsi_locks.lock(&source.iqn).await;
    let iscsiadm = Iscsiadm { tool_lock: context.tool_lock.clone(), iqn: &source.iqn };
    login::remove_pending_records(context, &iscsiadm).await?;
    let all = sessions_of(&source.iqn).await?;
    let records = match iscsiadm.node_records().await {
        // A node without iscsiadm has nothing to undo.
        Err(error) if error.kind() == io::ErrorKind::NotFound && all.is_empty() => return remove_dir(&dir).await,
        records => records?,
    };
    let is_own = |session: &Session| records.iter().any(|record| record.is_own && is_record_of(record, session));
    let (own, mut host_sessions): (Vec<_>, Vec<_>) = all.into_iter().partition(is_own);
    // The host keeps its own sessions, but this LUN's disk is deleted from them. If it stayed, it would be taken for
    // whichever volume has this LUN next.
    host_sessions
        .retain(|session| login::has_right_initiator(source, session) && !context.record.plugin_data.is_foreign_disk);
    let paths = on_portals(context, source, &[&own[..], &host_sessions].concat());
    if let Err(error) = remove_lun(context, &paths, source.lun, pathless).await {
        mount_util::unmount_in_other_namespaces(&dir).await?;
        return Err(error.into());
    }
    for session in own {
        let id = session.id.clone();
        if !blocking(move || session.has_disks()).await? {
            iscsiadm.log_out(&id).await?;
        }
    }
    remove_unused_records(source, &iscsiadm, &records).await?;
    remove_dir(&dir).await
}

async fn remove_dir(dir: &Path) -> Result<(), Error> {
    mount_util::remove_empty(dir).await?;
    // The iface's directory stays if other LUNs are in it.
    drop(mount_util::remove_empty(dir.parent().unwrap_or(dir)).await);
    Ok(())
}

/// Removes keelet's node records that have no session, and the ifaces that were cloned for them.
async fn remove_unused_records(
    source: &IscsiVolumeSource,
    iscsiadm: &Iscsiadm<'_>,
    records: &[NodeRecord],
) -> io::Result<()> {
    let left = sessions_of(&source.iqn).await?;
    let is_unused = |record: &&NodeRecord| record.is_own && !left.iter().any(|session| is_record_of(record, session));
    let mut ifaces = BTreeSet::from([own_iface(source)]);
    for record in records.iter().filter(is_unused) {
        iscsiadm.remove_node(&record.portal, &record.iface).await?;
        // The kubelet names its clones after a portal.
        let is_clone = record.iface.starts_with("keelet-")
            || record.iface.starts_with(&format!("{}:", with_port(&source.target_portal)));
        ifaces.extend(is_clone.then(|| record.iface.clone()));
    }
    for iface in ifaces.iter().filter(|iface| left.iter().all(|session| session.iface != **iface)) {
        iscsiadm.remove_iface(iface).await?;
    }
    Ok(())
}

fn is_record_of(record: &NodeRecord, session: &Session) -> bool {
    (&record.portal, &record.iface) == (&session.portal, &session.iface)
}

/// Writes `iscsi.json`. Its directory is also the sign that a session of keelet's may exist.
async fn write_kubelet_record(context: &VolumeContext, source: &IscsiVolumeSource, iface: &str) -> io::Result<()> {
    let path = context.global_dir().join(KUBELET_RECORD);
    let content = json!({
        "VolName": context.record.spec.name,
        "Portals": listed_portals(source),
        "Iqn": source.iqn,
        "Lun": source.lun.to_string(),
        "InitIface": base_iface(source),
        "Iface": iface,
        "InitiatorName": source.initiator_name,
    });
    on_host(move || record::save_json(&path, &content)).await
}
