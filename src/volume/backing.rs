//! What lies behind a pod's persistent volumes, for those who judge a pod without mounting anything.

use keelet_model::{
    AccessMode, Claim, NodeSelector, PersistentSource, PersistentVolume, PersistentVolumeSpec, Pod, Storage, Volume,
    VolumeSource,
};
use serde::de::DeserializeOwned;

use super::node_affinity::labels_of;
use super::resolve::{claim_path, volume_path};
use crate::client::ApiClient;

/// Where claims and PersistentVolumes are read.
#[derive(Clone, Copy)]
pub enum Lookup<'a> {
    Live(&'a ApiClient),
    Remembered(&'a ApiClient),
}

pub struct Backing {
    pub volume: String,
    /// `None` if its claim or PersistentVolume cannot be read.
    pub source: Option<PersistentSource>,
    /// `None` for an inline volume.
    modes: Option<Vec<AccessMode>>,
    node_affinity: Option<NodeSelector>,
}

impl Backing {
    pub async fn all_of(pod: &Pod, lookup: Lookup<'_>) -> Vec<Self> {
        let mut all = Vec::new();
        for Volume { name, source } in &pod.spec.volumes {
            let (source, persistent) = match source {
                VolumeSource::EmptyDir(_) | VolumeSource::HostPath(_) | VolumeSource::Files(_) => continue,
                VolumeSource::Inline(storage) => (Some(PersistentSource::Storage(storage.clone())), None),
                VolumeSource::Unsupported(kind) => (Some(PersistentSource::Unsupported(kind.clone())), None),
                VolumeSource::Claim(claim) => lookup.claimed(pod, &claim.claim_name).await.unzip(),
                VolumeSource::Ephemeral => lookup.claimed(pod, &format!("{}-{name}", pod.meta.name)).await.unzip(),
            };
            let (modes, affinity) = persistent.map(|spec| (spec.access_modes, spec.node_affinity.required)).unzip();
            all.push(Self { volume: name.clone(), source, modes, node_affinity: affinity.flatten() });
        }
        all
    }

    /// Whether its `nodeAffinity` is known to exclude this node.
    pub async fn excludes(&self, api: &ApiClient, node: &str) -> bool {
        let Some(required) = &self.node_affinity else { return false };
        labels_of(api, node).await.is_ok_and(|labels| !required.matches(node, &labels))
    }

    /// Whether another node may have taken it while this one was away.
    pub fn can_move(&self) -> bool {
        let is_shared = |mode: &AccessMode| matches!(mode, AccessMode::ReadOnlyMany | AccessMode::ReadWriteMany);
        match &self.source {
            Some(PersistentSource::HostPath(_)) => false,
            Some(PersistentSource::Storage(storage)) => match **storage {
                Storage::Local(_) => false,
                Storage::Nfs(_) => self.modes.as_ref().is_some_and(|modes| !modes.iter().any(is_shared)),
                Storage::Csi(_) => self.modes.is_some(),
                Storage::Rbd(_) | Storage::Iscsi(_) | Storage::Flex(_) => true,
            },
            Some(PersistentSource::Unsupported(_)) | None => true,
        }
    }
}

impl Lookup<'_> {
    async fn claimed(self, pod: &Pod, claim: &str) -> Option<(PersistentSource, PersistentVolumeSpec)> {
        let claim: Claim = self.read(pod, &claim_path(pod, claim)).await?;
        let volume: PersistentVolume = self.read(pod, &volume_path(&claim.spec.volume_name)).await?;
        Some((volume.spec.source().ok()?, volume.spec))
    }

    async fn read<T: DeserializeOwned>(self, pod: &Pod, path: &str) -> Option<T> {
        match self {
            Self::Live(api) => api.get(path).await.ok(),
            Self::Remembered(api) => api.recall(&pod.meta.uid, path).await,
        }
    }
}
