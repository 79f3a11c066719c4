//! Reads and writes the kubelet's `vol_data.json`. Its directory is the sign that a driver may have something to undo.

use std::io;
use std::path::Path;

use keelet_host::mounts::namespace::on_host;
use keelet_model::CsiVolumeSource;
use serde::{Deserialize, Serialize};

use super::names::{attachment_name, check_driver_name};
use crate::volume::plugins::util::mount_util;
use crate::volume::record;
use crate::volume::spec::VolumeSpec;

pub const FILE_NAME: &str = "vol_data.json";

/// Whether a volume has a PersistentVolume, or is written inline in its pod.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub enum LifecycleMode {
    #[default]
    Persistent,
    Ephemeral,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct VolData {
    #[serde(rename = "specVolID")]
    name: String,
    volume_handle: String,
    driver_name: String,
    node_name: String,
    #[serde(rename = "attachmentID")]
    attachment: String,
    volume_lifecycle_mode: LifecycleMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    se_linux_mount_context: Option<String>,
}

fn content(spec: &VolumeSpec, source: &CsiVolumeSource, node: &str) -> VolData {
    VolData {
        name: spec.name.clone(),
        volume_handle: source.volume_handle.clone(),
        driver_name: source.driver.clone(),
        node_name: node.into(),
        attachment: attachment_name(source, node),
        volume_lifecycle_mode: if spec.exclusive_pod_uid.is_some() {
            LifecycleMode::Ephemeral
        } else {
            LifecycleMode::Persistent
        },
        se_linux_mount_context: spec.selinux_label.clone(),
    }
}

pub async fn write(dir: &Path, spec: &VolumeSpec, source: &CsiVolumeSource, node: &str) -> io::Result<()> {
    let data = content(spec, source, node);
    let path = dir.join(FILE_NAME);
    on_host(move || record::save_json(&path, &data)).await
}

pub async fn exists(dir: &Path) -> io::Result<bool> {
    mount_util::exists(&dir.join(FILE_NAME)).await
}

/// Removes the file and its directory, but only after `mount_point`, which the driver must have emptied.
pub async fn remove(dir: &Path, mount_point: &Path) -> io::Result<()> {
    mount_util::remove_empty(mount_point).await?;
    mount_util::with_path(&dir.join(FILE_NAME), record::remove).await?;
    mount_util::remove_empty(dir).await
}

/// Reads the file in `dir`, and returns `None` if it is missing or damaged. This blocks.
pub fn read(dir: &Path) -> Option<(CsiVolumeSource, LifecycleMode)> {
    parse(&std::fs::read(dir.join(FILE_NAME)).ok()?)
}

/// Returns `None` unless the file has a handle, and a driver's name that is safe in a path.
fn parse(bytes: &[u8]) -> Option<(CsiVolumeSource, LifecycleMode)> {
    let data: VolData = serde_json::from_slice(bytes).ok()?;
    let source =
        CsiVolumeSource { driver: data.driver_name, volume_handle: data.volume_handle, ..CsiVolumeSource::default() };
    check_driver_name(&source.driver)
        .is_ok_and(|()| !source.volume_handle.is_empty())
        .then_some((source, data.volume_lifecycle_mode))
}

#[cfg(test)]
mod tests {
    use keelet_model::PluginVolumeSource;
    use proptest::prelude::*;

    use super::*;
    use crate::volume::fuzz;

    /// Generates a source, whether it is inline, and its file.
    fn any_file() -> impl Strategy<Value = (CsiVolumeSource, bool, Vec<u8>)> {
        ("[a-z]{1,8}(\\.[a-z]{1,8}){0,2}", ".{1,12}", any::<bool>()).prop_map(|(driver, volume_handle, is_inline)| {
            let source = CsiVolumeSource { driver, volume_handle, ..CsiVolumeSource::default() };
            let spec = VolumeSpec::new("v", PluginVolumeSource::Csi(source.clone()));
            let spec = VolumeSpec { exclusive_pod_uid: is_inline.then(|| "u".into()), ..spec };
            let bytes = serde_json::to_vec(&content(&spec, &source, "node")).unwrap();
            (source, is_inline, bytes)
        })
    }

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn fuzz_vol_data_is_read_as_it_was_written((source, is_inline, bytes) in any_file()) {
            let (parsed, mode) = parse(&bytes).unwrap();
            prop_assert_eq!(parsed, source);
            prop_assert_eq!(matches!(mode, LifecycleMode::Ephemeral), is_inline);
        }

        #[test]
        fn fuzz_damaged_vol_data_yields_no_empty_handle_and_no_path_as_a_driver(
            bytes in fuzz::damaged(any_file().prop_map(|(_, _, bytes)| bytes)),
        ) {
            if let Some((source, _)) = parse(&bytes) {
                prop_assert!(!source.volume_handle.is_empty());
                prop_assert!(!source.driver.is_empty() && !source.driver.starts_with('.'));
                prop_assert!(!source.driver.contains(['/', '\0']));
            }
        }
    }
}
