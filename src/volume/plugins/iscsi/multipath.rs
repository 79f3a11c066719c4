//! The multipath device over a LUN's disks.

use std::io;
use std::path::Path;
use std::time::Duration;

use keelet_host::block::devices;
use keelet_host::block::devices::{Multipath, attribute};
use keelet_host::files::names_in;
use keelet_host::mounts::namespace::on_host;
use keelet_host::process::tool::Lease;
use keelet_host::{blocking, if_present};
use tokio::time::{Instant, sleep};

const BLOCK: &str = "/sys/block";
/// multipathd can take a disk only after udev has looked at it.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_secs(1);

/// The devices that these disks, such as `sda`, are paths of.
pub async fn over(disks: &[String]) -> io::Result<Vec<Multipath>> {
    let disks = disks.to_vec();
    let mut found: Vec<_> = blocking(move || {
        disks.iter().filter_map(|disk| devices::multipath_over(disk).transpose()).collect::<io::Result<_>>()
    })
    .await?;
    found.dedup();
    Ok(found)
}

/// Returns the device that the disk is a path of, and has multipathd make one if need be.
/// Under its default `find_multipaths`, it does not do so by itself for a LUN that is new or has only one path.
pub async fn add_path(lease: &Lease, disk: &str) -> io::Result<Multipath> {
    let disks = [disk.to_owned()];
    let end = Instant::now() + PATIENCE;
    loop {
        if let Some(multipath) = over(&disks).await?.pop() {
            return Ok(multipath);
        }
        let asked = async {
            lease.tool("multipath").arg("-a").arg(Path::new("/dev").join(disk)).run().await?;
            lease.tool("multipathd").args(["add", "path", disk]).run().await
        };
        let outcome = asked.await;
        if let Some(multipath) = over(&disks).await?.pop() {
            return Ok(multipath);
        }
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound || Instant::now() > end => return Err(error),
            Ok(_) if Instant::now() > end => return Err(io::Error::other(format!("multipathd does not take {disk}"))),
            _ => sleep(RETRY).await,
        }
    }
}

/// Unlike its name and number, this stays the LUN's.
pub async fn uuid(multipath: &Multipath) -> io::Result<String> {
    let dir = Path::new(BLOCK).join(multipath.device.file_name().unwrap_or_default());
    blocking(move || attribute(&dir, "dm/uuid")).await
}

/// The device with this UUID, if all of its disks have vanished.
pub async fn without_paths(uuid: &str) -> io::Result<Option<Multipath>> {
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
            .map(|map| Multipath { name: map, device: Path::new("/dev").join(name) }))
    })
    .await
}

/// Removes the device, with the maps that kpartx has made of its partitions. Fails if any of them is in use.
pub async fn flush(lease: &Lease, multipath: &Multipath) -> io::Result<()> {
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
    lease.tool("multipath").args(["-f", &multipath.name]).run().await.map(drop)
}
