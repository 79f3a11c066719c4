//! Filesystems on block devices: making, checking, mounting and growing them.

use std::path::Path;

use keelet_host::block::superblocks::Trace;
use keelet_host::block::{devices, superblocks};
use keelet_host::blocking;
use serde::{Deserialize, Serialize};
use tracing::info;
use uuid::Uuid;

use super::points;
use super::site::{Site, Traits};
use crate::volume::spec::Request;
use crate::volume::stats::Meter;
use crate::volume::{Error, record};

pub const STILL_READ_ONLY: &str = "it is read-only on this node, until the pods that have it so have gone";
const BLKID_FOUND_NOTHING: i32 = 2;
const FSCK_LEFT_ERRORS: i32 = 4;

/// Stored before mkfs starts and removed before the first mount, so whatever has this UUID holds no data.
#[derive(Deserialize, Serialize)]
struct Format {
    uuid: String,
}

/// What blkid knows.
#[derive(Debug, Default)]
struct Signature {
    kind: Option<String>,
    is_filesystem: bool,
    uuid: Option<Uuid>,
    partition_table: Option<String>,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Format,
    Use(String),
    Refuse(String),
}

/// Mounts the site's device for the node.
pub async fn mount(site: &Site, fs_type: &str, request: &Request) -> Result<(), Error> {
    let device = &site.device;
    let fs_type = if fs_type.is_empty() { "ext4" } else { fs_type };
    if !fs_type.chars().all(|c| c.is_ascii_alphanumeric()) {
        return Err(Error::Invalid(format!("fsType {fs_type:?} is not the name of a filesystem")));
    }
    points::at(device, |device| devices::number(device).and_then(|_| devices::ensure_idle(device))).await?;
    let read_only =
        request.read_only || (request.tolerates_read_only() && points::at(device, devices::is_read_only).await?);
    let refuse = |problem: &str| Err(Error::Invalid(format!("{} {problem}", device.display())));
    match examine(site).await? {
        Verdict::Refuse(problem) => return refuse(&problem),
        Verdict::Format if read_only => return refuse("has no filesystem, and a read-only volume gets none"),
        Verdict::Format => format(site, fs_type).await?,
        Verdict::Use(found) if !is_same_family(&found, fs_type) => {
            return refuse(&format!("holds {found}, not {fs_type}; correct the volume's fsType"));
        }
        Verdict::Use(_) if read_only => {}
        Verdict::Use(_) => check(site).await?,
    }
    let intent = site.file("format");
    blocking(move || record::remove_durably(&intent)).await?;
    let options = points::with_mode(request.labelled_options(), read_only);
    Ok(points::mount(&site.lease, device, &site.node_dir(), fs_type, &options).await?)
}

/// Gives a pod the node's mount.
pub(super) async fn bind(site: &Site, request: &Request) -> Result<Traits, Error> {
    let source = site.node_dir();
    let dir = site.seat_path(&request.seat());
    match points::mount_at(&source).await? {
        _ if points::mount_at(&dir).await?.is_some() => {}
        // The pod would write to the node's own disk.
        None => return Err(Error::Invalid(format!("nothing is mounted on {}", source.display()))),
        Some(mount) if mount.read_only && !request.read_only => return Err(Error::Invalid(STILL_READ_ONLY.into())),
        Some(_) => {}
    }
    points::bind(&site.lease, &source, &dir, &points::with_mode(Vec::new(), request.read_only)).await?;
    Ok(Traits { takes_group: true, takes_label: true, meter: Meter::Filesystem })
}

/// Makes the filesystem that is mounted on `dir`, if any, fill its device.
pub async fn grow(site: &Site, dir: &Path) -> Result<(), Error> {
    let Some(mount) = points::mount_at(dir).await? else { return Ok(()) };
    let tool = match mount.fs_type.as_str() {
        "ext3" | "ext4" => site.lease.tool("resize2fs").arg(&mount.source),
        "xfs" => site.lease.tool("xfs_growfs").arg("-d").arg(dir),
        "btrfs" => site.lease.tool("btrfs").args(["filesystem", "resize", "max"]).arg(dir),
        other => return Err(Error::Invalid(format!("keelet cannot grow {other}"))),
    };
    Ok(tool.run().await.map(drop)?)
}

async fn examine(site: &Site) -> Result<Verdict, Error> {
    let intent = site.file("format");
    let intent = blocking(move || record::load::<Format>(&intent)).await?.and_then(|format| format.uuid.parse().ok());
    let blkid = site.lease.tool("blkid").args(["--probe", "--output=export", "--"]).arg(&site.device);
    let signature = Signature::parse(&blkid.outcome().await?.expect(&[0, BLKID_FOUND_NOTHING])?);
    // blkid finds nothing on a device that it cannot read, too. Our own search fails on such a one.
    let is_in_doubt = signature.kind.is_none() || intent.is_some();
    let traces = if is_in_doubt { points::at(&site.device, superblocks::search).await? } else { Vec::new() };
    Ok(judge(signature, &traces, intent))
}

