//! A PersistentVolume's `nodeAffinity`. A pod that names its node passes no scheduler, and the path of another node's
//! volume leads to other data here.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use keelet_host::mounts;
use keelet_host::mounts::namespace::on_host;
use keelet_model::{Meta, NodeSelector, Pod};
use serde::Deserialize;

use super::plugins::Plugins;
use super::resolve::Target;
use super::{Error, resolve};
use crate::client;
use crate::client::ApiClient;

/// The nodes that a PersistentVolume is for.
pub struct NodeAffinity {
    /// The PersistentVolume's name.
    pub volume: String,
    pub required: NodeSelector,
}

impl NodeAffinity {
    /// Whether the pod may have its volume `name` on this node. What it has already is not taken from it.
    pub async fn check(&self, plugins: &Plugins, pod: &Pod, name: &str, target: &Target) -> Result<(), Error> {
        let node = &plugins.config.node_name;
        let root = &plugins.config.paths.root;
        // The Node is asked for, because a watch may not yet show the label that the scheduler went by.
        let labels = plugins.api.remembered(&pod.meta.uid, "node labels", labels_of(&plugins.api, node)).await;
        match labels {
            Ok(labels) if self.required.matches(node, &labels) => Ok(()),
            Ok(_) if was_given(root, pod, name).await? && is_mounted(root, target).await? => Ok(()),
            Ok(_) => Err(Error::NodeAffinity { volume: self.volume.clone(), node: node.clone() }),
            Err(error) if error.is_transient() && was_given(root, pod, name).await? => Ok(()),
            Err(error) => Err(Error::Api(format!("read Node {node} for the nodeAffinity of {}", self.volume), error)),
        }
    }
}

pub async fn labels_of(api: &ApiClient, node: &str) -> Result<BTreeMap<String, String>, client::Error> {
    #[derive(Deserialize)]
    struct Node {
        metadata: Meta,
    }

    Ok(resolve::get::<Node>(api, &format!("/api/v1/nodes/{node}")).await?.metadata.labels)
}

/// Whether a container with this volume has been made on this node. Each has a directory for its termination messages.
async fn was_given(root: &Path, pod: &Pod, name: &str) -> io::Result<bool> {
    let containers = root.join("pods").join(&pod.meta.uid).join("containers");
    let users = pod.containers().filter(|(_, container)| container.volume_names().any(|used| used == name));
    let dirs: Vec<_> = users.map(|(_, container)| containers.join(&container.name)).collect();
    on_host(move || Ok(dirs.iter().any(|dir| dir.exists()))).await
}

/// A host path needs no mount.
async fn is_mounted(root: &Path, target: &Target) -> io::Result<bool> {
    let Target::Managed(request) = target else { return Ok(true) };
    let point = request.spec.mount_point(root, &request.seat());
    on_host(move || Ok(mounts::at(&point)?.is_some())).await
}
