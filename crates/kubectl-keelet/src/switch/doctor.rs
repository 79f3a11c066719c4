//! `kubectl keelet doctor`, which runs `keelet doctor` on each node, and puts the nodes with the same finding together.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::node_pod;
use crate::arguments::{Doctor, Format, NodePod};
use crate::cluster::{self, Cluster};
use crate::node::Node;
use crate::output::{self, FEW, one_line};

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Level {
    Blocker,
    OneWay,
    Warning,
    Ok,
}

/// As `keelet doctor -o json` gives it.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
struct Finding {
    level: Level,
    topic: String,
    text: String,
    remedy: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Report {
    #[serde(default)]
    node: String,
    findings: Vec<Finding>,
}

/// Its exit code is that of `keelet doctor` on the worst node.
pub async fn run(cluster: &Cluster, arguments: Doctor) -> Result<ExitCode> {
    let nodes = Node::select(cluster, &arguments.on.nodes).await?;
    let reports = cluster::for_each(&nodes, async |node| {
        let findings = check(cluster, node, &arguments.on.pod).await.unwrap_or_else(|error| {
            let text = format!("the node cannot be checked: {error:#}");
            vec![Finding { level: Level::Blocker, topic: "doctor".into(), text, remedy: None }]
        });
        Report { node: node.name.clone(), findings }
    });
    let reports = reports.await;
    match arguments.output {
        Some(Format::Json) => output::print_json(&json!({"items": reports}))?,
        format => output::print(&text(&reports, format == Some(Format::Wide))?)?,
    }
    Ok(ExitCode::from(match reports.iter().map(Report::worst).min() {
        Some(Level::Blocker) => 1,
        Some(Level::OneWay) => 2,
        _ => 0,
    }))
}

async fn check(cluster: &Cluster, node: &Node, settings: &NodePod) -> Result<Vec<Finding>> {
    ensure!(node.is_ready(), "it is NotReady");
    let outcome = node_pod::run(cluster, &node.name, settings, &["doctor", "--output=json"], Duration::ZERO).await?;
    let report: Report = serde_json::from_str(&outcome.log).map_err(|_| anyhow!("{}", outcome.log))?;
    Ok(report.findings)
}

impl Report {
    fn worst(&self) -> Level {
        self.findings.iter().map(|finding| finding.level).min().unwrap_or(Level::Ok)
    }
}

fn text(reports: &[Report], is_wide: bool) -> Result<String> {
    let limit = if is_wide { usize::MAX } else { FEW };
    let mut nodes_by_finding: BTreeMap<&Finding, Vec<&str>> = BTreeMap::new();
    for Report { node, findings } in reports {
        for finding in findings.iter().filter(|finding| is_wide || finding.level != Level::Ok) {
            nodes_by_finding.entry(finding).or_default().push(node);
        }
    }
    let mut out = String::new();
    for (Finding { level, topic, text, remedy }, nodes) in nodes_by_finding {
        let label = match level {
            Level::Blocker => "BLOCKER",
            Level::OneWay => "ONE WAY",
            Level::Warning => "warning",
            Level::Ok => "ok",
        };
        writeln!(out, "{label:8} {}", one_line(&format!("{topic}: {text}")))?;
        remedy.iter().try_for_each(|remedy| writeln!(out, "{:8} Remedy: {}", "", one_line(remedy)))?;
        writeln!(out, "{:8} On {}\n", "", output::some_of(&nodes, limit))?;
    }
    let verdicts: [(&[Level], _); 3] = [
        (&[Level::Ok, Level::Warning], "Can be switched, and switched back"),
        (&[Level::OneWay], "Can be switched, but the way back would disturb pods"),
        (&[Level::Blocker], "Cannot be switched as they are"),
    ];
    for (levels, verdict) in verdicts {
        let nodes: Vec<_> =
            reports.iter().filter(|report| levels.contains(&report.worst())).map(|report| &report.node).collect();
        if !nodes.is_empty() {
            writeln!(out, "{verdict}: {}", output::some_of(&nodes, limit))?;
        }
    }
    Ok(out)
}
