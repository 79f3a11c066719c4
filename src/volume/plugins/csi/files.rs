//! Upstream's `vol_data.json`. Its directory is the sign that a driver may have something to undo.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use keelet_host::mounts::namespace::on_host;
use keelet_model::Csi;
use serde::{Deserialize, Serialize};

use crate::volume::plugins::points;
use crate::volume::record;
use crate::volume::spec::{CSI, Spec, digest};

pub const NAME: &str = "vol_data.json";

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub enum Lifecycle {
    #[default]
    Persistent,
    Ephemeral,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Data {
    #[serde(rename = "specVolID")]
    name: String,
    volume_handle: String,
    driver_name: String,
    node_name: String,
    #[serde(rename = "attachmentID")]
    attachment: String,
    volume_lifecycle_mode: Lifecycle,
    #[serde(skip_serializing_if = "Option::is_none")]
    se_linux_mount_context: Option<String>,
}

/// The name of the volume's VolumeAttachment.
pub fn attachment_name(source: &Csi, node: &str) -> String {
    format!("csi-{}", digest(&format!("{}{}{node}", source.volume_handle, source.driver)))
}

pub async fn write(dir: &Path, spec: &Spec, source: &Csi, node: &str) -> io::Result<()> {
    let data = Data {
        name: spec.name.clone(),
        volume_handle: source.volume_handle.clone(),
        driver_name: source.driver.clone(),
        node_name: node.into(),
        attachment: attachment_name(source, node),
        volume_lifecycle_mode: if spec.sole_pod.is_some() { Lifecycle::Ephemeral } else { Lifecycle::Persistent },
        se_linux_mount_context: spec.label.clone(),
    };
    let path = dir.join(NAME);
    on_host(move || record::save_json(&path, &data)).await
}

pub async fn exists(dir: &Path) -> io::Result<bool> {
    points::exists(&dir.join(NAME)).await
}

/// Removes the file and its directory, but only after `mount_point`, which the driver must have emptied.
pub async fn remove(dir: &Path, mount_point: &Path) -> io::Result<()> {
    points::remove_empty(mount_point).await?;
    points::at(&dir.join(NAME), record::remove).await?;
    points::remove_empty(dir).await
}

/// From the file in `dir`. Blocks.
pub fn recognise(dir: &Path) -> Option<(Csi, Lifecycle)> {
    let data: Data = serde_json::from_slice(&std::fs::read(dir.join(NAME)).ok()?).ok()?;
    let source = Csi { driver: data.driver_name, volume_handle: data.volume_handle, ..Csi::default() };
    super::check(&source)
        .is_ok_and(|()| !source.volume_handle.is_empty())
        .then_some((source, data.volume_lifecycle_mode))
}

/// From a directory `DRIVER/HASH`, by finding the handle with that hash among the Node's unique names.
pub fn recognise_staged(dir: &Path, listed: &BTreeSet<&str>) -> Option<Csi> {
    let driver = dir.parent()?.file_name()?.to_str()?;
    let hash = dir.file_name()?.to_str()?;
    let prefix = format!("{CSI}/{driver}^");
    let handle = listed.iter().filter_map(|name| name.strip_prefix(&prefix)).find(|handle| digest(handle) == hash)?;
    Some(Csi { driver: driver.into(), volume_handle: handle.into(), ..Csi::default() })
}
