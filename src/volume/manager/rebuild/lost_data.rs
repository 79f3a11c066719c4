//! Writes a pod's `vol_data.json` again. The kubelet leaves it empty if the node crashes at the wrong moment, and
//! without its handle a CSI volume cannot be unpublished.

use std::path::{Path, PathBuf};

use keelet_model::{Csi, PersistentSource, PersistentVolume, Pod, Storage, VolumeSource};
use serde::Deserialize;
use tracing::{info, warn};

use crate::flow_control::BackOff;
use crate::volume::plugins::{Plugins, csi};
use crate::volume::spec::{CSI, Seat, Spec, escaped};
use crate::volume::{Error, resolve};

#[derive(Deserialize)]
struct PodList {
    items: Vec<Pod>,
}

/// For those of the unidentified mounts that the API server can tell about. Returns whether there was one.
pub async fn restore(plugins: &Plugins, strangers: &[PathBuf]) -> bool {
    let mut has_restored = false;
    for (dir, seat) in strangers.iter().filter_map(|mount| seat_of(mount)) {
        let mut back_off = BackOff::for_api();
        loop {
            match restore_one(plugins, dir, &seat).await {
                Err(Error::Api(_, error)) if error.is_transient() => {
                    back_off.wait().await;
                    continue;
                }
                Err(error) => {
                    warn!(pod = seat.pod, volume = seat.name, %error, "cannot restore a volume's vol_data.json")
                }
                Ok(()) => {
                    info!(pod = seat.pod, volume = seat.name, "restored a volume's vol_data.json");
                    has_restored = true;
                }
            }
            break;
        }
    }
    has_restored
}

/// From `pods/UID/volumes/kubernetes.io~csi/NAME/mount`. Also returns the directory of that mount.
fn seat_of(mount: &Path) -> Option<(&Path, Seat)> {
    match mount.to_str()?.split('/').collect::<Vec<_>>()[..] {
        [.., "pods", pod, "volumes", plugin, name, "mount"] if plugin == escaped(CSI) => {
            Some((mount.parent()?, Seat { pod: pod.into(), name: name.into() }))
        }
        _ => None,
    }
}

async fn restore_one(plugins: &Plugins, dir: &Path, seat: &Seat) -> Result<(), Error> {
    let (source, sole_pod) = match inline_source(plugins, seat).await? {
        Some(source) => (source, Some(seat.pod.clone())),
        None => (persistent_source(plugins, &seat.name).await?, None),
    };
    let spec = Spec { sole_pod, ..Spec::new(&seat.name, Storage::Csi(source.clone())) };
    Ok(csi::write_data(dir, &spec, &source, &plugins.config.node_name).await?)
}

async fn inline_source(plugins: &Plugins, seat: &Seat) -> Result<Option<Csi>, Error> {
    let path = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", plugins.config.node_name);
    let list: PodList =
        plugins.api.get(&path).await.map_err(|error| Error::Api("list the node's pods".into(), error))?;
    let volumes = list.items.into_iter().filter(|pod| pod.meta.uid == seat.pod).flat_map(|pod| pod.spec.volumes);
    Ok(volumes.filter(|volume| volume.name == seat.name).find_map(|volume| match volume.source {
        VolumeSource::Inline(storage) => {
            as_csi(&storage).map(|source| Csi { volume_handle: csi::inline_handle(&seat.pod, &seat.name), ..source })
        }
        _ => None,
    }))
}

/// A claimed volume's directory has the name of its PersistentVolume.
async fn persistent_source(plugins: &Plugins, name: &str) -> Result<Csi, Error> {
    let volume = resolve::get::<PersistentVolume>(&plugins.api, &resolve::volume_path(name)).await;
    let volume = volume.map_err(|error| Error::Api(format!("read PersistentVolume {name}"), error))?;
    let source = match volume.spec.source() {
        Ok(PersistentSource::Storage(storage)) => as_csi(&storage),
        _ => None,
    };
    source.ok_or_else(|| Error::Invalid(format!("PersistentVolume {name} is not a CSI volume")))
}

fn as_csi(storage: &Storage) -> Option<Csi> {
    if let Storage::Csi(source) = storage { Some(source.clone()) } else { None }
}
