//! `kubectl keelet status`, which gives a row for each node.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::arguments::{Format, Status};
use crate::cluster::Cluster;
use crate::node::{Node, name_of};
use crate::node_report::{self, NodeReport, Problem};
use crate::output;

/// The field names are the keys of `-o json`, which scripts read. What a node has not told is null.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    name: String,
    is_ready: bool,
    agent: &'static str,
    version: String,
    /// The ConfigMap in use, and the one that the Node's label asks for.
    config: Option<String>,
    assigned_config: Option<String>,
    /// The reason of the condition `KubeletConfigOk`.
    config_state: Option<String>,
    pods: Option<usize>,
    stuck_pods: Option<usize>,
    problems: Vec<Problem>,
    runtime: Option<String>,
    proxier_problem: Option<String>,
    /// Why the node's keelet gave no report.
    error: Option<String>,
}

pub async fn run(cluster: &Cluster, arguments: Status) -> Result<ExitCode> {
    let nodes = Node::select(cluster, &arguments.nodes).await?;
    let reports = node_report::of_all(cluster, &nodes).await;
    let rows: Vec<Row> = nodes.into_iter().zip(reports).map(|(node, report)| Row::new(node, report)).collect();
    if arguments.output == Some(Format::Json) {
        output::print_json(&json!({"items": rows}))?;
    } else {
        let is_wide = arguments.output == Some(Format::Wide);
        let more = if is_wide { "PODS RUNTIME PROXIER" } else { "" };
        let header = format!("NAME STATUS AGENT VERSION CONFIG STUCK {more} PROBLEMS");
        let mut table = vec![header.split_whitespace().map(String::from).collect()];
        table.extend(rows.iter().map(|row| row.cells(is_wide)));
        output::print(&output::table(&table))?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Row {
    fn new(node: Node, report: Option<Result<NodeReport>>) -> Self {
        let (report, error) = match report.transpose() {
            Ok(report) => (report, None),
            Err(error) => (None, Some(format!("{error:#}"))),
        };
        Self {
            is_ready: node.is_ready(),
            agent: node.agent(),
            config: node.config.as_ref().and_then(|config| name_of(&config.active)).map(Into::into),
            config_state: node.config.map(|config| config.condition.reason),
            assigned_config: node.config_label,
            version: node.kubelet_version,
            name: node.name,
            pods: report.as_ref().map(|report| report.pods),
            stuck_pods: report.as_ref().map(|report| report.stuck.len()),
            runtime: report.as_ref().and_then(|report| report.runtime.clone()),
            proxier_problem: report.as_ref().and_then(|report| report.proxier_problem.clone()),
            problems: report.map(|report| report.problem_details).unwrap_or_default(),
            error,
        }
    }

    fn cells(&self, is_wide: bool) -> Vec<String> {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        let number = |number: Option<usize>| or_dash(number.map(|number| number.to_string()));
        let status = if self.is_ready { "Ready" } else { "NotReady" };
        let mut cells = vec![self.name.clone(), status.into(), self.agent.into(), self.version.clone()];
        cells.extend([self.config_cell(), number(self.stuck_pods)]);
        if is_wide {
            let proxier = self.proxier_problem.clone().or(self.pods.map(|_| "keeps up".into()));
            cells.extend([number(self.pods), or_dash(self.runtime.clone()), or_dash(proxier)]);
        }
        let mut reasons: Vec<_> = self.problems.iter().map(|problem| problem.reason.as_str()).collect();
        reasons.dedup();
        cells.push(match &self.error {
            Some(error) => format!("no report: {error}"),
            None if reasons.is_empty() => or_dash(self.pods.map(|_| "none".into())),
            None => reasons.join(","),
        });
        cells
    }

    fn config_cell(&self) -> String {
        let active = self.config.as_deref().unwrap_or("local");
        match self.config_state.as_deref() {
            None | Some("Local" | "LastKnownGood") => active.into(),
            Some("OnTrial") => format!("{active} (on trial)"),
            Some(failure) => format!("{active} ({}: {failure})", self.assigned_config.as_deref().unwrap_or("local")),
        }
    }
}
