//! Looks up the storage behind a pod's persistent volumes, for callers that judge a pod without mounting anything.

use keelet_model::{
    AccessMode, NodeSelector, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSource, PersistentVolumeSpec,
    PluginVolumeSource, Pod, Volume, VolumeSource,
};
use serde::de::DeserializeOwned;

use super::api_objects::{claim_path, volume_path};
use super::node_affinity::labels_of;
use crate::client::ApiClient;

/// Where claims and PersistentVolumes are read.
#[derive(Clone, Copy)]
pub enum ObjectSource<'a> {
    Live(&'a ApiClient),
    OfflineCache(&'a ApiClient),
}

/// What is known of the storage behind one volume of a pod.
pub struct BackingStorage {
    pub volume: String,
    /// This is `None` if the claim or the PersistentVolume cannot be read.
    pub source: Option<PersistentVolumeSource>,
    /// The access modes, which are `None` for an inline volume.
    modes: Option<Vec<AccessMode>>,
    node_affinity: Option<NodeSelector>,
}

impl BackingStorage {
    pub async fn all_of(pod: &Pod, lookup: ObjectSource<'_>) -> Vec<Self> {
        let mut all = Vec::new();
        for Volume { name, source } in &pod.spec.volumes {
            let (source, persistent) = match source {
                VolumeSource::EmptyDir(_)
                | VolumeSource::HostPath(_)
                | VolumeSource::Projected(_)
                | VolumeSource::Image(_) => continue,
                VolumeSource::Inline(storage) => (Some(PersistentVolumeSource::Plugin(storage.clone())), None),
                VolumeSource::InTree(volume) => {
                    let inline = volume.translate_inline(name, &pod.meta.namespace).ok();
                    let access_mode = inline.as_ref().map(|inline| inline.access_mode);
                    let source = inline
                        .map(|inline| PersistentVolumeSource::Plugin(Box::new(PluginVolumeSource::Csi(inline.source))));
                    all.push(Self {
                        volume: name.clone(),
                        source,
                        modes: access_mode.map(|mode| vec![mode]),
                        node_affinity: None,
                    });
                    continue;
                }
                VolumeSource::Unsupported(kind) => (Some(PersistentVolumeSource::Unsupported(kind.clone())), None),
                VolumeSource::Claim(claim) => lookup.read_claim(pod, &claim.claim_name).await.unzip(),
                VolumeSource::Ephemeral => lookup.read_claim(pod, &format!("{}-{name}", pod.meta.name)).await.unzip(),
            };
            let (modes, affinity) = persistent.map(|spec| (spec.access_modes, spec.node_affinity.required)).unzip();
            all.push(Self { volume: name.clone(), source, modes, node_affinity: affinity.flatten() });
        }
        all
    }

    /// Whether the volume's `nodeAffinity` is known to exclude this node.
    pub async fn excludes(&self, api: &ApiClient, node: &str) -> bool {
        let Some(required) = &self.node_affinity else { return false };
        labels_of(api, node).await.is_ok_and(|labels| !required.matches(node, &labels))
    }

    /// Whether another node may have taken the volume while this one was away.
    pub fn can_move(&self) -> bool {
        let is_shared = |mode: &AccessMode| matches!(mode, AccessMode::ReadOnlyMany | AccessMode::ReadWriteMany);
        match &self.source {
            Some(PersistentVolumeSource::HostPath(_)) => false,
            Some(PersistentVolumeSource::Plugin(storage)) => match **storage {
                PluginVolumeSource::Local(_) => false,
                PluginVolumeSource::Nfs(_) => self.modes.as_ref().is_some_and(|modes| !modes.iter().any(is_shared)),
                PluginVolumeSource::Csi(_) => self.modes.is_some(),
                PluginVolumeSource::Rbd(_)
                | PluginVolumeSource::Iscsi(_)
                | PluginVolumeSource::Fc(_)
                | PluginVolumeSource::Flex(_) => true,
            },
            Some(PersistentVolumeSource::Unsupported(_)) | None => true,
        }
    }
}

impl ObjectSource<'_> {
    async fn read_claim(self, pod: &Pod, claim: &str) -> Option<(PersistentVolumeSource, PersistentVolumeSpec)> {
        let claim: PersistentVolumeClaim = self.read(pod, &claim_path(pod, claim)).await?;
        let volume: PersistentVolume = self.read(pod, &volume_path(&claim.spec.volume_name)).await?;
        Some((volume.spec.source().ok()?, volume.spec))
    }

    async fn read<T: DeserializeOwned>(self, pod: &Pod, path: &str) -> Option<T> {
        match self {
            Self::Live(api) => api.get(path).await.ok(),
            Self::OfflineCache(api) => api.read_offline_copy(&pod.meta.uid, path).await,
        }
    }
}
