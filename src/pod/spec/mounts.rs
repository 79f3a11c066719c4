//! Generates a container's mounts: its volumes, `/etc/hosts`, and the file for its termination message.

use std::collections::BTreeSet;
use std::path::Path;

use keelet_host::mounts::namespace::on_host;
use keelet_host::{blocking, files};
use keelet_model::names::is_descending_path;
use keelet_model::{MountPropagationMode, RecursiveReadOnly, VolumeDevice, VolumeMount};

use super::container_inputs::ContainerInputs;
use super::environment::Variables;
use super::error::VolumeError;
use super::{Error, environment, expand, hosts};
use crate::runtime::Features;
use crate::runtime::cri::{Device, Mount, MountPropagation};
use crate::volume::sub_path;

const ETC_HOSTS: &str = "/etc/hosts";

/// Returns the mounts, and creates the files and subPath bind mounts behind them. The last mount is the termination
/// message's.
pub async fn prepare(inputs: &ContainerInputs<'_>, variables: &Variables) -> Result<Vec<Mount>, Error> {
    let ContainerInputs { generator, pod, container, .. } = inputs;
    let pod_dir = generator.config.paths.pod(&pod.meta.uid);
    let mut mounts = Vec::new();
    for (index, mount) in container.volume_mounts.iter().enumerate() {
        let place = sub_path::SubPathMount::new(&pod_dir, &mount.name, &container.name, index);
        mounts.push(of_volume(inputs, mount, place, variables).await?);
    }

    let hosts_path = pod_dir.join("etc-hosts");
    let message_path = pod_dir.join(format!("containers/{}/{:08x}", container.name, fastrand::u32(..)));
    let hosts = hosts::content(pod, &generator.config.kubelet.cluster_domain, inputs.pod_ips).await?;
    let managed_mount =
        |container_path: &str, host_path: &Path| Mount { selinux_relabel: true, ..bind(container_path, host_path) };
    if mounts.iter().all(|mount| mount.container_path != ETC_HOSTS) {
        mounts.push(managed_mount(ETC_HOSTS, &hosts_path));
    }
    mounts.push(managed_mount(container.termination_message_path(), &message_path));
    blocking(move || {
        files::make_dirs(message_path.parent().unwrap_or(&pod_dir), 0o750)?;
        files::write(&message_path, b"", 0o666)?;
        hosts::write(&hosts_path, &hosts)
    })
    .await?;

    let ids = inputs.namespaces().userns_options.unwrap_or_default();
    let with_node_options = |mount: Mount| Mount {
        selinux_relabel: mount.selinux_relabel && generator.machine.selinux,
        uid_mappings: ids.uids.clone(),
        gid_mappings: ids.gids.clone(),
        ..mount
    };
    Ok(mounts.into_iter().map(with_node_options).collect())
}

/// Returns the container's raw block volumes.
pub fn block_devices(inputs: &ContainerInputs<'_>) -> Result<Vec<Device>, Error> {
    let devices = inputs.container.volume_devices.iter().map(|VolumeDevice { name, device_path }| {
        let device_error = |cause| Error::VolumeDevice { name: name.clone(), cause };
        let volume = inputs.volumes.get(name).ok_or_else(|| device_error(VolumeError::NotReady))?;
        if !device_path.starts_with('/') {
            return Err(device_error(VolumeError::RelativeDevicePath));
        }
        let permissions = if volume.read_only { "r" } else { "mrw" }.into();
        Ok(Device { container_path: device_path.clone(), host_path: volume.path.display().to_string(), permissions })
    });
    devices.collect()
}

/// Returns the supplemental groups that the pod's PersistentVolumes add.
pub fn volume_groups(inputs: &ContainerInputs<'_>) -> impl Iterator<Item = i64> + use<> {
    let groups: BTreeSet<u32> = inputs.volumes.values().filter_map(|volume| volume.group).collect();
    groups.into_iter().map(i64::from)
}

