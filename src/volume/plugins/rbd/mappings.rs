//! The images that the kernel has mapped, as sysfs shows them.

use std::io;
use std::path::{Path, PathBuf};

use keelet_host::block::devices;
use keelet_host::block::devices::attribute;
use keelet_host::mounts::namespace::on_host;
use keelet_host::process::tool::ToolLockFile;
use keelet_host::{IoContext, blocking, files, if_present};
use keelet_model::RbdVolumeSource;

const BUS: &str = "/sys/bus/rbd";

/// One mapping of an image by the kernel.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mapping {
    /// The N of `/dev/rbdN`.
    pub id: String,
    /// The device's number, as `MAJOR:MINOR`.
    pub number: String,
    pub pool: String,
    pub image: String,
    /// The ID is random, and so differs for images of one name in two clusters. It is empty for an image of format 1.
    pub image_id: String,
    pub cluster: String,
    /// The kernel's address and nonce, as Ceph lists them for a watcher.
    pub client: String,
    pub read_only: bool,
}

impl Mapping {
    pub fn device(&self) -> PathBuf {
        format!("/dev/rbd{}", self.id).into()
    }

    /// Returns a name for the mapping which, unlike the device's name, is not used again after a reboot.
    pub fn identity(&self) -> String {
        format!("{} {}", self.device().display(), self.client)
    }

    pub async fn unmap(&self, tool_lock: &ToolLockFile) -> io::Result<()> {
        let device = self.device();
        let number = on_host(move || if_present(devices::number(&device))).await?;
        if number.as_ref() == Some(&self.number) {
            return tool_lock.tool("rbd").args(["unmap", "--options=noudev"]).arg(self.device()).run().await.map(drop);
        }
        // `rbd` finds a mapping by its device node, which has gone. The kernel needs only the id.
        let id = self.id.clone();
        on_host(move || {
            let single_major = Path::new(BUS).join("remove_single_major");
            let control = if single_major.exists() { single_major } else { Path::new(BUS).join("remove") };
            std::fs::write(&control, id).on("write", &control)
        })
        .await
    }
}

/// Returns the mappings with the volume's pool and image, from whichever cluster.
pub async fn of_image_name(source: &RbdVolumeSource) -> io::Result<Vec<Mapping>> {
    let mut found = blocking(all).await?;
    found.retain(|mapping| mapping.pool == source.pool && mapping.image == source.image);
    Ok(found)
}

/// Returns all mappings but those of snapshots and of images in namespaces, which no volume can name.
pub fn all() -> io::Result<Vec<Mapping>> {
    let devices = Path::new(BUS).join("devices");
    let mut found = Vec::new();
    for id in files::names_in(&devices)? {
        let dir = devices.join(&id);
        match read(&dir, id) {
            // The mapping was another volume's, and has just been unmapped.
            Err(_) if !dir.exists() => {}
            mapping => found.extend(mapping?),
        }
    }
    Ok(found)
}

fn read(dir: &Path, id: String) -> io::Result<Option<Mapping>> {
    let value = |name| attribute(dir, name);
    if value("current_snap")? != "-" || !if_present(value("pool_ns"))?.unwrap_or_default().is_empty() {
        return Ok(None);
    }
    Ok(Some(Mapping {
        number: format!("{}:{}", value("major")?, value("minor")?),
        pool: value("pool")?,
        image: value("name")?,
        image_id: value("image_id")?,
        cluster: value("cluster_fsid")?,
        client: value("client_addr")?,
        // The disk comes later than this directory, and goes earlier.
        read_only: attribute(format!("/sys/block/rbd{id}").as_ref(), "ro").is_ok_and(|flag| flag == "1"),
        id,
    }))
}
