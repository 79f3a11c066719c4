//! Gives a volume's files the pod's fsGroup.
//!
//! A marker file says that this is pending. It outlives a crash between the mount and the change of the last file.

use std::io;
use std::path::{Path, PathBuf};

use keelet_host::files::ownership;
use keelet_host::mounts::namespace::on_host;
use keelet_host::{blocking, files};

use crate::volume::mount_request::MountRequest;
use crate::volume::spec::PodVolume;

pub fn marker_path(root: &Path, pod_volume: &PodVolume) -> PathBuf {
    root.join("pods").join(&pod_volume.pod).join(format!("unshared-{}", pod_volume.name))
}

pub async fn mark_pending(marker: PathBuf) -> io::Result<()> {
    blocking(move || files::write(&marker, b"", 0o600)).await.map(drop)
}

/// Applies `group` to the files under `path` if the marker exists, and then removes the marker.
pub async fn apply_if_pending(
    request: &MountRequest,
    path: PathBuf,
    group: Option<u32>,
    marker: PathBuf,
) -> io::Result<()> {
    let trusts_root = request.pod.spec.security_context.fs_group_change_policy == "OnRootMismatch";
    on_host(move || {
        if let Some(group) = group
            && marker.exists()
            && !(trusts_root && ownership::has_fs_group(&path, group)?)
        {
            ownership::apply_fs_group(&path, group)?;
        }
        files::remove_file(&marker)
    })
    .await
}
