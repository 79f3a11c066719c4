//! Finds, makes and removes the multipath device over a LUN's disks.

use std::io;
use std::path::Path;
use std::time::Duration;

use keelet_host::block::devices;
use keelet_host::block::devices::{MultipathDevice, attribute};
use keelet_host::files::names_in;
use keelet_host::mounts::namespace::on_host;
use keelet_host::process::tool::ToolLockFile;
use keelet_host::{blocking, if_present};
use tokio::time::{Instant, sleep};

const BLOCK: &str = "/sys/block";
/// multipathd can take a disk only after udev has looked at it.
const ADD_PATH_TIMEOUT: Duration = Duration::from_secs(20);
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

/// Returns the device's UUID. Unlike its name and number, that cannot pass to another LUN.
pub async fn uuid(multipath: &MultipathDevice) -> io::Result<String> {
    let dir = Path::new(BLOCK).join(multipath.device.file_name().unwrap_or_default());
    blocking(move || attribute(&dir, "dm/uuid")).await
}

/// Returns the device with this UUID, but only if all of its disks have vanished.
pub async fn without_paths(uuid: &str) -> io::Result<Option<MultipathDevice>> {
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
