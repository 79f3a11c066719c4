//! All that is stuck in the cluster, grouped by cause: the nodes' problems, and the pods that wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use crate::arguments::Format;
use crate::cluster::Cluster;
use crate::node::Node;
use crate::node_report::{self, NodeReport, Problem, StuckPod, Wait};
use crate::output::{self, FEW, one_line};
use crate::pod::{self, PODS, Pod};

pub const UNSCHEDULED: &str = "Unscheduled";

/// The field names of these three are the keys of `-o json`, which scripts read.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Overview {
    /// Those of nodes come first, and then the larger before the smaller.
    groups: Vec<Group>,
    asked_nodes: usize,
    /// Nothing is known of their pods.
    kubelet_nodes: Vec<String>,
}

#[derive(Serialize)]
struct Group {
    /// `node` or `pod`.
    kind: &'static str,
    reason: String,
    remedy: String,
    items: Vec<Item>,
}

#[derive(Default, Serialize)]
struct Item {
    name: String,
    node: String,
    what: String,
    cause: Option<String>,
    since: Option<Timestamp>,
}

pub async fn print(cluster: &Cluster, selector: Option<&str>, format: Option<Format>) -> Result<()> {
    let nodes = Node::list(cluster, selector).await?;
    let reports = node_report::of_all(cluster, &nodes).await;
    let mut unscheduled = Vec::new();
    if selector.is_none() {
        let path = cluster.namespace.as_deref().map_or(PODS.into(), pod::in_namespace);
        unscheduled = cluster.list(&path, &[("fieldSelector", "spec.nodeName=,status.phase=Pending")]).await?.items;
    }
    let overview = Overview::new(&nodes, reports, &unscheduled, cluster.namespace.as_deref());
    match format {
        Some(Format::Json) => output::print_json(&overview),
        Some(Format::Wide) => Ok(output::print(&overview.text(usize::MAX)?)?),
        None => Ok(output::print(&overview.text(FEW)?)?),
    }
}

impl Overview {
    /// With a `namespace`, the pods of others are left out.
    fn new(
        nodes: &[Node],
        reports: Vec<Option<Result<NodeReport>>>,
        unscheduled: &[Pod],
        namespace: Option<&str>,
    ) -> Self {
        let mut overview = Self::default();
        for (node, report) in nodes.iter().zip(reports) {
            let of_node = |what: &str, cause: String| Item {
                name: node.name.clone(),
                node: node.name.clone(),
                what: what.into(),
                cause: Some(cause),
                since: None,
            };
            overview.kubelet_nodes.extend((!node.runs_keelet()).then(|| node.name.clone()));
            match report {
                Some(Ok(report)) => overview.add_report(&node.name, report, namespace),
                Some(Err(error)) => {
                    let remedy =
                        "Check that the API server reaches the node's port 10250, and that you may get nodes/proxy";
                    overview.add("node", "NoReport", remedy, of_node("it gave no report", format!("{error:#}")));
                }
                None if node.is_ready() => {}
                None => {
                    let remedy = "Check the machine, its agent, and its way to the API server";
                    overview.add("node", "NotReady", remedy, of_node("it is NotReady", node.ready.message.clone()));
                }
            }
        }
        for pod in unscheduled {
            let item = Item {
                name: pod.full_name(),
                what: "waits for a node".into(),
                cause: Some(pod.why_unscheduled()),
                ..Item::default()
            };
            overview.add("pod", UNSCHEDULED, "Add a node that fits, or ask for less in the pod's spec", item);
        }
        overview.groups.iter_mut().for_each(|group| group.items.sort_by(|a, b| a.name.cmp(&b.name)));
        overview.groups.sort_by_key(|group| (group.kind, Reverse(group.items.len())));
        overview
    }

    fn add_report(&mut self, node: &str, report: NodeReport, namespace: Option<&str>) {
        self.asked_nodes += 1;
        for Problem { reason, subject, summary, cause, remedy, since } in report.problem_details {
            let cause = if subject.is_empty() || subject == cause { cause } else { format!("{subject}: {cause}") };
            self.add(
                "node",
                &reason,
                &remedy,
                Item { name: node.into(), node: node.into(), what: summary, cause: Some(cause), since },
            );
        }
        let is_wanted = |stuck: &StuckPod| namespace.is_none_or(|wanted| stuck.pod.split('/').next() == Some(wanted));
        for StuckPod { pod, uid, waiting_for } in report.stuck.into_iter().filter(is_wanted) {
            let name = if pod == "/" { uid } else { pod };
            for Wait { reason, what, cause, remedy, since } in waiting_for {
                let item =
                    Item { name: name.clone(), node: node.into(), what: format!("waits for {what}"), cause, since };
                self.add("pod", &reason, &remedy, item);
            }
        }
    }

