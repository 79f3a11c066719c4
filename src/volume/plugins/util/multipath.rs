//! Finds, makes and removes the multipath device over a LUN's disks.

use std::io;
use std::path::Path;
use std::time::Duration;

use keelet_host::block::devices;
use keelet_host::block::devices::{MultipathDevice, attribute};
use keelet_host::files::names_in;
use keelet_host::mounts::namespace::on_host;
use keelet_host::process::tool::ToolLockFile;
use keelet_host::{blocking, if_present, mounts};
use tokio::time::{Instant, sleep};

use super::mount_util;
use crate::volume::plugins::context::VolumeContext;

const BLOCK: &str = "/sys/block";
/// multipathd can take a disk only after udev has looked at it.
const ADD_PATH_TIMEOUT: Duration = Duration::from_secs(20);
/// How long to wait for a multipath device, which multipathd may make even for a LUN with one path.
const MULTIPATH_GRACE: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Returns the multipath devices that these disks, such as `sda`, are paths of.
pub async fn find_over_disks(disks: &[String]) -> io::Result<Vec<MultipathDevice>> {
    let disks = disks.to_vec();
    let mut found: Vec<_> = blocking(move || {
        disks.iter().filter_map(|disk| devices::multipath_device_of(disk).transpose()).collect::<io::Result<_>>()
    })
    .await?;
    found.dedup();
    Ok(found)
}

/// As [`find_over_disks`], after giving multipathd a moment to take disks that are new.
pub async fn await_over_disks(disks: &[String]) -> io::Result<Vec<MultipathDevice>> {
    let has_multipathd = mount_util::exists("/run/multipathd.pid".as_ref()).await?;
    let timeout = if has_multipathd { MULTIPATH_GRACE } else { Duration::ZERO };
    let look = || async { Ok(Some(find_over_disks(disks).await?).filter(|found| !found.is_empty())) };
    Ok(poll(timeout, look).await?.unwrap_or_default())
}

/// Returns the device that the disk is a path of, and has multipathd make one if need be.
/// Under its default `find_multipaths`, it does not do so by itself for a LUN that is new or has only one path.
pub async fn add_path(tool_lock: &ToolLockFile, disk: &str) -> io::Result<MultipathDevice> {
    let disks = [disk.to_owned()];
    let end = Instant::now() + ADD_PATH_TIMEOUT;
    loop {
        if let Some(multipath) = find_over_disks(&disks).await?.pop() {
            return Ok(multipath);
        }
        let asked = async {
            tool_lock.tool("multipath").arg("-a").arg(Path::new("/dev").join(disk)).run().await?;
            tool_lock.tool("multipathd").args(["add", "path", disk]).run().await
        };
        let outcome = asked.await;
        if let Some(multipath) = find_over_disks(&disks).await?.pop() {
            return Ok(multipath);
        }
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound || Instant::now() > end => return Err(error),
            Ok(_) if Instant::now() > end => return Err(io::Error::other(format!("multipathd does not take {disk}"))),
            _ => sleep(RETRY_DELAY).await,
        }
    }
}

/// Gives the multipath devices over these disks the size that the disks have now.
pub async fn resize_over_disks(tool_lock: &ToolLockFile, disks: &[String]) -> io::Result<()> {
    for MultipathDevice { name, .. } in find_over_disks(disks).await? {
        tool_lock.tool("multipathd").args(["resize", "map", &name]).run().await?;
    }
    Ok(())
}

/// Returns the device's UUID. Unlike its name and number, that cannot pass to another LUN.
pub async fn uuid(multipath: &MultipathDevice) -> io::Result<String> {
    let dir = Path::new(BLOCK).join(multipath.device.file_name().unwrap_or_default());
    blocking(move || attribute(&dir, "dm/uuid")).await
}

/// Returns the volume's device if it has lost every path, and makes its I/O fail. Unmounting would otherwise wait for ever
/// for a path, which nothing adds once the pods have gone.
pub async fn stop_waiting_for_paths(context: &VolumeContext) -> io::Result<Option<MultipathDevice>> {
    let Some(uuid) = &context.record.plugin_data.multipath_uuid else { return Ok(None) };
    let pathless = without_paths(uuid).await?;
    if let Some(MultipathDevice { name, .. }) = &pathless {
        context.tool_lock.tool("multipathd").args(["disablequeueing", "map", name]).outcome().await?;
    }
    Ok(pathless)
}

/// Returns the device with this UUID, but only if all of its disks have vanished.
async fn without_paths(uuid: &str) -> io::Result<Option<MultipathDevice>> {
    let uuid = uuid.to_owned();
    blocking(move || {
        let block = Path::new(BLOCK);
        let has_uuid = |name: &String| attribute(&block.join(name), "dm/uuid").is_ok_and(|found| found == uuid);
        let Some(name) = names_in(block)?.into_iter().find(has_uuid) else { return Ok(None) };
        let dir = block.join(&name);
        if names_in(&dir.join("slaves"))?.iter().any(|disk| block.join(disk).exists()) {
            return Ok(None);
        }
        Ok(if_present(attribute(&dir, "dm/name"))?
            .map(|map| MultipathDevice { name: map, device: Path::new("/dev").join(name) }))
    })
    .await
}

/// Removes the device, with the maps that kpartx has made of its partitions. Fails if any of them is in use.
pub async fn flush(tool_lock: &ToolLockFile, multipath: &MultipathDevice) -> io::Result<()> {
    let device = multipath.device.clone();
    on_host(move || {
        let block = Path::new(BLOCK);
        let holders = names_in(&block.join(device.file_name().unwrap_or_default()).join("holders"))?;
        let is_partition =
            |name: &String| attribute(&block.join(name), "dm/uuid").is_ok_and(|it| it.starts_with("part"));
        // Partition maps make the device itself look busy.
        match !holders.is_empty() && holders.iter().all(is_partition) {
            true => holders.iter().try_for_each(|partition| devices::ensure_idle(&Path::new("/dev").join(partition))),
            false => devices::ensure_idle(&device),
        }
    })
    .await?;
    tool_lock.tool("multipath").args(["-f", &multipath.name]).run().await.map(drop)
}

/// Returns the disk that pods use directly, in place of a multipath device. It cannot be exchanged while they run.
pub async fn disk_used_directly(context: &VolumeContext, disks: &[String]) -> io::Result<Option<String>> {
    let dir = context.global_dir();
    let is_block = context.record.spec.is_block;
    let disks = disks.to_vec();
    on_host(move || {
        let used: Vec<_> = match is_block {
            true => names_in(&dir)?.iter().map(|handle| dir.join(handle)).collect(),
            false => mounts::at(&dir)?.map(|mount| mount.source).into_iter().collect(),
        };
        let numbers: Vec<_> = used.iter().flat_map(|device| devices::number(device)).collect();
        let is_used =
            |disk: &String| devices::number(&Path::new("/dev").join(disk)).is_ok_and(|it| numbers.contains(&it));
        Ok(disks.into_iter().find(is_used))
    })
    .await
}

/// Calls `look` until it finds something or the time is up. The kernel and multipathd announce new devices only to
/// udev.
pub async fn poll<T, F>(timeout: Duration, look: impl Fn() -> F) -> io::Result<Option<T>>
where
    F: Future<Output = io::Result<Option<T>>>,
{
    let end = Instant::now() + timeout;
    loop {
        match look().await? {
            None if Instant::now() < end => sleep(POLL_PERIOD).await,
            found => return Ok(found),
        }
    }
}
