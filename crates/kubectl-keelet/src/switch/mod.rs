//! `kubectl keelet switch`, which changes the agent of nodes in batches, and checks each before the next.
//!
//! The node does the switch itself, and goes back by itself if it does not come up. This side only starts that through a
//! [`node_pod`], and judges the result.

mod containers;
pub mod doctor;
mod node_pod;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use self::containers::{SteadyContainers, pods_on};
use crate::arguments::Switch;
use crate::cluster::{self, Cluster};
use crate::node::Node;
use crate::output::{self, FEW};
use crate::progress::Progress;

pub async fn run(cluster: &Cluster, arguments: Switch) -> Result<ExitCode> {
    let agent = if arguments.back { "the kubelet" } else { "keelet" };
    let mut nodes = Node::select(cluster, &arguments.on.nodes).await?;
    let total = nodes.len();
    nodes.retain(|node| node.runs_keelet() == arguments.back);
    let mut done = total - nodes.len();
    let not_ready: Vec<_> = nodes.extract_if(.., |node| !node.is_ready()).map(|node| node.name).collect();
    let (first, rest) = nodes.split_at(nodes.len().min(1));
    let batches = first.chunks(1).chain(rest.chunks(arguments.batch.of(total)));

    let mut progress = Progress::new();
    for (number, batch) in (1..).zip(batches) {
        let names: Vec<_> = batch.iter().map(|node| node.name.as_str()).collect();
        if arguments.dry_run {
            progress.say(&format!("Batch {number} would switch to {agent}: {}", names.join(", ")))?;
            continue;
        }
        progress.say(&format!("Batch {number}: switching {} to {agent}", output::some_of(&names, FEW)))?;
        progress.show(done, total, &format!("batch {number}"));
        let outcomes = cluster::for_each(&names, async |name| switch_node(cluster, name, &arguments).await).await;
        let mut failed = Vec::new();
        for (name, outcome) in names.into_iter().zip(outcomes) {
            match outcome {
                Ok(steady) => {
                    done += 1;
                    progress.say(&format!(
                        "{name} is Ready under {agent}, with {} undisturbed",
                        output::count(steady, "container")
                    ))?;
                }
                Err(error) => {
                    failed.push(name);
                    progress.say(&format!("{name} has failed: {error:#}"))?;
                }
            }
        }
        if !failed.is_empty() {
            bail!("halted at {}, with {done} of {total} done. The same command goes on from here", failed.join(", "));
        }
    }
    progress.say(&format!("Nodes that run {agent}: {done} of {total}."))?;
    ensure!(not_ready.is_empty(), "these are NotReady, and were left out: {}", output::some_of(&not_ready, FEW));
    Ok(ExitCode::SUCCESS)
}

/// Returns how many containers have run through the switch.
async fn switch_node(cluster: &Cluster, name: &str, arguments: &Switch) -> Result<usize> {
    let steady = SteadyContainers::of(&pods_on(cluster, name).await?, Timestamp::now());
    let timeout = format!("--timeout={}", arguments.timeout.as_secs());
    let mut words = vec![if arguments.back { "switch-back" } else { "switch" }, &timeout];
    words.extend(arguments.force.then_some("--force"));
    // The time covers a way back too.
    let outcome = node_pod::run(cluster, name, &arguments.on.pod, &words, 2 * arguments.timeout).await?;
    let log: Vec<_> = outcome.log.lines().map(|line| format!("  {line}")).collect();
    ensure!(outcome.exit_code == 0, "its pod says:\n{}", log.join("\n"));

    let node = Node::get(cluster, name).await?;
    ensure!(node.runs_keelet() != arguments.back, "its Node still shows {}", node.kubelet_version);
    ensure!(node.is_ready(), "it has switched, but is NotReady: {}", node.ready.message);
    let disturbed = steady.disturbed_in(&pods_on(cluster, name).await?);
    ensure!(
        disturbed.is_empty(),
        "it has switched, but these containers have restarted or failed: {}",
        disturbed.join(", ")
    );
    Ok(steady.count())
}
