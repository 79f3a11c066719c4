//! The report on the node: its configuration, its problems, and every pod that is stuck.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use tokio::time::Instant;

use super::explainer::Explainer;
use super::text;
use crate::client::events::timeline::{Entry, Wait};
use crate::client::reachability::{Outage, Reachability};
use crate::pod::PodSnapshot;
use crate::problems::{self, Problem, ReportedProblem};

/// The field names are the keys of `keelet explain -o json`, which scripts read.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    node: String,
    version: String,
    configuration: Configuration,
    is_standalone: bool,
    api_outage: Option<Outage>,
    runtime: Option<String>,
    /// One line for each of `problem_details`.
    problems: Vec<String>,
    problem_details: Vec<ReportedProblem>,
    proxier_problem: Option<String>,
    pods: usize,
    stuck: Vec<StuckPod>,
    waiting_for: Vec<Wait>,
    history: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Configuration {
    origin: String,
    is_on_trial: bool,
    offline_start: bool,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StuckPod {
    pod: String,
    uid: String,
    waiting_for: Vec<Wait>,
}

impl NodeReport {
    pub fn new(explainer: &Explainer) -> Self {
        let config = &explainer.config;
        let timeline = explainer.events.timeline();
        let pods = explainer.pods.all_including_removed();
        let runtime = explainer.runtime_health.get().map(|health| {
            let health = health.borrow();
            format!("{} {}", health.name, health.version)
        });
        let problem_details = problems::current();
        let is_behind = !explainer.proxier_health.borrow().is_ready_for_traffic(Instant::now());
        Self {
            node: config.node_name.clone(),
            version: config.release().kubelet_version(),
            configuration: Configuration {
                origin: explainer.origin.clone(),
                is_on_trial: !Arc::ptr_eq(config, &explainer.last_known_good.borrow()),
                offline_start: config.options.offline_start,
                warnings: config.warnings.clone(),
            },
            is_standalone: explainer.api.is_standalone(),
            api_outage: explainer.api.reachability().and_then(Reachability::outage),
            runtime,
            problems: problem_details.iter().map(one_line).collect(),
            problem_details,
            proxier_problem: explainer.proxier.problem().or(is_behind.then(|| "its rules are behind".into())),
            pods: pods.len(),
            stuck: pods.iter().filter_map(StuckPod::from_snapshot).collect(),
            waiting_for: timeline.waits.into_values().collect(),
            history: timeline.history.into(),
        }
    }
}

fn one_line(problem: &ReportedProblem) -> String {
    match problem.reason {
        // These causes say it all.
        Problem::RuntimeNotReady | Problem::NetworkNotReady | Problem::NodePressure => problem.cause.clone(),
        _ => format!("{}: {}", problem.summary, problem.cause),
    }
}

impl StuckPod {
    /// Returns `None` for a pod that is not stuck.
    fn from_snapshot(snapshot: &PodSnapshot) -> Option<Self> {
        let waiting_for = snapshot.events().stuck_waits();
        let pod = snapshot.pod.to_string();
        let uid = snapshot.pod.meta.uid.clone();
        (!waiting_for.is_empty()).then_some(Self { pod, uid, waiting_for })
    }
}

impl fmt::Display for NodeReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Configuration { origin, is_on_trial, offline_start, warnings } = &self.configuration;
        let trial = if *is_on_trial { ", on trial" } else { "" };
        let offline = if *offline_start { ", with --offline-start" } else { "" };
        let api = match &self.api_outage {
            Some(Outage { since, cause }) => format!("unreachable for {}: {cause}", text::age(*since)),
            None => if self.is_standalone { "none, without --kubeconfig" } else { "answers" }.into(),
        };
        writeln!(out, "Node {}, {}", self.node, self.version)?;
        let mut row = |name: &str, value: &str| writeln!(out, "  {name:14} {}", text::sanitize(value));
        row("Configuration", &format!("{origin}{trial}{offline}"))?;
        warnings.iter().try_for_each(|warning| row("", warning))?;
        row("API server", &api)?;
        row("Runtime", self.runtime.as_deref().unwrap_or("has not answered"))?;
        row("Proxier", self.proxier_problem.as_deref().unwrap_or("keeps up"))?;
        row("Pods", &format!("{}, of which stuck: {}", self.pods, self.stuck.len()))?;
        row("Problems", &self.problem_details.len().to_string())?;
        for ReportedProblem { subject, summary, cause, remedy, since, .. } in &self.problem_details {
            writeln!(out, "\nProblem: {summary}, since {since:.0} ({})", text::age(*since))?;
            let subject = if subject.is_empty() || subject == cause { String::new() } else { format!("{subject}: ") };
            writeln!(out, "    {}\n    Remedy: {remedy}", text::sanitize(&format!("{subject}{cause}")))?;
        }
        for StuckPod { pod, uid, waiting_for } in &self.stuck {
            // Of some orphans, only the UID is known.
            writeln!(out, "\nPod {} waits for", if pod == "/" { uid } else { pod })?;
            text::write_waits(out, waiting_for)?;
        }
        if !self.waiting_for.is_empty() {
            writeln!(out, "\nThe node waits for")?;
            text::write_waits(out, &self.waiting_for)?;
        }
        text::write_history(out, &self.history)
    }
}