    fn add(&mut self, kind: &'static str, reason: &str, remedy: &str, item: Item) {
        match self.groups.iter_mut().find(|group| group.kind == kind && group.reason == reason) {
            Some(group) => group.items.push(item),
            None => self.groups.push(Group { kind, reason: reason.into(), remedy: remedy.into(), items: vec![item] }),
        }
    }

    /// Within a group, those with the very same cause stand together. `limit` bounds the causes and their members.
    fn text(&self, limit: usize) -> Result<String> {
        let mut out = String::new();
        for Group { kind, reason, remedy, items } in &self.groups {
            let members: BTreeSet<_> = items.iter().map(|item| &item.name).collect();
            writeln!(out, "{}: {}", one_line(reason), output::count(members.len(), kind))?;
            let mut by_cause: BTreeMap<_, Vec<&Item>> = BTreeMap::new();
            items.iter().for_each(|item| by_cause.entry((&item.what, &item.cause)).or_default().push(item));
            let mut by_cause = Vec::from_iter(by_cause);
            by_cause.sort_by_key(|(_, items)| Reverse(items.len()));
            for ((what, cause), items) in by_cause.iter().take(limit) {
                let names: Vec<_> = items.iter().map(|item| item.label()).collect();
                writeln!(out, "  {}: {}", one_line(&output::some_of(&names, limit)), one_line(what))?;
                cause.iter().try_for_each(|cause| writeln!(out, "    {}", one_line(cause)))?;
            }
            if by_cause.len() > limit {
                writeln!(out, "  and {}; -o wide lists them", output::count(by_cause.len() - limit, "other cause"))?;
            }
            writeln!(out, "  Remedy: {}\n", one_line(remedy))?;
        }
        if self.groups.is_empty() {
            writeln!(out, "Nothing is stuck on {}.", output::count(self.asked_nodes, "node"))?;
        }
        if !self.kubelet_nodes.is_empty() {
            writeln!(out, "Not asked, because they run the kubelet: {}.", output::some_of(&self.kubelet_nodes, limit))?;
        }
        Ok(out)
    }
}

impl Item {
    /// As in `shop/web (worker-1, 5m)`.
    fn label(&self) -> String {
        let node = Some(self.node.clone()).filter(|node| !node.is_empty() && *node != self.name);
        let details: Vec<_> = node.into_iter().chain(self.since.map(output::age)).collect();
        if details.is_empty() { self.name.clone() } else { format!("{} ({})", self.name, details.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn nodes_come_first_and_pods_with_one_cause_stand_together() {
        let node = |name: &str, version: &str, ready: &str| {
            let status = json!({"nodeInfo": {"kubeletVersion": version}, "conditions": [{"type": "Ready", "status": ready, "message": "silent"}]});
            from_value(json!({"metadata": {"name": name}, "status": status})).unwrap()
        };
        let stuck = |pod: &str, cause: &str| json!({"pod": pod, "waitingFor": [{"reason": "Volume", "what": "volume v", "cause": cause, "remedy": "Mend it"}]});
        let pods =
            [stuck("a/1", "rare\nRemedy: no"), stuck("a/2", "usual"), stuck("a/3", "usual"), stuck("b/4", "usual")];
        let nodes = [node("k", "v1+keelet.1", "True"), node("down", "v1", "Unknown")];
        let reports = || vec![Some(Ok(from_value(json!({"stuck": pods})).unwrap())), None];
        let wanted = "NotReady: 1 node
  down: it is NotReady
    silent
  Remedy: Check the machine, its agent, and its way to the API server

Volume: 4 pods
  a/2 (k), a/3 (k) and 1 more: waits for volume v
    usual
  a/1 (k): waits for volume v
    rare Remedy: no
  Remedy: Mend it

Not asked, because they run the kubelet: down.
";
        assert_eq!(Overview::new(&nodes, reports(), &[], None).text(2).unwrap(), wanted);
        assert!(
            Overview::new(&nodes, reports(), &[], Some("b")).text(2).unwrap().contains("Volume: 1 pod\n  b/4 (k):")
        );
    }
}
