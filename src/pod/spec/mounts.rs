//! What a container mounts: its volumes, /etc/hosts, and the file for its last words.

use std::collections::BTreeSet;
use std::path::Path;

use keelet_host::mounts::namespace::on_host;
use keelet_host::{blocking, files};
use keelet_model::{Propagation, RecursiveReadOnly, VolumeDevice, VolumeMount};

use super::container::Recipe;
use super::environment::Variables;
use super::{Error, environment, expand, hosts};
use crate::runtime::Features;
use crate::runtime::wire::{Device, Mount, MountPropagation};
use crate::volume::sub_path;

const HOSTS: &str = "/etc/hosts";

pub async fn prepare(recipe: &Recipe<'_>, variables: &Variables) -> Result<Vec<Mount>, Error> {
    let Recipe { generator, pod, container, .. } = recipe;
    let pod_dir = generator.config.paths.pod(&pod.meta.uid);
    let mut mounts = Vec::new();
    for (index, mount) in container.volume_mounts.iter().enumerate() {
        let place = sub_path::Place::new(&pod_dir, &mount.name, &container.name, index);
        mounts.push(of_volume(recipe, mount, place, variables).await?);
    }

    let hosts_path = pod_dir.join("etc-hosts");
    let message_path = pod_dir.join(format!("containers/{}/{:08x}", container.name, fastrand::u32(..)));
    let hosts = hosts::file(pod, &generator.config.kubelet.cluster_domain, recipe.pod_ips).await?;
    let own = |inside: &str, outside: &Path| Mount { selinux_relabel: true, ..bind(inside, outside) };
    if mounts.iter().all(|mount| mount.container_path != HOSTS) {
        mounts.push(own(HOSTS, &hosts_path));
    }
    mounts.push(own(container.termination_message_path(), &message_path));
    blocking(move || {
        files::make_dirs(message_path.parent().unwrap_or(&pod_dir), 0o750)?;
        files::write(&message_path, b"", 0o666)?;
        hosts::write(&hosts_path, &hosts)
    })
    .await?;

    let ids = recipe.namespaces().userns_options.unwrap_or_default();
    let finish = |mount: Mount| Mount {
        selinux_relabel: mount.selinux_relabel && generator.machine.selinux,
        uid_mappings: ids.uids.clone(),
        gid_mappings: ids.gids.clone(),
        ..mount
    };
    Ok(mounts.into_iter().map(finish).collect())
}

/// Its raw block volumes.
pub fn devices(recipe: &Recipe<'_>) -> Result<Vec<Device>, Error> {
    let devices = recipe.container.volume_devices.iter().map(|VolumeDevice { name, device_path }| {
        let invalid = |problem| Error::Invalid(format!("volumeDevice {name:?}: {problem}"));
        let volume = recipe.volumes.get(name).ok_or_else(|| invalid("the volume is not ready"))?;
        if !device_path.starts_with('/') {
            return Err(invalid("devicePath must be absolute"));
        }
        let permissions = if volume.read_only { "r" } else { "mrw" }.into();
        Ok(Device { container_path: device_path.clone(), host_path: volume.path.display().to_string(), permissions })
    });
    devices.collect()
}

/// The groups that the pod's PersistentVolumes add to its own.
pub fn groups(recipe: &Recipe<'_>) -> impl Iterator<Item = i64> + use<> {
    let groups: BTreeSet<u32> = recipe.volumes.values().filter_map(|volume| volume.group).collect();
    groups.into_iter().map(i64::from)
}

pub fn is_recursively_read_only(mount: &VolumeMount, features: Features) -> bool {
    mount.read_only && mount.recursive_read_only != RecursiveReadOnly::Disabled && features.recursive_read_only_mounts
}

fn bind(inside: &str, outside: &Path) -> Mount {
    Mount {
        container_path: Path::new("/").join(inside).display().to_string(),
        host_path: outside.display().to_string(),
        ..Mount::default()
    }
}

async fn of_volume(
    recipe: &Recipe<'_>,
    mount: &VolumeMount,
    place: sub_path::Place,
    variables: &Variables,
) -> Result<Mount, Error> {
    let invalid = |problem: String| {
        Error::Invalid(format!("volumeMount {:?} of container {:?}: {problem}", mount.name, recipe.container.name))
    };
    let volume = recipe.volumes.get(&mount.name).ok_or_else(|| invalid("the volume is not ready".into()))?;
    let recursive_read_only = is_recursively_read_only(mount, recipe.features);
    if mount.recursive_read_only == RecursiveReadOnly::Enabled && !recursive_read_only {
        return Err(invalid(
            "recursiveReadOnly: Enabled needs readOnly and a runtime that supports it, such as containerd 2".into(),
        ));
    }
    let mut source = volume.path.clone();
    if let Some(sub_path) = sub_path_of(mount, variables).map_err(&invalid)? {
        source = place.point.clone();
        let volume = volume.clone();
        let bound = on_host(move || place.bind(&volume, &sub_path)).await;
        bound.map_err(|error| invalid(format!("failed to prepare subPath: {error}")))?;
    }
    let propagation = match mount.mount_propagation {
        Propagation::None => MountPropagation::PropagationPrivate,
        Propagation::HostToContainer => MountPropagation::PropagationHostToContainer,
        Propagation::Bidirectional => MountPropagation::PropagationBidirectional,
    };
    Ok(Mount {
        readonly: mount.read_only || volume.read_only,
        selinux_relabel: volume.relabel,
        propagation: propagation.into(),
        recursive_read_only,
        ..bind(&mount.mount_path, &source)
    })
}

/// A variable without a value is an error: it would quietly mount more of the volume than was meant.
fn sub_path_of(mount: &VolumeMount, variables: &Variables) -> Result<Option<String>, String> {
    let mut missing = Vec::new();
    let expanded = expand(&mount.sub_path_expr, |name| {
        let value = environment::text(variables, name).filter(|value| !value.is_empty());
        missing.extend(value.is_none().then(|| name.to_owned()));
        value
    });
    match missing.is_empty() {
        true => Ok([expanded, mount.sub_path.clone()].into_iter().find(|path| !path.is_empty())),
        false => Err(format!("subPathExpr is missing a value for {}", missing.join(", "))),
    }
}
