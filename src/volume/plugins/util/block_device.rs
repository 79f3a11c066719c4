//! Maps raw block devices for pods. Each pod has a bind file, on which the device is bound, and a loop device that
//! keeps that file open.

use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use keelet_host::block::devices;
use keelet_host::mounts::namespace::on_host;
use keelet_host::{IoContext, files, mounts};

use super::mount_util;
use crate::volume::error::{Conflict, Error};
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::spec::PodVolume;

pub fn bind_file(context: &VolumeContext, pod_volume: &PodVolume) -> PathBuf {
    context.global_dir().join(&pod_volume.pod)
}

pub async fn map(context: &VolumeContext, device: &Path, request: &MountRequest) -> Result<(), Error> {
    let pod_volume = request.pod_volume();
    let read_only = request.read_only;
    let needs_to_write = !read_only && !request.tolerates_read_only();
    let bind_file = bind_file(context, &pod_volume);
    let link = context.pod_path(&pod_volume);
    let dir = context.global_dir();
    let device = device.to_owned();
    let has_loop_device = on_host({
        let bind_file = bind_file.clone();
        move || {
            let is_new = mounts::at(&bind_file)?.is_none();
            if is_new && devices::is_read_only(&device)? && needs_to_write {
                return Err(Error::Conflict(Conflict::ReadOnly));
            }
            if is_new {
                files::make_dirs(&dir, 0o750)?;
                files::write(&bind_file, b"", 0o640)?;
                mounts::bind(&device, &bind_file)?;
            }
            // The link leads to the bind file, which stays this very disk even if the device's name passes to another.
            if is_new || !link.exists() {
                files::remove_file(&link)?;
                symlink(&bind_file, &link).on("link", &link)?;
            }
            Ok(!devices::loop_devices_of(&bind_file)?.is_empty())
        }
    });
    if !has_loop_device.await? {
        context
            .tool_lock
            .tool("losetup")
            .args(read_only.then_some("--read-only"))
            .arg("--find")
            .arg(&bind_file)
            .run()
            .await?;
    }
    Ok(())
}

pub async fn unmap(context: &VolumeContext, pod_volume: &PodVolume) -> io::Result<()> {
    mount_util::with_path(&context.pod_path(pod_volume), files::remove_file).await?;
    let bind_file = bind_file(context, pod_volume);
    for device in mount_util::with_path(&bind_file, devices::loop_devices_of).await? {
        context.tool_lock.tool("losetup").arg("--detach").arg(device).run().await?;
    }
    mount_util::unmount(&bind_file).await?;
    mount_util::with_path(&bind_file, files::remove_file).await
}

/// Removes the bind files that a reboot has left empty. One that is still bound fails, and so stops the volume's
/// teardown.
pub async fn remove_stale_bind_files(context: &VolumeContext) -> io::Result<()> {
    mount_util::with_path(&context.global_dir(), |dir| {
        let names = files::names_in(dir)?;
        names.iter().filter(|name| !name.contains(".json")).try_for_each(|name| files::remove_file(&dir.join(name)))
    })
    .await
}
