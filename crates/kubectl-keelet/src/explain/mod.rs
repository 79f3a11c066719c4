//! `kubectl keelet explain`, which fetches the report on one subject from the node that knows it, or gives the
//! [`overview`] of the whole cluster.

mod overview;

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::arguments::{Explain, Format, object_name};
use crate::cluster::Cluster;
use crate::node::Node;
use crate::output;
use crate::pod::{self, Pod};

/// If this many nodes do not route a Service, the others are not likely to.
const MAX_NODES_FOR_A_SERVICE: usize = 5;

pub async fn run(cluster: &Cluster, arguments: Explain) -> Result<ExitCode> {
    let subject = arguments.subject.join("/");
    if subject.is_empty() {
        overview::print(cluster, arguments.selector.as_deref(), arguments.output).await?;
        return Ok(ExitCode::SUCCESS);
    }
    // As for `kubectl logs`, a bare name is a pod's.
    let (kind, name) = subject.split_once('/').unwrap_or(("pod", &subject));
    let name = object_name(name)?;
    let as_json = arguments.output == Some(Format::Json);
    let report = match kind {
        "pod" | "pods" | "po" => of_pod(cluster, &name, as_json).await?,
        "service" | "services" | "svc" => of_service(cluster, &name, &arguments, as_json).await?,
        "node" | "nodes" | "no" => ask(cluster, &Node::get(cluster, &name).await?, "", as_json).await?,
        _ => bail!("{kind:?} is none of pod, service and node. A namespace goes after -n"),
    };
    output::print(&report)?;
    Ok(ExitCode::SUCCESS)
}

async fn of_pod(cluster: &Cluster, name: &str, as_json: bool) -> Result<String> {
    let pod: Pod = cluster.get(&format!("{}/{name}", pod::in_namespace(cluster.namespace_or_default()))).await?;
    let full_name = pod.full_name();
    if pod.spec.node_name.is_empty() {
        let cause = pod.why_unscheduled();
        let wait = json!({"reason": overview::UNSCHEDULED, "what": "a node", "cause": cause});
        return Ok(match as_json {
            true => format!("{:#}", json!({"pod": full_name, "phase": pod.status.phase, "waitingFor": [wait]})),
            false => format!("Pod {full_name} is {} and has no node\n  {}", pod.status.phase, output::one_line(&cause)),
        });
    }
    ask(cluster, &Node::get(cluster, &pod.spec.node_name).await?, &format!("/pod/{full_name}"), as_json).await
}

async fn of_service(cluster: &Cluster, name: &str, arguments: &Explain, as_json: bool) -> Result<String> {
    let namespace = cluster.namespace_or_default();
    cluster.get::<IgnoredAny>(&format!("/api/v1/namespaces/{namespace}/services/{name}")).await?;
    let nodes = match &arguments.node {
        Some(name) => vec![Node::get(cluster, name).await?],
        None => {
            Node::list(cluster, arguments.selector.as_deref()).await?.into_iter().filter(Node::can_be_asked).collect()
        }
    };
    let mut failure = anyhow!("no node runs keelet");
    for node in nodes.iter().take(MAX_NODES_FOR_A_SERVICE) {
        match ask(cluster, node, &format!("/service/{namespace}/{name}"), as_json).await {
            Ok(report) if as_json => return Ok(report),
            Ok(report) => return Ok(format!("As the node {} sees it:\n{report}", node.name)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn ask(cluster: &Cluster, node: &Node, subject: &str, as_json: bool) -> Result<String> {
    let name = &node.name;
    ensure!(node.runs_keelet(), "the node {name} runs the kubelet, which explains nothing; try kubectl describe");
    let format = if as_json { "json" } else { "text" };
    cluster.ask_node(name, &format!("explain{subject}?output={format}")).await.with_context(|| match node.is_ready() {
        true => format!("the node {name} gave no report"),
        false => format!("the node {name} is NotReady ({}), and gave no report", node.ready.message),
    })
}
