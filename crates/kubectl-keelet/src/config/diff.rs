//! `kubectl keelet config diff`. Each node works out for itself what a ConfigMap would change, because only it knows its
//! own files and flags.

use std::fmt::Write;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::fleet::config_map_version;
use crate::arguments::{Diff, Format};
use crate::cluster::{self, Cluster};
use crate::node::Node;
use crate::output::{self, FEW, one_line};

/// A node's answer. The field names are keys of `-o json`, which scripts read.
#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct NodeDiff {
    refusals: Vec<String>,
    warnings: Vec<String>,
    changes: Vec<FieldChange>,
}

#[derive(PartialEq, Deserialize, Serialize)]
struct FieldChange {
    field: String,
    from: Value,
    to: Value,
}

/// The nodes that have given the same answer.
#[derive(Serialize)]
struct Group {
    nodes: Vec<String>,
    #[serde(flatten)]
    diff: NodeDiff,
}

/// Fails if any node would refuse the ConfigMap, or cannot say.
pub async fn run(cluster: &Cluster, Diff { config, output: format }: Diff) -> Result<ExitCode> {
    config_map_version(cluster, &config.name).await?;
    let mut nodes = Node::list(cluster, config.selector.as_deref()).await?;
    nodes.retain(Node::runs_keelet);
    ensure!(!nodes.is_empty(), "none of those nodes runs keelet");
    let ask = async |node: &Node| {
        ensure!(node.can_be_asked(), "it has stopped reporting");
        cluster::parse(&cluster.ask_node(&node.name, &format!("config/{}", config.name)).await?)
    };
    let answers: Vec<Result<NodeDiff>> = cluster::for_each(&nodes, ask).await;

    let mut groups: Vec<Group> = Vec::new();
    for (node, answer) in nodes.into_iter().zip(answers) {
        let diff = answer.unwrap_or_else(|error| NodeDiff {
            refusals: vec![format!("no answer: {error:#}")],
            ..NodeDiff::default()
        });
        match groups.iter_mut().find(|group| group.diff == diff) {
            Some(group) => group.nodes.push(node.name),
            None => groups.push(Group { nodes: vec![node.name], diff }),
        }
    }
    match format {
        Some(Format::Json) => output::print_json(&json!({"groups": groups}))?,
        Some(Format::Wide) => output::print(&text(&groups, usize::MAX)?)?,
        None => output::print(&text(&groups, FEW)?)?,
    }
    Ok(if groups.iter().all(|group| group.diff.refusals.is_empty()) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn text(groups: &[Group], limit: usize) -> Result<String> {
    let mut out = String::new();
    for Group { nodes, diff: NodeDiff { refusals, warnings, changes } } in groups {
        writeln!(out, "On {}:", output::some_of(nodes, limit))?;
        for FieldChange { field, from, to } in changes {
            for (sign, value) in [('-', from), ('+', to)].into_iter().filter(|(_, value)| !value.is_null()) {
                writeln!(out, "  {sign} {}: {value}", one_line(field))?;
            }
        }
        if changes.is_empty() && refusals.is_empty() {
            writeln!(out, "  no change")?;
        }
        warnings.iter().try_for_each(|warning| writeln!(out, "  Warning: {}", one_line(warning)))?;
        refusals.iter().try_for_each(|refusal| writeln!(out, "  REFUSED: {}", one_line(refusal)))?;
        writeln!(out)?;
    }
    Ok(out)
}
