//! The SCSI disks of a Fibre Channel LUN, one for each path: finding, rescanning and deleting them.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keelet_host::block::devices;
use keelet_host::files::names_in;
use keelet_host::mounts::namespace::on_host;
use keelet_host::{IoContext, blocking, if_present};
use keelet_model::FcVolumeSource;

use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::util::mount_util;
use crate::volume::plugins::util::multipath::{self, poll};

const BLOCK: &str = "/sys/block";
/// After a scan, udev needs a moment to make a disk's links.
const LINK_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the LUN's multipath device, or its disk if it has only one path.
pub async fn find_device(context: &VolumeContext, source: &FcVolumeSource) -> io::Result<PathBuf> {
    let present = disks_of(source).await?;
    if let Some(disk) = multipath::disk_used_directly(context, &present).await? {
        return Ok(Path::new("/dev").join(disk));
    }
    if multipath::find_over_disks(&present).await?.is_empty() {
        let lun = source.lun_of_targets();
        blocking(move || scan_hosts(lun)).await?;
        // Without this wait, the link of the first path could be taken for that of the only one.
        context.tool_lock.tool("udevadm").args(["settle", "--timeout=10"]).outcome().await.ok();
    }
    let found = poll(LINK_TIMEOUT, || async { Ok(Some(disks_of(source).await?).filter(|disks| !disks.is_empty())) });
    let disks =
        found.await?.ok_or_else(|| io::Error::other("no fc disk found; check the zoning and the LUN's masking"))?;
    let multipaths = multipath::await_over_disks(&disks).await?;
    match (&multipaths[..], &disks[..]) {
        ([multipath], _) => Ok(multipath.device.clone()),
        ([], [disk]) => Ok(Path::new("/dev").join(disk)),
        ([], [first, ..]) => multipath::add_path(&context.tool_lock, first).await.map(|made| made.device).map_err(|error| {
            io::Error::other(format!("a LUN with several paths needs a multipath device: {error}; run multipathd and keep the LUN off its blacklist"))
        }),
        _ => Err(io::Error::other(format!("the disks {} are not all paths of one LUN", disks.join(", ")))),
    }
}

/// Records the multipath device, by which it is found again once it has lost every path.
pub async fn record_use(context: &mut VolumeContext, source: &FcVolumeSource) -> io::Result<()> {
    let Some(multipath) = multipath::find_over_disks(&disks_of(source).await?).await?.pop() else { return Ok(()) };
    let uuid = multipath::uuid(&multipath).await?;
    context.update_record(|plugin_data| plugin_data.multipath_uuid = Some(uuid)).await
}

/// Makes the node notice that the LUN has grown.
pub async fn rescan(context: &VolumeContext, source: &FcVolumeSource) -> io::Result<()> {
    let disks = disks_of(source).await?;
    let paths = disks.clone();
    blocking(move || paths.iter().try_for_each(|disk| write_attribute(disk, "rescan"))).await?;
    multipath::resize_over_disks(&context.tool_lock, &disks).await
}

/// Unmounts the global mount, and deletes the LUN's disks. One that stayed would be taken for whichever volume gets this
/// LUN's number next. Nothing is deleted while it is in use.
pub async fn detach(context: &VolumeContext, source: &FcVolumeSource) -> io::Result<()> {
    let dir = context.global_dir();
    if !mount_util::exists(&dir).await? {
        return Ok(());
    }
    let pathless = multipath::stop_waiting_for_paths(context).await?;
    mount_util::unmount(&dir).await?;
    let delete = async {
        let disks = disks_of(source).await?;
        for multipath in multipath::find_over_disks(&disks).await?.iter().chain(&pathless) {
            multipath::flush(&context.tool_lock, multipath).await?;
        }
        on_host(move || {
            disks.iter().try_for_each(|disk| devices::ensure_idle(&Path::new("/dev").join(disk)))?;
            disks.iter().try_for_each(|disk| write_attribute(disk, "delete"))
        })
        .await
    };
    if let Err(error) = delete.await {
        mount_util::unmount_in_other_namespaces(&dir).await?;
        return Err(error);
    }
    mount_util::remove_empty(&dir).await
}

/// Returns the disks that the node has of the LUN, such as `sda`, with the other paths of their multipath device.
async fn disks_of(source: &FcVolumeSource) -> io::Result<Vec<String>> {
    let source = source.clone();
    on_host(move || {
        let dir = Path::new(if source.lun_of_targets().is_some() { "/dev/disk/by-path" } else { "/dev/disk/by-id" });
        let mut disks = disks_with_wwid(&source)?;
        for link in names_in(dir)?.into_iter().filter(|name| is_link_of(&source, name)) {
            let Some(device) = if_present(dir.join(link).canonicalize())? else { continue };
            let device = devices::multipath_device_of(&name_of(&device))?.map_or(device, |multipath| multipath.device);
            let paths = names_in(&Path::new(BLOCK).join(name_of(&device)).join("slaves"))?;
            disks.extend(if name_of(&device).starts_with("dm-") { paths } else { vec![name_of(&device)] });
        }
        Ok(disks.into_iter().collect())
    })
    .await
}

