//! `kubectl keelet logs`, which prints keelet's recent log on a node.

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::arguments::Logs;
use crate::cluster::Cluster;
use crate::output;

pub async fn run(cluster: &Cluster, Logs { node, tail, warnings }: Logs) -> Result<ExitCode> {
    let log = cluster.ask_node(&node, &format!("log?tailLines={tail}&warnings={warnings}")).await;
    let log = log.with_context(|| format!("cannot read the log of {node}"))?;
    if !log.is_empty() {
        output::print(&log)?;
    }
    Ok(ExitCode::SUCCESS)
}
