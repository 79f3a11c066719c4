//! iSCSI LUNs, through open-iscsi.
//!
//! A session of ours has only the LUNs that volumes have asked for, so it ends when its last disk has gone.

mod admin;
mod chap;
mod login;
mod multipath;
mod paths;
mod sessions;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::future::join_all;
use keelet_host::block::devices;
use keelet_host::block::devices::Multipath;
use keelet_host::mounts::namespace::on_host;
use keelet_host::{blocking, lock};
use keelet_model::{Iscsi, Storage};
use serde_json::json;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep};

use self::admin::{Admin, NodeRecord};
use self::chap::Chap;
pub use self::paths::restore as restore_paths;
use self::sessions::Session;
use super::{Site, check_address, check_text, points};
use crate::volume::spec::{ISCSI, Request, digest};
use crate::volume::{Error, record, spec};

/// Upstream's record, which lies beneath the mount. keelet writes it so that the kubelet can take the node back.
const UPSTREAM_RECORD: &str = "iscsi.json";
const DISK_PATIENCE: Duration = Duration::from_secs(30);
/// For a lone portal, whose disk multipathd may take all the same.
const MULTIPATH_GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(250);

/// Lets one volume at a time work on a target's sessions, or on a portal's discovery record.
#[derive(Default)]
pub struct Turns {
    by_name: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    silent_portals: paths::SilentPortals,
}

impl Turns {
    async fn take(&self, name: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.by_name);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let known = turns.entry(name.to_lowercase()).or_default();
            let turn: Arc<_> = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }
}

/// These also name directories of iscsiadm's.
pub fn check(source: &Iscsi) -> Result<(), Error> {
    spec::portals(source).iter().try_for_each(|portal| check_address("iscsi portal", portal))?;
    let initiator = Some(("iscsi.initiatorName", &*source.initiator_name)).filter(|(_, name)| !name.is_empty());
    for (field, text) in
        [("iscsi.iqn", &*source.iqn), ("iscsi.iscsiInterface", spec::iface(source))].into_iter().chain(initiator)
    {
        check_text(field, text, "/, ")?;
        if text.starts_with('.') {
            return Err(Error::Invalid(format!("{field} {text:?} must not start with a dot")));
        }
    }
    Ok(())
}

/// From a directory `iface-IFACE/PORTAL-IQN-lun-LUN`. `listed` tells whether the volume left out the portal's port.
pub fn recognise(dir: &Path, listed: &BTreeSet<&str>) -> Option<Storage> {
    let iface = dir.parent()?.file_name()?.to_str()?.strip_prefix("iface-")?;
    let (rest, lun) = dir.file_name()?.to_str()?.rsplit_once("-lun-")?;
    // A host's name may have dashes, but none follows the first colon.
    let colon = rest.find(':')?;
    let (portal, iqn) = rest.split_at(colon + rest[colon..].find('-')?);
    let iqn = &iqn[1..];
    let lun = lun.parse().ok()?;
    let bare =
        portal.strip_suffix(":3260").filter(|bare| listed.contains(format!("{ISCSI}/{bare}:{iqn}:{lun}").as_str()));
    let target_portal = bare.unwrap_or(portal).into();
    let iqn = iqn.into();
    let iscsi_interface = iface.into();
    Some(Storage::Iscsi(Iscsi { target_portal, iqn, lun, iscsi_interface, ..Iscsi::default() }))
}

/// Returns the device. For several portals, that is a multipath device, even if only one of them works.
pub async fn connect(site: &mut Site, source: &Iscsi, request: &Request) -> Result<PathBuf, Error> {
    let chap = Chap::read(site, source, request).await?;
    let portals = portals(source);
    if !points::exists(&site.node_dir()).await? {
        let is_foreign = !present_disks(source).await?.is_empty();
        site.note(|notes| notes.is_foreign_disk = is_foreign).await?;
    }
    write_upstream_record(site, source, spec::iface(source)).await?;
    let turn = site.plugins.iscsi.take(&source.iqn).await;
    let (sessions, mut problems) = login::everywhere(site, source, &portals, &chap).await?;
    let disks = find_disks(&sessions, source.lun, &mut problems).await;
    drop(turn);
    let Some(first) = disks.first() else {
        return Err(Error::Invalid(format!("no path to {}: {}", source.iqn, problems.join("; "))));
    };
    paths::report(request, &problems);
    write_upstream_record(site, source, sessions.first().map_or("", |session| &session.iface)).await?;

    if let Some(disk) = paths::used_bare(site, &disks).await? {
        return Ok(Path::new("/dev").join(disk));
    }
    let has_multipathd = points::exists("/run/multipathd.pid".as_ref()).await?;
    let patience = if has_multipathd { MULTIPATH_GRACE } else { Duration::ZERO };
    match poll(patience, || async { Ok(multipath::over(&disks).await?.pop()) }).await? {
        Some(multipath) => Ok(multipath.device),
        None if portals.len() == 1 => Ok(Path::new("/dev").join(first)),
        None => multipath::add_path(&site.lease, first).await.map(|multipath| multipath.device).map_err(|error| {
            let remedy = "run multipathd and keep the LUN off its blacklist, or give the volume one portal";
            Error::Invalid(format!("a volume with several portals needs a multipath device: {error}; {remedy}"))
        }),
    }
}

