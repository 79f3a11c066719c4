//! Makes, checks, mounts and resizes filesystems on block devices.

use std::io;
use std::path::{Path, PathBuf};

use keelet_host::block::superblocks::DiskSignature;
use keelet_host::block::{devices, superblocks};
use keelet_host::blocking;
use serde::{Deserialize, Serialize};
use tracing::info;
use uuid::Uuid;

use super::mount_util;
use crate::volume::error::{Conflict, Error};
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::{MetricsProvider, MountAttributes};
use crate::volume::plugins::context::VolumeContext;
use crate::volume::record;

const BLKID_FOUND_NOTHING: i32 = 2;
const FSCK_LEFT_ERRORS: i32 = 4;

const NOT_FORMATTED: &str = "so it is not formatted; if its data is of no value, make a filesystem on it yourself";

#[derive(Debug, thiserror::Error)]
enum FilesystemError {
    #[error("{} {problem}", device.display())]
    Unusable { device: PathBuf, problem: DeviceProblem },
    #[error("{} needs a repair by hand: {cause}", device.display())]
    NeedsRepair { device: PathBuf, cause: io::Error },
    #[error("keelet cannot grow {0}")]
    CannotResize(String),
}

impl From<FilesystemError> for Error {
    fn from(error: FilesystemError) -> Self {
        Self::Plugin(Box::new(error))
    }
}

