//! Follows all Nodes through one watch, and assigns ConfigMaps to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::LocalBoxStream;
use kube_client::core::WatchEvent;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::{self, Cluster, if_found};
use crate::node::{CONFIG_LABEL, NODES, Node, PREVIOUS_CONFIG_LABEL, PartialObject};

/// The changes within this time are taken together, so that thousands of Nodes are not judged again for each.
const DEBOUNCE: Duration = Duration::from_millis(250);
const MAX_LABEL_LENGTH: usize = 63;

pub struct Fleet<'a> {
    cluster: &'a Cluster,
    nodes: BTreeMap<String, Node>,
    /// The names of the Nodes that the selector took at the start. It may be about the very label that changes.
    selected: BTreeSet<String>,
    /// This is `None` while a list has to come first.
    events: Option<LocalBoxStream<'static, kube_client::Result<WatchEvent<Node>>>>,
}

/// The new values of a Node's two labels. `None` removes one.
pub struct Assignment {
    pub node: String,
    pub config: Option<String>,
    pub previous: Option<String>,
}

impl<'a> Fleet<'a> {
    pub async fn watch(cluster: &'a Cluster, selector: Option<&str>) -> Result<Self> {
        let mut fleet = Self { cluster, nodes: BTreeMap::new(), selected: BTreeSet::new(), events: None };
        fleet.relist().await?;
        fleet.selected = match selector {
            Some(selector) => cluster
                .list::<Node>(NODES, &[("labelSelector", selector)])
                .await?
                .items
                .into_iter()
                .map(|node| node.name)
                .collect(),
            None => fleet.nodes.keys().cloned().collect(),
        };
        Ok(fleet)
    }

    /// All Nodes, in the order of their names.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn is_selected(&self, node: &Node) -> bool {
        self.selected.contains(&node.name)
    }

    /// Returns after a change, or at the deadline.
    pub async fn await_change(&mut self, mut deadline: Instant) -> Result<()> {
        loop {
            let Some(events) = &mut self.events else {
                sleep(DEBOUNCE).await;
                return self.relist().await;
            };
            match timeout_at(deadline, events.next()).await {
                Err(_) => return Ok(()),
                Ok(Some(Ok(WatchEvent::Added(node) | WatchEvent::Modified(node)))) => self.remember(node),
                Ok(Some(Ok(WatchEvent::Deleted(node)))) => drop(self.nodes.remove(&node.name)),
                Ok(Some(Ok(WatchEvent::Bookmark(_)))) => {}
                Ok(None | Some(Err(_) | Ok(WatchEvent::Error(_)))) => self.events = None,
            }
            deadline = deadline.min(Instant::now() + DEBOUNCE);
        }
    }

    /// A Node that has been deleted meanwhile is no error.
    pub async fn assign(&mut self, wave: Vec<Assignment>) -> Result<()> {
        let cluster = self.cluster;
        let label = async |Assignment { node, config, previous }| {
            let patch = json!({"metadata": {"labels": {CONFIG_LABEL: config, PREVIOUS_CONFIG_LABEL: previous}}});
            let patched = if_found(cluster.patch::<Node>(&format!("{NODES}/{node}"), &patch).await);
            anyhow::Ok((patched.with_context(|| format!("cannot label the Node {node}"))?, node))
        };
        for outcome in cluster::for_each(wave, label).await {
            match outcome? {
                (Some(node), _) => self.remember(node),
                (None, name) => drop(self.nodes.remove(&name)),
            }
        }
        Ok(())
    }

    async fn relist(&mut self) -> Result<()> {
        let list = self.cluster.list::<Node>(NODES, &[]).await?;
        self.nodes = list.items.into_iter().map(|node| (node.name.clone(), node)).collect();
        self.events = Some(self.cluster.watch(NODES, &list.resource_version).await?.boxed_local());
        Ok(())
    }

    /// The watch may lag behind the answer to a patch, and must not make a Node look unassigned again.
    fn remember(&mut self, node: Node) {
        if self.nodes.get(&node.name).is_none_or(|known| known.resource_version <= node.resource_version) {
            self.nodes.insert(node.name.clone(), node);
        }
    }
}

/// Returns the resource version of a ConfigMap that nodes can be assigned.
pub async fn config_map_version(cluster: &Cluster, name: &str) -> Result<u64> {
    ensure!(
        name.len() <= MAX_LABEL_LENGTH,
        "a label names the ConfigMap, so its name has at most {MAX_LABEL_LENGTH} characters"
    );
    let found =
        if_found(cluster.get::<PartialObject>(&format!("/api/v1/namespaces/keelet-system/configmaps/{name}")).await)?;
    let found = found.with_context(|| format!("there is no ConfigMap {name} in the namespace keelet-system"))?;
    Ok(found.metadata.resource_version.parse().unwrap_or_default())
}
