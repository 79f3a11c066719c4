//! Checks a PersistentVolume's `nodeAffinity`. A pod that names its node passes no scheduler, and the path of another
//! node's volume would lead to other data here.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use k8s_openapi::api::core::v1 as core_v1;
use keelet_host::mounts;
use keelet_host::mounts::namespace::on_host;
use keelet_model::{NodeSelector, ObjectMeta, Pod};
use serde::Deserialize;

use super::api_objects;
use super::error::Error;
use super::mount_request::MountRequest;
use super::plugins::host::VolumeHost;
use super::plugins::registry::VolumeSpecExt;
use crate::client;
use crate::client::{ApiClient, resource_path};

/// The nodes that a PersistentVolume is for.
pub struct NodeAffinity {
    /// The PersistentVolume's name.
    pub volume: String,
    pub required: NodeSelector,
}

impl NodeAffinity {
    /// Fails unless the pod may have its volume `name` on this node. A volume that the pod already has is not taken
    /// from it. `request` is `None` for a host path.
    pub async fn check(
        &self,
        host: &VolumeHost,
        pod: &Pod,
        name: &str,
        request: Option<&MountRequest>,
    ) -> Result<(), Error> {
        let node = &host.config.node_name;
        let root = &host.config.paths.root;
        // The Node is read from the API server, because a watch may not yet show the label that the scheduler went by.
        let labels = host.api.with_offline_fallback(&pod.meta.uid, "node labels", labels_of(&host.api, node)).await;
        match labels {
            Ok(labels) if self.required.matches(node, &labels) => Ok(()),
            Ok(_) if was_used_by_container(root, pod, name).await? && is_mounted(root, request).await? => Ok(()),
            Ok(_) => Err(Error::NodeAffinity { volume: self.volume.clone(), node: node.clone() }),
            Err(error) if error.is_transient() && was_used_by_container(root, pod, name).await? => Ok(()),
            Err(error) => Err(Error::Api(format!("read Node {node} for the nodeAffinity of {}", self.volume), error)),
        }
    }
}

pub async fn labels_of(api: &ApiClient, node: &str) -> Result<BTreeMap<String, String>, client::Error> {
    #[derive(Deserialize)]
    struct Node {
        metadata: ObjectMeta,
    }

    Ok(api_objects::get::<Node>(api, &resource_path::object::<core_v1::Node>(node)).await?.metadata.labels)
}

/// Whether a container with this volume has been created on this node, as the directory for its termination messages
/// shows.
async fn was_used_by_container(root: &Path, pod: &Pod, name: &str) -> io::Result<bool> {
    let containers = root.join("pods").join(&pod.meta.uid).join("containers");
    let users = pod.containers().filter(|(_, container)| container.volume_names().any(|used| used == name));
    let dirs: Vec<_> = users.map(|(_, container)| containers.join(&container.name)).collect();
    on_host(move || Ok(dirs.iter().any(|dir| dir.exists()))).await
}

/// A host path needs no mount, and so always counts as mounted.
async fn is_mounted(root: &Path, request: Option<&MountRequest>) -> io::Result<bool> {
    let Some(request) = request else { return Ok(true) };
    let mount_point = request.spec.paths(root).mount_point(&request.pod_volume());
    on_host(move || Ok(mounts::at(&mount_point)?.is_some())).await
}
