//! The parts of a node's `keelet explain -o json` that the views of a whole fleet use.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cluster::{self, Cluster};
use crate::node::Node;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeReport {
    pub runtime: Option<String>,
    pub proxier_problem: Option<String>,
    pub pods: usize,
    pub problem_details: Vec<Problem>,
    pub stuck: Vec<StuckPod>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Problem {
    pub reason: String,
    pub subject: String,
    pub summary: String,
    pub cause: String,
    pub remedy: String,
    pub since: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StuckPod {
    /// `NAMESPACE/NAME`. Of some orphans, only the UID is known, and this is `/`.
    pub pod: String,
    pub uid: String,
    pub waiting_for: Vec<Wait>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Wait {
    pub reason: String,
    pub what: String,
    pub cause: Option<String>,
    pub remedy: String,
    pub since: Option<Timestamp>,
}

/// Returns each node's report. It is `None` for a node that cannot be asked.
pub async fn of_all(cluster: &Cluster, nodes: &[Node]) -> Vec<Option<Result<NodeReport>>> {
    let ask = async |node: &Node| cluster::parse(&cluster.ask_node(&node.name, "explain").await?);
    cluster::for_each(nodes, async |node| if node.can_be_asked() { Some(ask(node).await) } else { None }).await
}