/// Returns whether a mount asks for `recursiveReadOnly`, and the runtime can provide it.
pub fn is_recursively_read_only(mount: &VolumeMount, features: Features) -> bool {
    mount.read_only && mount.recursive_read_only != RecursiveReadOnly::Disabled && features.recursive_read_only_mounts
}

fn bind(container_path: &str, host_path: &Path) -> Mount {
    Mount {
        container_path: Path::new("/").join(container_path).display().to_string(),
        host_path: host_path.display().to_string(),
        ..Mount::default()
    }
}

async fn of_volume(
    inputs: &ContainerInputs<'_>,
    mount: &VolumeMount,
    place: sub_path::SubPathMount,
    variables: &Variables,
) -> Result<Mount, Error> {
    let mount_error =
        |cause| Error::VolumeMount { name: mount.name.clone(), container: inputs.container.name.clone(), cause };
    let volume = inputs.volumes.get(&mount.name).ok_or_else(|| mount_error(VolumeError::NotReady))?;
    let recursive_read_only = is_recursively_read_only(mount, inputs.features);
    if mount.recursive_read_only == RecursiveReadOnly::Enabled && !recursive_read_only {
        return Err(mount_error(VolumeError::RecursiveReadOnlyUnsupported));
    }
    if let Some(image) = inputs.volume_images.get(&mount.name) {
        if !inputs.generator.runtime_health.borrow().mounts_images() {
            return Err(mount_error(VolumeError::ImageUnsupported));
        }
        let image_sub_path = sub_path_of(mount, variables).map_err(mount_error)?.unwrap_or_default();
        if !image_sub_path.is_empty() && !inputs.generator.runtime_health.borrow().mounts_image_sub_paths() {
            return Err(mount_error(VolumeError::ImageSubPathUnsupported));
        }
        if !image_sub_path.is_empty() && !is_descending_path(&image_sub_path) {
            return Err(mount_error(VolumeError::EscapingSubPath(image_sub_path)));
        }
        let image = Some(image.clone());
        return Ok(Mount {
            image,
            image_sub_path,
            readonly: true,
            recursive_read_only,
            ..bind(&mount.mount_path, Path::new(""))
        });
    }
    let mut source = volume.path.clone();
    if let Some(sub_path) = sub_path_of(mount, variables).map_err(mount_error)? {
        source = place.mount_point.clone();
        let volume = volume.clone();
        let bound = on_host(move || place.bind(&volume, &sub_path)).await;
        bound.map_err(|error| mount_error(VolumeError::SubPath(error)))?;
    }
    let propagation = match mount.mount_propagation {
        MountPropagationMode::None => MountPropagation::PropagationPrivate,
        MountPropagationMode::HostToContainer => MountPropagation::PropagationHostToContainer,
        MountPropagationMode::Bidirectional => MountPropagation::PropagationBidirectional,
    };
    Ok(Mount {
        readonly: mount.read_only || volume.read_only,
        selinux_relabel: volume.relabel,
        propagation: propagation.into(),
        recursive_read_only,
        ..bind(&mount.mount_path, &source)
    })
}

/// Returns the expanded `subPathExpr`, or else the `subPath`. A variable without a value is an error, because it would
/// silently mount more of the volume than was meant.
fn sub_path_of(mount: &VolumeMount, variables: &Variables) -> Result<Option<String>, VolumeError> {
    let mut missing = Vec::new();
    let expanded = expand(&mount.sub_path_expr, |name| {
        let value = environment::lookup(variables, name).filter(|value| !value.is_empty());
        if value.is_none() {
            missing.push(name.to_owned());
        }
        value
    });
    match missing.is_empty() {
        true => Ok([expanded, mount.sub_path.clone()].into_iter().find(|path| !path.is_empty())),
        false => Err(VolumeError::MissingVariables(missing)),
    }
}