/// Notes, when a pod has been given the LUN, what its release has to remove.
pub async fn note_use(site: &mut Site, source: &Iscsi) -> io::Result<()> {
    let uuid = match multipath::over(&present_disks(source).await?).await?.first() {
        Some(multipath) => Some(multipath::uuid(multipath).await?),
        None => site.record.notes.multipath_uuid.clone(),
    };
    site.note(|notes| {
        notes.multipath_uuid = uuid;
        notes.is_foreign_disk = false;
    })
    .await
}

pub async fn disconnect(site: &mut Site, source: &Iscsi) -> Result<(), Error> {
    let dir = site.node_dir();
    if !points::exists(&dir).await? {
        return Ok(());
    }
    let pathless = match &site.record.notes.multipath_uuid {
        Some(uuid) => multipath::without_paths(uuid).await?,
        None => None,
    };
    if let Some(Multipath { name, .. }) = &pathless {
        // Unmounting would wait for ever for a path, which nothing adds once the pods have gone.
        site.lease.tool("multipathd").args(["disablequeueing", "map", name]).outcome().await?;
    }
    points::unmount(&dir).await?;
    points::at(&dir.join(UPSTREAM_RECORD), record::remove).await?;
    let _turn = site.plugins.iscsi.take(&source.iqn).await;
    let admin = Admin { lease: site.lease.clone(), iqn: &source.iqn };
    login::discard_drafts(site, &admin).await?;
    let all = sessions_of(&source.iqn).await?;
    let records = match admin.node_records().await {
        // A node without iscsiadm has nothing to undo.
        Err(error) if error.kind() == io::ErrorKind::NotFound && all.is_empty() => return remove_dir(&dir).await,
        records => records?,
    };
    let is_own = |session: &Session| records.iter().any(|record| record.is_marked && is_behind(record, session));
    let (own, mut hosts): (Vec<_>, Vec<_>) = all.into_iter().partition(is_own);
    // The host keeps its sessions. A disk that stayed on one would be taken for whatever has this LUN next.
    hosts.retain(|session| login::fits(source, session) && !site.record.notes.is_foreign_disk);
    let paths = on_portals(site, source, &[&own[..], &hosts].concat());
    if let Err(error) = remove_lun(site, &paths, source.lun, pathless).await {
        points::end_copies(&dir).await?;
        return Err(error.into());
    }
    for session in own {
        let id = session.id.clone();
        if !blocking(move || session.has_disks()).await? {
            admin.log_out(&id).await?;
        }
    }
    remove_spent_records(source, &admin, &records).await?;
    remove_dir(&dir).await
}

async fn remove_dir(dir: &Path) -> Result<(), Error> {
    points::remove_empty(dir).await?;
    // Other LUNs may lie beside it.
    drop(points::remove_empty(dir.parent().unwrap_or(dir)).await);
    Ok(())
}

/// Ours that have no session, with the ifaces that were cloned for them.
async fn remove_spent_records(source: &Iscsi, admin: &Admin<'_>, records: &[NodeRecord]) -> io::Result<()> {
    let left = sessions_of(&source.iqn).await?;
    let is_spent = |record: &&NodeRecord| record.is_marked && !left.iter().any(|session| is_behind(record, session));
    let mut ifaces = BTreeSet::from([own_iface(source)]);
    for record in records.iter().filter(is_spent) {
        admin.remove_node(&record.portal, &record.iface).await?;
        // The kubelet names its clones after a portal.
        let is_clone = record.iface.starts_with("keelet-")
            || record.iface.starts_with(&format!("{}:", spec::with_port(&source.target_portal)));
        ifaces.extend(is_clone.then(|| record.iface.clone()));
    }
    for iface in ifaces.iter().filter(|iface| left.iter().all(|session| session.iface != **iface)) {
        admin.remove_iface(iface).await?;
    }
    Ok(())
}

