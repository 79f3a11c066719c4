//! `kubectl keelet config rollout`: a canary, and then waves, each of which has to pass its trial.

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use tokio::time::Instant;

use super::fleet::{Assignment, Fleet, config_map_version};
use super::state::{State, Target, describe_wait};
use crate::arguments::{Rollout, Size};
use crate::cluster::Cluster;
use crate::node::{Node, name_of};
use crate::output::{self, FEW};
use crate::progress::Progress;

/// The nodes of a roll-out, by their state.
#[derive(Default)]
struct Survey<'a> {
    failed: Vec<(&'a Node, &'a str, &'a str)>,
    pending: Vec<(&'a Node, State<'a>)>,
    passed: Vec<&'a Node>,
    /// How many of `passed` the selector takes. Those of another pool are no canary for this one.
    passed_of_selected: usize,
    unassigned: Vec<&'a Node>,
    /// They are NotReady, or could not follow a label.
    left_out: Vec<&'a Node>,
}

pub async fn run(cluster: &Cluster, arguments: Rollout) -> Result<ExitCode> {
    let Rollout { config, canary, waves, .. } = &arguments;
    let name = &config.name;
    let mut target = Target { name: Some(name), version: config_map_version(cluster, name).await? };
    let mut fleet = Fleet::watch(cluster, config.selector.as_deref()).await?;
    let mut progress = Progress::new();
    let mut deadline = Instant::now() + waves.timeout;
    loop {
        let survey = Survey::new(fleet.nodes().map(|node| (node, fleet.is_selected(node))), target);
        let total = survey.total();
        ensure!(total > 0, "none of those nodes is Ready under keelet with --dynamic-config-dir");
        progress.show(survey.passed.len(), total, &format!("{} on trial", survey.pending.len()));
        if waves.dry_run && survey.failed.is_empty() {
            return print_waves(survey, &arguments, &progress);
        }
        if survey.failed.is_empty() && !survey.pending.is_empty() {
            if Instant::now() >= deadline {
                let waits: Vec<_> = survey.pending.iter().map(|(node, state)| describe_wait(node, *state)).collect();
                bail!(
                    "the wave is not through after {:?}: {}. The same command waits on",
                    waves.timeout,
                    output::some_of(&waits, FEW)
                );
            }
            fleet.await_change(deadline).await?;
            continue;
        }

        // An edit sends all of the ConfigMap's nodes into a new trial, so no step is taken on what they said before.
        let version = config_map_version(cluster, name).await?;
        if version != target.version {
            target.version = version;
            continue;
        }
        if !survey.failed.is_empty() {
            for (node, reason, message) in survey.failed.iter().take(FEW) {
                progress.say(&output::one_line(&format!("{} has failed: {reason}: {message}", node.name)))?;
            }
            let counts = format!(
                "{} failed, {} passed, {} untouched",
                survey.failed.len(),
                survey.passed.len(),
                survey.unassigned.len()
            );
            bail!("halted: {counts}. To go back: kubectl keelet config undo {name}");
        }
        let (kind, wave) = survey.next_wave(*canary, waves.wave);
        if wave.is_empty() {
            return finish(&survey, name, &progress);
        }
        let names: Vec<_> = wave.iter().map(|node| &node.name).collect();
        progress.say(&format!(
            "{kind}, with {} of {total} passed: {}",
            survey.passed.len(),
            output::some_of(&names, FEW)
        ))?;
        let wave = wave.iter().map(|node| assignment(node, name)).collect();
        fleet.assign(wave).await?;
        deadline = Instant::now() + waves.timeout;
    }
}

impl<'a> Survey<'a> {
    /// Each node comes with whether the selector takes it. One that has the ConfigMap counts even if it does not.
    fn new(nodes: impl Iterator<Item = (&'a Node, bool)>, target: Target) -> Self {
        let mut survey = Self::default();
        for (node, is_selected) in nodes {
            match target.state_of(node) {
                State::Unassigned if !is_selected => {}
                _ if node.config.is_none() => survey.left_out.push(node),
                State::Unassigned if !node.is_ready() => survey.left_out.push(node),
                State::Unassigned => survey.unassigned.push(node),
                State::Failed(reason, message) => survey.failed.push((node, reason, message)),
                State::Passed => {
                    survey.passed.push(node);
                    survey.passed_of_selected += usize::from(is_selected);
                }
                state @ (State::Assigned | State::OnTrial) => survey.pending.push((node, state)),
            }
        }
        survey
    }

    fn total(&self) -> usize {
        self.failed.len() + self.pending.len() + self.passed.len() + self.unassigned.len()
    }

    /// Returns what the next wave is called, and its nodes.
    fn next_wave(&self, canary: Size, wave: Size) -> (&'static str, &[&'a Node]) {
        let selected = self.passed_of_selected + self.unassigned.len();
        let (kind, size) = match canary.of(selected).saturating_sub(self.passed_of_selected) {
            0 => ("Wave", wave.of(selected)),
            missing => ("Canary", missing),
        };
        (kind, &self.unassigned[..size.min(self.unassigned.len())])
    }
}

