//! `kubectl keelet config undo`, which gives the nodes of a ConfigMap back what they had before it. It goes in waves too,
//! because each node starts again and lists all that it watches. It waits for no trial.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::Instant;

use super::fleet::{Assignment, Fleet};
use super::state::{State, Target, describe_wait};
use crate::arguments::Undo;
use crate::cluster::Cluster;
use crate::node::{Node, name_of};
use crate::output::{self, FEW};
use crate::progress::Progress;

/// A node's name, and the ConfigMap that it goes back to. `None` is the node's own files.
type WayBack = (String, Option<String>);

pub async fn run(cluster: &Cluster, Undo { config, waves }: Undo) -> Result<ExitCode> {
    let name = config.name.as_str();
    let mut fleet = Fleet::watch(cluster, config.selector.as_deref()).await?;
    let mut ways_back: Vec<WayBack> = Vec::new();
    let mut unknown = Vec::new();
    for node in fleet.nodes().filter(|node| fleet.is_selected(node) && node.config_label.as_deref() == Some(name)) {
        match previous_config(node, name) {
            Some(previous) => {
                ways_back.push((node.name.clone(), Some(previous.to_owned()).filter(|name| !name.is_empty())))
            }
            None => unknown.push(node.name.clone()),
        }
    }

    let mut progress = Progress::new();
    let total = ways_back.len();
    let size = waves.wave.of(total);
    for (number, wave) in ways_back.chunks(size).enumerate() {
        let moves: Vec<_> =
            wave.iter().map(|(node, to)| format!("{node} to {}", to.as_deref().unwrap_or("its own files"))).collect();
        if waves.dry_run {
            progress.say(&format!("Wave would be: {}", moves.join(", ")))?;
            continue;
        }
        progress.say(&format!("Going back: {}", output::some_of(&moves, FEW)))?;
        progress.show(number * size, total, "going back");
        let labels = wave.iter().cloned().map(|(node, config)| Assignment { node, config, previous: None });
        fleet.assign(labels.collect()).await?;
        await_wave(&mut fleet, wave, waves.timeout).await?;
    }
    if !waves.dry_run {
        progress.say(&format!("{name} is undone on {}.", output::count(total, "node")))?;
    }
    let remedy =
        "roll out the ConfigMap that they are to have, or remove the label keelet.io/config for their own files";
    ensure!(
        unknown.is_empty(),
        "no roll-out has recorded what these had before: {}; {remedy}",
        output::some_of(&unknown, FEW)
    );
    Ok(ExitCode::SUCCESS)
}

/// It is empty for the node's own files. A node that was labelled by hand knows the way back until its trial has passed.
fn previous_config<'a>(node: &'a Node, name: &str) -> Option<&'a str> {
    let proven = node.config.as_ref().map(|config| name_of(&config.last_known_good).unwrap_or_default());
    [proven, node.previous_config_label.as_deref()].into_iter().flatten().find(|previous| *previous != name)
}

/// A node that is NotReady, or runs no keelet, has its label for when it returns, and is not waited for.
async fn await_wave(fleet: &mut Fleet<'_>, wave: &[WayBack], timeout: Duration) -> Result<()> {
    let deadline = Instant::now() + timeout;
    loop {
        let mut waits = Vec::new();
        for (name, config) in wave {
            let Some(node) = fleet.get(name).filter(|node| node.is_ready() && node.config.is_some()) else { continue };
            match (Target { name: config.as_deref(), version: 0 }).state_of(node) {
                State::Failed(reason, message) => bail!("halted, because {name} cannot go back: {reason}: {message}"),
                State::Assigned => waits.push(describe_wait(node, State::Assigned)),
                State::Unassigned | State::OnTrial | State::Passed => {}
            }
        }
        if waits.is_empty() {
            return Ok(());
        }
        ensure!(
            Instant::now() < deadline,
            "the wave is not through after {timeout:?}: {}",
            output::some_of(&waits, FEW)
        );
        fleet.await_change(deadline).await?;
    }
}