fn judge(signature: Signature, traces: &[Trace], intent: Option<Uuid>) -> Verdict {
    let foreign = traces.iter().find(|trace| Some(trace.uuid) != intent);
    let is_own_draft =
        intent.is_some() && signature.uuid == intent && foreign.is_none() && traces.iter().any(|trace| trace.is_unused);
    let remedy = "so it is not formatted; if its data is of no value, make a filesystem on it yourself";
    match (signature.kind, signature.partition_table, foreign) {
        (Some(_), None, _) if is_own_draft => Verdict::Format,
        (Some(kind), ..) if signature.is_filesystem => Verdict::Use(kind),
        (Some(kind), ..) => Verdict::Refuse(format!("holds {kind}, {remedy}")),
        (_, Some(table), _) => Verdict::Refuse(format!("has a {table} partition table, {remedy}")),
        (.., Some(Trace { kind, offset, .. })) => {
            Verdict::Refuse(format!("looks damaged: it has no signature, but {kind} at byte {offset}, {remedy}"))
        }
        (None, None, None) => Verdict::Format,
    }
}

async fn format(site: &Site, fs_type: &str) -> Result<(), Error> {
    // A repeat keeps its UUID, or a second interruption would leave traces of two.
    let intent = site.file("format");
    let Format { uuid } = blocking(move || {
        let fresh = || Format {
            uuid: uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid().to_string(),
        };
        let format = record::load(&intent)?.unwrap_or_else(fresh);
        record::save(&intent, &format).map(|()| format)
    })
    .await?;
    info!(device = %site.device.display(), fs_type, uuid, "formatting a blank device");
    let mkfs = site.lease.tool(format!("mkfs.{fs_type}"));
    let mkfs = match fs_type {
        "ext2" | "ext3" | "ext4" => mkfs.args(["-F", "-m0", "-U", &uuid]),
        "xfs" => mkfs.args(["-f", "-m", &format!("uuid={uuid}")]),
        _ => mkfs,
    };
    Ok(mkfs.arg(&site.device).run().await.map(drop)?)
}

async fn check(site: &Site) -> Result<(), Error> {
    let outcome = site.lease.tool("fsck").arg("-a").arg(&site.device).outcome().await?;
    if outcome.code.is_none_or(|code| code & FSCK_LEFT_ERRORS != 0) {
        let repair = |error| Error::Invalid(format!("{} needs a repair by hand: {error}", site.device.display()));
        outcome.expect(&[]).map_err(repair)?;
    }
    Ok(())
}

/// One driver mounts all versions of ext, and others have a version in their name.
fn is_same_family(found: &str, wanted: &str) -> bool {
    found.trim_end_matches(char::is_numeric) == wanted.trim_end_matches(char::is_numeric)
}

impl Signature {
    fn parse(export: &str) -> Self {
        let value = |key: &str| export.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        Self {
            kind: value("TYPE").map(String::from),
            is_filesystem: value("USAGE") == Some("filesystem"),
            uuid: value("UUID").and_then(|uuid| uuid.parse().ok()),
            partition_table: value("PTTYPE").map(String::from),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blank_device_or_our_own_unused_draft_is_formatted() {
        let own = Uuid::from_u128(1);
        let other = Uuid::from_u128(2);
        let trace = |uuid, is_unused| Trace { kind: "a copy", offset: 0, uuid, is_unused };
        let ext4 = |uuid| format!("TYPE=ext4\nUSAGE=filesystem\nUUID={uuid}");
        let verdict = |export: &str, traces: &[Trace], intent| match judge(Signature::parse(export), traces, intent) {
            Verdict::Format => "format",
            Verdict::Use(_) => "use",
            Verdict::Refuse(_) => "refuse",
        };
        assert_eq!(verdict("", &[], None), "format");
        assert_eq!(verdict("PART_ENTRY_TYPE=0x83\nPART_ENTRY_UUID=1", &[], None), "format");
        assert_eq!(verdict("", &[trace(own, false)], Some(own)), "format");
        assert_eq!(verdict(&ext4(own), &[trace(own, true)], Some(own)), "format");
        // Another node has mounted it since, or has made its own.
        assert_eq!(verdict(&ext4(own), &[trace(own, false)], Some(own)), "use");
        assert_eq!(verdict(&ext4(other), &[trace(other, true)], Some(own)), "use");
        assert_eq!(verdict(&ext4(own), &[trace(own, true)], None), "use");
        assert_eq!(verdict("", &[trace(own, false)], None), "refuse");
        assert_eq!(verdict("", &[trace(own, false), trace(other, false)], Some(own)), "refuse");
        for export in ["TYPE=crypto_LUKS\nUSAGE=crypto", "TYPE=LVM2_member\nUSAGE=raid", "TYPE=swap", "PTTYPE=gpt"] {
            assert_eq!(verdict(export, &[], Some(own)), "refuse", "{export}");
        }
    }
}
