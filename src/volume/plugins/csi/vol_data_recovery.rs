//! Writes a pod's `vol_data.json` again. The kubelet leaves it empty if the node crashes at the wrong moment, and
//! without its handle a CSI volume cannot be unpublished.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1 as core_v1;
use keelet_model::{CsiVolumeSource, PersistentVolume, PersistentVolumeSource, PluginVolumeSource, Pod, VolumeSource};
use serde::Deserialize;
use tracing::{info, warn};

use super::error::CsiError;
use super::names::inline_handle;
use super::vol_data;
use crate::client::resource_path;
use crate::flow_control::BackOff;
use crate::volume::api_objects;
use crate::volume::error::Error;
use crate::volume::plugins::host::VolumeHost;
use crate::volume::spec::{CSI, PodVolume, VolumeSpec, escape_plugin_name};

#[derive(Deserialize)]
struct PodList {
    items: Vec<Pod>,
}

/// Restores the file of each unidentified mount that the API server can tell about. Returns whether any was restored.
pub async fn restore(host: &VolumeHost, unidentified_mounts: &[PathBuf]) -> bool {
    let mut has_restored = false;
    for (dir, pod_volume) in unidentified_mounts.iter().filter_map(|mount| pod_volume_of(mount)) {
        let mut back_off = BackOff::for_api();
        loop {
            match restore_one(host, dir, &pod_volume).await {
                Err(Error::Api(_, error)) if error.is_transient() => {
                    back_off.wait().await;
                    continue;
                }
                Err(error) => {
                    warn!(pod = pod_volume.pod, volume = pod_volume.name, %error, "cannot restore a volume's vol_data.json")
                }
                Ok(()) => {
                    info!(pod = pod_volume.pod, volume = pod_volume.name, "restored a volume's vol_data.json");
                    has_restored = true;
                }
            }
            break;
        }
    }
    has_restored
}

/// Parses `pods/UID/volumes/kubernetes.io
///
/// csi/NAME/mount`. Also returns the parent directory of that mount.
fn pod_volume_of(mount: &Path) -> Option<(&Path, PodVolume)> {
    match mount.to_str()?.split('/').collect::<Vec<_>>()[..] {
        [.., "pods", pod, "volumes", plugin, name, "mount"] if plugin == escape_plugin_name(CSI) => {
            Some((mount.parent()?, PodVolume { pod: pod.into(), name: name.into() }))
        }
        _ => None,
    }
}

async fn restore_one(host: &VolumeHost, dir: &Path, pod_volume: &PodVolume) -> Result<(), Error> {
    let (source, exclusive_pod_uid) = match inline_source(host, pod_volume).await? {
        Some(source) => (source, Some(pod_volume.pod.clone())),
        None => (persistent_source(host, &pod_volume.name).await?, None),
    };
    let spec =
        VolumeSpec { exclusive_pod_uid, ..VolumeSpec::new(&pod_volume.name, PluginVolumeSource::Csi(source.clone())) };
    Ok(vol_data::write(dir, &spec, &source, &host.config.node_name).await?)
}

async fn inline_source(host: &VolumeHost, pod_volume: &PodVolume) -> Result<Option<CsiVolumeSource>, Error> {
    let path = format!(
        "{}?fieldSelector=spec.nodeName%3D{}",
        resource_path::collection::<core_v1::Pod>(),
        host.config.node_name
    );
    let list: PodList = host.api.get(&path).await.map_err(|error| Error::Api("list the node's pods".into(), error))?;
    let volumes = list.items.into_iter().filter(|pod| pod.meta.uid == pod_volume.pod).flat_map(|pod| pod.spec.volumes);
    Ok(volumes.filter(|volume| volume.name == pod_volume.name).find_map(|volume| match volume.source {
        VolumeSource::Inline(storage) => as_csi(&storage).map(|source| CsiVolumeSource {
            volume_handle: inline_handle(&pod_volume.pod, &pod_volume.name),
            ..source
        }),
        _ => None,
    }))
}

/// Reads the source from the PersistentVolume, whose name is that of the volume's directory.
async fn persistent_source(host: &VolumeHost, name: &str) -> Result<CsiVolumeSource, Error> {
    let volume = api_objects::get::<PersistentVolume>(&host.api, &api_objects::volume_path(name)).await;
    let volume = volume.map_err(|error| Error::Api(format!("read PersistentVolume {name}"), error))?;
    let source = match volume.spec.source() {
        Ok(PersistentVolumeSource::Plugin(storage)) => as_csi(&storage),
        _ => None,
    };
    source.ok_or_else(|| CsiError::NotCsi(name.into()).into())
}

fn as_csi(storage: &PluginVolumeSource) -> Option<CsiVolumeSource> {
    if let PluginVolumeSource::Csi(source) = storage { Some(source.clone()) } else { None }
}