/// Why a device is neither mounted nor formatted.
#[derive(Debug, PartialEq, thiserror::Error)]
enum DeviceProblem {
    #[error("has no filesystem, and a read-only volume gets none")]
    BlankAndReadOnly,
    #[error("holds {found}, not {wanted}; correct the volume's fsType")]
    OtherFilesystem { found: String, wanted: String },
    #[error("holds {0}, {NOT_FORMATTED}")]
    OtherContent(String),
    #[error("has a {0} partition table, {NOT_FORMATTED}")]
    PartitionTable(String),
    #[error("looks damaged: it has no signature, but {kind} at byte {offset}, {NOT_FORMATTED}")]
    Damaged { kind: &'static str, offset: u64 },
}

/// This is stored before mkfs starts and removed before the first mount, so a filesystem with this UUID holds no data.
#[derive(Deserialize, Serialize)]
struct FormatIntent {
    uuid: String,
}

/// What blkid reports of a device.
#[derive(Debug, Default)]
struct Signature {
    kind: Option<String>,
    is_filesystem: bool,
    uuid: Option<Uuid>,
    partition_table: Option<String>,
}

#[derive(Debug, PartialEq)]
enum FormatDecision {
    Format,
    Use(String),
    Refuse(DeviceProblem),
}

/// Makes the global mount of the context's device. A blank device is formatted first, and any other is checked if it is
/// to be writable.
pub async fn format_and_mount(context: &VolumeContext, fs_type: &str, request: &MountRequest) -> Result<(), Error> {
    let device = &context.device;
    let fs_type = if fs_type.is_empty() { "ext4" } else { fs_type };
    if !fs_type.chars().all(|c| c.is_ascii_alphanumeric()) {
        return Err(Error::Invalid(format!("fsType {fs_type:?} is not the name of a filesystem")));
    }
    mount_util::with_path(device, |device| devices::number(device).and_then(|_| devices::ensure_idle(device))).await?;
    let read_only = request.read_only
        || (request.tolerates_read_only() && mount_util::with_path(device, devices::is_read_only).await?);
    let refuse = |problem| Err(FilesystemError::Unusable { device: device.clone(), problem }.into());
    match probe(context).await? {
        FormatDecision::Refuse(problem) => return refuse(problem),
        FormatDecision::Format if read_only => return refuse(DeviceProblem::BlankAndReadOnly),
        FormatDecision::Format => format(context, fs_type).await?,
        FormatDecision::Use(found) if !is_same_family(&found, fs_type) => {
            return refuse(DeviceProblem::OtherFilesystem { found, wanted: fs_type.into() });
        }
        FormatDecision::Use(_) if read_only => {}
        FormatDecision::Use(_) => fsck(context).await?,
    }
    let intent = context.record_path("format");
    blocking(move || record::remove_durably(&intent)).await?;
    let options = mount_util::with_read_only(request.mount_options_with_label(), read_only);
    Ok(mount_util::mount(&context.tool_lock, device, &context.global_dir(), fs_type, &options).await?)
}

/// Binds the global mount into a pod's directory.
pub async fn bind_for_pod(context: &VolumeContext, request: &MountRequest) -> Result<MountAttributes, Error> {
    let source = context.global_dir();
    let dir = context.pod_path(&request.pod_volume());
    match mount_util::mount_at(&source).await? {
        _ if mount_util::mount_at(&dir).await?.is_some() => {}
        // Without the global mount, the pod would write to the node's own disk.
        None => return Err(Error::NotMounted(source)),
        Some(mount) if mount.read_only && !request.read_only => return Err(Conflict::ReadOnly.into()),
        Some(_) => {}
    }
    mount_util::bind(&context.tool_lock, &source, &dir, &mount_util::with_read_only(Vec::new(), request.read_only))
        .await?;
    Ok(MountAttributes { applies_fs_group: true, allows_relabel: true, metrics_provider: MetricsProvider::StatFs })
}

/// Makes the filesystem that is mounted on `dir`, if any, fill its device.
pub async fn resize(context: &VolumeContext, dir: &Path) -> Result<(), Error> {
    let Some(mount) = mount_util::mount_at(dir).await? else { return Ok(()) };
    let tool = match mount.fs_type.as_str() {
        "ext3" | "ext4" => context.tool_lock.tool("resize2fs").arg(&mount.source),
        "xfs" => context.tool_lock.tool("xfs_growfs").arg("-d").arg(dir),
        "btrfs" => context.tool_lock.tool("btrfs").args(["filesystem", "resize", "max"]).arg(dir),
        other => return Err(FilesystemError::CannotResize(other.into()).into()),
    };
    Ok(tool.run().await.map(drop)?)
}

async fn probe(context: &VolumeContext) -> Result<FormatDecision, Error> {
    let intent = context.record_path("format");
    let intent =
        blocking(move || record::load::<FormatIntent>(&intent)).await?.and_then(|format| format.uuid.parse().ok());
    let blkid = context.tool_lock.tool("blkid").args(["--probe", "--output=export", "--"]).arg(&context.device);
    let signature = Signature::parse(&blkid.outcome().await?.require_exit_code(&[0, BLKID_FOUND_NOTHING])?);
    // blkid also finds nothing on a device that it cannot read. keelet's own search fails on such a device.
    let is_in_doubt = signature.kind.is_none() || intent.is_some();
    let traces =
        if is_in_doubt { mount_util::with_path(&context.device, superblocks::search).await? } else { Vec::new() };
    Ok(decide(signature, &traces, intent))
}

fn decide(signature: Signature, traces: &[DiskSignature], intent: Option<Uuid>) -> FormatDecision {
    let foreign = traces.iter().find(|trace| Some(trace.uuid) != intent);
    let is_own_unfinished_format =
        intent.is_some() && signature.uuid == intent && foreign.is_none() && traces.iter().any(|trace| trace.is_unused);
    match (signature.kind, signature.partition_table, foreign) {
        (Some(_), None, _) if is_own_unfinished_format => FormatDecision::Format,
        (Some(kind), ..) if signature.is_filesystem => FormatDecision::Use(kind),
        (Some(kind), ..) => FormatDecision::Refuse(DeviceProblem::OtherContent(kind)),
        (_, Some(table), _) => FormatDecision::Refuse(DeviceProblem::PartitionTable(table)),
        (.., Some(DiskSignature { kind, offset, .. })) => {
            FormatDecision::Refuse(DeviceProblem::Damaged { kind, offset: *offset })
        }
        (None, None, None) => FormatDecision::Format,
    }
}

async fn format(context: &VolumeContext, fs_type: &str) -> Result<(), Error> {
    // A repeated mkfs keeps its UUID, because a second interruption would otherwise leave traces of two.
    let intent = context.record_path("format");
    let FormatIntent { uuid } = blocking(move || {
        let fresh = || FormatIntent {
            uuid: uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid().to_string(),
        };
        let format = record::load(&intent)?.unwrap_or_else(fresh);
        record::save(&intent, &format).map(|()| format)
    })
    .await?;
    info!(device = %context.device.display(), fs_type, uuid, "formatting a blank device");
    let mkfs = context.tool_lock.tool(format!("mkfs.{fs_type}"));
    let mkfs = match fs_type {
        "ext2" | "ext3" | "ext4" => mkfs.args(["-F", "-m0", "-U", &uuid]),
        "xfs" => mkfs.args(["-f", "-m", &format!("uuid={uuid}")]),
        _ => mkfs,
    };
    Ok(mkfs.arg(&context.device).run().await.map(drop)?)
}

async fn fsck(context: &VolumeContext) -> Result<(), Error> {
    let outcome = context.tool_lock.tool("fsck").arg("-a").arg(&context.device).outcome().await?;
    if outcome.code.is_none_or(|code| code & FSCK_LEFT_ERRORS != 0) {
        let repair = |cause| FilesystemError::NeedsRepair { device: context.device.clone(), cause };
        outcome.require_exit_code(&[]).map_err(repair)?;
    }
    Ok(())
}

/// Ignores the version in a filesystem's name. One driver mounts all versions of ext, and other types also have one.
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
    fn only_a_blank_device_or_our_own_unfinished_filesystem_is_formatted() {
        let own = Uuid::from_u128(1);
        let other = Uuid::from_u128(2);
        let trace = |uuid, is_unused| DiskSignature { kind: "a copy", offset: 0, uuid, is_unused };
        let ext4 = |uuid| format!("TYPE=ext4\nUSAGE=filesystem\nUUID={uuid}");
        let decision =
            |export: &str, traces: &[DiskSignature], intent| match decide(Signature::parse(export), traces, intent) {
                FormatDecision::Format => "format",
                FormatDecision::Use(_) => "use",
                FormatDecision::Refuse(_) => "refuse",
            };
        assert_eq!(decision("", &[], None), "format");
        assert_eq!(decision("PART_ENTRY_TYPE=0x83\nPART_ENTRY_UUID=1", &[], None), "format");
        assert_eq!(decision("", &[trace(own, false)], Some(own)), "format");
        assert_eq!(decision(&ext4(own), &[trace(own, true)], Some(own)), "format");
        // Another node has mounted it since, or has made its own.
        assert_eq!(decision(&ext4(own), &[trace(own, false)], Some(own)), "use");
        assert_eq!(decision(&ext4(other), &[trace(other, true)], Some(own)), "use");
        assert_eq!(decision(&ext4(own), &[trace(own, true)], None), "use");
        assert_eq!(decision("", &[trace(own, false)], None), "refuse");
        assert_eq!(decision("", &[trace(own, false), trace(other, false)], Some(own)), "refuse");
        for export in ["TYPE=crypto_LUKS\nUSAGE=crypto", "TYPE=LVM2_member\nUSAGE=raid", "TYPE=swap", "PTTYPE=gpt"] {
            assert_eq!(decision(export, &[], Some(own)), "refuse", "{export}");
        }
    }
}