/// Makes the node notice that the LUN has grown.
pub async fn rescan(site: &Site, source: &Iscsi) -> io::Result<()> {
    let paths = on_portals(site, source, &sessions_of(&source.iqn).await?);
    let lun = source.lun;
    let disks = blocking(move || {
        paths.iter().try_for_each(|path| path.tell(lun, "rescan"))?;
        disks(&paths, lun)
    });
    for Multipath { name, .. } in multipath::over(&disks.await?).await? {
        site.lease.tool("multipathd").args(["resize", "map", &name]).run().await?;
    }
    Ok(())
}

/// In one spelling, sorted, and each once.
fn portals(source: &Iscsi) -> Vec<String> {
    let portals: BTreeSet<_> = spec::portals(source).iter().map(|portal| sessions::normal(portal)).collect();
    portals.into_iter().collect()
}

/// The iface that keelet clones for an initiator name, or to stay clear of a record of the host's.
fn own_iface(source: &Iscsi) -> String {
    format!("keelet-{:.16}", digest(&format!("{} {} {}", source.iqn, spec::iface(source), source.initiator_name)))
}

fn is_behind(record: &NodeRecord, session: &Session) -> bool {
    (&record.portal, &record.iface) == (&session.portal, &session.iface)
}

async fn sessions_of(iqn: &str) -> io::Result<Vec<Session>> {
    let iqn = iqn.to_owned();
    blocking(move || sessions::of_target(&iqn)).await
}

/// The sessions on the volume's portals. If those are not all known, all of the target's.
fn on_portals(site: &Site, source: &Iscsi, sessions: &[Session]) -> Vec<Session> {
    let is_listed = |session: &&Session| spec::portals(source).iter().any(|it| sessions::normal(it) == session.portal);
    sessions.iter().filter(|session| site.record.spec.is_partial || is_listed(session)).cloned().collect()
}

fn disks(paths: &[Session], lun: u32) -> io::Result<Vec<String>> {
    paths.iter().filter_map(|path| path.disk(lun).transpose()).collect()
}

/// The disks that the node has of the LUN, without asking the target.
async fn present_disks(source: &Iscsi) -> io::Result<Vec<String>> {
    let sessions = login::usable(source, &portals(source)).await?;
    let lun = source.lun;
    blocking(move || disks(&sessions, lun)).await
}

/// Adds to `problems` for each session that has none.
async fn find_disks(sessions: &[Session], lun: u32, problems: &mut Vec<String>) -> Vec<String> {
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
        // Its node comes before the kernel has finished with it.
        on_host(move || Ok(session.disk(lun)?.filter(|disk| devices::size(&Path::new("/dev").join(disk)).is_ok())))
    };
    poll(DISK_PATIENCE, look)
        .await?
        .ok_or_else(|| io::Error::other(format!("LUN {lun} is not a disk that can be opened")))
}

async fn remove_lun(site: &Site, paths: &[Session], lun: u32, pathless: Option<Multipath>) -> io::Result<()> {
    let listed = paths.to_vec();
    let disks = blocking(move || disks(&listed, lun)).await?;
    for multipath in multipath::over(&disks).await?.iter().chain(&pathless) {
        multipath::flush(&site.lease, multipath).await?;
    }
    let paths = paths.to_vec();
    on_host(move || {
        disks.iter().try_for_each(|disk| devices::ensure_idle(&Path::new("/dev").join(disk)))?;
        paths.iter().try_for_each(|path| path.tell(lun, "delete"))
    })
    .await
}

/// Its directory is also the sign that a session of ours may exist.
async fn write_upstream_record(site: &Site, source: &Iscsi, iface: &str) -> io::Result<()> {
    let path = site.node_dir().join(UPSTREAM_RECORD);
    let content = json!({
        "VolName": site.record.spec.name,
        "Portals": spec::portals(source),
        "Iqn": source.iqn,
        "Lun": source.lun.to_string(),
        "InitIface": spec::iface(source),
        "Iface": iface,
        "InitiatorName": source.initiator_name,
    });
    on_host(move || record::save_json(&path, &content)).await
}

/// The kernel and multipathd announce new devices only to udev.
async fn poll<T, F>(patience: Duration, look: impl Fn() -> F) -> io::Result<Option<T>>
where
    F: Future<Output = io::Result<Option<T>>>,
{
    let end = Instant::now() + patience;
    loop {
        match look().await? {
            None if Instant::now() < end => sleep(POLL).await,
            found => return Ok(found),
        }
    }
}