/// Asks the kernel for the disks that have one of the volume's WWIDs. udev has one link for a WWID, which shows a single
/// path until multipathd has taken the LUN, and none for a moment after it has let go.
fn disks_with_wwid(source: &FcVolumeSource) -> io::Result<BTreeSet<String>> {
    if source.lun_of_targets().is_some() {
        return Ok(BTreeSet::new());
    }
    let is_listed = |disk: &String| {
        let wwid = devices::attribute(&Path::new(BLOCK).join(disk), "device/wwid");
        wwid.is_ok_and(|wwid| has_wwid(source, &wwid))
    };
    Ok(names_in(BLOCK.as_ref())?.into_iter().filter(is_listed).collect())
}

/// The kernel writes the type of an identifier as a word. A volume has it as a digit, as `scsi_id` prints it.
fn has_wwid(source: &FcVolumeSource, kernel_wwid: &str) -> bool {
    let wwid = match kernel_wwid.split_once('.') {
        Some(("t10", id)) => format!("1{}", id.split_whitespace().collect::<Vec<_>>().join("_")),
        Some(("eui", id)) => format!("2{id}"),
        Some(("naa", id)) => format!("3{id}"),
        _ => return false,
    };
    source.wwids.iter().any(|listed| listed.replace(' ', "_") == wwid)
}

fn name_of(device: &Path) -> String {
    device.file_name().unwrap_or_default().to_string_lossy().into()
}

/// Whether udev's link of this name leads to the whole of the LUN.
fn is_link_of(source: &FcVolumeSource, link: &str) -> bool {
    let Some(lun) = source.lun_of_targets() else {
        return source.wwids.iter().any(|wwid| link == format!("scsi-{}", wwid.replace(' ', "_")));
    };
    source.target_wwns.iter().any(|wwn| {
        let adapter = link.strip_suffix(&format!("fc-0x{}-lun-{lun}", wwn.to_ascii_lowercase()));
        adapter.is_some_and(|adapter| adapter.is_empty() || adapter.ends_with('-'))
    })
}

/// Has the adapters look for new LUNs. iSCSI sessions are left out, since they must have only the LUNs that were asked for.
fn scan_hosts(lun: Option<u32>) -> io::Result<()> {
    let hosts = Path::new("/sys/class/scsi_host");
    let wanted = format!("- - {}", lun.map_or("-".into(), |lun| lun.to_string()));
    for host in names_in(hosts)?.into_iter().filter(|host| !Path::new("/sys/class/iscsi_host").join(host).exists()) {
        // Some adapters cannot scan, and the LUN is not behind those.
        std::fs::write(hosts.join(host).join("scan"), &wanted).ok();
    }
    Ok(())
}

fn write_attribute(disk: &str, action: &str) -> io::Result<()> {
    let path = Path::new(BLOCK).join(disk).join("device").join(action);
    if path.exists() { std::fs::write(&path, "1").on("write", path) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wwid_is_recognised_as_the_kernel_writes_it() {
        let wwids = ["3600a0980383037", "20024f4005400", "1IET 00010001"].map(String::from).into();
        let source = FcVolumeSource { wwids, ..FcVolumeSource::default() };
        for listed in ["naa.600a0980383037", "eui.0024f4005400", "t10.IET     00010001"] {
            assert!(has_wwid(&source, listed), "{listed}");
        }
        for other in ["naa.600a098038303", "eui.600a0980383037", "3600a0980383037", ""] {
            assert!(!has_wwid(&source, other), "{other}");
        }
    }

    #[test]
    fn a_link_names_the_whole_lun_and_no_other() {
        let source = FcVolumeSource { target_wwns: vec!["500A".into()], lun: Some(1), ..FcVolumeSource::default() };
        for (link, is_wanted) in [
            ("pci-0000:41:00.0-fc-0x500a-lun-1", true),
            ("fc-0x500a-lun-1", true),
            ("pci-0000:41:00.0-fc-0x500a-lun-10", false),
            ("pci-0000:41:00.0-fc-0x500a-lun-1-part1", false),
            ("pci-0000:41:00.0-fc-0x1500a-lun-1", false),
        ] {
            assert_eq!(is_link_of(&source, link), is_wanted, "{link}");
        }
    }
}