/// The way back leads to what the node has proven, which need not be what its label named.
fn assignment(node: &Node, name: &str) -> Assignment {
    let proven = node.config.as_ref().and_then(|config| name_of(&config.last_known_good));
    let previous =
        if proven == Some(name) { node.previous_config_label.clone() } else { Some(proven.unwrap_or_default().into()) };
    Assignment { node: node.name.clone(), config: Some(name.into()), previous }
}

fn print_waves(mut survey: Survey, arguments: &Rollout, progress: &Progress) -> Result<ExitCode> {
    survey.passed_of_selected += survey.pending.len();
    while let (kind, wave @ [_, ..]) = survey.next_wave(arguments.canary, arguments.waves.wave) {
        let size = wave.len();
        let names: Vec<_> = survey.unassigned.drain(..size).map(|node| node.name.as_str()).collect();
        progress.say(&format!("{kind} would be: {}", names.join(", ")))?;
        survey.passed_of_selected += size;
    }
    say_left_out(&survey, progress)?;
    Ok(ExitCode::SUCCESS)
}

fn finish(survey: &Survey, name: &str, progress: &Progress) -> Result<ExitCode> {
    let mut warnings: Vec<_> =
        survey.passed.iter().flat_map(|node| &node.config).flat_map(|config| &config.warnings).collect();
    warnings.sort();
    warnings.dedup();
    for warning in warnings.iter().take(FEW) {
        progress.say(&format!("Warning: {}", output::one_line(warning)))?;
    }
    say_left_out(survey, progress)?;
    progress.say(&format!("{name} has passed its trial on {}.", output::count(survey.passed.len(), "node")))?;
    Ok(ExitCode::SUCCESS)
}

fn say_left_out(survey: &Survey, progress: &Progress) -> Result<()> {
    let why = |node: &&Node| match node.config {
        _ if !node.runs_keelet() => format!("{} (runs the kubelet)", node.name),
        None => format!("{} (has no --dynamic-config-dir)", node.name),
        Some(_) => format!("{} (NotReady)", node.name),
    };
    let left_out: Vec<_> = survey.left_out.iter().map(why).collect();
    if !left_out.is_empty() {
        progress.say(&format!("Left out: {}", output::some_of(&left_out, FEW)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const TARGET: Target = Target { name: Some("new"), version: 5 };

    /// `short` is the node's label, then the ConfigMap and version that it has answered to, and its condition's reason.
    fn node(short: &str) -> Node {
        let [label, assigned, version, reason] = short.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        let reference = |name| json!({"name": name, "resourceVersion": version});
        let is_ok = ["OnTrial", "LastKnownGood"].contains(&reason);
        let proven = if reason == "LastKnownGood" { assigned } else { "old" };
        let active = if is_ok { assigned } else { "old" };
        let annotation =
            json!({"assigned": reference(assigned), "active": reference(active), "lastKnownGood": reference(proven)});
        let metadata = json!({"labels": {"keelet.io/config": label}, "annotations": {"keelet.io/config-status": annotation.to_string()}});
        let config_ok =
            json!({"type": "KubeletConfigOk", "status": if is_ok { "True" } else { "False" }, "reason": reason});
        let status = json!({"nodeInfo": {"kubeletVersion": "v1+keelet.1"}, "conditions": [{"type": "Ready", "status": "True"}, config_ok]});
        serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
    }

    #[test]
    fn only_an_answer_to_this_version_counts() {
        for (short, wanted) in [
            ("old old 9 LastKnownGood", State::Unassigned),
            ("new old 9 LastKnownGood", State::Assigned),
            ("new old 9 RolledBack", State::Assigned),
            ("new new 4 LastKnownGood", State::Assigned),
            ("new new 4 Refused", State::Assigned),
            ("new new 5 OnTrial", State::OnTrial),
            ("new new 6 LastKnownGood", State::Passed),
            ("new new 5 RolledBack", State::Failed("RolledBack", "")),
            ("new new  Unreadable", State::Failed("Unreadable", "")),
        ] {
            assert_eq!(TARGET.state_of(&node(short)), wanted, "{short}");
        }
    }

    #[test]
    fn a_pool_gets_its_own_canary_but_halts_at_a_failure_in_any() {
        let [waiting, passed, failed] =
            ["old old 1 LastKnownGood", "new new 5 LastKnownGood", "new new 5 Refused"].map(node);
        let survey =
            |other, is_selected| Survey::new([(&waiting, true); 19].into_iter().chain([(other, is_selected)]), TARGET);
        let size = |survey: Survey| survey.next_wave("1".parse().unwrap(), "25%".parse().unwrap()).1.len();
        assert_eq!([size(survey(&passed, false)), size(survey(&passed, true))], [1, 5]);
        assert_eq!(survey(&failed, false).failed.len(), 1);
    }

    #[test]
    fn the_way_back_never_leads_to_a_configuration_that_has_failed() {
        assert_eq!(assignment(&node("bad bad 1 RolledBack"), "new").previous.unwrap(), "old");
    }
}
